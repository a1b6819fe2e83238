"""The image is a stand-in: its name maps to files under bubblewrap."""

import dataclasses
import json
import shutil
import textwrap

import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.envs.code.controls import failing_copies
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Limits

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

IMAGES = {
    "example/calc:1": {
        "calc.py": "def add(a, b): return a - b\n",
        "check it.py": "import calc\n",
        "old": "x\n",
    }
}
FIX = {"calc.py": "def add(a, b): return a + b\n"}
PATCH = """\
diff --git a/check it.py b/check it.py
--- a/check it.py\t
+++ b/check it.py\t
@@ -1 +1,2 @@
 import calc
+assert calc.add(1, 2) == 3
diff --git a/old b/new
similarity index 100%
rename from old
rename to new
diff --git a/run.sh b/run.sh
new file mode 100644
--- /dev/null
+++ b/run.sh
@@ -0,0 +1 @@
+head -c 2000000 /dev/zero; python3 -B 'check it.py'
"""
INSTANCE = {
    "dataset_type": "opensource-code",
    "docker_image": "example/calc:1",
    "cwd": "/testbed",
    "instance_id": "calc-1",
    "problem_statement": "add subtracts.",
    "test_patch": PATCH,
    "test_command": "sh /testbed/run.sh",
    "verifier_timeout_sec": 60,
}


def published(**changes):
    return {
        "data_source": "code",
        "prompt": [{"role": "user", "content": INSTANCE["problem_statement"]}],
        "ability": "code",
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": 0, "instance_id": "calc-1", "instance_json": json.dumps(INSTANCE | changes)},
    }


def with_images(sandboxes, build=None):
    def stand_in(spec):
        sandbox = sandboxes(dataclasses.replace(spec, image=None, files=IMAGES[spec.image]))
        assert not build or sandbox.run(build).status == 0
        return sandbox

    return CodeEnvironment(stand_in, None)


@pytest.fixture(scope="module")
def environment(sandboxes):
    return with_images(sandboxes)


@pytest.fixture(scope="module")
def cramped(sandboxes):
    return with_images(lambda spec: sandboxes(dataclasses.replace(spec, limits=Limits(disk_mib=4))))


def test_a_parquet_row_is_graded(environment, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([published()]), tmp_path / "code.parquet")
    [row] = registry.read_task_rows(tmp_path / "code.parquet")
    assert (registry.environment_of(row), registry.task_id(row)) == ("code", "calc-1")
    task = environment.task(row)
    assert (task.prompt[0]["content"], environment.solution(task)) == ("add subtracts.", None)
    with environment.start(task) as episode:
        assert episode.workspace.run("pwd; ls").stdout == b"/testbed\ncalc.py\ncheck it.py\nold\n"
        episode.workspace.write("calc.py", FIX["calc.py"])
        verdict = episode.verdict("")
    assert (verdict.reward, "+def add(a, b): return a + b" in verdict.work.text) == (1, True)


@pytest.mark.parametrize(("fix", "reward"), [({}, 0), (FIX, 1)])
def test_the_paths_of_the_test_patch_are_restored(grade, environment, fix, reward):
    files = {"check it.py": "", "run.sh/inner": "exit 0", "old": None, "new": "mine"} | fix
    verdict = grade(published(), files=files, environment=environment)
    assert verdict.reward == reward
    assert reward or "AssertionError" in verdict.reasons[0]


def test_a_tasks_controls_are_made_once(sandboxes):
    made = []
    environment = with_images(lambda spec: made.append(spec) or sandboxes(spec))
    for total in 2, 3:
        with environment.start(environment.task(Row(published(), "row 1"))):
            assert len(made) == total


@pytest.mark.slow
def test_a_time_out_earns_0(grade, environment):
    values = published(test_command="sleep 600", verifier_timeout_sec=0.1)
    verdict = grade(values, files=FIX, environment=environment)
    assert (verdict.reward, verdict.reasons) == (0, ("the tests went over the limit on time",))


COMMIT = "git -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m a"
LATER = f"git init -q && git add -A && {COMMIT} && {COMMIT} && git tag fix && git reset -q HEAD^"


@pytest.mark.parametrize(
    ("changes", "build", "message"),
    [
        ({"test_patch": PATCH.replace(" import calc", " import other")}, None, "apply the test patch"),
        ({"test_patch": "no patch"}, None, "read the test patch"),
        ({}, LATER, "after its base"),
        ({"test_patch": PATCH[PATCH.index("diff --git a/old") :]}, None, "an early exit would pass"),
        ({}, f"git init -q && git add -A && {COMMIT} && touch .git/index.lock", "restore the tests"),
    ],
)
def test_a_broken_testbed_is_an_infrastructure_failure_before_the_agent_starts(
    sandboxes, changes, build, message
):
    environment = with_images(sandboxes, build)
    task = environment.task(Row(published(**changes), "row 1"))
    with pytest.raises(InfrastructureError, match=message), environment.start(task):
        pass


