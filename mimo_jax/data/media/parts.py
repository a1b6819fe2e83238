"""Content parts, as OpenAI's API, TRL and verl write them, and the marked text that a message holds."""

import base64
import contextlib
import dataclasses
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib import parse

from etils import epath

from mimo_jax.data.media.files import SUFFIXES, open_media, reopened
from mimo_jax.data.rows import Row, fold
from mimo_jax.errors import UserError, about
from mimo_jax.rl.media import MARK, Kind, Media, media_in
from mimo_jax.rl.types import Message

Locate = Callable[[str], bytes | epath.Path]  # From a path or a URL. It refuses what may not be read.

PART_KINDS: dict[str, Kind] = {
    name: kind for kind in SUFFIXES for name in (kind, f"{kind}_url", f"input_{kind}")
}
_TAG = re.compile(f"<({'|'.join(SUFFIXES)})>")
_COLUMNS = ("{}s", "{}", "{}_path", "{}_paths", "{}_file", "{}_filepath", "{}_url")
# Most rows have none of these, and looking for each in turn takes longer than all else in reading them.
_DETECTED = {"file_name", *(pattern.format(kind) for pattern in _COLUMNS for kind in SUFFIXES)}
_HINT = "if the column is not for the model, remove it or set data.columns.{}=none"
_UNREAD = (  # Formats that we recognise only to refuse them by name.
    *(".heic", ".heif", ".avif", ".tif", ".tiff", ".svg"),
    *(".aac", ".aif", ".aiff", ".wma", ".avi", ".mpg"),
)
_ANY_SUFFIX = (*(suffix for suffixes in SUFFIXES.values() for suffix in suffixes), ".jfif", ".m4v", *_UNREAD)
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR)[\w+/\s]{40}")  # A PNG, a JPEG, a WebP or a WAV.
_URL = re.compile("https?://", re.IGNORECASE)


def beside(folder: str | None) -> Locate:
    """Locates media for the user's own rows: relative to `folder` first, then to the current directory."""

    def locate(name: str) -> epath.Path:
        if _URL.match(name):
            raise UserError("URLs are not fetched; download the file, and give its path")
        name = parse.unquote(re.sub("^file://(localhost)?", "", name)) if name.startswith("file://") else name
        if re.search("[\0\n\ud800-\udfff]", name):
            raise UserError("that is no file's name; give a path or a data URL")
        if "://" in name:
            return epath.Path(name)
        spellings = [os.path.expanduser(each) for each in (name, name.strip().replace("\\", "/"))]
        paths = [epath.Path(start, each) for each in spellings for start in (folder or "", "")]
        return next((path for path in paths if path.exists()), paths[0])

    return locate


@dataclasses.dataclass
class Supply:
    """Where the media of one row, or of one request, come from.

    Attributes:
      columns: The row's media columns, by kind. They fill tags such as <image>, and parts with no source.
    """

    locate: Locate = dataclasses.field(default_factory=lambda: beside(None))
    columns: dict[Kind, list[Any]] = dataclasses.field(default_factory=dict)
    _named: set[Media] = dataclasses.field(default_factory=set, init=False)  # By the parts themselves.

    @classmethod
    def of(cls, row: Row, named: Mapping[str, str] = {}) -> "Supply":
        """`named` may give a kind's column, or "none"."""
        kinds = SUFFIXES if named.keys() & SUFFIXES or _DETECTED & {*map(fold, row.values)} else ()
        columns = {kind: found for kind in kinds if (found := _column(row, kind, named.get(kind)))}
        return cls(beside(row.folder), columns)

    def open(self, value: Any, kind: Kind, where: str) -> Media:
        """Opens the media that `value` names or, if that is None, the next one in the row's column."""
        if value is not None:
            self._named.add(media := self._open(value, kind, where))
            return media
        if not self.columns.get(kind):
            raise UserError(f"{where} has no source for its {kind}; give it a url, or the row one more")
        try:
            return self._open(self.columns[kind].pop(0), kind, where)
        except UserError as error:
            raise UserError(f"{error} ({_HINT.format(kind)})") from error

    def _open(self, value: Any, kind: Kind, where: str) -> Media:
        if isinstance(source := _source(value, kind), Media):
            return source
        named = isinstance(source, str) and not source.startswith("data:")
        name = f"its {kind}"
        if named:
            name = source if source.isprintable() else ascii(source)
        where = f"{where}: {name:.200}"
        with about(where):
            if isinstance(source, str):
                source = self.locate(source) if named else _data(source)
            if not isinstance(source, bytes | epath.Path):
                raise UserError(f"it is {reprlib.repr(value):.60}; give a path, a data URL or a file's bytes")
        return open_media(source, kind, where)

    def rest(self, where: str) -> list[Media]:
        """The media in the row's columns that no tag or part has used."""
        left = [self.open(None, kind, where) for kind, each in self.columns.items() for _ in range(len(each))]
        return [media for media in left if media not in self._named]


