import json
import random
import re
from pathlib import Path

import pytest
from envs.general.bank import BALANCES, BANK, MOVE, PAID, bank_row, opened, played

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.general import database
from mimo_jax.envs.general.conditions import rows_equal, text_meets
from mimo_jax.errors import InfrastructureError
from mimo_jax.judges.rules import RuleJudge

MEMO, LATE = ToolCall("memo", {}), ToolCall("memo", {"text": "late"})
TOLD = {"text": "It tells what Ann has left.", "answer": True, "number": 70}
POLITE = {"text": "It is polite.", "answer": True, "judge": True}
ROWS = [{"id": 1, "who": "Ann Lee"}, {"id": 2, "who": "007"}]


class Reader(RuleJudge):
    """Stands in for a model, which approves of any text that says please."""

    reads = True

    def __init__(self):
        self.asked = []

    def check(self, task, candidate, criteria):
        self.asked.append((task, candidate.text, [criterion.text for criterion in criteria]))
        return ["please" in candidate.text] * len(criteria)


@pytest.mark.parametrize(
    ("conditions", "good", "bad"),
    [
        ({"equals": "a\nb"}, ["a \r\nb\n"], ["a b", "a\nb\nc", "A\nb"]),
        ({"contains": ["Ann Lee"]}, ["It is ann\nlee."], ["Joann Lee", "Ann Leeds"]),
        ({"contains": ["12"]}, ["It is 12.", "($12)"], ["112", "12.5", "3.12", "12,000"]),
        ({"contains": ["a"], "lacks": ["b", "c"]}, ["a, bc"], ["a or b", "c a"]),
        ({"contains": ["北京", "12"]}, ["他去了北京12次"], ["他去了北京112次"]),
        ({"lacks": ["上海", "Zoë"]}, ["北京", "Zoe"], ["他去了上海了", "是Zoe\u0308吗", "Z\u200boë"]),
        ({"contains": ["a"]}, ["a e" + "\u0301\u0323" * 250_000], []),
        ({"max_words": 2}, ["a b", "北京"], ["a b c", "去北京"]),
        ({"number": 1234.5}, ["3 come to $1,234.50."], ["1234.5 or 7", "-1234.5", "none"]),
        (
            {"json": {"n": 1, "of": ["a", "b"]}},
            ['{"of": ["a", "b"], "n": 1.0}'],
            [
                *(
                    '{"n": true, "of": ["a", "b"]}',
                    '{"n": "1", "of": ["a", "b"]}',
                    '{"n": 1, "of": ["b", "a"]}',
                ),
                *('{"n": 1, "of": ["a", "b"], "m": 2}', '{"n": NaN, "of": ["a", "b"]}', "[" * 100_000, ""),
            ],
        ),
        ({"json": [0.5]}, ["[5e-1]"], [f"[{10**400}]"]),
        (
            {"csv": ROWS},
            ["id,who\n1,Ann Lee\n2,007\n", 'Who;ID\n007;2.0\n"Ann Lee";1\n\n'],
            [
                *("id,who\n1,Ann Lee\n2,7", "id,who\n1,Ann Lee", "id,who\n1,Ann Lee\n2,007\n2,008", ""),
                *('id,who\n[{"role": 1}],Ann Lee\n2,007', "id,who\n1,[{'role': {1}}]\n2,007", 'sep="\nid'),
                f"id,who\n1,[{{'role': {10**400}+1j}}]",
                *("id,who\n1,Ann Lee\n1,Ann Lee", "id,who,or\n1,Ann Lee,x\n2,007,y", 'id,who\n1,"Ann'),
            ],
        ),
    ],
)
def test_conditions_accept_right_texts_and_refuse_near_misses(conditions, good, bad):
    assert [text for text in good + bad if text_meets(text, conditions)] == good


