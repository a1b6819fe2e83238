import collections
import json
import random
import threading

import pytest
from support.endpoints import Refusal, scripted_endpoint

from mimo_jax.agents.client import ChatClient, EndpointConfig
from mimo_jax.envs import registry
from mimo_jax.envs.general.environment import General
from mimo_jax.errors import UserError
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.tasks.check import reward_faults
from mimo_jax.tasks.files import write_tasks
from mimo_jax.tasks.workspaces import prompts
from mimo_jax.tasks.workspaces.writing import build

pytest.importorskip("openai")

STEPS = {name.lower(): getattr(prompts, name) for name in ("PLAN", "FILE", "PROGRAM", "REVIEW", "TASK")}
PLAN, PROGRAM, TASK = prompts.PLAN_EXAMPLE, prompts.PROGRAM_EXAMPLE, prompts.TASK_EXAMPLE
[FINED] = TASK["rubric"]
FAULT = {"problems": [{"part": "rules/fines.md", "problem": "The fine should be $0.50."}]}


def no_sandbox(spec):
    raise UserError("no sandbox: install one")


class Author:
    """Gives each step's scripted replies in turn, and the last from then on. By default, the examples."""

    def __init__(self, **replies):
        self.replies = {"plan": [PLAN | {"files": []}], "file": [prompts.FILE_EXAMPLE], "program": [PROGRAM]}
        self.replies |= {"review": [{"problems": []}], "task": [TASK]} | replies
        self.asked = collections.defaultdict(list)

    def __call__(self, body):
        messages = body["messages"]
        [step] = [name for name, text in STEPS.items() if messages[0]["content"].endswith(text)]
        self.asked[step].append(messages)
        reply = self.replies[step][min(len(self.asked[step]), len(self.replies[step])) - 1]
        reply = reply(json.loads(messages[1]["content"])) if callable(reply) else reply
        return (
            reply if isinstance(reply, str | Refusal) else f"Here it is.\n```json\n{json.dumps(reply)}\n```"
        )

    def build(self, sandboxes=no_sandbox, judge=None, count=1, retries=1):
        with scripted_endpoint(self) as endpoint:
            client = ChatClient(EndpointConfig(endpoint.url, "scripted", retries=retries))
            environment = General(sandboxes, judge or RuleJudge())
            results = list(build("a library", client, environment, count=count))
        reasons = ["{id}: {reason}".format(**result) for result in results if "reason" in result]
        return [result["row"] for result in results if "row" in result], reasons


def test_the_prompts_own_examples_make_a_task_that_passes_its_audit(sandboxes, tmp_path):
    together = threading.Barrier(2, timeout=60)  # Neither part is written until both have been asked for.

    def at_once(reply):
        return [lambda given: (together.wait(), reply)[1]]

    author = Author(plan=[PLAN], file=at_once(prompts.FILE_EXAMPLE), program=at_once(PROGRAM))
    rows, reasons = author.build(sandboxes)
    assert reasons == [] and rows[0]["files"] == {"rules/fines.md": prompts.FILE_EXAMPLE["text"]}
    write_tasks(tmp_path / "tasks.jsonl", rows)
    [row] = registry.read_task_rows(tmp_path / "tasks.jsonl")
    environment = registry.load_environment(registry.environment_of(row), sandboxes, RuleJudge())
    assert row.get("format_version") == 1
    assert reward_faults(environment, registry.task_of(environment, row), 1) == []


def test_only_the_part_that_the_review_faults_is_written_again(sandboxes):
    wrong = {"text": "A late book costs $5 a day."}
    author = Author(plan=[PLAN], file=[wrong, prompts.FILE_EXAMPLE], review=[FAULT, {"problems": []}])
    [row], _ = author.build(sandboxes)
    assert "$0.50" in row["files"]["rules/fines.md"]
    assert [len(author.asked[step]) for step in STEPS] == [1, 2, 1, 2, 1]
    repair = author.asked["file"][1][1]["content"]
    assert wrong["text"] in repair and "The fine should be $0.50." in repair


def test_repairs_are_bounded():
    author = Author(plan=[PLAN], review=[FAULT])
    rows, reasons = author.build(count=2)
    cause = "no workspace: still inconsistent after 2 repairs: rules/fines.md: The fine should be $0.50."
    assert (rows, reasons) == ([], [f"task 1: {cause}", f"task 2: {cause}"])
    assert [len(author.asked[step]) for step in STEPS] == [1, 3, 1, 3, 0]


