"""What a person sees while waiting. All of it goes to standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LINE_SECONDS = 5.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def bar(title: str, total: int, done: int = 0, transient: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `advance(note="")`. A terminal shows a bar; a log file gets a line every few seconds."""
    console = rich.console.Console(stderr=True)
    if console.is_terminal:
        columns = (
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
        )
        # Results that go to a pipe must not be drawn into the bar's console.
        with rich.progress.Progress(
            *columns, console=console, transient=transient, redirect_stdout=sys.stdout.isatty()
        ) as bars:
            task = bars.add_task(title, total=total, completed=done, note="")
            yield lambda note="": bars.update(task, advance=1, note=note)
        return

    last = time.monotonic()

    def advance(note: str = "") -> None:
        nonlocal done, last
        done += 1
        if time.monotonic() - last >= _LINE_SECONDS or (note and done == total):
            say(f"{title} {done}/{total} {note}".rstrip())
            last = time.monotonic()

    yield advance
