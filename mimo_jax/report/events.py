"""Rows of metrics as TensorBoard events, with one TensorBoard run for each stage."""

import struct
import time
from collections.abc import Sequence
from typing import Any

import google_crc32c
from etils import epath

from mimo_jax import storage
from mimo_jax.report.sink import Row, Sink

_SUFFIX = ".mimo-jax"
_FLOAT32_MAX = 3.4028234e38


class TensorBoardSink(Sink):
    """Rebuilds the events from metrics.jsonl at every start, so that a kill cannot leave the two different.

    Events of an earlier start are rebuilt even if the sink is no longer `on`, as they may hold dropped rows.
    """

    def __init__(self, workdir: epath.Path, on: bool) -> None:
        self._folder, self._on = workdir / "tensorboard", on
        self._files: dict[str, storage.GrowingFile] = {}

    def start(self, rows: Sequence[Row]) -> None:
        folder, self._files = self._folder, {}
        if not (self._on or storage.list_names(folder)):
            return
        for stage in storage.list_names(folder):
            storage.remove_partial_files(folder / stage)
            for name in storage.list_names(folder / stage):
                if name.endswith(_SUFFIX):
                    storage.remove(folder / stage / name)

        # Rows hold durations, not times: lay them end to end, up to now.
        clock = time.time() - sum(row.get("seconds") or 0 for row in rows)
        records: dict[str, list[bytes]] = {}
        for row in rows:
            clock += row.get("seconds") or 0
            records.setdefault(row["stage"], []).append(_scalars(row, clock))
        for stage, stage_records in records.items():
            self._start(stage, stage_records)

    def write(self, row: Row) -> None:
        if not self._on:
            return
        if row["stage"] not in self._files:
            self._start(row["stage"], [])
        self._files[row["stage"]].append(_scalars(row, time.time()))

    def sync(self) -> None:
        for file in self._files.values():
            file.sync()

    def _start(self, stage: str, records: list[bytes]) -> None:
        # A new name, sorting last, makes a running TensorBoard read the file from its beginning.
        # SessionLog.START marks what it read before as superseded.
        now = time.time()
        file_version = _record(wall_time=now, file_version="brain.Event:2")
        session_start = _record(wall_time=now, session_log={"status": "START"})
        path = self._folder / stage / f"events.out.tfevents.{now:.6f}{_SUFFIX}"
        self._files[stage] = storage.GrowingFile(path, b"".join([file_version, session_start, *records]))


def _scalars(row: Row, wall_time: float) -> bytes:
    values = [
        {"tag": tag.encode(errors="replace"), "simple_value": value}
        for tag, value in row.items()
        if tag != "step" and isinstance(value, int | float) and abs(value) <= _FLOAT32_MAX
    ]
    return _record(wall_time=wall_time, step=row["step"], summary={"value": values})


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto import event_pb2

    # This is TFRecord's framing. TensorBoard's RecordWriter computes the checksums in a Python loop, which
    # would make every resume about ten times as slow to rebuild its events.
    event = event_pb2.Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
