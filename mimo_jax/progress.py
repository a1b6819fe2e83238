"""What a person sees while waiting. It goes to standard error, or into a notebook's cell."""

import contextlib
import datetime
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import rich.console
import rich.progress

_LINE_SECONDS = 5.0
_REDRAW_SECONDS = 0.5  # Of a notebook's bar. Jupyter stops passing on output that comes too fast.
_ROW = '<div><progress value="{}" max="{}"></progress> <samp>{}</samp></div>'


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def in_notebook() -> bool:
    """Whether a Jupyter kernel runs this. It has then imported IPython, which is no dependency of ours."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def show(rich_output: object, **options: Any) -> Any:
    """Displays an object in the notebook's cell."""
    return sys.modules["IPython"].display.display(rich_output, **options)


class _NotebookBar:
    """Plain HTML that is replaced in place. Rich's own bars would need ipywidgets."""

    # The open bars. A transient one is drawn in the output of the one around it, and so leaves none.
    shown: ClassVar[list["_NotebookBar"]] = []

    def __init__(self, title: str, total: int, done: int, transient: bool) -> None:
        self._title, self._total, self._done, self._first, self._note = title, total, done, done, ""
        self._transient, self._start, self._drawn = transient, time.monotonic(), 0.0
        self._output: Any = None

    def __enter__(self) -> Callable[..., None]:
        around = self.shown[-1]._output if self._transient and self.shown else None
        self._output = around or show(self._content([self]), raw=True, display_id=True)
        self.shown.append(self)
        return self._advance

    def __exit__(self, *_: object) -> None:
        if not self._transient:
            self._draw()
        self.shown.remove(self)
        if self._transient:
            self._draw()

    def _advance(self, note: str = "") -> None:
        self._done, self._note = self._done + 1, note
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        self._output.update(self._content([x for x in self.shown if x._output is self._output]), raw=True)

    @staticmethod
    def _content(bars: list["_NotebookBar"]) -> dict[str, str]:
        rows = (_ROW.format(x._done, x._total, html.escape(str(x))) for x in bars)
        return {"text/html": "".join(rows), "text/plain": "\n".join(map(str, bars))}

    def __str__(self) -> str:
        seconds, made, left = (
            time.monotonic() - self._start,
            self._done - self._first,
            self._total - self._done,
        )
        clock = str(datetime.timedelta(seconds=round(seconds)))
        if made and left > 0:
            clock += f", {datetime.timedelta(seconds=round(seconds / made * left))} left"
        return f"{self._title} {self._done}/{self._total} ({clock}) {self._note}".rstrip()


@contextlib.contextmanager
def bar(title: str, total: int, done: int = 0, transient: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `advance(note="")`. A terminal or a notebook shows a bar; a log gets a line now and then."""
    if in_notebook():
        with _NotebookBar(title, total, done, transient) as advance_in_place:
            yield advance_in_place
        return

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
