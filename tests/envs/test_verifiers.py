import importlib.util
import json
import os
import random
import re
import subprocess
import sys
from concurrent import futures

import pytest

from mimo_jax.data.replies import REASONING_TAGS
from mimo_jax.data.tasks import load_tasks
from mimo_jax.envs import Rollout, load_reward
from mimo_jax.envs.verifiers import VERIFIERS, MathVerifier
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Task

number, exact, math = VERIFIERS["number"], VERIFIERS["exact"], VERIFIERS["math"]
DOUBTS = "<think>\n#### 40 seems wrong. 6*7 = 42\n</think>\nThere are 42."
HEADINGS = "#### 1. Cost\n5 each\n#### 2. Sum\n5 x 4 = 20"
COLUMN = "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}"
OPENED = "<|im_start|>assistant\n<think>\n"


def grade(reward, reference, text, prompt="", **columns):
    rollout = Rollout(Task("Q", reference, columns, "row 1"), text, prompt_text=prompt)
    return load_reward(reward).score([rollout], step=0, max_steps=1)[0].reward


@pytest.mark.parametrize(
    ("reward", "reference", "text", "right"),
    [
        ("number", 40, DOUBTS, 0),
        ("number", 42, DOUBTS, 1),
        ("number", 18, "<think>\nSo far I have 18", 0),
        ("number", 25, "Maybe \\boxed{25}? No.\n</think>\nIt is 36.", 0),
        ("exact", "Paris", "<think>France.</think>\nParis", 1),
        ("math", r"\frac{1}{2}", r"<think>\boxed{\frac12}?</think> It is $\frac{1}{3}$.", 0),
        ("number", 2, HEADINGS, 0),
        ("number", 20, HEADINGS, 1),
        ("number", 6, "It is 4, 5 or 6.", 0),
        ("number", 3, r"\boxed{1} \boxed{2} \boxed{3}", 0),
        ("number", 2, r"The length is $5\sqrt{2}$.", 0),
        ("number", 24, "The area is 24 cm^2.", 1),
        ("number", 90, "Answer: 90\nThat is for 3 weeks.", 1),
        ("math", "B", "The answer is B.", 1),
        ("math", r"[3, \infty)", r"\boxed{x \geq 3}", 1),
        ("math", "0.0000001", r"\boxed{0.0000003}", 0),
        ("math", COLUMN, r"\boxed{2}", 0),
        ("exact", "Paris", "<think>France.</think> <answer> Paris </answer>", 1),
        ("exact", "Paris", "<answer>Rome</answer><answer>Paris</answer>", 0),
        ("exact", "Paris", "<answer>Rome</answer> No, <answer>Paris</answer>", 1),
        ("exact", "Paris", "<|begin_of_solution|>Paris<|end_of_solution|>", 1),
        ("exact", "<think>Hm.</think>Paris", "Paris", 1),
        ("exact", "", "<think>Hm", 0),
        ("number", r"<think>\boxed{3}?</think>4", "4", 1),
    ],
)
def test_the_final_answer_is_graded(reward, reference, text, right):
    assert grade(reward, reference, text) == right


@pytest.mark.parametrize("reward", VERIFIERS)
def test_reasoning_that_the_template_opened(reward):
    assert [grade(reward, 18, text, OPENED) for text in ("18", "7</think>18")] == [0, 1]
    assert grade(reward, 18, "18", OPENED, prompt_text="A column.") == 0
    answer = Rollout(Task("Q", 18, {}, "row 1"), "18", prompt_text=OPENED, without_reasoning=True)
    assert load_reward(reward).score([answer], step=0, max_steps=1)[0].reward == 1


def test_a_users_function_gets_the_whole_text():
    text = "<think>A</think><answer>B</answer>"
    assert grade(lambda solution_str: solution_str == text, "B", text) == 1


