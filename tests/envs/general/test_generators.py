import asyncio
import contextlib
import dataclasses
import functools
import json
import re
from decimal import Decimal

import pytest
from envs.general import solvers
from envs.general.bank import no_sandbox, opened, played

from mimo_jax.agents.harness import HARNESSES
from mimo_jax.agents.tools import call_tool
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.base import Solution
from mimo_jax.envs.general.environment import General

SCENARIOS = ("meeting", "handover", "expenses", "invoice", "reorder", "refund")


@functools.cache
def rows(family, split="test"):
    return General.generators[family](split)


def office(scenario):
    return [row for row in rows("office") if row["id"].startswith(scenario)]


class Folder(contextlib.nullcontext):
    """A workspace that runs nothing, so that every task can be tried."""

    def __init__(self, spec):
        super().__init__(self)
        self.held = dict(spec.files)

    def write(self, path, text):
        self.held[path] = text.encode()

    def files(self):
        return self.held


@pytest.mark.parametrize(
    ("family", "count"), [("records", 4096), pytest.param("office", 2048, marks=pytest.mark.slow)]
)
def test_rows_are_fixed_and_none_occurs_twice(family, count):
    test, train = rows(family), rows(family, "train")
    assert (len(test), len(train)) == (256, count)
    assert General.generators[family]("test") == test == json.loads(json.dumps(test))
    for seen in (lambda row: row["id"], lambda row: (row["prompt"], str(row.get("files")))):
        assert len({seen(row) for row in test + train}) == 256 + count


def test_a_record_is_copied_in_three_turns_by_reading_the_tools_result():
    async def policy(messages, tools):
        source, target = map(
            int, re.findall(r"\d+", next(m for m in messages if m["role"] == "user")["content"])
        )
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if len(results) == 2:
            assert re.fullmatch(r"\d{4}", results[0]) and results[1] == "ok"
            return {"role": "assistant", "content": "Done."}
        name, arguments = ("set", {"id": target, "code": results[0]}) if results else ("get", {"id": source})
        call = {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    for row in rows("records")[:8]:
        environment, task = opened(row, no_sandbox)
        assert re.fullmatch(r"Copy the code of \d\d to \d\d\.", task.prompt[0]["content"])
        with environment.start(task) as episode:
            answer = asyncio.run(HARNESSES["bash"].run(policy, task.prompt, episode.tools, episode.workspace))
            assert episode.verdict(answer).reward == 1


def test_only_the_copy_earns_reward_in_records():
    for row in rows("records")[::16]:
        environment, task = opened(row)
        read, write = environment.solution(task).calls
        ids = [record["id"] for record in row["software"][0]["rows"]["records"]]
        everywhere = [ToolCall("set", write.arguments | {"id": key}) for key in ids]
        guess = ToolCall("set", write.arguments | {"code": "0000"})
        rewards = [played(row, *calls).reward for calls in ([read, write], [], [read], [guess], everywhere)]
        assert rewards == [1, 0, 0, 0, 0] and environment.audit(task) == []


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("part", [slice(8), pytest.param(slice(8, None), marks=pytest.mark.slow)], ids=str)
def test_an_errand_can_be_worked_out_from_what_the_agent_sees(scenario, part):
    for row in office(scenario)[part]:
        environment, task = opened(row, Folder, interface="functions", partial_credit=True)
        assert environment.audit(task) == [] and len(row["software"]) in (2, 3)
        for solution, reward in ((environment.solution(task), 1), (Solution(), 0), (Solution("Done."), 0)):
            with environment.start(task) as episode:
                assert episode.play(solution).reward == reward
        with environment.start(task) as episode:

            def call(name, episode=episode, /, **arguments):
                text = call_tool(episode.tools, ToolCall(name, arguments))
                assert not text.startswith("Error")
                return json.loads(text, parse_float=Decimal) if text[0] in "[{" else text

            files = {path: data.decode() for path, data in episode.workspace.files().items()}
            answer = getattr(solvers, scenario)(row["prompt"], files, call)
            assert episode.play(Solution(answer or "", files=files)).reasons == ()


def look_alikes(row, reference):
    """Each has the reference's words, or does its work and more."""
    yield dataclasses.replace(reference, files={**reference.files, next(iter(row["files"])): "edited"})
    last = reference.calls[-1]
    rows_of = {name: table for each in row["software"] for name, table in each.get("rows", {}).items()}
    if "may_change" not in row:
        yield Solution(f"Perhaps {reference.answer}, or {', '.join(map(str, range(100)))}")
        more = [ToolCall("reject_claim", {"id": claim["id"]}) for claim in rows_of["claims"]]
    else:
        yield dataclasses.replace(reference, calls=())
        others = {
            "book_meeting": lambda: [{"hour": hour} for hour in range(8, 18)],
            "assign_ticket": lambda: [{"id": ticket["id"]} for ticket in rows_of["tickets"]],
            "approve_invoice": lambda: [{"number": invoice["number"]} for invoice in rows_of["invoices"]],
            "place_order": lambda: [{"sku": item["sku"]} for item in rows_of["items"]],
            "send_mail": lambda: [{"to": customer["email"]} for customer in rows_of["customers"]],
        }
        more = [ToolCall(last.name, last.arguments | other) for other in others[last.name]()]
    yield dataclasses.replace(reference, calls=(*reference.calls, *more))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_look_alike_solutions_earn_nothing(scenario):
    for row in office(scenario)[:4]:
        environment, task = opened(row, Folder, interface="functions")
        for solution in look_alikes(row, environment.solution(task)):
            with environment.start(task) as episode:
                assert episode.play(solution).reward == 0


@pytest.mark.parametrize(
    "place",
    [place if place in (1, 6) else pytest.param(place, marks=pytest.mark.slow) for place in range(18)],
)
def test_each_errands_reference_earns_all_through_each_interface(place, sandboxes):
    row = rows("office")[place]
    assert (row["id"].partition("-")[0], row["interface"]) == (
        SCENARIOS[place % 6],
        ("functions", "cli", "mcp")[place // 6],
    )
    environment, task = opened(row, sandboxes)
    for solution, reward in ((environment.solution(task), 1), (Solution("Done."), 0)):
        with environment.start(task) as episode:
            assert episode.play(solution).reward == reward
