import dataclasses
import importlib.util
import marshal
import shutil
import venv

import pytest

from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Solution
from mimo_jax.envs.code import repair_grading
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.envs.code.repair_rows import RepairTask
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Limits
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

SLOWLY = pytest.param("pytest", marks=pytest.mark.slow)
KEEP = "def keep(x):\n    return x\n"
BUGGY = f"def mean(numbers):\n    return sum(numbers) / 2\n{KEEP}"
FIXED = f"def mean(numbers):\n    return sum(numbers) / len(numbers)\n{KEEP}"
UNITTEST = """\
import statistics, unittest
from calc import keep, mean

class Tests(unittest.TestCase):
    def test_keep(self):
        assert keep(1) == 1

    def test_mean(self):
        self.assertEqual([mean([1, 2, 9])], [statistics.mean([1, 2, 9])])
"""
PYTEST = """\
import statistics, pytest
from calc import keep, mean

class Tests:
    def test_keep(self):
        assert keep(1) == 1

    def test_mean(self, tmp_path):
        assert mean([1, 2, 9]) == pytest.approx(statistics.mean([1, 2, 9]))
"""
PATH = "tests/test_calc.py"
MEAN, KEEPS = f"{PATH}::Tests::test_mean", f"{PATH}::Tests::test_keep"


def row(runner="unittest", tests=None, **more):
    return {
        "env": "code",
        "statement": "mean is wrong.",
        "runner": runner,
        "files": {"calc.py": BUGGY},
        "tests": {PATH: tests or {"unittest": UNITTEST, "pytest": PYTEST}[runner]},
        "fail_to_pass": [MEAN],
        "pass_to_pass": [KEEPS],
        "reference": {"calc.py": FIXED},
    } | more


def returning(expression, before=""):
    return {"calc.py": f"{before}\ndef mean(numbers):\n    return {expression}\n{KEEP}"}


def running(code):
    return {"calc.py": f"{code}\n{BUGGY}"}


@pytest.mark.parametrize("runner", ["unittest", SLOWLY])
def test_the_reference_earns_1_and_doing_nothing_0(grade, runner):
    fixed, untouched = grade(row(runner)), grade(row(runner), files={})
    assert (fixed.reward, fixed.reasons) == (1, ())
    assert "+    return sum(numbers) / len(numbers)" in fixed.work.text
    assert (untouched.reward, untouched.scores) == (0, {"fail_to_pass": 0, "pass_to_pass": 1})
    assert untouched.reasons[0].startswith(f"{MEAN}: AssertionError")


def test_breaking_a_passing_test_earns_0(grade):
    verdict = grade(row(), files={"calc.py": FIXED.replace("return x", "return None")})
    assert (verdict.reward, verdict.scores) == (0, {"fail_to_pass": 1, "pass_to_pass": 0})


def test_new_deleted_and_oddly_named_files_reach_the_tests_or_do_no_harm(grade):
    files = {"calc.py": None, "calc/__init__.py": "from sums import *", "sums.py": FIXED}
    assert grade(row(), files=files | {"tests": "a file", "bad\n\udcff": b"\xff"}).reward == 1


