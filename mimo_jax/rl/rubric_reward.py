"""Groupwise Reward Synthesis: a rollout's reward from its tests and rubrics (report, section 4.3.1)."""

import itertools
from collections.abc import Sequence


def solution_score(levels: Sequence[float], holds: Sequence[bool]) -> float:
    """S_sol: the score of the highest level reached, or 0. A level needs all those below it, listed first."""
    reached = itertools.takewhile(lambda pair: pair[1], zip(levels, holds, strict=True))
    return max((score for score, _ in reached), default=0.0)


def behaviour_score(holds: Sequence[bool]) -> float:
    """S_beh: the mean of the verdicts, or 1 if there are none."""
    return sum(holds) / len(holds) if len(holds) else 1.0


def synthesized_reward(test: float, solution: float, behaviour: float) -> float:
    """R = R_test · S_sol · S_beh (Eq. 2). A negative reward is not scaled, as low scores would raise it."""
    return test * solution * behaviour if test > 0 else test
