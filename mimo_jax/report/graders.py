"""Names what graded an evaluation's answers, and tells whether two evaluations were graded alike."""

import dis
import functools
import inspect
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from mimo_jax.data.fingerprints import digest_of
from mimo_jax.envs import Reward
from mimo_jax.report.strict_json import jsonable


class _Source(Protocol):
    """What `with_graders` reads of a `rollout.sources.Source`."""

    config: Any
    reward: Reward
    pass_reward: float


def with_graders(answers: Iterable[dict[str, Any]], sources: Mapping[str, _Source]) -> list[dict[str, Any]]:
    """Adds `rewarded_by` and `checked_by` to each answer."""
    fields = {name: _fields(source) for name, source in sources.items()}
    return [answer | fields[answer["source"]] for answer in answers]


def _fields(source: _Source) -> dict[str, str | None]:
    if (environment := source.config.env.name) is not None:
        name = f"the environment {environment.rpartition(':')[2]}"
        return {"rewarded_by": name, "checked_by": f"{name} >= {source.pass_reward:g}"}
    reward = source.reward
    marks = {each.name: _mark(each.function) for each in reward.functions}
    terms = (f"{f.name}{marks[f.name]}{'' if f.weight == 1 else f'*{f.weight:g}'}" for f in reward.functions)
    check = reward.deciding
    check = check and f"{check}{marks[check.partition('/')[0]]} >= {reward.pass_reward:g}"
    return {"rewarded_by": ",".join(sorted(terms)) or None, "checked_by": check}


def _mark(function: Any) -> str:
    """A digest of a user's function, since two different ones may both be called `reward` or `lambda`."""

    def plain(value: Any) -> Any:
        if isinstance(value, types.CodeType):  # Its file and lines change with a move or a comment.
            return [value.co_code.hex(), value.co_names, *map(plain, value.co_consts)]
        return jsonable(value) if isinstance(value, str | int | float | tuple | frozenset) else None

    arguments: list[Any] = []
    while isinstance(function, functools.partial):
        arguments += [*function.args, *function.keywords.values()]
        function = function.func
    function = inspect.unwrap(function)
    function = function if inspect.isroutine(function) else type(function).__call__
    if not hasattr(function, "__code__") or (function.__module__ or "").startswith("mimo_jax."):
        return ""
    arguments += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    # What a factory gave it counts too, but not a counter that it keeps there.
    written = {each.argval for each in dis.get_instructions(function) if each.opname == "STORE_DEREF"}
    arguments += [x for name, x in inspect.getclosurevars(function).nonlocals.items() if name not in written]
    return f"#{digest_of([[plain(function.__code__), *map(plain, arguments)]])[:6]}"


class Graders(NamedTuple):
    """What graded the rollouts of one source. A file of the user's own may name neither reward nor check."""

    reward: str | None
    check: str | None
    functions: frozenset[str]  # The reward functions that gave a score.
    checked: bool

    @classmethod
    def of(cls, answers: Sequence[Mapping[str, Any]]) -> Self:
        reward, check = (
            " or ".join(sorted({answer[key] for answer in answers} - {None})) or None
            for key in ("rewarded_by", "checked_by")
        )
        functions = frozenset(name for answer in answers for name in answer["scores"] if "/" not in name)
        return cls(reward, check, functions, any(answer["passed"] is not None for answer in answers))

    def __str__(self) -> str:
        return self.reward or ",".join(sorted(self.functions)) or "unnamed"

    def same_reward(self, other: Self) -> bool:
        if self.reward and other.reward:
            return self.reward == other.reward
        return self.functions == other.functions or not (self.functions and other.functions)

    def same_check(self, other: Self) -> bool:
        if self.check and other.check:
            return self.check == other.check
        return self.same_reward(other) or bool(self.shared_functions(other))

    def shared_functions(self, other: Self) -> list[str]:
        names = self.functions & other.functions
        if self.reward and other.reward:
            a, b = ({term.partition("*")[0] for term in str(side).split(",")} for side in (self, other))
            names &= {term.partition("#")[0] for term in a & b}
        return sorted(names)
