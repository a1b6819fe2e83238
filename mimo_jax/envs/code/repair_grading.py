"""Runs a repair task's tests on an agent's changes, in a fresh sandbox."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from mimo_jax.envs.code import programs
from mimo_jax.envs.code.changes import applied, graded_changes, is_test, is_test_module
from mimo_jax.envs.code.repair_rows import Changes, RepairTask, Tree, file_of
from mimo_jax.envs.code.results import Results, read_results
from mimo_jax.errors import UserError
from mimo_jax.sandbox.base import WORKDIR, Limits, Process, Sandbox, Sandboxes, Spec

MOST_CHANGED_FILES, MOST_CHANGED_BYTES = 2_000, 16 << 20
_PROGRAMS = ("liars", "watch", "plain", "channel", "workspace", "apart", "runner")
_PATIENCE = 4  # The policy's separate run gets this many times the limit, in case of load.
_SPARE = "/opt/pytest"  # Where this machine's pytest is mounted, for sandboxes without one.
_PYTEST = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
# Python imports from PYTHONPATH at start-up, so entries in the working folder are held back until later.
_START = """
set -f; IFS=:; kept=
for entry in $PYTHONPATH; do case $entry in "$PWD" | "$PWD"/*) ;; /*) kept=$kept:$entry ;; esac; done
export GIVEN_PYTHONPATH="$PYTHONPATH" PYTHONPATH="${kept#:}"
exec "$@"
"""
_CANARY = """\
import unittest


class TestValues(unittest.TestCase):
    def test_values(self):
        self.assertEqual(1, 2)
"""


def import_roots(files: Tree) -> list[str]:
    has_src = any(path.startswith("src/") for path in files) and "src/__init__.py" not in files
    return ["", "src"] if has_src else [""]


def open_workspace(sandboxes: Sandboxes, task: RepairTask) -> Sandbox:
    """Makes the agent's sandbox, with a PYTHONPATH for the visible tests unless an image sets its own."""
    roots = [f"{WORKDIR}/{root}".rstrip("/") for root in import_roots(task.files)]
    path = ":".join([*roots, _SPARE] if task.runner == "pytest" else roots)
    variables = {} if task.image else {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return _open(sandboxes, task, task.files, variables)


def oversize(changes: Changes) -> str | None:
    size = sum(len(content or b"") for content in changes.values())
    if len(changes) > MOST_CHANGED_FILES or size > MOST_CHANGED_BYTES:
        return f"over {MOST_CHANGED_FILES} files or {MOST_CHANGED_BYTES >> 20} MiB changed"
    return None


def unconfirmed(sandboxes: Sandboxes, task: RepairTask, changes: Changes) -> tuple[float, list[str]]:
    """Reruns the tests with the code in another sandbox, where it cannot read them or forge results.

    Some tests cannot work that way, so only those count that the reference passes there. Returns their share
    of all the tests, and the reasons why the changes fail any of them.
    """
    results = run_tests(sandboxes, task, changes, apart=True, patience=_PATIENCE)
    due = task.named
    if not all(map(results.passed, due)):
        due = tuple(filter(run_tests(sandboxes, task, task.reference, apart=True).passed, due))
    reasons = results.reasons(due) if due else []
    return len(due) / len(task.named), [f"with the code in another sandbox, {each}" for each in reasons]


def run_tests(
    sandboxes: Sandboxes, task: RepairTask, changes: Changes, apart: bool = False, patience: float = 1
) -> Results:
    """Runs the tests that the task names or, if it names none yet, all of its hidden test modules."""
    changes = graded_changes(task, changes)
    if fault := oversize(changes):
        return Results({}, fault=fault)
    try:
        return _run(sandboxes, task, changes, apart, patience)
    except (programs.FailedToStart, OSError) as error:
        if not changes:
            raise
        _run(sandboxes, task, {}, apart, patience)  # Raises, if the changes are not the cause.
        return Results({}, fault=f"the tests cannot start with these changes: {error}")


def _run(sandboxes: Sandboxes, task: RepairTask, changes: Changes, apart: bool, patience: float) -> Results:
    wanted = map(file_of, task.named) if task.named else filter(is_test_module, task.tests)
    modules = list(dict.fromkeys(wanted))
    canary_file, word = f"test_{secrets.token_hex(4)}.py", secrets.token_hex(16)
    canary = f"{canary_file}::TestValues::test_values"
    tests = {path: content for path, content in task.files.items() if is_test(path) or path in modules}
    tests |= {**task.tests, canary_file: _CANARY.encode()}
    imports = {
        "new_modules": _new_modules(task, changes, modules),
        "roots": import_roots(task.files),
        "spare_packages": [_SPARE],
    }
    job = {
        "word": word,
        "runner": task.runner,
        "modules": [*modules, canary_file],
        "names": [*task.named, canary] if task.named else None,
        "test_files": [path for path in tests if path.endswith(".py")],
        "apart": apart,
    }
    with contextlib.ExitStack() as stack:

        def start(program: str, files: Tree, job: Mapping[str, object]) -> tuple[Process, float]:
            files = applied(files, programs.program_files(*_PROGRAMS))
            sandbox = stack.enter_context(_open(sandboxes, task, files, programs.VARIABLES))
            seconds = patience * (task.seconds or (sandbox.spec.limits or Limits()).seconds)
            command = ["/bin/sh", "-c", _START, "sh", *programs.program_command(program)]
            process = sandbox.start(command, 2 * programs.START_SECONDS + seconds)
            process.send(json.dumps(job).encode() + b"\n")
            return process, seconds

        files, code = applied(task.files, changes), None
        if apart:
            code, _ = start("apart", files, imports)
            programs.await_ready(code)
            # The tests' sandbox needs each module's file to exist, but gets nothing that the policy wrote.
            known = graded_changes(task, task.reference)
            files = applied(task.files, {path: None if known[path] is None else b"" for path in known})
            imports["new_modules"] = {}
        runner, seconds = start("runner", applied(files, tests), job | imports)
        return read_results(runner, word, canary, seconds, code)


def faults_before_repair(sandboxes: Sandboxes, task: RepairTask) -> list[str]:
    """Lists tests that are in the wrong list, and changes of the reference that grading ignores."""
    before = run_tests(sandboxes, task, {})
    found = [f"{test} passes before the repair" for test in task.fail_to_pass if before.passed(test)]
    if task.pass_to_pass:
        found += [f"before the repair, {reason}" for reason in before.reasons(task.pass_to_pass)]
    ignored = task.reference.keys() - graded_changes(task, task.reference).keys()
    return found + [f"the reference changes {path}, which grading ignores" for path in sorted(ignored)]


def _open(sandboxes: Sandboxes, task: RepairTask, files: Tree, variables: Mapping[str, str]) -> Sandbox:
    scripts = frozenset(path for path, content in files.items() if content.startswith(b"#!"))
    spec = Spec(files=files, executables=scripts, image=task.image, variables=variables)
    if task.runner != "pytest":
        return sandboxes(spec)
    try:
        return sandboxes(dataclasses.replace(spec, mounts=_installed_pytest()))
    except UserError:  # A kind of sandbox that takes no mounts will do, if it has a pytest of its own.
        sandbox = sandboxes(spec)
        if sandbox.run(["python3", "-I", "-c", "import pytest"]).status == 0:
            return sandbox
        sandbox.close()
        raise


@functools.cache
def _installed_pytest() -> dict[str, Path]:
    """Returns mounts of this machine's pytest. It is pure Python, so another interpreter can use it."""
    found = {name: importlib.util.find_spec(name) for name in _PYTEST}
    origins = [Path(spec.origin) for spec in found.values() if spec and spec.origin and found["pytest"]]
    paths = [origin.parent if origin.stem == "__init__" else origin for origin in origins]
    paths += [about for path in paths for about in path.parent.glob(f"{path.stem}-*.dist-info")]
    return {f"{_SPARE}/{path.name}": path for path in paths}


def _new_modules(task: RepairTask, changes: Changes, modules: Sequence[str]) -> dict[str, list[str]]:
    """Lists the new files in the tests' import folders, by the top-level module name that each takes."""
    above = {"/".join(path.split("/")[:end]) for path in modules for end in range(path.count("/") + 1)}
    folders = {folder for folder in above if f"{folder}/__init__.py" not in task.files}
    found = collections.defaultdict(list)
    for root in {f"{folder}/".lstrip("/") for folder in (*folders, *import_roots(task.files))}:
        old = {_top_name(path, root) for path in task.files}
        for path, content in changes.items():
            name = _top_name(path, root)
            if content is not None and name.isidentifier() and name not in old:
                found[name].append(path)
    return found


def _top_name(path: str, root: str) -> str:
    """Returns a file's top-level module name when imported from `root`, or "" if it lies elsewhere."""
    return path.removeprefix(root).partition("/")[0].removesuffix(".py") if path.startswith(root) else ""
