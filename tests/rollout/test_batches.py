"""The collector, the mixer and the ledgers together, over a scripted engine and real threads."""

import asyncio
import contextlib
import json
import random
import threading
import time

import numpy as np
import pytest
from support.agents import ScriptedEngine, roll_out, shared_tokenizer, source

from mimo_jax import plugins
from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.prompts import Prompt
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import UserError
from mimo_jax.rl.advantages import group_centered, informative
from mimo_jax.rl.types import EXPIRED, Task
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.batches import Collector
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.ledger import Ledger
from mimo_jax.rollout.mixer import Mixer, MixerConfig, Ranks, SourceTerms
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.requests import Sampling

WORLD = '''
import contextlib, threading, time
import mimo_jax

open_episodes, release = [], threading.Event()

class World(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        def pause(place):
            if task.columns.get("hangs") == place:
                release.wait()
            if task.columns.get("place") == place:
                raise task.columns["error"]

        def wait() -> str:
            """Waits."""
            pause("tool")
            time.sleep(task.columns.get("delay", 0))
            return "ok"

        def grade(answer):
            pause("grade")
            return task.columns.get("signal", True) and answer == "1"

        pause("start")
        open_episodes.append(task)
        try:
            yield mimo_jax.Episode(grade, [mimo_jax.tool(wait)])
        finally:
            pause("end")
            open_episodes.pop()
'''
LIMITS = {"sync": 0, "quick": 1, "slow": 3}


def two_turns(text, member):
    return (
        str(member)
        if text.count("<|assistant|>") > 1
        else "<tool_call><function=wait></function></tool_call>"
    )


def world_in(folder):
    (folder / "world.py").write_text(WORLD)
    module = plugins.load_module(folder / "world.py")
    module.name = f"{folder}/world.py:World"
    return module


@pytest.fixture
def world(tmp_path):
    yield (module := world_in(tmp_path))
    module.release.set()


def prompts_of(rows):
    chat = ({"role": "user", "content": "Go"},)
    return [Prompt(Task(chat, None, row, f"row {i}"), np.arange(3)) for i, row in enumerate(rows)]


@contextlib.contextmanager
def started(sources, prompts, state=None, version=0, apart=False):
    """A collector of two groups of two from each source."""
    tokenizer = shared_tokenizer()
    engine, sources = ScriptedEngine(tokenizer, two_turns, 10_000), {s.name: s for s in sources}
    terms = [SourceTerms(name, 1, s.config.staleness, 2, None, 10) for name, s in sources.items()]
    mixer = Mixer(terms, 2 * len(terms), 4, MixerConfig(), Ranks(1, 64, 10**6), version)
    ledgers = {name: Ledger(len(prompts), 0) for name in sources}
    if state:
        mixer.restore(state["mixer"])
        for name, ledger in ledgers.items():
            ledger.restore(state["ledgers"][name])

    def accept(sample):
        return assign_advantages(sample, informative, group_centered, sources[sample.source].config.grading)

    def lot(name, pairs, version):
        return Lot(name, pairs, 2, Sampling(100), (0,))

    engine.version = version
    with contextlib.closing(GroupSampler(engine, tokenizer, sources)) as sampler:
        yield sampler, Collector(sampler, mixer, dict.fromkeys(sources, prompts), ledgers, lot, accept, apart)


def in_world(world, name, staleness):
    agent = AgentConfig(harnesses=("silent+xml",))
    return Source(name, SourceConfig(staleness=staleness, env=EnvConfig(world.name), agent=agent))


@pytest.mark.parametrize(("seed", "apart"), [(0, False), (1, False), (2, True), (3, True)])
def test_through_restarts_each_task_is_closed_once_and_no_trained_token_is_too_old(world, seed, apart):
    rng = random.Random(seed)
    rows = [{"delay": min(rng.lognormvariate(-6, 1.5), 0.3), "signal": rng.random() < 0.8} for _ in range(29)]
    sources = [in_world(world, name, limit) for name, limit in LIMITS.items()]
    history, state, held = [], None, []
    while len(history) < 12:
        with started(sources, prompts_of(rows), state, len(history), apart) as (sampler, collector):
            stored = [s for s in held if LIMITS[s.source]]
            assert collector.adopt(stored) == len(collector.held()) <= len(stored)
            steps = list(history)
            for _ in range(rng.randint(2, 5)):
                sampler.engine.version = len(steps)
                steps.append((collected := collector.collect()).samples)
                with sampler.meanwhile() if apart else contextlib.nullcontext():
                    time.sleep(0.01)
                if rng.random() < 0.6:  # A checkpoint. The steps after the last one are lost.
                    history, state, held = (
                        list(steps),
                        json.loads(json.dumps(collected.state)),
                        collector.held(),
                    )
        assert not world.open_episodes

    for name, limit in LIMITS.items():
        closed = [sample.index for step in history for sample in step if sample.source == name]
        ledger = state["ledgers"][name]
        assert sorted(closed + [position for position, _ in ledger["open"]]) == list(range(ledger["taken"]))
        ages = [
            version - int(turn.versions.min())
            for version, step in enumerate(history)
            for sample in step
            if sample.source == name and sample.rejection is None
            for sequence in sample.sequences
            for turn in sequence.generated
        ]
        assert min(limit, 1) <= max(ages) <= limit


