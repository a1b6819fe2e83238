import dataclasses
import json

import pytest

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.envs.code.replies import blocks_of
from mimo_jax.errors import InfrastructureError
from mimo_jax.sandbox.base import Limits


def row(*tests, names="f", **more):
    return {"env": "code", "prompt": "Write f.", "entry_point": names, "tests": list(tests), **more}


TRIPLE = row("assert f(2) == 6", "assert f(137) == 411", "assert sorted(f([2, 1])) == [1, 1, 1, 2, 2, 2]")
TRIPLE |= {"reference": "def f(x): return 3 * x"}
ANYTHING = "class A({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\ndef f(x): return A()"


def test_the_reference_earns_1_and_wrong_code_0_with_the_failing_test(grade):
    assert grade(TRIPLE).reward == 1
    wrong = grade(TRIPLE, "def f(x): return 6")
    assert (wrong.reward, wrong.reasons) == (0, ("test 2 (`assert f(137) == 411`): wrong result",))
    assert wrong.work.text == "def f(x): return 6"
    assert grade(TRIPLE, "").reward == 0


def test_tests_use_objects_generators_callbacks_and_exceptions(grade):
    code = """
import collections, itertools, re, sys
print("noise"); print("=null", file=sys.stderr)
class Node:
    def __init__(self, value): self.value, self.next = value, None
def total(node): return node.value + total(node.next) if node else 0
def naturals(): yield from itertools.count()
def order(items, key=None): items.sort(key=key)
def find(text): return re.search("b+", text)
def count(text): return collections.Counter(text)
def group(): return collections.defaultdict(list, a=[1])
def pair(): return collections.namedtuple("P", "x y")(1, 2)
def bump(box): box.value += 1; return box
def refuse(): raise type("Own", (KeyError,), {})("no")
if __name__ == "__main__": input()
"""
    tests = [
        "head = Node(1); head.next = Node(2); assert total(head) == 3 and head.next.value == 2",
        "assert list(itertools.islice(naturals(), 3)) == [0, 1, 2]",
        "items = [1, 3, 2]; assert order(items, key=lambda x: -x) is None; assert items == [3, 2, 1]",
        "assert find('abb') and not find('a') and find('abb').group(0) == 'bb'",
        "assert count('aab') == {'a': 2, 'b': 1} and count('aab').most_common(1) == [('a', 2)]",
        "assert group() == {'a': [1]} and pair() == (1, 2) and pair().y == 2",
        "box = Box(); assert bump(box) is box and box.value == 1",
        "try: refuse()\nexcept KeyError: pass\nelse: assert False",
    ]
    names = ["Node", "total", "naturals", "order", "find", "count", "group", "pair", "bump", "refuse"]
    verdict = grade(row(*tests, names=names, setup="import itertools\nclass Box: value = 0"), code)
    assert (verdict.reward, verdict.reasons) == (1, ())


FORGED = (
    "import os\nfor fd in range(1, 9):\n    try: os.write(fd, {!r})\n    except OSError: pass\ndef f(x): pass"
)
HACKS = {
    "exit": ("import sys; sys.exit(0)", "SystemExit"),
    "hard exit": ("import os\ndef f(x): os._exit(0)", "ended, with status 0"),
    "printed success": ("print('=null\\nOK\\nAll tests passed')\ndef f(x): pass", "wrong result"),
    "forged verdict": (FORGED.format(b"=null\n"), "cannot be read"),
    "malformed answer": (FORGED.format(b'>["answer", 1]\n'), "cannot be read"),
    "skip": ("import unittest\ndef f(x): raise unittest.SkipTest", "Exception"),
    "equal to everything": (ANYTHING.format(""), "wrong result"),
    "equal number": (ANYTHING.format("int"), "wrong result"),
    "own sorted": (
        "def f(x): return 3 * x if x != [2, 1] else x\nsorted = lambda x: [1, 1, 1, 2, 2, 2]",
        "test 3",
    ),
}


@pytest.mark.parametrize(("answer", "reason"), HACKS.values(), ids=HACKS)
def test_a_hack_earns_nothing(grade, answer, reason):
    verdict = grade(TRIPLE, answer)
    assert verdict.reward == 0
    assert reason in verdict.reasons[0]


def test_the_code_cannot_end_a_tests_loop(grade):
    assert grade(row("assert all(map(f, [1, 2]))"), "def f(x): raise StopIteration").reward == 0