def test_programs_that_take_the_same_name_are_repaired():
    def program(given):
        if given["part"] == "loans":
            return PROGRAM
        name = "list_rooms" if "problems" in given else "list_loans"
        listing = {"name": name, "description": "Lists.", "sql": "SELECT * FROM rooms"}
        return {"schema": "CREATE TABLE rooms (name)", "operations": [listing]}

    plan = PLAN | {"files": [], "software": [*PLAN["software"], {"name": "rooms", "tables": ["rooms"]}]}
    [row], _ = Author(plan=[plan], program=[program]).build()
    assert row["software"][1]["operations"][0]["name"] == "list_rooms"


@pytest.mark.parametrize(
    ("step", "reply", "cause"),
    [
        ("plan", "I cannot help.", "valid JSON"),
        ("plan", PLAN | {"files": [{"path": "../up.txt"}]}, "no path inside the workspace"),
        ("plan", PLAN | {"files": [{"path": f"{n}.txt"} for n in range(13)]}, "up to 12 files"),
        ("plan", PLAN | {"software": PLAN["software"] * 2}, "the same name"),
        ("program", PROGRAM | {"schema": "ATTACH ':memory:' AS other"}, "not authorized"),
        (
            "program",
            PROGRAM | {"schema": [PROGRAM["schema"], "CREATE TABLE more (x)"]},
            "exactly these tables",
        ),
        ("program", PROGRAM | {"description": "\ud800"}, "neither text nor"),
        ("review", {}, "needs 'problems'"),
        ("review", FAULT, "there is no part"),
        ("task", TASK | {"software": []}, "unknown key 'software'"),
        ("task", TASK | {"reference": None}, "needs 'reference'"),
        ("task", TASK | {"rubric": [FINED | {"equals": 3}]}, "the reference earns 0, not 1: failed"),
        ("task", TASK | {"may_change": []}, "must not have changed fine"),
        (
            "task",
            TASK | {"rubric": [FINED, {"text": "x", "sql": "SELECT 1", "equals": 1}]},
            "before any work",
        ),
        ("task", TASK | {"rubric": [{"text": "x", "answer": True, "max_words": 50}]}, "claiming success"),
        (
            "task",
            TASK | {"rubric": [{"text": "x", "answer": True, "contains": "2.00"}]},
            "listing everything",
        ),
        ("task", TASK | {"rubric": [{"text": "x", "answer": True, "judge": True}]}, "a judge that reads"),
        ("task", TASK | {"reference": {"calls": [{"name": "charge_fine"}]}}, "needs the argument book"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_goes_back_with_its_cause_and_in_the_end_is_rejected(step, reply, cause):
    author = Author(**{step: [reply, *Author().replies[step]]})
    rows, reasons = author.build()
    assert (len(rows), reasons) == (1, []) and cause in author.asked[step][1][-1]["content"]
    rows, [reason] = Author(**{step: [reply]}).build(retries=0)
    assert rows == [] and cause in reason and "\n" not in reason


@pytest.mark.slow
def test_nonsense_at_any_step_gives_a_reason_and_no_row():
    rng = random.Random(0)
    junk = ["", "[]", "[[1]]", '{"a": NaN}', '{"text": 7}', '{"problems": [7]}', "{" * 5000, Refusal(400)]
    for step in STEPS:
        for reply in rng.sample(junk, 3):
            rows, reasons = Author(**{"plan": [PLAN], step: [reply]}).build(retries=0)
            assert (rows, len(reasons)) == ([], 1)


def test_a_workspace_gets_four_distinct_tasks_and_the_next_plan_hears_of_it():
    tasks = [TASK | {"prompt": f"{TASK['prompt']} ({number})"} for number in (1, 1, 2, 3, 4, 5)]
    author = Author(task=tasks, program=[PROGRAM, PROGRAM | {"description": "Other loans."}])
    rows, reasons = author.build(count=5)
    assert reasons == [] and len({row["id"] for row in rows}) == 5
    assert "an earlier task has this prompt" in author.asked["task"][2][-1]["content"]
    heard = [json.loads(messages[1]["content"])["earlier_scenarios"] for messages in author.asked["plan"]]
    assert heard == [[], [PLAN["scenario"]]]


def test_items_for_a_judge_are_offered_only_if_it_reads():
    class Reader(RuleJudge):
        reads = True

    for judge in (RuleJudge(), Reader()):
        (author := Author()).build(judge=judge)
        assert (prompts.JUDGED_ITEMS in author.asked["task"][0][0]["content"]) == judge.reads


def test_a_fault_of_the_set_up_is_not_blamed_on_the_model():
    with pytest.raises(UserError, match="no sandbox"):
        Author(plan=[PLAN]).build(no_sandbox)
    with pytest.raises(UserError, match="check the URL"):
        Author(plan=[Refusal(401)]).build()
    with pytest.raises(UserError, match="count must be at least 1"):
        Author().build(count=0)
    with pytest.raises(UserError, match="the request is empty"):
        next(build(" ", None, General(no_sandbox, RuleJudge())))