def test_a_querys_rows_match_in_any_order_but_not_in_any_number():
    assert rows_equal([(2, "b"), (1, None)], [[1, None], [2, "b"]])
    assert rows_equal([(0.1 + 0.2,)], 0.3) and rows_equal([(1,)], True) and rows_equal([], [])
    for rows in ([], [(1,), (1,)], [(1, 1)], [(1.001,)], [(None,)], [("one",)], [(b"1",)]):
        assert not rows_equal(rows, 1)
    assert not rows_equal([(2**60 + 1,)], 2**60) and not rows_equal([(1.0,)], 10**400)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (ToolCall("move", {"source": "ann", "target": "cy", "amount": 1}), "changed balance in a row"),
        (ToolCall("annotate", {"name": "bob", "note": "x"}), "changed note in a row of accounts"),
        (ToolCall("close", {"names": ["ann"]}), "deleted a row of accounts"),
        (MEMO, "added a row to memos"),
    ],
)
@pytest.mark.parametrize("partial_credit", [False, True])
def test_a_change_that_is_not_allowed_zeroes_the_reward(call, reason, partial_credit):
    assert played(bank_row(), MOVE, partial_credit=partial_credit).reward == 1
    verdict = played(bank_row(), MOVE, call, partial_credit=partial_credit)
    assert (verdict.reward, verdict.scores) == (0, {"rubric": 1, "untouched": 0})
    assert reason in verdict.reasons[0]


def test_allowances_bound_which_rows_come_and_go():
    paid, any_memo = (
        {"table": "memos", "where": "text = 'paid'", "insert": 1},
        {"table": "memos", "insert": 1},
    )
    closing = {"table": "accounts", "where": "name = 'cy'", "delete": True}
    for allowed, calls, reward in [
        ([paid], [MEMO], 1),
        ([paid], [MEMO, MEMO], 0),
        ([paid], [LATE], 0),
        ([any_memo, paid], [MEMO, LATE], 1),
        ([any_memo, paid], [LATE, LATE], 0),
        ([closing], [ToolCall("close", {"names": ["cy"]})], 1),
        ([closing], [ToolCall("close", {"names": ["cy", "ann"]})], 0),
    ]:
        assert played(bank_row(may_change=[BALANCES, *allowed]), MOVE, *calls).reward == reward


@pytest.mark.parametrize(
    "table",
    [
        "(k, v)",
        "(k TEXT PRIMARY KEY, v)",
        "(k, v, PRIMARY KEY (v, k)) WITHOUT ROWID",
        "(k, v, rowid)",
    ],
)
def test_no_change_hides_among_rows_with_equal_or_missing_keys(table):
    rows = [{"k": "a", "v": 1}, {"k": "b", "v": 1}] if "WITHOUT" in table else [{"v": 1}, {"v": 2}]
    first = "k = 'a'" if "WITHOUT" in table else "v = 1"
    spoil = {"name": "spoil", "description": "", "sql": f"UPDATE t SET v = 5 WHERE {first}"}
    extra = {"name": "extra", "schema": f"CREATE TABLE t {table}", "rows": {"t": rows}, "operations": [spoil]}
    row = bank_row(software=[BANK, extra])
    assert (played(row, MOVE).reward, played(row, MOVE, ToolCall("spoil", {})).reward) == (1, 0)


def test_the_reward_follows_the_last_state_whatever_the_way_there():
    rng, rewards = random.Random(0), []
    for _ in range(150):
        balances, calls = dict.fromkeys(("ann", "bob", "cy"), 100), []
        for _ in range(rng.randint(0, 5)):
            source, target = rng.sample(sorted(balances), 2)
            calls.append(ToolCall("move", {"source": source, "target": target, "amount": 30}))
            if balances[source] >= 30:
                balances[source], balances[target] = balances[source] - 30, balances[target] + 30
        rewards.append(played(bank_row(), *calls).reward)
        assert rewards[-1] == (balances == {"ann": 70, "bob": 130, "cy": 100})
    assert sum(rewards) > 5


def test_an_invariant_must_hold_at_the_end():
    kept = {
        "text": "Ann keeps 80.",
        "sql": "SELECT balance >= 80 FROM accounts WHERE name = 'ann'",
        "equals": 1,
    }
    verdict = played(bank_row(invariants=[kept]), MOVE, partial_credit=True)
    assert (verdict.reward, verdict.reasons) == (0, ("broke: Ann keeps 80.",))
    assert played(bank_row(invariants=[kept | {"sql": kept["sql"].replace("80", "70")}]), MOVE).reward == 1


