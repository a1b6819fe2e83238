"""The code of docs/own_loop.md runs, and its loop makes the updates that `train` makes."""

import contextlib
import dataclasses
import pathlib
import re
import signal
import types

import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax import UserError
from mimo_jax.data import packing

GUIDE = pathlib.Path(__file__).parents[2] / "docs/own_loop.md"
EVALUATED = {"data.eval": "my data/test.csv", "checkpoint.keep": 9}


@pytest.fixture(scope="module")
def guide():
    scope = {"__name__": "guide"}
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        exec(block, scope)
    return types.SimpleNamespace(**scope)


def has_seven(completions, **_):
    """The last of each group gets no reward."""
    return [None if at % 4 == 3 else float("7" in x[-1]["content"]) for at, x in enumerate(completions)]


def tiny(**keys):
    return mimo_jax.load_config("tiny.py", {key.replace("__", "."): x for key, x in keys.items()})


def bits(source, item):
    return {name: x.tobytes() for name, x in runs.arrays(source, item).items()}


def judged(run, tasks=3):
    return run.advantage(run.reward(run.sample(tasks)))


@pytest.mark.parametrize(
    "keys",
    [
        {"reward": has_seven, "rollout.max_new_tokens": 3, "rollout.max_rounds": 20},
        pytest.param(
            {"mesh.fsdp": 2, "kl_weight": 0.1, "sft.steps": 1}, marks=[pytest.mark.slow, pytest.mark.cpu]
        ),
    ],
    ids=["with rejected groups and missing rewards", "on a mesh, after SFT, with a KL term"],
)
def test_the_guides_loop_makes_the_updates_of_train(project, guide, keys):
    config = mimo_jax.load_config("tiny.py", EVALUATED | keys)
    rows = [row for row in mimo_jax.train(config, "train") if row["stage"] == "rl"]
    guide.my_loop(dataclasses.replace(config, steps=1), "own")
    start, first = runs.arrays("own@rl:0", "policy"), runs.arrays("own@rl:1", "policy")
    assert all(np.any(first[name] != start[name]) for name in first)
    assert bits("own@rl:1", "policy") == bits("train@rl:1", "policy")

    last = guide.my_loop(config, "own")  # It resumes.
    assert runs.state_bits("own@rl:2") == runs.state_bits("train@rl:2")
    assert last == rows[-1]
    own = [row for row in runs.timeless_metrics("own") if row["stage"] == "rl" and "reward" in row]
    for ours, theirs in zip(own, rows[1:3], strict=True):
        assert ours.pop("longest") > 0 and ours == {name: theirs[name] for name in ours}
        assert {"grad_norm", "loss", "clip_shift", "logprob_gap", "groups/accepted"} <= ours.keys()
    if "reward" in keys:
        assert own[0]["groups/sampled"] > own[0]["groups/accepted"] == 3
        stored = mimo_jax.Groups(mimo_jax.read_rollouts("own", 1) + mimo_jax.read_rollouts("own", 2))
        assert np.isnan(stored[stored.accepted].rewards).any()
        assert runs.files("own/rollouts") == runs.files("train/rollouts")
        assert mimo_jax.sample("own@best", [{"question": "12"}], max_new_tokens=2)
        mimo_jax.export("own", "exported")
        assert pathlib.Path("own/report.html").exists() and pathlib.Path("exported/config.json").exists()
        with pytest.raises(UserError, match="trained by a loop of your own"):
            mimo_jax.train(config, "own")


def test_the_configs_own_parts_make_those_updates_too_and_a_best_is_saved(project):
    with mimo_jax.open_run(mimo_jax.load_config("tiny.py", EVALUATED), "own") as run:
        for _ in range(2):
            run.publish()
            run.gradient(groups := judged(run))
            run.update()
            run.end_step(groups)
            run.evaluate()
    assert runs.checkpoints("own") == ["rl:1", "rl:2"]
    assert runs.state_bits("own") == runs.state_bits(project.plain())


