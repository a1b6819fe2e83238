"""`generated:records`: read one record and write another. Small enough to learn from scratch."""

import itertools
import random
from typing import Any

from mimo_jax.data.generated import SPLITS
from mimo_jax.envs.general.office.cast import call, item
from mimo_jax.envs.registry import row_head

_IDS, _CODES, _RECORDS = range(10, 100), range(1000, 10_000), 4
_TRAIN_ROWS = 4096
_OPERATIONS = [
    {
        "name": "get",
        "description": "Read a code.",
        "parameters": {"id": "integer"},
        "sql": "SELECT code FROM records WHERE id = :id",
        "result": "value",
    },
    {
        "name": "set",
        "description": "Write a code.",
        "parameters": {"id": "integer", "code": "string"},
        "sql": "UPDATE records SET code = :code WHERE id = :id RETURNING 'ok'",
        "result": "value",
    },
]


def records_rows(split: str) -> list[dict[str, Any]]:
    """No pair of ids occurs twice, within or across splits. Codes are drawn anew for each task."""
    pairs = list(itertools.permutations(_IDS, 2))
    random.Random(0).shuffle(pairs)
    rng = random.Random(split)
    return [_row(source, target, rng) for source, target in pairs[SPLITS[split]][:_TRAIN_ROWS]]


def _row(source: int, target: int, rng: random.Random) -> dict[str, Any]:
    others = [key for key in rng.sample(_IDS, _RECORDS) if key not in (source, target)]
    ids = sorted([source, target, *others][:_RECORDS])
    codes = dict(zip(ids, map(str, rng.sample(_CODES, _RECORDS)), strict=True))
    store = {
        "name": "records",
        "schema": "CREATE TABLE records (id INTEGER PRIMARY KEY, code TEXT)",
        "rows": {"records": [{"id": key, "code": code} for key, code in codes.items()]},
        "operations": _OPERATIONS,
    }
    query = f"SELECT code FROM records WHERE id = {target}"
    calls = [call("get", id=source), call("set", id=target, code=codes[source])]
    return {
        **row_head("general", f"records-{source}-{target}"),
        "prompt": f"Copy the code of {source} to {target}.",
        "software": [store],
        "rubric": [item("The code is copied.", query, codes[source])],
        "may_change": [{"table": "records", "where": f"id = {target}", "update": ["code"]}],
        "reference": {"calls": calls, "answer": "Done."},
    }