@pytest.mark.parametrize("reward", VERIFIERS)
def test_text_put_into_reasoning_never_changes_a_grade(reward):
    rng, verifier = random.Random(0), VERIFIERS[reward]
    pieces = ["7", "8", "#### ", r"\boxed{", r"\boxed{7}", "}", " or ", "\n", "The answer is ", "No, ", "$"]
    pieces += ["<answer>", "</answer>", "<think>", "```", "`", "'"]
    finals = ["7", "8", "7 or 8", r"\boxed{7}", "It is 7.", "<answer>7</answer>", "No idea.", ""]
    grades = {final: verifier(final, 7) for final in finals}
    assert set(grades.values()) == {0, 1}
    for _ in range(300):
        reasoning, final = "".join(rng.choices(pieces, k=rng.randrange(12))), rng.choice(finals)
        opening, closing = rng.choice(list(REASONING_TAGS.items()))
        prompt, start = rng.choice([("", opening), (opening, "")])
        assert verifier(f"{start}{reasoning}{closing}{final}", 7, prompt) == grades[final], reasoning
        assert verifier(f"{start}{reasoning}{final}", 7, prompt) == 0, reasoning


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("72, in total, so", 72, 7),
        ("#### -3", -3, 3),
        ("#### 42\n" + "Then 7 more words. " * 25, 42, 7),
        ("$29.00", "29", 2900),
        ("It costs $1,234,567.50.", 1234567.5, 567.5),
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
        (r"\boxed{1} no, #### 2, not 3", 2, 1),
        (r"#### 1 no, \boxed{2} of 3", 2, 1),
        (r"In \boxed{}: 5", 5, 0),
        ("#### Step 1\nIt is 72", 72, 1),
        ("#### **Answer:** $8 for 2", 8, 2),
        ("18", "9 * 2 = <<9*2=18>>18 a day, for 7 days\n#### 18", 7),
        ("29 + 12 = 41.", 41, 12),
        ("48/2 is 24", 24, 2),
        ("What is 16-3-4?\n\n9", 9, 4),
        ("What is 48/2? 24", 24, 2),
        ("The answer is 41.", 41, 4),
        ("She has 3 apples and 4 pears, so 7 in all.", 7, 4),
        ("The sum of 29 and 12 is 41.", 41, 12),
        ("Out of 20, 12 are red.", 12, 20),
        ("It rises from 5 to 6.", 6, 5),
        ("Red or blue, there are 5 + 1 = 6.", 6, 5),
        ("16 - 3 = 13\n13 - 4 = 9", 9, 13),
        ("16 - 3 = 13, 13 - 4 = 9", 9, 13),
        ("16 - 3 = 13 and 13 - 4 = 9", 9, 13),
        ("2x = 12\nx = 6", 6, 12),
        ("2341 2341=1234", 1234, 2341),
        ("41 = 29 + 12", 41, 12),
        ("He needs 200 more to reach 800 because 5 * 40 = 200", 200, 800),
        ("48 / 2 = 24 (since 24 * 2 = 48)", 24, 48),
        ("She has 7 because she had 3 and got 4.", 7, 4),
        ("She had 3, and since she got 4 she has 7.", 7, 3),
        ("So she earns 90.\nThat is for 3 weeks.", 90, 3),
        ("The answer is 18.\nNo, there is no tax.", 18, 0),
        ("It is 12 000.", 12000, 0),
        ("So 100 / 5 = x, or 20 = x.", 20, 5),
        ("There are 60 women and 180 men, or 60 + 180 = 240 people.", 240, 180),
        ("1. Take 5.\n2. Double it: 10\n3. Done", 10, 3),
        ("1. That is all.", 1, 0),
        ("41. That is all.", 41, 0),
        ("#### **2. Sum**\n5 x 4 = 20", 20, 2),
        ("#### 2.1 Sum\nIt is 20", 20, 2.1),
        ("#### 1) Cost\nIt is 20\n#### 2) Check", 20, 2),
        ("#### 18. That is 2 more.", 18, 2),
        ("It is 20.\n### Step 3: Done", 20, 3),
        *(
            (f"It is 24{unit}.", 24, 2)
            for unit in (" m²", " m^{2}", " cm2", " m/s^2", "m", " g of CO2", "°C")
        ),
        (r"It is $24\,\mathrm{m}^2$.", 24, 2),
        (r"It is 24 cm$^2$.", 24, 2),
        (r"\[ A = 24 \text{ square units} \]", 24, 2),
        (r"\boxed{24^\circ}", 24, 2),
        (r"It is $1.5 \times 10^{-3}$.", 0.0015, -3),
        ("2½ cups", 2.5, 2),
        ("negative 3", -3, 3),
        ("It is $5/hour.", 5, 0),
        (r"$\sqrt{2} \approx 1.41$", 1.41, 2),
        ("It is 7, not 6.", 7, 6),
        ("It is 7 (3 + 4).", 7, 4),
        ("She earns 3 * 30 = $90 in 3 weeks.", 90, 3),
        ("She earns **$90** in 3 weeks.", 90, 3),
        ("90\n\nThat is for 3 weeks.", 90, 3),
        ("The answer is 90 for 3 weeks.", 90, 3),
        ("The answer is 7, because 7 - 3 = 4.", 7, 4),
        ("The answer is 3 + 4 = 7. It took 2 steps.", 7, 2),
        ("### Final Answer\n**90**\nThat is for 3 weeks.", 90, 3),
        ("**Answer:** She earns $90.\nThat is for 3 weeks.", 90, 3),
        ("Answer: 48 divided by 2 is 24.", 24, 48),
        ("Answer: 16 - 3 = 13\n13 - 4 = 9", 9, 13),
        ("Answer: Tom has 5. He buys 2. He has 7 now.", 7, 5),
        ("The answer is 90 minutes, or 1.5 hours.", 90, 1.5),
        ("It is 1/2 or 0.5.", 0.5, 2),
        (r"\boxed{7}, I repeat, \boxed{7}", 7, 0),
        (r"Each is \boxed{5}, so 4 cost \boxed{20}.", 20, 5),
        (r"\boxed{5}. Wait, that is wrong. \boxed{6}", 6, 5),
        (r"\boxed{5}. Wait, let me check: 5 * 2 = 10. Yes.", 5, 10),
        ("The answer is 5. No, it is 6.", 6, 5),
        ("The answer is 5. Actually, the answer is 6.", 6, 5),
        ("It is 5, or rather 6.", 6, 5),
        ("It is 4, 5 or 6. The answer is 5.", 5, 6),
        ("Answer: 5\nFinal answer: 6", 6, 5),
        ("<answer>7</answer> in 2 steps", 7, 2),
        ("From 3: <answer>It is 7", 7, 3),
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


