"""A job writes its response as JSON, whole or as stream chunks, for completions and for chats."""

import collections
import dataclasses
import json
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.sampling.requests import Request
from mimo_jax.serving.bodies import Body
from mimo_jax.serving.choices import Choice, Delta, Token
from mimo_jax.serving.errors import ApiError

Json = dict[str, Any]


class Writer(Protocol):
    """Writes one response in an API's format: whole, or as the events of a stream."""

    def whole(self, deltas: Sequence[Delta]) -> Json:
        """`deltas` has one entry for each choice, with all of its text."""

    def opening(self) -> Iterable[Json]: ...

    def events(self, index: int, delta: Delta) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json | str]: ...

    def failure(self, error: ApiError) -> Iterable[Json]:
        """The events that end a stream whose status has been sent. Clients raise on them."""


@dataclasses.dataclass
class Job:
    """The work for one HTTP request. Sample m of the engine's request r is choice r × n + m."""

    model: str
    body: Body
    requests: list[Request]
    choices: list[Choice]
    logprobs: bool

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __post_init__(self) -> None:
        id = f"{self._PREFIX}-{uuid.uuid4().hex}"
        self._header = {"id": id, "created": int(time.time()), "model": self.model}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(index, delta, self._message(delta)) for index, delta in enumerate(deltas)]
        return self._header | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterable[Json]:
        return []

    def events(self, index: int, delta: Delta) -> Iterable[Json]:
        if (delta if self.logprobs else dataclasses.replace(delta, tokens=[])) != Delta():
            yield self._chunk([self._choice(index, delta, self._increment(index, delta))])

    def closing(self) -> Iterable[Json | str]:
        if self.body.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield "[DONE]"

    def failure(self, error: ApiError) -> Iterable[Json]:
        return [error.body]

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        return self._header | {"object": self._CHUNK, "choices": choices} | usage

    def _choice(self, index: int, delta: Delta, text: Json) -> Json:
        logprobs = self._logprobs(delta.tokens) if self.logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _usage(self) -> Json:
        requests, choices = self.requests, self.choices
        prompt, completion = sum(len(r.tokens) for r in requests), sum(c.generated for c in choices)
        details = collections.Counter(cached_tokens=sum(c.cached for c in choices[:: requests[0].n]))
        for _, item in (inset for request in requests for inset in request.insets):
            details[f"{item.media.kind}_tokens"] += item.tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": dict(details),
        }

    def _message(self, delta: Delta) -> Json:
        return {"text": delta.content}

    def _increment(self, index: int, delta: Delta) -> Json:
        return self._message(delta)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        return {
            "tokens": [_name(token.spelling) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {_name(spelling): value for spelling, value in [*t.alternatives, (t.spelling, t.logprob)]}
                for t in tokens
            ],
            "text_offset": [token.offset for token in tokens],
        }


class ChatJob(Job):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index, **opening}]) for index in range(len(self.choices))]

    def _message(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": None if delta.calls else "", "refusal": None}
        return {"message": message | _parts(delta, [_call(call) for call in delta.calls])}

    def _increment(self, index: int, delta: Delta) -> Json:
        earlier = self.choices[index].calls - len(delta.calls)
        calls = [{"index": place, **_call(call)} for place, call in enumerate(delta.calls, earlier)]
        return {"delta": _parts(delta, calls)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        content = [
            _entry(token.spelling, token.logprob) | {"top_logprobs": [_entry(*a) for a in token.alternatives]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}


def _parts(delta: Delta, calls: list[Json]) -> Json:
    parts = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def id_of(call: ToolCall) -> str:
    return call.id or f"call_{uuid.uuid4().hex[:24]}"


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_of(call)}
    return {"id": id_of(call), "type": "function", "function": function}


def _entry(spelling: bytes, logprob: float) -> Json:
    return {"token": _name(spelling), "bytes": list(spelling), "logprob": logprob}


def _name(spelling: bytes) -> str:
    """Part of a character is written as the API does, such as `bytes:\\xe2\\x80`."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
