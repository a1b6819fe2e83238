"""Reads a request of the Responses API as a chat."""

import base64
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.tool_calls import strict_json
from mimo_jax.serving.bodies import MAX_MESSAGES, MAX_TOOLS, List, Parameters
from mimo_jax.serving.errors import invalid, unsupported
from mimo_jax.serving.responses.tools import Offered, custom_arguments, full_name, offered_tools, own_id
from mimo_jax.serving.translation import Item, Picture, Piece, Translation, each, one, text_as
from mimo_jax.serving.wire import Json

_SEALED = "mimo-jax:"  # It opens our `encrypted_content`. Any other is another model's, and cannot be read.
_PLACES = {"messages": "input", "max_tokens": "max_output_tokens", "chat_template_kwargs": "reasoning.effort"}

_Parts = Annotated[list[Any], BeforeValidator(text_as("input_text")), Field(max_length=MAX_MESSAGES)]


def sealed(reasoning: str) -> str:
    """The `encrypted_content` of reasoning, which is all that some clients send back. It is only encoded."""
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def _unsealed(content: Any) -> Any:
    if not isinstance(content, str):
        return content
    return base64.b64decode(content.removeprefix(_SEALED)).decode() if content.startswith(_SEALED) else ""


class _Text(Item):
    text: str


class _Refusal(Item):
    text: str = Field(alias="refusal")


class _Image(Item):
    image_url: str
    detail: Literal["auto", "high", "original"] = "auto"


class _Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts


class _Reasoning(Item):
    content: List[_Text] = Field([], max_length=MAX_MESSAGES)
    encrypted_content: Annotated[str, BeforeValidator(_unsealed)] = ""


class _Call(Item):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str


class _CustomCall(_Call):
    input: str


class _Output(Item):
    call_id: str
    output: _Parts


class _Effort(Item):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _TextOptions(Item):
    format: Any = None


class _Named(Item):
    name: str
    namespace: str | None = None


_TEXTS: dict[str, type[Item]] = {
    "input_text": _Text,
    "output_text": _Text,
    "text": _Text,
    "refusal": _Refusal,
}
_CONTENT = _TEXTS | {"input_image": _Image}
_ITEMS: dict[str, type[Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
}


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def _reference(item: Any) -> str | None:
    """The id of the stored item that this one stands for, if it does."""
    match item:
        case {"type": "item_reference", "id": str(id)}:
            return id
        case {"id": str(id)} if not (item.get("type") or item.get("role")):
            return id
    return None


class ResponsesBody(Parameters):
    IGNORED: ClassVar = Parameters.IGNORED | {
        *("stream_options", "client_metadata", "storage_routing", "access_programs", "image"),
        "max_tool_calls",  # It limits only built-in tools.
    }
    NEUTRAL: ClassVar = {
        "background": False,
        "background_options": None,
        "context_management": [],
        "conversation": None,
        "moderation": None,
        "personality": None,
        "prompt": None,
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    model: str | None = None
    input: Annotated[list[Any], BeforeValidator(_as_items)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = _Effort()
    text: _TextOptions = _TextOptions()
    include: List[str] = Field([])
    metadata: dict[str, str] = Field({})
    # The chat's body checks these.
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    stream: Any = None

    @property
    def references(self) -> list[str]:
        return [id for id in map(_reference, self.input) if id is not None]

    @functools.cached_property
    def offered(self) -> Mapping[str, Offered]:
        """The tools, by the names that the model knows."""
        found: dict[str, Offered] = {}
        for tool in offered_tools(self.tools, "tools"):
            if found.setdefault(full_name(tool.name, tool.namespace), tool) is not tool:
                raise invalid(tool.place, "an earlier tool has the same name")
            if len(found) > MAX_TOOLS:
                raise invalid(tool.place, f"a request may have {MAX_TOOLS} tools, with those in namespaces")
        return found

    def resolved(self, named: Sequence[bytes]) -> Self:
        """The body with the stored items in place of its `references`."""
        stored = map(json.loads, named)
        items = [item if _reference(item) is None else next(stored) for item in self.input]
        return self.model_copy(update={"input": items})

    def inputs_to_store(self) -> list[bytes]:
        return [json.dumps(item, ensure_ascii=False).encode() for item in self.input if self.store]

    def translated(self, history: Sequence[bytes], format: ChatFormat) -> Translation:
        """`history` has the stored items that come before `input`."""
        if self.text.format not in (None, {"type": "text"}):
            raise unsupported("text.format", "nothing constrains sampling to a schema; leave it out")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "log-probabilities come only from chat/completions")
        try:
            strict_json([self.tools, self.tool_choice])  # The response repeats them.
        except ValueError as error:
            raise invalid("tools", "a number is too large") from error
        chat = Translation(format, _PLACES)
        chat.say("system", filter(None, [self.instructions]), "instructions")
        last = None
        for items, place in ([*map(json.loads, history)], "previous_response_id"), (self.input, "input"):
            for item, at in each(items, place, _ITEMS, "message"):
                _add(chat, item, at, last)
                last = item
        for name, tool in self.offered.items():
            chat.tool(name, tool.description, tool.parameters, tool.place)
        chat.finish(
            self.reasoning.effort and self.reasoning.effort != "none",
            tool_choice=self._chosen(),
            max_tokens=self.max_output_tokens,
            **self.model_dump(include={"model", "parallel_tool_calls", "temperature", "top_p", "stream"}),
        )
        return chat

    def _chosen(self) -> str | Json:
        if self.tool_choice in ("auto", "none", "required"):
            return self.tool_choice
        if isinstance(self.tool_choice, str):
            raise invalid("tool_choice", 'give "auto", "none", "required" or {"type": "function", "name": …}')
        named = one(self.tool_choice, "tool_choice", {"function": _Named, "custom": _Named})
        return {"type": "function", "function": {"name": full_name(named.name, named.namespace)}}


def _add(chat: Translation, item: Item, place: str, last: Item | None) -> None:
    """One turn of the assistant's is its reasoning, and then its text and calls in any order."""
    match item:
        case _Reasoning():
            turn = chat.assistant(place, afresh=not isinstance(last, _Reasoning))
            turn.reasoning.append("".join(part.text for part in item.content) or item.encrypted_content)
        case _Message(role="assistant"):
            turn = chat.assistant(place, afresh=isinstance(last, _Message))
            turn.pieces += _pieces(item.content, f"{place}.content", _TEXTS)
        case _Message():
            role = "user" if item.role == "user" else "system"
            chat.say(role, _pieces(item.content, f"{place}.content", _CONTENT), place)
        case _FunctionCall():
            chat.call(item.call_id, full_name(item.name, item.namespace), item.arguments, place)
        case _CustomCall():
            arguments = custom_arguments(item.call_id, item.input)
            chat.call(own_id(item.call_id), full_name(item.name, item.namespace), arguments, place)
        case _Output():
            chat.result(own_id(item.call_id), _pieces(item.output, f"{place}.output", _CONTENT), place)


def _pieces(parts: Sequence[Any], place: str, kinds: Mapping[str, type[Item]]) -> Iterator[Piece]:
    for part, at in each(parts, place, kinds):
        assert isinstance(part, _Image | _Text | _Refusal)
        yield Picture(part.image_url, at) if isinstance(part, _Image) else part.text
