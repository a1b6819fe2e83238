"""Renders a template as a page that needs no network and no scripts, for a file or for a notebook."""

import dataclasses
import functools
import html
import os
import re
from typing import Any

import jinja2
from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report import charts, groups, plots

MAX_RUNS = 24

_HEAD_BYTES, _END_OF_TITLE = 4096, " · mimo-jax</title>".encode()
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def render(template: str, **values: Any) -> str:
    styles = [plots.line_style(index) for index in range(max(MAX_RUNS, charts.MAX_LINES))]
    return printable(_environment().get_template(template).render(styles=styles, **values))


def write_page(template: str, path: epath.Path, **values: Any) -> epath.Path:
    storage.write_whole(path, render(template, **values))
    return path


def may_replace(path: epath.Path) -> bool:
    """Whether the file is absent, empty, or a page that `write_page` wrote, so that no work would be lost."""
    with storage.explained("write", path):
        if not path.exists():
            return True
        if storage.is_local(path) and not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    return not head or _END_OF_TITLE in head


def check_out(out: epath.PathLike) -> epath.Path:
    """The path of a page to write. Raises UserError if another kind of file is there."""
    if not may_replace(path := epath.Path(os.path.expanduser(out))):
        raise UserError(f"{out} exists and is no report; choose another name")
    return path


@dataclasses.dataclass(frozen=True, repr=False)
class Frame:
    """A page inside a notebook. It runs no script, and neither its styles nor the notebook's cross over."""

    page: str
    caption: str  # Shown above it, also by viewers that drop frames.

    def __repr__(self) -> str:
        return self.caption

    def _repr_html_(self) -> str:
        # In a frame, a bare fragment would lead to the notebook's own address.
        page = self.page.replace('<a href="#', '<a href="about:srcdoc#')
        style = (
            "width: 100%; height: 640px; box-sizing: border-box; border: 1px solid #8886; resize: vertical"
        )
        return (
            f'<pre style="white-space: pre-wrap">{html.escape(printable(self.caption))}</pre>'
            f'<iframe sandbox title="mimo-jax" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
        )


def framed(path: epath.PathLike) -> Frame:
    """A written page, such as a workdir's report.html, for `IPython.display.display`."""
    return Frame(storage.read_bytes(path).decode(), os.fspath(path))


@functools.cache  # It keeps the compiled templates.
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mimo_jax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "signed": _signed, "percent": _percent, "duration": _duration}
    environment.filters["clip"] = groups.clip
    return environment


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _signed(value: float) -> str:
    return "+" * (value > 0) + _number(value or 0.0)  # No "-0".


def _percent(value: float) -> str:
    return f"{100 * value:.1f}%"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