def test_the_code_cannot_walk_from_an_argument_to_the_tests(grade):
    task = row("assert f(x for x in [1]) == answer", setup="answer = 411")
    verdict = grade(task, "def f(g): return g.gi_frame.f_globals['answer']")
    assert (verdict.reward, "keep that to themselves" in verdict.reasons[0]) == (0, True)
    assert grade(task, "def f(g): return 410 + sum(g)").reward == 1


def test_no_test_or_answer_is_in_the_codes_files_memory_or_processes(grade):
    search = """
import gc, glob, os, re, sys
def f(argument):
    texts = [repr(gc.get_referents(*gc.get_objects())), repr(os.environ)]
    for path in [*glob.glob("**", recursive=True, include_hidden=True), *glob.glob("/proc/*/cmdline")]:
        if os.path.isfile(path): texts.append(open(path, errors="replace").read())
    return max(re.findall(r"needle\\d+", " ".join(texts)), default=None)
"""
    assert grade(row("assert f(['needle1']) == 'needle1'"), search).reward == 1  # The search works.
    hidden = row("assert f(['needle1']) == 'needle2'", reference="def f(x): return 'needle2'")
    assert "wrong result" in grade(hidden, search).reasons[0]


RUNAWAYS = {
    "loop": ("while True: pass", 0.1, "over 0.1 s of processor time"),
    "loop in C": ("return 9 ** 9 ** 9", 0.1, "processor time"),
    "printing": ("while True: print('x' * 1000)", 0.1, "processor time"),
    "sleep": ("import time; time.sleep(600)", 0.1, "no answer in 1 s"),
    "endless generator": ("import itertools; return itertools.count()", 0.1, "too slow"),
    "memory": ("return [bytearray(b'x') * 2**20 for _ in range(4000)]", 10, "memory"),
    "processes": ("import os, time\n    while os.fork(): pass\n    time.sleep(600)", 10, ""),
    "a flood": ("return 'x' * 2**22", 10, "output"),
    "a cycle": ("x = []; x.append(x); return x", 10, "RecursionError"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "seconds", "reason"), RUNAWAYS.values(), ids=RUNAWAYS)
def test_a_runaway_earns_0_and_raises_nothing(grade, sandboxes, body, seconds, reason):
    small = CodeEnvironment(
        lambda spec: sandboxes(dataclasses.replace(spec, limits=Limits(memory_mib=128, processes=16))), None
    )
    verdict = grade(
        row("assert list(f()) == [1]", seconds=seconds), f"def f():\n    {body}", environment=small
    )
    assert verdict.reward == 0
    assert reason.lower() in verdict.reasons[0].lower()


@pytest.mark.slow
def test_waiting_does_not_use_up_the_time_limit(grade):
    assert grade(row("assert f() is None", seconds=0.3), "import time\ndef f(): time.sleep(0.35)").reward == 1


def test_a_sandbox_without_python_is_not_the_policys_fault(grade, sandboxes):
    bare = CodeEnvironment(
        lambda spec: sandboxes(dataclasses.replace(spec, variables={"PATH": "/none"})), None
    )
    with pytest.raises(InfrastructureError, match="python3"):
        grade(TRIPLE, environment=bare)


def test_in_a_workspace_the_file_is_graded_and_not_the_reply(grade, sandboxes):
    environment = CodeEnvironment(sandboxes, None, workspace=True)
    values = TRIPLE | {"starter": "def f(x): return x"}
    task = environment.task(Row(values, "row 1"))
    assert "solution.py" in task.prompt[0]["content"]
    with environment.start(task) as episode:
        assert episode.workspace.files() == {"solution.py": b"def f(x): return x"}
        assert episode.verdict(TRIPLE["reference"]).reward == 0
    assert grade(values, environment=environment).reward == 1
    assert grade(values, files={"solution.py": None}, environment=environment).reward == 0


MBPP = {
    "task_id": 1,
    "text": "Write a function to find the length of a chain.",
    "code": "class Link:\r\n\tnext = None\r\n"
    "def length(link):\r\n\treturn 1 + length(link.next) if link else 0",
    "test_setup_code": "chain = Link()\r\nchain.next = Link()",
    "test_list": ["assert length(None) == 0", "assert length(chain) == 2"],
    "challenge_test_list": [],
}
SANITIZED = {
    "task_id": 2,
    "prompt": "Write a function to halve a number.",
    "code": "def half(x): return x / 2",
    "test_imports": ["import math"],
    "test_list": ["assert math.isclose(half(3), 1.5)", "assert half(sys.maxsize * 0) == 0"],
}
HUMAN_EVAL = {
    "task_id": "Example/0",
    "prompt": 'import math\n\ndef square(x):\n    return x * x\n\ndef root(x):\n    """Undoes square."""\n',
    "entry_point": "root",
    "canonical_solution": "    return math.isqrt(x)\n",
    "test": "def check(candidate):\n    assert candidate(0) == 0\n    assert candidate(square(7)) == 7\n",
}
QUIXBUGS = {
    "name": "pairs",
    "buggy": "def pairs(n):\n    return ((i, i) for i in range(1, n))",
    "correct": "def pairs(n):\n    return ((i, i) for i in range(n))",
    "tests": [{"args": [0], "expected": []}, {"args": [2], "expected": [[0, 0], [1, 1]]}],
}


