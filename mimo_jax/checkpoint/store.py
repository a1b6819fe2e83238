"""A workdir's checkpoints: `checkpoints/<stage>/<step>/`, with one Orbax folder for each item.

`state.json` is written last and removed first. A folder without it is no checkpoint, whatever a kill
left in it, so nothing here relies on renaming. It holds a checksum of itself and of each small file; the
arrays' chunks carry their own. The workdir's `config.json` notes the last save that ended, which tells a
lost `state.json` from one that was never written, and lists the stages in their order.

Orbax's `CheckpointManager` would not open released workdirs: it has another layout, and one count of steps.
JAX is imported only where arrays are handled, since `report` lists checkpoints without it.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import google_crc32c
from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint import migrations
from mimo_jax.errors import UserError, at_least

FORMAT_VERSION = 2
_BEST = "best"
_STATE = "state.json"
# Folders whose files TensorStore checks as it reads them: OCDBT's nodes and values, and Zarr's chunks.
_SELF_CHECKING = re.compile(r"[^/]+/(d|ocdbt\..+|[^/]+/c)")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int = 25  # 0: only at the end of a stage.
    keep: int = 2
    keep_every: int | None = None
    keep_best: bool = True  # Whether a new highest held-out pass rate is saved, and kept.

    def __post_init__(self) -> None:
        at_least(self, 0, "every", "keep_every")
        at_least(self, 1, "keep")


def _flat(tree: Any) -> dict[str, Any]:
    """Names each leaf, so that a checkpoint does not depend on the classes of an optimizer's state."""
    import jax

    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def cause_of(error: BaseException) -> str:
    """Extracts TensorStore's own message, which Orbax wraps in pages of settings."""
    while error.__cause__:
        error = error.__cause__
    words = " ".join(str(error).split())
    if "Digest mismatch" in words and (chunk := re.search(r'"([^"]+)"', words)):
        return f"the checksum of {chunk[1]} does not match"
    return f"{type(error).__name__}: {words[:200]}"


