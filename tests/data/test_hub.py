"""The real huggingface_hub client against a loopback mock of the hub's HTTP API."""

import errno
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from unittest import mock

import huggingface_hub
import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.hub import _split_files
from mimo_jax.data.readers import read_rows
from mimo_jax.errors import UserError

COMMIT = "a" * 40


def as_parquet(question):
    out = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({"question": [question]}), out)
    return out.getvalue().to_pybytes()


def config(name, **splits):
    return {"config_name": name, "data_files": [{"split": s, "path": path} for s, path in splits.items()]}


# Each data set's configs and files. A file's one question is its own name.
REPOS = {
    "openai/gsm8k": (
        [config(name, train=f"{name}/train-*", test=f"{name}/test-*") for name in ("socratic", "main")],
        ["main/train-1.parquet", "main/train-0.parquet", "main/test-0.parquet", "socratic/train-0.parquet"],
    ),
    "me/plain": ([], ["train.jsonl", "val.jsonl", "latest_test.jsonl", "dataset_infos.json"]),
    "me/single": ([], ["rows.jsonl", "rows.parquet"]),
    "me/shards": ([], ["data/train_sft-00000-of-00001.parquet", "data/train_gen-00000-of-00001.parquet"]),
    "me/folders": ([], ["en/train.jsonl", "fr/train.jsonl"]),
    "me/globs": ([{"config_name": "all", "data_files": "*.jsonl"}], ["a.jsonl", "old/b.jsonl"]),
    "me/deep": (
        [config("all", train="./**/a*", test="x/**")],
        ["a.jsonl", "x/y/a1.jsonl", "x/b.jsonl"],
    ),
    "me/nested": ([], ["train/a.jsonl", "train/test_cases.jsonl", "test/a.jsonl"]),
    "me/leftovers": ([], ["data/train-00000-of-00001.parquet", "data/train_old.parquet"]),
    "me/copied": ([], ["train/a.jsonl", "train.jsonl"]),
    "me/stars": ([config("all", train="a**")], ["a.jsonl"]),
    "me/script": ([], ["script.py"]),
}
FOUND = {
    "openai/gsm8k": ["main/train-0.parquet", "main/train-1.parquet"],
    "openai/gsm8k:test": ["main/test-0.parquet"],
    "hf://datasets/openai/gsm8k/socratic:train": ["socratic/train-0.parquet"],
    "hf://datasets/openai/gsm8k@v1/main/train-1.parquet": ["main/train-1.parquet"],
    "me/plain": ["train.jsonl"],
    "me/plain:validation": ["val.jsonl"],
    "me/single": ["rows.parquet"],
    "me/shards:train_sft": ["data/train_sft-00000-of-00001.parquet"],
    "me/folders/fr": ["fr/train.jsonl"],
    "me/globs": ["a.jsonl"],
    "me/deep": ["a.jsonl", "x/y/a1.jsonl"],
    "me/deep:test": ["x/b.jsonl", "x/y/a1.jsonl"],
    "me/nested": ["train/a.jsonl", "train/test_cases.jsonl"],
    "me/nested:test": ["test/a.jsonl"],
    "me/leftovers": ["data/train-00000-of-00001.parquet"],
    "me/copied": ["train/a.jsonl"],
    # A file that its split leaves out is read by its own name.
    "hf://datasets/me/leftovers/data/train_old.parquet": ["data/train_old.parquet"],
    "hf://datasets/me/nested/train/test_cases.jsonl": ["train/test_cases.jsonl"],
}
REFUSED = {
    "openai/gsm8k:tset": "no split 'tset'; did you mean 'test'",
    "openai/gsm8k/socrates": "no config 'socrates'; did you mean 'socratic'",
    "openai/gsm8k@v2": "no revision 'v2'",
    "me/single:test": "no split 'test'",
    "me/folders": "several configs: write me/folders/CONFIG, with one of en, fr",
    "me/script": "holds no JSONL",
    "me/stars": "Invalid pattern",
    "me/gated": "is gated",
    "me/typo": "me/typo: no such file, and the hub has no data set",
    "hf://models/x": "does not name a data set",
    "dta/train.jsonl": "no such file; check the path",
    "local/train.jsnl": "no such file; did you mean",
    "local": "is a folder",
}
CLIENT = """
import json, sys
from mimo_jax.data.readers import read_rows
from mimo_jax.errors import UserError
def outcome(source):
    try:
        return [row.values["question"] for row in read_rows(source)]
    except UserError as error:
        return str(error)
print(json.dumps({source: outcome(source) for source in sys.argv[1:]}))
assert "jax" not in sys.modules
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api").split("/")[2:]
        repo, rest = "/".join(parts[:2]), parts[2:]
        if repo not in REPOS:
            return self.reply(404, b"", "GatedRepo" if repo == "me/gated" else "RepoNotFound")
        configs, files = REPOS[repo]
        if rest[:2] == ["resolve", COMMIT] and (name := "/".join(rest[2:])) in files:
            body = as_parquet(name) if name.endswith(".parquet") else json.dumps({"question": name}).encode()
            return self.reply(200, body)
        if rest not in ([], ["revision", "v1"]):
            return self.reply(404, b"", "RevisionNotFound")
        info = {
            "id": repo,
            "sha": COMMIT,
            "siblings": [{"rfilename": name} for name in ["README.md", *files]],
        }
        self.reply(200, json.dumps(info | ({"cardData": {"configs": configs}} if configs else {})).encode())

    do_HEAD = do_GET

    def reply(self, status, body, error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory, request):
    """What the client gets with the hub up, the paths that it asked for, and what it gets with it down."""
    folder = tmp_path_factory.mktemp("hub")
    (folder / "local").mkdir()
    (folder / "local/train.jsonl").write_text("{}")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.paths = []
    # A process of its own, because the client reads its endpoint once, on import.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        "PYTHONPATH": str(request.config.rootpath),
    }

    def run(*sources):
        command = [sys.executable, "-c", CLIENT, *sources]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            online = run(*FOUND, *REFUSED)
        finally:
            server.shutdown()
    return online, server.paths, run("openai/gsm8k", "me/unseen")


@pytest.mark.parametrize("source", FOUND)
def test_finds_the_files_of_a_split(hub, source):
    assert hub[0][source] == FOUND[source]


def assert_splits_follow_datasets(configs, files, folder):
    library, files = pytest.importorskip("datasets.data_files"), sorted(files)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    patterns = configs[0]["data_files"] if configs else library.get_data_patterns(str(folder))
    splits = library.DataFilesDict.from_patterns(library.sanitize_patterns(patterns), str(folder))
    assert splits
    for split, paths in splits.items():
        ours = _split_files("me/rows", {"files": files, "configs": configs}, None, str(split))
        assert ours == sorted({os.path.relpath(path, folder) for path in paths})


@pytest.mark.oracle
@pytest.mark.parametrize("repo", ["plain", "shards", "globs", "deep", "nested", "leftovers"])
def test_splits_are_those_that_datasets_finds(repo, tmp_path):
    configs, files = REPOS[f"me/{repo}"]
    assert_splits_follow_datasets(configs, set(files) - {"dataset_infos.json"}, tmp_path)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "files",
    [
        "train/test.jsonl test/train.jsonl",
        "train/a.jsonl train.jsonl test/a.jsonl extra_test.jsonl",
        "data/dev/train.jsonl data/training/eval.jsonl data/train.jsonl",
        "train_2024/test.jsonl old-test/a.jsonl",
        "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl train/a.jsonl train.jsonl",
        "data/test-00000-of-00001.jsonl data/train-00000-of-00001.jsonl test/train.jsonl",
    ],
)
def test_where_folders_and_file_names_suggest_different_splits_datasets_decides(files, tmp_path):
    assert_splits_follow_datasets([], files.split(), tmp_path)


@pytest.mark.parametrize("source", REFUSED)
def test_mistakes_name_the_remedy(hub, source):
    assert REFUSED[source] in hub[0][source]


def test_a_mistyped_path_never_reaches_the_hub(hub):
    assert "/api/datasets/me/typo" in hub[1]
    assert not [path for path in hub[1] if "dta" in path or "local" in path]


def test_a_data_set_that_was_read_once_needs_no_hub(hub):
    assert hub[2]["openai/gsm8k"] == FOUND["openai/gsm8k"]
    assert "the hub did not deliver me/unseen" in hub[2]["me/unseen"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError(f"IO Error: {os.strerror(errno.ENOSPC)}"), "cannot write .* free some space"),
        (OSError(errno.EACCES, os.strerror(errno.EACCES), "assets"), "cannot write assets: Permission"),
    ],
)
def test_the_disks_failure_is_not_blamed_on_the_hub(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=message):
        list(read_rows("me/plain"))