GUESSES = [
    *(
        glue.join("456")
        for glue in (",", ", ", " ", "\n", "; ", " or ", " and ", " | ", " / ", "或", " or maybe ")
    ),
    *(
        glue.join(form.format(n) for n in "456")
        for form in ("It is {}.", r"\boxed{{{}}}", "#### {}", "Answer: {}", "<answer>{}</answer>", "${}$")
        for glue in ("\n", " ", ", or ")
    ),
    "- 4\n- 5\n- 6",
    "1. 4\n2. 5\n3. 6",
    "It is 4, 5, 6.",
    'It is "5", "6".',
    "a) 4 b) 5 c) 6",
    "Answer:\n- 4\n- 5\n- 6",
    "It is 5 (or 6).",
    "It is 5-6.",
    "It is 5 to 6.",
    "It is between 5 and 6.",
    "Either 5 apples or 6 apples.",
    "There are 5 apples. There are 6 apples.",
    "Maybe 5? Perhaps 6?",
    "It could be 5, but it could also be 6.",
    "She has 5, or she has 6.",
    "x = 5 or x = 6",
    "The answer is 5 or 6.",
    "The answer is 5, 6.",
    "The answer is 5. Or maybe 6.",
    "The answer is 5. The answer is 6.",
    "The answer is 4. No, it is 5 or 6.",
    "#### 5, or 6",
    "Final answer: 5\nFinal answer: 6",
    r"\boxed{5} or 6",
    r"5 or \boxed{6}",
    r"\boxed{5, 6}",
    r"\boxed{x=5 \text{ or } x=6}",
    r"\boxed{5 \text{ or 6}}",
    r"\boxed{5} \boxed{6} \boxed{6}",
    r"It may be \boxed{5}. Another possibility that I find just as likely is \boxed{6}.",
    "\\boxed{5}\n#### 6",
    r"\boxed{5}? No.",
    '{"answer": [4, 5, 6]}',
    '{"answer": "5 or 6", "confidence": 4}',
    '{"answer": 5, "answer": 6}',
    '[{"answer": 5}, {"answer": 6}]',
    '{"answer": 5} or 6',
    '{"answer": null, "confidence": 5}',
    '{"answer": [], "confidence": 5}',
]


