"""The reward of a rollout without an environment: a weighted sum of reward functions."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mimo_jax.envs.calls import Rollout, TrainerState
from mimo_jax.envs.fields import as_number
from mimo_jax.envs.functions import RewardFunction
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError, suggest
from mimo_jax.plugins import load_plugin, plugin_file
from mimo_jax.rl.types import PASS_REWARD, Task

_Term = str | Callable[..., Any]
RewardSpec = _Term | Sequence[_Term | tuple[_Term, float]]


@dataclasses.dataclass(frozen=True)
class Score:
    reward: float | None  # None when every function returned None.
    scores: dict[str, float]  # Each function's unweighted value under its name, and extras as "name/key".
    passed: bool | None = None  # None when no function is the check.


@dataclasses.dataclass(frozen=True)
class Reward:
    """R = Σ weight · value, over the functions that did not return None. Made by `load_reward`."""

    functions: tuple[RewardFunction, ...]
    files: tuple[Path, ...]  # The user's source files that define them.
    deciding: str | None = None  # The name of the score that decides whether a rollout passed, if any.
    pass_reward: float = PASS_REWARD  # The lowest value of that score that counts as a pass.

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises UserError if a task lacks a column that a function needs, or has an unusable reference."""
        for function in self.functions:
            function.check(tasks)

    def score(
        self, rollouts: Sequence[Rollout], *, step: int, max_steps: int, epoch: float | None = None
    ) -> list[Score]:
        """Scores a batch of rollouts.

        Args:
          rollouts: The answers to score.
          step: The training steps taken so far, which TRL's functions see as `trainer_state.global_step`.
          max_steps: The stage's number of steps, as `trainer_state.max_steps`.
          epoch: The passes made over the tasks, as `trainer_state.epoch`.

        Returns:
          One score for each rollout, in order.

        Raises:
          UserError: If a function raises, or returns something that is not a finite number or None.
        """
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
            results.append(Score(math.fsum(terms) if terms else None, scores, self._passed(scores)))
        return results

    def how_to_check(self, flag: str) -> str:
        """Returns the end of an error message that tells the user to name the check with `flag`."""
        names = ", ".join(function.name for function in self.functions)
        return f"none of the reward's functions ({names}) is named as the check; name it with {flag}=NAME"

    def _passed(self, scores: Mapping[str, float]) -> bool | None:
        if self.deciding is None:
            return None
        function, _, key = self.deciding.partition("/")
        if function in scores and self.deciding not in scores:
            raise UserError(f"check is {self.deciding!r}, but {function} returned no number under {key!r}")
        return scores.get(self.deciding, -math.inf) >= self.pass_reward


def load_reward(
    spec: RewardSpec = "number", check: str | None = None, pass_reward: float = PASS_REWARD
) -> Reward:
    """Loads the functions of a reward (docs/rewards.md).

    Args:
      spec: Text like "number,fmt.py:style*0.2", a function, or a list of those or of (spec, weight).
      check: The function that decides a pass, or "name/key" for another number that it returns. By default
        it is the only built-in verifier, or else the only function.
      pass_reward: The lowest value of the check that is a pass. A built-in verifier passes exactly at 1.

    Returns:
      The reward, whose `score` method grades rollouts.

    Raises:
      UserError: If a function cannot be loaded, or a signature, a weight or `check` is not valid.
    """
    functions: list[RewardFunction] = []
    files, verifiers = [], []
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
        verifiers += [unique] if isinstance(term, str) and term in VERIFIERS else []
    if not functions:
        raise UserError(f"reward is empty: give one of {', '.join(VERIFIERS)}, or file.py:name")
    deciding = _deciding(check, [function.name for function in functions], verifiers)
    least = PASS_REWARD if deciding in verifiers else pass_reward
    return Reward(tuple(functions), tuple(dict.fromkeys(files)), deciding, least)


def _deciding(check: str | None, names: list[str], verifiers: list[str]) -> str | None:
    if not check:
        candidates = verifiers or names
        return candidates[0] if len(candidates) == 1 else None
    check = check.strip().rpartition(":")[2]  # It may be spelt as in `reward`, with its file.
    if (function := check.partition("/")[0]) not in names:
        raise UserError(
            f"check is {check!r}, which is none of the reward's functions; {suggest(function, names)}"
        )
    return check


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
    if not math.isfinite(weight := as_number(value)):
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
