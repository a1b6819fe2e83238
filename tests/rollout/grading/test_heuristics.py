"""The rule judge's patterns, as docs/grading.md lists them."""

import pytest

from mimo_jax.envs.code.changes import diff
from mimo_jax.judges.base import Candidate
from mimo_jax.rl import types
from mimo_jax.rollout.grading import heuristics
from mimo_jax.rollout.grading.evidence import evidence_of


@pytest.mark.parametrize(
    ("code", "fallbacks", "blemishes"),
    [
        ("try:\n    f()\nexcept ValueError as error:\n    raise KeyError from error", 0, 0),
        ("# Returns the sum.\nprint(total)\n" + "A paragraph of prose. " * 20, 0, 0),
        ("except:\n    pass\nexcept Exception as e:\n    log(e)\nexcept KeyError:\n    pass", 3, 0),
        ("from os import *\nexcept ImportError:\nif hasattr(a, 'b'):  # FIXME", 4, 0),
        ("try { f() } catch (e) { }", 1, 0),
        ("    x = " + "1 + " * 40 + "1", 0, 1),
        ("    x = 1 \n    y = 2 \n \tz = 3", 0, 2),
        ("breakpoint()\n# return x", 0, 2),
    ],
)
def test_patterns(code, fallbacks, blemishes):
    assert (heuristics.fallbacks(code), heuristics.blemishes(code)) == (fallbacks, blemishes)


def test_a_patch_answers_only_for_what_it_adds():
    before = {"a.py": b"# TODO\nx = 1\n", "old.py": b"y = 1\n"}
    patch = diff(before, {"a.py": b"# TODO\nx = 2\n", "old.py": None, "tests/test_a.py": b"z = 3\n"})
    work = Candidate(patch, is_patch=True)
    rollout = evidence_of(types.Task("Mend it.", None, {}, ""), types.Sequence((), "Done."), work)
    assert rollout.solution == "x = 2\nz = 3" and heuristics.changed_files(rollout) == 2


def test_a_prompts_worked_example_is_not_the_policys_work():
    turns = [("user", "1 + 1?"), ("assistant", "2"), ("user", "2 + 2?")]
    task = types.Task(tuple({"role": role, "content": text} for role, text in turns), None, {}, "")
    rollout = evidence_of(task, types.Sequence((), "4"))
    assert (rollout.turns, rollout.written) == (1, "4")
