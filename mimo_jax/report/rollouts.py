"""A workdir's `rollouts/`: each RL step's files, and which steps are kept (docs/workdir.md)."""

import bisect
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report import rollout_lines
from mimo_jax.report.rollout_lines import Arrays
from mimo_jax.rl.types import Sample

_FILE_NAME = re.compile(r"([0-9]{6,})\.(jsonl|npz)")


class MissingStep(UserError):
    """No rollouts of that step are stored."""


def _folder(workdir: epath.PathLike) -> epath.Path:
    return epath.Path(workdir) / "rollouts"


def _paths(workdir: epath.PathLike, step: int) -> tuple[epath.Path, epath.Path]:
    return _folder(workdir) / f"{step:06d}.jsonl", _folder(workdir) / f"{step:06d}.npz"


def _stored(workdir: epath.PathLike) -> list[re.Match[str]]:
    return [match for name in storage.list_names(_folder(workdir)) if (match := _FILE_NAME.fullmatch(name))]


def rollout_steps(workdir: epath.PathLike) -> list[int]:
    """The steps whose rollouts are stored, in order."""
    return sorted(int(match[1]) for match in _stored(workdir) if match[2] == "jsonl")


def _remove(workdir: epath.PathLike, unwanted: Callable[[int], bool]) -> None:
    for match in _stored(workdir):  # Sorted by name, so a step's lines go before its arrays.
        if unwanted(int(match[1])):
            storage.remove(_folder(workdir) / match[0])


def drop_rollouts_after(workdir: epath.PathLike, step: int) -> None:
    """Removes the rollouts of the steps past `step`, and whatever a killed write left behind."""
    _remove(workdir, lambda stored: stored > step)
    storage.remove_partial_files(_folder(workdir))


def prune_rollouts(workdir: epath.PathLike, keep: int, first: int) -> bool:
    """Keeps the `first` steps, the `keep` newest, and up to `keep` between. Returns whether any went.

    Those between are multiples of a power of two that only grows, so no call needs a step already removed.
    """
    if not (steps := rollout_steps(workdir)):
        return False
    between, stride = range(steps[0] + first, steps[-1] - keep + 1), 1
    while len(between) > keep * stride:
        stride *= 2

    def unwanted(step: int) -> bool:
        return step in between and step % stride > 0

    if stride > 1:
        _remove(workdir, unwanted)
    return any(map(unwanted, steps))


def missing_step(workdir: epath.PathLike, step: int) -> MissingStep:
    steps = rollout_steps(workdir)
    if 0 < (place := bisect.bisect(steps, step)) < len(steps):
        why = (
            "they were pruned by log.keep_rollouts, or deleted."
            f" The nearest stored steps are {steps[place - 1]} and {steps[place]}"
        )
    else:
        why = f"the stored steps run from {steps[0]} to {steps[-1]}" if steps else "none are stored"
    return MissingStep(f"{workdir} has no rollouts of step {step}; {why}")


def write_rollouts(
    workdir: epath.PathLike, step: int, samples: Sequence[Sample], replay: bool = True
) -> None:
    """Stores a step's groups, rejected ones too. Without `replay`, routes and candidate sets are left out.

    Equal samples give equal bytes.
    """
    lines, arrays = rollout_lines.encode(step, samples, replay)
    lines_path, arrays_path = _paths(workdir, step)
    if arrays:
        np.savez(packed := io.BytesIO(), allow_pickle=False, **arrays)
        storage.write_whole(arrays_path, packed.getvalue())
    storage.write_whole(lines_path, lines)  # Last, since this file says that the step is there.


def read_rollouts(workdir: epath.PathLike, step: int, replay: bool = True) -> list[Sample]:
    """Reads the rollouts that a run stored for one step.

    Args:
      workdir: The run's folder, on a disk or in a bucket.
      step: The step, counted from 1.
      replay: Whether to load routes and candidate sets. They are None if not, or if they were not stored.

    Returns:
      A `Sample` for each group, rejected ones too. Media have their sizes and digests, but no content.

    Raises:
      UserError: If the step is not stored, or its files are damaged.
    """
    lines_path, arrays_path = _paths(workdir, step)
    if (lines := storage.read_optional(lines_path)) is None:
        raise missing_step(workdir, step)
    return rollout_lines.decode(lines, _read_arrays(arrays_path) if replay else {}, lines_path)


def read_steps(workdir: epath.PathLike, steps: Iterable[int]) -> Iterator[tuple[int, list[Sample]]]:
    """Listed steps and their groups, without arrays. It skips any that a live run has since removed."""
    for step in steps:
        try:
            yield step, read_rollouts(workdir, step, replay=False)
        except MissingStep:
            continue


def _read_arrays(path: epath.Path) -> Arrays:
    content = storage.read_optional(path)
    if content is None:
        return {}
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged; delete it to read the rollouts without it") from error
