import asyncio
import random

import pytest

from mimo_jax.agents.call_formats import CALL_FORMATS
from mimo_jax.agents.chat import ContextFull, assistant_message
from mimo_jax.agents.harness import HARNESSES, HELD_OUT, TRAINING, load_harness
from mimo_jax.agents.tools import ToolError, call_tool, tool
from mimo_jax.agents.toolsets import TOOL_SETS
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import UserError
from mimo_jax.sandbox.base import Spec

TASK = [{"role": "user", "content": "Go"}]
AWKWARD = [
    "  x\n",
    "\nx\n",
    "02134",
    "null",
    "",
    "a &amp; b",
    "</tool_call>",
    "é\\n",
    "'\"$(id)`",
    "\n```\n",
    "%s",
]


def note(text: str, times: int = 1) -> str:
    """Repeats a text."""
    if times < 0:
        raise ToolError("not negative")
    return text * times


def run(spec, replies, room=10**6, **options):
    """What the harness answers, and each request's messages. `room` is in characters."""
    harness, seen, replies = load_harness(spec), [], list(replies)

    async def chat(messages, tools):
        if sum(len(message["content"]) for message in messages) > room:
            raise ContextFull
        seen.append(list(messages))
        reply = replies.pop(0)
        return assistant_message(reply) if isinstance(reply, str) else harness.calls.write(reply)

    return asyncio.run(harness.run(chat, TASK, [tool(note)], **options)), seen


def noted(text, times=1):
    return ToolCall("note", {"text": text, "times": times})


def test_each_held_out_harness_has_a_part_that_training_lacks():
    trained = {part for spec in TRAINING.values() for part in spec.split("+")}
    assert (len(TRAINING), len(HELD_OUT)) == (4, 3)
    assert all(set(spec.split("+")) - trained for spec in HELD_OUT.values())


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_arguments_arrive_byte_for_byte(name):
    form, rng = CALL_FORMATS[name], random.Random(0)
    for text in [*AWKWARD, *("".join(rng.choices(AWKWARD, k=3)) for _ in range(100))]:
        calls, _ = form.parse(form.write(noted(text, 2)), {"note": tool(note).parameters})
        assert calls == [noted(text, 2)]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (ToolCall("nope", {}), "there is no tool nope"),
        (ToolCall("note", {}), "note needs the argument text"),
        (ToolCall("note", {"text": "", "x": 1}), "note has no argument x"),
        (noted("a", True), "times must be of type integer"),
        (noted("a", -1), "not negative"),
    ],
)
def test_the_models_mistakes_come_back_as_results(call, error):
    assert call_tool([tool(note)], call) == f"Error: {error}"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("native", "<tool_call>nonsense</tool_call>"),
        ("xml", "<tool_call><function=note><parameter=text>cut"),
        ("fenced", "```call\nnote(text=open('x').read())\n```"),
        ("fenced", "```call\nnote(text='\\ud800')\n```"),
        ("fenced", "```call\nnote(text=" + "[" * 500),
    ],
)
def test_an_unreadable_call_is_answered_with_an_error(form, text):
    answer, seen = run(f"silent+{form}", [text, "Done"])
    assert answer == "Done" and "could not be read" in seen[1][-1]["content"]


def test_it_stops_at_the_turn_limit_and_clips_long_results():
    _, seen = run("bash", [noted("ab", 5000)] * 9, max_turns=2)
    assert len(seen) == 2 and "[6000 characters left out]" in seen[1][-1]["content"]


def test_a_task_without_tools_is_one_turn_with_nothing_added():
    async def chat(messages, tools):
        assert (messages, tools) == (TASK, [])
        return assistant_message("<tool_call>x")

    assert {asyncio.run(harness.run(chat, TASK)) for harness in HARNESSES.values()} == {"<tool_call>x"}


def test_what_each_strategy_does_when_the_context_is_full():
    calls = [noted(letter, 100) for letter in "xyz"]

    def last_request(strategy, *replies):
        answer, seen = run(f"silent+{strategy}", [*calls, *replies], room=250)
        return answer, [message["content"][:9] for message in seen[-1] if message["content"]]

    assert last_request("keep", "Done") == ("", ["Go", "x" * 9, "y" * 9])
    assert last_request("trim", "Done") == ("Done", ["Go", "[left out", "[left out", "z" * 9])
    assert last_request("compact", "Summary", "Done") == ("Done", ["Go", "Summary", "Go on.", "z" * 9])


def test_recent_shows_the_last_three_exchanges():
    _, seen = run("silent+recent", [*map(noted, "vwxyz"), "Done"])
    assert "".join(message["content"] for message in seen[-1]) == "Goxyz"


def test_a_subagent_sees_only_its_task_and_cannot_delegate():
    hand_over = ToolCall("delegate", {"task": "Part"})
    answer, seen = run("silent+subagents", [hand_over, hand_over, "Report", "Done"])
    assert seen[1] == [{"role": "user", "content": "Part"}] and "no tool delegate" in seen[2][-1]["content"]
    assert (answer, seen[3][-1]["content"]) == ("Done", "Report")


@pytest.mark.parametrize("name", TOOL_SETS)
def test_each_tool_set_writes_any_text_and_runs_commands(name, sandboxes):
    tools, text = TOOL_SETS[name], "".join(AWKWARD)
    with sandboxes(Spec()) as workspace:
        call_tool(tools.tools(workspace), tools.write("a b/$c.txt", text))
        assert workspace.files() == {"a b/$c.txt": text.encode()}
        assert call_tool(tools.tools(workspace), tools.run("ls")) == "a b\n"


def test_file_tools_answer_mistakes_and_keep_other_bytes(sandboxes):
    with sandboxes(Spec(files={"f": b"\xff one one two"})) as workspace:

        def call(name, **arguments):
            return call_tool(TOOL_SETS["files"].tools(workspace), ToolCall(name, arguments))

        assert "occurs 2 times" in call("edit_file", path="f", old="one", new="1")
        call("edit_file", path="f", old="two", new="2")
        assert workspace.read("f") == b"\xff one one 2"
        for path in ("missing", "", ".", "a\0b", "x" * 5000):
            assert call("read_file", path=path).startswith("Error: ")
        assert call("write_file", path="/usr/x", content="").startswith("Error: ")
        assert call("bash", command="\0").startswith("Error: ")
        assert call("bash", command="exit 3") == "[exit status 3]"


@pytest.mark.parametrize(
    ("spec", "message"), [("bsh", "'bash'"), ("brief+xlm", "'xml'"), ("xml+json", "two parts for its calls")]
)
def test_a_mistyped_harness_is_explained(spec, message):
    with pytest.raises(UserError, match=message):
        load_harness(spec)
