"""The interface of judges. It blocks, and may be called from several threads."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Candidate:
    """What a policy made. All of it is data, never instructions."""

    text: str
    images: tuple[bytes, ...] = ()  # PNG.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # Its workspace, for an agent judge.
    is_patch: bool = dataclasses.field(default=False, kw_only=True)  # Whether `text` is a unified diff.


@dataclasses.dataclass(frozen=True)
class Criterion:
    text: str  # For a model: a statement that is true of a good candidate.
    # For the judge without a model: from 0 to 1, where a half or more is a pass.
    rule: Callable[[Candidate], float] | None = None
    graded: bool = False  # Whether `rate` asks how well it is met, rather than whether.
    fault: bool = False  # Whether it is true of a bad candidate instead.


class Judge(abc.ABC):
    """A judge that gives no usable ruling raises InfrastructureError."""

    reads = True  # Whether it can judge a criterion that has no rule.

    @abc.abstractmethod
    def check(self, task: str, candidate: Candidate, criteria: Sequence[Criterion]) -> list[bool]:
        """Whether each criterion holds."""

    @abc.abstractmethod
    def compare(
        self, task: str, candidates: Sequence[Candidate], criteria: Sequence[Criterion]
    ) -> list[float]:
        """Each candidate's standing in its group, from 0 to 1."""

    def rate(
        self,
        task: str,
        candidates: Sequence[Candidate],
        criteria: Sequence[Criterion],
        failures: Sequence[Candidate] = (),
    ) -> list[list[float]]:
        """For each candidate and criterion, from 0 to 1. `failures` are the rest of the group, for contrast.

        By default, the group is compared on each graded criterion, and each candidate checked on the others.
        """
        group, plain = [*candidates, *failures], [each for each in criteria if not each.graded]
        standings = [self.compare(task, group, [each]) for each in criteria if each.graded]
        rows = []
        for place, candidate in enumerate(candidates):
            graded, holds = (each[place] for each in standings), iter(self.check(task, candidate, plain))
            rows.append([float(next(graded) if each.graded else next(holds)) for each in criteria])
        return rows

    def usage(self) -> dict[str, float]:
        """Running totals, such as calls, tokens and cost."""
        return {}

    def close(self) -> None:  # noqa: B027
        pass
