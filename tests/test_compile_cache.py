import json
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax._src import compilation_cache
from support import runs, tpu
from support.runs import project  # noqa: F401

from mimo_jax import compile_cache
from mimo_jax.cli.commands import COMMANDS
from mimo_jax.compile_cache import Store

# Runs each command line, and writes how many programs it compiled and how many it loaded.
COUNTING = """
import collections, json, pathlib, signal, sys, jax, openai
from absl import flags
from mimo_jax.cli.main import main
from mimo_jax.serving.server import Server

def chat_and_terminate(server, wait=Server.wait):
    chat = openai.OpenAI(base_url=server.url, api_key="none").chat.completions
    assert len(chat.create(model="tiny", messages=[{"role": "user", "content": "1"}], n=2).choices) == 2
    signal.raise_signal(signal.SIGTERM)
    wait(server)

Server.wait = chat_and_terminate
flags.FLAGS.mark_as_parsed()
events, counts = collections.Counter(), {}
jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.update([event]))
for command in json.loads(sys.argv[1]):
    assert main(command) == 0
    loaded = events["/jax/compilation_cache/cache_hits"]
    counts[command[0]] = events["/jax/core/compile/backend_compile_duration"] - loaded, loaded
    events.clear()
pathlib.Path("counts.json").write_text(json.dumps(counts))
"""


def counted(project, *commands, **environment):  # noqa: F811
    process = project.python("-c", COUNTING, json.dumps(commands), **environment)
    assert process.wait() == 0, process.log.read_text()
    return json.loads(pathlib.Path("counts.json").read_text())


@pytest.mark.slow
def test_a_second_process_compiles_nothing(project):  # noqa: F811
    runs.write_jsonl("tokens.jsonl", [{"tokens": [3, 5, 6, 4]}])
    for run in ("first", "second"):
        model = f"--model={run}"
        counts = counted(
            project,
            ["train", runs.PLAIN, f"--workdir={run}"],
            ["sample", model, "--input=tokens.jsonl", "--max_new_tokens=8", "--n=3"],
            ["score", model, "--input=tokens.jsonl"],
            ["eval", model, "--data=my data/test.csv", "--reward=ideas.py:sevens", "--n=3"],
            ["export", model, f"--out={run} export"],
            ["report", run],
            ["serve", model, "--name=tiny", "--port=0", "--slots=2"],
        )
    assert {*counts, "plan", "ablate"} == set(COMMANDS)  # The last only calls `train`.
    assert {command: compiled for command, (compiled, _) in counts.items()} == dict.fromkeys(counts, 0)
    assert all(counts[command][1] for command in ("train", "sample", "score", "serve"))
    assert "\nhttp://127.0.0.1:" in pathlib.Path("log").read_text()
    runs.assert_same_run("second", "first")
    assert not any(word in pathlib.Path("log").read_text() for word in ("Warning", "XLA"))


@pytest.mark.tpu
def test_a_second_plan_compiles_nothing(project):  # noqa: F811
    tpu.tpu_devices()
    plan = ["plan", runs.PLAIN, "--topology=v5e:1x1", "--only=train", "--json"]
    shown, compiled = [], []
    for _ in range(2):
        compiled.append(
            counted(project, plan, JAX_COMPILATION_CACHE_DIR="~/kept", HOME=os.getcwd())["plan"][0]
        )
        log = pathlib.Path("log").read_text()
        shown.append(json.loads(log[log.index("{\n") :]) | {"compile_seconds": None})
        assert "Warning" not in log
    assert compiled[0] > compiled[1] == 0 and shown[0] == shown[1] and shown[0]["fits"]
    assert not list(pathlib.Path("kept").glob("jit_apply*"))


@pytest.fixture
def unconfigured(tmp_path, monkeypatch):
    """A user who has set nothing, and whose home is `tmp_path`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def loads():
    """Starts afresh and runs one program. Returns whether it came from the disk."""
    events = []

    def listen(event, **_):
        events.append(event)

    compile_cache.enable()
    jax.monitoring.register_event_listener(listen)
    try:
        assert float(jax.jit(lambda x: x * 3 + 1)(np.float32(2))) == 7
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.filterwarnings("error")
def test_a_damaged_entry_is_replaced(unconfigured):
    assert [loads(), loads()] == [False, True]
    (entry,) = (folder := unconfigured / ".cache/mimo-jax/compiled").iterdir()
    assert folder.stat().st_mode & 0o077 == 0
    for damaged in (b"", entry.read_bytes()[:-9], entry.read_bytes()[:-1] + b"?"):
        entry.write_bytes(damaged)
        assert [loads(), loads()] == [False, True]


def test_another_processors_programs_are_not_loaded(unconfigured, monkeypatch):
    assert [loads(), loads()] == [False, True]
    assert compile_cache.processor()
    monkeypatch.setattr(compile_cache, "processor", lambda: "flags : sse2")
    assert [loads(), loads()] == [False, True]


def test_the_folder_follows_xdg(unconfigured, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert compile_cache.default_folder() == f"{unconfigured}/.cache/mimo-jax/compiled"
    monkeypatch.setenv("XDG_CACHE_HOME", str(unconfigured / "xdg"))
    assert compile_cache.default_folder() == f"{unconfigured}/xdg/mimo-jax/compiled"


@pytest.mark.parametrize("reason", ["no home", "turned off", "several hosts"])
def test_nothing_is_kept(unconfigured, monkeypatch, reason):
    if reason == "no home":
        monkeypatch.setenv("HOME", str(unconfigured / "missing"))
    jax.config.update("jax_enable_compilation_cache", reason != "turned off")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: reason == "several hosts")
    assert [loads(), loads()] == [False, False] and not list(unconfigured.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_folder_that_cannot_be_written_is_one_line(unconfigured, capsys):
    (unconfigured / ".cache").touch()  # Unlike permissions, this stops root too.
    assert [loads(), loads()] == [False, False]
    (line,) = capsys.readouterr().err.splitlines()
    assert "JAX_COMPILATION_CACHE_DIR" in line


def test_the_least_recently_used_go_first(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    store = Store(str(tmp_path), 3500)
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(next(tmp_path.glob(f"{key}.*")), (age, age))
    assert store.get("a")
    store.put("d", bytes(1000))
    store.put("too large", bytes(4000))
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_a_reader_never_sees_half_of_a_write(tmp_path, monkeypatch):
    writer, reader = Store(str(tmp_path), 1000), Store(str(tmp_path), 1000)
    writer.put("key", b"old")
    seen, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (seen.append(reader.get("key")), replace(*paths)))
    writer.put("key", b"new")
    assert [*seen, reader.get("key")] == [b"old", b"new"]


def test_a_failed_write_leaves_no_draft(tmp_path):
    (tmp_path / "key.mimo-jax").mkdir()
    Store(str(tmp_path), 1000).put("key", b"program")
    assert os.listdir(tmp_path) == ["key.mimo-jax"]


def test_help_imports_nothing_heavy():
    program = f"""
import sys
from mimo_jax.cli.main import main
assert not any(main([*words, "--help"]) for words in [[], *zip({list(COMMANDS)})])
sys.exit(", ".join({{"jax", "numpy", "pydantic", "rich", "uvicorn"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
