"""An OpenAI-compatible endpoint on loopback, whose model is a function."""

import contextlib
import dataclasses
import http.server
import json
import os
import re
import threading
import types
from collections.abc import Iterator

import pytest

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}  # Of every reply.


@dataclasses.dataclass(frozen=True)
class Refusal:
    status: int
    message: str = "refused"
    retry_after: str = "0"


def completion(reply):
    message = {"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else dict(reply))
    calls = message.pop("tool_calls", None) or ()
    for place, call in enumerate(calls):
        function = dict(call["function"])
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"])
        entry = {"id": call.get("id", f"call_{place}"), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    logprobs = message.pop("logprobs", None)
    choice = {"index": 0, "message": message, "logprobs": logprobs}
    choice["finish_reason"] = "tool_calls" if calls else "stop"
    header = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": "scripted"}
    return header | {"choices": [choice], "usage": USAGE}


@contextlib.contextmanager
def scripted_endpoint(function):
    """Yields `url`, and the `requests` (bodies) and `headers` that have come.

    `function(body)` gives text, a message, a `Refusal`, or the response's bytes, whole or as an iterator.
    If it raises, so does the `with` block.
    """
    endpoint, raised = types.SimpleNamespace(requests=[], headers=[]), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            endpoint.requests.append(body)
            endpoint.headers.append(self.headers)
            try:
                reply = function(body) if self.path == "/v1/chat/completions" else Refusal(404)
            except Exception as error:
                raised.append(error)
                reply = Refusal(400, repr(error))
            with contextlib.suppress(ConnectionError):  # The client may have given up.
                self.answer(reply)

        def answer(self, reply):
            self.send_response(reply.status if isinstance(reply, Refusal) else 200)
            self.send_header("Content-Type", "application/json")
            if isinstance(reply, Refusal):
                self.send_header("Retry-After", reply.retry_after)
                reply = json.dumps({"error": {"message": reply.message}}).encode()
            elif not isinstance(reply, bytes | Iterator):
                reply = json.dumps(completion(reply)).encode()
            self.end_headers()
            for piece in [reply] if isinstance(reply, bytes) else reply:
                self.wfile.write(piece)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        # Its clients need no certificates, and reading the system's would take longer than most tests.
        patch.delenv("SSL_CERT_FILE", raising=False)
        patch.setenv("SSL_CERT_DIR", os.devnull)
        endpoint.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield endpoint
        finally:
            server.shutdown()
            thread.join()
            if raised:
                raise raised[0]


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "\n\n".join(part.get("text", "") for part in content)


def fenced_texts(body):
    """Of a judge's request: the task, each candidate, and what its inspection found, if any."""
    fence = re.compile(r"<data-(\w{16})>\n(.*?)\n</data-\1>", re.DOTALL)
    return [text for _, text in fence.findall(text_of(body["messages"][1]))]


def ruling(body, values):
    """What a judge must reply. `values` has one for each criterion or candidate, or is one for all."""
    form = text_of(body["messages"][1]).rpartition("\n")[2]
    values = values if isinstance(values, list) else [values] * form.count("<")
    return json.dumps({"tag": re.search(r'"tag": "(\w+)"', form)[1], **dict(enumerate(values, 1))})
