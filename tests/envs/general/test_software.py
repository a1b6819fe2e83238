import random

import pytest
from envs.general.bank import BANK, MOVE, bank_row, opened, played, start

from mimo_jax.agents.tools import call_tool
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.general import database
from mimo_jax.errors import UserError

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def caller(episode):
    return lambda tool, **arguments: call_tool(episode.tools, ToolCall(tool, arguments))


def with_operation(sql, **more):
    operation = {"name": "extra", "description": "One more.", "sql": sql, **more}
    return bank_row(software=[BANK | {"operations": [*BANK["operations"], operation]}])


def test_operations_keep_state_and_give_their_results_and_errors():
    with start(bank_row()) as episode:
        call = caller(episode)
        assert call("move", source="ann", target="bob", amount=30) == "ann has 70 left"
        assert call("show", name="bob") == '{"name": "bob", "balance": 130, "note": null}'
        assert call("show", name="zed") == "Error: not found"
        assert call("move", source="ann", target="zed", amount=1) == "Error: no account zed"
        assert call("move", source="ann", target="bob", amount=-4) == "Error: -4 is too little"
        assert call("move", source="ann", target="bob", amount="1") == "Error: amount must be of type integer"
        assert call("memo") == "ok"
        assert call("memo", text="soon") == "Error: text must be one of paid, late"
        assert call("close", names=["ann", "cy"]) == "ok"
        assert [call("show", name=name)[:5] for name in ("ann", "bob", "cy")] == ["Error", '{"nam', "Error"]


@pytest.mark.parametrize(("source", "amount", "error"), [("ann", 101, "CHECK"), ("zed", 5, "not found")])
def test_a_failed_operation_is_undone_whole(source, amount, error):
    with start(bank_row()) as episode:
        assert error in caller(episode)("move", source=source, target="bob", amount=amount)
        assert '"balance": 100' in caller(episode)("show", name="bob")


def test_episodes_share_no_state_and_a_graded_one_takes_no_calls():
    environment, task = opened(bank_row())
    with environment.start(task) as first, environment.start(task) as second:
        call_tool(first.tools, MOVE)
        assert (first.verdict("").reward, second.verdict("").reward) == (1, 0)
        assert call_tool(second.tools, MOVE) == "Error: the task is over"


def test_any_text_stays_a_value():
    pieces = [
        "'",
        '"',
        ";",
        "--",
        ":name",
        "?",
        "{note}",
        "%",
        "\\",
        "\n",
        " OR 1",
        "é",
        "\0",
        "DROP TABLE memos",
    ]
    rng = random.Random(0)
    row = bank_row(may_change=[{"table": "accounts", "where": "name = 'ann'", "update": ["note"]}])
    with start(row) as episode:
        for _ in range(200):
            text = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
            assert caller(episode)("annotate", name="ann", note=text) == text
            assert caller(episode)("annotate", name=f"bob{text}", note="x") == "Error: not found"
        assert episode.verdict("").scores["untouched"] == 1


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("move", {"source": "ann", "target": "bob", "amount": 10**30}),
        ("move", {"source": "ann", "target": "bob", "amount": 10**5000}),
        ("annotate", {"name": "ann", "note": "x" * 100_000}),
        ("annotate", {"name": "ann", "note": "\ud800"}),
        ("close", {"names": [float("nan")]}),
    ],
    ids=range(5),
)
def test_a_value_that_sqlite_cannot_hold_is_the_policys_mistake(tool, arguments):
    with start(bank_row()) as episode:
        assert caller(episode)(tool, **arguments).startswith("Error: ")
        assert call_tool(episode.tools, MOVE) == "ann has 70 left"
        assert episode.verdict("").reward == 1


def test_printf_is_still_sqlites():
    found = database.Database().query("SELECT printf('%,d: $%6.2f for %Q, 100%%', 1234, 2.5, 'it''s')")
    assert found == [("1,234: $  2.50 for 'it''s', 100%",)]


def test_a_reply_names_values_and_nothing_else():
    row = with_operation("SELECT 1 AS n", reply="{n} {n.__class__} {0} {other}")
    with start(row) as episode:
        assert caller(episode)("extra") == "1 {n.__class__} {0} {other}"


