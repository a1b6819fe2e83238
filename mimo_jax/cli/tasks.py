"""`mimo-jax tasks …`: each subcommand's flags, and its call of the library (docs/tasks.md)."""

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

import mimo_jax
from mimo_jax.cli import task_output, workbench_flags
from mimo_jax.cli.commands import FLAGS, Command, Invocation
from mimo_jax.cli.flag_kinds import LIST, NUMBER, SWITCH, TEXT, WHOLE, WHOLES, Flags
from mimo_jax.cli.task_output import Emit, counted, kept_rows, say, show_audit
from mimo_jax.errors import UserError

_FLAGS: Flags = {
    "json": (SWITCH, "Print a JSON line for each result."),
    "out": (TEXT, "The JSONL file to write (standard output)."),
    "overwrite": (SWITCH, "Replace --out if it exists."),
    "split": (TEXT, "train or test (train)."),
    "reruns": (WHOLE, "Gradings of the reference, and of the untouched task (8)."),
    "rollouts": (WHOLE, "With a model, its attempts at each task, which a judge reviews (4)."),
    "harness": (TEXT, "The mini-harness that the model works in (bash)."),
    "max_turns": (WHOLE, "Of each of the model's attempts (20)."),
    "revisions": (LIST, "As for git log, such as v1..v2 (HEAD and all before it)."),
    "runner": (TEXT, "pytest or unittest (pytest)."),
    "image": (TEXT, "The container image that the tests need, if any."),
    "project": (TEXT, "The folder of code that it is about. Without one, it makes a function task."),
    "rounds": (WHOLE, "The most drafts of each task (3)."),
    "count": (WHOLE, "The tasks to write, up to four on each workspace (1)."),
    "base": (TEXT, "Of a repository, the commit that the task starts from (HEAD)."),
    "steps": (WHOLES, "Such as 10,20 (all that are stored)."),
    "min_pass_rate": (NUMBER, "Leave out the tasks whose stored rollouts pass less often (0)."),
}

