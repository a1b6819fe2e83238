"""Whole runs that are asynchronous or mixed."""

import json
import os
import pathlib
import shutil
import signal
import threading

import numpy as np
import pytest
from support import processes, runs
from support.runs import history
from support.sandboxes import sandboxes  # noqa: F401

import mimo_jax
from mimo_jax.cluster import preemption
from mimo_jax.errors import UserError
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.statistics import load_statistics
from mimo_jax.training.worker import Worker

ASYNC = ["--config.rollout.staleness=2", "--config.rollout.slots=8"]
TWO = ["--config.sources.a.share=2", "--config.sources.b.staleness=0"]
WORLD = '''
import contextlib, os, pathlib, time
import mimo_jax

if "MARK" in os.environ:  # The run to be killed. On SIGTERM it waits so long for a grader that hangs.
    from mimo_jax.agents import threads
    threads._GRACE_SECONDS = 1.0

class Boxed(mimo_jax.Environment):
    """Once "hang" exists, each episode starts a process that outlasts the test."""

    @contextlib.contextmanager
    def start(self, task):
        with self.sandboxes(mimo_jax.SandboxSpec()) as sandbox:
            def grade(answer):
                if os.path.exists("hang"):
                    sandbox.start(f"sleep {os.environ['MARK']}", 600)
                    pathlib.Path("hanging").touch()
                    time.sleep(600)
                return len(answer)
            yield mimo_jax.Episode(grade)

class Failing(mimo_jax.Environment):
    calls = 0

    @contextlib.contextmanager
    def start(self, task):
        def grade(answer):
            Failing.calls += 1
            if Failing.calls > 12 and Failing.calls % 4:
                raise mimo_jax.InfrastructureError("the judge is down")
            return Failing.calls
        yield mimo_jax.Episode(grade)

class Down(mimo_jax.Environment):
    """Only its first episode works, which is the run's trial."""

    calls = 0

    @contextlib.contextmanager
    def start(self, task):
        Down.calls += 1
        if Down.calls > 1:
            raise mimo_jax.InfrastructureError("the judge is down")
        yield mimo_jax.Episode(len)

def talk(messages, base_url, api_key):
    import openai

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(3):
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "1"}]
    return len(str(messages))
'''
AGENT = ["--config.reward=number", "--config.rollout.max_prompt_tokens=26"]


def trained_turns(step):
    return [t for sample in step if sample.rejection is None for s in sample.sequences for t in s.generated]


@pytest.mark.slow
def test_a_mixture_keeps_its_shares_and_limits_and_goes_on_from_a_checkpoint(project):
    for steps in (3, 6):
        runs.train("run", *ASYNC, *TWO, f"--config.steps={steps}")
    rows, steps = mimo_jax.read_metrics("run"), history("run")
    for version, (row, step) in enumerate(zip(rows, steps, strict=True)):
        assert sorted(sample.source for sample in step if sample.rejection is None) == ["a", "a", "b"]
        ages = version - np.concatenate([turn.versions for turn in trained_turns(step)])
        assert (row["staleness/mean"], row["staleness/max"]) == (pytest.approx(ages.mean()), ages.max())
        assert ages.max() <= 2 and row["source/b/staleness"] == 0
        assert row["source/a/share"] == pytest.approx(2 / 3) and row["logprob_gap_max"] < 1e-4
    # Stale tokens keep the probabilities that they were sampled with, which the weights have left behind.
    assert max(row.get("logprob_gap_stale", 0) for row in rows) > 1e-3
    assert json.loads(pathlib.Path("run/config.json").read_text())["restarts"] == [{"stage": "rl", "step": 3}]
    assert "--source" in runs.run("eval", "--model=run", "--data=my data/test.csv").error
    evaluated = runs.run("eval", "--model=run", "--data=my data/test.csv", runs.PLAIN, *TWO, "--source=a")
    assert evaluated.rows[0]["tasks"] == 4


