"""Tiny real training runs, made once and shared, and the means to run commands and compare workdirs."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys

import filelock
import jax
import numpy as np
import pytest
from support import trainers

import mimo_jax
from mimo_jax import mesh
from mimo_jax.checkpoint import store
from mimo_jax.cli.main import main
from mimo_jax.data import corpus
from mimo_jax.report import plots

CONFIG = """
import mimo_jax

def get_config(variant="plain"):
    print("Reading the config.")
    config = mimo_jax.default_config()
    heads = dict(heads=2, kv_heads=1, qk_dim=12, v_dim=8, rope_dim=4)
    config.model.architecture = dict(
        vocab_size=16, width=32, ffn_width=32, layers=["global_dense"], global_attention=heads,
        max_positions=48, init_std=0.1,
    )
    config.model.update(alphabet="0123456789", dtype="float32")
    config.data.train = "my data/train@1.jsonl"
    config.reward = "ideas.py:sevens"
    config.steps = 2
    config.rollout.update(prompts=3, group_size=4, max_new_tokens=6, top_p=0.9, temperature=0.8)
    config.optimizer.update(name="adamw", learning_rate=1e-3)
    config.micro_batch.tokens = 32
    config.checkpoint.update(every=1, keep=2)
    if variant == "recipe":
        config.model.architecture = dict(
            config.model.architecture,
            layers=["window_moe"],
            window_attention=dict(heads, kv_heads=2, window=4, sinks=True),
            moe=dict(experts=4, top_k=2, width=32),
        )
        config.model.mxfp4 = True
        config.data.eval = "my data/test.csv"
        config.eval.update(every=2, n=2)
        config.sft.update(steps=2, batch=4)
        config.draft.update(steps=8, batch=8, anchors=4)
        config.draft.model.update(layers=1, block=3, window=8, taps=1)
        config.draft.optimizer.update(name="adamw", learning_rate=1e-2)
        config.steps = 4
        config.optimizer.update(name="muown", warmup=3)
        config.checkpoint.every = 2
        config.log.update(profile=(3,), peak_tflops=0.5, head_statistics=True)
    if variant == "drafting":
        config.sft.update(steps=2, batch=4, draft_weight=0.3)
        config.draft.update(steps=1, batch=4, anchors=4, text="answers")
        config.draft.model.update(kind="mtp", block=3, window=8, vocabulary=12)
        config.online_draft.batch = 5
        for section in (config.sft, config.draft, config.online_draft):
            section.optimizer.update(name="adamw", learning_rate=1e-3)
        config.rollout.draft_fp8 = True
        config.checkpoint.keep = 9
    if variant == "text":
        config.model.alphabet, config.data.train, config.steps = "", None, 0
        config.model.architecture = dict(
            config.model.architecture,
            vocab_size=288,
            max_positions=16,
            layers=["global_dense", "global_moe"],
            moe=dict(experts=4, top_k=2, width=32),
        )
        config.model.mxfp4 = True
        config.pretrain.update(steps=3, batch=4, length=16, text=("a.txt", "b.jsonl"), weights=(3, 1))
        config.pretrain.optimizer.update(learning_rate=1e-2, warmup=0)
        config.midtrain.update(steps=2, batch=2, length=32, rope_theta=5e4, mtp_weight=0)
        config.checkpoint.keep = 9
    return config
"""
# A user's functions. Two environment variables stop the process at an exact place.
IDEAS = """
import os, pathlib, signal, sys, time

def sevens(completions, trainer_state, **_):
    print("Scoring.")
    assert trainer_state.max_steps > 0, "a schedule would divide by it"
    if os.environ.get("HANG_AFTER") == str(trainer_state.global_step):
        pathlib.Path(os.environ["HANGING"]).touch()
        time.sleep(600)
    texts = [completion[-1]["content"] for completion in completions]
    return [text.count("7") + len(text) / 16 for text in texts]

