import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mimo_jax.envs.following import text
from mimo_jax.envs.following.checks import CHECKS

ENGLISH = "the weather was fine and we walked along the river until the evening"
GERMAN = "Das Wetter war schön und wir gingen bis zum Abend am Fluss entlang."

# Each kind, its arguments, replies that keep it, and replies that narrowly do not.
CASES = [
    ("keywords:existence", {"keywords": ["Cat", "dog"]}, ["CATS and a dog"], ["a cat", "a dog"]),
    ("keywords:existence", {"keywords": ["a.c", "(x"]}, ["a.c (x"], ["abc (x"]),
    ("keywords:frequency", {"keyword": "War", "relation": "at least", "frequency": 2}, ["war WARS"], ["war"]),
    ("keywords:frequency", {"keyword": ".", "relation": "less than", "frequency": 2}, ["abc."], ["a.b."]),
    ("keywords:forbidden_words", {"forbidden_words": ["Can", "x"]}, ["a scan, a candle"], ["I CAN.", "x"]),
    ("keywords:forbidden_words", {"forbidden_words": ["c++", ".*"]}, ["ccc"], ["in C++ too", "a .* b"]),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_relation": "at least", "let_frequency": 2},
        ["#a #b"],
        ["#abcdefghijklmnopqrstuvwxyz" + "abcdefghijklmnopqrstuvwxyz"],
    ),
    ("language:response_language", {"language": "de"}, [GERMAN, GERMAN.upper()], [ENGLISH, "12 + 30"]),
    ("language:response_language", {"language": "zh"}, ["今天天气很好，我们沿着河边走到了晚上。"], [GERMAN]),
    (
        "length_constraints:number_sentences",
        {"relation": "less than", "num_sentences": 2},
        ["A b."],
        ["No. Go"],
    ),
    (
        "length_constraints:number_paragraphs",
        {"num_paragraphs": 2},
        ["a\n***\nb", "***\na *** b\n***"],
        ["a\n\nb", "a *** *** b", "a *** b *** c"],
    ),
    ("length_constraints:number_words", {"relation": "at least", "num_words": 3}, ["don't go"], ["a - b"]),
    ("length_constraints:number_words", {"relation": "exactly", "num_words": 2}, ["a b"], ["a", "a b c"]),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Elm"},
        ['a\n\n"ELM, he said', "\n\na\n\n\n\nelm"],
        ["elm\n\na", "a\n\nelms", "a\nelm", "a\n\nelm\n\nb", 'a\n\n"'],
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, ["[a] [b]"], ["[[a]]", "[a] [b\n]"]),
    ("detectable_content:postscript", {"postscript_marker": "P.S."}, ["a\nP.S. b", "p. s. b"], ["PxSx b"]),
    ("detectable_content:postscript", {"postscript_marker": "P.P.S"}, ["P.P.S. b"], ["P.S. b"]),
    (
        "detectable_format:number_bullet_lists",
        {"num_bullets": 2},
        ["* a\n  - b", "**Title**\n* a\r\n* b"],
        ["* a * b", "* a\n* b\n* c"],
    ),
    ("detectable_format:constrained_response", {}, ["Well. My answer is no."], ["my answer is no"]),
    (
        "detectable_format:number_highlighted_sections",
        {"num_highlights": 2},
        ["*a* and **b**"],
        ["**a**", "*a* * *", "*a* *b\nc*"],
    ),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Part(", "num_sections": 2},
        ["Part( 1 a Part(2 b"],
        ["Part( 1 a Part( b", "part( 1 part( 2"],
    ),
    (
        "detectable_format:json_format",
        {},
        ['{"a": 1}', "```JSON\n[1]\n```"],
        ["So: [1]", "{'a': 1}", "[" * 9999],
    ),
    ("detectable_format:title", {}, ["a <<b>> c"], ["<< >>", "<<a\nb>>", "<a>", ">>a<<"]),
    ("combination:two_responses", {}, ["a\n******\nb"], ["a ****** a", "a *** b", "a ****** b ****** c"]),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Why (not)?"}, [" why (not)? So"], ["So: Why (not)?"]),
    ("startend:end_checker", {"end_phrase": "Bye now."}, ['"So. bye now."\n'], ["Bye now. So", "Bye now!"]),
    ("startend:end_checker", {"end_phrase": 'Say "hi"'}, ['So. Say "hi"'], ['Say "hi" now']),
    ("startend:quotation", {}, [' "a" '], ['"', '"a', '"a" b']),
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        ["I am HERE."],
        ["WELL-KNOWN Name 42", "DON'T go"],
    ),
    ("change_case:english_capital", {}, [ENGLISH.upper()], [ENGLISH.upper() + "s", GERMAN.upper()]),
    ("change_case:english_lowercase", {}, [ENGLISH], [ENGLISH.capitalize(), GERMAN.lower()]),
    ("punctuation:no_comma", {}, ["a; b"], ["1,000"]),
]


