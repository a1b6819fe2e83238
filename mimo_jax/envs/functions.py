"""Runs one reward function, sync or async, and checks what it returns."""

import asyncio
import collections
import contextlib
import functools
import inspect
import math
import statistics
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from mimo_jax.envs.calls import Convention, Rollout, Signature, TrainerState
from mimo_jax.errors import UserError
from mimo_jax.plugins import describe_error
from mimo_jax.rl.types import Task

Grade = tuple[float | None, dict[str, float]]  # One function's value for one rollout, and its extras.


class RewardFunction:
    """A user's function or a built-in, with its name and its weight."""

    def __init__(self, function: Callable[..., Any], name: str, weight: float) -> None:
        self.function, self.name, self.weight = function, name, weight
        self.signature = Signature(function, name)

    def check(self, tasks: Sequence[Task]) -> None:
        self.signature.check(tasks)
        check_reference = getattr(self.function, "check_reference", None)
        for task in tasks if check_reference else ():
            if task.answer is None:
                raise UserError(
                    f"{task.origin} has no answer for the reward {self.name!r} to compare with: fill it in, "
                    f"or name its column under columns.answer (the row has {', '.join(task.columns)})"
                )
            try:
                check_reference(task.answer)  # type: ignore[misc]
            except ValueError as error:
                raise UserError(
                    f"{task.origin}: reward {self.name!r} cannot use this answer: {error}"
                ) from None

    def calls(self, rollouts: Sequence[Rollout], state: TrainerState) -> list["Call"]:
        """Prepares the calls that score these rollouts, in order, without starting them."""
        self.signature.check([rollout.task for rollout in rollouts])
        if self.signature.convention is Convention.VERL:
            return [Call(self, [rollout], state) for rollout in rollouts]
        return [Call(self, rollouts, state)]


class Call:
    """One call of a reward function. An async function runs in the background from `start` to `grades`."""

    def __init__(self, reward: RewardFunction, rollouts: Sequence[Rollout], state: TrainerState) -> None:
        self._reward, self._rollouts, self._state = reward, rollouts, state
        self._outcome: Any = None  # An exception is kept as a value, so that it cannot stop the event loop.
        self._future: futures.Future[Any] | None = None
        self._columns = collections.defaultdict[str, list[Any]](list)
        self._metrics = collections.defaultdict[str, list[Any]](list)

    def start(self) -> None:
        self._checked(self._invoke())

    def cancel(self) -> None:
        if self._future:
            self._future.cancel()

    def grades(self) -> list[Grade]:
        result = self._checked(self._wait())
        values = [result] if self._reward.signature.convention is Convention.VERL else self._as_list(result)
        finite = {name: [x for x in map(_finite, v) if x is not None] for name, v in self._metrics.items()}
        logged = {name: statistics.fmean(v) for name, v in finite.items() if v}
        grades = []
        for index, (value, rollout) in enumerate(zip(values, self._rollouts, strict=True)):
            extras = logged | {k: v[index] for k, v in self._columns.items() if len(v) == len(values)}
            if isinstance(value, Mapping) and "score" in value:
                extras |= {key: item for key, item in value.items() if key != "score"}
                value = value["score"]
            number = _finite(value)
            if number is None and value is not None:
                raise UserError(
                    f"reward {self._reward.name!r} returned {_brief(value)} for {rollout.task.origin}: "
                    'return a finite number, a dict with "score", or None where the reward does not apply'
                )
            numbers = {key: _finite(item) for key, item in extras.items()}
            grades.append((number, {key: item for key, item in numbers.items() if item is not None}))
        return grades

    def _invoke(self) -> Any:
        hooks = {
            "trainer_state": self._state,
            "log_extra": lambda column, values: self._columns[column].extend(values),
            "log_metric": lambda name, value: self._metrics[name].append(value),
        }
        arguments = self._reward.signature.arguments(self._rollouts, hooks)
        try:
            # A sync function runs on the caller's thread, since many use signals for time-outs.
            self._outcome = self._reward.function(**arguments)
            if inspect.isawaitable(self._outcome):
                self._future = asyncio.run_coroutine_threadsafe(_catch(self._outcome), _event_loop())
            elif inspect.isgenerator(self._outcome) or isinstance(self._outcome, map):
                self._outcome = list(self._outcome)
        except (Exception, SystemExit) as error:
            self._outcome = error
        return self._outcome

    def _wait(self) -> Any:
        return self._future.result() if self._future else self._outcome

    def _as_list(self, result: Any) -> list[Any]:
        values = None
        if not isinstance(result, str | bytes | Mapping | set):
            with contextlib.suppress(TypeError):
                values = list(result)
        if values is None or len(values) != len(self._rollouts):
            returned = _brief(result) if values is None else f"{len(values)} value(s)"
            raise UserError(
                f"reward {self._reward.name!r} returned {returned} for the {len(self._rollouts)} "
                f"completion(s) starting with {self._rollouts[0].task.origin}: return one value for each"
            )
        return values

    def _checked(self, result: Any) -> Any:
        if isinstance(result, BaseException):
            failure = f"reward {self._reward.name!r} failed on {self._culprit(result)}"
            raise UserError(f"{failure}: {describe_error(result)}") from result
        return result

    def _culprit(self, error: BaseException) -> str:
        """Finds the row that made a batch fail, by calling the function on each rollout alone."""
        origins = [rollout.task.origin for rollout in self._rollouts]
        if len(set(origins)) == 1:
            return origins[0]
        for rollout in self._rollouts:
            alone = Call(self._reward, [rollout], self._state)
            alone._invoke()
            result = alone._wait()
            if isinstance(result, BaseException) and describe_error(result) == describe_error(error):
                return rollout.task.origin
        return f"the batch starting with {origins[0]}"


def _finite(value: Any) -> float | None:
    """Converts a Python, NumPy, JAX or PyTorch scalar to a finite float, or else returns None."""
    try:
        value = value.item() if hasattr(value, "item") else value
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _brief(value: Any) -> str:
    return " ".join(repr(value)[:80].split())


async def _catch(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of the process, since async clients bind to the first loop that they use.

    It has its own thread, because the caller's may be running a loop already, as a notebook's is.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async-rewards", daemon=True).start()
    return loop
