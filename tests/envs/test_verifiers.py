import importlib.util
import random
from concurrent import futures

import pytest

from mimo_jax.data.tasks import load_tasks
from mimo_jax.envs import Rollout, load_reward
from mimo_jax.envs.verifiers import VERIFIERS, MathVerifier
from mimo_jax.errors import UserError

number, exact = VERIFIERS["number"], VERIFIERS["exact"]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("72, in total, so", 72, 7),
        ("#### -3", -3, 3),
        ("#### 42\n" + "Then 7 more words. " * 25, 42, 7),
        ("$29.00", "29", 2900),
        ("It costs $1,234,567.50.", 1234567.5, 567.5),
        ("1,2,3", 3, 123),
        ("1234,567", 567, 1234567),
        ("5-3", 3, -3),
        ("(5)-3", 3, -3),
        ("5 - 3", 3, -3),
        ("x=−3", -3, 3),
        ("a loss of -\\$5", -5, 5),
        ("答案是-3。", -3, 3),
        ("about .5", "1/2", 5),
        ("Done.5", 5, 0.5),
        ("3/4 of it", 0.75, 4),
        ("1 1/2 cups", 1.5, 0.5),
        ("0.333333", "1/3", 0.33),
        ("0.3", 0.1 + 0.2, 0.30001),
        ("1e-7", 1e-7, 2e-7),
        ("1000001", "1,000,001", 1000000),
        ("9007199254740993", 9007199254740993, 9007199254740992),
        ("60", "60 km/h", 6),
        ("50%", "50", 0.5),
        (r"\boxed{1{,}000} after 3 steps", 1000, 3),
        (r"\boxed{-\dfrac{1}{2}}", -0.5, 0.5),
        (r"\boxed{- 3}", -3, 3),
        (r"\boxed{2+3=5}", 5, 2),
        (r"\boxed{18 \text{ cm}^2}", 18, 2),
        (r"\boxed{1} no, #### 2, or 3", 2, 1),
        (r"#### 1 no, \boxed{2} or 3", 2, 1),
        (r"In \boxed{}: 5", 5, 0),
        ("#### Step 1\nIt is 72", 72, 1),
        ("#### **Answer:** $8 for 2", 8, 2),
        ("18", "9 * 2 = <<9*2=18>>18 a day, for 7 days\n#### 18", 7),
        ("4", "2 and 2, so the answer is 4.", 2),
    ],
)
def test_number(text, right, wrong):
    assert (number(text, right), number(text, wrong)) == (1, 0)


@pytest.mark.parametrize(
    "text",
    ["", "none", "1/0", "What is 4/2?", r"\boxed{2 or 3}", r"\boxed{3 or 2}", r"\boxed{2\pi}", "#### 2^5"],
)
def test_echoes_hedges_and_formulas_are_not_the_number(text):
    assert number(text, 2) == 0


@pytest.mark.parametrize(
    "reference",
    ["(3)", "3-", "#DIV/0!", "x < 3", "Paris", "", "2,5", "#### 2,5", "3 or 4", r"\sqrt{2}", [1], True],
)
def test_a_reference_is_never_guessed(reference):
    with pytest.raises(ValueError, match="is not"):
        number.check_reference(reference)


def test_random_numbers_in_every_spelling():
    rng = random.Random(0)
    for _ in range(300):
        n = rng.randrange(-(10 ** rng.randrange(1, 13)), 10 ** rng.randrange(1, 13))
        spelled = rng.choice([f"{n}", f"{n:,}", f"${n:,}.00", f"{n:,}".replace(",", "{,}")])
        text = rng.choice(["3 and {}.", "#### {}\n3 more", r"\boxed{{{}}} of 3", "3 = **{}**"]).format(
            spelled
        )
        assert (number(text, n), number(text, n + 1)) == (1, 0), text


@pytest.mark.parametrize(
    "unit", ["9", "1,", ",000", "1/", "1 ", "#", "#### ", "\\boxed{", "\\frac{1", "- ", "."]
)
def test_long_repetitive_text(unit):
    assert number(unit * 30_000 + " so 7", 7) == 1


def test_more_digits_than_int_takes():
    digits = "7" * 100_000
    assert (number(digits, digits), number(digits + "1", digits + "2")) == (1, 0)


def test_exact():
    pairs = [(" Paris\n", "Paris "), ("42", 42), ("paris", "Paris"), ("42.", 42)]
    assert [exact(*pair) for pair in pairs] == [1, 1, 0, 0]


def test_math_on_another_thread_and_after_an_answer_that_never_ends():
    verifier = MathVerifier(seconds=2)
    cases = [
        (r"So \boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        (r"So \boxed{2}", r"2\sqrt{3}", 0),
        ("It is $(x+1)^2$", r"Expand: \boxed{x^2+2x+1}", 1),
        ("The answer is 0.5", "4 / 8 is\n#### 1/2", 1),
        (r"\boxed{9^{9^{9^{9^9}}}}", "1", 0),
        ("The answer is 18.", 18, 1),
    ]
    try:
        with futures.ThreadPoolExecutor(1) as pool:
            assert list(pool.map(lambda case: verifier(*case[:2]), cases)) == [case[2] for case in cases]
        verifier.check_reference("x^2")
        with pytest.raises(ValueError, match="finds no expression"):
            verifier.check_reference("no idea")
    finally:
        verifier.close()


def test_math_without_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'mimo-jax\[math\]'"):
        MathVerifier().check_reference("1")


@pytest.mark.oracle
@pytest.mark.parametrize(("split", "size"), [("train", 7473), ("test", 1319)])
def test_gsm8k_as_published(test_data, split, size):
    tasks, reward = load_tasks(test_data / f"gsm8k/{split}.jsonl"), load_reward("number")
    reward.check(tasks)
    finals = [int(task.answer.split("####")[1].replace(",", "")) for task in tasks]
    for texts, expected in [
        ([task.answer for task in tasks], 1),
        ([f"It is {final}." for final in finals], 1),
        ([f"It is {final + 1}." for final in finals], 0),
    ]:
        scores = reward.score(list(map(Rollout, tasks, texts)), step=0, max_steps=1)
        assert [score.reward for score in scores] == [expected] * size