def test_a_group_that_outlives_its_limit_is_cancelled_and_recorded(world):
    rows = [{"hangs": "tool" if row == 0 else None} for row in range(4)]
    with started([in_world(world, "a", 1)], prompts_of(rows)) as (_, collector):
        samples = [sample for _ in range(4) for sample in collector.collect().samples]
    stuck = [sample for sample in samples if sample.task.origin == "row 0"]
    assert stuck and all(sample.rejection == EXPIRED and not sample.sequences for sample in stuck)
    assert sum(sample.rejection is None for sample in samples) == 8 and not world.open_episodes


def test_a_mistake_met_in_the_background_is_raised_by_the_next_step(world):
    def reward(completions, **_):
        return ["high"] * len(completions)

    own = Source("a", SourceConfig(staleness=2, reward=reward))
    with (
        started([own], prompts_of([{}])) as (_, collector),
        pytest.raises(UserError, match="returned 'high'"),
    ):
        collector.collect()


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_synchronous_reward_gets_the_whole_round_on_the_calling_thread(staleness):
    calls = set()

    def reward(completions, **_):
        calls.add((len(completions), threading.get_ident()))
        return list(range(len(completions)))

    with started([Source("a", SourceConfig(staleness=staleness, reward=reward))], prompts_of([{}])) as (_, c):
        c.collect()
    assert {(size, thread == threading.get_ident()) for size, thread in calls} == {
        (2, False) if staleness else (4, True)
    }


def told(sequence):
    """A fault is a failure if no policy can cause it. Otherwise it is among the reasons for the reward."""
    return sequence.failure if sequence.reward is None else "\n".join(sequence.reasons)


@pytest.fixture(scope="module")
def given_up(tmp_path_factory):
    """A group that hangs at each place, and one that does not, all played at once; and their world."""
    world, places = world_in(tmp_path_factory.mktemp("hung")), ["start", "tool", "grade", "end", None]
    played = source(world.name, harnesses=("silent+xml",), stall_seconds=1.5, graders=2 * len(places))
    try:
        samples, _ = roll_out(played, two_turns, [{"prompt": "Go", "hangs": at} for at in places], n=2)
    finally:
        world.release.set()
    return dict(zip(places, samples, strict=True)), world


@pytest.mark.parametrize(
    ("place", "cause", "rewards"),
    [
        ("start", "set-up", [None, None]),
        ("tool", "the tool wait", [0, 1]),
        ("grade", "grading", [None, None]),  # It hangs for the whole group.
        ("end", "clean-up", [0, 1]),
    ],
)
def test_an_environment_that_hangs_is_given_up_and_cleaned_up_if_it_returns(given_up, place, cause, rewards):
    groups, world = given_up
    hung, well = groups[place], groups[None]
    assert [s.reward for s in (*hung.sequences, *well.sequences)] == [*rewards, 0, 1]
    assert all(f"{cause} did not end within agent.stall_seconds" in told(s) for s in hung.sequences)
    deadline = time.monotonic() + 60
    while time.sleep(0.05) or world.open_episodes:
        assert time.monotonic() < deadline


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), asyncio.CancelledError()], ids=repr)
@pytest.mark.parametrize(
    ("place", "culprit", "rewards"),
    [
        ("start", "the environment", [None, None]),
        ("grade", "grading", [0, 0]),
        ("end", "the environment", [0, 1]),
    ],
)
def test_errors_that_an_event_loop_would_misread_count_as_any_other(world, place, culprit, rewards, error):
    rows = [{"prompt": "Go", "place": place, "error": error}, {"prompt": "Go"}]
    (broken, well), _ = roll_out(source(world.name, harnesses=("silent+xml",)), two_turns, rows, n=2)
    assert [s.reward for s in (*broken.sequences, *well.sequences)] == [*rewards, 0, 1]
    assert all(f"{culprit} raised" in told(s) for s in broken.sequences)


def test_an_asynchronous_sources_evaluation_is_rewarded_a_group_at_a_time():
    sizes = []

    def reward(completions, **_):
        sizes.append(len(completions))
        return [1] * len(completions)

    own = Source("main", SourceConfig(staleness=1, reward=reward))
    roll_out(own, two_turns, [{"prompt": "Go"}] * 3, n=2, purpose="evaluation")
    assert sizes == [2, 2, 2]
