"""A weighted sum of reward functions."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mimo_jax.envs.calls import Rollout, TrainerState
from mimo_jax.envs.functions import RewardFunction
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError
from mimo_jax.plugins import load_plugin, plugin_file
from mimo_jax.rl.types import Task

_Term = str | Callable[..., Any]
RewardSpec = _Term | Sequence[_Term | tuple[_Term, float]]


@dataclasses.dataclass(frozen=True)
class Score:
    reward: float | None  # None when every function returned None.
    scores: dict[str, float]  # Each function's unweighted value under its name, and extras as "name/key".


@dataclasses.dataclass(frozen=True)
class Reward:
    """R = Σ weight · value, over the functions that did not return None. Made by `load_reward`."""

    functions: tuple[RewardFunction, ...]
    files: tuple[Path, ...]  # The user's source files that define them.

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises UserError for what can be known without a rollout: a missing column or a bad reference."""
        for function in self.functions:
            function.check(tasks)

    def score(
        self, rollouts: Sequence[Rollout], *, step: int, max_steps: int, epoch: float | None = None
    ) -> list[Score]:
        """One score a rollout. `step` counts the steps taken so far, as TRL's `global_step` does."""
        if not (rollouts and self.functions):
            return [Score(None, {}) for _ in rollouts]
        state = TrainerState(global_step=step, max_steps=max_steps, epoch=epoch)
        calls = [function.calls(rollouts, state) for function in self.functions]
        every_call = [call for own in calls for call in own]
        try:
            for call in every_call:  # All start before any is awaited, so async ones overlap.
                call.start()
            grades = [[grade for call in own for grade in call.grades()] for own in calls]
        finally:
            for call in every_call:
                call.cancel()

        results = []
        for row in zip(*grades, strict=True):
            terms, scores = [], {}
            for function, (value, extras) in zip(self.functions, row, strict=True):
                if value is not None:
                    terms.append(function.weight * value)
                    scores[function.name] = value
                scores |= {f"{function.name}/{key}": extra for key, extra in extras.items()}
            results.append(Score(math.fsum(terms) if terms else None, scores))
        return results


def load_reward(spec: RewardSpec = "number") -> Reward:
    """From text like "number,fmt.py:style*0.2", a function, or a list of those or of (spec, weight)."""
    functions: list[RewardFunction] = []
    files = []
    for term, weight in _terms(spec):
        if isinstance(term, str):
            function = load_plugin(term, VERIFIERS, "reward")
            name, file = term.rpartition(":")[2], plugin_file(term)
        else:
            function, (name, file) = term, _identify(term)
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"reward {name!r} is {function!r:.60}: give a function or a callable object")
        unique, number = name, 1
        while any(other.name == unique for other in functions):
            number += 1
            unique = f"{name}_{number}"
        functions.append(RewardFunction(function, unique, weight))
        files += [file] if file else []
    if not functions:
        raise UserError(f"reward is empty: give one of {', '.join(VERIFIERS)}, or file.py:name")
    return Reward(tuple(functions), tuple(dict.fromkeys(files)))


def _terms(spec: Any) -> Iterator[tuple[_Term, float]]:
    if isinstance(spec, str):
        for part in filter(str.strip, spec.split(",")):
            name, star, weight = part.partition("*")
            yield name.strip(), _weight(weight, part) if star else 1.0
    elif callable(spec):
        yield spec, 1.0
    elif not isinstance(spec, list | tuple):
        raise UserError(f"reward is {spec!r:.60}: give a name, a function, or a list of them")
    elif len(spec) == 2 and isinstance(spec[1], int | float):
        yield from ((term, weight * _weight(spec[1], spec)) for term, weight in _terms(spec[0]))
    else:
        for item in spec:
            yield from _terms(item)


def _weight(value: str | float, term: Any) -> float:
    try:
        weight = float(value)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UserError(f"reward {term!r} has the weight {value!r}: write a number, as in name*0.2")
    return weight


def _identify(function: Any) -> tuple[str, Path | None]:
    """A callable's name, and its source file if it has one."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    function = inspect.unwrap(function)
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return name, Path(code.co_filename).resolve() if code and Path(code.co_filename).is_file() else None
