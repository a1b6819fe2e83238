"""The interface of a metrics sink: a place besides metrics.jsonl that receives each row of metrics."""

from collections.abc import Sequence
from typing import Any

from etils import epath

Row = dict[str, Any]


class Sink:
    """Subclass it, override what you need, and name the class in `log.sinks` as `file.py:Name`.

    A sink exists on the first host alone, once for each start of a run. What it raises ends the run.

    Args:
      workdir: The run's folder, on a disk or in a bucket. Its config.json is already written.
    """

    def __init__(self, workdir: epath.Path) -> None:
        self.workdir = workdir

    def start(self, rows: Sequence[Row]) -> None:
        """Called before `write` and `sync`, with the rows that a resumed run keeps; a new run has none."""

    def write(self, row: Row) -> None:
        """Called for each step and evaluation, with `stage`, `step` and numbers, strings or None."""

    def sync(self) -> None:
        """Called before each checkpoint. It should return once the rows so far would survive a kill."""

    def close(self, failed: bool) -> None:
        """Called at the end, even if `start` never was. `failed` is true after an error or a signal."""
