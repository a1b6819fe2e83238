"""Parses and validates request bodies. A null parameter is the same as a missing one."""

import codecs
import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.errors import suggest
from mimo_jax.rl.media import Kind
from mimo_jax.sampling.slots import MAX_ALTERNATIVES
from mimo_jax.serving.attachments import Attachment, Attachments, Content
from mimo_jax.serving.errors import ApiError, invalid, unsupported

MAX_MESSAGES, MAX_TOOLS = 16384, 1024  # Rendering more would take seconds.
_URL_KINDS: dict[str, Kind] = {"image_url": "image", "audio_url": "audio", "video_url": "video"}
# They label a request, or advise on how to serve it, and cannot change its answer.
_IGNORED = {"user", "safety_identifier", "metadata", "service_tier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Not implemented, and so accepted only with the value that does nothing.
_NEUTRAL: dict[str, Any] = {
    "audio": None,
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "min_p": 0,
    "modalities": ["text"],
    "moderation": None,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "verbosity": "medium",
    "web_search_options": None,
}


def _content(content: Any) -> Content:
    """Parses a message's content. If all its parts are text, they are joined into one string."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("give a string, or a list of content parts")
    parts = [_part(part, number) for number, part in enumerate(content)]
    return "".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else parts


def _part(part: Any, number: int) -> str | Attachment:
    name = part.get("type") if isinstance(part, dict) else None
    match name, isinstance(name, str) and part.get(name):
        case "text" | "refusal", str(text):
            return text
        case "input_audio", {"data": str(data)}:
            return Attachment("audio", data if data.startswith("data:") else f"data:;base64,{data}")
        case "image_url", {"detail": "low"}:
            raise ValueError(f'part {number}: detail "low" is not supported; scale the picture down')
        case "image_url" | "audio_url" | "video_url", {"url": str(url)} | str(url):
            return Attachment(_URL_KINDS[str(name)], url)
    raise ValueError(
        f'part {number} must be {{"type": "text", "text": …}}, {{"type": "input_audio", "input_audio":'
        ' {"data": …}}, or {"type": "image_url", "image_url": {"url": …}} and likewise audio_url or video_url'
    )


def _prompts(prompt: Any) -> Any:
    """Returns a list of prompts, each a string or a list of token ids."""

    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ValueError("give a string, a list of token ids, or a list of either")


def _arguments(text: Any) -> Any:
    if not isinstance(text, str):
        raise ValueError("give a string that holds a JSON object")
    return pydantic_core.from_json(text or "{}", allow_inf_nan=False)


def _tool_choice(choice: Any) -> Any:
    """Returns the mode, or a list with the name of the one function that must be called."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            return [name]
    raise ValueError('give "auto", "none", "required" or {"type": "function", "function": {"name": …}}')


def _not_strict(strict: Any) -> Any:
    if strict is True:
        raise ValueError("not supported, since nothing constrains sampling to a schema; leave it out")
    return strict


_Item = TypeVar("_Item")
List = Annotated[list[_Item], Field(fail_fast=True)]
_Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Object(pydantic.BaseModel, extra="forbid", strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _tidied(cls, fields: Any) -> Any:
        """Drops nulls, and takes 3.0 for an integer, as JSON Schema does."""
        if not isinstance(fields, dict):
            return fields
        whole = {k: int(v) for k, v in fields.items() if isinstance(v, float) and v.is_integer()}
        return {k: v for k, v in fields.items() if v is not None} | whole

    @classmethod
    def checked(cls, fields: Any, place: str = "") -> Self:
        """Validates the part of a body that lies at `place`."""
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place += "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in first["loc"])
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise invalid(place.removeprefix("."), problem.removeprefix("Value error, ")) from error


class Parameters(Object):
    """A whole body. It also takes the names in `IGNORED`, and those in `NEUTRAL` with that value."""

    IGNORED: ClassVar[set[str]] = _IGNORED
    NEUTRAL: ClassVar[dict[str, Any]] = _NEUTRAL

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON in UTF-8: {error}", code="invalid_json") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object", code="invalid_json")
        known = cls.model_fields
        for name, value in fields.items():
            if value is None or name in known or name in cls.IGNORED:
                continue
            if name not in cls.NEUTRAL:
                problem = f"unknown parameter; {suggest(name[:100], known)}"
                raise invalid(name[:100], problem, "unknown_parameter")
            if value != cls.NEUTRAL[name] and (name, value) != ("best_of", fields.get("n")):
                raise unsupported(
                    name, f"not supported; leave it out, or give {json.dumps(cls.NEUTRAL[name])}"
                )
        return cls.checked({name: value for name, value in fields.items() if name in known})


class _Function(Object):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Annotated[bool, BeforeValidator(_not_strict), Field(exclude=True)] = False


class _Tool(Object):
    type: Literal["function"]
    function: _Function


# Clients send a reply back with whatever they added to it, such as `index` and `parsed_arguments`.
class _CalledFunction(Object, extra="ignore"):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)]