@pytest.mark.slow
def test_a_paused_rollout_goes_on_with_its_records_and_its_budget(project):
    """No token is a stop, so a rollout takes two ticks, and the second may come after an update."""
    keys = ["model.architecture.vocab_size=4000", "rollout.max_new_tokens=24", "rollout.slots=6"]
    flags = [f"--config.{key}" for key in (*keys, "rollout.filter=none")]
    for steps in (4, 16, 48):  # Whether an update falls between two ticks is up to the threads.
        runs.train("run", *ASYNC, *flags, f"--config.steps={steps}")
        turns = [turn for step in history("run") for turn in trained_turns(step)]
        if paused := [turn for turn in turns if len(set(turn.versions)) > 1]:
            break
    assert paused and all((np.diff(turn.versions) >= 0).all() for turn in paused)
    assert max(len(turn.tokens) for turn in paused) == 24
    assert all(len(t.tokens) == len(t.logprobs) == len(t.versions) == len(t.candidates.sizes) for t in turns)
    assert max(row["logprob_gap_max"] for row in mimo_jax.read_metrics("run")) < 1e-4


def test_stored_groups_stand_in_for_the_first_batchs(project):
    first = mimo_jax.read_rollouts(project.plain(), 1)
    runs.train("run", *ASYNC, "--config.mixer.replay=plain", "--config.steps=1")
    (row,), (step,) = mimo_jax.read_metrics("run"), history("run")
    assert row["groups/replayed"] == 3 and row["speed/rollout_tokens_per_second"] >= 0
    assert [t.tokens.tolist() for t in trained_turns(step)] == [
        t.tokens.tolist() for t in trained_turns(first)
    ]
    assert row["grad_norm"] == pytest.approx(mimo_jax.read_metrics("plain")[0]["grad_norm"], rel=1e-5)
    other = ["--workdir=other", *ASYNC, "--config.mixer.replay=plain", "--config.rollout.group_size=2"]
    assert "no group of plain fits" in runs.run("train", runs.PLAIN, *other).error


@pytest.mark.slow
def test_groups_that_had_ended_are_recovered_with_the_checkpoint(project):
    flags = ["--config.rollout.staleness=2", "--config.rollout.filter=none", "--config.checkpoint.keep=9"]
    runs.train("run", *flags, "--config.steps=4")
    step = next(int(path.parent.name) for path in pathlib.Path("run").glob("checkpoints/rl/*/rollouts"))
    for later in range(step + 1, 5):
        shutil.rmtree(f"run/checkpoints/rl/{later}")
    held = {sample.index: sample for sample in mimo_jax.read_rollouts(f"run/checkpoints/rl/{step}", 0)}
    runs.train("run", *flags, f"--config.steps={step + 1}")
    again = [sample for sample in history("run")[-1] if sample.index in held]
    assert 0 < mimo_jax.read_metrics("run")[-1]["groups/replayed"] <= len(again)
    assert any(s.version == held[s.index].version < step for s in again)


@pytest.mark.slow
def test_a_sampler_on_devices_of_its_own_samples_the_same_and_during_updates(project, monkeypatch):
    apart = ["--config.rollout.devices=2", "--config.mesh.fsdp=2"]
    runs.train("apart", *apart)
    for found, expected in zip(history("apart"), history(project.plain()), strict=True):
        assert [t.tokens.tolist() for t in trained_turns(found)] == [
            t.tokens.tolist() for t in trained_turns(expected)
        ]

    sampled, during, sample, gradient = threading.Event(), [], DeviceModel.sample, Worker.gradient

    def watched_sample(worker, *call):
        sampled.set()
        return sample(worker, *call)

    def watched_gradient(worker, *arguments):
        sampled.clear()
        during.append(any(during) or sampled.wait(5))
        return gradient(worker, *arguments)

    monkeypatch.setattr(DeviceModel, "sample", watched_sample)
    monkeypatch.setattr(Worker, "gradient", watched_gradient)
    runs.train("at once", *apart, *ASYNC, "--config.steps=5")
    rows = mimo_jax.read_metrics("at once")
    assert any(during) and len(history("at once")) == 5
    assert 1 <= max(row["staleness/max"] for row in rows) <= 2
    assert max(row["logprob_gap_max"] for row in rows) < 1e-4


def test_when_failures_dominate_the_run_stops_with_their_cause(project):
    pathlib.Path("world.py").write_text(WORLD)
    flags = ["--config.env.name=world.py:Failing", "--config.steps=9", "--config.rollout.patience=2"]
    error = runs.run("train", runs.PLAIN, "--workdir=run", *AGENT, *flags).error
    assert "most rollouts have failed in 2 steps in a row" in error and "the judge is down" in error
    ratios = [row["failure_ratio"] for row in mimo_jax.read_metrics("run")]
    assert ratios[0] < 0.5 and ratios[1:] == [0.75, 0.75]