def _checksum(state: Mapping[str, Any]) -> int:
    return google_crc32c.value(json.dumps(state).encode())


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    workdir: epath.Path
    stage: str
    step: int

    def __str__(self) -> str:
        return f"{self.workdir}@{self.place}"

    @property
    def place(self) -> str:
        return f"{self.stage}:{self.step}"

    @property
    def folder(self) -> epath.Path:
        return self.workdir / "checkpoints" / self.stage / str(self.step)

    @functools.cached_property
    def _stored(self) -> dict[str, Any]:
        if (content := storage.read_optional(self.folder / _STATE)) is None:
            raise self.damaged(_STATE, "it is missing")
        try:
            stored = dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise self.damaged(_STATE, "it is not valid JSON") from error
        storage.check_format_version(stored.get("format_version"), FORMAT_VERSION, self.folder / _STATE)
        if stored["format_version"] > 1 and stored.pop("crc32c", None) != _checksum(stored):
            raise self.damaged(_STATE, "its checksum does not match")
        if not all(isinstance(stored.get(key), dict) for key in ("items", "progress")):
            raise self.damaged(_STATE, "it lacks items or progress")
        return stored

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The content of `state.json`: the shapes of the `items`, and the loop's `progress`."""
        items, progress = self._stored["items"], self._stored["progress"]
        return {
            "items": items,
            "progress": progress if self.checksummed else migrations.from_format_1(progress),
        }

    @property
    def checksummed(self) -> bool:
        return self._stored["format_version"] > 1

    def damaged(self, part: str, cause: str) -> UserError:
        return UserError(
            f"the checkpoint {self} is damaged: cannot read {self.folder / part} ({cause}); restore it from a"
            f" copy, or move {self.folder} elsewhere to go back to the checkpoint before"
        )

    def check_files(self, part: str) -> None:
        """Refuses a small file in the folder `part` that is not as it was saved."""
        for name, checksum in self._stored.get("files", {}).items():
            if name.startswith(f"{part}/"):
                if (content := storage.read_optional(self.folder / name)) is None:
                    raise self.damaged(name, "it is missing")
                if google_crc32c.value(content) != checksum:
                    raise self.damaged(name, "its checksum does not match")

    def _file_checksums(self, part: str = "") -> dict[str, int]:
        checksums: dict[str, int] = {}
        for name in storage.list_names(self.folder / part):
            name = f"{part}/{name}".lstrip("/")
            if _SELF_CHECKING.fullmatch(name):
                continue
            if (self.folder / name).is_dir():
                checksums |= self._file_checksums(name)
            else:
                checksums[name] = google_crc32c.value(storage.read_bytes(self.folder / name))
        return checksums

    def _write_state(self, stored: Mapping[str, Any]) -> None:
        stored = json.loads(json.dumps(stored))  # As a reader will have it.
        storage.write_whole(self.folder / _STATE, json.dumps(stored | {"crc32c": _checksum(stored)}))

    def holds(self, item: str, like: Any) -> bool:
        """Whether `item` has exactly the leaves and shapes of `like`."""
        return self.state["items"].get(item) == _shapes(like)

    def shapes(self, item: str, layout: Callable[[Sequence[int]], Any]) -> dict[str, Any]:
        """What `restore` needs to read an item of nested dicts whose structure is not known."""
        import flax.traverse_util
        import jax

        stored = self.state["items"][item].items()
        leaves = {
            name: jax.ShapeDtypeStruct(shape, dtype, sharding=layout(shape))
            for name, (dtype, *shape) in stored
        }
        return flax.traverse_util.unflatten_dict(leaves, sep=".")

    def restore(self, item: str, like: Any) -> Any:
        """An item, shaped and laid out as the `ShapeDtypeStruct`s of `like`, on whichever mesh.

        Frozen weights may be stored in bfloat16. They are widened if `like` asks for float32.
        """
        stored, asked = self.state["items"].get(item, {}), _shapes(like)
        widened = {name: ["float32", *x[1:]] if x[0] == "bfloat16" else x for name, x in stored.items()}
        if not (self.holds(item, like) or (stored and widened == asked)):
            raise UserError(f"{self.folder}: its {item} does not have this run's shapes; check the config")
        if not (wanted := _flat(like)):
            return like
        import jax

        from mimo_jax.checkpoint import arrays

        if jax.process_index() == 0:  # There is a file for each process, so all should not read all.
            self.check_files(item)
        try:
            found = arrays.read(self.folder / item, wanted)
        except Exception as error:
            if isinstance(error, MemoryError | jax.errors.JaxRuntimeError):  # No fault of the files.
                raise
            raise self.damaged(item, cause_of(error)) from error
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def save(self, write: Callable[[Self], Mapping[str, Any]], progress: Mapping[str, Any]) -> None:
        """The leader's part of a save. `write` must have every process call `Checkpoint.write`."""
        _remove(self.folder)
        try:
            state = {"format_version": FORMAT_VERSION, "progress": progress, "items": write(self)}
            with storage.explained("read", self.folder):
                self._write_state(state | {"files": self._file_checksums()})
        except UserError:
            with contextlib.suppress(UserError):  # Writes may still be under way. `prune` takes the rest.
                _remove(self.folder)
            raise

    def amend(self, **progress: Any) -> None:
        """Changes some of `progress`. Unlike a second save, it leaves the checkpoint whole throughout."""
        self.state["progress"] |= progress
        self._write_state(self._stored | self.state)

    def write(self, items: Mapping[str, Any]) -> dict[str, Any]:
        """Writes this process's shards. Returns the items' shapes, once every process has written."""
        from mimo_jax.checkpoint import arrays

        try:
            with storage.explained("write", self.folder):
                for item, tree in items.items():
                    if leaves := _flat(tree):
                        arrays.write(self.folder / item, leaves)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"cannot write {self.folder} ({cause_of(error)}); check the storage, and run again"
            ) from error
        return {item: _shapes(tree) for item, tree in items.items()}


def _shapes(tree: Any) -> dict[str, list[Any]]:
    return {name: [leaf.dtype.name, *leaf.shape] for name, leaf in _flat(tree).items()}


