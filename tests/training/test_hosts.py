"""Two real processes with two devices each. The follower has no data and no reward, and is slow at random."""

import json
import pathlib
import re
import signal

import numpy as np
import pytest
from support import processes, runs

import mimo_jax

# Runs commands one after the other, as a notebook would, so that they share one start and its compiles.
DRIVER = """
import json, os, pathlib, random, signal, sys, time
from support.trainers import SharingTrainer
from mimo_jax.cli import main
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.training import programs
from mimo_jax.training.worker import Worker

def delayed(method):
    def call(*arguments):
        time.sleep(random.choice([0, 0, 0.01, 0.1]))
        return method(*arguments)
    return call

programs.Trainer = SharingTrainer
if "SLOW" in os.environ:
    for owner, names in {Worker: ("gradient", "apply", "save"), DeviceModel: ("publish", "sample")}.items():
        for name in names:
            setattr(owner, name, delayed(getattr(owner, name)))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
main.flags.FLAGS.mark_as_parsed()
for command in json.loads(sys.argv[1]):
    status = main.main(command)
    print("Status", status, flush=True)
sys.exit(status)
"""
REWARD = """
import pathlib, time

def sevens(completions, trainer_state, **_):
    if (hang := pathlib.Path(f"hang at {trainer_state.global_step + 1}")).exists():
        hang.rename("hanging")
        time.sleep(600)
    texts = [completion[-1]["content"] for completion in completions]
    return [text.count("7") + len(text) / 16 for text in texts]
"""
KEYS = [
    "model.architecture.layers=global_dense,window_moe",
    "data.train=my data/train@1.jsonl",
    "data.eval=my data/train@1.jsonl",
    "eval.limit=1",
    "eval.n=1",
    "reward=leader.py:sevens",
    "sft.steps=0",
    "draft.steps=0",
    "steps=4",
    "rollout.prompts=4",
    "rollout.group_size=4",
    "micro_batch.rows=1",
    "micro_batch.tokens=48",
    "checkpoint.every=0",
]
NANO = ["--config=nano:smoke", *(f"--config.{key}" for key in KEYS)]
# The trainer's experts, and the sampler's, lie across the two processes. Each process has one of the
# sampler's two lanes, and an evaluation's one prompt goes to the first: the follower's lane has none.
FIRST = [
    f"--config.{key}=2"
    for key in ("mesh.expert", "mesh.context", "rollout.mesh.expert", "rollout.mesh.tensor")
]
SECOND = ["--config.mesh.fsdp=2", "--config.memory.offload_optimizer"]


def launch(project, *commands, devices, **environment):
    """The leader starts in the project's folder, and the follower in an empty one."""
    port, started = processes.free_port(), []
    pathlib.Path("empty").mkdir(exist_ok=True)
    for process, own in enumerate(({}, {"folder": "empty", "SLOW": "1"})):
        joining = [f"--coordinator=127.0.0.1:{port}", "--processes=2", f"--process_id={process}"]
        script = ["-c", DRIVER, json.dumps([[*commands[0], *joining], *commands[1:]])]
        started.append(project.python(*script, JAX_NUM_CPU_DEVICES=str(devices), **own, **environment))
    return processes.ended(*started)


def await_reward(step, *pair):
    pathlib.Path(f"hang at {step}").touch()
    processes.wait_for(pathlib.Path("hanging").exists, *pair)
    pathlib.Path("hanging").unlink()


def completions(workdir, step):
    return [s.text for sample in mimo_jax.read_rollouts(workdir, step) for s in sample.sequences]