@pytest.mark.slow
@pytest.mark.parametrize(("starved", "saved"), [("short", "rl:3"), ("stop", None)])
def test_a_large_source_that_always_fails_stops_the_run_with_its_cause(project, starved, saved):
    pathlib.Path("world.py").write_text(WORLD)
    keys = ["sources.a.share=2", "sources.a.env.name=world.py:Down", "sources.a.reward=number", "steps=20"]
    keys += [
        "sources.b.staleness=0",
        "rollout.patience=3",
        f"mixer.starved={starved}",
        "rollout.max_rounds=1",
    ]
    flags = [*ASYNC, AGENT[1], *(f"--config.{key}" for key in keys)]
    assert "the judge is down" in runs.run("train", runs.PLAIN, "--workdir=run", *flags).error
    assert runs.checkpoints("run")[-1:] == [saved] * bool(saved)


def test_a_run_that_its_rollouts_stop_keeps_the_steps_that_it_took(project):
    pathlib.Path("third_step.py").write_text(
        "from ideas import sevens\n"
        "def reward(**given):\n"
        "    return sevens(**given) if given['trainer_state'].global_step < 2 else 1 / 0\n"
    )
    flags = ["--config.reward=third_step.py:reward", "--config.steps=9", "--config.checkpoint.every=0"]
    assert "ZeroDivisionError" in runs.run("train", runs.PLAIN, "--workdir=run", *flags).error
    assert runs.checkpoints("run") == ["rl:2"] and len(history("run")) == 2
    assert runs.state_bits("run") == runs.state_bits(project.plain())


@pytest.mark.slow
def test_sigterm_during_an_update_beside_sampling_saves_that_update_with_its_step(project, monkeypatch):
    apply, applied, noticed = Worker.apply, [], threading.Event()

    def signalling(worker, *arguments):
        applied.append(1)
        if len(applied) == 2:
            signal.raise_signal(signal.SIGTERM)
            noticed.set()
        return apply(worker, *arguments)

    def sampling(sampler, until, idle, drive=GroupSampler._drive):
        if len(applied) == 1 and threading.current_thread() is not threading.main_thread():
            assert noticed.wait(60)
            preemption.check()
        drive(sampler, until, idle)

    monkeypatch.setattr(Worker, "apply", signalling)
    monkeypatch.setattr(GroupSampler, "_drive", sampling)
    keys = ["rollout.devices=1", "rollout.filter=none", "steps=5", "checkpoint.every=0"]
    runs.train("run", *(f"--config.{key}" for key in keys))
    counts = {int(x) for name, x in runs.arrays("run", "optimizer").items() if "count" in name}
    assert runs.checkpoints("run") == ["rl:2"] and counts == {2}


@pytest.mark.usefixtures("sandboxes")
@pytest.mark.parametrize(
    "backend",
    [pytest.param("embedded", marks=pytest.mark.slow), pytest.param("ray", marks=pytest.mark.oracle)],
)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_after_a_kill_each_task_is_closed_once_and_no_sandbox_is_left(project, how, backend):
    pathlib.Path("world.py").write_text(WORLD)
    flags, mark = [*AGENT, *ASYNC, "--config.env.name=world.py:Boxed"], f"500.{os.getpid()}"
    command = [
        "train",
        runs.PLAIN,
        "--workdir=run",
        *flags,
        "--config.steps=999",
        "--config.checkpoint.every=2",
        f"--config.pool.backend={backend}",
        "--config.pool.actors=1",
    ]
    with processes.ended(project.start(*command, MARK=mark)) as (process,):
        processes.wait_for(pathlib.Path("run/rollouts/000003.jsonl").exists, process)
        pathlib.Path("hang").touch()
        processes.wait_for(lambda: processes.sleeping(mark), process)
        process.send_signal(how)
        assert process.wait(120) == (0 if how == signal.SIGTERM else -how), process.log.read_text()
    processes.wait_for(lambda: not processes.running("environ", f"MARK={mark}"), seconds=60)  # Ray's.
    processes.wait_for(lambda: not processes.sleeping(mark), seconds=30)
    pathlib.Path("hang").unlink()
    saved = int(runs.checkpoints("run")[-1].partition(":")[2])
    state = json.loads(pathlib.Path(f"run/checkpoints/rl/{saved}/state.json").read_text())
    runs.train("run", *flags, f"--config.steps={saved + 3}")
    in_flight = {position for position, _ in state["progress"]["stage"]["ledgers"]["main"]["open"]}
    assert in_flight and in_flight <= {sample.index for step in history("run")[saved:] for sample in step}


