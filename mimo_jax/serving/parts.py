"""Cuts a reply into the parts that the Responses and Messages APIs list: reasoning, text and each call."""

import abc
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.serving.choices import Delta
from mimo_jax.serving.wire import Job, Json

Prose = Literal["reasoning", "text"]


class PartWriter(abc.ABC):
    """A `Writer` of one choice. The whole response is what its events build, so the two cannot differ.

    Attributes:
      parts: Those that have ended, in the API's format.
    """

    def __init__(self, job: Job) -> None:
        self.job, (self.request,), (self.choice,) = job, job.requests, job.choices
        self.parts: list[Json] = []
        self._open: Prose | None = None
        self._texts: list[str] = []  # Of the open part.
        self._has_answer = False
        self._calls: list[ToolCall] = []

    def whole(self, deltas: Sequence[Delta]) -> Json:
        collections.deque(itertools.chain(self.events(0, deltas[0]), self.closing()), maxlen=0)
        return self.response()

    def events(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        # An empty reply still gets a part, or its turn would be missing from the history that comes back.
        if delta.content or (delta.finish and not (self._has_answer or delta.calls)):
            yield from self._write("text", delta.content)
        self._has_answer |= bool(delta.content or delta.calls)
        self._calls += delta.calls  # They wait, since more text may follow, and a turn's text is one part.

    def closing(self) -> Iterator[Json]:
        yield from self._close(cut_short=self.choice.finish == "length" and not self._calls)
        for call in self._calls:
            yield from self.called(call)
        yield from self.finished()

    def _write(self, kind: Prose, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._close()
            self._open = kind
            yield from self.begun(kind)
        self._texts.append(text)
        yield self.grown(kind, text)

    def _close(self, cut_short: bool = False) -> Iterator[Json]:
        if self._open:
            yield from self.ended(self._open, "".join(self._texts), cut_short)
        self._open, self._texts = None, []

    @abc.abstractmethod
    def begun(self, kind: Prose) -> Iterable[Json]: ...

    @abc.abstractmethod
    def grown(self, kind: Prose, text: str) -> Json: ...

    @abc.abstractmethod
    def ended(self, kind: Prose, text: str, cut_short: bool) -> Iterable[Json]:
        """Also adds the part to `parts`, as `called` does."""

    @abc.abstractmethod
    def called(self, call: ToolCall) -> Iterable[Json]: ...

    @abc.abstractmethod
    def finished(self) -> Iterable[Json]: ...

    @abc.abstractmethod
    def response(self) -> Json:
        """The whole response, once it has finished."""
