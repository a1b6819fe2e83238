"""metrics.jsonl: a line of strict JSON for each step and each evaluation, mirrored to TensorBoard and W&B."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report.events import EventLog
from mimo_jax.report.weights_and_biases import WandbLog

Row = dict[str, Any]

_FILE = "metrics.jsonl"


def read_metrics(workdir: epath.PathLike) -> list[Row]:
    """A run's rows in the order written, without a last line that is still, or forever, half written."""
    return [row for _, row in _read_lines(epath.Path(workdir) / _FILE)]


def _read_lines(path: epath.Path) -> list[tuple[bytes, Row]]:
    lines = (storage.read_optional(path) or b"").split(b"\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            if number == len(lines):  # No line end follows it.
                break
            row = None
        if not (isinstance(row, dict) and isinstance(row.get("stage"), str) and type(row.get("step")) is int):
            raise UserError(
                f'{path} line {number} is not a JSON object with "stage" and "step"; mend or delete that line'
            )
        rows.append((line, row))
    return rows


def _plain(value: Any) -> int | float | str | None:
    """A Python, NumPy or JAX scalar as strict JSON holds it."""
    value = value.item() if hasattr(value, "item") else value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return int(value)  # True becomes 1, so that a column keeps one type.
    return float(value) if math.isfinite(value) else None


class MetricsLog:
    """Writes a run's rows. Only the holder of the workdir's lock may use one."""

    def __init__(self, workdir: epath.PathLike, tensorboard: bool = True, wandb: str | None = None) -> None:
        self._workdir = epath.Path(workdir)
        self._tensorboard = tensorboard
        self._file: storage.GrowingFile | None = None
        self._events: EventLog | None = None
        self._wandb = WandbLog(wandb, self._workdir) if wandb else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.sync()
        if self._wandb is not None:
            self._wandb.close(failed=kind is not None)

    def write(self, row: Mapping[str, Any]) -> None:
        """Adds a row of `stage`, `step` and scalars. Numbers that are not finite become null."""
        plain = {"stage": row["stage"], "step": operator.index(row["step"])}
        plain |= {key: _plain(value) for key, value in row.items()}
        file = self._file or self._start(_read_lines(self._workdir / _FILE))
        file.append(json.dumps(plain, allow_nan=False).encode() + b"\n")
        if self._events is not None:
            self._events.write(plain)
        if self._wandb is not None:
            self._wandb.write(plain)

    def rewind(self, stages: Sequence[str], stage: str, step: int, evaluation: bool = True) -> None:
        """Drops the rows of `stage` past `step`, those of the later `stages`, and a torn last line.

        Step -1 drops the whole stage, with its evaluation at step 0. Without `evaluation`, that of `step`
        goes too.
        """
        self.sync()
        later = stages[stages.index(stage) + 1 :]

        def dropped(row: Row) -> bool:
            unwanted = row["step"] == step and "seconds" not in row and not evaluation
            return row["stage"] in later or (row["stage"] == stage and (row["step"] > step or unwanted))

        self._start([(line, row) for line, row in _read_lines(self._workdir / _FILE) if not dropped(row)])

    def sync(self) -> None:
        """Returns once every row is durable. Call it before a checkpoint, which vouches for them."""
        if self._file is not None:
            self._file.sync()
        if self._events is not None:
            self._events.sync()

    def _start(self, lines: list[tuple[bytes, Row]]) -> storage.GrowingFile:
        storage.remove_partial_files(self._workdir)
        self._file = storage.GrowingFile(self._workdir / _FILE, b"".join(line + b"\n" for line, _ in lines))
        # Events are rebuilt from the rows at every start, so no kill can leave the two at odds. Those of
        # an earlier start are rebuilt even when TensorBoard is now off: they may hold dropped rows.
        folder = self._workdir / "tensorboard"
        if self._tensorboard or storage.list_names(folder):
            events = EventLog(folder, [row for _, row in lines])
            self._events = events if self._tensorboard else None
        return self._file