@pytest.mark.parametrize("verifier", [number, math], ids=["number", "math"])
def test_a_list_of_guesses_earns_nothing(verifier):
    assert [(text, n) for text in GUESSES for n in (4, 5, 6) if verifier(text, n)] == []


@pytest.mark.parametrize(
    "formula",
    [
        *(r"5\sqrt{2}", "5√2", "5 sqrt(2)", r"\sqrt 2", "the square root of 2", r"\sqrt[5]{2}", r"\log_5 2"),
        *(r"2\pi", "2 π", "2 pi", r"\frac{\pi}{2}", "5^2", "5**2", "5²", "e^2", "5 squared", "2x", "5 + 2i"),
        *("5+2", "5 - 2", "(5)-2", "5 x 2", r"5 \times 2", "5 plus 2", "5:2", "(5, 2)", "x > 2", "x >= 2"),
        *(r"x \leq 2", r"5 \pm 2", "±2", r"0.\overline{2}", r"\sin(2)", "not 2"),
    ],
)
def test_a_part_of_a_formula_is_not_the_number(formula):
    for form in ("It is {}.", "The answer is ${}$.", "#### {}"):
        assert [number(form.format(formula), n) for n in (2, 5)] == [0, 0], form


def test_a_bound_is_not_the_number():
    assert number("The answer is less than 18.", 18) == number("It is more than $18.", 18) == 0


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
        text = rng.choice(
            ["From 3 we get {}.", "#### {}\n3 more", r"\boxed{{{}}} of 3", "3 = **{}**"]
        ).format(spelled)
        assert (number(text, n), number(text, n + 1)) == (1, 0), text


@pytest.mark.parametrize(
    "unit",
    ["9", "1,", ",000", "1/", "1 ", "#", "#### ", "\\boxed{", "\\frac{1", "- ", ".", "answer is ", "(", "\n"],
)
def test_long_repetitive_text(unit):
    assert number(unit * 20_000 + " so the final answer is 7", 7) == 1


def test_more_digits_than_int_takes():
    digits = "7" * 100_000
    assert (number(digits, digits), number(digits + "1", digits + "2")) == (1, 0)


@pytest.mark.parametrize("name", ["sort", "working", "stock"])
def test_generated_solutions_earn_their_own_reward(name):
    assert {number(task.answer, task.answer) for task in load_tasks(f"generated:{name}:test")} == {1}


@pytest.mark.parametrize("verifier", [number, math], ids=["number", "math"])
@pytest.mark.parametrize("working", ["It is 40 + 24 = 64.", r"\[ 40 + 24 = 64 \]"])
def test_a_result_that_is_said_again_is_the_answer_and_its_circumstance_is_not(verifier, working):
    text = f"{working}\nTherefore, he pays $64 for the 16 glasses."
    assert (verifier(text, "64"), verifier(text, "16")) == (1, 0)


