"""Reads calls that are a whole reply of JSON, as the templates of Llama 3 and Mistral write them."""

from mimo_jax.data.replies import Markup, Reply, ReplyParser
from mimo_jax.data.tool_calls import Schemas, parse_calls

_TAGS = ("<|python_tag|>", "[TOOL_CALLS]")
_OPENINGS = ("{", *_TAGS)


class JsonCallParser(ReplyParser):
    """Content that opens as a call does is held back until the reply ends."""

    def __init__(self, markup: Markup, schemas: Schemas | None = None, thinking: bool = False) -> None:
        super().__init__(markup, None, thinking)
        self._offered = schemas or {}
        self._held: str | None = ""  # None once the content is known to be no call.

    def feed(self, text: str, final: bool = False) -> Reply:
        reply = super().feed(text, final)
        if self._held is None:
            return reply
        self._held, reply.content = self._held + reply.content, ""
        start = self._held.lstrip()
        if not final and any(start.startswith(x) or x.startswith(start) for x in _OPENINGS):
            return reply
        tag = next((tag for tag in _TAGS if start.startswith(tag)), "")
        try:
            calls = parse_calls(start.removeprefix(tag), self._offered) if start.startswith(_OPENINGS) else []
        except ValueError:
            calls = []
        # Without a tag, only a tool's name tells a call from an answer in JSON.
        if calls and (tag or calls[0].name in self._offered):
            reply.calls = calls
        else:
            reply.content = self._held
        self._held = None
        return reply
