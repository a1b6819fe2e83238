import dataclasses
import datetime
import json
import time

import numpy as np
import pyarrow.json
import pytest
from support import workdirs

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import (
    drop_rollouts_after,
    prune_rollouts,
    read_rollouts,
    read_steps,
    rollout_steps,
    write_rollouts,
)
from mimo_jax.tasks.stored import stored_steps

TEXTS = ["", "42", 'a "b"\r\n\u2028\x00 名 😀', "half a pair \ud83d"]


def random_samples(seed):
    """Groups of 0 to 3 rollouts, whose tasks differ in the type of every field."""
    rng = np.random.default_rng(seed)
    prompts = ["text", ({"role": "user", "content": "hi \udc80"},)]
    answers = ["42", 42, None, [1, {"a": 2.5}]]
    return [
        workdirs.sample_of(
            [
                workdirs.random_sequence(
                    rng,
                    text=TEXTS[rng.integers(4)],
                    reward=[None, rng.normal()][m % 2],
                    advantage=rng.normal(),
                )
                for m in range(group % 4)
            ],
            prompt=prompts[rng.integers(2)],
            answer=answers[group % 4],
            columns={"extra": answers[rng.integers(4)]},
            rejection=[None, "all rewards are equal"][rng.integers(2)],
            index=100 + group // 2,
        )
        for group in range(8)
    ]