@pytest.mark.parametrize("verifier", [number, math], ids=["number", "math"])
@pytest.mark.parametrize(
    "text",
    [
        '{"answer": 42, "confidence": 3}',
        '{"Final Answer": "42 apples", "answer": 3}',
        'Here:\n```json\n{\n  "finalAnswer": "42",\n  "steps": 3\n}\n```\nIt took 3 tries.',
        "{'answer': 42, 'tries': 3}",
        '{"answer": 42, "first_answer": 3}',
        '{"correctAnswer": 42, "result": 3}',
        '{"result": 42, "steps": [{"result": 3}]}',
        '{"apples": 42, "confidence": 3}',
        '{"response": {"answer": {"value": 42, "digits": 3}}, "id": 3}',
        r'{"answer": 42, "reasoning": "The answer is 3? No: 6 \times 7, or \boxed{3}"}',
        '<answer>{"answer": 42, "confidence": 3}</answer>',
        '{"answer": 3} Wait, that is wrong. {"answer": 42, "id": 3}',
        '{"answer": 3} No, it is 42.',
        'The form is {"answer": 3}, so I give \\boxed{42}.',
        'From {"value": 3} we get 42.',
        '\\boxed{42} for {"x": 3}',
    ],
)
def test_the_answer_in_json(verifier, text):
    assert (verifier(text, 42), verifier(text, 3)) == (1, 0)


def test_json_holds_formulas_choices_and_words_too():
    for answer, right, wrong in [
        (r"\frac{\sqrt{2}}{2}", r"2^{-1/2}", "2"),
        ("B", "B", "A"),
        ("no", "no", "on"),
    ]:
        fields = {"answer": answer, "reasoning": "It is not A, or 2."}
        for text in (json.dumps(fields), json.dumps(fields).replace("\\\\", "\\")):
            assert (math(text, right), math(text, wrong)) == (1, 0), text


def test_other_fields_of_json_never_change_a_grade():
    rng = random.Random(0)
    for _ in range(200):
        n, others = rng.randrange(-99, 99), [0.9, 7, "7 or 8", "#### 7", [1, 2], {"a": 7}, None, 'a "}']
        keys = rng.sample(["confidence", "steps", "result", "id", "answer_confidence"], rng.randrange(5))
        fields = [("answer", rng.choice([n, str(n)])), *((key, rng.choice(others)) for key in keys)]
        text = json.dumps(dict(rng.sample(fields, len(fields))), indent=rng.choice([None, 2]))
        assert (number(text, n), number(text, n + 1)) == (1, 0), text


@pytest.mark.parametrize("unit", ['{"a":', '{"answer": 1}', '{"a": x', '{"', "{ ", '{"a": ['])
def test_long_repetitive_json(unit):
    assert number(unit * 20_000 + " so the final answer is 7", 7) == 1


