"""Runs the policy's code, and answers the tester's calls. It is not trusted, and never sees a test."""

from __future__ import annotations

import sys
import types

from . import late_site
from .channel import READY, Channel, allow_cpu


def main() -> None:
    late_site.install()
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module).update(exit=sys.exit, quit=sys.exit)  # `site` would have defined these.

    def load(sources: list[str], names: list[str]) -> dict[str, object]:
        for source in sources:
            exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        return {name: vars(module)[name] for name in names if name in vars(module)}

    channel = Channel({"load": load, "allow_cpu": allow_cpu}, permits=lambda operation, values: True)
    channel.write(READY)
    channel.serve()
