"""Prefix matching: finds the Context that a request extends (report, section 6.1).

After each reply, the dialogue is rendered as the agent will send it back, and that text is noted beside the
tokens as they were sampled. A request that begins with such a text goes on from those tokens. Any other
opens a new Context: a subagent's, or a history that the agent or the chat template has rewritten.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from mimo_jax.data.chat_format import ChatFormat, ChatPrompt, Conversation
from mimo_jax.data.media.placeholders import KEY, media_tokens
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Context, Message, Segment

_CUT = "\ud800"  # Between the pieces of a prompt. No valid text holds half a surrogate pair.


@dataclasses.dataclass(frozen=True)
class _Mark:
    """The end of a reply: a length of text, and the Context's segments that stand for it."""

    characters: int
    digest: bytes  # Of the text, so that a long dialogue is not kept once for each turn.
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

    def __init__(self, format: ChatFormat, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> None:
        self._format, self._tokenizer, self._stop_tokens = format, tokenizer, stop_tokens
        self._stops = [tokenizer.spell([id]) for id in stop_tokens]
        self._marks: list[_Mark] = []
        self.contexts: list[Context] = []

    def open(self, conversation: Conversation, limit: int) -> Turn | None:
        """None if the prompt has more than `limit` tokens."""
        prompt = self._format.prompt(conversation)
        text = _CUT.join(prompt.pieces)
        mark = self._longest_prefix(text)
        new = text[mark.characters if mark else 0 :]
        least = len(KEY.sub("", new)) / self._tokenizer.longest_token
        if max(least, media_tokens(conversation.messages, self._tokenizer.encoders)) > limit:
            return None  # Without the time that encoding would take.
        pieces = ["", *new.split(_CUT)] if mark else new.split(_CUT)
        suffix = self._tokenizer.encode_turn(pieces, conversation.messages)
        history = _first_segments(self.contexts[mark.branch], mark.segments) if mark else None
        turn = Turn(conversation, prompt, history, suffix, mark)
        return turn if turn.length <= limit else None

    def close(self, turn: Turn, context: Context, reply: Message, stop: str = "") -> int:
        """Takes in the turn's history, suffix and completion, and the reply that the agent is given.

        The tokens hold the `stop` string that ended them. The agent may or may not send it back.
        Returns the place of the Context that now ends in this turn.
        """
        messages, tools = (*turn.conversation.messages, reply), tuple(turn.conversation.tools)
        context = dataclasses.replace(context, messages=messages, tools=tools)
        if turn.mark and self._is_last(turn.mark):
            branch = turn.mark.branch
            self.contexts[branch] = context
        else:  # What was sampled before a fork is trained on in the branch that sampled it.
            branch = len(self.contexts)
            given = [Segment(s.tokens, media=s.media) for s in context.segments[:-1]]
            self.contexts.append(dataclasses.replace(context, segments=(*given, context.segments[-1])))
        stopped, forms = int(context.segments[-1].tokens[-1]) in self._stop_tokens, [reply]
        if stop:
            forms.append({**reply, "content": (reply.get("content") or "") + stop})
        for form in forms:
            # If the template refuses the reply, it will refuse any request that holds it.
            with contextlib.suppress(UserError):
                text = self._through_reply(turn, form, stopped)
                digest = hashlib.sha256(_bytes(text)).digest()
                self._marks.append(_Mark(len(text), digest, branch, len(context.segments)))
        return branch

    def teach(self, turn: Turn, reply: Message) -> None:
        """As if the model had written `reply`. A turn that is not taught joins the next one's suffix."""
        prompt, whole = _CUT.join(turn.prompt.pieces), self._through_reply(turn, reply, stopped=True)
        common = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (text, not paths)
        if any(stop in prompt[common:] for stop in filter(None, self._stops)):
            raise UserError(
                "the chat template rewrites earlier turns once a reply is added, so the reply's own text"
                " cannot be told apart; give the model a template that does not"
            )
        text = whole[common:]
        tokens = self._tokenizer.encode_pieces(["", *text.split(_CUT)])
        if not tokens or tokens[-1] not in self._stop_tokens:
            tokens += self._stop_tokens[:1]
        new = turn.suffix, Segment(np.array(tokens, np.int32), generated=True)
        self.close(turn, Context((*(turn.history.segments if turn.history else ()), *new)), reply)

    def _is_last(self, mark: _Mark) -> bool:
        return len(self.contexts[mark.branch].segments) == mark.segments

    def _longest_prefix(self, text: str) -> _Mark | None:
        """Among equals, one that nothing has gone on from yet."""
        found, digest, read = None, hashlib.sha256(), 0
        for mark in sorted(self._marks, key=lambda mark: (mark.characters, self._is_last(mark))):
            if mark.characters >= len(text):
                break
            digest.update(_bytes(text[read : mark.characters]))
            read = mark.characters
            if digest.digest() == mark.digest:
                found = mark
        return found

    def _through_reply(self, turn: Turn, reply: Message, stopped: bool) -> str:
        """The text that the tokens stand for. What the template writes after them joins the next suffix."""
        text = _CUT.join(self._format.answered(turn.conversation, reply))
        for stop in filter(None, self._stops):
            if (body := text.rstrip()).endswith(stop):
                return body if stopped else body.removesuffix(stop)
        return text


def _first_segments(context: Context, count: int) -> Context:
    return context.cut(sum(len(segment.tokens) for segment in context.segments[:count]))
