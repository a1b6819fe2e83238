"""One term of the reward decides a pass, and everything that reads passes reads that."""

import contextlib
import pathlib

import numpy as np
import pytest
from support import runs
from support.agents import roll_out, source
from support.chats import chat_tokenizer
from support.endpoints import scripted_endpoint
from support.grading import QUESTION, each, model, play, rating
from support.runs import project  # noqa: F401

import mimo_jax
from mimo_jax.envs.base import Environment, Episode, Verdict
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import UserError
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.rewards import try_reward
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.statistics import pass_metrics, source_metrics

ANSWERS = ["42", "41", "It is 42.", "none"]
RIGHT = [True, False, True, False]
STYLE = """
def polite(completions, **_):
    return [0.5 + len(turns[0]["content"]) / 100 for turns in completions]

def never(completions, **_):
    return [0.0 for _ in completions]
"""


def polite(completions, **_):
    return [0.5 for _ in completions]


def right(solution_str, ground_truth):
    return float(ground_truth in solution_str)


def compute_score(solution_str, ground_truth):
    return {"score": len(solution_str), "acc": ground_truth in solution_str}


def played(answers=ANSWERS, purpose="evaluation", **keys):
    with contextlib.closing(Source(ONLY_SOURCE, SourceConfig(**keys))) as own:
        samples, _ = roll_out(
            own, lambda _, member: answers[member], [QUESTION], len(answers), purpose=purpose
        )
    return samples


@pytest.mark.parametrize("purpose", ["evaluation", "training", "transcripts"])
@pytest.mark.parametrize(
    "keys",
    [
        {"reward": [(polite, 2), "number"]},
        {"reward": "number*0.1"},
        {"reward": "number", "pass_reward": 1.5},
        {"reward": (right, 0.1)},
        {"reward": [polite, right], "check": "right"},
        {"reward": "exact,number", "check": "number"},
        {"reward": compute_score, "check": "compute_score/acc"},
    ],
)
def test_the_check_decides_before_weights_and_shaping(keys, purpose):
    samples = played(purpose=purpose, **keys)
    assert each(samples[0], "passed") == RIGHT
    assert pass_metrics(samples)["pass_rate"] == 0.5
    assert source_metrics(samples, ONLY_SOURCE, 0)["source/main/pass_rate"] == 0.5


def test_a_check_that_gives_a_score_passes_from_the_threshold_up():
    assert each(played(reward=compute_score, pass_reward=4)[0], "passed") == [False, False, True, True]


def test_a_shaping_term_never_changes_a_pass_rate():
    rng = np.random.default_rng(0)
    for _ in range(20):
        answers = rng.choice(ANSWERS, 6).tolist()

        def shaping(completions, **_):
            return [None if rng.random() < 0.2 else rng.normal(0, 3) for _ in completions]

        reward = [(shaping, rng.normal()), ("number", rng.uniform(0, 2))]
        expected = np.mean(["42" in answer for answer in answers])
        assert pass_metrics(played(answers, reward=reward))["pass_rate"] == expected


@pytest.mark.parametrize("reward", [[polite, right], "exact,number"])
def test_without_a_check_there_are_means_and_no_pass_rate(reward):
    metrics = pass_metrics(samples := played(reward=reward))
    assert each(samples[0], "passed") == [None] * 4 and not [name for name in metrics if "pass" in name]
    assert len([name for name in metrics if name.startswith("rewards/")]) == 2


def test_a_check_must_name_a_score():
    with pytest.raises(UserError, match=r"none of the reward's functions.*'right'"):
        played(reward=[polite, right], check="rigth")
    with pytest.raises(UserError, match="compute_score returned no number under 'accuracy'"):
        played(reward=compute_score, check="compute_score/accuracy")


AGENT = """
import openai

def ask(base_url, api_key, messages):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        client.chat.completions.create(model="any", messages=messages)
"""
OPENS_REASONING = (
    "{% for m in messages %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
)


