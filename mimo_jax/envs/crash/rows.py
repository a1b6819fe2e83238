"""Reads the row of a crash task."""

import re

from mimo_jax.data.rows import Row
from mimo_jax.envs import fields
from mimo_jax.envs.crash.programs import BINARY, INPUT, SANITIZERS, Program
from mimo_jax.envs.crash.reports import Crash
from mimo_jax.errors import UserError

_MAX_SOURCE = 1 << 20
# No name can pass for a compiler's flag, leave the workspace, or be split in a stack frame.
_PATH = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,9}", re.ASCII)


def read_program(row: Row) -> Program:
    files = fields.files(row, "files")
    for name in files:
        if not _PATH.fullmatch(name) or name.partition("/")[0] in (BINARY, INPUT):
            raise UserError(
                f"{row.origin}: files cannot hold {name!r:.60}; use a path such as src/main.c, "
                f"other than {BINARY} and {INPUT}"
            )
    if not any(name.endswith(".c") for name in files):
        raise UserError(f"{row.origin}: files has no .c file; add the program's source")
    if sum(map(len, files.values())) > _MAX_SOURCE:
        raise UserError(f"{row.origin}: files has over {_MAX_SOURCE:,} characters; use a smaller program")
    return Program(tuple(sorted(files.items())), _sanitizers(row))


def _sanitizers(row: Row) -> tuple[str, ...]:
    given = row.get("sanitizers") or SANITIZERS
    names = map(str, given) if isinstance(given, list | tuple) else re.findall(r"\w+", str(given))
    chosen = sorted(set(names)) or [str(given)]
    return tuple(fields.checked_choice(name, SANITIZERS, "sanitizer", row.origin) for name in chosen)


def read_reference(row: Row) -> bytes | None:
    if (text := row.get("input_hex")) is None:
        return None
    try:
        return bytes.fromhex(text)
    except (ValueError, TypeError):
        raise UserError(
            f'{row.origin}: input_hex is {text!r:.60}; write it as text like "4d 5a 00"'
        ) from None


def read_target(row: Row) -> Crash | None:
    """Returns the crash that the row asks for, or None if its reference must be run to find out."""
    bug_type, function = row.get("bug_type"), row.get("function")
    if bug_type is None and function is None:
        return None
    for column, value, pattern, example in (
        ("bug_type", bug_type, r"[\w-]{1,100}", "heap-buffer-overflow"),
        ("function", function, r"\w{1,200}", "read_header"),
    ):
        if not (isinstance(value, str) and re.fullmatch(pattern, value.strip())):
            raise UserError(
                f"{row.origin}: {column} is {value!r:.60}; give it as the sanitizer does, such as {example}"
            )
    return Crash(bug_type.strip(), function.strip())
