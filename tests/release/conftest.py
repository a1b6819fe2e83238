import json
import pathlib
import tarfile

import pytest
from support import runs, trainers


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The current folder becomes a project as bf703b5 left it. Returns what it read back (record.py)."""
    with tarfile.open(pathlib.Path(__file__).with_name("bf703b5.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    runs.leave_plots_blank(monkeypatch)
    trainers.share(monkeypatch)
    return json.loads((tmp_path / "expected.json").read_text())