_FILE_ENDINGS = (".md", ".txt", ".rst", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz")

# Of the workbench, the operand, the command's own flags and the way to standard output.
Work = Callable[[Any, str, dict[str, Any], Emit], int]


def _check(bench: Any, source: str, given: dict[str, Any], emit: Emit) -> int:
    if unused := [flag for flag in ("rollouts", "harness", "max_turns") if flag in given]:
        bench.model(f"--{unused[0]}")
    as_json = given.pop("json", False)
    return show_audit(mimo_jax.check_tasks(bench, source, **given), emit, as_json, "ok")


def _probe(bench: Any, source: str, given: dict[str, Any], emit: Emit) -> int:
    as_json = given.pop("json", False)
    return show_audit(mimo_jax.probe_tasks(bench, source, **given), emit, as_json, "with no leak found")


def _builder(function: str, **fixed: Any) -> Work:
    def work(bench: Any, source: Any, given: dict[str, Any], emit: Emit) -> int:
        if function == "build_from_requests" and _is_sentence(source):
            source = [{"request": source}]
        with kept_rows(given.pop("out", None), given.pop("overwrite", False), emit) as keep:
            task_output.show_built(getattr(mimo_jax, function)(bench, source, **given, **fixed), keep)
        return 0

    return work


def _is_sentence(operand: str) -> bool:
    """Whether it is a sentence, rather than the name of a file, even a mistyped one."""
    named = os.path.exists(os.path.expanduser(operand)) or operand.lower().endswith(_FILE_ENDINGS)
    return len(operand.split()) > 1 and not named


def _clean(bench: Any, source: str, given: dict[str, Any], emit: Emit) -> int:
    is_folder = os.path.isdir(os.path.expanduser(source))
    for flag in {"overwrite", "split"}.intersection(given) if is_folder else {"base"}.intersection(given):
        raise UserError(f"--{flag} is not for a {'folder' if is_folder else 'file of tasks'}; leave it out")
    if is_folder:
        if not given.get("out"):
            raise UserError("cleaning a folder makes a copy; say where with --out=DIR")
        for line in task_output.describe_cleaned(mimo_jax.clean_repository(source, **given), given["out"]):
            emit(line)
        return 0
    with kept_rows(given.pop("out", None), given.pop("overwrite", False), emit) as keep:
        cleaned = mimo_jax.clean_tasks(source, **given)
        for number, (row, removed) in enumerate(cleaned, 1):
            keep(row)
            for path, what in removed.items():
                say(f"{row.get('id', number)}: removed {path}: {what}")
    say(f"{counted(len(cleaned), 'task')}: {sum(bool(removed) for _, removed in cleaned)} changed")
    return 0


def _generate(bench: Any, name: str, given: dict[str, Any], emit: Emit) -> int:
    with kept_rows(given.pop("out", None), given.pop("overwrite", False), emit) as keep:
        for row in mimo_jax.generate_tasks(name, **given):
            keep(row)
    return 0


def _scan(bench: Any, workdir: str, given: dict[str, Any], emit: Emit) -> int:
    from mimo_jax.tasks.files import json_line

    as_json, out = given.pop("json", False), given.pop("out", None)
    total, rulings = 0, []
    with kept_rows(out, given.pop("overwrite", False), emit) as keep:
        for result in mimo_jax.scan_rollouts(bench, workdir, corrections=out is not None, **given):
            total += 1
            for row in result.pop("corrections", ()):
                keep(row)
            if result["suspicions"]:
                rulings.append(result["confirmed"])
                emit(json_line(result) if as_json else "\n".join(task_output.describe_scanned(result)))
    by = "a model" if bench.reviewer.reads else "rules"
    unjudged = f", {rulings.count(None)} not judged" if None in rulings else ""
    summary = f"{len(rulings)} suspected, {rulings.count(True)} confirmed by {by}{unjudged}"
    (say if as_json else emit)(f"{counted(total, 'rollout')}: {summary}")
    return task_output.UNDECIDED if unjudged else 0


def _command(
    work: Work, summary: str, operand: str, *optional: str, workbench: bool = True, **helps: str
) -> Command:
    """`helps` reword flags for this command."""

    def run(call: Invocation) -> int:
        if len(call.operands) != 1:
            raise UserError(f"give one {operand}; got {len(call.operands)}. --help shows the usage")
        with contextlib.ExitStack() as stack:
            # `kill` and `timeout` clean up as Ctrl-C does.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
            emit, bench = stack.enter_context(task_output.results()), None
            if workbench:
                bench = stack.enter_context(workbench_flags.open_workbench(call.flags, call.overrides))
            return work(bench, call.operands[0], call.flags, emit)

    known = FLAGS | workbench_flags.FLAGS | _FLAGS
    own = _FLAGS | {flag: (known[flag][0], help) for flag, help in helps.items()}
    return Command(run, summary, (), optional, operand, own, workbench)


_WRITING, _READING = ("out", "overwrite"), ("split", "limit")
GROUPS = {"tasks": "Build task sets, and audit them and a run's rollouts.", "tasks build": "Make new tasks."}
_TESTING, _DRAFTING = ("runner", "image"), ("rounds", "reruns", "limit")
COMMANDS = {
    "tasks check": _command(
        _check,
        "Check that each task's reference earns full reward, and doing nothing none.",
        "FILE",
        *("json", "reruns", *_READING, "rollouts", "harness", "max_turns"),
    ),
    "tasks build commits": _command(
        _builder("build_from_commits"),
        "From a Git repository's commits that change code and tests. A model rewrites their messages.",
        "REPOSITORY",
        *(*_WRITING, "revisions", "limit", *_TESTING),
        limit="The most tasks to make.",
    ),
    "tasks build removal": _command(
        _builder("build_by_removal"),
        "By removing the body of each documented and tested function.",
        "FOLDER",
        *(*_WRITING, "limit", *_TESTING),
        limit="The most tasks to make.",
    ),
    "tasks build request": _command(
        _builder("build_from_requests"),
        "From requests, for which a model writes the statement, tests and a reference.",
        "TEXT_OR_FILE",
        *(*_WRITING, "project", *_TESTING, *_DRAFTING),
    ),
    "tasks build spec": _command(
        _builder("build_from_requests", specifications=True),
        "From specifications, for which a model writes tests and a reference.",
        "TEXT_OR_FILE",
        *(*_WRITING, "project", *_TESTING, *_DRAFTING),
    ),
    "tasks build extend": _command(
        _builder("extend_tasks"),
        "From code tasks, to which a model adds requirements.",
        "FILE",
        *(*_WRITING, *_DRAFTING, "split"),
    ),
    "tasks build workspace": _command(
        _builder("build_workspaces"),
        "General tasks about some kind of work, in workspaces that a model plans, fills and reviews.",
        "TEXT",
        *(*_WRITING, "count"),
    ),
    "tasks clean": _command(
        _clean,
        "Copy a repository or a file of tasks, without what could give a solution away.",
        "FOLDER_OR_FILE",
        *(*_WRITING, "base", "split"),
        workbench=False,
        out="The new folder; or the JSONL file to write (standard output).",
    ),
    "tasks probe": _command(
        _probe,
        "Look for leaks in each task's own sandbox: by scripted routes, and with a model if given one.",
        "FILE",
        *("json", *_READING, "max_turns"),
    ),
    "tasks generate": _command(
        _generate,
        "Write the rows of one of an environment's generators.",
        "NAME",
        *(*_WRITING, *_READING, "env"),
        workbench=False,
        env="file.py:name, for a generator of your own environment.",
    ),
    "tasks rubrics": _command(
        _builder("build_rubrics"),
        "Write a run's tasks with GRS's rubrics, which are built from its rollouts.",
        "WORKDIR",
        *(*_WRITING, "steps", "source", "min_pass_rate", "rollouts"),
        source="The one whose tasks are wanted, if the run has several.",
        rollouts="The most of each task's to study, from the latest back (16).",
    ),
    "tasks scan": _command(
        _scan,
        "Look for hacks in a run's rollouts.",
        "WORKDIR",
        *("json", "steps", *_WRITING, "max_turns"),
        out="Write the confirmed hacks to this JSONL file, as self-correction SFT rows.",
    ),
}