def _remove(folder: epath.Path) -> None:
    with storage.explained("remove", folder):
        if folder.exists():
            storage.remove(folder / _STATE)
            folder.rmtree()


def check_place(workdir: epath.PathLike) -> None:
    """Refuses a bucket that is not Google's. Orbax would refuse it too, but only at the first save."""
    if not (storage.is_local(workdir) or os.fspath(workdir).startswith("gs://")):
        raise UserError(f"cannot keep checkpoints in {workdir}; give a --workdir on a disk or under gs://")


def absolute(workdir: epath.PathLike) -> epath.Path:
    """One spelling for each folder. TensorStore takes neither a relative path nor one with `..`."""
    path = os.path.expanduser(workdir)
    return epath.Path(os.path.realpath(path) if storage.is_local(path) else path)


def _record(workdir: epath.PathLike) -> dict[str, Any]:
    file = absolute(workdir) / "config.json"
    return storage.read_json(file) if file.exists() else {}


def stage_order(workdir: epath.PathLike) -> Sequence[str]:
    return _record(workdir).get("stages", migrations.UNLISTED_STAGES)


def _folders(workdir: epath.PathLike) -> list[Checkpoint]:
    root, stages = absolute(workdir), stage_order(workdir)
    names = {stage: storage.list_names(root / "checkpoints" / stage) for stage in stages}
    steps = {stage: sorted(int(name) for name in names[stage] if name.isdecimal()) for stage in stages}
    return [Checkpoint(root, stage, step) for stage in stages for step in steps[stage]]


def list_checkpoints(workdir: epath.PathLike) -> list[Checkpoint]:
    """The complete checkpoints, oldest first. If the newest has lost its state, reading it says so."""
    folders, noted = _folders(workdir), _record(workdir).get("last_saved")
    whole = [checkpoint for checkpoint in folders if (checkpoint.folder / _STATE).exists()]
    newer = folders[folders.index(whole[-1]) + 1 :] if whole else folders
    return whole + [checkpoint for checkpoint in newer if checkpoint.place == noted]


