import random

import pytest

from mimo_jax.data.replies import REASONING_TAGS, Markup, ReplyParser, final_answer

CHAT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "text", "answer"),
    [
        ("", " No tags.\n", " No tags.\n"),
        (CHAT, "<think>\nA\n</think>\n\nB", "B"),
        (CHAT, "\n<think>A", ""),
        (CHAT, "Well. <think>A", ""),
        ("", "A</think>B", "B"),
        (CHAT, "A</think>B", "B"),
        (CHAT + "<think>\n", "A</think>B", "B"),
        (CHAT + "<think>\n", "<think>A</think>B", "B"),
        (CHAT + "<think>\n", "A", ""),
        ("<｜User｜>Q<｜Assistant｜><think>\n", "A", ""),
        (CHAT + "<think>\nFirst,", " A", ""),
        (CHAT + "<think>\nFirst,", " A</think>B", "B"),
        (CHAT + "<think>\n\n</think>\n\n", "B", "B"),
        ("[INST]Q[/INST]", "[THINK]A</think>A[/THINK]B", "B"),
        ("[INST]Q[/INST][THINK]", "A", ""),
        # A prompt that only speaks of the tag opens nothing.
        ("Reason in <think> tags.\nQ: 1+1\n", "B", "B"),
        (CHAT.replace("Q", "<think> is a tag"), "B", "B"),
        ("[INST]<think>[/INST]", "B", "B"),
        # A second closing tag hides nothing, and a second reasoning earns nothing.
        (CHAT, "<think>A</think>B</think>C", "B</think>C"),
        (CHAT + "<think></think>", "B</think>C", "B</think>C"),
        (CHAT, "<think>A</think>B<think>A</think>C", "BC"),
        (CHAT, "<think>A</think>B<think>A", ""),
        (CHAT, "<think>```</think>B```", "B```"),
        *((CHAT, code, code) for code in ("Use `<think>`.", "```\n</think>\n```", "x.split('</think>')")),
    ],
)
def test_final_answer(prompt, text, answer):
    assert final_answer(text, prompt) == answer


@pytest.mark.parametrize(("opening", "closing"), REASONING_TAGS.items())
def test_every_spelling_of_reasoning(opening, closing):
    assert [final_answer(f"{opening}A{end}") for end in ("", f"{closing}B")] == ["", "B"]


def test_the_answer_is_what_a_server_gives_as_content():
    rng = random.Random(0)
    for _ in range(300):
        opened = rng.random() < 0.5
        text = "<think>" * (not opened) + "".join(rng.choices(["a", "\n", "<", "`", "</think>"], k=8))
        content = ReplyParser(Markup(reasons=True), thinking=opened).feed(text, final=True).content
        assert final_answer(text, CHAT + "<think>" * opened) == content.strip()


@pytest.mark.parametrize("unit", ["`", "``` ", "`a", "<think></think>", "</think>", "'<think>'"])
def test_long_repetitive_text(unit):
    assert final_answer(unit * 100_001 + "\nB").endswith("B")
