"""The Sample Mixer's formulas (report, section 6.3). A sequence has one entry for each source, or each rank.

B is a source's target of accepted groups in a step, r its acceptance rate, t the active time of one of
its groups, and A the groups accepted so far. The report gives no solver and no rounding: those are ours.
"""

import math
from collections.abc import Sequence

_BISECTIONS = 40


def apportion(
    targets: Sequence[float], remainders: Sequence[float], groups: int
) -> tuple[list[int], list[float]]:
    """Rounds `targets`, which sum to `groups`, to integer quotas. Also returns the remainders to carry on."""
    owed = [target + remainder for target, remainder in zip(targets, remainders, strict=True)]
    # A negative amount is raised to 0, so the floors could sum to more than `groups`. Start one lower.
    quotas = [max(math.floor(amount) - 1, 0) for amount in owed]
    for _ in range(groups - sum(quotas)):
        quotas[max(range(len(owed)), key=lambda i: owed[i] - quotas[i])] += 1
    return quotas, [amount - quota for amount, quota in zip(owed, quotas, strict=True)]


def demand(target: float, rate: float) -> float:
    """m = B/r: the groups to generate in a step."""
    return target / rate


def oversampling(
    demands: Sequence[float], durations: Sequence[float], mean: float, low: float, high: float
) -> list[float]:
    """p = clip(c·t − 1, low, high), with the c at which Σ m·p / Σ m = mean. The budget is (1 + p)·m."""

    def ratios(c: float) -> list[float]:
        return [min(max(c * duration - 1, low), high) for duration in durations]

    wanted = mean * sum(demands)
    below, above = (1 + low) / max(durations), (1 + high) / min(durations)
    for _ in range(_BISECTIONS):
        c = math.sqrt(below * above)  # Durations may differ by orders of magnitude.
        if sum(m * p for m, p in zip(demands, ratios(c), strict=True)) < wanted:
            below = c
        else:
            above = c
    return ratios(below)


def due_within(quotas: Sequence[int], steps: float) -> float:
    """The groups due in the next `steps` steps, of which the last may be a part: steps·B, if B is whole."""
    return sum(quota * min(max(steps - ahead, 0), 1) for ahead, quota in enumerate(quotas))


def weight(target: float, deficit: float, rate: float, alpha: float) -> float:
    """w = α·B/r + (1 − α)·max(B − A, 0)/r, where `deficit` is B − A."""
    return (alpha * target + (1 - alpha) * max(deficit, 0)) / rate


def startup_shares(demands: Sequence[float], durations: Sequence[float]) -> list[float]:
    """The shares of the concurrency in the steady state: ∝ t·m."""
    work = [m * t for m, t in zip(demands, durations, strict=True)]
    total = sum(work)
    return [amount / total for amount in work]


def round_robin(counters: Sequence[float], weights: Sequence[float]) -> tuple[int | None, list[float]]:
    """One turn of smooth weighted round-robin, among the weights above 0: the pick, and the new counters."""
    raised = [counter + weight for counter, weight in zip(counters, weights, strict=True)]
    pick = max((i for i, weight in enumerate(weights) if weight > 0), key=raised.__getitem__, default=None)
    if pick is not None:
        raised[pick] -= sum(weights)
    return pick, raised


def capacity(
    free_slots: float, free_kv: float, tokens: float, environment_share: float, margin: float
) -> float:
    """The rollouts that a rank can still take: min(free slots/(1 − e), free KV/(σ·ℓ))."""
    return min(free_slots / (1 - environment_share), free_kv / (margin * tokens))


def roomiest(capacities: Sequence[float], rollouts: int) -> int | None:
    """The rank with the most capacity, the first on a tie, if it can take that many rollouts."""
    rank = max(range(len(capacities)), key=capacities.__getitem__)
    return rank if capacities[rank] >= rollouts - 1e-9 else None  # An exact fit survives rounding.