@pytest.mark.parametrize(("kind", "arguments", "kept", "broken"), CASES, ids=[case[0] for case in CASES])
def test_each_kind_tells_a_reply_from_a_near_miss(kind, arguments, kept, broken):
    pytest.importorskip("langdetect")
    assert [reply for reply in kept + broken if CHECKS[kind](reply, **arguments)] == kept


def test_the_cases_cover_all_25_kinds():
    assert {case[0] for case in CASES} == set(CHECKS)
    assert len(CHECKS) == 25


@pytest.mark.parametrize(
    ("passage", "count"),
    [
        ("", 0),
        ("... !", 0),
        ("One. Two! Three? Four", 4),
        ('He said "Go." She went.', 2),
        ("Dr. J. Smith paid 3.50 in the U.S. today.", 1),
        ("So do I. You too.", 2),
        ("1. Mix.\n2. Bake until 5. Eat.", 3),
        ("Well... maybe\nnot.", 1),
    ],
)
def test_sentences(passage, count):
    assert text.count_sentences(passage) == count


def test_own_words_leave_out_quotations_but_not_the_subject():
    prompt = "Write a riddle about the old grey cat."
    assert text.own_words('"WRITE a riddle, about the old" owls', [prompt]) == {"owls"}
    assert text.own_words("The old cat naps, naps", [prompt]) == {"the", "old", "cat", "naps"}
    assert text.own_words("Hi there! Hi there!", ["Hi there", "?"]) == set()
    assert len(text.own_words("今晚很好", [prompt])) == 4


def test_language_is_the_same_on_every_call_and_thread():
    pytest.importorskip("langdetect")
    doubtful = ["ok no", "a la carte", "si non", "via radio", "data set"]  # Unseeded, these waver.
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(text.language_of, doubtful * 12))
    assert found == found[: len(doubtful)] * 12


def test_no_text_makes_a_check_raise():
    pytest.importorskip("langdetect")
    rng = random.Random(0)
    pieces = [*"*[]<>\"'.-{\\ \n\r\0İß\ud800", "\n\n", "***", "```", "elm", "1"]
    for _ in range(60):
        reply = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert {type(CHECKS[kind](reply, **arguments)) for kind, arguments, *_ in CASES} == {bool}


@pytest.mark.slow
def test_hostile_text_of_a_megabyte_is_checked():
    """Quadratic work on it would take hours. A child can be stopped in the middle of a pattern."""
    pytest.importorskip("langdetect")
    script = """
import json, sys
from mimo_jax.envs.following import checks, text
cases, done = json.load(sys.stdin), 0
for unit in ("[", "<<", "*", " ", "\\n", "a", "a.", "a-", "a@", '"', "Part(", "1", "- \\n"):
    reply = unit * (2**20 // len(unit)) + "!"
    text.own_words(reply, ["a a a a b"])
    done += len([checks.CHECKS[kind](reply, **arguments) for kind, arguments in cases])
print(done)
"""
    cases = json.dumps([case[:2] for case in CASES])
    child = subprocess.run(
        [sys.executable, "-c", script], input=cases, text=True, capture_output=True, timeout=900
    )
    assert child.stdout.strip() == str(13 * len(CASES)), child.stderr