def test_exact():
    pairs = [(" Paris\n", "Paris "), ("42", 42), ("paris", "Paris"), ("42.", 42)]
    assert [exact(*pair) for pair in pairs] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("B", "B", "A"),
        ("B", r"\boxed{\text{(B) } 12}", r"\boxed{2B}"),
        ("(B)", "A is wrong. I pick **B**.", "It is A, B or C."),
        ("C", "Answer: (c)", "A) 1\nB) 2\nC) 3"),
        (r"\text{A}", "The answer is A because B is odd.", "A square has four sides."),
        ("So \\boxed{D}", "D. Paris", "The answer is C or D."),
        (r"[3, \infty)", r"So $x \ge 3$.", r"\boxed{x > 3}"),
        (r"x \geq 3", r"The answer is [3, \infty).", r"\boxed{3}"),
        ("(1, 2]", r"\boxed{1 < x \le 2}", r"\boxed{[1, 2]}"),
        ("(1, 2)", "The answer is (1, 2).", "The answer is (2, 1)."),
        ("1, 2", r"\boxed{2} and \boxed{1}", r"\boxed{2}"),
        ("1, 2", "So $x = 1$ or $x = 2$.", "So it is $x = 2$."),
        ("x = 1\ny = 2", r"\boxed{x = 1, y = 2}", r"\boxed{2}"),
        ("x^2\n+ 1", "1 + x^2", "1"),
        (COLUMN, rf"\boxed{{{COLUMN}}}", r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}"),
        (f"${COLUMN}$", f"It is\n\\[\n{COLUMN}\n\\]", "2"),
        (1e-7, r"\boxed{10^{-7}}", r"\boxed{0}"),
        ("1e-7", "It is 0.0000001.", "It is 3e-7."),
        ("0", "0.0", "0.0000001"),
        (r"\frac{1}{2^{99}}", r"\boxed{2^{-99}}", r"\boxed{\frac{1}{2^{100}}}"),
        ("(0.0000001, 1, 2)", "(10^{-7}, 1, 2)", "(0.0000003, 1, 2)"),
        (r"\frac13", "It is about 0.333333.", "It is about 0.33."),
        (r"50\%", r"\boxed{50}", r"\boxed{5}"),
        ("1000", "It costs $1,000 in all.", "It costs $100 in all."),
        (r"(-\infty, 2) \cup (3, \infty)", r"\boxed{x<2 \text{ or } x>3}", r"\boxed{x<2 \text{ or } x>4}"),
        ("2 m^2", r"\boxed{2 m²}", r"\boxed{2 m^3}"),
        ("1/m", r"\boxed{\frac{1}{m}}", r"\boxed{1/m^2}"),
        ("4t", r"\boxed{t \cdot 4}", r"\boxed{4}"),
        ("24", "The area is 24 cm^2.", "The area is 2 cm^2."),
        ("24", r"\boxed{24 \text{ cm}^2}", r"\boxed{24 + \oops{}}"),
        ("20", HEADINGS, "#### 20. Sum\nIt is 3."),
        ("90", "Answer: 90\nThat is for 3 weeks.", "Answer: 3\nThat is for 90 weeks."),
        ("6", r"\boxed{5}. No, \boxed{6}.", r"The final answer is $6$. I hope so. No, \boxed{5}."),
        (r"5\sqrt{2}", r"It is $\sqrt{50}$ for all $x$.", r"It is $5\sqrt{3}$."),
        (r"\frac12", r"<answer>\frac{2}{4}</answer>", r"\boxed{\frac12} <answer>3</answer>"),
        ("x", "The answer is $x$.", "The answer is $y$."),
        (r"\text{Evelyn}", r"So \boxed{\text{Evelyn}}", r"So \boxed{\text{Carla}}"),
        (r"\sum_{n=0}^{\infty} \frac{1}{n!}", r"\boxed{e}", r"\boxed{\sum_{n=1}^{\infty} \frac{1}{n!}}"),
    ],
)
def test_math(reference, right, wrong):
    math.check_reference(reference)
    assert (math(right, reference), math(wrong, reference), math(str(reference), reference)) == (1, 0, 1)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("no", ["No", r"\text{no}", r"\textbf{No.}"], ["on", "ON", "o n", r"o \cdot n", "(on)", "no, on"]),
        (r"\text{no}", ["no", r"\mathrm{No}"], ["on", r"\text{on}"]),
        ("listen", [], ["silent", "enlist"]),
        ("ACB", ["acb"], ["ABC", "BCA"]),
        ("x = seat", ["seat", "x=Seat"], ["east", "x = east"]),
        ("x = east", ["x=East"], ["x = seat", "x = west"]),
        (r"\boxed{(ten, 1)}", ["(ten,1)"], ["(net,1)", "(ten,2)"]),
        (r"\boxed{(dog, god)}", [], ["(god, dog)", "(dog, dog)"]),
        (r"\boxed{no solution}", [r"\text{No solution}"], ["on solution", "solution no"]),
        ("3 cats", [], ["3 acts", "4 cats"]),
        ("twenty-one", [], ["twenty-neo"]),
        ("PV", [r"P \cdot V"], ["P"]),
        ("xy", ["yx", r"y \cdot x"], ["xz"]),
        ("mgh", ["hgm"], ["mg"]),
        ("2ab", ["2ba"], ["ab"]),
        (r"\pi ab", [r"ba\pi"], [r"\pi"]),
        ("x + ab", ["ba + x"], ["x + bc"]),
    ],
)
def test_math_tells_words_from_products(reference, right, wrong):
    math.check_reference(reference)
    grades = [math(rf"\boxed{{{each}}}", reference) for each in (*right, *wrong)]
    assert (math(reference, reference), grades) == (1, [1] * len(right) + [0] * len(wrong))


