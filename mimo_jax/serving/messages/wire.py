"""Writes a reply as the Messages API does."""

import uuid
from collections.abc import Iterator

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.parts import PartWriter, Prose
from mimo_jax.serving.wire import Job, Json, arguments_of, id_of

_NAMES = {"reasoning": "thinking", "text": "text"}  # Both a block's type, and the key of its text.
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageWriter(PartWriter):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        id = f"msg_{uuid.uuid4().hex}"
        self._header = {"id": id, "type": "message", "role": "assistant", "model": job.model}

    def opening(self) -> Iterator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": self._header | unfinished | {"usage": usage}}

    def begun(self, kind: Prose) -> Iterator[Json]:
        yield self._event("start", content_block=_block(kind, "", signature=""))

    def grown(self, kind: Prose, text: str) -> Json:
        return self._event("delta", delta={"type": f"{_NAMES[kind]}_delta", _NAMES[kind]: text})

    def ended(self, kind: Prose, text: str, cut_short: bool) -> Iterator[Json]:
        if kind == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self.parts.append(_block(kind, text, _SIGNATURE))

    def called(self, call: ToolCall) -> Iterator[Json]:
        block = {"type": "tool_use", "id": id_of(call), "name": call.name, "input": call.arguments}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments_of(call)})
        yield self._event("stop")
        self.parts.append(block)

    def finished(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body

    def response(self) -> Json:
        return self._header | {"content": self.parts, **self._ending(), "usage": self._usage()}

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.parts), **fields}

    def _ending(self) -> Json:
        if self.choice.finish == "stop" and self.choice.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.choice.stop}
        return {"stop_reason": _STOP_REASONS[self.choice.finish or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out those that were cached."""
        return {
            "input_tokens": len(self.request.tokens) - self.choice.cached,
            "cache_read_input_tokens": self.choice.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.choice.generated,
        }


def _block(kind: Prose, text: str, signature: str) -> Json:
    block = {"type": _NAMES[kind], _NAMES[kind]: text}
    return block | {"signature": signature} if kind == "reasoning" else block
