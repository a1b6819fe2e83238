import errno
import os
import sys

import pytest
from etils import epath
from support import workdirs

from mimo_jax import storage
from mimo_jax.errors import UserError


def test_is_local():
    assert storage.is_local("runs/a")
    assert not storage.is_local("gs://bucket/a")
    assert not storage.is_local(epath.Path("s3://bucket") / "a")


def test_write_whole_makes_folders_and_replaces(tmp_path):
    path = tmp_path / "a" / "b" / "file"
    storage.write_whole(path, b"old and longer")
    storage.write_whole(path, "né\n")
    assert path.read_bytes() == b"n\xc3\xa9\n"
    assert os.listdir(path.parent) == ["file"]


def test_a_streamed_file_appears_only_when_it_is_whole(tmp_path):
    with storage.streamed(path := tmp_path / "file") as write:
        write(b"a")
        write(b"b")
        assert not path.exists()
    with pytest.raises(ZeroDivisionError), storage.streamed(path) as write:
        write(b"c")
        raise ZeroDivisionError
    assert path.read_bytes() == b"ab" and os.listdir(tmp_path) == ["file"]


def test_a_full_disk_is_explained_and_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    storage.write_whole(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=r"^cannot write .*file: No space left on device; free some space.*$"):
        storage.write_whole(tmp_path / "file", "new")
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_text() == "old"


def test_a_full_disk_is_known_in_the_words_of_other_libraries_and_in_a_log(tmp_path):
    with pytest.raises(UserError, match=r"^cannot write x: No space left"), storage.explained("write", "x"):
        raise ValueError("RESOURCE_EXHAUSTED: Failed writing [OS error 28: No space left on device]")
    with pytest.raises(ValueError, match="a bug"), storage.explained("write", "x"):
        raise ValueError("a bug")
    if os.path.exists("/dev/full"):
        log = storage.GrowingFile(path := tmp_path / "log")
        path.unlink()
        path.symlink_to("/dev/full")
        with pytest.raises(UserError, match="log: No space left on device; free some space"):
            log.append(b"row")


def test_a_file_in_place_of_a_folder_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write .*check the path"):
        storage.write_whole(tmp_path / "file" / "below", "")


def test_a_missing_bucket_driver_is_explained():
    def no_driver(original, path):
        raise ImportError("Please install gcsfs")

    with epath.testing.mock_epath(exists=no_driver), pytest.raises(UserError, match="install gcsfs"):
        storage.read_run("gs://bucket/run")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_json_takes_what_editors_save(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"a": "é"}\r\n'.encode(encoding))
    assert storage.read_json(tmp_path / "a.json") == {"a": "é"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"config\.json; name the --workdir"),
        (b'{\n"a": }', r"config\.json is not valid JSON .*line 2"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b'{"model_type": "llama"}', "no valid format_version"),
        (b'{"format_version": 2, "config": {}}', "format_version 2, .* up to 1; upgrade"),
        (b'{"format_version": 1}', 'no "config"'),
    ],
)
def test_read_run_names_what_is_wrong(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        storage.read_run(tmp_path)


def test_a_log_in_a_bucket_is_uploaded_at_sync_and_when_due(tmp_path, monkeypatch):
    path = "gs://bucket/log"
    with workdirs.simulated_bucket(tmp_path):
        log = storage.GrowingFile(path, b"a")
        log.append(b"b")
        assert storage.read_bytes(path) == b"a"
        log.sync()
        assert storage.read_bytes(path) == b"ab"
        monkeypatch.setattr(storage.time, "monotonic", lambda: sys.maxsize)
        log.append(b"c")
        assert storage.read_bytes(path) == b"abc"