@pytest.mark.cpu
@pytest.mark.slow
def test_two_processes_train_nano_through_a_preemption_and_a_loss_and_on_another_mesh(project):
    pathlib.Path("leader.py").write_text(REWARD)
    train = ["train", *NANO, "--workdir=run"]
    mistakes = [train, [*train, *FIRST, "--config.reward=missing.py:reward"]]
    with launch(project, *mistakes, *[[*train, *FIRST]] * 3, devices=2) as (leader, follower):
        await_reward(2, leader, follower)
        follower.send_signal(signal.SIGINT)
        await_reward(3, leader, follower)
        follower.send_signal(signal.SIGTERM)
        await_reward(3, leader, follower)
        follower.kill()
        assert leader.wait(60) == 1
    said, heard = leader.log.read_text(), follower.log.read_text()
    for log in (said, heard):
        assert [line.split()[1] for line in log.splitlines() if "Status" in line] == ["1", "1", "130", "0"]
        assert "Traceback" not in log
    assert "process 0 stopped: mesh has 1 of the 4 devices" in heard and "missing.py" in heard
    assert "Stopped by SIGTERM" in said and "run@rl:2\n" in said.partition("Resuming from")[2]
    assert said.splitlines()[-1].startswith("mimo-jax: error: process 1 was lost")
    assert "Stopped by Ctrl-C" in said and runs.checkpoints("run") == ["rl:1", "rl:2"]
    assert len(list(pathlib.Path("run/checkpoints/rl/2/optimizer").glob("ocdbt.process_*"))) == 2

    assert "run@rl:2" in runs.train("run", *NANO[1:], config=NANO[0]).err  # One process, and one device.
    runs.train("alone", *NANO[1:], config=NANO[0])
    for row, alone in zip(runs.timeless_metrics("run"), runs.timeless_metrics("alone"), strict=True):
        if "eval/pass_rate" in row:
            assert row == alone
            continue
        assert completions("run", row["step"]) == completions("alone", alone["step"])
        assert row["logprob_gap"] < 1e-4 and row["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3)
    weights = runs.arrays("alone", "policy")
    for name, found in runs.arrays("run", "policy").items():
        np.testing.assert_allclose(found, weights[name], atol=2e-5, err_msg=name)

    # Two processes read what one wrote, keep the optimizer in host memory, and write it again.
    with launch(project, ["train", *NANO, *SECOND, "--from=run", "--workdir=fork"], devices=1) as pair:
        assert [process.wait(600) for process in pair] == [0, 0], pair[0].log.read_text()
    assert runs.state_bits("fork") == runs.state_bits("run")


FROM_PYTHON = """
import sys
import mimo_jax

mimo_jax.connect(sys.argv[1], 2, int(sys.argv[2]))
from mimo_jax.report import plots
from mimo_jax.training import programs
from support.trainers import SharingTrainer

programs.Trainer, plots.draw = SharingTrainer, lambda wanted: [""] * len(wanted)
config = mimo_jax.load_config("tiny.py", {"mesh.fsdp": 2, "steps": 3, "checkpoint.every": 0})

def stop(row):
    raise mimo_jax.StopTraining

print("Outcome:", len(mimo_jax.train(config, "run", callbacks=[stop])))
try:
    mimo_jax.train(config, "run", callbacks=[lambda row: 1 / 0])
except Exception as error:
    print("Outcome:", error)
mimo_jax.train(config, "run", callbacks=[lambda row: print("Outcome: step", row["step"])])
with mimo_jax.open_run(config, "own") as run:
    while run and run.step < 3:
        run.gradient(groups := run.advantage(run.reward(run.sample(3))))
        run.update()
        run.publish()
        run.end_step(groups)
    print("Outcome:", run and run.step)
"""


@pytest.mark.cpu
@pytest.mark.slow
def test_only_the_leader_calls_callbacks_and_runs_a_loop_of_ones_own(project):
    script = ["-c", FROM_PYTHON, f"127.0.0.1:{processes.free_port()}"]
    runs.write_project(pathlib.Path("other"))
    places = enumerate((".", "other"))
    started = [
        project.python(*script, str(i), folder=folder, JAX_NUM_CPU_DEVICES="1") for i, folder in places
    ]
    with processes.ended(*started) as pair:
        assert [process.wait(600) for process in pair] == [0, 0], pair[0].log.read_text()
    said, heard = (re.findall("Outcome: (.*)", process.log.read_text()) for process in pair)
    assert said == ["1", "division by zero", "step 3", "3"]
    assert heard == ["0", "process 0 stopped: ZeroDivisionError: division by zero", "None"]
    assert runs.state_bits("own") == runs.state_bits("run")
