"""Builds the arguments of a reward function, in TRL's or verl's convention as its signature implies."""

import copy
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mimo_jax.data.media.parts import in_parts
from mimo_jax.data.replies import END_THINK, THINK
from mimo_jax.data.rows import fold
from mimo_jax.envs.fields import row_of
from mimo_jax.envs.verifiers import VERIFIERS
from mimo_jax.errors import UserError, suggest
from mimo_jax.rl.types import Task


@dataclasses.dataclass(frozen=True)
class Rollout:
    """One answer to be scored."""

    task: Task
    text: str  # With its reasoning and answer tags, but without other special tokens.
    token_ids: Iterable[int] = ()  # The generated tokens, with the stop token.
    prompt_text: str = ""  # The prompt as it was rendered for the model.
    without_reasoning: bool = False  # The text is an answer alone, even if the prompt opened a reasoning.


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that have a meaning here."""

    global_step: int  # Updates made so far.
    max_steps: int
    epoch: float | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


class Convention(enum.Enum):
    """A way to call reward functions. Each value lists the arguments that its library supplies."""

    TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
    VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
    VERL_BATCH = ("data_sources", "solution_strs", "ground_truths", "extra_infos")


def _prompt(rollout: Rollout) -> Any:
    prompt = rollout.task.prompt
    return prompt if isinstance(prompt, str) else [copy.deepcopy(dict(in_parts(x))) for x in prompt]


def _completion(rollout: Rollout) -> Any:
    plain = isinstance(rollout.task.prompt, str)
    return rollout.text if plain else [{"role": "assistant", "content": rollout.text}]


def _column(name: str, rollout: Rollout) -> Any:
    value = rollout.task.columns.get(name)
    return copy.deepcopy(row_of(rollout.task).get(name) if value is None else value)


def _extra_info(rollout: Rollout) -> Any:
    info = _column("extra_info", rollout) or {}
    # verl adds these two; it counts the prompt and the answer as a turn each.
    return {**info, "num_turns": 2, "rollout_reward_scores": {}} if isinstance(info, Mapping) else info


# Each makes a fresh value, so a function may change its arguments as it likes.
_VERL: dict[str, Callable[[Rollout], Any]] = {
    "data_source": functools.partial(_column, "data_source"),
    "solution_str": lambda rollout: rollout.text,
    "ground_truth": lambda rollout: copy.deepcopy(rollout.task.answer),
    "extra_info": _extra_info,
}
_STANDARD: dict[Convention, dict[str, Callable[[Rollout], Any]]] = {
    Convention.TRL: {
        "prompts": _prompt,
        "completions": _completion,
        "completion_ids": lambda rollout: [int(token) for token in rollout.token_ids],
    },
    Convention.VERL: _VERL,
    Convention.VERL_BATCH: {f"{name}s": getter for name, getter in _VERL.items()},
}
# These are supplied only if the function requires them and no column has the name.
_ON_REQUEST: dict[str, Callable[[Rollout], Any]] = {
    "answer": _VERL["ground_truth"],
    "prompt_text": lambda rollout: rollout.prompt_text,
}


class Signature:
    """The arguments that one reward function accepts, and the convention that they imply."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._named = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._open = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._is_verifier = isinstance(function, tuple(map(type, VERIFIERS.values())))
        self.convention = self._recognise()

    def _recognise(self) -> Convention:
        if "solution_str" in self._named:
            return Convention.VERL
        if "solution_strs" in self._named:
            return Convention.VERL_BATCH
        if set(self._named) & set(Convention.TRL.value):
            return Convention.TRL
        if self._open:  # With only **kwargs, verl's default function name is the only clue.
            return Convention.VERL if self._name.startswith("compute_score") else Convention.TRL
        raise UserError(
            f"reward {self._name!r} takes ({', '.join(self._named)}): write it as f(completions, **kwargs) "
            "for a batch, as in TRL, or as f(solution_str, ground_truth) for one answer, as in verl"
        )

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses a function that requires an argument which nothing supplies."""
        columns = _column_names(tasks)
        known = {fold(column) for column in columns} | {"prompt_text"}
        if any(task.answer is not None for task in tasks):
            known.add("answer")
        for name in self._required:
            if tasks and name not in self.convention.value and fold(name) not in known:
                raise UserError(
                    f"reward {self._name!r} needs the argument {name!r}, but {tasks[0].origin} has no such "
                    f"column; add it, or {suggest(name, [*columns, *self.convention.value])}"
                )

    def arguments(self, rollouts: Sequence[Rollout], hooks: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keyword arguments of one call: lists for a batch, or single values for verl."""
        trl = self.convention is Convention.TRL
        columns = _column_names(rollout.task for rollout in rollouts)
        folded = {fold(column) for column in columns}
        names = [name for name in self._named if fold(name) in folded]
        if trl and self._open:  # Under both spellings, so that kwargs["answer"] finds a header "Answer".
            passed = [column for column in columns if fold(column) not in ("prompt", "completion")]
            names += [spelling for column in passed for spelling in (column, fold(column))]
        getters = {name: _ON_REQUEST[name] for name in self._required if name in _ON_REQUEST}
        getters |= {name: functools.partial(_column, name) for name in names}
        if self._is_verifier:  # A column of this name must not decide where reasoning ends.
            getters["prompt_text"] = _verifiers_prompt
        getters |= _STANDARD[self.convention]
        arguments: dict[str, Any] = {
            name: [getter(rollout) for rollout in rollouts]
            for name, getter in getters.items()
            if self._accepts(name)
        }
        if self.convention is Convention.VERL:
            return {name: value for name, [value] in arguments.items()}
        return arguments | {name: hook for name, hook in hooks.items() if trl and self._accepts(name)}

    def _accepts(self, name: str) -> bool:
        return self._open or name in self._named


def _verifiers_prompt(rollout: Rollout) -> str:
    """Closes any reasoning that the prompt opened, if the text has had its reasoning removed."""
    return rollout.prompt_text + (THINK + END_THINK if rollout.without_reasoning else "")


def _column_names(tasks: Iterable[Task]) -> list[str]:
    return list(dict.fromkeys(name for task in tasks for name in task.columns))
