import json
import os
import shutil
import subprocess

import pytest
from support import runs
from support.endpoints import scripted_endpoint

from mimo_jax.agents.client import EndpointConfig
from mimo_jax.data.rows import Row
from mimo_jax.envs.code.environment import CodeEnvironment
from mimo_jax.envs.code.repair_rows import RepairTask, read_repair_task
from mimo_jax.errors import UserError
from mimo_jax.tasks import statements
from mimo_jax.tasks.check import reward_faults
from mimo_jax.tasks.from_git import build_from_commits
from mimo_jax.tasks.reasons import LeftOut
from mimo_jax.tasks.validation import validated_row
from mimo_jax.tasks.workbench import Workbench

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

ADD = "def add(a, b):\n    return a + b\n"
SCALE = "def scale(numbers, by=2):\n    return [number * by for number in numbers]\n"
UNUSED = "def _helper():\n    pass\n"
CHECKS = {
    "add": "assert calc.add(1, 2) == 3",
    "scale": "assert calc.scale([1], by=3) == [3]",
    "never": "assert False",
    "zero": "assert calc.add(0, 0) == 0",
}


def suite(*names, **others):
    bodies = {name: CHECKS[name] for name in names} | others
    methods = "".join(f"    def test_{name}(self):\n        {body}\n" for name, body in bodies.items())
    return f"import unittest\nimport calc\nclass Tests(unittest.TestCase):\n{methods}"


TESTS = "tests/test_calc.py"
HISTORY = {
    "Start": {"calc.py": ADD, TESTS: suite("add"), "old é.py": "", "logo.png": b"\x89\0"},
    "Add scale\n\nIt multiplies.\n\nSigned-off-by: Example <a@example.com>": {
        "calc.py": ADD + SCALE + UNUSED,
        "old é.py": None,
        "setup.cfg": "[metadata]\n",
        TESTS: suite("add", "scale", "never"),
    },
    "Only source": {"calc.py": ADD + SCALE},
    "Only tests and prose": {TESTS: suite("add", "scale"), "README.md": "LATER"},
    "Tidy": {"calc.py": SCALE + ADD, TESTS: suite("add", "scale", "zero")},
    "Break": {"calc.py": "import missing", TESTS: suite("add")},
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history") / "calc"
    (folder / "tests").mkdir(parents=True)
    (folder / "link").symlink_to("calc.py")
    variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}

    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", *identity, *words], cwd=folder, env=variables, check=True, capture_output=True)

    git("init")
    for message, files in HISTORY.items():
        for path, content in files.items():
            if content is None:
                (folder / path).unlink()
            else:
                (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        git("add", "-A")
        git("commit", "-m", message)
    return folder


def build(repository, endpoint=None, **options):
    """The rows, and the reasons of the others."""
    with Workbench(endpoint=endpoint) as bench:
        results = list(build_from_commits(bench, repository, **options))
    return [[result[key] for result in results if key in result] for key in ("row", "reason")]


def test_a_commit_becomes_a_task_and_each_other_gets_its_reason(repository, sandboxes):
    rows, reasons = build(repository, runner="unittest")
    assert reasons == [
        f"no test passes with the reference: {TESTS}: ModuleNotFoundError: No module named 'missing'",
        "every test that passes with the reference passes without it",
        "it changes no source",
        "it changes no test module",
        "it has no parent",
    ]
    [row] = json.loads(json.dumps(rows))
    task = read_repair_task(Row(row, "row"))
    assert task.statement == (
        "Add scale\n\nIt multiplies.\n\nThe tests use these names:\n- `calc.py`: `def scale(numbers, by=2)`"
    )
    assert (task.fail_to_pass, task.pass_to_pass) == (
        (f"{TESTS}::Tests::test_scale",),
        (f"{TESTS}::Tests::test_add",),
    )
    assert task.files == {
        "calc.py": ADD.encode(),
        TESTS: suite("add").encode(),
        "old é.py": b"",
        "logo.png": b"\x89\0",
    }
    assert task.reference == {"calc.py": (ADD + SCALE + UNUSED).encode(), "old é.py": None}
    assert sorted(task.tests) == ["setup.cfg", TESTS]
    environment = CodeEnvironment(sandboxes, None)
    assert reward_faults(environment, environment.task(Row(row, "row")), reruns=1) == []


@pytest.mark.slow
def test_a_model_rewrites_the_statement_and_may_not_quote_the_fix(repository, sandboxes):
    pytest.importorskip("openai")
    replies = iter(["Use `return [number * by for number in numbers]`.", "Lists cannot be scaled."])
    with scripted_endpoint(lambda body: json.dumps({"statement": next(replies)})) as endpoint:
        model = EndpointConfig(endpoint.url, "scripted")
        [row], reasons = build(repository, model, revisions=["HEAD~2^!", "HEAD~4"], limit=1)
    assert row["statement"].startswith("Lists cannot be scaled.\n\nThe tests use these names:")
    assert (row["runner"], reasons) == ("pytest", ["it changes no source"])
    assert "+def scale" in json.loads(endpoint.requests[0]["messages"][1]["content"])["fix"]
    assert "gives away a line" in endpoint.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revisions": "nowhere"}, "check the path and the revisions"),
        ({"revisions": "--all"}, "check the path and the revisions"),
        ({"revisions": "HEAD..HEAD"}, "has no commit"),
        ({"limit": 0}, "limit"),
        ({"runner": "nose"}, "unknown runner"),
    ],
)
def test_bad_options_are_refused(repository, options, message):
    with pytest.raises(UserError, match=message):
        build(repository, **options)


def test_an_interrupted_build_keeps_the_rows_that_it_had_made(repository, sandboxes, tmp_path, monkeypatch):
    def interrupted(message):
        if message.startswith("Tidy"):
            raise KeyboardInterrupt
        return message

    monkeypatch.setattr(statements, "from_message", interrupted)
    flags = ["--revisions=HEAD~4^!,HEAD~1^!", "--runner=unittest", f"--out={tmp_path}/tasks.jsonl"]
    assert runs.run("tasks", "build", "commits", repository, *flags).status == 130
    assert json.loads((tmp_path / "tasks.partial.jsonl").read_text())["statement"].startswith("Add scale")


def test_a_test_that_leans_on_one_left_out_makes_no_task(sandboxes):
    tests = suite(a="calc.ready = True; assert False", b="assert calc.ready and calc.add(1, 2) == 3")
    files, reference = {"calc.py": b""}, {"calc.py": ADD.encode()}
    task = RepairTask("Add add.", files, {TESTS: tests.encode()}, reference=reference, runner="unittest")
    with pytest.raises(LeftOut, match=r"unstable.*test_b"):
        validated_row(sandboxes, "leaning", task)


@pytest.mark.parametrize(
    "line", ["# Sort first, or the median is wrong.", "from statistics import median_low"]
)
def test_a_statement_may_not_quote_the_fixs_comments_or_imports(line):
    with pytest.raises(ValueError, match="gives away a line"):
        statements.refuse_quotes(f"Hint: {line}", [f"    {line}"])
