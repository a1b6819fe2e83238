"""Reads and checks the row of a visual task (docs/environments/visual.md)."""

import base64
import contextlib
import dataclasses
from typing import Any

from mimo_jax.data.rows import Row, is_blank
from mimo_jax.envs.fields import checked_path, from_json
from mimo_jax.envs.visual import pictures
from mimo_jax.envs.visual.sources import MAX_SOURCE, clean_svg
from mimo_jax.errors import UserError, suggest

_CANVASES = {"svg": (256, 256), "html": (800, 600)}
_SMALLEST_SIDE = 8
_MAX_ITEMS = 64
_RUBRIC_COLUMNS = ("texts", "colors", "criteria")

Colour = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Brief:
    kind: str  # "svg" or "html".
    width: int
    height: int
    deliverable: str | None  # The file to hand in. If None, the reply is graded.
    target: str | bytes | None  # The source or PNG to replicate. If None, the design is open.
    reference: str | None
    texts: tuple[str, ...] = ()
    colors: tuple[Colour, ...] = ()
    criteria: tuple[str, ...] = ()


def read_brief(row: Row, workspace: bool) -> Brief:
    """Parses a row. With `workspace`, a row that names no deliverable gets a default one."""
    kind = (_text(row, "kind") or "").strip().lower()
    if kind not in _CANVASES:
        raise UserError(f"{row.origin}: the column 'kind' is {kind!r:.40}; {suggest(kind, _CANVASES)}")
    source, png = _text(row, "target"), _png(row)
    texts, colors, criteria = (_texts(row, column) for column in _RUBRIC_COLUMNS)
    if [bool(source), bool(png), bool(texts or colors or criteria)].count(True) != 1:
        raise UserError(
            f"{row.origin} needs exactly one of 'target', 'target_png', or for an open design"
            " 'texts', 'colors' and 'criteria'"
        )
    canvas = _canvas_of(png, row) if png else _CANVASES[kind]
    width, height = (_side(row, name, side) for name, side in zip(("width", "height"), canvas, strict=True))
    if png and (width, height) != canvas:
        raise UserError(
            f"{row.origin}: 'target_png' is {canvas[0]} by {canvas[1]}; drop 'width' and 'height'"
        )
    if source and kind == "svg":
        try:
            clean_svg(source, width, height)
        except pictures.NoPicture as error:
            raise UserError(f"{row.origin}: 'target' must be the source of an SVG, but {error}") from None
    if source and "<" not in source:
        raise UserError(f"{row.origin}: 'target' must be the page's source, not {source!r:.60}")
    reference = _text(row, "reference") or source
    deliverable = _deliverable(row, kind, workspace)
    rgb = tuple(_colour(color, row) for color in colors)
    return Brief(kind, width, height, deliverable, source or png, reference, texts, rgb, criteria)


def _value(row: Row, column: str) -> Any:
    """Returns a column, or None if it is blank or NaN."""
    return None if is_blank(value := row.get(column)) else value


def _text(row: Row, column: str) -> str | None:
    value = _value(row, column)
    if value is not None and not (isinstance(value, str) and len(value) <= MAX_SOURCE):
        raise UserError(f"{row.origin}: {column!r} must be text of up to {MAX_SOURCE:,} characters")
    return value


def _texts(row: Row, column: str) -> tuple[str, ...]:
    value, where = _value(row, column), f"{row.origin}: {column!r}"
    if isinstance(value, str):
        value = from_json(value, where) if value.lstrip().startswith("[") else [value]
    if value is None:
        return ()
    if not (isinstance(value, list) and all(isinstance(item, str) and item.strip() for item in value)):
        raise UserError(f"{where} must be a list of texts, not {value!r:.60}")
    if len(value) > _MAX_ITEMS:
        raise UserError(f"{where} has over {_MAX_ITEMS} items; drop some")
    return tuple(value)


def _side(row: Row, column: str, default: int) -> int:
    text = str(default if (value := _value(row, column)) is None else value).strip()
    with contextlib.suppress(ValueError):
        if (side := float(text)).is_integer() and _SMALLEST_SIDE <= side <= pictures.MAX_SIDE:
            return int(side)
    raise UserError(
        f"{row.origin}: {column!r} is {text:.20}; give {_SMALLEST_SIDE} to {pictures.MAX_SIDE} whole pixels"
    )


def _png(row: Row) -> bytes | None:
    value = _value(row, "target_png")
    if isinstance(value, dict):  # An image column of a Hugging Face data set.
        value = value.get("bytes") or value
    if value is None or isinstance(value, bytes):
        return value
    try:
        return base64.b64decode("".join(value.rpartition(",")[2].split()), validate=True) or None
    except (ValueError, AttributeError):
        raise UserError(
            f"{row.origin}: 'target_png' must hold the PNG itself, as bytes or in base64"
        ) from None


def _canvas_of(png: bytes, row: Row) -> tuple[int, int]:
    try:
        height, width, _ = pictures.decode(png).shape
    except ValueError as error:
        raise UserError(f"{row.origin}: cannot use 'target_png': {error}") from None
    return width, height


def _deliverable(row: Row, kind: str, workspace: bool) -> str | None:
    if not (path := _text(row, "deliverable")):
        return f"index.{kind}" if workspace else None
    if not (path := path.strip()).endswith(f".{kind}"):
        raise UserError(f"{row.origin}: 'deliverable' is {path!r:.60}; give a name that ends in .{kind}")
    return checked_path(path, f"{row.origin}: 'deliverable'")


def _colour(text: str, row: Row) -> Colour:
    from PIL import ImageColor

    try:
        red, green, blue = (min(value, 255) for value in ImageColor.getrgb(text.strip())[:3])  # As CSS does.
        return red, green, blue
    except ValueError:
        raise UserError(f"{row.origin}: {text!r:.40} is no colour; write it like #1d3557 or navy") from None
