"""The `rules` judge, which needs no model: each criterion comes with code that decides it."""

from collections.abc import Sequence

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Candidate, Criterion, Judge

PASS = 0.5


class RuleJudge(Judge):
    """Scores a candidate by the mean of its criteria's rules, without regard to the rest of its group."""

    reads = False

    def check(self, task: str, candidate: Candidate, criteria: Sequence[Criterion]) -> list[bool]:
        return [_score(criterion, candidate) >= PASS for criterion in criteria]

    def compare(
        self, task: str, candidates: Sequence[Candidate], criteria: Sequence[Criterion]
    ) -> list[float]:
        if not criteria:
            return [0.5] * len(candidates)
        return [sum(_score(each, candidate) for each in criteria) / len(criteria) for candidate in candidates]


def _score(criterion: Criterion, candidate: Candidate) -> float:
    if criterion.rule is None:
        raise UserError(
            f"the criterion {criterion.text!r:.80} has no rule, so it needs a model:"
            " set judge.name to endpoint or local"
        )
    if not 0 <= (score := float(criterion.rule(candidate))) <= 1:
        raise InfrastructureError(
            f"the rule of {criterion.text!r:.80} gave {score}, not a number from 0 to 1"
        )
    return score
