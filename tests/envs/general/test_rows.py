import csv
import json
import random

import pyarrow
import pytest
from envs.general.bank import BALANCES, BANK, PAID, bank_row, no_sandbox, opened
from pyarrow import parquet

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.envs.general.environment import General
from mimo_jax.errors import UserError
from mimo_jax.judges.rules import RuleJudge

SHOW = BANK["operations"][0]


def bank(**changes):
    return {"software": [BANK | changes]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rubric": []}, "has no rubric"),
        ({"rubric": "[{"}, "column 'rubric' is '.*', which is not valid JSON"),
        (
            {"rubric": [PAID | {"equal": 1}]},
            r"rubric\[0\] has the unknown key 'equal'; did you mean 'equals'",
        ),
        ({"rubric": [PAID | {"file": "a"}]}, "exactly one of sql, file, answer, script"),
        ({"rubric": [{"text": "x", "sql": "SELECT 1"}]}, "asks nothing"),
        ({"rubric": [{"text": "x", "answer": "42"}]}, 'write "answer": true'),
        ({"rubric": [{"text": "x", "script": "if"}]}, "not Python"),
        ({"rubric": [{"text": "x", "answer": True, "judge": True}]}, "needs a judge that reads"),
        ({"rubric": [{"text": "x", "answer": True, "contains": [" "]}]}, "must be text or a list of texts"),
        ({"rubric": [PAID | {"sql": "SELECT x FROM accounts"}]}, "no such column: x"),
        ({"rubric": [PAID | {"equals": float("nan")}]}, "finite number"),
        ({"rubric": [PAID | {"equals": [{"balance": 130}]}]}, "list of values or of rows"),
        ({"files": {"../a": "x"}}, "no path inside the workspace"),
        ({"files": {"/etc/a": "x"}}, "no path inside the workspace"),
        ({"files": {"a": "x", "a/b": "y"}}, "both a file and a folder"),
        ({"files": {"bin/bank": "x"}, "interface": "cli"}, "in the way"),
        ({"interface": "clli"}, "did you mean 'cli'"),
        ({"may_change": [BALANCES | {"table": "account"}]}, "did you mean 'accounts'"),
        ({"may_change": [BALANCES | {"update": ["balanse"]}]}, "did you mean 'balance'"),
        ({"may_change": [BALANCES | {"where": "nam = 1"}]}, "no such column: nam"),
        ({"may_change": [{"table": "memos"}]}, "allows nothing"),
        ({"reference": {"calls": [{"name": "mov"}]}}, "did you mean 'move'"),
        ({"reference": {"files": {"a": "x"}}}, "the reference writes files"),
        (bank(schema=[BANK["schema"], "CREATE TABLE t (_ROWID_)"]), "the column _rowid_ of t"),
        (bank(name="a b"), "is no name"),
        (bank(schema="CREATE TABEL t (x)"), "the schema of bank: .*syntax error"),
        (bank(schema="CREATE TABLE t (x DEFAULT CURRENT_TIMESTAMP)"), "would differ from run to run"),
        (bank(rows={"accounts": [{"name": "a"}, {"name": "a"}]}), "row 2 of accounts: UNIQUE"),
        (bank(rows={"accounts": [["a", 1]]}), r"accounts\[0\] must be an object"),
        (bank(operations=[SHOW, SHOW]), "two of the operation 'show'"),
        (bank(operations=[SHOW | {"sql": "SELECT :nme"}]), "operation show: .*nme"),
        (bank(operations=[SHOW | {"sql": "SELECT ?"}]), "operation show"),
        (bank(operations=[SHOW | {"sql": "SELECT 1; SELECT 2"}]), "one statement"),
        (bank(operations=[SHOW | {"sql": "SELECT date('now')"}]), "would differ from run to run"),
        (bank(operations=[SHOW | {"parameters": {"name": "str"}}]), "did you mean 'string'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place_and_remedy(changes, message):
    with pytest.raises(UserError, match=f"^bank.jsonl line 1.*{message}") as refusal:
        opened(bank_row(**changes))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("options", [{"interface": "gui"}, {"partial_credit": "no"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(UserError, match=r"env\.options\."):
        opened(bank_row(), **options)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_damaged_row_is_refused_or_else_runs():
    rng, environment, ran = random.Random(0), General(no_sandbox, RuleJudge()), 0
    junk = [None, 0, -1, 1.5, 10**400, True, "", "x", "\ud800", "\0", [], [[]], [None], [{}], {}, {"a": {}}]
    for _ in range(500):
        row = bank_row()
        container, key = rng.choice(list(places(row)))
        container[key] = rng.choice(junk)
        try:
            task = environment.task(Row(row, "row"))
        except UserError:
            continue
        with environment.start(task) as episode:
            ran += episode.play(environment.solution(task) or Solution()).reward in (0, 1)
    assert 50 < ran < 450


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_rows_read_back_from_other_formats_grade_the_same(suffix, tmp_path):
    [record] = General.generators["records"]("test")[:1]
    other = bank_row(rubric=[PAID | {"equals": "130"}], id="bank", format_version=1)
    path, rows = tmp_path / f"tasks.{suffix}", [record, other]
    if suffix == "parquet":  # Each row gets the other's tables, columns and parameters, as nulls.
        other["software"][0]["operations"] = [
            BANK["operations"][1] | {"sql": "UPDATE accounts SET balance = 130"}
        ]
        other["may_change"][0]["where"] = "1"
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(record))
            writer.writeheader()
            for row in rows:
                writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    environment = General(no_sandbox, RuleJudge())
    for row in registry.read_task_rows(path):
        assert registry.environment_of(row) == "general"
        task = environment.task(row)
        for solution, reward in ((environment.solution(task), 1), (Solution("Done."), 0)):
            with environment.start(task) as episode:
                assert episode.play(solution).reward == reward


def test_a_row_that_names_no_environment_is_recognized():
    assert registry.environment_of(Row(bank_row(env=None), "row")) == "general"
