"""Finished chats, with tools and reasoning, as OpenAI's fine-tuning files, TRL and ShareGPT write them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from mimo_jax import storage
from mimo_jax.data.media.parts import Supply, in_parts, with_rest
from mimo_jax.data.rows import Row
from mimo_jax.data.tables import MESSAGES
from mimo_jax.data.tasks import message_of
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Message

FORMAT_VERSION = 1  # Of the rows that a run writes for its teacher.
_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}


@dataclasses.dataclass(frozen=True)
class Transcript:
    """One finished chat.

    Attributes:
      messages: Their calls have the arguments as objects. Raw text is two messages, with no template.
      learnt: The places of the model's turns that take loss.
    """

    messages: tuple[Message, ...]
    learnt: tuple[int, ...]
    origin: str
    tools: tuple[Mapping[str, Any], ...] = ()
    raw: bool = False

    def row(self) -> dict[str, Any]:
        """What `transcript_of` reads back."""
        row: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if self.raw:
            return row | {"prompt": self.messages[0]["content"], "completion": self.messages[1]["content"]}
        messages = [
            {**message, "weight": 0} if message["role"] == "assistant" and at not in self.learnt else message
            for at, message in enumerate(self.messages)
        ]
        return row | {"messages": [*map(in_parts, messages)], "tools": list(self.tools)}


def is_transcript(row: Row) -> bool:
    return any(row.get(column) is not None for column in (*_COLUMNS, "completion"))


def raw_transcript(prompt: str, completion: str, origin: str) -> Transcript:
    pair = ({"role": "user", "content": prompt}, {"role": "assistant", "content": completion})
    return Transcript(tuple(message_of(message, origin) for message in pair), (1,), origin, raw=True)


def transcript_of(row: Row) -> Transcript:
    """From `messages`, or from TRL's `prompt` and `completion`. A turn with `"weight": 0` takes no loss."""
    storage.check_format_version(row.get("format_version") or FORMAT_VERSION, FORMAT_VERSION, row.origin)
    given, supply = list[Any](), Supply.of(row)
    whole = next((x for column in _COLUMNS if (x := row.get(column)) is not None), None)
    if whole is None:
        prompt, whole = row.get("prompt"), row.get("completion")
        if prompt is None or whole is None:
            raise UserError(
                f'{row.origin} is no transcript: give it "messages", or "prompt" and "completion"'
            )
        if isinstance(prompt, str) and isinstance(whole, str) and not MESSAGES.match(whole):
            if not supply.columns:
                return raw_transcript(prompt, whole, row.origin)
            prompt, whole = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": whole}]
        given = [*_listed(prompt, f"{row.origin}: prompt")]
    items = [*given, *_listed(whole, f"{row.origin}: the chat")]
    read = [_message(item, f"{row.origin}, message {at}", supply) for at, item in enumerate(items, 1)]
    messages = [*map(dict, with_rest(read, supply, row.origin))]
    if (system := row.get("system")) and not any(message["role"] == "system" for message in messages[:1]):
        opening = _message({"role": "system", "content": system}, f"{row.origin}: system")
        given.insert(0, opening)
        messages.insert(0, opening)
    weights = [message.pop("weight", 1) for message in messages]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise UserError(f"{row.origin} has the weight {odd[0]!r:.40}; a turn's weight is 0 or 1")
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    learnt = tuple(at for at in turns if at >= len(given) and weights[at])
    if not learnt:
        raise UserError(f"{row.origin} has no model turn to learn; add an assistant's message, or remove it")
    if learnt[0] == 0:
        raise UserError(f"{row.origin} opens with the model's turn, which has no prompt; give it weight 0")
    tools = _listed(row.get("tools") or row.get("functions") or [], f"{row.origin}: tools")
    return Transcript(tuple(messages), learnt, row.origin, tuple(_tool(x, row.origin) for x in tools))


def _parsed(value: Any, where: str) -> Any:
    """Parquet and CSV files often hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UserError(f"{where} is {value!r:.60}, which is not valid JSON; mend it") from None


def _listed(value: Any, where: str) -> list[Any]:
    if not isinstance(value := _parsed(value, where), list):
        raise UserError(f"{where} holds {value!r:.60}; it must be a list")
    return value


def _named(item: Any, where: str, what: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f'{where} has the {what} {item!r:.60}; write it as {{"function": {{"name": …}}}}')
    return dict(function)


def _tool(item: Any, where: str) -> dict[str, Any]:
    function = _named(_parsed(item, f"{where}: a tool"), where, "tool")
    function.pop("type", None)
    return {"type": "function", "function": function}


def _call(item: Any, where: str, number: int) -> dict[str, Any]:
    function = _named(item, where, "call")
    arguments = _parsed(function.get("arguments") or {}, f"{where}: the arguments of {function['name']}")
    if not isinstance(arguments, Mapping):
        raise UserError(f"{where} has the arguments {arguments!r:.60}; they must be a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": item.get("id") or f"call{number:05d}", "type": "function", "function": function}


def _message(item: Any, where: str, supply: Supply | None = None) -> dict[str, Any]:
    if isinstance(item, Mapping) and item.get("role") is None and isinstance(item.get("from"), str):
        speaker, text = item["from"], item.get("value")
        said = {"function_call": _parsed(text, where)} if speaker == "function_call" else {"content": text}
        item = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "weight": item.get("weight"), **said}
    if isinstance(item, Mapping) and (call := item.get("function_call")):
        calls = call if isinstance(call, list) else [call]
        item = {key: x for key, x in item.items() if key != "function_call"} | {"tool_calls": calls}
    message = dict(message_of(item, where, supply))
    if calls := _listed(message.pop("tool_calls", []), f"{where}: tool_calls"):
        message["tool_calls"] = [_call(call, where, number) for number, call in enumerate(calls)]
    for other in ("reasoning", "thinking"):
        if other in message:
            message.setdefault("reasoning_content", message.pop(other))
    if not isinstance(message.get("reasoning_content", ""), str):
        raise UserError(f"{where} has reasoning that is not text; write it as one string")
    roles = {"function": "tool", "ipython": "tool", "developer": "system"}
    return message | {"role": roles.get(message["role"], message["role"])}