@pytest.mark.parametrize(
    "sql",
    [
        "ATTACH '{path}' AS other",
        "VACUUM INTO '{path}'",
        "PRAGMA foreign_keys = OFF",
        "SELECT load_extension('{path}')",
        "SELECT fts3_tokenizer('simple')",
        "CREATE VIRTUAL TABLE words USING fts5(text)",
        "CREATE TEMP TABLE scratch (x)",
        "DROP TABLE memos",
        "COMMIT",
        "UPDATE sqlite_master SET sql = ''",
    ],
)
def test_a_task_files_sql_is_confined(sql, tmp_path):
    sql = sql.format(path=tmp_path / "made.db")
    with pytest.raises(UserError, match=r"the schema of bank|not authorized"):
        opened(bank_row(software=[BANK | {"schema": [BANK["schema"], sql]}]))
    with pytest.raises(UserError, match="the item"):
        opened(bank_row(rubric=[{"text": "x", "sql": sql, "equals": 1}]))
    for access in ("read", "write"):
        confined = database.Database()
        with confined.transaction("define") as cursor:
            cursor.execute("CREATE TABLE memos (text)")
        with pytest.raises(database.SqlError), confined.transaction(access) as cursor:
            cursor.execute(sql)
    assert not list(tmp_path.iterdir())


def test_only_operations_write_and_only_schemas_define():
    with pytest.raises(UserError, match="only SELECT is allowed"):
        opened(bank_row(rubric=[{"text": "x", "sql": "DELETE FROM memos", "equals": []}]))
    with pytest.raises(UserError, match="only SELECT is allowed"):
        opened(with_operation("SELECT 1", errors=[{"if": "DELETE FROM memos", "message": "x"}]))
    with pytest.raises(UserError, match="operation extra: not authorized"):
        opened(with_operation("CREATE TABLE more (x)"))


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        (f"{COUNT} SELECT count(*) FROM n", "stopped after"),
        (f"{COUNT} INSERT INTO memos SELECT hex(zeroblob(20000)) FROM n", "would pass 16 MiB"),
        (f"{COUNT} SELECT i FROM n", "the result passes 64 KiB"),
        ("SELECT zeroblob(1000000000)", "passes 64 KiB"),
        ("SELECT printf('%.*c', 100000000, 'x')", "passes 64 KiB"),
        ("SELECT format('%.100000000c', 'x')", "passes 64 KiB"),
    ],
)
def test_an_operation_ends_at_the_limits_and_leaves_no_trace(sql, error):
    with start(with_operation(["INSERT INTO memos VALUES ('first')", sql])) as episode:
        assert error in caller(episode)("extra")
        call_tool(episode.tools, MOVE)
        assert episode.verdict("").reward == 1


@pytest.mark.parametrize("limits", [(10_000, 1e9), (1e18, 0.01)], ids=["steps", "time"])
def test_each_limit_on_work_holds_alone(limits, monkeypatch):
    monkeypatch.setattr(database, "MAX_STEPS", limits[0])
    monkeypatch.setattr(database, "MAX_CPU_SECONDS", limits[1])
    with pytest.raises(database.SqlError, match="stopped after"):
        database.Database().query(f"{COUNT} SELECT count(*) FROM (SELECT i FROM n LIMIT 3000000)")


def test_a_schema_may_have_triggers_views_and_keys_in_any_order():
    schema = """
    CREATE TABLE cards (id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT REFERENCES accounts); -- One; two.
    CREATE INDEX by_owner ON cards (owner);
    CREATE VIEW rich AS SELECT name FROM accounts WHERE balance > 100 AND name != ';';
    CREATE TRIGGER frozen BEFORE UPDATE ON accounts WHEN old.name = 'cy'
    BEGIN SELECT 1; SELECT RAISE(ABORT, 'the account is frozen'); END;
    """
    cards = {"name": "cards", "schema": schema, "rows": {"cards": [{"owner": "ann"}]}}
    cards["schema"] = [BANK["schema"], schema]
    rubric = [{"text": "Bob is rich.", "sql": "SELECT name FROM rich", "equals": "bob"}]
    row = bank_row(software=[cards, BANK | {"schema": []}], rubric=rubric)
    with start(row) as episode:
        assert caller(episode)("annotate", name="cy", note="x") == "Error: the account is frozen"
        assert caller(episode)("close", names=["ann"]) == "Error: a row of cards refers to none of accounts"
    assert played(row, MOVE).reward == 1
