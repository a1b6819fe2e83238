"""SIGTERM and Ctrl-C at each kind of safe point, in this process."""

import itertools
import pathlib
import signal

import pytest
from support import runs

import mimo_jax
from mimo_jax.checkpoint import arrays, store
from mimo_jax.cluster import preemption
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.sampling.replica import Replica
from mimo_jax.training import learner, recipe
from mimo_jax.training.worker import Worker

FLAGS = ["--config.data.eval=my data/test.csv", "--config.eval.every=2", "--config.steps=3"]


@pytest.fixture(autouse=True)
def in_the_foreground():
    """A background job ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def signal_in(patch, owner, name, call, number=signal.SIGTERM):
    function, calls = getattr(owner, name), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == call:
            signal.raise_signal(number)
        return function(*arguments)

    patch.setattr(owner, name, signalling)


@pytest.mark.slow
def test_a_run_that_is_preempted_again_and_again_ends_with_the_bits_of_an_unbroken_one(project):
    flags = [*FLAGS, "--config.checkpoint.every=0", "--config.checkpoint.keep=1"]
    runs.train("unbroken", *flags)
    stops = [
        (Replica, "decode", 1, [], []),  # The first evaluation.
        (Worker, "gradient", 2, ["rl:1"], [0, 1]),  # Between micro-batches.
        (learner.Learner, "evaluate", 1, ["rl:2"], [0, 1, 2]),  # The evaluation is then owed,
        (DeviceModel, "publish", 2, ["rl:2"], [0, 1, 2, 2]),  # and the next start makes it.
    ]
    for owner, name, call, saved, steps in stops:
        with pytest.MonkeyPatch.context() as patch:
            signal_in(patch, owner, name, call)
            assert "Stopped by SIGTERM" in runs.train("run", *flags).err
        assert runs.checkpoints("run") == saved
        assert [row["step"] for row in runs.timeless_metrics("run")] == steps
        owed = saved and store.find_checkpoint("run").state["progress"]["unevaluated"]
        assert bool(owed) == (name == "evaluate")  # Or else a run that ends there would never count as ended.
    runs.train("run", *flags)
    runs.assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_from_python_it_saves_then_raises_and_restores_the_handlers(project, monkeypatch, number, error):
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    config = mimo_jax.load_config("tiny.py", {"checkpoint.every": 0})
    with monkeypatch.context() as patch, pytest.raises(error):
        signal_in(patch, Worker, "apply", 1, number)
        mimo_jax.train(config, "run")
    assert runs.checkpoints("run") == ["rl:1"]
    assert handlers == [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    mimo_jax.train(config, "run")
    runs.assert_same_run("run", project.plain())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe", "text"])
def test_ctrl_c_inside_each_step_of_each_stage_loses_no_finished_step(project, name):
    unbroken, config = getattr(project, name)(), f"--config=tiny.py:{name}"
    for _ in range(sum("seconds" in row for row in mimo_jax.read_metrics(unbroken)) - 1):
        with pytest.MonkeyPatch.context() as patch:
            signal_in(patch, Worker, "gradient", 2, signal.SIGINT)
            result = runs.run("train", config, "--workdir=run", "--config.checkpoint.every=0")
        last = mimo_jax.read_metrics("run")[-1]
        assert result.status == 130 and "Stopped by Ctrl-C" in result.err
        assert not last["step"] or runs.checkpoints("run")[-1] == f"{last['stage']}:{last['step']}"
    runs.train("run", config=config)
    assert runs.timeless_metrics("run") == runs.timeless_metrics(unbroken)
    assert runs.state_bits("run") == runs.state_bits(unbroken)


def test_a_second_ctrl_c_leaves_a_save_and_the_checkpoint_before_is_whole(project, monkeypatch):
    before = runs.state_bits(project.plain())
    monkeypatch.setattr(preemption, "_ECHO_SECONDS", 0)
    signal_in(monkeypatch, Worker, "apply", 1, signal.SIGINT)
    signal_in(monkeypatch, arrays, "write", 2, signal.SIGINT)
    assert runs.run("train", runs.PLAIN, "--workdir=plain", "--config.steps=9").status == 130
    assert runs.checkpoints("plain") == ["rl:1", "rl:2"] and runs.state_bits("plain") == before


def test_ctrl_c_before_the_first_step_leaves_at_once(project, monkeypatch):
    signal_in(monkeypatch, recipe, "prepare", 1, signal.SIGINT)
    assert runs.run("train", runs.PLAIN, "--workdir=run").status == 130
    assert not pathlib.Path("run").exists()


@pytest.mark.parametrize("kind", [mimo_jax.UserError, mimo_jax.InfrastructureError])
def test_an_evaluation_that_fails_costs_no_step(project, monkeypatch, kind):
    def evaluate(stage, feed, models, step, workdir):
        if step:
            raise kind("the reward failed")
        return {"stage": "rl", "step": 0}

    monkeypatch.setattr(learner, "evaluate", evaluate)
    result = runs.run("train", runs.PLAIN, "--workdir=run", *FLAGS, "--config.checkpoint.every=0")
    assert "the reward failed" in result.error and runs.checkpoints("run") == ["rl:2"]
