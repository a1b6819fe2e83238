"""Reads a request of the Messages API as a chat."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.serving.bodies import MAX_MESSAGES, MAX_TOOLS, List, Object, Parameters
from mimo_jax.serving.errors import invalid, unsupported
from mimo_jax.serving.translation import Item, Picture, Piece, Translation, each, one, text_as

# Claude Code opens its system prompt with this label, which is no text for the model and may vary by request.
_BILLING_LABEL = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_KEEPS_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
_PLACES = {"stop": "stop_sequences", "chat_template_kwargs": "thinking", "continue_final_message": "messages"}

_Blocks = Annotated[list[Any], BeforeValidator(text_as("text")), Field(max_length=MAX_MESSAGES)]


class _Text(Item):
    text: str


class _Image(Item):
    source: Any


class _Document(Item):
    source: Any
    title: str = ""
    context: str = ""


class _Reference(Item):
    tool_name: str


class _Data(Item):
    data: str


class _Url(Item):
    url: str


class _Thinking(Item):
    thinking: str


class _Use(Item):
    id: str
    name: str
    input: dict[str, Any]


class _Result(Item):
    tool_use_id: str
    content: _Blocks = Field([])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _Message(Object):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _Tool(Item):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field([])


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingMode(Item):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Output(Item):
    format: Any = None


class _Management(Object):
    edits: list[Any] = Field([])


_CONTENT: dict[str, type[Item]] = {"text": _Text, "image": _Image, "document": _Document}
_SOURCES: dict[str, type[Item]] = {"base64": _Data, "url": _Url}
_BLOCKS: dict[str, Mapping[str, type[Item]]] = {
    "system": {"text": _Text},
    "user": _CONTENT | {"tool_result": _Result},
    # Redacted thinking is another model's, and cannot be read.
    "assistant": {"text": _Text, "thinking": _Thinking, "tool_use": _Use, "redacted_thinking": Item},
}


class CountedMessages(Parameters):
    """The body of `count_tokens`, which is that of `messages` with no need for `max_tokens`."""

    IGNORED: ClassVar = {
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("user_profile_id", "workspace_id"),
    }
    NEUTRAL: ClassVar = {"container": None, "mcp_servers": [], "output_format": None}

    model: str | None = None
    messages: List[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Blocks = Field([])
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingMode | None = None
    output_config: _Output = _Output()
    context_management: _Management = _Management(edits=[])
    # The chat's body checks these.
    max_tokens: Any = None
    stop_sequences: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    stream: Any = None

    def translated(self, format: ChatFormat) -> Translation:
        if self.output_config.format is not None:
            raise unsupported("output_config.format", "nothing constrains sampling to a schema; leave it out")
        if any(edit != _KEEPS_THINKING for edit in self.context_management.edits):
            raise unsupported("context_management.edits", "the server never edits a history; leave them out")
        chat = Translation(format, _PLACES)
        system = each(self.system, "system", {"text": _Text})
        chat.say("system", filter(None, (_BILLING_LABEL.sub("", x.text) for x, _ in system)), "system")
        for number, message in enumerate(self.messages):
            _add(chat, message, f"messages[{number}]")
        for tool, place in each(self.tools, "tools", {"custom": _Tool}, "custom"):
            examples = {"examples": tool.input_examples} if tool.input_examples else {}
            chat.tool(tool.name, tool.description, tool.input_schema | examples, place)
        choice = self.tool_choice
        modes = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        chat.finish(
            None if self.thinking is None else self.thinking.type != "disabled",
            tool_choice=modes.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            stop=self.stop_sequences,
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}),
        )
        return chat


class MessagesBody(CountedMessages):
    max_tokens: int


def _add(chat: Translation, message: _Message, place: str) -> None:
    if message.role == "assistant":
        chat.assistant(place)  # Even an empty reply is a turn.
    elif not message.content:
        raise invalid(f"{place}.content", "give text, or at least one block")
    for block, at in each(message.content, f"{place}.content", _BLOCKS[message.role]):
        match block:
            case _Thinking():
                chat.assistant(at).reasoning.append(block.thinking)
            case _Use():
                chat.call(block.id, block.name, json.dumps(block.input), at)
            case _Result():
                chat.result(block.tool_use_id, _result(block, at), at)
            case _Text() if message.role == "assistant":
                chat.assistant(at).pieces.append(block.text)
            case _:
                chat.say(message.role, _pieces(block, at), at)


def _result(result: _Result, place: str) -> Sequence[Piece]:
    blocks = each(result.content, f"{place}.content", _CONTENT | {"tool_reference": _Reference})
    pieces = [piece for block, at in blocks for piece in _pieces(block, at)]
    if not (result.is_error or result.status == "failed"):
        return pieces
    # Chat templates have no such flag, so the text must say it.
    text = str(pieces.pop(0)) if pieces and isinstance(pieces[0], str) else ""
    return [text if text[:5].lower() == "error" else f"Error: {text}", *pieces]


def _pieces(block: Item, place: str) -> Iterator[Piece]:
    match block:
        case _Text():
            yield block.text
        case _Image():
            source = one(block.source, f"{place}.source", _SOURCES)
            assert isinstance(source, _Data | _Url)
            yield Picture(source.url if isinstance(source, _Url) else f"data:;base64,{source.data}", place)
        case _Reference():  # What a search for tools found. Deferred tools are listed like any others.
            yield f"You can now call {block.tool_name}."
        case _Document():
            text = one(block.source, f"{place}.source", {"text": _Data}).data
            yield from filter(None, [block.title, block.context, text])
