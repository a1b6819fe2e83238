"""The leader calls an object's methods, and each follower makes the same calls on an object of its own.

A process that waits in a collective for another that will never come cannot be woken. So a thread
listens on each link, and ends its process when a peer is lost or has failed alone.
"""

import contextlib
import dataclasses
import functools
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from mimo_jax import progress
from mimo_jax.cluster import pieces, preemption
from mimo_jax.cluster.link import Link, decode, encode
from mimo_jax.errors import UserError

T = TypeVar("T")

# The kinds of message.
_NEW, _CALL, _ITEM, _QUESTION = b"n", b"c", b"i", b"q"  # From the leader.
_DONE, _FAILED, _SIGNAL = b"d", b"f", b"s"  # From a follower.
_END, _BYE, _ABORT = b"e", b"b", b"a"  # These end a run, one process, and all processes at once.
_GRACE_SECONDS = 10.0  # After a failure, a process gets this long to leave its current call.


@dataclasses.dataclass(frozen=True)
class Stream:
    """An argument that the method gets as an iterator over trees of host arrays, and must exhaust.

    Each is sent when it is asked for, and a follower gets only what its devices hold of `shardings(tree)`.
    """

    items: Iterable[Any] = ()
    shardings: Callable[[Any], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


class Parts(dict[Any, T]):
    """An attribute of an object from `Leader.create`. Its values' methods run on every process too."""


def _describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def _lost(process: int) -> str:
    return f"process {process} was lost; start the run again, and it resumes from its last checkpoint"


def _abort(links: Iterable[Link], reason: str) -> None:
    """Ends this process and its peers without unwinding. A workdir survives a kill at any instant."""
    try:
        progress.say(f"mimo-jax: error: {reason}")
        for link in links:
            link.send(encode(_ABORT, reason), timeout=0.1)
    finally:
        os._exit(1)


def _in_background(function: Callable[..., None], *arguments: Any, after: float = 0) -> threading.Timer:
    timer = threading.Timer(after, function, arguments)
    timer.daemon = True
    timer.start()
    return timer


class Leader:
    """Process 0. Without followers, its calls are plain calls."""

    def __init__(self, links: Mapping[int, Link]) -> None:
        self._links = links
        self._changed = threading.Condition()
        self._ended: set[int] = set()  # Followers that are out of this run,
        self._gone: set[int] = set()  # and those that are exiting.
        self._answers = 0
        self._failure: tuple[str, threading.Timer] | None = None
        for process in links:
            _in_background(self._listen, process)

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Spans one run. The followers' `run` ends with the block, and raises if it does or on a signal."""
        reason = None
        with preemption.watch():
            try:
                yield
            except preemption.Preempted:
                pass
            except BaseException as error:
                reason = f"process 0 stopped: {_describe(error)}"
                raise
            finally:
                cause = preemption.requested()
                self._send(encode(_END, (reason, cause)))
                with self._changed:
                    self._changed.wait_for(lambda: len(self._ended | self._gone) == len(self._links))
                    failure, self._failure, self._ended = self._failure, None, set()
                if failure:
                    failure[1].cancel()
        if failure:
            raise UserError(failure[0])
        if cause:
            raise preemption.ending(cause)

    def create(self, factory: Callable[..., T], *arguments: Any) -> T:
        """Builds an object on every process. Its methods run on all of them; attributes are read locally."""
        return cast(T, _Proxy(self, self._call(_NEW, factory, factory, *arguments)))

    def ask_followers(self, check: Callable[..., None], *arguments: Any) -> None:
        """Returns once `check(*arguments)` has passed on each. It must not use the devices."""
        self._answers = 0
        self._call(_QUESTION, check, lambda *_: None, *arguments)
        with self._changed:
            self._changed.wait_for(lambda: self._answers == len(self._links) or self._failure or self._gone)
        self._check_followers()

    def leave(self) -> None:
        self._send(encode(_BYE))

    def _check_followers(self) -> None:
        if self._failure:
            raise UserError(self._failure[0])
        if self._gone:
            raise UserError(f"process {min(self._gone)} has exited; its own output says why")

    def _call(self, kind: bytes, name: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        self._check_followers()
        if self._links:
            self._send(encode(kind, (name, [Stream() if isinstance(x, Stream) else x for x in arguments])))
        return function(*(self._stream(x) if isinstance(x, Stream) else x for x in arguments))

    def _stream(self, stream: Stream) -> Iterator[Any]:
        for item in stream.items:
            if self._links:
                assert stream.shardings is not None
                parts = pieces.cut_tree(item, stream.shardings(item))
                for link in self._links.values():
                    link.send(encode(_ITEM, parts[link.index]))
            yield item
        self._send(encode(_ITEM))

    def _send(self, message: bytes) -> None:
        for link in self._links.values():
            link.send(message)

    def _listen(self, process: int) -> None:
        links = self._links.values()
        while (message := self._links[process].receive()) and not message.startswith(_ABORT):
            with self._changed:
                if message.startswith(_SIGNAL):
                    preemption.request(decode(message))
                elif message.startswith(_DONE):
                    self._answers += 1
                elif message.startswith(_FAILED):
                    reason = f"process {process} failed: {decode(message)}"
                    if not self._failure:
                        self._failure = reason, _in_background(_abort, links, reason, after=_GRACE_SECONDS)
                else:
                    (self._gone if message.startswith(_BYE) else self._ended).add(process)
                self._changed.notify()
            if process in self._gone:
                return
        _abort(links, decode(message) if message else _lost(process))


@dataclasses.dataclass(frozen=True)
class _Proxy:
    _leader: Leader
    _target: Any
    _part: tuple[str, Any] | None = None  # The attribute and the key, if the target is one of some `Parts`.

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if isinstance(value, Parts):
            return {key: _Proxy(self._leader, part, (name, key)) for key, part in value.items()}
        if callable(getattr(type(self._target), name, None)):
            return functools.partial(self._leader._call, _CALL, (self._part, name), value)
        return value


class Follower:
    """Any process but 0. It waits for the leader's calls for as long as the leader lives."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._inbox: queue.SimpleQueue[tuple[bytes, threading.Timer | None]] = queue.SimpleQueue()
        self._end: bytes | None = None
        _in_background(self._listen)

    def run(self) -> None:
        """Repeats the calls of one `Leader.run`."""
        self._end, failure = None, None
        # A signal handler must not wait for the link's lock, which the thread that it interrupts may hold.
        with preemption.watch(lambda cause: _in_background(self._link.send, encode(_SIGNAL, cause))):
            try:
                self._repeat()
            except BaseException as error:
                if self._end is None:
                    failure = error
                    self._report(error)
            while self._next():
                pass
            self._link.send(encode(_END))
        assert self._end is not None
        if failure is not None:
            raise failure
        if self._end.startswith(_BYE):
            raise UserError("process 0 has exited; its own output says why")
        reason, cause = decode(self._end)
        if reason:
            raise UserError(reason)
        if cause:
            raise preemption.ending(cause)

    def leave(self) -> None:
        self._link.send(encode(_BYE))

    def _repeat(self) -> None:
        target: Any = None
        while message := self._next():
            name, arguments = decode(message)
            arguments = [self._stream() if isinstance(x, Stream) else x for x in arguments]
            if message.startswith(_NEW):
                target = name(*arguments)
            elif message.startswith(_QUESTION):
                name(*arguments)
                self._link.send(encode(_DONE))
            else:
                part, method = name
                getattr(getattr(target, part[0])[part[1]] if part else target, method)(*arguments)

    def _stream(self) -> Iterator[Any]:
        while (message := self._next()) and message.startswith(_ITEM):
            if (item := decode(message)) is None:
                return
            yield item
        raise EOFError("process 0 broke off a stream")

    def _next(self) -> bytes | None:
        """The leader's next message, or None once the run has ended."""
        if self._end is None:
            message, timer = self._inbox.get()
            if timer:
                timer.cancel()
            if not message.startswith((_END, _BYE)):
                return message
            self._end = message
        return None

    def _report(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, UserError):
            time.sleep(1)  # If a lost process is the cause, its plainer message comes first.
            progress.say("".join(traceback.format_exception(error)))  # An abort would not show it.
        self._link.send(encode(_FAILED, _describe(error)))

    def _listen(self) -> None:
        while (message := self._link.receive()) and not message.startswith(_ABORT):
            reason = message.startswith(_END) and decode(message)[0]
            timer = _in_background(_abort, [self._link], reason, after=_GRACE_SECONDS) if reason else None
            self._inbox.put((message, timer))
            if message.startswith(_BYE):
                return
        _abort([], decode(message) if message else _lost(0))
