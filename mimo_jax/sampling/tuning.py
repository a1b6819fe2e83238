"""Picks the draft block, or no speculation, from measured throughput (report, section 6.4).

A block size's throughput is its accepted length divided by the time of a step. The time depends on the batch,
so it is measured for each batch size. The accepted length depends only on the prompts. It is estimated from
the acceptance rate at each draft position (rank), so measurements at one block size serve all the others.
"""

import dataclasses
from collections.abc import Hashable

import numpy as np
from jaxtyping import Int

_BLOCKS = (1, 2, 4, 6, 8, 12, 16)  # Each is a program to compile.
_MARGIN = 1.15  # Speculation must be faster by this factor, since the measurements are noisy.
_EXPLORING = 0.01  # The share of the time that may be lost to measuring other blocks again.
_LEAST_LOSS = 0.1  # The least share of a probe's time that counts as lost, since short ticks have overhead.
_PROBE_STEPS = 2
_TIME_MEMORY = 24  # Step times are averaged over about this many steps.
_LENGTH_MEMORY = 48  # Acceptance is averaged over about this many blocks.
_TRUSTED = 16  # Speculative ticks stay short until this many blocks have been verified.


@dataclasses.dataclass
class _Mean:
    total: float = 0.0
    count: float = 0.0

    def add(self, total: float, count: int) -> None:
        kept = _TIME_MEMORY / (_TIME_MEMORY + count)
        self.total, self.count = self.total * kept + total, self.count * kept + count

    @property
    def value(self) -> float:
        return self.total / self.count


@dataclasses.dataclass
class _Batch:
    seconds: dict[int, _Mean] = dataclasses.field(default_factory=dict)  # By block, the stalest first.
    credit: float = 0.0  # Seconds that may be lost to exploring.


class Tuner:
    def __init__(self, largest: int) -> None:
        self._blocks = [block for block in _BLOCKS if block < largest] + [largest]
        self._offered, self._accepted = np.zeros((2, largest - 1))  # Drafts of each rank.
        self._batches: dict[Hashable, _Batch] = {}

    def choose(self, batch: Hashable, steps: int) -> tuple[int, int]:
        """The next tick's block, and how many of `steps` to take."""
        known, probe = self._batches.setdefault(batch, _Batch()), min(steps, _PROBE_STEPS)
        if not known.seconds:
            return 1, probe
        speeds = {block: self._length(block) / mean.value for block, mean in known.seconds.items()}
        speeds[1] *= _MARGIN
        best, floor = max(speeds, key=speeds.__getitem__), known.seconds[max(known.seconds)].value
        # Blocks are first tried in rising order. Those that would lose even at the last one's cost wait.
        untried = [block for block in self._blocks if block not in known.seconds]
        if any(self._length(block) / floor > speeds[best] for block in untried):
            return untried[0], probe
        stalest = [*untried, *known.seconds][0]
        seconds = floor if untried else known.seconds[stalest].value
        cost = probe * seconds * max(1 - speeds.get(stalest, 0) / speeds[best], _LEAST_LOSS)
        if stalest != best and known.credit >= cost:
            known.credit -= cost
            return stalest, probe
        return best, steps if best == 1 or self._offered[0] >= _TRUSTED else probe

    def record(self, batch: Hashable, block: int, seconds: float, counts: Int[np.ndarray, "steps S"]) -> None:
        """Records a tick's time, and the number of tokens that each slot emitted in each step."""
        known, steps, counts = self._batches[batch], int(counts.any(axis=1).sum()), counts[counts > 0]
        known.seconds[block] = known.seconds.pop(block, _Mean())
        known.seconds[block].add(seconds, steps)
        slowest = max(mean.value for mean in known.seconds.values())
        known.credit = min(known.credit + _EXPLORING * seconds, 2 * _PROBE_STEPS * slowest)
        if block > 1:
            kept, ranks = _LENGTH_MEMORY / (_LENGTH_MEMORY + len(counts)), np.arange(len(self._offered)) + 1
            offered = (counts[:, None] >= ranks) & (ranks < block)
            self._offered = self._offered * kept + offered.sum(axis=0)
            self._accepted = self._accepted * kept + (counts[:, None] > ranks).sum(axis=0)

    def _length(self, block: int) -> float:
        """The expected accepted length. Each rank's prior is the rate of the one before; the first's is 1."""
        length = reached = rate = 1.0
        for rank in range(block - 1):
            rate = (self._accepted[rank] + rate) / (self._offered[rank] + 1)
            reached *= rate
            length += reached
        return length
