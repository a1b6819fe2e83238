"""An ablation as its file states it. docs/ablations.md explains it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.config.files import call_config
from mimo_jax.errors import UserError, suggest

SHARED = "shared"  # In place of an arm: the stages that several have in common.
TUNING_SEED = 1000  # Apart from the seeds that are compared, so that no arm is chosen for its luck on them.
_NAME = re.compile(r"\w[\w-]{0,63}", re.ASCII)


class Tuned:
    """In place of a key's value: each of these is tried on a seed of its own, and the best is used."""

    def __init__(self, *values: Any) -> None:
        if len(values) < 2:
            raise UserError("Tuned needs two or more values to choose from, as in Tuned(1e-4, 3e-4)")
        self.values = values


@dataclasses.dataclass(frozen=True)
class Claim:
    """A comparison of two arms, which gets an interval and a verdict.

    Attributes:
      better, than: The names of the arms. The claim is that the first beats the second.
      metric: Any metric in `metrics.jsonl`.
      margin: If above 0, the claim is only that `better` trails by less than this.
      last, first: A run's figure is the mean of the metric's last so many values, or else of its first.
      mechanism: Metrics that stay at 0, or at the values given, unless the ablated setting acts.
    """

    better: str
    than: str
    metric: str = "eval/pass_rate"
    _: dataclasses.KW_ONLY
    lower_is_better: bool = False
    margin: float = 0.0
    last: int = 1
    first: int | None = None
    mechanism: Sequence[str] | Mapping[str, float] = ()
    text: str = ""

    def __post_init__(self) -> None:
        if self.better == self.than:
            raise UserError(f"a claim compares {self.better} with itself; name two arms")
        if not all(
            isinstance(n, int) and n >= 1 for n in (self.last, 1 if self.first is None else self.first)
        ):
            raise UserError("a claim's last and first count values, so give a whole number from 1")
        if not self.margin >= 0:
            raise UserError(f"a claim's margin must be at least 0; got {self.margin}")

    def __str__(self) -> str:
        better, worse = ("lower", "higher") if self.lower_is_better else ("higher", "lower")
        relation = f"at most {self.margin:g} {worse}" if self.margin else better
        return f"{self.metric} is {relation} with {self.better} than with {self.than}"

    @property
    def idle_values(self) -> Mapping[str, float]:
        named = [self.mechanism] if isinstance(self.mechanism, str) else self.mechanism
        return named if isinstance(named, Mapping) else dict.fromkeys(named, 0)

    @property
    def arms(self) -> tuple[str, str]:
        return self.better, self.than


@dataclasses.dataclass(frozen=True)
class Ablation:
    """What an ablation's `get_config` returns.

    Attributes:
      base: A config, named as `--config` does.
      arms: By name, the keys that each arm changes.
      keys: The keys that all arms change.
      claims: By default, that the first arm's pass rate beats each other's.
      curves: Other metrics to plot.
    """

    base: str
    arms: Mapping[str, Mapping[str, Any]]
    keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    claims: Sequence[Claim] = ()
    seeds: Sequence[int] = (0, 1, 2)
    curves: Sequence[str] = ()
    about: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.base, str):
            raise UserError("base must name a config, as --config does")
        self._check_arms()
        if not self.seeds or len(set(self.seeds)) < len(self.seeds) or TUNING_SEED in self.seeds:
            raise UserError(f"seeds must list one or more different seeds, and not tuning's {TUNING_SEED}")
        if isinstance(self.curves, str):
            object.__setattr__(self, "curves", (self.curves,))
        if not self.claims:
            first, *others = self.arms
            object.__setattr__(self, "claims", tuple(Claim(first, other) for other in others))
        if not isinstance(self.claims, Sequence) or not all(isinstance(c, Claim) for c in self.claims):
            raise UserError('claims must be a list, as in [mimo_jax.Claim("plain", "clipped")]')
        for arm in (arm for claim in self.claims for arm in claim.arms):
            if arm not in self.arms:
                raise UserError(f"a claim names {arm!r:.80}, which is no arm; {suggest(str(arm), self.arms)}")

    def _check_arms(self) -> None:
        if not isinstance(self.arms, Mapping) or len(self.arms) < 2:
            raise UserError('arms must name two or more, as in {"plain": {}, "clipped": {"loss": "ppo"}}')
        for name, keys in (*self.arms.items(), ("keys", self.keys)):
            if not isinstance(name, str) or not _NAME.fullmatch(name) or name.lower() == SHARED:
                raise UserError(
                    f"an arm is called {name!r:.80}; use letters, digits, _ and -, and not {SHARED}"
                )
            if not isinstance(keys, Mapping) or "seed" in keys:
                raise UserError(f"{name} must map config keys to values, and leave the seed to `seeds`")
        if len({name.lower() for name in self.arms}) < len(self.arms):
            raise UserError("two arms differ only in case, and some disks would give them one folder")

    def first_claim(self, arm: str) -> Claim | None:
        """The claim whose figure chooses the arm's `Tuned` values."""
        return next((claim for claim in self.claims if arm in claim.arms), None)


def read_ablation(spec: str) -> Ablation:
    if not isinstance(ablation := call_config(spec, "ablations"), Ablation):
        raise UserError(
            f"{spec}: get_config() must return a mimo_jax.Ablation; a run's config is for `train`"
        )
    return ablation
