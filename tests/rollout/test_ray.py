"""The Harness Pool and the Payload Porter on a real Ray cluster, beside the embedded back end."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import importlib.util
import ipaddress
import os
import pathlib
import pickle
import signal
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from support import processes, runs
from support.agents import ScriptedEngine
from support.chats import chat_tokenizer
from support.media import ENCODERS, image_part, noise, png
from support.runs import project  # noqa: F401
from support.sandboxes import sandboxes  # noqa: F401
from support.seeing import gallery, look, seeing_tokenizer

import mimo_jax
from experiments import pool_arms
from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.packing import BatchShape, HeldExamples
from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import UserError
from mimo_jax.losses.policy import policy_examples
from mimo_jax.report.rollouts import write_rollouts
from mimo_jax.rl.advantages import group_centered, informative
from mimo_jax.rl.types import Context, Sample, Segment, Sequence, Task
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.pools import on_ray, transport
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.rollout.pools.on_ray.cluster import connected, worker_options
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.requests import Sampling

pytestmark = [pytest.mark.oracle, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

WORLD = '''
import contextlib, os, pathlib, time
import mimo_jax

class World(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        row = task.columns

        def wait() -> str:
            """Waits."""
            pathlib.Path(f"waiting {row.get('name')} {os.getpid()}").touch()
            if "mark" in row:
                self.sandboxes(mimo_jax.SandboxSpec()).__enter__().start(f"sleep {row['mark']}", 600)
            if "mistake" in row:
                raise mimo_jax.UserError(row["mistake"])
            time.sleep(row.get("delay", 0))
            return "ok"

        def grade(answer):
            return mimo_jax.Verdict(len(answer), reasons=("why",))

        try:
            yield mimo_jax.Episode(grade, [mimo_jax.tool(wait)])
        finally:
            pathlib.Path(f"closed {row.get('name')}").touch()

def length(completions, **_):
    return [len(completion[-1]["content"]) for completion in completions]

def fatal(completions, trainer_state, **_):
    if trainer_state.global_step == 1 and not os.path.exists("died"):
        pathlib.Path("died").touch()
        os._exit(1)
    return list(range(len(completions)))
'''
# A reward that has the actor mark each completion, which only a payload holds. Any process that then reads
# the payload from the store adds a character to that completion's file.
COUNTING = """
import os, tempfile
import ray
from mimo_jax.rollout import rewards

class Counted(str):
    def __reduce__(self):
        file, path = tempfile.mkstemp(".reads", dir=os.getcwd())
        os.close(file)
        return eval, (f"__import__('os').truncate({path!r}, __import__('os').path.getsize({path!r}) + 1)"
                      f" or {str(self)!r}",)

if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
    plain = rewards.completion_text
    rewards.completion_text = lambda *given: Counted(plain(*given))

def first_group_ties(completions, **_):
    return [max(place, 4) if len(completions) > 4 else place for place in range(len(completions))]