def _column(row: Row, kind: Kind, named: str | None) -> list[Any]:
    """The entries of the first column that holds files of this kind, without the nulls."""
    if named == "none":
        return []
    for name in [named] if named else (pattern.format(kind) for pattern in _COLUMNS):
        value = row.get(name)
        entries = value if isinstance(value, list | tuple) else [value]
        if named or any(_is_file(_source(each, kind)) for each in entries):
            return [each for each in entries if _source(each, kind) is not None]
    name = row.get("file_name")  # As in Hugging Face's folders of images and of sounds.
    return [name] if isinstance(name, str) and name.lower().endswith(SUFFIXES[kind]) else []


def _source(value: Any, kind: Kind) -> Any:
    """Hugging Face's Parquet files have `bytes` and a `path`, and OpenAI's sounds bare base64 `data`."""
    names = ("bytes", "url", "path", kind, f"{kind}_url", f"input_{kind}", "source", "array")
    while isinstance(value, Mapping):
        if isinstance(data := value.get("data"), str):
            return data if data.startswith("data:") else f"data:;base64,{data}"
        value = next((x for name in names if (x := value.get(name)) is not None), None)
    if isinstance(value, str):
        return f"data:;base64,{value}" if _BARE_BASE64.match(value) else value or None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_file(source: Any) -> bool:
    """Tells media from a Docker `image` or a `video` id. Unreadable formats count, so as to get an error."""
    if not isinstance(source, str):
        return not isinstance(source, int | float | None)
    if source.startswith(("data:", "file://")) or _URL.match(source):
        return True
    return source.partition("?")[0].strip().lower().endswith(_ANY_SUFFIX)


def _data(url: str) -> bytes:
    head, _, body = url.partition(",")
    if head.lower().endswith(";base64"):
        body = "".join(body.split()).rstrip("=")
        with contextlib.suppress(ValueError):
            return base64.b64decode(body + "=" * (-len(body) % 4), "-_", validate=True)
    raise UserError("it is not valid base64; write it as data:TYPE;base64,DATA")


def marked(pieces: Iterable[str | Media]) -> dict[str, Any]:
    """A message's "content", and its "media" if there are any."""
    pieces = list(pieces)
    if not (media := tuple(piece for piece in pieces if isinstance(piece, Media))):
        return {"content": "".join(map(str, pieces))}
    texts = (MARK if isinstance(piece, Media) else piece.replace(MARK, "\ufffd") for piece in pieces)
    return {"content": "".join(texts), "media": media}


def pieces_of(message: Message) -> list[str | Media]:
    """Undoes `marked`."""
    first, *rest = (message.get("content") or "").split(MARK, len(media := media_in(message)))
    return [first, *(piece for pair in zip(media, rest, strict=False) for piece in pair)]


def _kind(part: Any) -> Kind | None:
    name = part.get("type") if isinstance(part, Mapping) else None
    return PART_KINDS.get(name) if isinstance(name, str) else None


def read_content(content: str | Iterable[Any], where: str, supply: Supply) -> list[str | Media]:
    """A message's content as texts and media. If any part is media, a tag such as <image> is only text."""
    parts, pieces = [content] if isinstance(content, str) else list(content), list[str | Media]()
    tagged = not any(map(_kind, parts))
    for number, part in enumerate(parts, 1):
        here = where if isinstance(content, str) else f"{where}, part {number}"
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(part, Media):
            pieces.append(part)
        elif kind := _kind(part):
            pieces.append(supply.open(_source(part, kind), kind, here))
        elif isinstance(text, str):
            pieces += _with_tags_filled(text, here, supply) if tagged else [text]
        else:
            raise UserError(f"{here} is {part!r:.60}; a part is text, image_url, input_audio or video_url")
    return pieces


def _with_tags_filled(text: str, where: str, supply: Supply) -> list[str | Media]:
    """A tag is only text unless the row has a column of its kind."""
    pieces: list[Any] = _TAG.split(text) if supply.columns else [text]
    for at in range(1, len(pieces), 2):
        kind = pieces[at]
        pieces[at] = supply.open(None, kind, where) if kind in supply.columns else f"<{kind}>"
    return pieces


def text_only() -> Supply:
    """A supply for the model's own turns, which refuses to open any file."""

    def refuse(name: str) -> bytes:
        raise UserError("the model writes only text; move its media to a user's turn")

    return Supply(refuse)


def in_parts(message: Message) -> Message:
    """The message with its media as OpenAI's content parts, fit for JSON. `read_content` reads it back."""
    if not media_in(message):
        return message

    def part(piece: str | Media) -> dict[str, Any]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        with reopened(piece) as (content, form):
            data = base64.b64encode(content).decode()
        if piece.kind == "audio":
            return {"type": "input_audio", "input_audio": {"data": data, "format": form}}
        url = f"data:{piece.kind}/{form};base64,{data}"
        return {"type": f"{piece.kind}_url", f"{piece.kind}_url": {"url": url}}

    others = {name: x for name, x in message.items() if name != "media"}
    return others | {"content": [part(piece) for piece in pieces_of(message) if piece]}
