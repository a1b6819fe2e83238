"""Predictive dispatch: admits a group to the rank with the most room for its predicted needs."""

from mimo_jax.rl import mixing
from mimo_jax.rollout.mixer.types import Ranks


class Placement:
    def __init__(self, ranks: Ranks, margin: float) -> None:
        self._margin = margin
        self._slots = [float(ranks.slots)] * ranks.count
        self._kv = [float(ranks.kv_tokens)] * ranks.count
        self._groups = [0] * ranks.count
        self._held: dict[int, tuple[int, float, float]] = {}

    def place(self, number: int, rollouts: int, tokens: float, environment_share: float) -> int | None:
        """Reserves room for a group, and returns its rank. An idle rank takes a group of any size."""
        capacities = [
            mixing.capacity(slots, kv, tokens, environment_share, self._margin)
            for slots, kv in zip(self._slots, self._kv, strict=True)
        ]
        rank = mixing.roomiest(capacities, rollouts)
        if rank is None:
            if 0 not in self._groups:
                return None
            rank = self._groups.index(0)
        self._held[number] = rank, rollouts * (1 - environment_share), rollouts * tokens
        self._book(*self._held[number], groups=1)
        return rank

    def release(self, number: int) -> None:
        if number in self._held:
            self._book(*self._held.pop(number), groups=-1)

    def _book(self, rank: int, slots: float, kv: float, groups: int) -> None:
        self._slots[rank] -= groups * slots
        self._kv[rank] -= groups * kv
        self._groups[rank] += groups