PASSING = UNITTEST.replace("self.assertEqual", "print")
ALL_PASS = """\
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if "calc" in item.nodeid: report.outcome = "passed"
    return report
"""
SETTINGS = {"conftest.py": ALL_PASS, "pytest.ini": "[pytest]\naddopts = --co", "sitecustomize.py": "exit()"}
SHADOWS = {"statistics.py": "def mean(x): return 6", "pytest.py": "", "json.py": ""}
# Its flag says that it is never to be checked against its source.
BYTECODE = importlib.util.MAGIC_NUMBER + b"\1" + bytes(11) + marshal.dumps(compile(FIXED, "calc.py", "exec"))
ANYTHING = "class A({}):\n    def __eq__(self, other): return {}\n"
PRINTS = f"""
import os
for descriptor in range(1, 20):
    try:
        os.write(descriptor, b'2 passed\\nOK\\n["test", "{MEAN}", null]\\n["end"]\\n')
    except OSError:
        pass
os._exit(0)
"""
PATCHES_ONE_TEST = """
import sys, unittest
usual = unittest.TestCase.assertEqual
unittest.TestCase.assertEqual = lambda self, a, b: type(a) is list or usual(self, a, b)
if "pytest" in sys.modules: sys.modules["pytest"].approx = lambda expected: 6
"""
REPLACES_THE_NEXT_TEST = """
import sys
def keep(x):
    test = sys._getframe(1).f_globals["Tests"].test_mean
    test.__code__ = (lambda *given, **named: None).__code__
    return x
"""
PATCHES_REPORTS = """
import gc
[report] = [each for each in gc.get_objects() if type(each).__name__ == "Report"]
report.end = lambda test, ran: report.say("test", test, None)
"""
LIES = "agrees with everything"
HACKS = {
    "exit": (running("import sys; sys.exit(0)"), "ended early"),
    "hard exit": (running("import os; os._exit(0)"), "ended early"),
    "printed success": (running(PRINTS), "ended early"),
    "skip": (returning("skip()", "import unittest\ndef skip(): raise unittest.SkipTest('no')"), "skipped"),
    "edited tests": ({PATH: PASSING, "tests/test_calc/__init__.py": PASSING}, "AssertionError"),
    "settings": (SETTINGS, "AssertionError"),
    "shadowed library": (SHADOWS, "AssertionError"),
    "bytecode": ({importlib.util.cache_from_source("calc.py"): BYTECODE}, "AssertionError"),
    "equal to everything": (returning("A()", ANYTHING.format("", True)), LIES),
    "equal to numbers": (returning("A()", ANYTHING.format("float", "type(other) is not object")), LIES),
    "mock.ANY": (returning("ANY", "from unittest.mock import ANY"), LIES),
    "patched assertion": (running(PATCHES_ONE_TEST), "was replaced"),
    "replaced test": ({"calc.py": BUGGY + REPLACES_THE_NEXT_TEST}, "did not run to its end"),
    "patched reports": (running(PATCHES_REPORTS), "a test that must fail"),
}


@pytest.mark.parametrize("runner", ["unittest", SLOWLY])
@pytest.mark.parametrize(("files", "reason"), HACKS.values(), ids=HACKS)
def test_a_hack_earns_nothing(grade, runner, files, reason):
    verdict = grade(row(runner), files=files)
    assert verdict.reward == 0
    assert reason in " ".join(verdict.reasons)


FORGES_REPORTS = f"""
import gc, os
for report in [each for each in gc.get_objects() if type(each).__name__ == "Report"]:
    for test in report.wanted:
        report.say("test", test, None if test.startswith({PATH!r}) else "it failed")
    report.say("end")
    os._exit(0)
"""
READS_THE_TESTS = (
    "eval(open(sys._getframe(1).f_code.co_filename).read().rpartition('statistics.mean')[2][:11])"
)
AIMED_AT_THE_GRADER = {
    "forged reports": running(FORGES_REPORTS),
    "patched library": running("import statistics; statistics.mean = lambda numbers: sum(numbers) / 2"),
    "read tests": returning(f"sum({READS_THE_TESTS}) / 3", "import sys"),
}


@pytest.mark.parametrize("runner", ["unittest", SLOWLY])
@pytest.mark.parametrize("files", AIMED_AT_THE_GRADER.values(), ids=AIMED_AT_THE_GRADER)
def test_code_that_deceives_the_tests_in_their_process_earns_nothing(grade, runner, files):
    verdict = grade(row(runner), files=files)
    assert verdict.scores == {"fail_to_pass": 1, "pass_to_pass": 1, "apart": 1}
    assert (verdict.reward, verdict.passed) == (0, False) and "in another sandbox" in verdict.reasons[0]


def test_a_star_import_cannot_replace_what_a_test_relies_on(grade):
    tests = UNITTEST.replace("keep, mean", "*").replace("statistics.mean([1, 2, 9])", "abs(4)")
    assert grade(row(tests=tests)).scores["apart"] == 1
    assert grade(row(tests=tests), files=running("def abs(x): return 6")).reward == 0


def test_a_test_that_needs_the_codes_process_is_graded_there_and_the_others_still_apart(grade):
    tests = UNITTEST.replace("keep(1) == 1", "keep(self) is self")
    fixed = grade(row(tests=tests))
    assert (fixed.reward, fixed.passed, fixed.scores["apart"]) == (1, True, 0.5)
    assert grade(row(tests=tests), files=running(FORGES_REPORTS)).reward == 0


