"""A small task that the tests vary: move 30 from Ann's account to Bob's."""

import copy

from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.judges.rules import RuleJudge

MOVE = ToolCall("move", {"source": "ann", "target": "bob", "amount": 30})
BANK = {
    "name": "bank",
    "description": "Accounts.",
    "schema": "CREATE TABLE accounts (name TEXT PRIMARY KEY, balance INT CHECK (balance >= 0), note TEXT);"
    "CREATE TABLE memos (text TEXT);",
    "rows": {"accounts": [{"name": name, "balance": 100} for name in ("ann", "bob", "cy")]},
    "operations": [
        {
            "name": "show",
            "description": "Shows an account.",
            "parameters": {"name": "string"},
            "sql": "SELECT * FROM accounts WHERE name = :name",
            "result": "row",
        },
        {
            "name": "move",
            "description": "Moves money.",
            "parameters": {"source": "string", "target": "string", "amount": "integer"},
            "errors": [
                {"unless": "SELECT 1 FROM accounts WHERE name = :target", "message": "no account {target}"},
                {"if": "SELECT 1 WHERE :amount <= 0", "message": "{amount} is too little"},
            ],
            "sql": [
                "UPDATE accounts SET balance = balance + :amount WHERE name = :target",
                "UPDATE accounts SET balance = balance - :amount WHERE name = :source RETURNING balance",
            ],
            "reply": "{source} has {balance} left",
        },
        {
            "name": "annotate",
            "description": "Sets a note.",
            "parameters": {"name": "string", "note": "string"},
            "sql": "UPDATE accounts SET note = :note WHERE name = :name RETURNING note",
            "result": "value",
        },
        {
            "name": "memo",
            "description": "Adds a memo.",
            "parameters": {"text": {"type": "string", "enum": ["paid", "late"], "default": "paid"}},
            "sql": "INSERT INTO memos VALUES (:text)",
        },
        {
            "name": "close",
            "description": "Closes accounts.",
            "parameters": {"names": "array"},
            "sql": "DELETE FROM accounts WHERE name IN (SELECT value FROM json_each(:names))",
        },
    ],
}
PAID = {"text": "Bob has 130.", "sql": "SELECT balance FROM accounts WHERE name = 'bob'", "equals": 130}
BALANCES = {"table": "accounts", "where": "name IN ('ann', 'bob')", "update": ["balance"]}


def bank_row(**changes):
    row = {"env": "general", "prompt": "Move 30 from Ann to Bob.", "software": [BANK], "rubric": [PAID]}
    row |= {"may_change": [BALANCES], "reference": {"calls": [vars(MOVE)], "answer": "Done."}}
    return copy.deepcopy(row | changes)


def no_sandbox(spec):
    raise AssertionError("this task should need no sandbox")


def opened(row, sandboxes=no_sandbox, judge=None, **options):
    environment = registry.load_environment("general", sandboxes, judge or RuleJudge(), options)
    return environment, registry.task_of(environment, Row(row, "bank.jsonl line 1"))


def start(row, *args, **options):
    environment, task = opened(row, *args, **options)
    return environment.start(task)


def played(row, *calls, answer="Done.", files=None, commands=(), **options):
    with start(row, **options) as episode:
        return episode.play(Solution(answer, calls, files or {}, commands))
