"""Reads and checks the row of a visual task (docs/environments/visual.md)."""

import base64
import dataclasses

from mimo_jax.data.rows import Row, is_blank
from mimo_jax.envs import fields, xiaomi
from mimo_jax.envs.visual import pictures
from mimo_jax.envs.visual.sources import MAX_SOURCE, clean_svg
from mimo_jax.errors import UserError
from mimo_jax.sandbox.base import WORKDIR

_CANVASES = {"svg": (256, 256), "html": (800, 600)}
_WEBSITE_WINDOW = 1440, 900  # As in Xiaomi's grader.
_SMALLEST_SIDE = 8
_MAX_ITEMS = 64
_RUBRIC_COLUMNS = ("texts", "colors", "criteria")

Colour = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Website:
    """One of Xiaomi's `webdev` tasks. The whole page is shown, and only a model can judge it."""

    request: str
    folder: str  # The agent's working folder.
    image: str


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
    website: Website | None = None


def read_brief(row: Row, workspace: bool) -> Brief:
    """Parses a row. With `workspace`, a row that names no deliverable gets a default one."""
    if instance := xiaomi.instance_of(row, "visual"):
        request, image = fields.text(instance, "problem_statement"), fields.text(instance, "docker_image")
        website = Website(request, xiaomi.working_folder(instance, WORKDIR), image.strip())
        return Brief("html", *_WEBSITE_WINDOW, "dist/index.html", None, None, website=website)
    kind = fields.checked_choice(_text(row, "kind").strip().lower(), _CANVASES, "kind", row.origin)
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
    reference = _text(row, "reference") or source or None
    deliverable = _deliverable(row, kind, workspace)
    rgb = tuple(_colour(color, row) for color in colors)
    return Brief(kind, width, height, deliverable, source or png, reference, texts, rgb, criteria)


def _text(row: Row, column: str) -> str:
    if len(text := fields.text(row, column, required=False)) > MAX_SOURCE:
        raise fields.mistake(row, column, f"text of up to {MAX_SOURCE:,} characters")
    return text


def _texts(row: Row, column: str) -> tuple[str, ...]:
    if len(texts := fields.texts(row, column, required=False)) > _MAX_ITEMS:
        raise fields.mistake(row, column, f"a list of up to {_MAX_ITEMS} texts")
    return texts


def _side(row: Row, column: str, default: int) -> int:
    side = fields.as_number(default if is_blank(value := row.get(column)) else value)
    if not (side.is_integer() and _SMALLEST_SIDE <= side <= pictures.MAX_SIDE):
        raise fields.mistake(row, column, f"{_SMALLEST_SIDE} to {pictures.MAX_SIDE} whole pixels")
    return int(side)


def _png(row: Row) -> bytes | None:
    if is_blank(value := row.get("target_png")):
        return None
    if isinstance(value, dict):  # An image column of a Hugging Face data set.
        value = value.get("bytes") or value
    if isinstance(value, bytes):
        return value
    try:
        return base64.b64decode("".join(value.rpartition(",")[2].split()), validate=True) or None
    except (ValueError, AttributeError):
        raise fields.mistake(row, "target_png", "the PNG itself, as bytes or in base64") from None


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
    return fields.checked_path(path, f"{row.origin}: 'deliverable'")


def _colour(text: str, row: Row) -> Colour:
    from PIL import ImageColor

    try:
        red, green, blue = (min(value, 255) for value in ImageColor.getrgb(text.strip())[:3])  # As CSS does.
        return red, green, blue
    except ValueError:
        raise UserError(f"{row.origin}: {text!r:.40} is no colour; write it like #1d3557 or navy") from None
