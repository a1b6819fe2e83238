import asyncio
import copy
import functools
import pathlib

import numpy as np
import pytest

from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.envs import Rollout, Score, load_reward
from mimo_jax.errors import UserError

CHAT = [{"role": "user", "content": "Q"}]


def rollouts(*rows, text="4"):
    tasks = [task_from_row(Row(row, f"a.jsonl line {line}")) for line, row in enumerate(rows, 1)]
    return [Rollout(task, text, np.array([5, 2]), "<Q>") for task in tasks]


PAIR = rollouts({"prompt": CHAT, "answer": "4"}, {"prompt": CHAT, "answer": "5"})


def score(spec, batch=PAIR):
    return load_reward(spec).score(batch, step=3, max_steps=10)


def rewards(spec, batch=PAIR):
    return [each.reward for each in score(spec, batch)]


def test_weights_names_and_files(tmp_path):
    file = tmp_path / "fmt.py"
    file.write_text("def style(completions):\n    return [0.5] * len(completions)")
    for spec in (f"number, {file}:style*0.2", ["number", (f"{file}:style", 0.2)]):
        assert score(spec) == [
            Score(1.1, {"number": 1, "style": 0.5}, passed=True),
            Score(0.1, {"number": 0, "style": 0.5}, passed=False),
        ]
        assert load_reward(spec).files == (file,)
    assert score([("number", -2), "number"])[0] == Score(-1, {"number": 1, "number_2": 1})
    assert load_reward(lambda completions: []).files == (pathlib.Path(__file__).resolve(),)


def test_none_is_left_out_and_never_becomes_zero():
    batch = rollouts(*[{"prompt": "Q"}] * 3)
    first, second = (lambda completions: [None, None, 0]), (lambda completions: [2, None, None])
    assert score([first, (second, 0.5)], batch) == [
        Score(1, {"lambda_2": 2}),
        Score(None, {}),
        Score(0, {"lambda": 0}),
    ]


def test_trl_arguments():
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        kwargs["log_extra"]("length", [7, 8])
        kwargs["log_extra"]("note", ["a", "b"])
        kwargs["log_metric"]("rate", 1)
        kwargs["log_metric"]("rate", 2)
        return [0, 0]

    scores = score(spy, rollouts({"prompt": CHAT, "Level": 1}, {"prompt": "Q", "completion": "A"}))
    assert scores[1].scores == {"spy": 0, "spy/length": 8, "spy/rate": 1.5}
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (3, 10)
    assert {key: value for key, value in seen.items() if not callable(value)} == {
        "prompts": [CHAT, "Q"],
        "completions": [[{"role": "assistant", "content": "4"}], "4"],
        "completion_ids": [[5, 2], [5, 2]],
        "Level": [1, None],
        "level": [1, None],
    }


def test_verl_arguments():
    row = {"prompt": CHAT, "data_source": "d", "reward_model": {"ground_truth": "4"}, "extra_info": {"i": 0}}
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        seen.append((data_source, solution_str, ground_truth, extra_info, kwargs))
        return {"score": 0.5, "acc": True, "pred": "4"}

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))

    scores = score([compute_score, batch], rollouts(row, {"question": "Q", "answer": 5}))
    added = {"num_turns": 2, "rollout_reward_scores": {}}
    assert seen == [("d", "4", "4", {"i": 0} | added, {}), (None, "4", 5, added, {})] * 2
    assert scores[0] == Score(1, {"compute_score": 0.5, "compute_score/acc": 1, "batch": 0.5, "batch/acc": 1})


def test_a_function_gets_only_what_it_names():
    def named(completions, answer, level, prompt_text, scale=2):
        assert (answer, prompt_text) == (["4"], ["<Q>"])
        return [level[0] * scale]

    assert rewards(named, rollouts({"question": "Q", "target": "4", "LEVEL": 3})) == [6]


def test_changed_arguments_corrupt_nothing():
    row = {"prompt": CHAT, "reward_model": {"ground_truth": [1]}, "extra_info": {"tags": [1]}}
    batch = rollouts(copy.deepcopy(row)) * 2

    def trl(prompts, completions, extra_info):
        return [
            len(p.pop().pop("content") + c.pop()["content"]) + e["tags"].pop()
            for p, c, e in zip(prompts, completions, extra_info, strict=True)
        ]

    def verl(solution_str, ground_truth, extra_info):
        return ground_truth.pop() + extra_info["tags"].pop()

    assert rewards([trl, verl, trl, verl], batch) == [10, 10]
    assert (batch[0].task.columns, batch[0].task.prompt) == (row, tuple(CHAT))