def plain(value):
    """Comparable with ==, which then checks the type and shape of arrays too."""
    if dataclasses.is_dataclass(value):
        return {name: plain(field) for name, field in vars(value).items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("seed", range(10))
def test_rollouts_come_back_exactly(tmp_path, seed):
    write_rollouts(tmp_path, 12, random_samples(seed))
    assert plain(read_rollouts(tmp_path, 12)) == plain(random_samples(seed))


def test_pyarrow_reads_the_lines_and_numpy_the_arrays_as_documented(tmp_path):
    rng = np.random.default_rng(0)
    last = workdirs.random_sequence(rng, length=5, text="half a pair \ud83d")
    write_rollouts(tmp_path, 12, [*random_samples(0), workdirs.sample_of([last])])
    row = pyarrow.json.read_json(tmp_path / "rollouts" / "000012.jsonl").to_pylist()[-1]
    assert (row["step"], row["group"], row["member"], row["length"]) == (12, 8, 0, 5)
    assert (row["completion"], row["reward"], row["answer"]) == ("half a pair \ufffd", 1.0, "42")

    context, sets = row["contexts"][0], last.generated[0].candidates
    with np.load(tmp_path / "rollouts" / "000012.npz") as arrays:
        np.testing.assert_array_equal(arrays["routes"][slice(*context["routes"])], last.contexts[0].routes)
        token = context["segments"][1]["candidates"][0] + 3
        ids = arrays["candidate_ids"][slice(*arrays["candidate_offsets"][token : token + 2])]
    np.testing.assert_array_equal(ids, sets.ids[sets.offsets[3] : sets.offsets[4]])


def test_the_bytes_do_not_depend_on_the_time(tmp_path, monkeypatch):
    write_rollouts(tmp_path / "a", 1, random_samples(0))
    monkeypatch.setattr(time, "time", lambda: 1e9)
    write_rollouts(tmp_path / "b", 1, random_samples(0))
    for name in ("rollouts/000001.jsonl", "rollouts/000001.npz"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_odd_values_become_strict_json(tmp_path):
    columns = {
        "bytes": b"\xff\x00",
        "date": datetime.date(2024, 2, 1),
        "nan": float("nan"),
        "array": np.array([1.0, np.inf], np.float32),
        "set": {"b", "a"},
        "object": object(),
        "keys": {(1, 2): np.int8(3)},
    }
    sequence = workdirs.random_sequence(np.random.default_rng(0), length=2, reward=np.float32(0.5))
    sequence.generated[0].logprobs[:] = [np.nan, -1]
    write_rollouts(tmp_path, 1, [workdirs.sample_of([sequence], columns=columns)])
    json.loads((tmp_path / "rollouts" / "000001.jsonl").read_bytes(), parse_constant=pytest.fail)
    (sample,) = read_rollouts(tmp_path, 1)
    np.testing.assert_array_equal(sample.sequences[0].generated[0].logprobs, [np.nan, -1])
    assert sample.task.columns == {
        "bytes": "<2 bytes>",
        "date": "2024-02-01",
        "nan": None,
        "array": [1.0, None],
        "set": ["a", "b"],
        "object": "<object>",
        "keys": {"(1, 2)": 3},
    }


def test_replay_records_can_be_left_out_or_deleted(tmp_path):
    samples = [workdirs.sample_of([workdirs.random_sequence(np.random.default_rng(0), length=3)])]
    write_rollouts(tmp_path, 1, samples, replay=False)
    assert storage.list_names(tmp_path / "rollouts") == ["000001.jsonl"]
    write_rollouts(tmp_path, 2, samples)
    unread = read_rollouts(tmp_path, 2, replay=False)
    (tmp_path / "rollouts" / "000002.npz").unlink()
    for (sample,) in (read_rollouts(tmp_path, 1), read_rollouts(tmp_path, 2), unread):
        (context,) = sample.sequences[0].contexts
        assert context.routes is None and context.generated[0].candidates is None
        np.testing.assert_array_equal(context.tokens, samples[0].sequences[0].contexts[0].tokens)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_steps_are_listed_and_dropped(tmp_path, in_bucket):
    workdir = "gs://bucket/run" if in_bucket else tmp_path / "run"
    with workdirs.simulated_bucket(tmp_path / "bucket"):
        assert rollout_steps(workdir) == []
        for step in (1_000_000, 999_999, 2):
            write_rollouts(workdir, step, random_samples(0))
        for name in ("000003.npz", ".partial-1", "notes.txt"):
            storage.write_whole(f"{workdir}/rollouts/{name}", "")
        assert rollout_steps(workdir) == [2, 999_999, 1_000_000]
        drop_rollouts_after(workdir, 2)
        assert storage.list_names(f"{workdir}/rollouts") == ["000002.jsonl", "000002.npz", "notes.txt"]
        with pytest.raises(UserError, match="no rollouts of step 3; the stored steps run from 2 to 2"):
            read_rollouts(workdir, 3)


def add_steps(workdir, steps, keep, first):
    """Yields the stored steps after each."""
    (workdir / "rollouts").mkdir(parents=True, exist_ok=True)
    for step in steps:
        for suffix in ("npz", "jsonl"):
            (workdir / f"rollouts/{step:06d}.{suffix}").touch()
        before, pruned = rollout_steps(workdir), prune_rollouts(workdir, keep, first)
        yield (after := rollout_steps(workdir))
        assert pruned == (after != before) and len(storage.list_names(workdir / "rollouts")) == 2 * len(after)


@pytest.mark.parametrize("seed", range(4))
def test_pruning_bounds_the_steps_and_a_restart_leaves_no_trace(tmp_path, seed):
    keep, first, start, back = np.random.default_rng(seed).integers(1, [8, 5, 50, 30]).tolist()
    steps = range(start, start + 70)  # A fork starts past 1.
    for count, stored in enumerate(add_steps(tmp_path / "a", steps, keep, first), 1):
        assert {*steps[:count][:first], *steps[:count][-keep:]} <= {*stored}
        assert len(stored) == count if count <= first + 2 * keep else len(stored) <= first + 2 * keep
        assert max(np.diff([start, *stored])) <= max(2 * count / keep, 1)
    list(add_steps(tmp_path / "b", steps[:60], keep, first))
    drop_rollouts_after(tmp_path / "b", steps[59 - back])
    assert [*add_steps(tmp_path / "b", steps[60 - back :], keep, first)][-1] == stored


def test_readers_say_that_a_step_was_pruned(tmp_path, capsys):
    *_, stored = add_steps(workdirs.make_workdir(tmp_path), range(1, 21), keep=3, first=2)
    assert stored == [1, 2, 8, 16, 18, 19, 20]
    for read in (lambda: read_rollouts(tmp_path, 9), lambda: stored_steps(tmp_path, [9])):
        with pytest.raises(UserError, match=r"step 9; they were pruned by log\.keep_rollouts.* 8 and 16"):
            read()
    assert [step for step, _ in stored_steps(tmp_path, None)] == stored
    assert "13 more were pruned by log.keep_rollouts" in capsys.readouterr().err
    assert [*read_steps(tmp_path, [8, 9])] == [(8, [])]  # As when a live run prunes after the listing.


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("000001.jsonl", '{"format_version": 2}', "line 1 has format_version 2"),
        ("000001.jsonl", '\n{"format_ver', "line 2 is not a JSON object"),
        ("000001.jsonl", '{"format_version": 1}', "lacks lines or fields"),
        ("000001.npz", "PK\x03\x04", r"000001\.npz is damaged"),
    ],
)
def test_damaged_and_newer_files_are_named(tmp_path, name, content, message):
    write_rollouts(tmp_path, 1, random_samples(0))
    (tmp_path / "rollouts" / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_rollouts(tmp_path, 1)


def test_a_tasks_tools_and_template_arguments_are_stored(tmp_path):
    sample = random_samples(0)[1]
    own = {"tools": ({"type": "function", "function": {"name": "f"}},), "template_kwargs": {"think": False}}
    write_rollouts(tmp_path, 1, [dataclasses.replace(sample, task=dataclasses.replace(sample.task, **own))])
    task = read_rollouts(tmp_path, 1)[0].task
    assert {"tools": task.tools, "template_kwargs": task.template_kwargs} == own