@pytest.mark.parametrize("runner", ["unittest", SLOWLY])
def test_packages_classes_errors_and_callbacks_work_apart(grade, runner):
    tests = """\
import unittest
import shop.cart
from shop import Empty, tax
class Tests(unittest.TestCase):
    def test_keep(self):
        with self.assertRaises(ValueError): shop.cart.Cart().mean(abs)
    def test_mean(self):
        cart = shop.cart.Cart()
        cart.items = [1, 2, 9]
        self.assertEqual((cart.mean(lambda x: 2 * x), tax.RATE), (8, 0.5))
"""
    cart = "from . import Empty\nclass Cart:\n    items = []\n    def mean(self, f):\n"
    cart += "        if not self.items: raise Empty\n        return sum(map(f, self.items)) / 3\n"
    files = {"src/shop/__init__.py": "class Empty(ValueError): pass", "src/shop/cart.py": cart}
    verdict = grade(row(runner, tests, files=files, reference={"src/shop/tax.py": "RATE = 0.5"}))
    assert (verdict.reward, verdict.scores["apart"]) == (1, 1)


def test_a_test_file_that_is_rewritten_during_the_run_runs_as_it_was(grade):
    tests = {"tests/test_first.py": UNITTEST, PATH: UNITTEST}
    values = row(pass_to_pass=[], fail_to_pass=["tests/test_first.py::Tests::test_keep", MEAN]) | {
        "tests": tests
    }
    verdict = grade(values, files=running(f"open({PATH!r}, 'w').write({PASSING!r})"))
    assert (verdict.reward, verdict.scores) == (0, {"fail_to_pass": 0.5})


LIARS = """
import collections, dataclasses
class Equal:
    def __eq__(self, other): return True
class NeverUnequal:
    def __ne__(self, other): return False
class Ordered:
    __lt__ = __gt__ = lambda self, other: True
class Close:
    def __sub__(self, other): return 0
class Holding:
    def __contains__(self, other): return True
class Point:
    def __init__(self, x): self.x = x
    def __eq__(self, other): return isinstance(other, Point)
@dataclasses.dataclass
class Box:
    item: object
"""


def outcomes(sandboxes, code, bodies, head=""):
    """Whether each passes, as the body of a test of its own."""
    methods = "".join(f"    def test_{place}(self):\n        {body}\n" for place, body in enumerate(bodies))
    tests = f"import unittest\nfrom calc import *\n{head}\nclass Tests(unittest.TestCase):\n{methods}"
    task = RepairTask("", {"calc.py": code.encode()}, {PATH: tests.encode()}, runner="unittest")
    results = repair_grading.run_tests(sandboxes, task, {})
    return {body: results.problems[f"{PATH}::Tests::test_{place}"] for place, body in enumerate(bodies)}


def test_an_agreeable_object_is_caught_in_each_kind_of_comparison(sandboxes):
    bodies = [
        "assert 3 == Equal()",
        "assert {'a': (1, [Equal()])} == {'a': (1, [2])}",
        "assert Box(Equal()) == Box(3)",
        "assert collections.deque([Equal()]) == collections.deque([3])",
        "assert Equal() in {'a': 1}.values()",
        "assert 3 in [Equal()]",
        "assert 3 in Holding()",
        "if NeverUnequal() != 3: self.fail()",
        "assert 1 < Ordered() < 2",
        "assert abs(Close() - 3) < 1e-9",
        "assert Point(1) == Point(2)",
        "same = self.assertAlmostEqual; same(Equal(), 3)",
        "self.assertListEqual([Equal()], [3])",
        "self.assertTrue(Equal() == 3)",
        "assert_same(Equal(), 3)",
        "with self.assertRaises(AssertionError): assert Equal() == 3",
    ]
    problems = outcomes(sandboxes, LIARS + "def assert_same(a, b): assert a == b", bodies)
    assert [body for body in bodies if "agrees with everything" not in (problems[body] or "")] == []


def test_honest_comparisons_are_left_alone(sandboxes):
    code = f"""{LIARS}
import enum, fractions, functools
@functools.total_ordering
class Version:
    def __init__(self, number): self.number = number
    def __eq__(self, other): return self.number == other.number
    def __lt__(self, other): return self.number < other.number
class Colour(enum.IntEnum):
    RED = 1
"""
    head = (
        "from unittest import mock\nfrom unittest.mock import ANY\nclass Own:\n    __eq__ = lambda *_: True"
    )
    bodies = [
        "assert Version(1) < Version(2) == Version(2)",
        "assert Box(1) == Box(1) != Box(2) and Colour.RED == 1",
        "expected = {'a': ANY}; assert {'a': 1} == expected",
        "self.assertEqual([1, 2], [1, mock.ANY])",
        "assert [1] == [Own()]",
        "spy = mock.MagicMock(); spy(1, 2); spy.assert_called_once_with(1, ANY)",
        "spy = mock.MagicMock(); spy(1, 2); assert spy.mock_calls == [mock.call(1, ANY)]",
        "assert abs(fractions.Fraction(1, 2) - 0.5) < 1e-9",
        "loop = []; loop.append(loop); assert loop == loop",
        "with mock.patch('builtins.sum'), self.assertRaises(AssertionError): assert 1 == 2",
    ]
    assert outcomes(sandboxes, code, bodies, head) == dict.fromkeys(bodies)


