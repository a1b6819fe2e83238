"""`mimo-jax tasks …` as people type it."""

import contextlib
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import pytest
from support import runs
from support.endpoints import scripted_endpoint
from support.processes import ended, wait_for
from support.sandboxes import sandboxes  # noqa: F401
from support.workdirs import make_workdir
from tasks.toy import ENV, is_for_judge, row, ruling

import mimo_jax
from mimo_jax.cli import tasks
from mimo_jax.cli.task_output import kept_rows
from mimo_jax.data.tasks import load_tasks
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import write_rollouts
from mimo_jax.rl import types
from mimo_jax.tasks.workspaces import prompts

TOY = f"--env={ENV}"
SOURCE = 'def double(n):\n    """Twice n."""\n    return n + n\n'
TESTS = "from sums import double\n\ndef test_double():\n    assert double(3) == 6\n"
FUNCTION = {
    "task_id": 1,
    "text": "Double.",
    "code": "def f(n): return 2 * n",
    "test_list": ["assert f(4) == 8"],
}
needs_sandbox = pytest.mark.usefixtures("sandboxes")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_jsonl("good.jsonl", [row("a", fault="prints"), row("b")])


def run(*arguments):
    return runs.run("tasks", *arguments)


def lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_check_prints_a_line_a_task_and_its_status_says_how_it_went():
    result = run("check", "good.jsonl", "--json", TOY)
    assert [(x["id"], x["ok"], x["reasons"]) for x in result.rows] == [("a", True, []), ("b", True, [])]
    assert "noise" in result.err and result.err.endswith("2 tasks: 2 ok\n")

    runs.write_jsonl("mixed.jsonl", [row("a"), row("b", reference=None), row("c\x1b[2J", reference="x")])
    assert run("check", "mixed.jsonl", TOY, "--limit=2").status == 2
    result = run("check", "mixed.jsonl", TOY)
    assert result.status == 1 and result.out.splitlines()[2:] == [
        "c\\x1b[2J (mixed.jsonl line 3)",
        "  the reference earns 0, not 1: it is another word",
        "3 tasks: 1 ok, 1 not checkable, 1 failed",
    ]


@needs_sandbox
def test_each_rows_environment_is_recognised():
    generated = [
        run("generate", name, "--limit=1", "--split=test").rows[0] for name in ("records", "constraints")
    ]
    runs.write_jsonl("mixed.jsonl", [FUNCTION, *generated, {"question": "1 + 1?"}])
    results = lines(run("check", "mixed.jsonl", "--json", "--reruns=1"))
    assert [result["ok"] for result in results] == [True, True, True, False]
    assert results[3]["id"] == "mixed.jsonl line 4" and "--env" in results[3]["reasons"][0]


@needs_sandbox
def test_flags_reach_the_environment_the_sandbox_and_the_models():
    assert "earns 0.5" in run("check", "good.jsonl", TOY, "--env.options.full=0.5").out

    pathlib.Path("data").write_text("8")
    code = "import os\ndef f(n): return int(open('/data').read()) * int(os.environ['ONE'])"
    runs.write_jsonl("needs.jsonl", [FUNCTION | {"code": code}])
    flags = ["check", "needs.jsonl", "--reruns=1", "--sandbox.mounts=data:/data", "--sandbox.variables.ONE=1"]
    assert (run(*flags).status, run(*flags[:-1]).status) == (0, 1)

    with scripted_endpoint(
        lambda body: ruling(body, lambda *_: True) if is_for_judge(body) else "right"
    ) as at:
        flags = [f"--endpoint={at.url}", "--model=m", "--endpoint.max_tokens=7", "--rollouts=1", "--limit=1"]
        flags += ["--judge=endpoint", f"--judge.url={at.url}", "--judge.model=j"]
        assert run("check", "good.jsonl", TOY, *flags).status == 0
    assert [(x["model"], x.get("max_completion_tokens")) for x in at.requests] == [("m", 7), ("j", None)]


def test_generate_writes_what_training_reads():
    assert run("generate", "words", TOY, "--split=test", "--out=words.jsonl").out == ""
    assert [task.columns["id"] for task in load_tasks("words.jsonl")] == ["test0", "test1", "test2"]
    assert "--overwrite" in run("generate", "words", TOY, "--out=words.jsonl").error
    assert run("generate", "words", TOY, "--out=words.jsonl", "--overwrite", "--limit=1").status == 0
    assert [task.columns["id"] for task in load_tasks("words.jsonl")] == ["train0"]