def _progress(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """None if it cannot be read, since an old checkpoint that is damaged must not stop the run."""
    try:
        return checkpoint.state["progress"]
    except UserError:
        return None


def _inherited_place(workdir: epath.PathLike) -> str:
    """That of a fork's first checkpoint. It has the other run's pass rate, which may be on other tasks."""
    return (_record(workdir).get("forked_from") or "").rpartition("@")[2]


def pass_rates(workdir: epath.PathLike, among: Sequence[Checkpoint] = ()) -> dict[Checkpoint, float]:
    """The held-out pass rate of each checkpoint that this run has evaluated, oldest first."""
    inherited = _inherited_place(workdir)
    rates = {c: (_progress(c) or {}).get("pass_rate") for c in among or list_checkpoints(workdir)}
    return {c: x for c, x in rates.items() if x is not None and math.isfinite(x) and c.place != inherited}


def losses(workdir: epath.PathLike, stage: str) -> dict[Checkpoint, float]:
    """The held-out loss of each of the stage's checkpoints that has one. Without pass rates it decides."""
    own = (c for c in list_checkpoints(workdir) if c.stage == stage)
    return {c: x for c in own if (x := (_progress(c) or {}).get("held_out_loss")) is not None}


def _least_loss(workdir: epath.PathLike, whole: Sequence[Checkpoint]) -> Checkpoint | None:
    """Only the newest stage counts, since a later one may have moved on to another aim."""
    found = losses(workdir, whole[-1].stage)
    return min(found, key=found.__getitem__, default=None)


def prune(workdir: epath.PathLike, rule: CheckpointConfig) -> None:
    """Keeps each stage's last checkpoint, the `keep` newest, multiples of `keep_every`, and the best.

    One that was saved only as a new best does not count towards `keep`.
    """
    whole = list_checkpoints(workdir)
    counted = (c for c in reversed(whole) if not (_progress(c) or {}).get("only_as_best"))
    kept = {*itertools.islice(counted, rule.keep), *{c.stage: c for c in whole}.values()}
    kept |= {checkpoint for checkpoint in whole if rule.keep_every and checkpoint.step % rule.keep_every == 0}
    if rule.keep_best and len(kept) < len(whole):
        # One that cannot be read, if only for a moment, may be the best.
        kept |= {checkpoint for checkpoint in whole if _progress(checkpoint) is None}
        rates = pass_rates(workdir, whole)
        if best := max(rates, key=rates.__getitem__) if rates else _least_loss(workdir, whole):
            kept.add(best)
    for checkpoint in _folders(workdir):
        if checkpoint not in kept:
            _remove(checkpoint.folder)


def is_workdir(source: str) -> bool:
    """Whether `source` is `DIR` or `DIR@…` for a workdir, rather than a Hugging Face model."""
    stored = epath.Path(split_source(source)[0]) / "config.json"
    with storage.explained("read", stored):
        keys = storage.read_json(stored) if stored.exists() else {}
    return "config" in keys and "model_type" not in keys


def split_source(source: str) -> tuple[str, str]:
    """A folder, and what follows its `@`. A name that exists as it stands is not split."""
    source = os.path.expanduser(source)
    folder, _, place = source.rpartition("@")
    with storage.explained("read", source):
        return (folder, place) if folder and not epath.Path(source).exists() else (source, "")


def names_best(source: str) -> bool:
    return split_source(source)[1] == _BEST


def could_name(source: str, checkpoint: str) -> bool:
    """Whether `source` may once have named `str(checkpoint)`. That run may since have moved on, or gone."""
    workdir, _, place = checkpoint.rpartition("@")
    folder, _, named = source.rpartition("@")
    fits = named.lstrip("0") in ("", _BEST, place, *place.split(":"))
    return absolute(workdir) in map(absolute, (source, folder) if folder and fits else (source,))


def find_checkpoint(source: str) -> Checkpoint:
    """The newest checkpoint that fits `DIR`, `DIR@STEP`, `DIR@STAGE`, `DIR@STAGE:STEP` or `DIR@best`."""
    workdir, place = split_source(source)
    storage.read_run(workdir)
    whole = list_checkpoints(workdir)
    if not whole:
        raise UserError(f"{workdir} has no checkpoint yet; let the run reach checkpoint.every steps")
    if place == _BEST:
        return _named_best(workdir, whole)
    # A bare step counts in the newest stage, so that it never names an SFT step by accident.
    place = f"{whole[-1].stage}:{place.lstrip('0') or 0}" if place.isdecimal() else place
    fitting = [c for c in whole if place in ("", c.stage, c.place)]
    if not fitting:
        kept = ", ".join(c.place for c in whole)
        raise UserError(f"{workdir} has no checkpoint {place}; it has {kept}")
    return fitting[-1]


def _named_best(workdir: str, whole: Sequence[Checkpoint]) -> Checkpoint:
    """The first with the highest pass rate. The metrics count too, since they know of one that is gone."""
    rows = [row for _, row in storage.read_metric_lines(workdir)]
    places, inherited = [f"{row['stage']}:{row['step']}" for row in rows], _inherited_place(workdir)
    # A run that is under way may not yet have saved what it has logged after its newest checkpoint.
    end = max((at + 1 for at, place in enumerate(places) if place == whole[-1].place), default=0)
    rates = {checkpoint.place: rate for checkpoint, rate in pass_rates(workdir, whole).items()}
    rates = {
        place: row["eval/pass_rate"]
        for place, row in zip(places[:end], rows, strict=False)
        if row["step"] and place != inherited and row.get("eval/pass_rate") is not None
    } | rates
    kept = {checkpoint.place: checkpoint for checkpoint in whole}
    if not rates and (least := _least_loss(workdir, whole)):
        return least
    if not rates:
        raise UserError(
            f"{workdir} has no best checkpoint, since none has a held-out pass rate of this run (that needs"
            f" data.eval, a check and an evaluation); name one of {', '.join(kept)}"
        )
    if (best := max(rates, key=lambda place: (rates[place], place in kept))) not in kept:
        raise UserError(
            f"{workdir} did best at {best}, but has no checkpoint of that step, as happens without"
            f" checkpoint.keep_best; name one of {', '.join(kept)}"
        )
    return kept[best]