def kill_before_rename(event, arguments):
    if event == "os.rename" and pathlib.Path(arguments[1]).match(os.environ["KILL_SAVING"]):
        os.kill(os.getpid(), signal.SIGKILL)

if "KILL_SAVING" in os.environ:
    sys.addaudithook(kill_before_rename)
"""
PLAIN, RECIPE = "--config=tiny.py", "--config=tiny.py:recipe"
DRAFTING, TEXT = "--config=tiny.py:drafting", "--config=tiny.py:text"


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str
    compiled: int

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The one line that a refused command ends with."""
        lines = [line for line in self.err.splitlines() if line.startswith("mimo-jax: error: ")]
        assert (self.status, self.out) == (1, "") and lines == self.err.splitlines()[-1:], self.err
        return lines[0]


@contextlib.contextmanager
def compilations(note=lambda: None):
    """Yields a list that gains `note()` whenever JAX needs a new program, even one from the disk's cache."""
    notes = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            notes.append(note())

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield notes
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run(*arguments):
    """One command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        compilations() as compiled,
        pytest.MonkeyPatch.context() as patch,
    ):
        trainers.share(patch)
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue(), len(compiled))


def train(workdir, *flags, config=PLAIN):
    result = run("train", config, f"--workdir={workdir}", *flags)
    assert result.status == 0, result.err
    return result


def write_jsonl(path, rows):
    pathlib.Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_project(folder):
    numbers = [str(number) for number in np.random.default_rng(0).integers(100, 10**6, 11)]
    rows = [{"question": number, "answer": "".join(sorted(number))} for number in numbers]
    (folder / "my data").mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / "my data/train@1.jsonl", rows[:7])
    lines = ["question,answer", *(f"{row['question']},{row['answer']}" for row in rows[7:])]
    (folder / "my data/test.csv").write_text("\n".join(lines))
    (folder / "a.txt").write_text("to be or not to be\n" * 30)
    write_jsonl(folder / "b.jsonl", [{"text": "that is the question " * count} for count in range(1, 9)])
    (folder / "tiny.py").write_text(CONFIG)
    (folder / "ideas.py").write_text(IDEAS)


class Project:
    """The current folder: a user's files, and copies of the shared runs."""

    def __init__(self, shared):
        self._shared = shared

    def plain(self, name="plain"):
        """Two RL steps of one dense layer under AdamW."""
        return self._copy("plain", PLAIN, name)

    def recipe(self, name="recipe"):
        """SFT, a drafter and RL, with experts, MXFP4, Muown and speculation."""
        return self._copy("recipe", RECIPE, name)

    def drafting(self, name="drafting"):
        """One dense layer and MTP, which every stage trains, and which drafts in FP8."""
        return self._copy("drafting", DRAFTING, name)

    def text(self, name="text"):
        """Pre-training with MTP on two texts, then mid-training."""
        return self._copy("text", TEXT, name)

    def compiled_after(self):
        """For each program that `recipe` compiled, the [stage, step] of the last row before it."""
        self._make("recipe", RECIPE)
        return json.loads((self._shared / "recipe.json").read_text())

    def start(self, *arguments, **environment):
        """One command, in a process of its own. Its output goes to `log`."""
        return self.python("-m", "mimo_jax", *arguments, **environment)

    def python(self, *arguments, folder=".", **environment):
        paths = [str(pathlib.Path(file).parents[1]) for file in (mimo_jax.__file__, __file__)]
        paths.append(os.environ.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with open(path := pathlib.Path(folder, "log"), "w") as log:
            command, environment = [sys.executable, *arguments], os.environ | environment
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        process.log = path
        return process

    def _copy(self, run_name, config, name):
        return pathlib.Path(shutil.copytree(self._make(run_name, config), name))

    def _make(self, name, config):
        workdir, done = self._shared / name, self._shared / f"{name}.json"

        def last_row():
            return [[row["stage"], row["step"]] for row in mimo_jax.read_metrics(workdir)[-1:]]

        with filelock.FileLock(self._shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(workdir, ignore_errors=True)
                write_project(folder := self._shared / f"{name} project")
                if name == "recipe":  # See `compiled_after`.
                    trainers.forget()
                with contextlib.chdir(folder), compilations(last_row) as notes:
                    train(workdir, config=config)
                done.write_text(json.dumps([row for note in notes for row in note]))
        return workdir


def leave_plots_blank(monkeypatch):
    """Drawing a report's plots takes longer than a tiny run's steps."""
    monkeypatch.setattr(plots, "draw", lambda wanted: [""] * len(wanted))


@pytest.fixture
def project(request, tmp_path, tmp_path_factory, monkeypatch):
    """pytest-xdist's workers share the runs."""
    if not request.node.get_closest_marker("plots"):
        leave_plots_blank(monkeypatch)
    trainers.share(monkeypatch)
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared runs"
    shared.mkdir(exist_ok=True)
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "cache_folder", lambda: base / "corpora")
    return Project(shared)


def arrays(source, item):
    """The stored arrays of one item of the checkpoint `DIR[@…]`, by name."""
    checkpoint, layout = store.find_checkpoint(str(source)), mesh.sharding(mesh.make_mesh())
    stored = checkpoint.state["items"][item].items()
    like = {name: jax.ShapeDtypeStruct(shape, dtype, sharding=layout) for name, (dtype, *shape) in stored}
    return jax.device_get(checkpoint.restore(item, like))


def state_bits(source):
    checkpoint = store.find_checkpoint(str(source))
    items = checkpoint.state["items"]
    return {f"{item}/{name}": x.tobytes() for item in items for name, x in arrays(source, item).items()}


def timeless_metrics(workdir):
    return [
        {
            key: value
            for key, value in row.items()
            if key != "seconds" and not key.startswith(("time/", "speed/"))
        }
        for row in mimo_jax.read_metrics(workdir)
    ]


def history(workdir):
    """Checks that each dispatched task is closed once or still open. Returns the steps' groups."""
    rows = [row for row in mimo_jax.read_metrics(workdir) if "seconds" in row]
    steps = [mimo_jax.read_rollouts(workdir, row["step"]) for row in rows]
    state = json.loads(pathlib.Path(workdir, f"checkpoints/rl/{len(steps)}/state.json").read_text())
    for name, ledger in state["progress"]["stage"]["ledgers"].items():
        closed = [sample.index for step in steps for sample in step if sample.source == name]
        assert sorted(closed + [position for position, _ in ledger["open"]]) == list(range(ledger["taken"]))
    return steps


def rewound(workdir, place, name="rewound"):
    """A copy, as if it had been killed just before the checkpoint after `place`."""
    saved = store.list_checkpoints(shutil.copytree(workdir, name))
    for checkpoint in saved[checkpoints(name).index(place) + 1 :]:
        shutil.rmtree(checkpoint.folder)
    return name


def checkpoints(workdir):
    return [f"{checkpoint.stage}:{checkpoint.step}" for checkpoint in store.list_checkpoints(workdir)]


def files(folder):
    folder = pathlib.Path(folder)
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _resumed_state(source):
    """Leaves out why it was saved, since a stop saves a step that an unbroken run saves only as its best."""
    state = store.find_checkpoint(source).state
    return state | {"progress": state["progress"] | {"only_as_best": None}}


def assert_same_run(found, expected):
    assert timeless_metrics(found) == timeless_metrics(expected)
    for folder in ("rollouts", "evals", "mopd", "transcripts"):
        assert files(f"{found}/{folder}") == files(f"{expected}/{folder}")
    assert bool(files(f"{found}/rollouts")) == any(place.startswith("rl") for place in checkpoints(expected))
    assert checkpoints(found) == checkpoints(expected)
    for place in checkpoints(expected):
        pair = [f"{workdir}@{place}" for workdir in (found, expected)]
        assert _resumed_state(pair[0]) == _resumed_state(pair[1])
        assert state_bits(pair[0]) == state_bits(pair[1])
