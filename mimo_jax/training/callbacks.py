"""The user's callbacks, which see each row of metrics and may end the run."""

import inspect
from collections.abc import Callable, Iterable, Sequence

from etils import epath

from mimo_jax.cluster import preemption
from mimo_jax.errors import UserError
from mimo_jax.report.metrics import MetricsLog, SinksConfig
from mimo_jax.report.sink import Row, Sink

Callback = Callable[[Row], object]


class StopTraining(Exception):
    """A callback raises it to end the run. The step is saved, and the same call of `train` resumes."""


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise UserError(f"callbacks is {callbacks!r:.60}; give a list of functions, as in callbacks=[f]")
    for callback in (callbacks := list(callbacks)):
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise UserError(f"callbacks has {callback!r:.60}; give plain functions that take a row")
    return callbacks


class CallbackSink(Sink):
    """Holds back what a callback raises, so that the loop can first finish and save its step."""

    def __init__(self, callbacks: Sequence[Callback], later_run: str | None = None) -> None:
        self._callbacks, self._label = callbacks, {"run": later_run} if later_run else {}
        self.raised: BaseException | None = None

    def write(self, row: Row) -> None:
        for callback in self._callbacks:
            try:
                callback(row | self._label)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and preemption.requested():
                    raise  # A second Ctrl-C leaves at once.
                if self.raised is None or isinstance(self.raised, StopTraining):  # A stop hides no error.
                    self.raised = error

    def check(self) -> None:
        """Raises what a callback has raised. Call it only where the run can be saved."""
        if self.raised is not None:
            raise self.raised


class RunLog(MetricsLog):
    """A run's metrics, which the callbacks get after every other sink."""

    def __init__(self, workdir: epath.Path, config: SinksConfig, callbacks: CallbackSink) -> None:
        super().__init__(workdir, config)
        self.callbacks = callbacks
        self._sinks.append(callbacks)