def test_gradients_add_up_and_the_sampler_gets_each_update(project, guide):
    with mimo_jax.open_run(tiny(reward=None), "whole") as run:
        run.gradient(groups := guide.short_answers(run))
        whole = run.update()
        run.end_step(groups)
    assert {len(str(task.answer)) for task in groups.tasks} == {6}
    kept = groups[groups.accepted]
    with mimo_jax.open_run(tiny(reward=None), "halves") as run:
        halves = guide.accumulated(run, [kept[[place]] for place in range(len(kept))])
        run.end_step(groups)
        assert len(kept) > 1 and halves["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-5)
        assert halves["loss"] == pytest.approx(whole["loss"], abs=1e-5)

        run.publish()
        run.gradient(guide.short_answers(run))
        run.sample(1)  # This loads the sampler with weights that the update then outdates.
        run.update()
        run.publish()
        run.end_step(groups)
        guide.two_epochs(run, groups := guide.short_answers(run))
        row = run.end_step(groups)
        assert row["logprob_gap"] < 1e-4 and row["micro_batches"] >= 2
    assert mimo_jax.read_metrics("halves")[-1]["source/main/pass_rate"] is None


def test_chosen_prompts_get_new_random_numbers_and_the_configs_reward(project):
    with mimo_jax.open_run("tiny.py", "own") as run:
        task = run.tasks()[2]
        groups = run.reward(run.sample([task, "123", {"question": "45", "answer": "45"}, task]))
        assert [each.prompt[-1]["content"] for each in groups.tasks[1:3]] == ["123", "45"]
        assert groups.tasks[0] == groups.tasks[3] == task
        assert groups.texts[0] != groups.texts[3] != run.sample([task]).texts[0]
        expected = [[text.count("7") + len(text) / 16 for text in own] for own in groups.texts]
        np.testing.assert_array_equal(groups.rewards, expected)


def test_misuse_is_named_and_costs_nothing(project):
    def refused(message):
        return pytest.raises(UserError, match=re.escape(message))

    with mimo_jax.open_run("tiny.py", "own") as run:
        groups = run.sample(3)
        ready = run.advantage(run.reward(groups))
        mistakes = {
            "at least one task": lambda: run.sample(0),
            "rollouts at once": lambda: run.sample(10**9),
            "give a count, or a list": lambda: run.sample("123"),
            "compiled for the longest prompt": lambda: run.sample(["1" * 30]),
            "source is 'other'": lambda: run.sample(1, "other"),
            "have no rewards": lambda: run.advantage(groups),
            "have rewards already": lambda: run.reward(ready),
            "shape (12,); give one number for each rollout": lambda: groups.with_advantages(np.zeros(12)),
            "shape (3, 1)": lambda: groups.with_rewards(np.zeros((3, 1))),
            "no array of numbers": lambda: groups.with_rewards([[1], [1, 2]]),
            "infinite": lambda: groups.with_rewards(np.full((3, 4), np.inf)),
            "group 0 are [nan": lambda: groups.with_advantages(groups.rewards),
            "True or False for each of the 3": lambda: groups.reject([0, 1, 2]),
            "given no groups": lambda: run.gradient(ready[:0]),
            "not a ndarray": lambda: run.gradient(ready.advantages),
            "have no advantages": lambda: run.gradient(ready + groups),
            "some groups have no advantages": lambda: run.gradient(ready.with_rewards(ready.rewards)),
            "since too easy": lambda: run.gradient(ready.reject([True] * 3, "too easy")),
            "weight is": lambda: run.gradient(ready, ready.advantages),
            "no gradient to apply": run.update,
            "set data.eval": run.evaluate,
            "cannot be called 'step'": lambda: run.end_step(ready, {"step": 3}),
            "give one number": lambda: run.end_step(ready, {"mine": ready.rewards}),
        }
        for message, mistake in mistakes.items():
            with refused(message):
                mistake()
        run.gradient(ready)
        with refused("call update() before end_step()"):
            run.end_step(ready)
        run.update()
        with refused("call publish() first"):
            run.sample(1)
        with refused("the step has not ended"):
            run.save()
        run.end_step(ready)
    with refused("the run is closed"):
        run.sample(1)
    assert runs.state_bits("own") == runs.state_bits(f"{project.plain()}@1")
    for message, keys in {"steps is 0": {"steps": 0}, "set then": {"then": {"a": {"steps": 1}}}}.items():
        with refused(message), mimo_jax.open_run(tiny(**keys), "other"):
            pass


@pytest.mark.parametrize(
    ("stop", "after_update", "raised", "saved"),
    [
        (lambda: 1 / 0, False, ZeroDivisionError, ["rl:1"]),
        (lambda: 1 / 0, True, ZeroDivisionError, ["rl:2"]),
        (lambda: signal.raise_signal(signal.SIGTERM), False, SystemExit, ["rl:1"]),
        (lambda: signal.raise_signal(signal.SIGTERM), True, SystemExit, ["rl:2"]),
    ],
)
def test_a_stop_saves_every_update(project, stop, after_update, raised, saved):
    def loop(stop):
        with mimo_jax.open_run("tiny.py", "own") as run:
            while run.step < 2:
                run.publish()
                run.gradient(groups := judged(run))
                if run.step and not after_update:
                    stop()
                run.update()
                if run.step and after_update:
                    stop()
                run.end_step(groups)

    with pytest.raises(raised):
        loop(stop)
    assert runs.checkpoints("own") == saved
    loop(contextlib.nullcontext)
    assert runs.state_bits("own") == runs.state_bits(project.plain())


def test_updates_without_end_step_are_saved_and_none_is_made_at_a_rate_of_zero(project, capsys):
    with mimo_jax.open_run(tiny(optimizer__schedule="linear"), "own") as run:
        for _ in range(2):
            run.gradient(groups := judged(run))
            run.update()
            run.publish()
        run.gradient(groups)
        with pytest.raises(UserError, match="linear schedule ended with update 2"):
            run.update()
    said = capsys.readouterr().err
    assert "samples again after an update" in said and "2 updates" in said and "never applied" in said
    (row,) = mimo_jax.read_metrics("own")
    assert runs.checkpoints("own") == ["rl:1"] and (row["unfinished"], row["groups/sampled"]) == (1, 6)


def test_stored_groups_train_only_with_the_samplers_records(project, capsys):
    plain = project.plain()
    with pytest.raises(KeyError), mimo_jax.open_run("tiny.py", "own") as run:
        with pytest.raises(UserError, match="routes or candidate sets"):
            run.gradient(mimo_jax.read_rollouts(plain, 1, replay=False))
        run.gradient(groups := mimo_jax.read_rollouts(plain, 1))
        run.update()
        assert type(run.end_step(groups)["micro_batches"]) is int
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(packing, "pack", lambda *_: {}["a gradient that fails changes no weights"])
            run.gradient(groups)
    assert runs.state_bits("own@1") == runs.state_bits(f"{plain}@1")

    with mimo_jax.open_run("tiny.py", "own") as run:
        run.end_step(groups)
    assert "step 2: made no update" in capsys.readouterr().err


def test_a_rejection_of_the_loops_outlives_new_rewards_and_missing_rewards_have_no_advantage(project):
    groups = mimo_jax.Groups(mimo_jax.read_rollouts(project.plain(), 1))[:3]
    filtered = mimo_jax.Groups(dataclasses.replace(group, rejection="all rewards equal") for group in groups)
    rewards = np.array([[1, 0, np.nan, 2], [1, 1, 1, 1], [np.nan] * 4])
    advantages = np.array([[0, -1, np.nan, 1], [np.nan] * 4, [np.nan] * 4])
    rewarded = filtered.reject([False, True, False], "too long").with_rewards(rewards)
    ready = rewarded.with_advantages(advantages)
    assert [group.rejection for group in ready] == [None, "too long", "fewer than two valid rewards"]
    assert ready.advantages.tolist() == [[0, -1, 0, 1], [0] * 4, [0] * 4]
    with pytest.raises(UserError, match="nanmean"):
        rewarded.with_advantages(rewards - rewards.mean(axis=1, keepdims=True))


@pytest.mark.oracle
def test_a_table_gives_its_rows_as_tasks(project):
    rows = [{"question": "123", "answer": "1"}, {"question": "45", "answer": "2"}, {"question": "6"}]
    frame = pytest.importorskip("pandas").DataFrame(rows)
    with mimo_jax.open_run("tiny.py", "own") as run:
        for table in (frame, pytest.importorskip("pyarrow").Table.from_pylist(rows), frame["question"]):
            assert [task.prompt[-1]["content"] for task in run.sample(table).tasks] == ["123", "45", "6"]


ENVIRONMENT = """
import contextlib, mimo_jax

class Long(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        yield mimo_jax.Episode(lambda answer: len(answer) / 8)
"""


@pytest.mark.slow
def test_groups_of_an_environment_and_of_a_reward_train_together(project):
    pathlib.Path("long.py").write_text(ENVIRONMENT)
    sources = {"plain": {}, "played": {"env": {"name": "long.py:Long"}, "reward": "number"}}
    with mimo_jax.open_run(tiny(sources=sources, rollout__max_prompt_tokens=24), "own") as run:
        with pytest.raises(UserError, match="choose from plain, played"):
            run.sample(2)
        groups = run.sample(2, "played") + run.sample(2, "plain")
        assert np.isnan(groups.rewards).all(axis=1).tolist() == [False, False, True, True]
        run.gradient(groups := run.advantage(run.reward(groups)))
        run.update()
        row = run.end_step(groups)
    np.testing.assert_array_equal(groups.rewards[:2], np.strings.str_len(groups.texts[:2]) / 8)
    assert row["source/plain/share"] == row["source/played/share"] == 0.5
    assert row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4
