"""The `following` environment: one reply, which must meet its constraints and have words of its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

from mimo_jax.agents.chat import messages_of
from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Episode, Solution, Verdict
from mimo_jax.envs.fields import row_of
from mimo_jax.envs.following import text
from mimo_jax.envs.following.checks import CHOICES
from mimo_jax.envs.following.constraints import Constraint, read_constraints, read_count
from mimo_jax.envs.following.generators import constraint_rows, tiny_rows
from mimo_jax.envs.options import WithOptions
from mimo_jax.judges.base import Candidate
from mimo_jax.rl.types import Task

_PASSAGES = ("prompt_to_repeat", "end_phrase")  # Arguments that dictate a part of the reply.
_TEXTS = (*_PASSAGES, "keywords", "keyword", "forbidden_words", "first_word", "section_spliter")


@dataclasses.dataclass(eq=False)
class FollowingEnvironment(WithOptions):
    partial_credit: bool = False  # The reward is the share of constraints met, instead of all or nothing.
    min_words: int = 3  # The distinct words of its own that a reply needs, unless its row says otherwise.
    plain: bool = False  # Scores as the benchmark does, where any reply that is not blank may pass.

    generators: ClassVar = {"constraints": constraint_rows, "tiny_constraints": tiny_rows}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.min_words = read_count(self.min_words, "env.options.min_words")

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        return row.get("instruction_id_list") is not None

    def task(self, row: Row) -> Task:
        read_constraints(row)
        self._words_needed(row)
        return super().task(row)

    def start(self, task: Task) -> contextlib.AbstractContextManager[Episode]:
        return contextlib.nullcontext(Episode(functools.partial(self._grade, task)))

    def solution(self, task: Task) -> Solution | None:
        return None if task.answer is None else Solution(str(task.answer))

    def audit(self, task: Task) -> list[str]:
        """Reports checks for wording that the prompt does not ask for (report, section 4.2.1)."""
        prompt = " ".join(" ".join(_messages(task)).lower().split())
        return [
            f"{constraint.kind} checks for {wording!r:.80}, which is not in the prompt"
            for constraint in read_constraints(row_of(task))
            for wording in _wordings(constraint, _TEXTS)
            if " ".join(wording.lower().split()) not in prompt
        ]

    def _words_needed(self, row: Row) -> int:
        own = row.get("min_words")
        needed = self.min_words if own in (None, "") else read_count(own, f"{row.origin}: min_words")
        return 0 if self.plain else needed

    def _grade(self, task: Task, reply: str) -> Verdict:
        constraints = read_constraints(row_of(task))
        blank = not reply.strip()
        unmet = [constraint for constraint in constraints if blank or not constraint.holds(reply)]
        share = 1 - len(unmet) / len(constraints)
        needed = self._words_needed(row_of(task))
        lazy = blank or _is_lazy(reply, _messages(task), constraints, needed)
        reward = share if self.partial_credit else float(not unmet)
        reasons = tuple(f"not met: {constraint}" for constraint in unmet)
        if lazy:
            too_few = f"it has under {max(needed, 1)} distinct words that are not copied from the prompt"
            reward, reasons = 0.0, (too_few, *reasons)
        scores = {"constraints_met": share, "lazy": float(lazy)}
        return Verdict(reward, scores, reasons, Candidate(reply), passed=not reasons)


def _is_lazy(reply: str, messages: Sequence[str], constraints: Sequence[Constraint], needed: int) -> bool:
    """Returns whether the reply has too few words of its own. Such a reply could meet many constraints."""
    offers_choices = any(c.kind == "detectable_format:constrained_response" for c in constraints)
    if not needed or (offers_choices and sum(choice in reply for choice in CHOICES) == 1):
        return False  # To pick one of the choices is to answer.
    dictated = [passage for constraint in constraints for passage in _wordings(constraint, _PASSAGES)]
    if offers_choices:
        dictated += CHOICES
    return len(text.own_words(reply, [*messages, *dictated])) < needed


def _wordings(constraint: Constraint, names: Sequence[str]) -> list[str]:
    values = [constraint.arguments[name] for name in names if name in constraint.arguments]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _messages(task: Task) -> list[str]:
    return [message["content"] for message in messages_of(task)]
