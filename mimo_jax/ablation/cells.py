"""The runs that follow from an ablation: shared stages, tuning's trials, and each arm on each seed."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mimo_jax import sections
from mimo_jax.ablation.design import SHARED, TUNING_SEED, Ablation, Tuned
from mimo_jax.ablation.sharing import Variant, shared_stages
from mimo_jax.config.files import load_config
from mimo_jax.config.run_references import in_order, named_runs
from mimo_jax.config.stored import changed_keys
from mimo_jax.data.held_rows import is_in_memory
from mimo_jax.errors import UserError, about, suggest

# No figure depends on these keys, so they may change between two commands.
FREE_KEYS = ("log.wandb", "log.tensorboard", "log.sinks", "checkpoint", "judge.url")


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One run: the base with `keys`, in the folder `name`."""

    name: str
    arm: str
    seed: int
    keys: Mapping[str, Any]  # With `Tuned` and `run:ARM` still in them.
    after: "tuple[Cell, str] | None" = None  # The shared run that it forks from, and that one's last stage.
    named: Mapping[str, "Cell"] = dataclasses.field(default_factory=dict)  # By arm, for `run:ARM`.
    trials: Sequence["Cell"] = ()  # The best of which gives the `Tuned` keys their values.

    @property
    def origins(self) -> list["Cell"]:
        """The runs whose weights or rollouts it reads."""
        return [*(self.after[:1] if self.after else ()), *self.named.values()]

    @property
    def needs(self) -> list["Cell"]:
        return [*self.origins, *self.trials]

    @property
    def serves_tuning(self) -> bool:
        return self.seed == TUNING_SEED

    @property
    def wave(self) -> int:
        """From 1. The cells of a wave can run side by side, once the earlier waves have ended."""
        return 1 + max((need.wave for need in self.needs), default=0)


def tuned_keys(keys: Mapping[str, Any]) -> dict[str, Tuned]:
    return {key: value for key, value in keys.items() if isinstance(value, Tuned)}


def cells_of(ablation: Ablation, overrides: Mapping[str, Any]) -> list[Cell]:
    """Wave by wave, and in each seed by seed, so that a comparison is whole as soon as it can be."""
    if "seed" in overrides:
        raise UserError("an ablation sets each run's seed; choose them with --seeds")
    for key in overrides:
        if all(key in own for own in ablation.arms.values()):
            raise UserError(f"every arm sets its own {key}, so yours would be ignored; change it in the arms")
    planner = _Planner(ablation, overrides)
    compared = [planner.arm(arm, seed) for seed in ablation.seeds for arm in ablation.arms]
    return with_needs(compared)


def with_needs(cells: Sequence[Cell]) -> list[Cell]:
    """These cells and all that they need, in an order in which they can run."""

    def walk(cell: Cell) -> Iterator[Cell]:
        for need in cell.needs:
            yield from walk(need)
        yield cell

    return sorted(dict.fromkeys(each for cell in cells for each in walk(cell)), key=lambda cell: cell.wave)


def find_cell(cells: Sequence[Cell], wanted: int | str) -> Cell:
    """Finds a cell by its name, or by its number from 0."""
    known = {key: cell for at, cell in enumerate(cells) for key in (str(at), cell.name)}
    if str(wanted) not in known:
        names = suggest(str(wanted), [cell.name for cell in cells])
        raise UserError(f"there is no cell {wanted}; give 0 to {len(cells) - 1}, or a name: {names}")
    return known[str(wanted)]


