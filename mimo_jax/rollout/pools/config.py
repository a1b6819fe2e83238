"""The keys under `pool`. docs/pool.md explains them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal

from mimo_jax.errors import UserError, suggest
from mimo_jax.rl.mixing import apportion

DEFAULT_POOL = "default"


@dataclasses.dataclass(frozen=True)
class PoolConfig:
    backend: Literal["embedded", "ray"] = "embedded"
    address: str | None = None  # A Ray cluster to join. By default, one is started on loopback.
    actors: int = 2  # The total over all pools.
    shares: dict[str, float] = dataclasses.field(default_factory=dict)  # By pool; 1 if not given.
    silent_seconds: float = 120.0  # An actor that does not answer for this long is replaced.

    def __post_init__(self) -> None:
        numbers = {"actors": self.actors, "silent_seconds": self.silent_seconds}
        for name, value in (numbers | {f"shares.{name}": x for name, x in self.shares.items()}).items():
            if not 0 < value < math.inf:
                raise UserError(f"{name} must be above 0; got {value}")
        if "://" in (self.address or ""):
            raise UserError("address must be auto or HOST:PORT: the trainer runs on a node of the cluster")

    def sizes(self, pools: Iterable[str]) -> dict[str, int]:
        """Returns each pool's number of actors: at least one, and otherwise as near its share as possible."""
        names = sorted(set(pools))
        for name in self.shares.keys() - names:
            raise UserError(f"pool.shares.{name} is the pool of no source; {suggest(name, names)}")
        if self.actors < len(names):
            raise UserError(f"the sources name {len(names)} pools; raise pool.actors to at least that")
        shares = [self.shares.get(name, 1) for name in names]
        owed = [max(self.actors * share / sum(shares) - 1, 0) for share in shares]
        spare = self.actors - len(names)
        extra, _ = apportion([spare * x / (sum(owed) or 1) for x in owed], [0] * len(names), spare)
        return {name: 1 + count for name, count in zip(names, extra, strict=True)}
