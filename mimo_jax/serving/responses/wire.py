"""Writes a reply as the Responses API does, and stores it."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from mimo_jax.data.tool_calls import ToolCall, strict_json
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.parts import PartWriter, Prose
from mimo_jax.serving.responses.bodies import ResponsesBody, sealed
from mimo_jax.serving.responses.store import Store, Stored, item_id
from mimo_jax.serving.responses.tools import call_item
from mimo_jax.serving.wire import Job, Json

_PREFIXES = {"reasoning": "rs", "text": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponseWriter(PartWriter):
    def __init__(self, body: ResponsesBody, inputs: list[bytes], store: Store, job: Job) -> None:
        super().__init__(job)
        self._body, self._inputs, self._store = body, inputs, store
        self._id, self._numbers = f"resp_{uuid.uuid4().hex}", itertools.count()
        repeated = ("instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls")
        self._header = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model,
            **{name: getattr(body, name) for name in (*repeated, "metadata", "store")},
            "max_output_tokens": self.request.sampling.max_new_tokens,
            "temperature": self.request.sampling.temperature,
            "top_p": self.request.sampling.top_p,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._header | {"status": "in_progress", "output": []})

    def begun(self, kind: Prose) -> Iterator[Json]:
        yield self._item_event("added", self._item(kind, [], "in_progress"))
        yield self._text_event("content_part.added", kind, part=_part(kind, ""))

    def grown(self, kind: Prose, text: str) -> Json:
        return self._text_event(f"{_PART_TYPES[kind]}.delta", kind, delta=text)

    def ended(self, kind: Prose, text: str, cut_short: bool) -> Iterator[Json]:
        item = self._item(kind, [_part(kind, text)], "incomplete" if cut_short else "completed")
        if kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = sealed(text)
        yield self._text_event(f"{_PART_TYPES[kind]}.done", kind, text=text)
        yield self._text_event("content_part.done", kind, part=_part(kind, text))
        yield self._item_event("done", item)
        self.parts.append(item)

    def called(self, call: ToolCall) -> Iterator[Json]:
        item = call_item(call, self._body.offered.get(call.name))
        item |= {"id": self._item_id(item["type"]), "status": "completed"}
        key = "arguments" if "arguments" in item else "input"
        place = {"item_id": item["id"], "output_index": len(self.parts)}
        yield self._item_event("added", item | {key: "", "status": "in_progress"})
        yield self._event(f"{item['type']}_{key}.delta", **place, delta=item[key])
        yield self._event(f"{item['type']}_{key}.done", **place, **{key: item[key]})
        yield self._item_event("done", item)
        self.parts.append(item)

    def finished(self) -> Iterator[Json]:
        response = self.response()
        if self._body.store:  # Before the last event, since the client may name it straight after.
            outputs = {item["id"]: strict_json(item) for item in self.parts}
            stored = Stored(self._body.previous_response_id, self._inputs, outputs, strict_json(response))
            self._store.keep(self._id, stored)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[Json]:
        """OpenAI's client raises only on an "error" object. Codex waits for `response.failed`."""
        fields = {"code": error.code, "message": str(error), "param": error.param}
        yield {"type": "error", "sequence_number": next(self._numbers), **fields, **error.body}
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event("failed", response=self._header | failed | {"output": self.parts})

    def response(self) -> Json:
        choice, prompt = self.choice, len(self.request.tokens)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": choice.cached, "cache_write_tokens": 0},
            "output_tokens": choice.generated,
            "output_tokens_details": {"reasoning_tokens": choice.reasoned},
            "total_tokens": prompt + choice.generated,
        }
        ending: Json = {"status": "completed"}
        if choice.finish == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._header | ending | {"output": self.parts, "usage": usage}

    def _item_id(self, kind: str) -> str:
        return item_id(_PREFIXES[kind], self._id, len(self.parts))

    def _item(self, kind: Prose, content: list[Json], status: str) -> Json:
        own: Json = (
            {"type": "message", "role": "assistant"} if kind == "text" else {"type": kind, "summary": []}
        )
        return {"id": self._item_id(kind), **own, "status": status, "content": content}

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(f"output_item.{name}", output_index=len(self.parts), item=item)

    def _text_event(self, name: str, kind: Prose, **fields: Any) -> Json:
        place = {"item_id": self._item_id(kind), "output_index": len(self.parts), "content_index": 0}
        logprobs: Json = {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, **place, **fields, **logprobs)


def _part(kind: Prose, text: str) -> Json:
    part = {"type": _PART_TYPES[kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "text" else part