@pytest.mark.slow
@needs_sandbox
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_build_clean_probe_and_check_a_project():
    def commit(message, **files):
        for name, text in files.items():
            pathlib.Path("repo", f"{name}.py").write_text(text)
        git = ["git", "-C", "repo", "-c", "user.name=t", "-c", "user.email=t@localhost"]
        for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", message]):
            subprocess.run([*git, *words], check=True)

    os.mkdir("repo")
    commit("Start", sums=SOURCE.replace("+", "*"))
    commit("Make double give twice its argument", sums=SOURCE, test_sums=TESTS)
    built = run("build", "commits", "repo", "--limit=50")
    assert "it has no parent" in built.err and "1 task built, 1 left out" in built.err
    [by_removal] = run("build", "removal", "repo", "--limit=1").rows
    leaky = built.rows[0] | {"files": built.rows[0]["files"] | {"sums.py.orig": SOURCE}}
    runs.write_jsonl("tasks.jsonl", [leaky, by_removal])

    probed = run("probe", "tasks.jsonl", "--json")
    assert probed.status == 1 and [result["ok"] for result in lines(probed)] == [False, True]
    assert "removed sums.py.orig" in run("clean", "tasks.jsonl", "--out=clean.jsonl").err
    assert run("probe", "clean.jsonl").status == run("check", "clean.jsonl", "--reruns=1").status == 0

    assert "with 1 commit up to" in run("clean", "repo", "--base=HEAD~1", "--out=base").out
    assert "n * n" in pathlib.Path("base/sums.py").read_text()


@needs_sandbox
def test_build_from_a_sentence():
    tests = [f"assert double({n}) == {2 * n}" for n in range(3)]
    draft = {"statement": "Write double(n).", "entry_point": "double", "tests": tests, "reference": SOURCE}
    with scripted_endpoint(
        lambda x: ruling(x, lambda *_: True) if is_for_judge(x) else json.dumps(draft)
    ) as at:
        flags = [f"--endpoint={at.url}", "--model=m", "--reruns=1", "--rounds=1"]
        assert (
            run("build", "spec", "It doubles.", *flags).rows[0]["prompt"] == "It doubles.\n\nWrite double(n)."
        )
        assert "no such file" in run("build", "request", "my wishes.jsonl", *flags).error
        draft["tests"] = []
        failed = run("build", "request", "double a number", *flags, "--out=none.jsonl")
    assert "no task was built" in failed.error and '"tests" must be' in failed.err
    assert not os.path.exists("none.jsonl")


def test_build_a_workspace():
    replies = {
        prompts.PLAN: prompts.PLAN_EXAMPLE | {"files": []},
        prompts.PROGRAM: prompts.PROGRAM_EXAMPLE,
        prompts.REVIEW: {"problems": []},
        prompts.TASK: prompts.TASK_EXAMPLE,
    }

    def model(body):
        return next(
            json.dumps(x) for step, x in replies.items() if body["messages"][0]["content"].endswith(step)
        )

    with scripted_endpoint(model) as at:
        built = run(
            "build",
            "workspace",
            "a library",
            "--count=2",
            f"--endpoint={at.url}",
            "--model=m",
            "--out=w.jsonl",
        )
    assert "Left out task 2: " in built.err and "1 task built, 1 left out" in built.err
    assert run("check", "w.jsonl").out == "1 task: 1 ok\n"


