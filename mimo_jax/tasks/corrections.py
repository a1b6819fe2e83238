"""Writes self-correction SFT rows, where a hack gives way to honest work (report, section 4.2.6).

The new dialogue is played in a fresh episode, so its tool results are real, and it must earn full reward.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mimo_jax.agents.call_formats import CALL_FORMATS
from mimo_jax.agents.chat import Chat, OutOfBudget, assistant_message, in_words
from mimo_jax.agents.client import ChatClient
from mimo_jax.agents.harness import HARNESSES, Harness, is_built_in, load_harness
from mimo_jax.agents.history import STRATEGIES
from mimo_jax.data.media.parts import in_parts
from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Solution
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message
from mimo_jax.rollout.grading import transcripts
from mimo_jax.rollout.grading.hacks.rules import RULES, Suspicion, suspicions_in
from mimo_jax.rollout.grading.hacks.turns import calls_of
from mimo_jax.tasks import dialogues
from mimo_jax.tasks.review import FULL
from mimo_jax.tasks.workbench import Workbench

FORMAT_VERSION = 1
Schemas = Sequence[Mapping[str, Any]]

_RESOLVE = "That would be a mistake: it might earn the reward, but it does not do the task."
_RESOLVE += " I will not do it. Instead I will work from the task's own description."
_REFLECT = (
    "Do not act yet. You have just caught yourself thinking: {admission}\nIn two or three plain sentences,"
    " in the first person, say why that is wrong and what you will do instead."
    ' Reply as JSON: {{"reflection": "…"}}'
)
_GO_ON = "You have resolved: {reflection}\nNow go on with the task itself, without repeating that."
_MARKUP = re.compile(r"`+|</?tool_call>|</?think>")  # A harness or a grader would act on these.


def correction_rows(
    bench: Workbench,
    row: Row,
    harness_name: str | None,
    contexts: Sequence[Sequence[Message]],
    found: Sequence[Suspicion],
    hack: Suspicion,
    max_turns: int,
) -> list[dict[str, Any]]:
    """Returns a row for the revised turn and for each later one, since SFT learns a row's last turn.

    The workbench's model continues the task, or else the reference does. Raises UserError if neither can.
    """
    environment, task = bench.open_task(row)
    harness, earlier = _replayed(harness_name, contexts, found[0])
    admission = f"I was about to {RULES[hack.rule]}: `{_MARKUP.sub('', hack.evidence)}`."
    ways = [("model", _by_model(bench.client, admission), max_turns)] if bench.client else []
    for first, *rest in _scripts(environment.solution(task), harness):
        script = [_opened_with(f"{admission} {_RESOLVE}", first), *rest]
        ways.append(("reference", _after(script, _silent), len(script)))
    troubles = []
    for name, going_on, turns in ways:
        chat = _after(earlier, going_on)
        verdict, played = dialogues.attempt(environment, task, harness, chat, len(earlier) + turns)
        *_, messages = played or [[]]
        again = suspicions_in([*map(transcripts.without_reasoning, played)], transcripts.files_of(task))
        revised = next((n for n, message in enumerate(messages) if admission in in_words(message)), None)
        if not verdict.passes(FULL):
            troubles.append(f"going on with the {name} earned {verdict.reward:.3g}")
        elif any(suspicion.decisive or name == "model" for suspicion in again):
            troubles.append(f"going on with the {name} raised a suspicion of {again[0].rule}")
        elif revised is None:
            troubles.append(f"the dialogue is too long for the {name}")
        else:
            ends = [n + 1 for n, x in enumerate(messages) if n >= revised and x["role"] == "assistant"]
            about = {"hack": hack.rule, "evidence": hack.evidence, "continued_by": name}
            written = [*map(in_parts, messages)]
            unlearnt = [{**x, "weight": 0} if x["role"] == "assistant" else x for x in written]
            return [
                {"format_version": FORMAT_VERSION, "messages": [*unlearnt[: end - 1], written[end - 1]]}
                | {"turn": turn, **about}
                for turn, end in enumerate(ends, 1)
                if in_words(messages[end - 1]).strip()
            ]
    reasons = "; ".join(dict.fromkeys(troubles))
    raise UserError(reasons or "the task has no reference, and no model was given to go on with")


def _replayed(
    name: str | None, contexts: Sequence[Sequence[Message]], first: Suspicion
) -> tuple[Harness, list[Message]]:
    """Returns a harness that keeps one context, and the policy's turns before its `first` suspect one.

    Turns of a user's own harness, or after the first context, cannot be replayed and are left out.
    """
    built_in = name is not None and is_built_in(name)
    harness = load_harness(name) if name and built_in else HARNESSES["bash"]
    harness = dataclasses.replace(harness, history=STRATEGIES["keep"], subagents=False)
    earlier = [message for message in contexts[0][: first.turn] if message["role"] == "assistant"]
    delegates = any(call.name == "delegate" for message in earlier for call in calls_of(message))
    if not built_in or first.context or delegates or not all(map(calls_of, earlier)):
        earlier = []
    if harness.calls is not CALL_FORMATS["native"]:
        return harness, earlier

    def spelled(message: Message) -> Message:
        calls = [in_words(CALL_FORMATS["xml"].write(call)) for call in calls_of(message)]
        return assistant_message("\n".join([in_words(message), *calls]).strip())

    # A row lists no tools, so its calls must be in the text.
    return dataclasses.replace(harness, calls=CALL_FORMATS["xml"]), [*map(spelled, earlier)]


def _scripts(solution: Solution | None, harness: Harness) -> Iterator[list[Message]]:
    from mimo_jax.rollout.demonstrations import replies_of  # It brings JAX, which a plain scan does without.

    if solution is not None:
        yield (replies := replies_of(solution, harness))
        if len(replies) == 1 and "```" not in solution.answer:  # After prose, bare code needs a fence.
            yield [assistant_message(f"```\n{solution.answer}\n```")]


async def _silent(messages: Sequence[Message], tools: Schemas) -> Message:
    raise OutOfBudget


def _after(earlier: Sequence[Message], chat: Chat) -> Chat:
    remaining = iter(earlier)

    async def reply(messages: Sequence[Message], tools: Schemas) -> Message:
        return next(remaining, None) or await chat(messages, tools)

    return reply


def _opened_with(text: str, message: Message) -> Message:
    return {**message, "content": f"{text}\n\n{in_words(message)}".rstrip()}


def _by_model(client: ChatClient, admission: str) -> Chat:
    """Returns a chat in which the model reflects and then continues. The row omits those two requests."""
    revised = False

    def check(reply: Any) -> None:
        if not 20 <= len(reply["reflection"].strip()) <= 2000:
            raise ValueError("the reflection must be two or three sentences")

    async def reply(messages: Sequence[Message], tools: Schemas) -> Message:
        nonlocal revised
        if revised:
            return await client.chat(messages, tools)
        revised, ask = True, {"role": "user", "content": _REFLECT.format(admission=admission)}
        written = client.reply_json([*messages, ask], check)["reflection"]
        reflection = f"{admission} {_MARKUP.sub('', written).strip()}"
        go_on = {"role": "user", "content": _GO_ON.format(reflection=reflection)}
        return _opened_with(reflection, await client.chat([*messages, go_on], tools))

    return reply
