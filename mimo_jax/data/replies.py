"""Splits an assistant's turn into reasoning, content and tool calls, as its text arrives."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Literal

from mimo_jax.data import tool_calls
from mimo_jax.data.tool_calls import Schemas, ToolCall

THINK, END_THINK = "<think>", "</think>"
# Each maps an opening tag to its closing one.
REASONING_TAGS = {
    THINK: END_THINK,  # MiMo, Qwen, DeepSeek and most others.
    "[THINK]": "[/THINK]",  # Mistral.
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi.
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere.
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts.
    "<thought>": "</thought>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
}
ANSWER_TAGS = {
    "<answer>": "</answer>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|begin_of_box|>": "<|end_of_box|>",  # GLM.
}
# Decoding keeps these even where they are special tokens, since rewards read them.
REPLY_TAGS = frozenset(tag for pair in (REASONING_TAGS | ANSWER_TAGS).items() for tag in pair)

_TAG = "|".join(re.escape(tag) for pair in REASONING_TAGS.items() for tag in pair)
_CODE_OR_TAG = re.compile(
    rf"```.*?```|`[^`\n]*+`|(?P<quote>['\"])(?:{_TAG})(?P=quote)|(?P<tag>{_TAG})", re.DOTALL
)
_TURN_MARKER = re.compile(r"<[|｜]|</s>|<\w+_of_turn>|\[/INST\]|\n(?:Assistant|A):")
_QUOTED_CLOSINGS = 256  # The most `</tool_call>` in one call's arguments, as each causes another parse.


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


def final_answer(text: str, prompt: str = "") -> str:
    """A reply without its reasoning: what verifiers, environments and judges grade.

    Reasoning ends at its first closing tag, as in `ReplyParser`, so a second one cannot take back what a user
    has been shown. A reply that ends inside reasoning has no answer. A tag that is quoted as code is text.

    Args:
      text: What the model wrote.
      prompt: The rendered prompt, which shows whether the template opened the reasoning, or closed it too.

    Returns:
      The text outside the reasoning, or "" if the reasoning never ends.
    """
    closing = _awaited_closing(prompt)
    # A closing tag alone shows that the reply began inside reasoning, unless the template ruled that out.
    may_be_inside = not prompt.rstrip().endswith(tuple(REASONING_TAGS.values()))
    kept: list[str] = []
    start = position = 0
    while True:
        if closing:
            if (end := text.find(closing, position)) < 0:
                return ""
            start = position = end + len(closing)
            closing, may_be_inside = None, False
        if not (found := _CODE_OR_TAG.search(text, position)):
            return "".join([*kept, text[start:]]).strip() if start else text
        position = found.end()
        if closing := REASONING_TAGS.get(found["tag"]):
            kept.append(text[start : found.start()])
        elif found["tag"] and may_be_inside:
            start, may_be_inside = position, False


def _awaited_closing(prompt: str) -> str | None:
    """The tag that would close reasoning which the prompt's last turn leaves open."""
    start, opening = max((prompt.rfind(tag), tag) for tag in REASONING_TAGS)
    before, after = prompt[:start], prompt[start + len(opening) :]
    if start < 0 or REASONING_TAGS[opening] in after:
        return None
    # Reasoning that a row has begun starts a turn's text, unlike the tag in "Reason in <think> tags".
    begun = before.endswith(("\n", ">", "]", "Assistant: ")) and not _TURN_MARKER.search(after)
    return REASONING_TAGS[opening] if begun or not after.strip() else None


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
    """A streaming parser whose result does not depend on the chunking. A malformed call becomes content."""

    def __init__(self, markup: Markup, schemas: Schemas | None = None, thinking: bool = False) -> None:
        """Without `schemas`, no calls are looked for. With `thinking`, the prompt opened the reasoning."""
        self._markup, self._schemas = markup, schemas
        self._state: Literal["start", "reasoning", "content", "call"] = "reasoning"
        if not thinking:
            self._state = "start" if markup.reasons else "content"
        self._text = ""  # Received, but not yet returned.
        self._padding = ""  # The template's white space, which is dropped if it comes next.
        self._opening, self._searched, self._closings = "", 0, 0  # Of the call under way.
        self._after_call = False

    def feed(self, text: str, final: bool = False) -> Reply:
        """Adds text and returns the new parts that more text cannot change. `final` flushes the rest."""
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
