"""Files past a limit are refused by every reader, before they are held. The limits are made small here."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
from etils import epath
from pyarrow import parquet

from mimo_jax.data import data_files, documents, model_files, readers, rows
from mimo_jax.data.inputs import read_inputs
from mimo_jax.data.tasks import fingerprint, load_tasks
from mimo_jax.envs.registry import read_task_rows
from mimo_jax.errors import UserError

MIB = 1 << 20
READERS = {
    "tasks": load_tasks,
    "task files": read_task_rows,
    "inputs": lambda path: read_inputs(path, None, 9, 9),
    "transcripts": lambda path: [*documents.read_transcripts(str(path), "train")],
    "corpus": lambda path: [*documents.read_documents(path.name, epath.Path(path))],
}


@pytest.fixture(params=READERS)
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_SIZE", 2 * MIB)
    monkeypatch.setattr(readers, "MAX_SIZE", 2 * MIB)
    monkeypatch.setattr(data_files, "MAX_UNPACKED", 8 * MIB)
    monkeypatch.setattr(data_files, "MAX_EXTRA_LINES", 10_000)

    def read(name, content):
        (path := tmp_path / name).write_bytes(content)
        return READERS[request.param](path)

    return read


def as_parquet(values):
    table = pyarrow.table({"text": values})
    parquet.write_table(table, sink := pyarrow.BufferOutputStream(), compression="zstd", store_schema=False)
    return sink.getvalue().to_pybytes()


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays([0] * times, [text])


@pytest.fixture(scope="module")
def large():
    row, long = b'{"text": "%s"}', b"a" * (24 * MIB)
    return {
        "row.jsonl": (row % long, "line 1 is over the limit of 2 MiB for one row"),
        "row.jsonl.gz": (gzip.compress(row % long, 1), "line 1 is over the limit"),
        "row.jsonl.zst": (pyarrow.compress(row % long, "zstd", asbytes=True), "line 1 is over the limit"),
        "array.json.gz": (gzip.compress(b"[%s]" % (row % long), 1), "line 1 is over the limit"),
        "row.csv.gz": (gzip.compress(b"text\n" + long, 1), "line 2 is over the limit"),
        "rows.jsonl.gz": (gzip.compress((row % long[:9999] + b"\n") * 2400, 1), "over 100 times its size"),
        "lines.jsonl.gz": (gzip.compress(b"{}\n" * MIB, 1), "over 10,000 lines"),
        "row.parquet": (as_parquet([long.decode()]), "row 1.* is over the limit"),
        "rows.parquet": (as_parquet(repeated("a" * MIB, 24)), "over 100 times its size"),
        "list.parquet": (
            as_parquet(pyarrow.ListArray.from_arrays([0, 24], repeated("a" * MIB, 24))),
            "over 100 times its size",
        ),
        "nulls.parquet": (as_parquet(pyarrow.nulls(500_000, pyarrow.int8())), "over 10,000 lines"),
    }


def test_a_file_that_unpacks_too_far_is_refused_in_little_memory(read, large):
    for name, (content, message) in large.items():
        tracemalloc.start()
        with pytest.raises(UserError, match=f"^{name} .*{message}"):
            read(name, content)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 12 * MIB, name


def test_a_long_array_on_one_line_is_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_SIZE", 2 * MIB)
    (tmp_path / "a.json").write_text(json.dumps([{"question": "a" * MIB}] * 5))
    assert len(readers.read_rows(tmp_path / "a.json")) == 5


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("depth", [rows.MAX_DEPTH + 1, 900, 100_000])
def test_a_deep_column_is_refused(read, depth):
    files = {
        "a.jsonl": f'{{"text": "x", "deep": {nested(depth)}}}',
        "a.json": f'[{{"text": "x", "deep": {nested(depth)}}}]',
        "a.csv": f"text,extra_info\nx,{nested(depth)}",
    }
    for name, text in files.items():
        with pytest.raises(UserError, match=f"^{name} .* nested over the limit of 100 levels"):
            read(name, text.encode())


def test_deep_values_are_refused_wherever_they_hide(tmp_path):
    deep = json.loads(nested(900))
    (tmp_path / "config.json").write_text(f'{{"a": {nested(900)}}}')
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q", "chat_template_kwargs": nested(900)}))
    for attempt in (
        lambda: read_inputs([{"prompt": "Q", "deep": deep}], None, 9, 9),
        lambda: rows.parsed(nested(900), "here"),
        lambda: model_files.read_json(epath.Path(tmp_path / "config.json")),
        lambda: load_tasks(tmp_path / "a.jsonl"),
    ):
        with pytest.raises(UserError, match="nested over the limit"):
            attempt()


def test_a_column_at_the_limit_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"question": "Q", "deep": {nested(rows.MAX_DEPTH)}}}')
    assert len(fingerprint(load_tasks(tmp_path / "a.jsonl"))) == 64


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_models_text_files_read_the_same_however_saved(tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_text("{{ 'é' }}", encoding)
    assert model_files.read_bytes(epath.Path(tmp_path / "chat_template.jinja")) == "{{ 'é' }}".encode()
