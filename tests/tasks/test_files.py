import os

import pytest

from mimo_jax.data.readers import read_rows
from mimo_jax.errors import UserError
from mimo_jax.tasks.files import write_tasks

ROWS = [{"id": 1, "text": "é\r\n\u2028\x00\ud800\\"}, {"id": "02", "files": {"a b.py": ""}}]


def test_rows_read_back_as_written(tmp_path):
    assert write_tasks(tmp_path / "new" / "tasks.jsonl", iter(ROWS)) == 2
    assert [row.values for row in read_rows(tmp_path / "new" / "tasks.jsonl")] == ROWS


@pytest.mark.parametrize(
    ("rows", "overwrite", "message"),
    [
        (ROWS, False, "--overwrite"),
        ([], True, "no rows"),
        ([ROWS[0], {"x": b"bytes"}], True, "row 2"),
        ([{"x": float("nan")}], True, "row 1"),
    ],
)
def test_a_refusal_leaves_the_file(tmp_path, rows, overwrite, message):
    (path := tmp_path / "tasks.jsonl").write_text("mine")
    with pytest.raises(UserError, match=message):
        write_tasks(path, rows, overwrite)
    assert path.read_text() == "mine" and os.listdir(tmp_path) == ["tasks.jsonl"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    def rows():
        (tmp_path / "tasks.jsonl").write_text("mine")
        yield ROWS[0]

    with pytest.raises(UserError, match="exists"):
        write_tasks(tmp_path / "tasks.jsonl", rows())
    assert (tmp_path / "tasks.jsonl").read_text() == "mine"


def test_overwriting_goes_through_a_link(tmp_path):
    (tmp_path / "real.jsonl").write_text("old")
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    write_tasks(tmp_path / "link.jsonl", [{"id": 1}], overwrite=True)
    assert (tmp_path / "link.jsonl").is_symlink() and (tmp_path / "real.jsonl").read_text() == '{"id": 1}\n'


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "is a folder"), ("x.parquet", "JSONL"), ("file/x.jsonl", "not a folder"), ("pipe", "regular file")],
)
def test_places_that_cannot_hold_rows(tmp_path, name, message):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match=message):
        write_tasks(tmp_path / name, ROWS, overwrite=True)