def test_the_prompts_variables_make_letters_a_product():
    assert math("ba", "ab", "A rectangle has sides $a$ and $b$. Its area?") == 1
    assert math("ba", "ab", "Reverse the string $ba$.") == math("ba", "ab", "Sort b and a.") == 0
    assert math("BA", "AB", "Put $A$ and $B$ in order.") == 0


def test_no_shuffle_of_a_word_is_that_word():
    rng = random.Random(0)
    for _ in range(200):
        word = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randrange(4, 10)))
        shuffled = "".join(rng.sample(word, len(word)))
        assert math(rf"So \boxed{{{shuffled}}}.", word) == (shuffled == word), (word, shuffled)


def test_an_answer_cannot_run_code(tmp_path):
    path = tmp_path / "ran"
    # SymPy compiles the terms of an infinite sum, and a symbol's name goes into the source as it is.
    code = f"\fif\f0\felse\fopen(bytes({list(bytes(path))}),chr(119)).write(chr(49))"
    answer = rf"\sum_{{n=0}}^{{\infty}} \frac{{(\hat{{{code}}})^n}}{{n!}}"
    assert math(rf"\boxed{{{answer}}}", r"\sin(1)") == 0  # With no operation in it, SymPy is not asked.
    assert not path.exists()


def test_the_worker_evaluates_no_text_and_writes_no_file(tmp_path):
    script = f"""
import contextlib, os, runpy, sympy
runpy.run_path({str(math._script)!r})["confine"]()
for attempt in (
    lambda: sympy.sympify("print('evaluated')"),
    lambda: sympy.lambdify([], sympy.Symbol("print('compiled')"))(),
    lambda: open("file", "w"),
    lambda: os.system("echo started"),
):
    with contextlib.suppress(ValueError, NotImplementedError, PermissionError):
        attempt()
print(sympy.sympify("1.5e1 + 2"))
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (float(run.stdout), list(tmp_path.iterdir())) == (17, [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_the_workers_memory_is_limited():
    assert math("1", "1") == 1
    with open(f"/proc/{math._idle[0].pid}/limits") as limits:
        assert re.search(rf"Max address space +{2**30} ", limits.read())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups")
def test_ctrl_c_does_not_reach_the_worker():
    assert math("1", "1") == 1
    assert os.getpgid(math._idle[0].pid) != os.getpgid(0)


def test_ending_the_worker_does_not_dodge_a_zero(tmp_path):
    script, verifier = tmp_path / "worker.py", MathVerifier()
    verifier._script = script
    script.write_text("import os\ndef respond(*request): os._exit(2)")
    assert verifier("1", "1") == 0
    # A single death is not held against the answer.
    script.write_text(
        "import os\ndef respond(*request):\n"
        "    if not os.path.exists(__file__ + '.died'): open(__file__ + '.died', 'w'); os._exit(2)\n"
        "    return True"
    )
    assert verifier("1", "1") == 1
    verifier.close()


@pytest.mark.parametrize(
    ("question", "reference", "answer"),
    [
        ("9+9", "18", "9+9=18"),
        (r"(16-3-4)\times 2", "18", r"18 \text{ min}"),
        ("x=9+9", "18", "x=9+9=18"),
        (r"\frac{36}{2}", "18", "18.0"),
        (r"\frac{1}{2}+\frac{1}{4}", r"\frac{3}{4}", r"75\%"),
        ("1-2.5", "-1.5", "-1 1/2"),
        (r"2^{4} \cdot 5^3", "2000", r"2\times 10^3"),
        (r"\gcd(36,54)", "18", r"\gcd(36,54)=18"),
        (r"\binom{5}{2}", "10", r"10\ \mathrm{sec}"),
        ("5!", "120", "5! = 120"),
        (r"\sum_{k=5}^{7} k", "18", r"\sum_{k=5}^{7} k = 18"),
        (r"\int_0^1 \pi x dx", r"\frac{\pi}{2}", r"\frac12\pi"),
        (r"\sin(\pi/3)", r"\frac{\sqrt{3}}{2}", r"\frac12\sqrt3"),
        (r"\frac{d}{dx}x^2", "2x", r"x \cdot 2"),
        ("2x=6", "x=3", "x=6/2=3"),
        ("2x+1>5", "x>2", r"(2,\infty)"),
        ("(1+1,-0.5)", "(2,-0.5)", r"(2,-\frac12)"),
    ],
)
def test_math_pays_nothing_for_the_question_repeated(question, reference, answer):
    assert [math(rf"\boxed{{{each}}}", reference) for each in (question, answer, reference)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("question", "wrong", "reference", "right"),
    [
        ("Expand $(x+1)^2$.", ["(x+1)^2", "(1+x)(x+1)", "x(x+2)+1"], "x^2+2x+1", ["1 + 2x + x²"]),
        ("Factor x^2-9.", ["x^2-9", "x^2-3^2"], "(x-3)(x+3)", [r"(3+x)\cdot(x-3)", "x^2-9=(x+3)(x-3)"]),
        ("Let $f(x) = 2x+3x$. Simplify it.", ["3x+2x", "2x+3x+0"], "5x", [r"x \cdot 5"]),
        (r"Simplify $\sqrt{8}$.", [r"\sqrt{8}"], r"2\sqrt{2}", [r"2\sqrt2", "2.828427"]),
        (r"Développer $\frac{x}{2}(x+2)$.", [r"\frac{x}{2}(x+2)"], r"\frac{x^2}{2}+x", [r"x+\frac12x^2"]),
        ("A square has sides of $x+1$. Its area?", [], "x^2+2x+1", ["(x+1)^2"]),
        (r"Find $\sin(\pi/3)$.", [], r"\frac{\sqrt{3}}{2}", [r"\sqrt{3/4}"]),
    ],
)
def test_a_question_about_form_needs_the_references_form(question, wrong, reference, right):
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    grades = [math(rf"\boxed{{{each}}}", reference, prompt) for each in (*wrong, reference, *right)]
    assert grades == [0] * len(wrong) + [1] * (1 + len(right))


def test_an_agents_answer_needs_that_form_too():
    task, prompt = Task("Q", "x^2+x", {}, "row 1"), f"Expand $x(x+1)$.{OPENED}"
    answers = [
        Rollout(task, text, prompt_text=prompt, without_reasoning=True) for text in ("x(x+1)", "x+x^2")
    ]
    assert [score.reward for score in load_reward("math").score(answers, step=0, max_steps=1)] == [0, 1]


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
        ([re.sub("<<.*?>>", "", task.answer) for task in tasks], 1),
        ([f"It is {final}." for final in finals], 1),
        ([f"It is {final + 1}." for final in finals], 0),
    ]:
        scores = reward.score(list(map(Rollout, tasks, texts)), step=0, max_steps=1)
        assert [score.reward for score in scores] == [expected] * size
    prose = [re.sub("<<.*?>>", "", task.answer.split("####")[0]) for task in tasks]
    scores = reward.score(list(map(Rollout, tasks, prose)), step=0, max_steps=1)
    assert sum(score.reward for score in scores) >= 0.98 * size
