"""A workdir's checkpoints: `checkpoints/<stage>/<step>/`, with one Orbax folder for each item.

`state.json` is written last and removed first. A folder without it is no checkpoint, whatever a kill
left in it, so nothing here relies on renaming.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import flax.traverse_util
import jax
from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError

FORMAT_VERSION = 1
STAGES = ("sft", "draft", "rl")  # In the order in which a recipe runs them.
_STATE = "state.json"


def _flat(tree: Any) -> dict[str, Any]:
    """Leaves by name, so that what is stored does not depend on the classes of an optimizer's state."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@functools.cache
def _orbax(ocdbt: bool = True) -> tuple[Any, Any]:
    import orbax.checkpoint as ocp  # Takes seconds, and sampling from a hub model does not need it.

    # Float32 weights hardly compress, and trying makes a save several times slower.
    return ocp, ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_compression=False))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    workdir: epath.Path
    stage: str
    step: int

    def __str__(self) -> str:
        return f"{self.workdir}@{self.stage}:{self.step}"

    @property
    def folder(self) -> epath.Path:
        return self.workdir / "checkpoints" / self.stage / str(self.step)

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """What is not an array: `items`, and the loop's `progress`."""
        state = storage.read_json(self.folder / _STATE)
        storage.check_format_version(state.get("format_version"), FORMAT_VERSION, self.folder / _STATE)
        if not all(isinstance(state.get(key), dict) for key in ("items", "progress")):
            raise self._damaged(_STATE, "it lacks items or progress")
        return state

    def _damaged(self, part: str, cause: str) -> UserError:
        return UserError(
            f"cannot read {self.folder / part} ({cause}); restore it, or remove {self.folder}"
            " to go back to the checkpoint before"
        )

    def holds(self, item: str, like: Any) -> bool:
        """Whether `item` has exactly the leaves and shapes of `like`."""
        return self.state["items"].get(item) == _shapes(like)

    def shapes(self, item: str, layout: jax.sharding.Sharding) -> dict[str, Any]:
        """What `restore` needs to read an item of nested dicts whose structure is not known."""
        stored = self.state["items"][item].items()
        leaves = {
            name: jax.ShapeDtypeStruct(shape, dtype, sharding=layout) for name, (dtype, *shape) in stored
        }
        return flax.traverse_util.unflatten_dict(leaves, sep=".")

    def restore(self, item: str, like: Any) -> Any:
        """An item, shaped and laid out as the `ShapeDtypeStruct`s of `like`, on whichever mesh."""
        if not self.holds(item, like):
            raise UserError(f"{self.folder}: its {item} does not have this run's shapes; check the config")
        ocp, checkpointer = _orbax()
        wanted = _flat(like)
        if not wanted:
            return like
        layouts = ocp.checkpoint_utils.construct_restore_args(wanted)
        try:
            found = checkpointer.restore(self.folder / item, ocp.args.PyTreeRestore(wanted, layouts))
        except Exception as error:
            raise self._damaged(item, _first_line(error)) from error
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def save(self, items: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        # Orbax finds the parts of its OCDBT format with a pattern that it does not escape, and would
        # silently write an unreadable checkpoint into a folder such as lr[1e-3].
        _, checkpointer = _orbax(ocdbt=not set("[*?") & set(os.fspath(self.folder)))
        _remove(self.folder)
        try:
            for item, tree in items.items():
                if leaves := _flat(tree):
                    checkpointer.save(self.folder / item, leaves)
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            _remove(self.folder)
            raise UserError(
                f"cannot write {self.folder} ({_first_line(error)}); check the space left, and run again"
            ) from error
        shapes = {item: _shapes(tree) for item, tree in items.items()}
        state = {"format_version": FORMAT_VERSION, "progress": progress, "items": shapes}
        storage.write_whole(self.folder / _STATE, json.dumps(state))


def _shapes(tree: Any) -> dict[str, list[Any]]:
    return {name: [leaf.dtype.name, *leaf.shape] for name, leaf in _flat(tree).items()}


def _remove(folder: epath.Path) -> None:
    with storage.explained("remove", folder):
        if folder.exists():
            storage.remove(folder / _STATE)
            folder.rmtree()


def absolute(workdir: epath.PathLike) -> epath.Path:
    """One spelling for each folder. TensorStore takes neither a relative path nor one with `..`."""
    path = os.path.expanduser(workdir)
    return epath.Path(os.path.realpath(path) if storage.is_local(path) else path)


def _folders(workdir: epath.PathLike) -> list[Checkpoint]:
    root = absolute(workdir)
    names = {stage: storage.list_names(root / "checkpoints" / stage) for stage in STAGES}
    steps = {stage: sorted(int(name) for name in names[stage] if name.isdecimal()) for stage in STAGES}
    return [Checkpoint(root, stage, step) for stage in STAGES for step in steps[stage]]


def list_checkpoints(workdir: epath.PathLike) -> list[Checkpoint]:
    """The whole ones, oldest first."""
    return [checkpoint for checkpoint in _folders(workdir) if (checkpoint.folder / _STATE).exists()]


def prune(workdir: epath.PathLike, keep: int, keep_every: int | None) -> None:
    """Keeps each stage's last checkpoint, the `keep` newest, and multiples of `keep_every`."""
    whole = list_checkpoints(workdir)
    kept = {*whole[-keep:], *{checkpoint.stage: checkpoint for checkpoint in whole}.values()}
    kept |= {checkpoint for checkpoint in whole if keep_every and checkpoint.step % keep_every == 0}
    for checkpoint in _folders(workdir):
        if checkpoint not in kept:
            _remove(checkpoint.folder)


def is_workdir(source: str) -> bool:
    """Whether `source` is `DIR` or `DIR@…` for a workdir, rather than a Hugging Face model."""
    stored = epath.Path(_split(source)[0]) / "config.json"
    with storage.explained("read", stored):
        keys = storage.read_json(stored) if stored.exists() else {}
    return "config" in keys and "model_type" not in keys


def _split(source: str) -> tuple[str, str]:
    """A folder, and what follows its `@`. A name that exists as it stands is not split."""
    source = os.path.expanduser(source)
    folder, _, place = source.rpartition("@")
    with storage.explained("read", source):
        return (folder, place) if folder and not epath.Path(source).exists() else (source, "")


def could_name(source: str, checkpoint: str) -> bool:
    """Whether `source` may once have named `str(checkpoint)`. That run may since have moved on, or gone."""
    workdir, _, place = checkpoint.rpartition("@")
    folder, _, named = source.rpartition("@")
    fits = named.lstrip("0") in ("", place, *place.split(":"))
    return absolute(workdir) in map(absolute, (source, folder) if folder and fits else (source,))


def find_checkpoint(source: str) -> Checkpoint:
    """The checkpoint that `DIR`, `DIR@STEP`, `DIR@STAGE` or `DIR@STAGE:STEP` names: the newest that fits."""
    workdir, place = _split(source)
    storage.read_run(workdir)
    whole = list_checkpoints(workdir)
    if not whole:
        raise UserError(f"{workdir} has no checkpoint yet; let the run reach checkpoint.every steps")
    # A bare step counts in the newest stage, so that it never names an SFT step by accident.
    place = f"{whole[-1].stage}:{int(place)}" if place.isdecimal() else place
    fitting = [c for c in whole if place in ("", c.stage, f"{c.stage}:{c.step}")]
    if not fitting:
        kept = ", ".join(f"{c.stage}:{c.step}" for c in whole)
        raise UserError(f"{workdir} has no checkpoint {place}; it has {kept}")
    return fitting[-1]
