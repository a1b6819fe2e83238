import tempfile
from unittest import mock

import numpy as np
import pytest
from etils import epath
from support import workdirs
from tensorboard.backend.event_processing import event_file_loader

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report import events
from mimo_jax.report.metrics import MetricsLog, SinksConfig, read_metrics
from mimo_jax.report.sink import Sink

STAGES = ("sft", "draft", "rl")
PLACES = [("sft", 1), ("sft", 2), ("draft", 1), ("rl", 0), ("rl", 1), ("rl", 2), ("rl", 2), ("rl", 300)]
ROWS = [{"stage": stage, "step": step, "loss": n / 4} for n, (stage, step) in enumerate(PLACES)]


@pytest.fixture(params=["disk", "bucket"])
def workdir(request, tmp_path):
    with workdirs.simulated_bucket(tmp_path / "bucket"):
        yield epath.Path("gs://bucket/run" if request.param == "bucket" else tmp_path / "run")


def write(workdir, rows, **options):
    with MetricsLog(workdir, SinksConfig(**options)) as log:
        for row in rows:
            log.write(row)


def read_events(workdir):
    """The rows that the event files hold, read by TensorBoard, which verifies the checksums."""
    rows = []
    for stage in STAGES:
        for name in storage.list_names(workdir / "tensorboard" / stage):
            with tempfile.NamedTemporaryFile(buffering=0) as copy:  # It cannot read the simulated bucket.
                copy.write((workdir / "tensorboard" / stage / name).read_bytes())
                version, start, *rest = event_file_loader.LegacyEventFileLoader(copy.name).Load()
            assert version.file_version == "brain.Event:2"
            assert start.session_log.status == start.session_log.START
            for event in rest:
                scalars = {value.tag: value.simple_value for value in event.summary.value}
                rows.append({"stage": stage, "step": event.step, **scalars})
    return rows


def test_rows_are_strict_json(tmp_path):
    row = {"a": np.float32(0.5), "b": np.array(3), "c": np.nan, "d": -np.inf, "e": np.True_, "f": 1e300}
    write(tmp_path, [row | {"step": np.int64(1), "stage": "rl"}])
    assert (tmp_path / "metrics.jsonl").read_text() == (
        '{"stage": "rl", "step": 1, "a": 0.5, "b": 3, "c": null, "d": null, "e": 1, "f": 1e+300}\n'
    )
    assert read_events(tmp_path) == [{"stage": "rl", "step": 1, "a": 0.5, "b": 3, "e": 1}]


def test_an_event_has_the_bytes_that_tensorboard_writes():
    # From TensorBoard's RecordWriter, given its Event(wall_time=1.5, step=300) with loss = 0.25.
    assert events._scalars({"stage": "rl", "step": 300, "loss": 0.25}, 1.5).hex() == (
        "1b000000000000001a0d9e1309000000000000f83f10ac022a0d0a0b0a046c6f7373150000803e9908deed"
    )


@pytest.mark.parametrize(
    ("stage", "step", "kept"),
    [
        ("sft", -1, 0),
        ("sft", 1, 1),
        ("draft", 1, 3),
        ("rl", -1, 3),
        ("rl", 0, 4),
        ("rl", 2, 7),
        ("rl", 300, 8),
    ],
)
def test_a_rewound_log_ends_like_an_unbroken_one(workdir, stage, step, kept):
    write(workdir, ROWS)
    unbroken = (workdir / "metrics.jsonl").read_bytes()
    with MetricsLog(workdir, SinksConfig()) as log:
        log.rewind(STAGES, stage, step)
        assert read_metrics(workdir) == read_events(workdir) == ROWS[:kept]
        for row in ROWS[kept:]:
            log.write(row)
        log.sync()
        assert (workdir / "metrics.jsonl").read_bytes() == unbroken
        assert read_events(workdir) == ROWS


def test_a_kill_at_any_byte_of_a_row_is_mended(tmp_path):
    write(tmp_path, ROWS[:2], tensorboard=False)
    whole = (tmp_path / "metrics.jsonl").read_bytes()
    (tmp_path / ".partial-123").touch()
    for end in range(whole.index(b"\n") + 1, len(whole) - 1):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:end])
        assert read_metrics(tmp_path) == ROWS[:1]
        write(tmp_path, ROWS[1:2], tensorboard=False)
        assert (tmp_path / "metrics.jsonl").read_bytes() == whole
    assert storage.list_names(tmp_path) == ["metrics.jsonl"]


def test_dropped_rows_leave_tensorboard_even_once_it_is_off(tmp_path):
    write(tmp_path, ROWS)
    storage.write_whole(tmp_path / "tensorboard" / "profile" / "trace", "the user's")
    with MetricsLog(tmp_path, SinksConfig(tensorboard=False)) as log:
        log.rewind(STAGES, "sft", 1)
        log.write(ROWS[1])
    assert read_events(tmp_path) == ROWS[:1]
    assert (tmp_path / "tensorboard" / "profile" / "trace").exists()


def test_a_file_saved_by_an_editor_reads_the_same(tmp_path):
    write(tmp_path, ROWS)
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert read_metrics(tmp_path) == ROWS


@pytest.mark.parametrize("line", ['{"stage": "rl", "st', "[1]", '{"step": 1}'])
def test_a_damaged_line_is_named_and_nothing_is_lost(tmp_path, line):
    content = f'{{"stage": "rl", "step": 1}}\n{line}\n{{"stage": "rl", "step": 2}}\n'
    (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(UserError, match=r"metrics\.jsonl line 2"), MetricsLog(tmp_path, SinksConfig()) as log:
        log.rewind(STAGES, "rl", 1)
    assert (tmp_path / "metrics.jsonl").read_text() == content


def test_a_sink_is_started_before_it_is_synced(tmp_path, monkeypatch):
    calls = mock.Mock()
    for name in ("start", "write", "sync", "close"):
        monkeypatch.setattr(Sink, name, getattr(calls, name))
    with MetricsLog(tmp_path, SinksConfig(False, sinks=("mimo_jax.report.sink:Sink",))) as log:
        log.rewind(STAGES, "sft", -1)
        log.write(ROWS[0])
    assert [name for name, *_ in calls.mock_calls if name != "close"] == ["start", "write", "sync"]


def test_a_failing_sink_is_named_and_the_row_is_kept(tmp_path):
    (tmp_path / "broken_sink.py").write_text(
        "from mimo_jax.report.sink import Sink\n"
        "class Broken(Sink):\n"
        "    def write(self, row): row['absent']\n"
        "    def close(self, failed): (self.workdir / 'closed').write_text(str(failed))\n"
    )
    with pytest.raises(UserError, match=r"sink Broken raised KeyError: 'absent' \(at .*broken_sink.py:3\)"):
        write(tmp_path, ROWS, sinks=(f"{tmp_path}/broken_sink.py:Broken",))
    assert read_metrics(tmp_path) == ROWS[:1]
    assert (tmp_path / "closed").read_text() == "True"
