"""A client of any OpenAI-compatible endpoint, for the models that judge, build and probe tasks."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mimo_jax.agents import patience
from mimo_jax.agents.chat import ContextFull, assistant_message
from mimo_jax.data.media.parts import in_parts
from mimo_jax.data.replies import final_answer
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.plugins import require_extra
from mimo_jax.rl.types import Message

_MAX_RESPONSE_BYTES = 16 << 20
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 30.0
_QUEUE_SECONDS = 1.0
_MAX_JSON_STARTS = 256  # Each try may read the whole reply.
_JSON_START = re.compile(r'\{\s*["}]|\[\s*(["{\[\]]|(-?\d[\d.eE+-]*|true|false|null)\s*[,\]])')
_TOO_LONG = re.compile(r"context[_ ](length|size|window)|prompt is too long", re.IGNORECASE)
_DOWN = (409, 429, 502, 503, 529)  # Statuses that say nothing about the request.
_TOKENS = ("prompt_tokens", "completion_tokens")
NO_USAGE = dict.fromkeys(("calls", "failed_calls", *_TOKENS, "seconds", "cost"), 0.0)


@dataclasses.dataclass(frozen=True)
class EndpointConfig:
    """An OpenAI-compatible endpoint, and how to call it.

    Args:
      url: The base URL, such as http://127.0.0.1:8000/v1.
      model: The endpoint's name for the model.
      key_variable: The environment variable that holds the API key. Configs are stored, so they hold no key.
      temperature: By default, the endpoint's own.
      max_tokens: The limit of a reply. By default, the endpoint's own.
      seconds: The time limit of one attempt.
      retries: How often a failed call is repeated.
      concurrency: The most calls at once.
      prompt_price: The price of a million prompt tokens, to report the cost.
      completion_price: The price of a million completion tokens.

    Raises:
      UserError: If a value is missing or out of range, or the URL holds a password or a query.
    """

    url: str
    model: str
    key_variable: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    seconds: float = 120.0
    retries: int = 2
    concurrency: int = 8
    prompt_price: float = 0.0
    completion_price: float = 0.0

    def __post_init__(self) -> None:
        try:
            parts = urllib.parse.urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not self.url.isprintable():
            raise UserError("url must be an endpoint's base URL, such as http://127.0.0.1:8000/v1")
        if parts.username or parts.password or parts.query:
            raise UserError("url must hold no password or query; put the key in a variable (key_variable)")
        if not self.model:
            raise UserError("model is missing; give the name by which the endpoint knows it")
        # The value is not shown, since it may be the key itself.
        if self.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise UserError("key_variable must name an environment variable, in capitals, and not be the key")
        least = {"max_tokens": 1, "seconds": 0.001, "concurrency": 1}
        for name in (*least, "temperature", "retries", "prompt_price", "completion_price"):
            if (value := getattr(self, name)) is not None and not least.get(name, 0) <= value < 1e9:
                raise UserError(f"{name} must be from {least.get(name, 0)} to 1e9; got {value}")


class Unanswered(InfrastructureError):
    """The endpoint is up, but gave nothing of use. What it was sent may have been the cause."""


class TooLong(Unanswered):
    """The messages do not fit the model's context."""


