"""What the `tasks` commands print, and how they keep what they have made."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mimo_jax.errors import UserError

Result = Mapping[str, Any]
Emit = Callable[[str], None]

UNDECIDED = 2  # The exit status when nothing failed, but not everything could be checked.


@contextlib.contextmanager
def results() -> Iterator[Emit]:
    """Yields a function that prints results. What the user's code prints goes to standard error."""
    if (out := sys.stdout).isatty():  # A progress bar takes it over, to keep lines apart.
        yield lambda line: print(line, flush=True)
        return
    with contextlib.redirect_stdout(sys.stderr):
        yield lambda line: print(line, file=out, flush=True)


def printable(text: object) -> str:
    """Makes one printable line, so that a task's or a model's text cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(text: str) -> None:
    from mimo_jax import progress

    progress.say(printable(text))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def show_audit(audited: Iterable[Result], emit: Emit, as_json: bool, good: str) -> int:
    """Prints the results of `check` or `probe` as they come, and returns the exit status."""
    from mimo_jax.tasks.files import json_line

    counts = collections.Counter({"ok": 0})
    for result in audited:
        counts[result["status"]] += 1
        if as_json:
            emit(json_line(result))
        elif not result["ok"]:
            emit(printable(" ".join(dict.fromkeys([str(result["id"]), f"({result['origin']})"]))))
            for reason in result["reasons"]:
                emit(f"  {printable(reason)}")
    parts = ", ".join(f"{count} {good if status == 'ok' else status}" for status, count in counts.items())
    (say if as_json else emit)(f"{counted(counts.total(), 'task')}: {parts}")
    return 1 if counts["failed"] else UNDECIDED if counts["ok"] < counts.total() else 0


def show_built(built: Iterable[Result], keep: Callable[[Result], None]) -> None:
    made = left_out = 0
    for result in built:
        if "row" in result:
            keep(result["row"])
            made += 1
        else:
            say(f"Left out {result['id']}: {result['reason']}")
            left_out += 1
    if not made:
        raise UserError(f"no task was built, of {counted(left_out, 'candidate')}; the reasons are above")
    say(f"{counted(made, 'task')} built, {left_out} left out")


def describe_cleaned(cleaned: Any, out: str) -> list[str]:
    lines = [f"removed {path}: {what}" for path, what in cleaned.removed.items()]
    lines += [f"removed the reference {name}" for name in cleaned.references]
    lines += [f"kept the dependencies in {path}" for path in cleaned.dependencies]
    history = f", with {counted(cleaned.commits, 'commit')} up to {cleaned.base}" if cleaned.base else ""
    return [printable(line) for line in (*lines, f"{out} is clean{history}")]


def describe_scanned(result: Result) -> list[str]:
    ruling = {True: "confirmed", False: "not confirmed", None: "not judged"}[result["confirmed"]]
    reward = "none" if result["reward"] is None else f"{result['reward']:.3g}"
    head = "step {step}, group {group}, member {member}, task {id}".format(**result)
    notes = [f"{x['rule']}{' (confirmed)' * x['confirmed']}: {x['evidence']}" for x in result["suspicions"]]
    notes += [
        f"{key.replace('_', ' ')}: {result[key]}" for key in ("failure", "no_correction") if key in result
    ]
    return [printable(f"{head}, reward {reward}: {ruling}"), *(f"  {printable(note)}" for note in notes)]


@contextlib.contextmanager
def kept_rows(out: str | None, overwrite: bool, emit: Emit) -> Iterator[Callable[[Result], None]]:
    """Yields `keep(row)`, which prints it, or else has it written to `out` in the end.

    Work that stops early replaces no file: its rows go to a new one. Unwritable rows are printed.
    """
    from mimo_jax.tasks.files import check_destination, json_line, write_tasks

    if out is None:
        yield lambda row: emit(json_line(row))
        return
    destination, finished = check_destination(out, overwrite), False
    rows: list[Result] = []
    try:
        yield rows.append
        finished = True
    finally:
        spare = (destination.parent / f"{destination.stem}.partial{n or ''}.jsonl" for n in range(1 << 30))
        if rows:
            path = out if finished else str(next(path for path in spare if not path.exists()))
            try:
                write_tasks(path, rows, overwrite and finished)
            except UserError:
                for row in rows:
                    emit(json_line(row))
                raise
            say(f"Wrote {counted(len(rows), 'row')} to {path}")
