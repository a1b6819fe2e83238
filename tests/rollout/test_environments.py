"""In every environment and through every harness, a good script earns 1 and a lazy one 0."""

import contextlib
import shutil

import pytest
from support.agents import STOP, roll_out, source
from support.chats import chat_tokenizer

from mimo_jax.agents.harness import HARNESSES
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.rows import Row
from mimo_jax.rollout.demonstrations import demonstrate

SLOW = pytest.mark.slow
# An environment, a generator, and the system program that it needs.
FAMILIES = [
    ("general", "records", None),
    ("following", "constraints", None),
    ("code", "functions", "bwrap"),
    ("visual", "svg_scenes", "bwrap"),
    pytest.param("code", "repairs", "bwrap", marks=SLOW),
    pytest.param("general", "office", "bwrap", marks=SLOW),
    pytest.param("crash", "crashes", "gcc", marks=SLOW),
    pytest.param("visual", "html_pages", "chromium", marks=SLOW),
]


@pytest.mark.parametrize(("name", "generator", "program"), FAMILIES)
def test_good_and_lazy_policies(name, generator, program, request):
    if program:
        request.getfixturevalue("sandboxes")
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    tokenizer, one_turn = chat_tokenizer(), name in ("following", "visual") or generator == "functions"
    with contextlib.closing(source(name, harnesses=tuple(HARNESSES))) as played:
        agents = played.agents
        rows = agents.environment.generators[generator]("test")[: 2 if one_turn else len(HARNESSES)]
        tasks = [(index, agents.environment.task(Row(row, "row"))) for index, row in enumerate(rows)]
        replies = {}  # The good policy has learnt the demonstrations by heart.
        for context in demonstrate(agents, tasks, ChatFormat(tokenizer), tokenizer, [STOP]):
            text = ""
            for segment in context.segments:
                replies[text] = segment.tokens[:-1].tolist()
                text += tokenizer.spell(segment.tokens)
        samples, _ = roll_out(played, lambda text, lazy: "Done." if lazy else replies[text], rows, n=2)
    assert [[s.reward for s in sample.sequences] for sample in samples] == [[1, 0]] * len(rows)
    assert all((len(sample.sequences[0].generated) == 1) == one_turn for sample in samples)
