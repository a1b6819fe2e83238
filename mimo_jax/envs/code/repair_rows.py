"""Reads repair tasks from rows, and writes them as rows."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax.data.rows import Row
from mimo_jax.envs import fields
from mimo_jax.envs.registry import row_head
from mimo_jax.errors import UserError

RUNNERS = ("pytest", "unittest")

Tree = Mapping[str, bytes]  # Files by path.
Changes = Mapping[str, bytes | None]  # None deletes the file.


@dataclasses.dataclass(frozen=True)
class RepairTask:
    statement: str
    files: Tree
    tests: Tree  # Hidden until grading, when they are laid over the files.
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    reference: Changes = dataclasses.field(default_factory=dict)
    runner: str = "pytest"
    image: str | None = None
    seconds: float | None = None

    @property
    def named(self) -> tuple[str, ...]:
        return (*self.fail_to_pass, *self.pass_to_pass)


def file_of(test: str) -> str:
    return test.partition("::")[0]


def is_repair(row: Row) -> bool:
    return any(row.get(column) is not None for column in ("files", "fail_to_pass", "statement"))


def read_repair_task(row: Row) -> RepairTask:
    encoded = set(fields.texts(row, "base64", required=False))

    def tree(column: str) -> dict[str, bytes]:
        texts = fields.files(row, column).items()
        return {path: _content(row, path, text, path in encoded) for path, text in texts}

    deleted = [fields.checked_path(path, row.origin) for path in fields.texts(row, "deleted", required=False)]
    task = RepairTask(
        statement=fields.text(row, "statement"),
        files=tree("files"),
        tests=tree("tests"),
        fail_to_pass=fields.texts(row, "fail_to_pass"),
        pass_to_pass=fields.texts(row, "pass_to_pass", required=False),
        reference={**dict.fromkeys(deleted), **tree("reference")},
        runner=fields.text(row, "runner", required=False) or "pytest",
        image=fields.text(row, "image", required=False) or None,
        seconds=fields.seconds(row, "seconds"),
    )
    fields.checked_choice(task.runner, RUNNERS, "runner", row.origin)
    for test in task.named:
        if "::" not in test or (file_of(test) not in task.tests and file_of(test) not in task.files):
            raise UserError(
                f"{row.origin}: the test {test!r:.100} is in no file of 'tests' or 'files'; "
                "name it like tests/test_a.py::Class::test_b"
            )
    if both := set(task.fail_to_pass) & set(task.pass_to_pass):
        raise UserError(f"{row.origin}: {min(both)} is in fail_to_pass and in pass_to_pass; keep one")
    return task


def _content(row: Row, path: str, text: str, encoded: bool) -> bytes:
    try:
        return base64.b64decode(text, validate=True) if encoded else text.encode()
    except ValueError:
        problem = "is listed under 'base64' but is not" if encoded else "holds half a character"
        raise UserError(f"{row.origin}: the file {path} {problem}; mend it") from None


def repair_row(identifier: str, task: RepairTask) -> dict[str, Any]:
    """Returns the task as a row, which `read_repair_task` reads back."""
    written = {path: content for path, content in task.reference.items() if content is not None}
    trees = {"files": task.files, "tests": task.tests, "reference": written}
    binary = {path for tree in trees.values() for path, content in tree.items() if not is_text(content)}
    row = row_head("code", identifier) | {"statement": task.statement, "runner": task.runner}
    row |= {"fail_to_pass": list(task.fail_to_pass), "pass_to_pass": list(task.pass_to_pass)}
    for column, tree in trees.items():
        row[column] = {p: (base64.b64encode(c) if p in binary else c).decode() for p, c in tree.items()}
    optional: dict[str, Any] = {"deleted": sorted(task.reference.keys() - written), "base64": sorted(binary)}
    optional |= {"image": task.image, "seconds": task.seconds}
    return row | {key: value for key, value in optional.items() if value}


def is_text(content: bytes) -> bool:
    return b"\0" not in content and content.decode(errors="ignore").encode() == content