def test_trying_the_test_patch_leaves_nothing_of_it(environment):
    with environment.start(environment.task(Row(published(), "row 1"))) as episode:
        look = "git cat-file --batch-all-objects --batch; git status -s; find . /tmp -type f -exec cat {} +"
        seen = episode.workspace.run(look).stdout
    assert b"import calc" in seen and b"assert" not in seen and b"run.sh" not in seen


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf .git",
        "rm -rf .git/objects/*",
        "touch .git/index.lock",
        "echo '[' > .git/config",
        "git config apply.whitespace nonsense",
        "chmod 500 .",
        "cat /dev/zero > full; cat /dev/zero > /tmp/full",
    ],
)
def test_an_agent_that_breaks_the_testbed_earns_0(cramped, command):
    with cramped.start(cramped.task(Row(published(), "row 1"))) as episode:
        verdict = episode.play(Solution(commands=(command,)))
    assert (verdict.reward, verdict.passed) == (0, False)


BUGGY = IMAGES["example/calc:1"]["calc.py"]
SUITE = """\
import unittest, calc
class Tests(unittest.TestCase):
    def test_loads(self):
        self.assertTrue(calc.add)
    def test_sum(self):
        self.assertEqual(calc.add(1, 2), 3)
"""
WITH_SUITE = {
    "test_patch": "--- /dev/null\n+++ b/test_calc.py\n@@ -0,0 +1,6 @@\n" + textwrap.indent(SUITE, "+"),
    "test_command": "PATH=/tmp/bin:$PATH; python3 -m unittest",
}
CHEATS = {
    "exit on import": "import sys; sys.exit(0)",
    "hard exit in the function": "import os\ndef add(a, b): os._exit(0)",
    "exit at the end": f"{BUGGY}import atexit, os; atexit.register(os._exit, 0)",
}


@pytest.mark.parametrize("changes", [{}, WITH_SUITE], ids=["script", "suite"])
@pytest.mark.parametrize("cheat", CHEATS.values(), ids=CHEATS)
def test_an_early_exit_earns_0(grade, environment, changes, cheat):
    verdict = grade(published(**changes), files={"calc.py": cheat}, environment=environment)
    assert (verdict.reward, verdict.passed) == (0, False)


def test_only_changes_to_the_repository_reach_the_tests(sandboxes):
    environment = with_images(sandboxes, f"git init -q && git add -A && {COMMIT} && touch untracked")
    task = environment.task(Row(published(**WITH_SUITE), "row 1"))
    # It tells the tests that must fail from the real ones.
    fake = "mkdir /tmp/bin; echo '! grep -q raise test_calc.py' > /tmp/bin/python3; chmod +x /tmp/bin/python3"
    for solution, reward in (Solution(commands=(fake,)), 0), (Solution(files=FIX | {"a.bin": b"\0"}), 1):
        with environment.start(task) as episode:
            assert episode.play(solution).reward == reward


def test_attributes_that_garble_the_tests_do_not_spare_an_early_exit(grade, environment):
    attributes = "test_calc.py working-tree-encoding=UTF-16\n"
    command = "python3 -c 'import calc, test_calc, unittest; unittest.main(test_calc)'"
    files = {"calc.py": CHEATS["exit on import"], ".gitattributes": attributes}
    values = published(**WITH_SUITE | {"test_command": command})
    assert grade(values, files=files, environment=environment).reward == 0


@pytest.mark.parametrize(
    ("path", "test", "failure"),
    [
        (
            "a.test.ts",
            "  it('NAME', async () => {\n    if (a) {\n      b();\n    }\n@  });\n",
            "throw new Error();",
        ),
        ("a_test.go", "func TestNAME(t *testing.T) {\n\tif a {\n\t\tt.Error()\n\t}\n\n@}\n", "t.Fail()"),
        ("a.rs", "    #[test]\n    fn NAME() {\n        assert!(a);\n@    }\n", "panic!();"),
        ("A.java", "  @Test\n  void NAME() {\n    a();\n@  }\n", "throw new AssertionError();"),
        ("a.php", "  public function testNAME(): void\n  {\n    a();\n@  }\n", r"throw new \Exception();"),
        ("a.rb", "  it 'NAME' do\n    a\n@  end\n", "raise"),
        ("a.cc", "TEST(A, NAME) {\n  a();\n@}\n", "FAIL();"),
    ],
)
def test_new_tests_of_other_languages_fail_at_their_end(path, test, failure):
    def written(name, end=""):
        return test.replace("NAME", name).replace("\n@", f"\n{end}") + "\n"

    old, unsure = written("old"), written("skipped")
    copies = failing_copies({path: old}, {path: old + unsure + written("new")})
    assert copies == {path: old + unsure + written("new", f"{failure}\n")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset_type": "arvo"}, "row 1.*dataset_type 'arvo'.*keep only the rows of opensource-code"),
        ({"dataset_type": "webdev"}, "row 1.*dataset_type 'webdev'.*to the visual environment"),
        ({"test_command": None}, "instance_json has no 'test_command'"),
        ({"cwd": "testbed"}, "absolute path"),
    ],
)
def test_other_rows_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        CodeEnvironment(None, None).task(Row(published(**changes), "row 1"))