@pytest.mark.parametrize("as_agent", [False, True])
def test_reasoning_that_the_template_opened_must_end_before_an_answer_counts(tmp_path, as_agent):
    (tmp_path / "agent.py").write_text(AGENT)
    replies, tokenizer = ["41?</think>42", "42", "42?</think>41"], chat_tokenizer(OPENS_REASONING)
    with contextlib.closing(source(function=f"{tmp_path}/agent.py:ask" if as_agent else None)) as own:
        [sample], _ = roll_out(own, lambda _, member: replies[member], [QUESTION], 3, tokenizer)
    assert each(sample, "passed") == [True, False, False]
    assert try_reward(own.reward, sample.task, tokenizer, 1)[1].reward == 1


class PartialCredit(Environment):
    @contextlib.contextmanager
    def start(self, task):
        yield Episode(lambda answer: Verdict(0.4 if "42" in answer else 0.9, passed="42" in answer))


def test_an_environments_own_verdict_decides():
    [sample] = played(env=EnvConfig(f"{__file__}:PartialCredit"))
    assert each(sample, "passed") == RIGHT


def test_gar_ranks_right_answers_only_and_a_hack_never_beats_a_failure():
    def signed(solution_str, ground_truth):
        return 1 if ground_truth in solution_str else -1

    def by_word(body):
        return rating(body, lambda text: ([4] * 5, [3] if "leak" in text else []))

    with scripted_endpoint(by_word) as endpoint:
        keys = {"judge": model(endpoint.url), "grading": GradingConfig("gar")}
        shaped = play(Source(ONLY_SOURCE, SourceConfig(reward=[(polite, 2), "number"], **keys)), ANSWERS)
        hacked = play(Source(ONLY_SOURCE, SourceConfig(reward=signed, **keys)), ["42", "leak 42", "41"])
    assert [quality is not None for quality in each(shaped, "quality")] == RIGHT
    assert each(hacked, "hacked") == [False, True, False] and hacked.rewards.tolist() == [1, -1, -1]


@pytest.fixture
def styled(project):  # noqa: F811
    pathlib.Path("style.py").write_text(STYLE)
    return project


def held_out(workdir):
    return [row for row in mimo_jax.read_metrics(workdir) if "eval/reward" in row]


def test_random_weights_do_not_pass_by_politeness(styled):
    flags = ["--config.data.eval=my data/test.csv", "--config.steps=1"]
    runs.train("shaped", *flags, "--config.reward=style.py:polite*2,number")
    assert [(row["eval/pass_rate"], row["eval/reward"] >= 1) for row in held_out("shaped")] == [(0, True)] * 2

    result = runs.train("unnamed", *flags, "--config.reward=style.py:polite,style.py:never")
    assert "name it with --config.check=NAME" in result.err and "mean polite 0.5" in result.err
    assert [("eval/pass_rate" in row, row["eval/rewards/never/mean"]) for row in held_out("unnamed")] == [
        (False, 0)
    ] * 2

    command = ("eval", "--model=shaped", "--data=my data/test.csv", "--reward=style.py:polite,style.py:never")
    unnamed = runs.run(*command)
    assert "pass_rate" not in unnamed.rows[0] and "name it with --check=NAME" in unnamed.err
    assert [runs.run(*command, f"--check={name}").rows[0]["pass_rate"] for name in ("never", "polite")] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("reader", "flags"),
    [
        ("grading.method=gar", ["grading.method=gar"]),
        ("grading.length_penalty", ["grading.length_penalty.enabled=true"]),
        ("sft.until_pass_rate", ["sft.steps=1", "sft.eval_every=1", "sft.until_pass_rate=0.5"]),
        ("teacher.keep=passed", ["distill.steps=1", "teacher.model=teacher"]),
    ],
)
def test_what_reads_passes_is_refused_without_a_check(styled, reader, flags):
    flags = [*flags, "reward=style.py:polite,style.py:never", "data.eval=my data/test.csv"]
    error = runs.run("train", runs.PLAIN, "--dry_run", *(f"--config.{flag}" for flag in flags)).error
    assert f"{reader} needs to know which rollouts pass" in error and "--config.check=NAME" in error


def test_a_source_takes_the_runs_threshold_unless_it_has_its_own():
    keys = {"eval.pass_reward": 0.7, "sources": {"a": {}, "b": {"pass_reward": 0.2}}}
    mixture = mimo_jax.load_config("grpo", keys).mixture
    assert (mixture["a"].pass_reward, mixture["b"].pass_reward) == (0.7, 0.2)
