"""Prefix matching: finds the Context that a request extends (report, section 6.1).

After each reply, the dialogue is rendered as the agent will send it back, and that text is noted beside the
tokens as they were sampled. A request that begins with such a text goes on from those tokens. Any other
opens a new Context: a subagent's, or a history that the agent or the chat template has rewritten.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from mimo_jax.data.chat_format import CUT, ChatFormat, ChatPrompt, Conversation
from mimo_jax.data.media.placeholders import KEY, media_tokens
from mimo_jax.data.replies import split_at
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Context, Message, Segment, Task


@dataclasses.dataclass(frozen=True)
class _Mark:
    """Where a reply ended: the length of the rendered text, and how many of a Context's segments hold it."""

    characters: int
    digest: bytes  # A hash of the text, so that a long dialogue is not kept once for each turn.
    branch: int
    segments: int


@dataclasses.dataclass(frozen=True)
class Turn:
    """A request, as the sampler will see it."""

    conversation: Conversation
    prompt: ChatPrompt
    history: Context | None
    suffix: Segment  # What follows `history`.
    mark: _Mark | None

    @property
    def length(self) -> int:
        return sum(len(s.tokens) for s in (*(self.history.segments if self.history else ()), self.suffix))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Dialogues:
    """One rollout's Contexts. `open` only reads them, so it may run on any thread."""

    def __init__(
        self, format: ChatFormat, tokenizer: Tokenizer, stop_tokens: Sequence[int], task: Task | None = None
    ) -> None:
        self._format, self._tokenizer, self._stop_tokens = format, tokenizer, stop_tokens
        self._task = task
        # No message can spell a reserved token, so the first of these in a reply's text is the template's.
        self._stops = tokenizer.reserved.tokens & {tokenizer.spell([id]) for id in stop_tokens}
        # Some templates end a turn only by opening the next.
        self._next_opening = end if (end := format.traits.end_of_turn or "") in self._stops else ""
        self._marks: list[_Mark] = []
        self.contexts: list[Context] = []

    def open(self, conversation: Conversation, limit: int, encoded: Segment | None = None) -> Turn | None:
        """Prepares a request, or returns None if it is over `limit` tokens. A first one may be `encoded`."""
        offers_tools, conversation = bool(conversation.tools), self._for_task(conversation)
        if encoded is None and conversation.characters > limit * self._tokenizer.longest_token:
            return None
        prompt = self._format.prompt(conversation)
        if prompt.schemas and not offers_tools:  # The agent expects no calls, so they stay in the content.
            prompt = dataclasses.replace(prompt, schemas=None)
        if encoded is not None:
            return Turn(conversation, prompt, None, encoded, None) if len(encoded.tokens) <= limit else None
        text = CUT.join(prompt.pieces)
        mark = self._longest_prefix(text)
        start = mark.characters if mark else 0
        old, new = text[:start], text[start:]
        least = len(KEY.sub("", new)) / self._tokenizer.longest_token
        if max(least, media_tokens(conversation.messages, self._tokenizer.encoders)) > limit:
            return None  # It is certainly too long, so it is not encoded.
        suffix = self._tokenizer.encode_turn(new.split(CUT), conversation.messages, after=old)
        history = _first_segments(self.contexts[mark.branch], mark.segments) if mark else None
        turn = Turn(conversation, prompt, history, suffix, mark)
        return turn if turn.length <= limit else None

    def close(self, turn: Turn, context: Context, reply: Message, stop: str = "") -> int:
        """Records a sampled turn: `context` holds its tokens, and `reply` is what the agent is given.

        The tokens hold the `stop` string that ended them. The agent may or may not send it back.
        Returns the place of the Context that now ends in this turn.
        """
        branch = self._join(turn, context, reply)
        forms = [reply]
        if stop:
            forms.append({**reply, "content": (reply.get("content") or "") + stop})
        for form in forms:
            # If the template refuses the reply, it will refuse any request that holds it.
            with contextlib.suppress(UserError):
                self._note(turn, self._format.kept(turn.conversation, turn.prompt, form), branch)
        return branch

    def teach(self, turn: Turn, reply: Message) -> None:
        """Records `reply` as if the model had sampled it. A skipped turn joins the next one's prompt."""
        kept = self._format.kept(turn.conversation, turn.prompt, reply)
        text = self._format.written(turn.conversation, turn.prompt, reply) if kept is None else kept
        pieces = "".join(self._until_stop(text)).split(CUT)
        tokens = self._tokenizer.encode_pieces(pieces, after=turn.prompt.pieces[-1])
        if not tokens or tokens[-1] not in self._stop_tokens:
            tokens += self._stop_tokens[:1]
        new = turn.suffix, Segment(np.array(tokens, np.int32), generated=True)
        context = Context((*(turn.history.segments if turn.history else ()), *new))
        self._note(turn, kept, self._join(turn, context, reply))

    def _for_task(self, conversation: Conversation) -> Conversation:
        """Adds the task's tools and template variables. Those of the request take precedence."""
        if (task := self._task) is None or isinstance(task.prompt, str):
            return conversation
        names = {tool["function"]["name"] for tool in conversation.tools}
        tools = [*conversation.tools, *(tool for tool in task.tools if tool["function"]["name"] not in names)]
        messages, begun = conversation.messages, conversation.begun
        if Conversation.of(task).continues:
            # An agent may have put a system prompt before it, so it is known by its text.
            turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            number = sum(message["role"] == "assistant" for message in task.prompt)
            for at in turns[number - 1 : number]:
                goes_on = at + 1 == len(messages) or at + 1 in turns
                if goes_on and messages[at].get("content") == task.prompt[-1]["content"]:
                    begun = (*begun, at)
        variables = {**task.template_kwargs, **conversation.variables}
        return dataclasses.replace(conversation, tools=tools, variables=variables, begun=begun)

    def _join(self, turn: Turn, context: Context, reply: Message) -> int:
        messages, tools = (*turn.conversation.messages, reply), tuple(turn.conversation.tools)
        context = dataclasses.replace(context, messages=messages, tools=tools)
        if turn.mark and self._is_last(turn.mark):
            self.contexts[turn.mark.branch] = context
            return turn.mark.branch
        # What was sampled before a fork is trained on in the branch that sampled it.
        given = [Segment(s.tokens, media=s.media) for s in context.segments[:-1]]
        self.contexts.append(dataclasses.replace(context, segments=(*given, context.segments[-1])))
        return len(self.contexts) - 1

    def _note(self, turn: Turn, kept: str | None, branch: int) -> None:
        """Notes the text that the tokens stand for. What the template writes after it joins the next suffix.

        Nothing goes on from a reply that the template has not kept, or ends with another token: the model
        would see a text that its template does not write.
        """
        if kept is None:
            return
        (body, stop), segments = self._until_stop(kept), self.contexts[branch].segments
        last = int(segments[-1].tokens[-1])
        if (stopped := last in self._stop_tokens) and self._tokenizer.added_tokens.get(stop) != last:
            return
        text = CUT.join(turn.prompt.pieces).removesuffix(turn.prompt.opening) + body + stop * stopped
        self._marks.append(_Mark(len(text), hashlib.sha256(_bytes(text)).digest(), branch, len(segments)))

    def _until_stop(self, text: str) -> tuple[str, str]:
        """A reply's text before the stop token that ends it, and that token."""
        body, stop, _ = split_at(text, self._stops, final=True)
        return body, stop or self._next_opening

    def _is_last(self, mark: _Mark) -> bool:
        return len(self.contexts[mark.branch].segments) == mark.segments

    def _longest_prefix(self, text: str) -> _Mark | None:
        """Finds the longest recorded prefix of `text`. Among equals, it prefers one not yet continued."""
        found, digest, read = None, hashlib.sha256(), 0
        for mark in sorted(self._marks, key=lambda mark: (mark.characters, self._is_last(mark))):
            if mark.characters >= len(text):
                break
            digest.update(_bytes(text[read : mark.characters]))
            read = mark.characters
            if digest.digest() == mark.digest:
                found = mark
        return found


def _first_segments(context: Context, count: int) -> Context:
    return context.cut(sum(len(segment.tokens) for segment in context.segments[:count]))
