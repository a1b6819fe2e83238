"""Chats with tools and reasoning: what a model's template makes of them, found by rendering a sample."""

import dataclasses
import itertools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.data.media.placeholders import keyed
from mimo_jax.data.replies import END_THINK, THINK, Markup, ReplyParser
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.tool_calls import CLOSE, OPEN
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "CONTENT", "reasoning_content": "REASONING"}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}
_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "NAME", "description": "PURPOSE", "parameters": _PARAMETERS},
}
_PLAIN_OPENING = OPEN + '\n{"name": "NAME", "arguments":'
_PLAIN_TOOLS = """You can call these tools:
<tools>
{}
</tools>
Write each call like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A chat that waits for the assistant's turn.

    Attributes:
      messages: Their calls have the arguments as objects.
      force: Opens the reply with a call: of the tool with this name, or, if True, of any.
      thinking: The template's `enable_thinking`.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    force: bool | str = False
    thinking: bool | None = None


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    """A conversation as text, and what reading its reply needs.

    Attributes:
      pieces: The text, cut inside each special token that a user wrote, so that those stay text. It has keys
        for media.
      opening: The start of the reply, with which the text ends, when a call is forced.
    """

    pieces: list[str]
    opening: str
    markup: Markup
    schemas: dict[str, Any] | None
    thinking: bool

    def parser(self) -> ReplyParser:
        parser = ReplyParser(self.markup, self.schemas, self.thinking)
        parser.feed(self.opening)
        return parser


class ChatFormat:
    """How one tokenizer's template writes chats.

    Attributes:
      has_tools: Whether the template writes tools, and calls in `<tool_call>` tags. If not, we write them
        into the turns' text.
      switches_thinking: Whether the template reads `enable_thinking`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        specials = sorted(tokenizer.special_tokens.values())
        self._special = re.compile(
            "|".join(f"{re.escape(t[0])}(?={re.escape(t[1:])})" for t in specials) or "(?!)"
        )

        prompts = {self._sample([_QUESTION], enable_thinking=on) for on in (False, True)}
        self.switches_thinking = len(prompts) > 1
        turn = self._sample([_QUESTION, _ANSWER], add_generation_prompt=False)
        markup = Markup(reasons=any(THINK in text for text in (turn, *prompts)), before_call="\n")
        if spaces := re.search(rf"{THINK}(\s*)REASONING(\s*){END_THINK}(\s*)CONTENT", turn):
            markup = Markup(True, spaces[1], spaces[2], spaces[3], markup.before_call)

        turn = self._sample([_QUESTION, _ANSWER | {"tool_calls": [_CALL]}], tools=[_TOOL])
        call = re.search(rf'CONTENT(\s*)({OPEN}[^N]*NAME(?:>\s*|", ?"arguments":))[^V]*?(\n?)VALUE', turn)
        self.has_tools = bool(call) and "PURPOSE" in turn
        self._opening = _PLAIN_OPENING
        if call and self.has_tools:
            self._opening = call[2]
            bare_values = call[2].endswith("\n") and not call[3]
            markup = dataclasses.replace(markup, before_call=call[1], padded=not bare_values)
        self.markup = markup

    def _sample(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return self._tokenizer.render(messages, **variables)
        except UserError:
            return ""

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        """The prompt for the assistant's next turn."""
        tools, force, cut = conversation.tools, conversation.force, uuid.uuid4().hex
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        text = self._render(conversation, cut)
        opened = self.markup.reasons and text.rstrip().endswith(THINK)
        opening = ""
        if force:
            name = next(iter(schemas)) if force is True and len(schemas) == 1 else force
            before, _, after = self._opening.partition("NAME")
            opening = before + name + after if isinstance(name, str) else before
            if opened:
                opening = self.markup.before_end_think + END_THINK + self.markup.after_end_think + opening
        return ChatPrompt((text + opening).split(cut), opening, self.markup, schemas or None, opened)

    def answered(self, conversation: Conversation, reply: Message) -> list[str]:
        """The pieces of the conversation with this reply, as the template writes a finished chat."""
        whole = dataclasses.replace(conversation, messages=[*conversation.messages, reply])
        cut = uuid.uuid4().hex
        return self._render(whole, cut, add_generation_prompt=False).split(cut)

    def _render(self, conversation: Conversation, cut: str, **variables: Any) -> str:
        messages = [*map(keyed, conversation.messages)]
        messages = [m if m["role"] == "assistant" else self._marked(m, cut) for m in messages]
        tools = self._marked(list(conversation.tools), cut)
        if conversation.thinking is not None or conversation.force:
            variables["enable_thinking"] = bool(conversation.thinking)
        if not self.has_tools:
            messages = _in_plain_turns(messages, tools)
        elif tools:
            variables["tools"] = tools
        return self._tokenizer.render_keyed(messages, **variables)

    def _marked(self, value: Any, cut: str) -> Any:
        """Puts `cut` after the first character of each special token."""
        if isinstance(value, Mapping):
            return {self._marked(key, cut): self._marked(item, cut) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, cut) for item in value]
        return self._special.sub(rf"\g<0>{cut}", value) if isinstance(value, str) else value


def _in_plain_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Tools go into the system's turn, calls into the assistant's, and results into the user's."""
    turns: list[dict[str, Any]] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += map(_with_calls_as_text, run)
    if tools:
        listing = _PLAIN_TOOLS.format("\n".join(_json(tool["function"]) for tool in tools))
        own = [turns.pop(0)["content"]] if turns and turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*own, listing])})
    return list(turns)


def _with_calls_as_text(message: Message) -> dict[str, Any]:
    turn = dict(message)
    calls = [f"{OPEN}\n{_json(call['function'])}\n{CLOSE}" for call in turn.pop("tool_calls", None) or ()]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
