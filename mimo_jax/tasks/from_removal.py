"""Builds repair tasks by removing the body of a tested function (report, section 4.2.1)."""

import ast
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mimo_jax.data.python_text import parse_python
from mimo_jax.envs.code.changes import is_setting, is_test, is_test_module
from mimo_jax.envs.code.repair_rows import RepairTask
from mimo_jax.errors import UserError
from mimo_jax.tasks.projects import read_folder
from mimo_jax.tasks.reasons import LeftOut, Results
from mimo_jax.tasks.validation import build_each, check_runner, validated_row
from mimo_jax.tasks.workbench import Workbench

_SHORTEST_COPY = 40  # Characters other than spaces. A shorter body recurs by chance.

Function = ast.FunctionDef | ast.AsyncFunctionDef


def build_by_removal(
    bench: Workbench,
    folder: str | os.PathLike[str],
    *,
    limit: int | None = None,
    runner: str = "pytest",
    image: str | None = None,
) -> Results:
    """Builds a repair task from each function or method that has a docstring and that a test names.

    The function loses its body. The test modules that name it leave the workspace, and become hidden tests.

    Args:
      bench: The workbench, whose sandboxes run the tests.
      folder: The project's root, which is only read.
      limit: The most rows to make.
      runner: "pytest" or "unittest".
      image: A container image to run the tests in.

    Returns:
      An iterator with a dict for each function: its `id`, and its `row` or the `reason` why it has none.

    Raises:
      UserError: If the folder cannot be read, is too large or has no tests, or the runner is unknown.
    """
    check_runner(runner)
    root = Path(folder).expanduser()
    files = read_folder(root)
    words = {path: set(re.findall(rb"\w+", files[path])) for path in filter(is_test_module, files)}
    if not words:
        raise UserError(f"{root} has no test module, such as tests/test_a.py; give the project's root")

    def row(identifier: str, path: str, name: str, function: Function) -> dict[str, Any]:
        if not ast.get_docstring(function):
            raise LeftOut("it has no docstring to say what it should do")
        if not (tests := {test: files[test] for test in words if function.name.encode() in words[test]}):
            raise LeftOut("no test module names it")
        emptied, body = _without_body(files[path], function)
        visible = {other: content for other, content in files.items() if other not in tests} | {path: emptied}
        if copy := _copy_of(body, visible):
            raise LeftOut(f"its body is also in {copy}")
        statement = (
            f"`{name}` in `{path}` is not implemented. Write it, so that it does what its docstring says."
        )
        reference = {path: files[path]}
        task = RepairTask(statement, visible, tests, reference=reference, runner=runner, image=image)
        return validated_row(bench.sandboxes, identifier, task)

    candidates, unread = {}, []
    sources = [path for path in files if path.endswith(".py") and not is_test(path) and not is_setting(path)]
    for path in sources:
        try:
            for name, function in _functions(parse_python(files[path].decode("utf-8-sig")).body):
                candidates[f"{root.resolve().name}/{path}::{name}"] = path, name, function
        except (SyntaxError, UnicodeDecodeError):
            unread.append({"id": f"{root.resolve().name}/{path}", "reason": "it is not Python in UTF-8"})
    return itertools.chain(unread, build_each(row, candidates, limit))


def _functions(body: list[ast.stmt], owner: str = "") -> Iterator[tuple[str, Function]]:
    for node in body:
        if isinstance(node, Function):
            yield owner + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{owner}{node.name}.")


def _without_body(source: bytes, function: Function) -> tuple[bytes, bytes]:
    """Returns the file without the function's code and comments after its docstring, and what was cut."""
    docstring, *statements = function.body
    lines, start, end = source.splitlines(keepends=True), docstring.end_lineno or 0, function.end_lineno or 0
    indent = lines[docstring.lineno - 1][: docstring.col_offset]
    if not statements or statements[0].lineno == start or indent.strip():
        raise LeftOut("it has no body on lines of its own")
    for number, line in enumerate(lines[end:], end + 1):
        if line.startswith(indent) and line.lstrip().startswith(b"#"):
            end = number
        elif line.strip():
            break
    stub = indent + b"raise NotImplementedError" + (b"\r\n" if lines[start - 1].endswith(b"\r\n") else b"\n")
    return b"".join([*lines[:start], stub, *lines[end:]]), b"".join(lines[start:end])


def _copy_of(body: bytes, files: dict[str, bytes]) -> str | None:
    if len(squeezed := b"".join(body.split())) < _SHORTEST_COPY:
        return None
    return next((path for path, content in files.items() if squeezed in b"".join(content.split())), None)