@pytest.mark.cpu
@pytest.mark.slow
def test_two_processes_train_a_task_of_several_turns_through_one_endpoint(project):
    pathlib.Path("world.py").write_text(WORLD)
    flags = [*AGENT, *ASYNC, "--config.agent.function=world.py:talk", "--config.rollout.max_new_tokens=4"]
    config = f"--config={os.path.abspath('tiny.py')}"
    command = ["train", config, "--workdir=run", *flags, "--config.steps=3", "--config.mesh.data=2"]
    joining = [f"--coordinator=127.0.0.1:{processes.free_port()}", "--processes=2"]
    pair = [
        project.python(
            "-m", "mimo_jax", *command, *joining, f"--process_id={i}", folder=folder, JAX_NUM_CPU_DEVICES="1"
        )
        for i, folder in enumerate((".", "my data"))
    ]
    with processes.ended(*pair):
        assert [process.wait(600) for process in pair] == [0, 0], pair[0].log.read_text()
    assert len(history("run")) == 3
    for row in mimo_jax.read_metrics("run"):
        assert row["agent/turns"] == 3 and row["failure_ratio"] == 0 and row["logprob_gap_max"] < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_the_mixed_config_runs_its_five_domains_with_grading_and_penalties(project):
    quick = ["model.architecture.layers=window_moe", "sft.optimizer.name=adamw", "optimizer.name=adamw"]
    runs.train("run", *(f"--config.{key}" for key in quick), config="--config=mixed:smoke")
    rows = [row for row in mimo_jax.read_metrics("run") if row["stage"] == "rl"]
    steps, evaluation = [row for row in rows if "seconds" in row], rows[-1]
    assert len({key for key in evaluation if key.startswith("eval/source/") and "pass_rate" in key}) == 5
    assert evaluation["eval/failure_ratio"] == 0 and len(steps) == 2
    for row in steps:
        assert row["failure_ratio"] == 0 and row["source/code/share"] == pytest.approx(0.68, abs=1 / 8)
        assert {"grading/hack_share", "penalty/alpha", "experts/load_cv"} <= row.keys()


def test_a_source_starts_from_the_top_level_keys_and_flags_reach_both():
    keys = {"agent.max_turns": "7", "rollout.staleness": "3", "sources.code.agent.seconds": "5"}
    mixture = mimo_jax.load_config("mixed", keys | {"sources.crash": "None"}).mixture
    assert list(mixture) == ["code", "following", "general", "visual"]
    assert {(s.agent.max_turns, s.staleness) for s in mixture.values()} == {(7, 3)}
    assert [s.agent.seconds for s in mixture.values()] == [5, 1800, 1800, 1800]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sources.a.share": "0"}, "sources.a.share must be above 0"),
        ({"sources.a.stalenes": "1"}, "did you mean 'sources.a.staleness'"),
        ({"sources.a/b.share": "1"}, "use letters, digits"),
        ({"sources.a": "None"}, "sources are all None"),
        ({"sources.a.data.train": "None"}, "--config.sources.a.data.train=FILE"),
        ({"sources.a.data.train": "missing.jsonl"}, "sources.a: .*missing.jsonl"),
        ({"rollout.staleness": "-1"}, "rollout.staleness must be at least 0"),
        ({"mixer.replay": "missing"}, "mixer.replay: missing has no rollouts"),
        ({"rollout.devices": "99"}, "leaves the trainer none"),
    ],
)
def test_mistakes_name_their_source(keys, message):
    with pytest.raises(UserError, match=message):
        mimo_jax.dry_run(mimo_jax.load_config("nano", {"data.train": "generated:sort:test"} | keys))


def test_expert_loads():
    expected = {"load_cv": 0.935414, "peak_load": 2.5, "least_load": 0, "cold_share": 0.25}
    assert load_statistics(np.array([[10, 4, 2, 0], [0, 1, 2, 5]])) == pytest.approx(expected)
