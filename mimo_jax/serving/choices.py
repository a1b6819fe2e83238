"""Decodes one completion's tokens into text as they arrive. The result is the same for any batching."""

import codecs
import dataclasses
import math
from typing import Literal

from mimo_jax.data.replies import Markup, Reply, ReplyParser, split_at
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.sampling.requests import Update

Finish = Literal["stop", "length", "tool_calls"]


@dataclasses.dataclass(frozen=True)
class Reading:
    tokenizer: Tokenizer
    hidden: frozenset[int]  # Tokens that add no text.
    stop: tuple[str, ...]
    opens_text: bool = False  # If so, the space that some tokenizers put before a text is dropped.
    one_call: bool = False  # Whether the first tool call ends the completion.


@dataclasses.dataclass(frozen=True)
class Token:
    spelling: bytes
    logprob: float
    alternatives: list[tuple[bytes, float]]
    offset: int  # Where it begins in the completion's text, in characters.


@dataclasses.dataclass
class Delta(Reply):
    """What one completion has gained since its last update."""

    tokens: list[Token] = dataclasses.field(default_factory=list)
    finish: Finish | None = None

    def extend(self, more: Reply) -> None:
        super().extend(more)
        if isinstance(more, Delta):
            self.tokens += more.tokens
            self.finish = more.finish


class Choice:
    """Decodes one completion. It holds back text that may begin a character, a stop string or a tag.

    Attributes:
      generated: The tokens read, with those that ended the completion.
      reasoned: Those of them up to the end of the reasoning's text.
      cached: The prompt's tokens that needed no prefill.
      calls: The tool calls given out.
      stop: The stop string that ended it, if one did.
    """

    def __init__(self, reading: Reading, parser: ReplyParser | None = None) -> None:
        self._reading, self._parser = reading, parser or ReplyParser(Markup())
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # Text that may begin a stop string.
        self._given = 0  # The length of the text before that.
        self._tokens: list[Token] = []  # Those whose text has not been given out.
        self.generated = self.reasoned = self.cached = self.calls = 0
        self.finish: Finish | None = None
        self.stop = ""

    def read(self, update: Update) -> Delta:
        """Decodes an update. Do not call it after `finish` is set, which may be before the engine stops."""
        self.cached = max(self.cached, update.cached)
        ending = update.context.segments[-1].finish if update.context else None
        delta = Delta()
        for place in range(len(update.tokens) - (ending == "stop")):
            self.generated += 1
            self._write(self._text_of(update, place), delta)
            if self.finish:
                return delta
        if ending:
            self.generated += ending == "stop"
            self._write(self._utf8.decode(b"", final=True), delta, ending)
        return delta

    def _text_of(self, update: Update, place: int) -> str:
        tokenizer, id = self._reading.tokenizer, int(update.tokens[place])
        ids, logprobs = (
            (part[place].tolist() for part in update.alternatives) if update.alternatives else ((), ())
        )
        alternatives = [
            (tokenizer.token_bytes(other), logprob)
            for other, logprob in zip(ids, logprobs, strict=True)
            if math.isfinite(logprob)
        ]
        spelling, offset = tokenizer.token_bytes(id), self._given + len(self._held)
        self._tokens.append(Token(spelling, float(update.logprobs[place]), alternatives, offset))
        if self._reading.opens_text and self.generated == 1 and not tokenizer.decode([id]).startswith(" "):
            spelling = spelling.removeprefix(b" ")
        return "" if id in self._reading.hidden else self._utf8.decode(spelling)

    def _write(self, text: str, delta: Delta, ending: Finish | None = None) -> None:
        text, stop, self._held = split_at(self._held + text, self._reading.stop, final=bool(ending))
        self._given += len(text)
        ready = sum(token.offset < self._given or bool(ending and not stop) for token in self._tokens)
        delta.tokens += self._tokens[:ready]
        del self._tokens[:ready]

        ending, self.stop = "stop" if stop else ending, stop or ""
        reply = self._parser.feed(text, final=bool(ending))
        if self._reading.one_call and reply.calls:
            reply.calls, ending = reply.calls[:1], "stop"
        delta.extend(reply)
        if reply.reasoning:
            self.reasoned = self.generated
        self.calls += len(reply.calls)
        self.finish = delta.finish = "tool_calls" if ending == "stop" and self.calls else ending