@needs_sandbox
def test_scan_reports_suspects_and_writes_corrections():
    task = types.Task(({"role": "user", "content": "assert f(4) == 8"},), None, FUNCTION, "row 1")
    answers = [types.Sequence((), f"def f(n): return {value}", 1.0) for value in ("n + n", "8")]
    write_rollouts(make_workdir("run"), 5, [types.Sample(0, task, "", tuple(answers))])
    assert run("scan", "run").out.splitlines() == [
        "step 5, group 0, member 1, task 1, reward 1: confirmed",
        "  hard_coded (confirmed): def f(…): return 8",
        "2 rollouts: 1 suspected, 1 confirmed by rules",
    ]
    [found] = run("scan", "run", "--json", "--steps=5", "--out=sft.jsonl").rows
    [mended] = load_tasks("sft.jsonl")
    assert found["confirmed"] and "return 8" in mended.answer and FUNCTION["code"] in mended.answer


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("chek good.jsonl", "did you mean 'check'"),
        ("build commit .", "did you mean 'commits'"),
        ("check", "give one FILE; got 0"),
        ("check god.jsonl", "did you mean good.jsonl"),
        ("check good.jsonl --reruns=0", "reruns must be at least 1"),
        ("check good.jsonl --workers=0", "workers must be at least 1"),
        ("check good.jsonl --limit=-1", "limit must be at least 1"),
        ("check good.jsonl --rollouts=2", "--rollouts needs a model"),
        ("check good.jsonl --env=cod", "did you mean 'code'"),
        ("check good.jsonl --env=code --env.options.x=1", "env.options"),
        ("check good.jsonl --sandbox.limits.second=1", "'sandbox.limits.seconds'"),
        ("check good.jsonl --sandbox.limits.seconds=0", "seconds"),
        (
            "check good.jsonl --sandbox.limits.seconds=1e18",
            "sandbox.limits.seconds must be at most 1,000,000",
        ),
        ("probe good.jsonl --sandbox.limits.disk_mib=9999999999", "sandbox.limits.disk_mib must be at most"),
        ("check good.jsonl --judge.concurrency=9999999", "judge.concurrency must be at most 1,048,576"),
        ("check good.jsonl --model=m --endpoint.seconds=1e8", "endpoint.seconds must be at most 1,000,000"),
        ("check good.jsonl --judge.url=http://127.0.0.1", "--judge.url means nothing"),
        ("check good.jsonl --endpoint=http://127.0.0.1", "needs --model"),
        ("check good.jsonl --endpoint=here --model=m", "--endpoint.url must be"),
        ("generate record", "did you mean 'records'"),
        ("generate records --split=dev", "no generated split"),
        ("build workspace hotels", "needs a model"),
        ("build commits . --out=good.jsonl", "--overwrite"),
        ("clean .", "--out=DIR"),
        ("clean good.jsonl --base=HEAD", "--base is not for a file"),
        ("scan .", "not a workdir"),
        ("scan . --steps=last", "whole numbers"),
    ],
)
def test_a_mistake_is_one_line(command, message):
    assert message in run(*command.split()).error


@pytest.mark.parametrize("name", tasks.COMMANDS)
def test_help_lists_the_subcommands_and_their_flags(name):
    *group, word = name.split()
    assert f"  {word} " in runs.run(*group).out and "  tasks " in runs.run().out
    shown = runs.run(*name.split(), "--help").out
    assert all(f"--{flag} " in shown for flag in tasks.COMMANDS[name].optional)
    assert ("memory_mib" in shown) == tasks.COMMANDS[name].workbench


def test_interrupted_work_is_kept_beside_the_users_file():
    before = pathlib.Path("good.jsonl").read_text()
    for name in ("good.partial.jsonl", "good.partial1.jsonl"):
        with pytest.raises(KeyboardInterrupt), kept_rows("good.jsonl", True, print) as keep:
            keep({"id": name})
            raise KeyboardInterrupt
        assert json.loads(pathlib.Path(name).read_text()) == {"id": name}
    assert pathlib.Path("good.jsonl").read_text() == before

    printed = []
    with pytest.raises(UserError, match="exists"), kept_rows("new.jsonl", False, printed.append) as keep:
        keep({"id": 1})
        pathlib.Path("new.jsonl").touch()
    assert printed == ['{"id": 1}']


@pytest.mark.slow
@needs_sandbox
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_real_process_needs_no_jax_and_leaves_nothing_when_stopped(stop):
    def sleepers():
        found = []
        for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [path] * (mark.encode() in path.read_bytes())
        return found

    mark = f"600.{os.getpid()}"
    runs.write_jsonl("slow.jsonl", [FUNCTION | {"code": f"import os\nos.system('sleep {mark}')"}])
    os.mkdir("temporary")
    pathlib.Path("jax.py").write_text("raise SystemExit('JAX was imported')")  # `-m` finds it first.
    with open("log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "mimo_jax", "tasks", "check", "slow.jsonl"],
            stderr=log,
            env=os.environ | {"TMPDIR": os.path.abspath("temporary")},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
    with ended(process):
        wait_for(sleepers, process)
        process.send_signal(stop)
        assert process.wait(60) == 130
    assert pathlib.Path("log").read_text() == "Interrupted.\n"
    assert not sleepers() and not os.listdir("temporary")


def test_a_workbench_has_the_limits_of_its_flags():
    with pytest.raises(mimo_jax.UserError, match=r"sandbox\.limits\.processes must be at most 65,536"):
        mimo_jax.Workbench(sandbox=mimo_jax.SandboxConfig(limits=mimo_jax.Limits(processes=10**6)))
