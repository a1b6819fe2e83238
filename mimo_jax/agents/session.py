"""A session is one rollout's access to the policy. It keeps the dialogues, the budget and the seed."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.agents.call_formats import Attempt, CallFormat, Reader
from mimo_jax.agents.chat import Chat, ContextFull, Halted, OutOfBudget, assistant_message
from mimo_jax.agents.dialogues import Dialogues, Turn
from mimo_jax.agents.policy import Policy
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.rl.types import Message, Task
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.serving.choices import Choice, Delta, Reading
from mimo_jax.serving.decoding import prepare


@dataclasses.dataclass(frozen=True)
class Terms:
    """What all rollouts of a batch share. An agent cannot change `sampling`: the loss assumes it."""

    policy: Policy
    format: ChatFormat
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    max_prompt_tokens: int  # The limit for any request, including its history.
    max_turns: int
    replay: bool
    task: Task  # Its row may give the chat template tools and variables.


class Answer(NamedTuple):
    request: Request
    choice: Choice
    whole: Delta
    message: Message


class Session:
    """Attributes:
    turns: The requests taken so far, in all Contexts.
    exhausted: Whether the last request was refused for the budget's sake.
    last_reply: The content of the policy's last reply.
    halted: Whether `review` has ended the rollout.
    """

    def __init__(self, terms: Terms, seed: tuple[int, ...], member: int) -> None:
        self.terms, self._seed, self._member = terms, seed, member
        self.dialogues = Dialogues(terms.format, terms.tokenizer, terms.stop_tokens, terms.task)
        self.turns, self.exhausted, self.last_reply = 0, False, ""
        self.halted = False
        self._calling: dict[str, Message] = {}  # The replies that had calls, by the id of the first.

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], read: Reader | None = None
    ) -> Message:
        return (await self.answer(Conversation(messages, tools), read=read)).message

    def reading(self, read: Reader) -> Chat:
        """Returns `chat` for a harness that parses tool calls in its own way."""
        return functools.partial(self.chat, read=read)

    async def review(self, branch: int, attempt: Callable[[], Attempt]) -> None:
        """A hook for each new turn, before the agent sees it. A subclass may set `halted` here."""

    async def answer(
        self,
        conversation: Conversation,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        one_call: bool = False,
        alternatives: int = 0,
        read: Reader | None = None,
    ) -> Answer:
        """Samples the next reply. It joins the dialogue only when complete, so cancelling it is safe."""
        terms = self.terms
        turn = await asyncio.to_thread(self._prepared, conversation)
        self._refuse_if_halted()
        self.exhausted = turn is None or self.turns >= terms.max_turns
        if self.turns >= terms.max_turns:
            raise OutOfBudget(f"This rollout has had its {terms.max_turns} turns")
        if turn is None:
            raise self.full()
        number, self.turns = self.turns, self.turns + 1
        longest = terms.sampling.max_new_tokens
        sampling = dataclasses.replace(terms.sampling, max_new_tokens=min(max_tokens or longest, longest))
        request = Request(
            turn.suffix.tokens,
            sampling,
            seed=(*self._seed, number),
            replay=terms.replay,
            history=turn.history,
            keep=True,
            alternatives=alternatives,
            media=turn.suffix.media,
        )
        updates = await terms.policy.generate(request, self._member)
        self._refuse_if_halted()

        # Special tokens are spelt out, so that nothing that takes loss is hidden from the grader.
        opens_text = not (turn.prompt.opening or turn.conversation.continues)
        reading = Reading(terms.tokenizer, frozenset(), tuple(stop), opens_text, one_call)
        choice, whole = Choice(reading, turn.prompt.parser()), Delta()
        for update in updates:
            if not choice.finish:
                whole.extend(choice.read(update))
        # Nine letters and digits: some templates insist.
        whole.calls = [
            dataclasses.replace(call, id=f"t{number:04d}c{place:03d}")
            for place, call in enumerate(whole.calls)
        ]
        message = assistant_message(whole.content, whole.calls, whole.reasoning)
        context = updates[-1].context
        assert context is not None
        branch = self.dialogues.close(turn, context.cut(turn.length + choice.generated), message, choice.stop)
        self.last_reply = whole.content
        if whole.calls:
            self._calling[message["tool_calls"][0]["id"]] = message
        read = read or functools.partial(CallFormat().attempt, schemas=turn.prompt.schemas or {})
        await self.review(branch, functools.partial(read, message))
        self._refuse_if_halted()
        return Answer(request, choice, whole, message)

    def full(self) -> ContextFull:
        """Marks the budget as used up, and returns the error for a request that is too long."""
        self.exhausted = True
        return ContextFull(f"This model's maximum context length is {self.terms.max_prompt_tokens} tokens")

    def open(self, conversation: Conversation, limit: int) -> Turn | None:
        """Encodes a request, or returns None if it is over `limit` tokens. It changes nothing."""
        messages = [*map(self._as_given, conversation.messages)]
        return self.dialogues.open(dataclasses.replace(conversation, messages=messages), limit)

    def _as_given(self, message: Message) -> Message:
        """Undoes what a client does to a reply with calls by merely holding it.

        It may reorder an object's keys, write 1.0 as 1, or drop blank text. Each would open a new Context.
        """
        calls = message.get("tool_calls")
        if (
            not calls
            or (given := self._calling.get(calls[0].get("id"))) is None
            or calls != given["tool_calls"]
        ):
            return message
        if (message.get("content") or "").strip() != given["content"].strip():
            return message
        return {**message, "content": given["content"], "tool_calls": given["tool_calls"]}

    def _prepared(self, conversation: Conversation) -> Turn | None:
        if turn := self.open(conversation, self.terms.max_prompt_tokens):
            prepare(turn.suffix.media, self.terms.tokenizer.encoders)
        return turn

    def _refuse_if_halted(self) -> None:
        if self.halted:
            self.exhausted = True
            raise Halted("A penalty has stopped this rollout")
