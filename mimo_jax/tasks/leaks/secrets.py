"""Recognises a secret in text, even if a patch, JSON escapes or new indentation have altered it."""

import re
from collections.abc import Iterable

from mimo_jax.data.rows import Row
from mimo_jax.envs import fields
from mimo_jax.envs.registry import BUILT_IN

_SHORTEST_FILE = 40  # Characters. Shorter files are alike by chance.
_ESCAPES = {"n": "\n", "t": " ", "r": " "}


def shown(secrets: Iterable[str], text: str) -> list[str]:
    """Returns the secrets that the text contains."""
    unescaped = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), text)
    patched = re.sub(r"^\+|^-.*\n", "", text, flags=re.MULTILINE)
    readings = {_squeezed(reading) for reading in (text, unescaped, patched)}
    return [s for s in secrets if (wanted := _squeezed(s)) and any(wanted in each for each in readings)]


def anchor(secret: str) -> str:
    """Returns a piece of the secret that no such alteration changes, for grep to find."""
    pieces = re.split(r"[^ -~]|[\"'\\]| {2,}", secret)
    longest = max((piece.strip() for piece in pieces), key=len)
    return (longest or max(secret.replace("\0", " ").split(), key=len, default=""))[:80]


def quoted(secret: str) -> str:
    text = " ".join(secret.split())
    return repr(text if len(text) <= 60 else f"{text[:60]}…")


def is_about_code(row: Row) -> bool:
    """Returns False for the other built-in environments, whose tasks hold logs and programs on purpose."""
    return row.get("env") not in [name for name in BUILT_IN if name != "code"]


def written_files(row: Row) -> set[str]:
    """Returns the paths that a repair task's reference and hidden tests touch. Other tasks have none."""
    if row.get("files") is None or row.get("fail_to_pass") is None:
        return set()
    deleted = fields.texts(row, "deleted", required=False)
    return {*fields.files(row, "tests"), *fields.files(row, "reference"), *deleted}


def copies_of_hidden_files(row: Row) -> dict[str, str]:
    """Finds a repair task's `files` that copy its reference or a hidden test under another path.

    The environment does not count these as secret, since they are among what it shows.
    """
    if not (own := written_files(row)):
        return {}
    reference, tests, files = (fields.files(row, name) for name in ("reference", "tests", "files"))
    hidden = {
        _squeezed(text): f"a copy of {what} {path}"
        for what, tree in (("the hidden test", tests), ("the reference's", reference))
        for path, text in tree.items()
        if len(text.strip()) >= _SHORTEST_FILE and files.get(path) != text
    }
    return {path: hidden[same] for path in files.keys() - own if (same := _squeezed(files[path])) in hidden}


def _squeezed(text: str) -> str:
    return "".join(text.split())
