"""Runs a function task's tests, in a sandbox that the policy's code never enters."""

from __future__ import annotations

import os
import sys
import types

from . import late_site
from .channel import CASE, PASSED, READY, Channel, Remote, allow_cpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MODULE = "tests"


def main() -> None:
    late_site.install()
    channel = Channel({}, _permits)
    channel.write(READY)
    job = channel.read()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)

    def begin(stage: str) -> None:
        channel.write(CASE, stage)
        allow_cpu(job["seconds"])
        channel.ask("allow_cpu", job["seconds"])

    source = ""
    try:
        begin("loading the code")
        found = channel.ask("load", job["sources"], job["names"])
        if missing := [name for name in job["names"] if name not in found]:
            channel.fail(f"the code does not define {', '.join(missing)}")
        # Only the names asked for, so that the code cannot replace `sorted` or `abs` for the tests.
        given = {name: found[name] for name in job["names"]}
        cases = [(f"test {number}", test) for number, test in enumerate(job["tests"], 1)]
        for stage, source in [("the set-up", job["setup"]), *cases]:
            begin(stage)
            vars(module).update(given)
            exec(compile(source, stage, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        channel.fail(_describe(error, source))
    channel.write(PASSED)
    os._exit(0)


def _permits(operation: str, values: list[Any]) -> bool:
    """Lets the policy's code use what it was handed, but not reach the tests' frames or globals from it."""
    target = values[0]
    if isinstance(target, (Remote, type)) and operation != "call":
        return False
    if operation in ("getattr", "setattr"):
        return type(target).__module__ == _MODULE and not values[1].startswith("_")
    return True


def _describe(error: BaseException, source: str) -> str:
    said = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    if type(error) is AssertionError and not str(error):
        said = "wrong result"
    line, trace = 0, error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename.startswith("test ") else line
        trace = trace.tb_next
    lines = source.splitlines()
    return (
        f"{said} in `{lines[line - 1].strip()[:200]}`" if len(lines) > 1 and 0 < line <= len(lines) else said
    )