class Scaled:
    async def __call__(self, completions, scale=1, **kwargs):
        return np.array([scale, 0], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        Scaled(),
        functools.partial(Scaled(), scale=1.0),
        lambda completions: (True, np.False_),
        lambda completions: (n for n in [np.float32(1), np.array([0])]),
        lambda completions: [{"score": 1}, {"score": 0.0}],
        functools.partial(lambda solution_str, ground_truth, key: ground_truth == key, key="4"),
    ],
)
def test_kinds_of_callable_and_result(function):
    assert [(type(reward), reward) for reward in rewards(function)] == [(float, 1), (float, 0)]


def test_async_functions_overlap_and_keep_one_loop_inside_a_running_one():
    barrier = asyncio.Barrier(3)  # Opens only if all three calls wait at once; binds to its first loop.

    async def each(solution_str):
        await asyncio.wait_for(barrier.wait(), 10)
        return 1

    async def whole(completions):
        return [await each(""), 2]

    async def notebook():
        return rewards([each, whole])

    assert asyncio.run(notebook()) == rewards([each, whole]) == [2, 3]


def divide(completions, answer):
    return [1 / (5 - int(each)) for each in answer]


async def divide_later(solution_str, ground_truth):
    return 1 / (5 - int(ground_truth))


@pytest.mark.parametrize("function", [divide, divide_later])
def test_an_exception_names_the_function_the_row_and_the_line(function):
    line = function.__code__.co_firstlineno + 1
    message = (
        rf"'{function.__name__}' failed on a\.jsonl line 2: ZeroDivisionError.*test_rewards\.py:{line}\)"
    )
    with pytest.raises(UserError, match=message):
        score(function)


def test_an_async_exit_leaves_the_loop_usable():
    async def leave(completions):
        raise SystemExit

    with pytest.raises(UserError, match="SystemExit"):
        score(leave)
    assert rewards(Scaled()) == [1, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf, "1", [1], {"reward": 1}, {"score": np.nan}, np.ones(2)])
def test_bad_values_name_the_row(value):
    with pytest.raises(UserError, match=r"'lambda' returned .* for a\.jsonl line 2"):
        score(lambda completions: [0, value])


@pytest.mark.parametrize("result", [[1], [1, 2, 3], 1.0, None, "ab", {"a": 1, "b": 2}, np.float32(1)])
def test_a_batch_needs_one_value_each(result):
    with pytest.raises(UserError, match=r"for the 2 completion.*a\.jsonl line 1"):
        score(lambda completions: result)


@pytest.mark.parametrize(
    ("spec", "row", "message"),
    [
        ("number", {"question": "Q"}, "line 1 has no answer for the reward 'number'"),
        ("exact", {"question": "Q", "answer": [1]}, "line 1: reward 'exact' cannot use"),
        ("number", {"question": "Q", "answer": "Paris"}, "line 1: .*'Paris' is not one number"),
        (lambda completions, levl, **_: 0, {"prompt": "Q", "level": 1}, "'levl'.*did you mean 'level'"),
        (lambda completions, answer: 0, {"prompt": "Q"}, "needs the argument 'answer'"),
        (lambda solution_str, tokenizer: 0, {"prompt": "Q"}, "needs the argument 'tokenizer'"),
        (lambda text, gold: 0, {"prompt": "Q"}, r"takes \(text, gold\): write it as"),
        ("number*much", {"prompt": "Q"}, "has the weight 'much'"),
        ([("number", np.nan)], {"prompt": "Q"}, "has the weight nan"),
        ("nmber", {"prompt": "Q"}, "did you mean 'number'"),
        ("math:pi", {"prompt": "Q"}, "give a function"),
        (Scaled, {"prompt": "Q"}, "give a function"),
        ("", {"prompt": "Q"}, "reward is empty"),
    ],
)
def test_mistakes_are_found_before_any_rollout(spec, row, message):
    with pytest.raises(UserError, match=message):
        load_reward(spec).check([rollouts(row)[0].task])