class ChatClient:
    """A thread-safe client. A call raises InfrastructureError once its retries are used up."""

    def __init__(self, config: EndpointConfig, key: str | None = None) -> None:
        require_extra("a model's endpoint", "judge", "openai")
        import openai

        self.config, self._key = config, key or _key_from(config.key_variable)
        # Without a key of its own, the package would send OPENAI_API_KEY to whatever endpoint this is.
        self._client = openai.OpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.seconds, max_retries=0
        )
        self._slots, self._lock = threading.BoundedSemaphore(config.concurrency), threading.Lock()
        self._totals = dict(NO_USAGE)
        self._has_answered, self._closed = False, threading.Event()

    def reply(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> Message:
        return self.choice(messages, **({"tools": list(tools)} if tools else {}))["message"]

    async def chat(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> Message:
        try:
            return await asyncio.to_thread(self.reply, messages, tools)
        except TooLong as error:
            raise ContextFull(str(error)) from error

    def reply_json(self, messages: Sequence[Message], check: Callable[[Any], object]) -> Any:
        """Returns the JSON that ends the reply. If `check` raises, the model is told why and asked again."""
        asked = list(messages)
        for _ in range(self.config.retries + 1):
            choice = self.choice(asked)
            text = final_answer(choice["message"]["content"])
            try:
                if choice.get("finish_reason") == "length":  # Its last JSON may be a draft in its reasoning.
                    raise ValueError("the reply was cut off; reason more briefly")
                check(parsed := last_json(text))
                return parsed
            except (ValueError, TypeError, LookupError, AttributeError) as error:  # Of the wrong shape.
                problem = f"{error!s:.2000}" if isinstance(error, ValueError) else f"{error!r:.200}"
            self._count(failed_calls=1)
            again = f"That cannot be used: {problem}\nReply again, and end with the whole corrected JSON."
            asked = [*messages, {"role": "assistant", "content": text}, {"role": "user", "content": again}]
        raise Unanswered(f"{self.config.model} gave no usable JSON: {self._line(problem)}")

    def choice(self, messages: Sequence[Message], **parameters: Any) -> dict[str, Any]:
        """Returns the response's first choice. `parameters` are the API's, and override the config's."""
        import openai

        config = self.config
        settings = {"temperature": config.temperature, "max_completion_tokens": config.max_tokens}
        body = {name: value for name, value in settings.items() if value is not None} | parameters
        body |= {"model": config.model, "messages": [_to_wire(message) for message in messages]}
        for attempt in itertools.count():
            wait = _FIRST_WAIT_SECONDS * 2 ** min(attempt, 10)
            try:
                return self._attempt(body)
            except openai.APIStatusError as error:
                problem = self._line(error.message)
                self._raise_if_final(error.status_code, problem)
                is_down = error.status_code in _DOWN
                with contextlib.suppress(ValueError):
                    wait = max(0.0, float(error.response.headers.get("retry-after", "")))
            # A body that breaks off raises the HTTP library's own errors, and a malformed one any error.
            except Exception as error:
                problem = self._line(f"{type(error).__name__}: {error}")
                is_down = type(error) is openai.APIConnectionError  # Its subclass is the time-out.
            patience.check()
            if attempt == config.retries or self._closed.wait(min(wait, _LONGEST_WAIT_SECONDS)):
                break
        failure = InfrastructureError if is_down else Unanswered
        raise failure(f"{config.url} gave no reply in {attempt + 1} attempts: {problem}")

    def usage(self) -> dict[str, float]:
        with self._lock:
            totals = dict(self._totals)
        cost = totals["prompt_tokens"] * self.config.prompt_price
        return totals | {"cost": (cost + totals["completion_tokens"] * self.config.completion_price) / 1e6}

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        """Waits for a free slot. Abandoned calls leave the queue, or a slow endpoint would never catch up."""
        while not self._slots.acquire(timeout=_QUEUE_SECONDS):
            patience.check()
        try:
            patience.check()
            yield
        finally:
            self._slots.release()

    def _attempt(self, body: Mapping[str, Any]) -> dict[str, Any]:
        with self._slot():
            start, failed = time.monotonic(), True
            try:
                response = json.loads(self._post(body, deadline=start + self.config.seconds))
                used = response.get("usage") or {}
                self._count(**{name: used[name] for name in _TOKENS if type(used.get(name)) is int})
                choice = response["choices"][0]
                choice["message"] = _from_wire(choice["message"])
                self._has_answered, failed = True, False
                return choice
            finally:
                self._count(calls=1, failed_calls=failed, seconds=time.monotonic() - start)

    def _post(self, body: Mapping[str, Any], deadline: float) -> bytearray:
        """Enforces `deadline`, since openai's time-out is for one read, which a slow stream never meets."""
        received = bytearray()
        with self._client.chat.completions.with_streaming_response.create(**body) as response:
            for piece in response.iter_bytes():
                received += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the response took over {self.config.seconds:g} seconds")
                if len(received) > _MAX_RESPONSE_BYTES:
                    raise ValueError(f"the response is over {_MAX_RESPONSE_BYTES >> 20} MiB")
        return received

    def _raise_if_final(self, status: int, problem: str) -> None:
        message = f"{self.config.url} refused the request: {problem}"
        if status in (401, 403, 404) and not self._has_answered:
            raise UserError(f"{message}; check the URL, the model's name and the key's variable") from None
        if status == 413 or (status == 400 and _TOO_LONG.search(problem)):
            raise TooLong(message) from None
        if status < 500 and status not in (408, 409, 429):
            raise Unanswered(message) from None

    def _count(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def _line(self, text: str) -> str:
        """Makes one short line without the API key, since error messages are stored and may quote the key."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:400]


def last_json(text: str) -> Any:
    """Returns the last JSON object or list in a reply, or raises ValueError."""
    decoder, found, place = json.JSONDecoder(strict=False), [], 0
    for _ in range(_MAX_JSON_STARTS):
        if not (start := _JSON_START.search(text, place)):
            break
        try:
            value, place = decoder.raw_decode(text, start.start())
            found = [value]
        except json.JSONDecodeError as error:  # Neither its parts nor what came before is the answer.
            found, place = [], max(error.pos, start.start() + 1)
            if error.msg.startswith("Unterminated string"):
                break
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
    else:
        found = []
    if not found:
        raise ValueError("the reply does not end with complete, valid JSON")
    return found[0]


def _key_from(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not re.fullmatch("[!-~]+", key := os.environ.get(variable, "").strip()):
        raise UserError(f"set the environment variable {variable} to the endpoint's key, in ASCII")
    return key


def _to_wire(message: Message) -> dict[str, Any]:
    def spelled(call: Mapping[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {"type": "function", **call, "function": {**call["function"], "arguments": text}}

    calls = [spelled(call) for call in message.get("tool_calls") or ()]
    wire = {key: value for key, value in in_parts(message).items() if key != "tool_calls"}
    # JSON can spell half a surrogate pair, which UTF-8 cannot.
    text = json.dumps(wire | ({"tool_calls": calls} if calls else {}), ensure_ascii=False)
    return json.loads(text.encode(errors="replace"))


def _from_wire(wire: Mapping[str, Any]) -> Message:
    content = wire.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    reasoning, calls = wire.get("reasoning_content"), []
    for place, call in enumerate(wire.get("tool_calls") or ()):
        arguments = call["function"].get("arguments")
        with contextlib.suppress(ValueError, TypeError):
            arguments = json.loads(arguments, strict=False)
        # With unreadable arguments left out, the tool tells the model what it needs.
        arguments = arguments if isinstance(arguments, dict) else {}
        id = str(call.get("id") or f"call_{place}")
        calls.append(ToolCall(str(call["function"]["name"]), arguments, id))
    return assistant_message(content, calls, reasoning if isinstance(reasoning, str) else "")
