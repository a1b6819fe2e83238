"""metrics.jsonl: a line of strict JSON for each step and each evaluation, which the sinks get too."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.plugins import blaming, load_plugin, require_extra
from mimo_jax.report.events import TensorBoardSink
from mimo_jax.report.sink import Row, Sink
from mimo_jax.report.weights_and_biases import WandbSink


@dataclasses.dataclass(frozen=True)
class SinksConfig:
    """The keys of `log` that say where the metrics go, besides metrics.jsonl."""

    tensorboard: bool = True
    wandb: str | None = None  # PROJECT or ENTITY/PROJECT.
    sinks: tuple[str, ...] = ()  # Subclasses of `Sink`, each as file.py:Name or package.module:Name.


def load_sinks(config: SinksConfig) -> list[Callable[[epath.Path], Sink]]:
    """The constructor of each sink. Raises `UserError` if one cannot be loaded, and opens none."""
    sinks: list[Callable[[epath.Path], Sink]] = [functools.partial(TensorBoardSink, on=config.tensorboard)]
    if config.wandb:
        require_extra("log.wandb", "wandb", "wandb")
        sinks.append(functools.partial(WandbSink, project=config.wandb))
    for spec in config.sinks:
        sink: Any = load_plugin(spec, {}, "log.sinks")
        if not (isinstance(sink, type) and issubclass(sink, Sink)):
            raise UserError(f"log.sinks: {spec} must be a subclass of mimo_jax.report.sink.Sink")
        sinks.append(sink)
    return sinks


def read_metrics(workdir: epath.PathLike) -> list[Row]:
    """Reads a run's metrics.jsonl, which the run may still be writing.

    Args:
      workdir: The run's folder, on a disk or in a bucket.

    Returns:
      A dict for each step and each evaluation, in the order written, with `stage`, `step` and the metrics.
      A half-written last line is left out. Without the file, the list is empty.

    Raises:
      UserError: If the file cannot be read, or another line is damaged.
    """
    return [row for _, row in storage.read_metric_lines(workdir)]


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

    def __init__(self, workdir: epath.PathLike, config: SinksConfig) -> None:
        self._workdir = epath.Path(workdir)
        self._file: storage.GrowingFile | None = None
        with blaming("a metrics sink raised"):
            self._sinks = [make(self._workdir) for make in load_sinks(config)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with blaming("a metrics sink raised"), contextlib.ExitStack() as closing:
            for sink in self._sinks:
                closing.callback(sink.close, kind is not None)
            self.sync()

    def write(self, row: Mapping[str, Any]) -> None:
        """Adds a row of `stage`, `step` and scalars. Numbers that are not finite become null."""
        plain = {"stage": row["stage"], "step": operator.index(row["step"])}
        plain |= {key: _plain(value) for key, value in row.items()}
        file = self._file or self._start(storage.read_metric_lines(self._workdir))
        file.append(json.dumps(plain, allow_nan=False).encode() + b"\n")
        self._each_sink(lambda sink: sink.write(dict(plain)))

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

        lines = storage.read_metric_lines(self._workdir)
        self._start([(line, row) for line, row in lines if not dropped(row)])

    def sync(self) -> None:
        """Returns once every row is durable. A resume needs all the rows up to its checkpoint."""
        if self._file is not None:
            self._file.sync()
            self._each_sink(lambda sink: sink.sync())

    def _start(self, lines: list[tuple[bytes, Row]]) -> storage.GrowingFile:
        storage.remove_partial_files(self._workdir)
        content = b"".join(line + b"\n" for line, _ in lines)
        self._file = storage.GrowingFile(self._workdir / storage.METRICS, content)
        self._each_sink(lambda sink: sink.start([row for _, row in lines]))
        return self._file

    def _each_sink(self, call: Callable[[Sink], None]) -> None:
        for sink in self._sinks:
            with blaming(f"the metrics sink {type(sink).__name__} raised"):
                call(sink)