class _Planner:
    """Checks every arm's config, and makes each cell once."""

    def __init__(self, ablation: Ablation, overrides: Mapping[str, Any]) -> None:
        self._ablation, self._cells = ablation, dict[str, Cell]()
        self._arms: dict[str, Variant] = {}
        self._trials: dict[str, dict[str, Variant]] = {}  # By arm, and then by the cell's name.
        for arm, own in ablation.arms.items():
            with about(f"the arm {arm}"):
                self._add(arm, _keys_of(ablation.keys, own, overrides))
        in_order({arm: named_runs(own.keys.values()) for arm, own in self._arms.items()}, "the arm ", "arm")
        for claim in ablation.claims:
            better, than = (self._arms[arm] for arm in claim.arms)
            if better.config == than.config and not tuned_keys({**better.keys, **than.keys}):
                raise UserError(f"the arms {claim.better} and {claim.than} have the same config")
        self._shared = self._shared_runs(self._arms)
        self._shared |= self._shared_runs({k: x for own in self._trials.values() for k, x in own.items()})

    def _add(self, arm: str, keys: dict[str, Any]) -> None:
        tuned = tuned_keys(keys)
        if tuned and self._ablation.first_claim(arm) is None:
            raise UserError(f"{min(tuned)} is Tuned, and no claim says by which metric; add one, or a value")
        choices = itertools.product(*(each.values for each in tuned.values()))
        tried = [keys | dict(zip(tuned, values, strict=True)) for values in choices]
        variants = [self._variant(own) for own in tried]
        if variants[0].config.then:
            raise UserError("an arm is one run, and this config has `then`; make those runs arms, as run:ARM")
        self._arms[arm] = Variant({**variants[0].keys, **tuned}, variants[0].config)
        self._trials[arm] = {f"{arm}/trial{at}": each for at, each in enumerate(variants) if tuned}

    def _variant(self, keys: Mapping[str, Any]) -> Variant:
        """Rows in memory give way to the config's copy, which compares by content and is not read again."""
        values = sections.plain(config := load_config(self._ablation.base, keys))
        loaded = {
            key: functools.reduce(lambda x, name: (x or {}).get(name), key.split("."), values) for key in keys
        }
        return Variant(
            {key: loaded[key] if is_in_memory(loaded[key]) else x for key, x in keys.items()}, config
        )

    def arm(self, arm: str, seed: int) -> Cell:
        trials = [
            self._once(Cell(name, arm, TUNING_SEED, own.keys, self._origin(name, TUNING_SEED)))
            for name, own in self._trials[arm].items()
        ]
        after = self._origin(arm, seed)
        return self._once(Cell(f"{arm}/seed{seed}", arm, seed, self._arms[arm].keys, after, trials=trials))

    def _shared_runs(self, variants: Mapping[str, Variant]) -> dict[str, list[tuple[str, Any, str]]]:
        """For each variant, the last stage, the keys and the digest of each shared run that it follows."""

        @functools.cache
        def run(stage: str, first: str) -> tuple[str, Any, str]:
            return stage, (keys := variants[first].until(stage)), self._digest(keys)

        return {name: [run(*shared) for shared in shared_stages(name, variants)] for name in variants}

    def _origin(self, name: str, seed: int) -> tuple[Cell, str] | None:
        after = None
        for stage, keys, digest in self._shared[name]:
            folder = f"{SHARED}/{stage}-{digest}/seed{seed}"
            after = self._once(Cell(folder, SHARED, seed, keys, after)), stage
        return after

    def _digest(self, keys: Mapping[str, Any]) -> str:
        """Names a shared run by its config, so that it keeps its folder when arms are added or renamed."""
        changed = changed_keys({}, load_config(self._ablation.base, keys), FREE_KEYS)
        values = {key: value for key, (_, value) in changed.items()}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]

    def _once(self, cell: Cell) -> Cell:
        """The one cell of this name, with its seed among its keys, and with the arms that those name."""
        if cell.name not in self._cells:
            named = {other: self.arm(other, cell.seed) for other in named_runs(cell.keys.values())}
            keys = {**cell.keys, "seed": cell.seed}
            self._cells[cell.name] = dataclasses.replace(cell, keys=keys, named=named)
        return self._cells[cell.name]


def _keys_of(common: Mapping[str, Any], own: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Each arm gets a `Tuned` of its own, which equals no other's: they may choose differently."""
    keys = {**common, **typed}
    keys = {key: value for key, value in keys.items() if key not in own} | dict(own)
    return keys | {key: Tuned(*each.values) for key, each in tuned_keys(keys).items()}
