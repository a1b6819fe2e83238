"""SIGTERM at each kind of safe point, in this process."""

import itertools
import signal

import pytest
from support import runs

from mimo_jax.checkpoint import store
from mimo_jax.sampling.replica import Replica
from mimo_jax.training import loop
from mimo_jax.training.worker import Worker

FLAGS = ["--config.data.eval=my data/test.csv", "--config.eval.every=2", "--config.steps=3"]


def signal_in(patch, owner, name, call):
    function, calls = getattr(owner, name), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return function(*arguments)

    patch.setattr(owner, name, signalling)


@pytest.mark.slow
def test_a_run_that_is_preempted_again_and_again_ends_with_the_bits_of_an_unbroken_one(project):
    flags = [*FLAGS, "--config.checkpoint.every=0", "--config.checkpoint.keep=1"]
    runs.train("unbroken", *flags)
    stops = [
        (Replica, "decode", 1, [], []),  # The first evaluation.
        (Worker, "gradient", 2, ["rl:1"], [0, 1]),  # Between micro-batches.
        (loop.Loop, "evaluate", 1, ["rl:2"], [0, 1, 2]),  # The evaluation is then owed,
        (Worker, "publish", 2, ["rl:2"], [0, 1, 2, 2]),  # and the next start makes it.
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