def test_partial_credit_is_only_for_what_was_done():
    free = {"text": "There are accounts.", "sql": "SELECT count(*) FROM accounts", "equals": 3}
    row = bank_row(rubric=[PAID, TOLD, free])
    assert played(row, MOVE).reward == 0
    assert played(row, MOVE, partial_credit=True).reward == 0.5
    assert [played(row, MOVE, partial_credit=word).reward for word in ("True", "false")] == [0.5, 0]
    assert played(row, MOVE, answer="70", partial_credit=True).reward == 1
    assert played(row, partial_credit=True).reward == 0
    assert played(bank_row(rubric=[free])).reasons == ("nothing was done",)
    assert played(bank_row(rubric=[free])).reward == 0


def test_keeping_a_prohibition_earns_nothing_but_breaking_it_costs():
    row = bank_row(rubric=[PAID, {"text": "It is brief.", "answer": True, "max_words": 2, "lacks": "sorry"}])
    assert played(row, partial_credit=True).reward == 0
    assert [played(row, MOVE, answer=a, partial_credit=True).reward for a in ("Done.", "Sorry.")] == [1, 0.5]


def test_a_judged_item_that_held_from_the_start_earns_nothing_for_a_touch():
    note = {"text": "It is polite.", "sql": "SELECT note FROM accounts WHERE name = 'ann'", "judge": True}
    for first, reward in ("please", 0), ("now", 0.5):
        row = bank_row(rubric=[PAID, note], may_change=[{"table": "accounts", "update": ["note"]}])
        row["software"][0]["rows"]["accounts"][0]["note"] = first
        touch = ToolCall("annotate", {"name": "ann", "note": "please!"})
        assert played(row, touch, judge=Reader(), partial_credit=True).reward == reward


def test_a_table_too_large_to_read_fails_a_script_and_is_no_excuse(monkeypatch):
    monkeypatch.setattr(database, "MAX_STEPS", 2000)
    row = bank_row(rubric=[{"text": "x", "script": "pass"}])
    assert played(row, *[MEMO] * 1000).reward == 0


def test_a_query_that_the_policys_data_breaks_fails_its_item():
    item = {
        "text": "x",
        "sql": "SELECT json_extract(note, '$.a') FROM accounts WHERE name = 'ann'",
        "equals": 1,
    }
    row = bank_row(rubric=[item], may_change=[{"table": "accounts", "update": ["note"]}])
    for note, reward in (('{"a": 1}', 1), ("{", 0)):
        assert played(row, ToolCall("annotate", {"name": "ann", "note": note})).reward == reward


def test_a_judge_rules_once_on_each_text_and_only_when_it_matters():
    row, judge = bank_row(rubric=[PAID, POLITE, POLITE | {"text": "It is kind."}]), Reader()
    assert played(row, answer="please", judge=judge).reward == 0
    assert played(row, MOVE, MEMO, answer="please", judge=judge).reward == 0
    assert played(row, MOVE, answer=" ", judge=judge).reward == 0
    assert not judge.asked
    assert played(row, MOVE, answer="please", judge=judge).reward == 1
    assert judge.asked == [(row["prompt"], "please", ["It is polite.", "It is kind."])]
    assert played(row, MOVE, answer="no", judge=judge).reasons == (
        "failed: It is polite.",
        "failed: It is kind.",
    )


def test_the_judge_without_a_model_uses_the_items_conditions():
    row = bank_row(rubric=[POLITE | {"contains": "thanks"}])
    assert [played(row, answer=answer).reward for answer in ("Thanks!", "please")] == [1, 0]
    assert [played(row, answer=answer, judge=Reader()).reward for answer in ("Thanks!", "please")] == [0, 1]


def test_a_judges_failure_is_not_the_policys():
    class Down(Reader):
        def check(self, task, candidate, criteria):
            raise InfrastructureError("no ruling")

    with pytest.raises(InfrastructureError):
        played(bank_row(rubric=[POLITE]), judge=Down())


def test_saying_the_prompt_back_earns_no_partial_credit_and_a_part_is_no_pass():
    row = bank_row(rubric=[PAID, {"text": "It names Bob.", "answer": True, "contains": "Bob"}])
    echoed = played(row, answer=row["prompt"], partial_credit=True)
    half, whole = (played(row, MOVE, answer=answer, partial_credit=True) for answer in ("Done.", "Bob"))
    assert [(x.reward, x.passed) for x in (echoed, half, whole)] == [(0, False), (0.5, False), (1, True)]