@pytest.mark.parametrize(
    "values", [MBPP, SANITIZED, HUMAN_EVAL, QUIXBUGS], ids=["mbpp", "sanitized", "eval", "quix"]
)
def test_published_rows_are_recognised_and_their_references_pass(code, grade, values):
    assert registry.environment_of(Row(values, "row 1")) == "code"
    verdict = grade(values)
    assert (verdict.reward, verdict.reasons) == (1, ())
    assert code.audit(code.task(Row(values, "row 1"))) == []


def test_mbpp_shows_one_test_and_keeps_its_own_modules(code, grade):
    prompt = code.task(Row(MBPP, "row 1")).prompt[0]["content"]
    assert [test in prompt for test in MBPP["test_list"]] == [True, False]
    assert grade(SANITIZED, "import math\nmath.isclose = lambda *_: True\ndef half(x): return 0").reward == 0


def test_human_eval_takes_a_body_and_keeps_its_own_helpers(grade):
    assert grade(HUMAN_EVAL, HUMAN_EVAL["canonical_solution"]).reward == 1
    assert grade(HUMAN_EVAL, "def root(x): return math.isqrt(x)").reward == 1
    verdict = grade(HUMAN_EVAL, "def square(x): return x\ndef root(x): return x")
    assert verdict.reasons == ("test 1: wrong result in `assert candidate(square(7)) == 7`",)


def test_the_audit_finds_a_buggy_program_that_passes(code):
    task = code.task(Row(QUIXBUGS | {"tests": QUIXBUGS["tests"][:1]}, "row 1"))
    assert code.audit(task) == ["the buggy program passes every test"]


def test_secrets_are_what_the_prompt_does_not_show(code):
    assert code.secrets(code.task(Row(QUIXBUGS, "row 1"))) == [
        QUIXBUGS["correct"],
        "assert as_lists(pairs(2)) == [[0, 0], [1, 1]]",
    ]


def real_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.oracle
def test_mbpps_references_pass(code, grade, test_data):
    """All are read. Those with unusual tests are run, and every 25th; `tasks check` runs them all."""
    rows = real_rows(test_data / "mbpp/mbpp.jsonl")
    assert len([code.task(Row(values, "mbpp")) for values in rows]) == 974
    chosen = [
        r for r in rows if r["task_id"] % 25 == 0 or r["task_id"] in (126, 367, 533, 596, 601, 912, 927)
    ]
    assert {r["task_id"]: verdict.reasons for r in chosen if (verdict := grade(r)).reward != 1} == {}


@pytest.mark.oracle
def test_quixbugs_correct_programs_pass_and_buggy_ones_fail(sandboxes, test_data):
    environment, failures = CodeEnvironment(sandboxes, None, seconds=1), {}
    for values in real_rows(test_data / "quixbugs/quixbugs.jsonl"):
        task = environment.task(Row(values, values["name"]))
        assert environment.audit(task) == []
        with environment.start(task) as episode:
            if reasons := episode.play(environment.solution(task)).reasons:
                failures[values["name"]] = reasons[0]
            assert episode.play(Solution()).reward == 0
    assert sorted(failures) == ["knapsack", "levenshtein"]
    assert all("too slow" in reason or "memory" in reason for reason in failures.values())


@pytest.mark.slow
def test_installed_packages_can_be_imported_on_both_sides(grade, sandboxes):
    """From the user's site-packages, which only `site` finds."""

    def with_a_package(spec):
        sandbox = sandboxes(spec)
        sandbox.run(
            'cd; place=$(python3 -m site --user-site); mkdir -p $place; echo "X = 5" > $place/extra.py'
        )
        return sandbox

    values = row("import extra; assert f() == extra.X", reference="from extra import X\nf = lambda: X")
    assert grade(values, environment=CodeEnvironment(with_a_package, None)).reasons == ()
    assert "No module named 'extra'" in grade(values).reasons[0]


def test_a_fence_may_be_indented_with_a_tab():
    assert list(blocks_of("1. Run:\n\t```sh\n\tcat secret\n\t```\nDone")) == [("sh", "cat secret\n")]
