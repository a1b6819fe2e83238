"""Remote calls between the tests and the policy's code, as lines of JSON that the host relays.

Plain data is copied. Any other object stays where it is, and the other side gets a `Remote` proxy.
"""

from __future__ import annotations

import builtins
import json
import os
import signal
from collections.abc import Callable

from . import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# The first byte of each line. MESSAGE is relayed to the other side, and the rest are for the host.
MESSAGE, READY, CASE, PASSED, FAILED = b">", b"+", b"#", b"=", b"!"

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, /, *arguments, **named: function(*arguments, **named),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda container, key: container[key],
    "setitem": lambda container, key, value: container.__setitem__(key, value),
    "iter": iter,
    "next": next,
    "len": len,
    "str": str,
}


def allow_cpu(seconds: float) -> None:
    """Limits CPU time, which a busy machine does not use up. SIGPROF ends even a loop inside C."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **named: self._channel.ask(operation, self, *arguments, **named)


class Remote:
    """A proxy of the other side's object. It equals only itself, and has no order or arithmetic."""

    def __init__(self, channel: Channel, handle: int, truth: bool) -> None:
        vars(self).update(_channel=channel, _handle=handle, _truth=truth)

    def __bool__(self) -> bool:
        return self._truth

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Through special methods, a library would hand the object control.
            raise AttributeError(name)
        return self._channel.ask("getattr", self, name)

    def __repr__(self) -> str:
        return "<an object that is not plain data>"

    __call__ = _forwarding("call")
    __setattr__ = _forwarding("setattr")
    __getitem__ = _forwarding("getitem")
    __setitem__ = _forwarding("setitem")
    __iter__ = _forwarding("iter")
    __next__ = _forwarding("next")
    __len__ = _forwarding("len")
    __str__ = _forwarding("str")


class Channel:
    """One end of the connection. It takes over the standard streams, out of reach of `print` and `input`."""

    def __init__(self, own: dict[str, Callable[..., Any]], permits: Callable[[str, list[Any]], bool]) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nowhere, descriptor)
        self._operations, self._permits = {**_OPERATIONS, **own}, permits
        self._lent: dict[int, Any] = {}
        self._handles: dict[int, int] = {}  # Maps `id` to a handle, so as not to reveal addresses.
        self._borrowed: dict[int, Remote] = {}

    def read(self) -> Any:
        if not (line := self._input.readline()):
            os._exit(0)
        return json.loads(line)

    def write(self, mark: bytes, content: Any = None) -> None:
        self._output.write(mark + json.dumps(content, separators=(",", ":")).encode() + b"\n")
        self._output.flush()

    def fail(self, reason: str) -> NoReturn:
        """Reports a failure and exits. An exception would not do, since a test might catch it."""
        self.write(FAILED, reason)
        os._exit(0)

    def ask(self, operation: str, /, *arguments: Any, **named: Any) -> Any:
        sent = [*arguments, *named.values()]
        self.write(MESSAGE, ["ask", operation, [self._encode(value) for value in sent], list(named)])
        try:
            raised, result, changed = self.serve()
            for place, content in changed:
                plain.refill(sent[place], self._decode(content))
            result = _exception(operation, *result) if raised else self._decode(result)
        except Exception as error:
            self.fail(f"the code's answer cannot be read ({type(error).__name__})")
        if raised:
            raise result
        return result

    def serve(self) -> list[Any]:
        """Answers the other side's requests until it gives an answer itself."""
        while True:
            kind, *parts = self.read()
            if kind != "ask":
                return parts
            self.write(MESSAGE, ["answer", *self._answer(*parts)])

    def _answer(self, operation: str, encoded: list[Any], names: list[str]) -> tuple[bool, Any, list[Any]]:
        values = [self._decode(data) for data in encoded]
        before = [self._encode(value) for value in values]
        split = len(values) - len(names)
        try:
            if not self._permits(operation, values):
                raise AttributeError("the tests keep that to themselves")
            named = {name: values[split + place] for place, name in enumerate(names)}
            raised, result = False, self._encode(self._operations[operation](*values[:split], **named))
        except BaseException as error:
            base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            raised, result = True, [base.__name__, str(error)[:300]]
        after = enumerate(self._encode(value) for value in values)
        return raised, result, [[place, data] for place, data in after if data != before[place]]

    def _encode(self, value: Any) -> Any:
        return plain.encode(value, self._refer)

    def _decode(self, data: Any) -> Any:
        return plain.decode(data, self._resolve)

    def _refer(self, value: Any) -> list[Any]:
        if type(value) is Remote:
            return ["yours", value._handle]
        handle = self._handles.setdefault(id(value), len(self._handles))
        self._lent[handle] = value
        try:
            return ["mine", handle, bool(value)]
        except Exception:  # Such as a table, which is neither true nor false.
            return ["mine", handle, False]

    def _resolve(self, owner: str, handle: int, truth: bool = True) -> Any:
        if owner == "yours":
            return self._lent[handle]
        remote = self._borrowed.setdefault(handle, Remote(self, handle, True))
        vars(remote)["_truth"] = truth is True
        return remote


def _exception(operation: str, name: str, message: str) -> Exception:
    """Rebuilds a remote exception, but never as SystemExit, or a StopIteration that ends a test's `map`."""
    kind = getattr(builtins, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or (
        kind is StopIteration and operation != "next"
    ):
        return RuntimeError(f"{name}: {message}")
    while True:
        try:
            return kind(str(message))
        except TypeError:  # Some, such as UnicodeDecodeError, want more than a message.
            kind = kind.__mro__[1]
