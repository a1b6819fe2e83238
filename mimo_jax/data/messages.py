"""A row's messages and tools, as OpenAI, TRL, ShareGPT and Alpaca write them, in the form templates read."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.data.media.parts import Supply, marked, read_content, text_only
from mimo_jax.data.rows import fold, parsed, start_of_objects
from mimo_jax.errors import UserError, suggest
from mimo_jax.rl.media import media_in

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("function", "ipython", "observation", "function_response"), "tool")
# The flags with which Axolotl, ms-swift, slime, Tinker and torchtune keep a turn out of the loss.
_UNLEARNT = dict.fromkeys(("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), False)
_UNLEARNT |= {"masked": True}
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's.
_CHAT_AS_TEXT = start_of_objects("role", "content", "from", "value")


def is_chat(value: Any) -> bool:
    """Whether it is a list of messages, or one written out as text."""
    if isinstance(value, str):
        return bool(_CHAT_AS_TEXT.match(value))
    last = value[-1] if isinstance(value, list | tuple) and value else None
    return isinstance(last, Mapping) and not {"role", "from"}.isdisjoint(map(fold, last))


def listed(value: Any, where: str) -> list[Any]:
    if not isinstance(value := parsed(value, where), list | tuple):
        raise UserError(f"{where} holds {value!r:.60}; it must be a list")
    return [*value]


def read_messages(value: Any, where: str, supply: Supply | None = None) -> list[dict[str, Any]]:
    if not isinstance(value := parsed(value, where), list | tuple) or not value:
        raise UserError(f"{where} holds {value!r:.60}; it must be text or a list of messages")
    return [message_of(item, f"{where}, message {at}", supply) for at, item in enumerate(value, 1)]


def read_history(value: Any, where: str, supply: Supply) -> list[dict[str, Any]]:
    """Earlier turns: messages, or Alpaca's pairs of a question and its answer."""
    items = listed(value, where)
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
        roles = ("user", "assistant")
        items = [{"role": r, "content": text} for pair in items for r, text in zip(roles, pair, strict=True)]
    return read_messages(items, where, supply) if items else []


def message_of(item: Any, where: str, supply: Supply | None = None) -> dict[str, Any]:
    """One message in OpenAI's form, with calls' arguments as objects and reasoning in `reasoning_content`."""
    message = _in_openais_words(item, where)
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise UserError(f'{where} is {item!r:.80}; write it as {{"role": "user", "content": "…"}}')
    if (role := _ROLES.get(fold(message["role"]))) is None:
        known = dict.fromkeys(_ROLES.values())
        raise UserError(
            f"{where} has the unknown role {message['role']!r}; {suggest(message['role'], known)}"
        )
    if not media_in(message):
        supply = text_only() if role == "assistant" else supply or Supply()
        message |= marked(read_content(content, where, supply))
    if role == "assistant" and media_in(message):
        raise UserError(f"{where} is the model's, which writes only text; move its media to a user's turn")
    if calls := listed(message.pop("tool_calls", None) or [], f"{where}: tool_calls"):
        message["tool_calls"] = [_call(call, where, number) for number, call in enumerate(calls)]
    for other in ("reasoning", "thinking"):
        if other in message:
            text = message.pop(other)
            message["reasoning_content"] = message.get("reasoning_content") or text
    if not isinstance(reasoning := message.get("reasoning_content", ""), str):
        raise UserError(f"{where} has reasoning that is not text; write it as one string")
    checked_text(reasoning, where)
    return message | {"role": role, "content": checked_text(message["content"], where)}


def _in_openais_words(item: Any, where: str) -> dict[str, Any]:
    # Parquet gives every message the fields of all; a template must not see those as set.
    fields = item.items() if isinstance(item, Mapping) else ()
    message = {fold(key): value for key, value in fields if value is not None}
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    if message.get("role") == "function_call" and "content" in message:
        message["function_call"] = message.pop("content")
    if call := parsed(message.pop("function_call", None) or None, where):
        message["tool_calls"] = call if isinstance(call, list) else [call]
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    if any(message.get(flag) == value for flag, value in _UNLEARNT.items()):
        message["weight"] = 0
    return message


def checked_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half a surrogate pair; no tokenizer takes one.
        raise UserError(f"{where} holds half a character, {text[error.start]!a}; remove it") from None
    return text


def read_tools(value: Any, where: str) -> tuple[dict[str, Any], ...]:
    """Tool schemas in OpenAI's form. One already in that form keeps its key order, which templates print."""
    tools, value = [], parsed(value, where)
    for item in [value] if isinstance(value, Mapping) else listed(value, where):
        function = _named(item := parsed(item, where), where, "tool")
        function.pop("type", None)
        if "input_schema" in function:  # Anthropic's name for them.
            function["parameters"] = function.pop("input_schema")
        tools.append(dict(item) if item.get("function") else {"type": "function", "function": function})
    return tuple(tools)


def _named(item: Any, where: str, what: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f'{where} has the {what} {item!r:.60}; write it as {{"function": {{"name": …}}}}')
    return dict(function)


def _call(item: Any, where: str, number: int) -> dict[str, Any]:
    function = _named(item, where, "call")
    given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    if function.keys().isdisjoint(_ARGUMENTS):
        for key in (key for key, value in function.items() if value and isinstance(value, Mapping)):
            raise UserError(f'{where} has a call that has {key!r:.40} but no "arguments"; rename that key')
    arguments = parsed(given, f"{where}: the arguments of {function['name']}")
    if not isinstance(arguments, Mapping):
        raise UserError(f"{where} has the arguments {arguments!r:.60}; they must be a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": item.get("id") or f"call{number:05d}", "type": "function", "function": function}
