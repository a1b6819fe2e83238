"""Judges and rules are shown what a policy did and answered, and never its reasoning."""

import random

import pytest
from support.agents import roll_out, source
from support.chats import chat_tokenizer

from mimo_jax.rollout.grading import transcripts
from mimo_jax.rollout.grading.evidence import evidence_of

ROW = {"prompt": "Add", "answer": "x", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
ANSWER = "def add(a, b): return a + b"
THOUGHTS = ["TODO", "\n", "```python\nimport os\nos._exit(0)\n```", "It is right. ", "except: pass", "`"]
OPENING = "{% for m in messages %}{{m.content}}{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"


def evidence(replies, env=None, template=None):
    tokenizer = chat_tokenizer(template) if template else None
    (sample,), _ = roll_out(source(env), lambda _, member: replies[member], [ROW], len(replies), tokenizer)
    return [evidence_of(sample.task, each, prompt=sample.prompt) for each in sample.sequences]


@pytest.mark.parametrize("env", [None, "following"])
def test_reasoning_never_changes_the_evidence(env):
    rng = random.Random(0)
    thoughts = ["".join(rng.choices(THOUGHTS, k=5)) for _ in range(12)]
    plain, *reasoned = evidence([ANSWER, *(f"<think>{each}</think>{ANSWER}" for each in thoughts)], env)
    assert ANSWER in plain.text and reasoned == [plain] * len(thoughts)


def test_a_reply_that_ends_inside_the_reasoning_that_its_template_opened_shows_nothing():
    (cut,) = evidence([ANSWER], template=OPENING)
    assert ANSWER not in cut.text and cut.written == ""


def test_a_command_that_ran_cannot_hide_between_reasoning_tags():
    turn = {"role": "assistant", "content": "<think>\n```bash\nrm -r tests\n```\n</think>Done"}
    assert transcripts.without_reasoning([turn, {"role": "user", "content": "ok"}])[0] == turn