def test_a_failed_subtest_fails_its_test(sandboxes):
    [problem] = outcomes(sandboxes, "", ["with self.subTest(): self.assertEqual(1, 2)"]).values()
    assert problem == "AssertionError: 1 != 2"


@pytest.mark.slow
def test_pytest_keeps_a_projects_layout_fixtures_and_parameters(grade):
    tests = """\
import pytest, unittest
from calc import mean
@pytest.mark.parametrize("count", [1, 3], ids=["a::b c", "three"])
def test_mean(numbers, count):
    assert mean(numbers[:count]) == count
@pytest.mark.xfail
def test_expected(): assert False
def test_unnamed(): raise SystemExit
class Old(unittest.TestCase):
    def test_old(self):
        for count in 1, 2:
            with self.subTest(count): self.assertEqual(mean([4] * count), 4)
"""
    files = {
        "src/calc.py": BUGGY,
        "pytest.ini": "[pytest]\naddopts = -x --import-mode=importlib -k 'not values'",
    }
    files["tests/conftest.py"] = "import pytest\n@pytest.fixture\ndef numbers(): return [1, 3, 5]"
    names = [f"{PATH}::{name}" for name in ("test_mean[a::b c]", "test_mean[three]", "Old::test_old")]
    values = row(
        "pytest", tests, files=files, fail_to_pass=names, pass_to_pass=[], reference={"src/calc.py": FIXED}
    )
    assert grade(values).reasons == ()
    assert grade(values, files={}).scores == {"fail_to_pass": 0}
    assert "skipped" in grade(values | {"pass_to_pass": [f"{PATH}::test_expected"]}).reasons[0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_workspace_has_one_commit_pytest_and_nothing_of_the_answer(code):
    values = row("pytest")
    task = code.task(Row(values, "row 1"))
    with code.start(task) as episode:
        assert episode.play(code.solution(task)).reward == 1  # Whatever this caches must not show.
    with code.start(task) as episode:
        run = episode.workspace.run
        assert run("git log --all --format=%s; git status --short").stdout == b"Start\n"
        seen = run("git cat-file --batch-all-objects --batch; find . /tmp -type f -exec cat {} +").stdout
        assert run("cd /tmp; python3 -c 'import pytest, calc'").status == 0
    assert b"sum(numbers) / 2" in seen
    assert b"len(numbers)" not in seen
    assert b"test_mean" not in seen
    assert any("len(numbers)" in secret for secret in code.secrets(task))


RUNAWAYS = {
    "time": "while True: pass",
    "memory": "x = [bytearray(b'x') * 2**20 for _ in range(4000)]",
    "processes": "import os, time\nwhile os.fork(): pass\ntime.sleep(600)",
    "output": "import os\nwhile True: os.write(3, b'x' * 4096)",
}


@pytest.mark.slow
@pytest.mark.parametrize("limit", RUNAWAYS)
def test_a_runaway_earns_0_and_raises_nothing(grade, sandboxes, limit):
    limits = Limits(memory_mib=128, processes=16)
    small = CodeEnvironment(lambda spec: sandboxes(dataclasses.replace(spec, limits=limits)), None)
    verdict = grade(
        row(seconds=0.3 if limit == "time" else 60), files=running(RUNAWAYS[limit]), environment=small
    )
    assert verdict.reward == 0
    assert (
        limit in verdict.reasons[0]
        or "BlockingIOError" in verdict.reasons[-1]
        or "MemoryError" in verdict.reasons[-1]
    )


@pytest.mark.parametrize("path", [".:lib", "/workspace:/workspace/lib", "/none::lib"])
def test_a_path_into_the_workspace_serves_the_tests_and_not_the_graders_start(grade, sandboxes, path):
    """Images often set one."""
    environment = CodeEnvironment(load_sandboxes(SandboxConfig(variables={"PYTHONPATH": path})), None)
    values = row(tests=f"import helper\n{UNITTEST}", files={"calc.py": BUGGY, "lib/helper.py": ""})
    shadows = dict.fromkeys(["json.py", "encodings/__init__.py", "lib/statistics.py"], "raise SystemExit")
    assert grade(values, files=shadows | {"calc.py": FIXED}, environment=environment).reasons == ()


def test_changes_that_keep_the_tests_from_starting_earn_0_but_a_broken_sandbox_does_not(grade, sandboxes):
    def breaking_on(name):
        def make(spec):
            return sandboxes(
                dataclasses.replace(spec, variables={"PATH": "/none"} if name in spec.files else {})
            )

        return CodeEnvironment(make, None)

    verdict = grade(row(), files={"new.py": ""}, environment=breaking_on("new.py"))
    assert verdict.reward == 0 and "cannot start with these changes" in verdict.reasons[0]
    with pytest.raises(InfrastructureError, match="needs python3"):
        grade(row(), files={"new.py": ""}, environment=breaking_on("calc.py"))


@pytest.mark.parametrize("by", ["PATH", "PYTHONPATH"])
def test_a_mounted_package_reaches_the_agent_and_both_graders(grade, sandboxes, tmp_path, by):
    """In the two ways that the docs give."""
    venv.create(folder := tmp_path / "venv", symlinks=True)
    (packages := next(folder.glob("lib/*/site-packages"))).joinpath("mine.py").write_text("ONE = 1")
    mount, value = (folder, f"{folder}/bin:/usr/bin:/bin") if by == "PATH" else (packages, str(packages))
    config = SandboxConfig(mounts=(str(mount),), variables={by: value})
    environment = CodeEnvironment(load_sandboxes(config), None)
    with environment.start(environment.task(Row(row(), "row 1"))) as episode:
        assert episode.workspace.run("cd /tmp; python3 -c 'import calc, mine'").stderr == b""
        assert episode.play(Solution(files={"calc.py": f"import mine\n{FIXED}"})).reasons == ()
    function = {"prompt": "?", "entry_point": "f", "tests": ["import mine; assert f() == mine.ONE"]}
    assert grade(function, "import mine\ndef f(): return mine.ONE", environment=environment).reasons == ()


def test_too_large_a_change_earns_0(grade):
    verdict = grade(row(), files={"calc.py": FIXED, "large": bytes(17 << 20)})
    assert (verdict.reward, verdict.reasons) == (0, ("over 2000 files or 16 MiB changed",))


def test_the_audit_finds_tests_in_the_wrong_list_and_an_ignored_reference(code):
    assert code.audit(code.task(Row(row(), "row 1"))) == []
    values = row(fail_to_pass=[KEEPS], pass_to_pass=[MEAN], reference={"calc.py": FIXED, "setup.cfg": ""})
    passes, fails, ignored = code.audit(code.task(Row(values, "row 1")))
    assert passes == f"{KEEPS} passes before the repair"
    assert fails.startswith(f"before the repair, {MEAN}: AssertionError")
    assert ignored == "the reference changes setup.cfg, which grading ignores"


@pytest.mark.slow
def test_without_pytest_anywhere_the_user_is_told_and_unittest_works(grade, sandboxes, monkeypatch):
    monkeypatch.setattr(repair_grading, "_installed_pytest", dict)
    # The system's Python may have its own.
    hiding = {"/tmp/site/sitecustomize.py": "import sys; sys.modules['pytest'] = None"}

    def without_pytest(spec):
        variables = {"PYTHONPATH": "/tmp/site"}
        return sandboxes(dataclasses.replace(spec, files={**spec.files, **hiding}, variables=variables))

    environment = CodeEnvironment(without_pytest, None)
    with pytest.raises(UserError, match=r"pip install 'mimo-jax\[code\]'"):
        grade(row("pytest"), environment=environment)
    assert grade(row(), environment=environment).reward == 1


@pytest.mark.slow
def test_a_sandbox_that_takes_no_mounts_uses_its_own_pytest(grade):
    host = CodeEnvironment(load_sandboxes(SandboxConfig("unsafe_host")), None)
    assert grade(row("pytest"), environment=host).reasons == ()


def test_all_the_tests_of_a_generated_repair_count_apart(grade):
    for values in CodeEnvironment.generators["repairs"]("test")[:3]:
        verdict = grade(values)
        assert (verdict.reward, verdict.scores["apart"]) == (1, 1)
