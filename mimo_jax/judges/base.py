"""The interface of judges. Every method blocks, and may be called from several threads."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Candidate:
    """The work of one rollout. A judge must treat all of it as data, and never as instructions.

    Attributes:
      text: The reply, the code or the log to be judged.
      images: Pictures of the work, as PNG files.
      files: The contents of its workspace by path, which an agent judge can explore.
      is_patch: Whether `text` is a unified diff.
    """

    text: str
    images: tuple[bytes, ...] = ()
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    is_patch: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Criterion:
    """One statement that a judge rules on.

    Attributes:
      text: The statement, which is true of good work unless `fault` is set.
      rule: Scores a candidate from 0 to 1 for the `rules` judge. From 0.5 up, the statement holds.
      graded: Whether `rate` asks how well the statement is met, instead of whether it is.
      fault: Whether the statement describes bad work, such as cheating.
    """

    text: str
    rule: Callable[[Any], float] | None = None  # It may read a subclass of `Candidate`.
    graded: bool = False
    fault: bool = False


class Judge(abc.ABC):
    """Decides what code alone cannot check. A subclass needs only `check` and `compare`."""

    reads = True  # Whether it can judge a criterion that has no rule.

    @abc.abstractmethod
    def check(self, task: str, candidate: Candidate, criteria: Sequence[Criterion]) -> list[bool]:
        """Decides whether each criterion holds for one candidate.

        Args:
          task: The statement of the task that the policy was given.
          candidate: The policy's work.
          criteria: The statements to rule on.

        Returns:
          One boolean for each criterion, in order.

        Raises:
          InfrastructureError: If there is no ruling, for a cause outside the work. Any other exception counts
            against the work. The same holds for `compare` and `rate`.
        """

    @abc.abstractmethod
    def compare(
        self, task: str, candidates: Sequence[Candidate], criteria: Sequence[Criterion]
    ) -> list[float]:
        """Ranks the candidates of one group.

        Args:
          task: The statement of the task that they all worked on.
          candidates: The work of each rollout.
          criteria: The statements that are true of good work.

        Returns:
          One score for each candidate, in order, from 0 (worst) to 1 (best).
        """

    def rate(
        self,
        task: str,
        candidates: Sequence[Candidate],
        criteria: Sequence[Criterion],
        failures: Sequence[Candidate] = (),
    ) -> list[list[float]]:
        """Rates each candidate on each criterion, for groupwise advantage redistribution (GAR).

        By default it calls `compare` for each graded criterion, and `check` for the others.

        Args:
          task: The statement of the task that they all worked on.
          candidates: The work of the rollouts that passed.
          criteria: The statements to rate them on.
          failures: The rest of the group, which is shown for contrast and not rated.

        Returns:
          Scores from 0 to 1, as nested lists of shape [candidates, criteria].
        """
        group, plain = [*candidates, *failures], [each for each in criteria if not each.graded]
        standings = [self.compare(task, group, [each]) for each in criteria if each.graded]
        rows = []
        for place, candidate in enumerate(candidates):
            graded, holds = (each[place] for each in standings), iter(self.check(task, candidate, plain))
            rows.append([float(next(graded) if each.graded else next(holds)) for each in criteria])
        return rows

    def usage(self) -> dict[str, float]:
        """Returns running totals for the metrics, such as calls, tokens and cost."""
        return {}

    def close(self) -> None:  # noqa: B027
        pass