class _Call(Object, extra="ignore"):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_content), Field(exclude=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: List[_Call] | None = None
    tool_call_id: str | None = None
    refusal: str = Field("", exclude=True)
    annotations: Any = Field(None, exclude=True)
    weight: Any = Field(None, exclude=True)  # An SFT row's field, which an agent may pass on.
    provider_specific_fields: Any = Field(None, exclude=True)  # LiteLLM adds it to replies.

    @pydantic.model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message has tool_calls")
        if self.role == "assistant" and isinstance(self.content, list):
            raise ValueError("an assistant message holds only text")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs tool_call_id")
        self.role = "system" if self.role == "developer" else self.role
        self.content, self.tool_calls = self.content or self.refusal, self.tool_calls or None
        return self


class _StreamOptions(Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class _TemplateOptions(Object, extra="allow"):
    enable_thinking: bool | None = None


class Body(Parameters):
    model: str | None = None
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[List[_Stop], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = Field(
        [], max_length=16
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)


class ChatBody(Body):
    SHRINKS_TO_FIT: ClassVar[bool] = False  # Whether `asked` may pass the room that the context has left.

    messages: List[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: List[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[str | list[str], BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def asked(self) -> int | None:
        """The limit on the completion's tokens."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def one_call(self) -> bool:
        return isinstance(self.tool_choice, list) or not self.parallel_tool_calls

    @property
    def has_media(self) -> bool:
        return any(isinstance(message.content, list) for message in self.messages)

    def conversation(self, format: ChatFormat, attachments: Attachments) -> Conversation:
        """Builds the chat, which may block on media. Refuses parameters that conflict with the template."""
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "it differs from max_completion_tokens; give one of them")
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise invalid("tools", "two functions have the same name")
        force = self.tool_choice[0] if isinstance(self.tool_choice, list) else self.tool_choice == "required"
        if (force is True and not names) or (isinstance(force, str) and force not in names):
            raise invalid("tool_choice", "it asks for a function that is not in tools")
        continues = self.continue_final_message
        if self.add_generation_prompt == continues:
            raise invalid("add_generation_prompt", "give false with continue_final_message, and else true")
        if continues and (force or self.messages[-1].role != "assistant"):
            raise invalid(
                "continue_final_message", "it needs an assistant's message last, and no forced call"
            )

        thinking = False if self.reasoning_effort else self.chat_template_kwargs.enable_thinking
        if thinking not in (None, format.markup.reasons) and not format.traits.switches_thinking:
            param = "reasoning_effort" if self.reasoning_effort else "chat_template_kwargs"
            raise unsupported(param, "this model's chat template has no switch for reasoning")

        contents = attachments.read([message.content for message in self.messages])
        messages = [
            {"role": message.role} | content | message.model_dump(exclude_none=True)
            for message, content in zip(self.messages, contents, strict=True)
        ]
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"]
        switch = {} if thinking is None else {"enable_thinking": thinking}
        variables = {**(self.chat_template_kwargs.model_extra or {}), **switch}
        return Conversation(messages, tools, force, variables, (len(messages) - 1,) if continues else ())
