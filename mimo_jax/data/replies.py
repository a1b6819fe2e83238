"""Splits an assistant's turn into reasoning, content and tool calls, as its text arrives."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from mimo_jax.data import tool_calls
from mimo_jax.data.tool_calls import Schemas, ToolCall

THINK, END_THINK = "<think>", "</think>"
_QUOTED_CLOSINGS = 256  # In one call's arguments. Each has the call read again from its start.


@dataclasses.dataclass(frozen=True)
class Markup:
    """How a chat template writes a turn. White space that the template adds is not the model's text."""

    reasons: bool = False
    after_think: str = ""
    before_end_think: str = ""
    after_end_think: str = ""
    before_call: str = ""
    padded: bool = True  # See `tool_calls.parse_calls`.


@dataclasses.dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)

    def extend(self, more: "Reply") -> None:
        self.reasoning += more.reasoning
        self.content += more.content
        self.calls += more.calls


def split_at(text: str, markers: Iterable[str], final: bool = False) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest.

    Without one, the rest is the longest ending that more text could make into a marker.
    """
    markers = list(markers)
    if found := [(text.index(marker), -len(marker), marker) for marker in markers if marker in text]:
        start, _, marker = min(found)
        return text[:start], marker, text[start + len(marker) :]
    first = len(text) if final else max(len(text) - max(map(len, markers), default=0), 0)
    starts = (start for start in range(first, len(text)) if any(m.startswith(text[start:]) for m in markers))
    start = next(starts, len(text))
    return text[:start], None, text[start:]


class ReplyParser:
    """The parts do not depend on where the text was cut. A call that cannot be read is given as content."""

    def __init__(self, markup: Markup, schemas: Schemas | None = None, thinking: bool = False) -> None:
        """Without `schemas`, no calls are looked for. With `thinking`, the prompt opened the reasoning."""
        self._markup, self._schemas = markup, schemas
        self._state: Literal["start", "reasoning", "content", "call"] = "reasoning"
        if not thinking:
            self._state = "start" if markup.reasons else "content"
        self._text = ""  # Not yet given out.
        self._padding = ""  # Dropped, if the text goes on with it.
        self._opening, self._searched, self._closings = "", 0, 0  # Of the call under way.
        self._after_call = False

    def feed(self, text: str, final: bool = False) -> Reply:
        """What has become certain. After `final`, that is everything."""
        self._text += text
        reply = Reply()
        while self._drop_padding(final) and getattr(self, f"_read_{self._state}")(reply, final):
            pass
        return reply

    def _drop_padding(self, final: bool) -> bool:
        if self._padding.startswith(self._text) and not final:
            return False
        self._text, self._padding = self._text.removeprefix(self._padding), ""
        return True

    # Each of these returns whether it came to the end of its part.

    def _read_start(self, reply: Reply, final: bool) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._padding = text.removeprefix(THINK), self._markup.after_think
            self._state = "reasoning"
        elif final or not THINK.startswith(text):
            self._state = "content"
        return self._state != "start"

    def _read_reasoning(self, reply: Reply, final: bool) -> bool:
        ends = (self._markup.before_end_think + END_THINK, END_THINK)
        text, end, self._text = split_at(self._text, ends, final)
        reply.reasoning += text
        if end:
            self._state, self._padding = "content", self._markup.after_end_think
        return bool(end)

    def _read_content(self, reply: Reply, final: bool) -> bool:
        if self._after_call:  # White space between calls, or after the last, is no content.
            rest = self._text.lstrip()
            if tool_calls.OPEN.startswith(rest) and rest != tool_calls.OPEN and not (final and rest):
                return False
            self._text, self._after_call = rest if rest.startswith(tool_calls.OPEN) else self._text, False
        openings = (self._markup.before_call + tool_calls.OPEN, tool_calls.OPEN)
        text, opening, self._text = split_at(self._text, () if self._schemas is None else openings, final)
        reply.content += text
        if opening:
            self._state, self._opening, self._searched, self._closings = "call", opening, 0, 0
        return bool(opening)

    def _read_call(self, reply: Reply, final: bool) -> bool:
        while (end := self._text.find(tool_calls.CLOSE, self._searched)) >= 0:
            self._searched = end + len(tool_calls.CLOSE)
            try:
                reply.calls += tool_calls.parse_calls(
                    self._text[:end], self._schemas or {}, self._markup.padded
                )
                self._after_call = True
            except ValueError as error:
                self._closings += 1
                if isinstance(error, tool_calls.Unfinished) and self._closings <= _QUOTED_CLOSINGS:
                    continue
                reply.content += self._opening + self._text[: self._searched]
            self._state, self._text = "content", self._text[self._searched :]
            return True
        self._searched = max(self._searched, len(self._text) - len(tool_calls.CLOSE))
        if final:
            reply.content += self._opening + self._text
        return False
