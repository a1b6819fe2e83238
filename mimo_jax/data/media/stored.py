"""Media as a run stores them: known by their digests and sizes, without their files."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from mimo_jax.rl.media import Inset, Item, Media
from mimo_jax.rl.types import Message, Task

_FIELDS = ("kind", "digest", "height", "width", "seconds", "origin")
_ENCODED = re.compile("data:[^,]{0,100};base64,|iVBORw0KGgo")  # A data URL, or a PNG in bare base64.


def media_fields(media: Media) -> dict[str, Any]:
    return {name: getattr(media, name) for name in _FIELDS}


def inset_fields(inset: Inset) -> dict[str, Any]:
    start, item = inset
    place = {"start": int(start), "tokens": int(item.tokens), "part": int(item.part), "parts": item.parts}
    return media_fields(item.media) | place | {"shape": [int(side) for side in item.shape]}


def _media_of(fields: Mapping[str, Any]) -> Media:
    return Media(**{name: fields[name] for name in _FIELDS})


def inset_of(fields: Mapping[str, Any]) -> Inset:
    item = Item(_media_of(fields), fields["part"], tuple(fields["shape"]), fields["tokens"], fields["parts"])
    return Inset(fields["start"], item)


def message_of(fields: Message) -> Message:
    """A message of the user's may have a field "media" for its own purposes."""
    listed = fields.get("media")
    if not (listed and isinstance(listed, list)):
        return fields
    ours = all(isinstance(each, dict) and each.keys() == set(_FIELDS) for each in listed)
    return {**fields, "media": tuple(map(_media_of, listed))} if ours else fields


def without_files(task: Task) -> Task:
    """The task without its media's content, which its columns may also hold as bytes or base64."""
    if not task.media:
        return task
    return dataclasses.replace(task, prompt=_hollow(task.prompt), columns=_hollow(task.columns))


def _hollow(value: Any, encoded: bool = False) -> Any:
    if isinstance(value, Media):
        return dataclasses.replace(value, content=None)
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, str):
        is_file = _ENCODED.match(value) or (encoded and not value.startswith("<"))
        return f"<{len(value)} bytes>" if is_file else value
    if isinstance(value, Mapping):
        sound = "format" in value or value.keys() == {"data"}
        return {key: _hollow(x, sound and key == "data") for key, x in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_hollow, value))
    return value