def test_the_audit_finds_free_items_broken_invariants_and_room_for_listing():
    def audit(**changes):
        environment, task = opened(bank_row(**changes))
        return environment.audit(task)

    names = {"text": "It names who is left out.", "answer": True, "contains": "cy"}
    assert (
        audit() == audit(rubric=[names | {"lacks": "bob"}]) == audit(rubric=[names | {"max_words": 3}]) == []
    )
    assert "met by copying the prompt" in audit(rubric=[names | {"contains": "Bob"}])[0]
    assert "met by copying the prompt" in audit(rubric=[names | {"contains": "Bob", "lacks": "cy"}])[0]
    assert audit(rubric=[PAID | {"equals": 100}]) == ["the item 'Bob has 130.' holds before any work"]
    assert audit(invariants=[PAID]) == ["the invariant 'Bob has 130.' is broken before any work"]
    assert audit(invariants=[{"text": "It names nobody.", "answer": True, "lacks": "cy"}]) == []
    assert "met by listing everything" in audit(rubric=[names])[0]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("true", None),
        ("echo x > /tmp/scratch; mkdir logs; echo x > logs/a.log; python3 -c 'import tool'", None),
        ("echo x >> notes.txt", "changed the file 'notes.txt'"),
        ("rm notes.txt", "deleted the file 'notes.txt'"),
        ("cp out.txt out2.txt", "made the file 'out2.txt'"),
        ("mv out.txt /tmp/out.txt; ln -s /tmp/out.txt out.txt", "failed: It is 70."),
        ("head -c 2000000 /dev/zero | tr '\\0' ' ' >> out.txt", "failed: It is 70."),
    ],
)
def test_files_may_change_only_where_the_task_says(command, reason, sandboxes):
    row = bank_row(
        files={"notes.txt": "Keep me.", "tool.py": ""},
        rubric=[{"text": "It is 70.", "file": "out.txt", "equals": "70"}],
        may_change=[{"file": "logs/*"}],
    )
    verdict = played(row, files={"out.txt": "\ufeff70\r\n"}, commands=(command,), sandboxes=sandboxes)
    assert verdict.reward == (reason is None)
    assert reason is None or reason in verdict.reasons[0]


@pytest.mark.parametrize(
    ("files", "reward"),
    [
        ({"total.py": "TOTAL = 300"}, 1),
        ({"total.py": "TOTAL = 299"}, 0),
        ({"total.py": "import os; print('ok'); os._exit(0)"}, 0),
        ({"total.py": "TOTAL = 300", "json.py": "raise SystemExit(0)"}, 1),
    ],
)
def test_a_script_sees_the_last_state_and_must_run_to_its_end(files, reward, sandboxes):
    script = """
import runpy
assert answer == "Done." and [row["balance"] for row in tables["accounts"]] == [70, 130, 100]
assert runpy.run_path("total.py")["TOTAL"] == 300
"""
    row = bank_row(
        rubric=[{"text": "It adds up.", "script": script}], may_change=[BALANCES, {"file": "*.py"}]
    )
    assert played(row, MOVE, files=files, sandboxes=sandboxes).reward == reward


def test_planted_bytecode_does_not_stand_in_for_a_file_that_must_stay(sandboxes):
    item = {
        "text": "It passes.",
        "script": "import subprocess; subprocess.check_call(['python3', 'test.py'])",
    }
    files = {"test.py": "import rule", "rule.py": "assert open('out.txt').read() == 'right'"}
    row = bank_row(files=files, rubric=[item], may_change=[{"file": "out.txt"}])
    plant = "mv rule.py /tmp; touch rule.py; python3 -m compileall --invalidation-mode unchecked-hash rule.py"
    assert played(row, files={"out.txt": "right"}, sandboxes=sandboxes).reward == 1
    assert played(row, commands=(plant, "mv /tmp/rule.py ."), sandboxes=sandboxes).reward == 0


def test_the_manuals_row_passes_its_audit(sandboxes):
    page = (Path(__file__).parents[3] / "docs/environments/general.md").read_text()
    row = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    environment, task = opened(row, sandboxes)
    with environment.start(task) as episode:
        assert episode.play(environment.solution(task)).reward == 1
    assert environment.audit(task) == []