"""
AGENT = AgentConfig(harnesses=("silent+xml",))
RAY = PoolConfig("ray", actors=1)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    # Each test's plug-ins lengthen the import path, for which Ray would start new workers. Packers load none.
    options = worker_options()
    with connected(None), mock.patch(f"{on_ray.__name__}.payloads.worker_options", return_value=options):
        yield


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "world.py").write_text(WORLD)
    return SourceConfig(env=EnvConfig("world.py:World"), agent=AGENT)


def script(text, member):
    if "wait()" in text and text.count("<|assistant|>") == 1:
        return "<tool_call><function=wait></function></tool_call>"
    return "ab" * (len(text) % 7) + "c" * 9 * member


def sampler_of(pool, **configs):
    tokenizer = chat_tokenizer()
    sources = {name: Source(name, config) for name, config in configs.items()}
    return contextlib.closing(GroupSampler(ScriptedEngine(tokenizer, script, 1000), tokenizer, sources, pool))


def lot(source, *rows, n=2):
    tasks = (
        Task(({"role": "user", "content": "Go" * i},), None, row, f"row {i}") for i, row in enumerate(rows)
    )
    prompts = [(i, Prompt(task, 5 + np.arange(3 + i))) for i, task in enumerate(tasks)]
    return Lot(source, prompts, n, Sampling(100, top_p=0.9), (0,))


def pids(name):
    return {int(path.name.split()[-1]) for path in pathlib.Path().glob(f"waiting {name} *")}


def test_both_back_ends_give_the_same_rollouts_and_batches(world, monkeypatch):
    from mimo_jax.rollout.pools.on_ray import payloads

    sources = {"a": world, "b": SourceConfig(reward="world.py:length", pool="other")}
    shapes = [
        BatchShape(2, 512, 256, 128, True, 2),
        BatchShape(1, 320, 320, 128, False),
        BatchShape(2, 1024, 1024, 128, False, 8, True, 4),
    ]
    results, fetched, call = {}, [], payloads.call

    def watched(function, samples, **options):
        if getattr(function, "func", function).__name__ == "pack_window":
            fetched.append(sum(s.payload is not None for sample in samples for s in sample.sequences))
        return call(function, samples, **options)

    monkeypatch.setattr(payloads, "call", watched)
    for backend in ("embedded", "ray"):
        with sampler_of(PoolConfig(backend, actors=3, shares={"default": 2}), **sources) as sampler:
            rows = [{"name": "a", "delay": 0.2}] * 6
            samples, pool = sampler([lot("a", *rows, n=3), lot("b", {}, {}, n=3)]), sampler.pool
            samples = [
                assign_advantages(each, informative, group_centered, world.grading) for each in samples
            ]
            pool.call(functools.partial(write_rollouts, os.path.abspath(backend), 1), samples)
            write_rollouts(f"{backend} whole", 1, pool.whole(samples))
            samples[1:2] = pool.whole(samples[1:2])  # As a replayed group is.
            make = functools.partial(policy_examples, token_weights=np.arange(8.0), version=0)
            examples, batches = pool.examples(make, samples, routes=True), []
            for shape in shapes:
                fetched.clear()
                batches.append(list(examples.pack(shape)))
            results[backend] = batches, examples.lengths, examples.targets
    jax.tree.map(np.testing.assert_array_equal, *results.values())
    assert all(batch.values["advantages"].any() for batch in batches[-1])
    assert runs.files("embedded") == runs.files("ray") == runs.files("ray whole") != {}
    hollow = [s for sample in samples[2:] for s in sample.sequences]
    assert not any(s.contexts or s.text or s.reasons for s in hollow) and not samples[0].prompt
    assert len(pids("a") - {os.getpid()}) == 2
    # A packer fetches one payload for each context that reaches into its window.
    windows = np.concatenate([batch.layout.positions for batch in batches[-1]]).reshape(-1, 256)
    touching = np.sum(windows == 0, axis=1) + (windows[:, 0] > 0)
    assert len(fetched) == np.count_nonzero(touching) and (fetched <= touching[touching > 0]).all()


@pytest.mark.usefixtures("sandboxes")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_actor_fails_its_rollouts_and_is_replaced(world, how):
    mark = f"500.{os.getpid()}"
    with sampler_of(dataclasses.replace(RAY, silent_seconds=4), a=world) as sampler:
        before, pool = sampler([lot("a", {"name": "before"})]), sampler.pool

        async def lost():
            work = asyncio.ensure_future(pool.run(lot("a", {"mark": mark, "delay": 600}), lambda: None))
            await asyncio.to_thread(processes.wait_for, lambda: processes.sleeping(mark))
            os.kill(*pids("before"), how)
            return await work

        (sample,) = sampler.drive(lost())
        assert [(s.reward, s.failure) for s in sample.sequences] == [
            (None, "the actor default/0 was lost")
        ] * 2
        processes.wait_for(lambda: not processes.sleeping(mark), seconds=30)
        after = sampler([lot("a", {"name": "after"})])
        assert pids("after") != pids("before") and sampler.call(pool.usage())["pool/restarts"] == 1
        texts = [[s.text for s in each.sequences] for each in pool.whole(before + after)]
        assert texts[0] == texts[1] and all(texts[0])


def test_cancelled_rollouts_are_cleaned_up_and_mistakes_are_raised_as_they_were(world):
    with sampler_of(RAY, a=world) as sampler:

        def started(name):
            work = sampler.aside.start(sampler.pool.run(lot("a", {"name": name, "delay": 600}), lambda: None))
            sampler.drive(asyncio.to_thread(processes.wait_for, lambda: pids(name)))
            return work

        started("expired").cancel()
        processes.wait_for(pathlib.Path("closed expired").exists, seconds=60)
        with pytest.raises(UserError, match=r"^mend it$"):
            sampler([lot("a", {"mistake": "mend it"})])
        left = started("left")
    assert pathlib.Path("closed left").exists() and left.cancelled()


def test_a_config_that_an_actor_cannot_load_is_refused(world):
    with sampler_of(RAY, a=world) as sampler, pytest.raises(UserError, match="no such file"):
        os.remove("world.py")
        sampler([lot("a", {})])


def test_hundreds_of_rollouts_run_at_once_on_two_actors(tmp_path):
    found = pool_arms.run_arm("", dataclasses.asdict(pool_arms.Job("ray", 400, 2, 64)), tmp_path)
    assert (found["at_once"], found["failed"], found["by_process"]) == (400, 0, [200, 200])


@pytest.mark.parametrize("routes", [True, False])
def test_rows_that_are_planned_without_payloads_are_those_of_the_examples(routes):
    from mimo_jax.rollout.pools.on_ray.packers import StoredExamples

    rng = np.random.default_rng(0)

    def context():
        segments = []
        for length in rng.integers(1, 4, rng.integers(1, 3)):
            tokens = rng.integers(2, size=length)
            segments += [Segment(np.arange(3)), Segment(tokens, True, -1.0 * tokens, versions=0 * tokens)]
        chosen = rng.random((sum(len(segment.tokens) for segment in segments), 2, 1)) < 0.1
        return Context(tuple(segments), chosen.astype(np.int16))

    def sequence():
        whole = Sequence(tuple(context() for _ in range(rng.integers(3))), "")
        turns = tuple(dataclasses.replace(turn, masked=rng.random() < 0.4) for turn in whole.turns)
        return dataclasses.replace(whole, turns=turns, failure="lost" if rng.random() < 0.2 else None)

    task = Task("Go", None, {}, "row")
    samples = [Sample(index, task, "", tuple(sequence() for _ in range(6))) for index in range(4)]
    make = functools.partial(policy_examples, token_weights=np.ones(4), version=0, routes=routes)
    held = [example for group, sample in enumerate(samples) for example in make(sample, group)]
    results, shape = [], BatchShape(2, 32, 32, 8, True)
    for examples in (StoredExamples(make, samples, routes), HeldExamples(held)):
        results.append((list(examples.pack(shape)), examples.lengths, examples.targets))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_a_run_on_ray_is_the_embedded_run(project):  # noqa: F811
    runs.train("run", "--config.pool.backend=ray", "--config.pool.actors=1")
    rows = runs.timeless_metrics("run")
    assert [row.pop("pool/restarts") for row in rows] == [0, 0] and rows == runs.timeless_metrics(
        project.plain()
    )
    assert runs.files("run/rollouts") == runs.files("plain/rollouts")
    assert runs.state_bits("run") == runs.state_bits("plain")


def test_a_payload_is_read_once_for_the_trainer_and_once_for_the_disk(project):  # noqa: F811
    pathlib.Path("counting.py").write_text(COUNTING)
    keys = ["pool.backend=ray", "pool.actors=1", "reward=counting.py:first_group_ties"]
    experts = '["global_moe"], moe=dict(experts=4, top_k=2, width=32)'
    pathlib.Path("moe.py").write_text(runs.CONFIG.replace('["global_dense"]', experts))
    runs.train("run", *(f"--config.{key}" for key in keys), config="--config=moe.py")
    assert all(row["experts/load_cv"] > 0 for row in mimo_jax.read_metrics("run"))
    samples = [sample for step in runs.history("run") for sample in step]
    expected = sorted(1 if sample.rejection else 2 for sample in samples for _ in sample.sequences)
    assert sorted(path.stat().st_size for path in pathlib.Path().glob("*.reads")) == expected
    assert set(expected) == {1, 2}


def test_a_run_goes_on_when_its_actor_dies(project, world):  # noqa: F811
    keys = ["pool.backend=ray", "pool.actors=1", "reward=world.py:fatal", "rollout.staleness=1", "steps=4"]
    runs.train("run", *(f"--config.{key}" for key in keys))
    rows, steps = mimo_jax.read_metrics("run"), runs.history("run")
    assert sum(row["pool/restarts"] for row in rows) == 1 and max(row["failure_ratio"] for row in rows) > 0
    outcomes = collections.Counter(
        (s.sequences[0].failure, s.rejection is None) for step in steps for s in step if s.sequences
    )
    assert outcomes[None, True] == 12 and not outcomes["the actor default/0 was lost", True]


def test_the_cluster_listens_on_loopback_and_runs_no_server_that_asks_the_cloud():
    import ray

    session = ray._private.worker.global_worker.node.get_session_dir_path()
    sockets, commands = set(), []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_text()
            if session in command or process.name == str(os.getpid()):
                commands.append(command)
                sockets |= {os.readlink(path) for path in (process / "fd").iterdir() if path.exists()}
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    addresses = []
    for table in pathlib.Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:  # It listens.
                words = np.frombuffer(bytes.fromhex(fields[1].partition(":")[0]), ">u4")
                addresses.append(ipaddress.ip_address(words.astype("=u4").tobytes()))
    assert addresses and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)


def test_files_reach_the_driver_once_and_stay_out_of_the_metadata(tmp_path, monkeypatch):
    from mimo_jax.rollout.pools.on_ray import payloads

    target, *shots = (png(noise(32, 32, seed)) for seed in range(3))
    row = {"question": "Go", "image": target, "exhibits": [image_part(shot) for shot in shots]}
    tokenizer, task = seeing_tokenizer(), task_from_row(Row(row, "row 1"))
    prompts = list(enumerate(encode_tasks([task], tokenizer, 1000, "")))
    config, results, sent, kept = SourceConfig(env=EnvConfig(gallery(tmp_path)), agent=AGENT), {}, [], []
    keep, packed = transport.Depot.keep, transport.packed
    monkeypatch.setattr(transport, "packed", lambda value: sent.append(parcel := packed(value)) or parcel)
    monkeypatch.setattr(
        transport.Depot, "keep", lambda depot, files: kept.extend(files := list(files)) or keep(depot, files)
    )

    def looking(text, member):
        return look(turn) if (turn := text.count("<|assistant|>") - 1) < 2 else "a" * (1 + member)

    for pool in (PoolConfig(), RAY):
        engine = ScriptedEngine(tokenizer, looking, 2000)
        with contextlib.closing(GroupSampler(engine, tokenizer, {"a": Source("a", config)}, pool)) as sampler:
            samples = sampler([Lot("a", prompts, 3, Sampling(100, top_p=0.9), (0,))])
            assert [x.item.media.content for x in engine.requests[-1].insets] == [target, *shots]
            sampler.pool.call(functools.partial(write_rollouts, tmp_path / pool.backend, 1), samples)
            make = functools.partial(policy_examples, token_weights=np.ones(1), version=0)
            shape = BatchShape(1, 2048, 1024, 128, True, encoders=ENCODERS)
            results[pool.backend] = list(sampler.pool.examples(make, samples, routes=True).pack(shape))
            if pool is RAY:
                hollow = [payloads.only(samples[0], -1)]  # With no payload.
                assert target not in sampler.pool.call(pickle.dumps, hollow)
                assert target not in pickle.dumps(payloads.split(sampler.pool.whole(samples))[0])
    jax.tree.map(np.testing.assert_array_equal, *results.values())
    assert results["ray"][0].media and runs.files(tmp_path / "embedded") == runs.files(tmp_path / "ray")
    assert [media.content for media in kept] == [target, *shots]
    assert sent and not any(content in parcel.pickled for parcel in sent for content in (target, *shots))
