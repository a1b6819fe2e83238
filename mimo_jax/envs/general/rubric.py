"""Atomic, binary rubric items (report, section 4.2.2), each decided by code or by a judge."""

import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.envs.fields import Fields, checked_path
from mimo_jax.envs.general.conditions import CONDITIONS, read_conditions, rows_equal, text_meets, text_of
from mimo_jax.envs.general.database import Database, SqlError, checked_sql
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Candidate, Criterion, Judge
from mimo_jax.sandbox.base import BadFiles, Sandboxes, Spec

ITEM_KEYS = ("text", "sql", "file", "answer", "script", "judge", *CONDITIONS)
MAX_TEXT_BYTES = 1 << 20  # A longer file or answer meets no item.

# The token shows that the script ran to its end, which exit status 0 does not. -I keeps the policy's files
# off the import path.
_RUN_SCRIPT = """
import json, sys
def run(script, token, **names):
    exec(compile(script, "script", "exec"), {"__name__": "__main__", **names})
    print(token)
run(**json.load(sys.stdin))
"""


@dataclasses.dataclass(frozen=True)
class Item:
    text: str  # What is true of good work.
    kind: str  # What it looks at: "sql", "file", "answer" or "script".
    source: str  # The query, the path or the Python.
    conditions: Mapping[str, Any]  # For a judged item, these are the `rules` judge's rule.
    judged: bool


@dataclasses.dataclass(frozen=True)
class State:
    """Everything that grading can look at."""

    database: Database
    files: Mapping[str, bytes]
    answer: str = ""


def read_item(fields: Fields) -> Item:
    kind, judged = fields.one_of("sql", "file", "answer", "script"), fields.get("judge", bool, False)
    conditions = read_conditions(fields, of_query=kind == "sql" and not judged)
    source = "" if kind == "answer" else fields.get(kind, str)
    if kind == "answer" and fields.values["answer"] is not True:
        raise UserError(f'{fields.where}: write "answer": true, and give the right one under "equals"')
    if kind == "script":
        if conditions or judged:
            raise UserError(f"{fields.where}: a script takes no condition and no judge; let it assert")
        try:
            compile(source, "script", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UserError(f"{fields.where}: the script is not Python ({error}); mend it") from None
    elif kind == "file":
        checked_path(source, fields.where)
    elif not (conditions or judged):
        raise UserError(f"{fields.where} asks nothing; add 'judge' or one of {', '.join(CONDITIONS)}")
    if kind == "sql":
        checked_sql(source, fields.where)
    return Item(fields.get("text", str), kind, source, conditions, judged)


def seen(item: Item, state: State) -> str | None:
    """Returns the text that an item looks at, or None if there is none."""
    if item.kind == "sql":
        try:
            return text_of(rows) if (rows := state.database.query(item.source)) else None
        except SqlError:  # It ran on the initial state, so the policy's data broke it.
            return None
    if item.kind == "answer":
        return state.answer if state.answer.strip() and len(state.answer) <= MAX_TEXT_BYTES else None
    data = state.files.get(item.source)
    if data is None or len(data) > MAX_TEXT_BYTES:
        return None
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def holds(item: Item, state: State, sandboxes: Sandboxes) -> bool:
    """Decides an item by code, without the judge."""
    conditions = dict(item.conditions)
    if item.kind == "script":
        return _script_passes(item.source, state, sandboxes)
    if item.kind == "sql" and "equals" in conditions:
        try:
            rows = state.database.query(item.source)
        except SqlError:
            return False
        return rows_equal(rows, conditions.pop("equals")) and text_meets(text_of(rows), conditions)
    return (text := seen(item, state)) is not None and text_meets(text, conditions)


def _script_passes(script: str, state: State, sandboxes: Sandboxes) -> bool:
    try:
        tables = {name: list(rows.values()) for name, rows in state.database.tables().items()}
        sandbox = sandboxes(Spec(files=state.files))
    except (SqlError, BadFiles):  # The policy left more data than the limits allow.
        return False
    token = secrets.token_hex(16)
    given = {"script": script, "token": token, "answer": state.answer, "tables": tables}
    with sandbox:
        ran = sandbox.run(["python3", "-I", "-c", _RUN_SCRIPT], json.dumps(given, default=bytes.hex).encode())
    return ran.status == 0 and ran.stdout.rstrip().endswith(token.encode())


def rulings(items: Sequence[Item], prompt: str, state: State, judge: Judge) -> list[bool]:
    """Decides items by the judge, with one question for each distinct text."""
    passed = [False] * len(items)
    texts = [seen(item, state) for item in items]
    for text in dict.fromkeys(text for text in texts if text is not None):
        places = [place for place, other in enumerate(texts) if other == text]
        criteria = [_criterion(items[place]) for place in places]
        ruled = judge.check(prompt, Candidate(text, files=state.files), criteria)
        for place, ruling in zip(places, ruled, strict=True):
            passed[place] = ruling
    return passed


def _criterion(item: Item) -> Criterion:
    if not item.conditions:
        return Criterion(item.text)
    return Criterion(item.text, lambda work: float(text_meets(work.text, item.conditions)))
