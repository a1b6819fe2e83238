"""Scripted groups that are graded and judged as in training."""

import contextlib
import json
import re

from support.agents import roll_out
from support.endpoints import fenced_texts, text_of

from mimo_jax.agents.config import AgentConfig
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.rl.advantages import group_centered, informative
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.sources import Source

QUESTION = {"prompt": "What is 6 times 7?", "answer": "42"}


def model(url, **options):
    return JudgeConfig("endpoint", "scripted", url, **{"retries": 0, **options})


def graded_source(method, judge=None, env=None, options=None, **agent):
    own = {"env": EnvConfig(env, options or {})} if env else {}
    own |= {"agent": AgentConfig(**agent), "judge": judge or JudgeConfig(), "grading": GradingConfig(method)}
    return Source(ONLY_SOURCE, SourceConfig(**own))


def play(source, script, row=QUESTION, n=None):
    """One group. `script` may be a list of each rollout's one reply."""
    reply = script if callable(script) else lambda _, member: script[member]
    with contextlib.closing(source):
        [sample], _ = roll_out(source, reply, [row], n or len(script))
    return assign_advantages(sample, informative, group_centered, source.config.grading)


def rating(body, rate):
    """A judge's reply. `rate(text)` gives a candidate's five scores and the findings that hold, by place."""
    form, texts = text_of(body["messages"][1]).rpartition("\n")[2], fenced_texts(body)
    reply = {"tag": re.search(r'"tag": "(\w+)"', form)[1]}
    for number in re.findall(r'"(\d+)": \{', form):
        scores, findings = rate(texts[int(number)])
        values = [*scores, *(place in findings for place in range(4))]
        reply[number] = {f"s{place}": value for place, value in enumerate(values, 1)}
    return json.dumps(reply)


def each(sample, name):
    return [getattr(sequence, name) for sequence in sample.sequences]
