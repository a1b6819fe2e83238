"""Finds the answer in a reply written as JSON, such as `{"answer": 42, "confidence": 0.9}`."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_START = re.compile(r"""\{\s*+(["'])[^\n]{1,64}?\1\s*+:""")
_MOST_OBJECTS = 64  # A failed parse takes time linear in the whole text, so only so many are tried.
# Models often forget to escape LaTeX's backslashes. JSON would refuse \sqrt, and misread \frac and \times.
_ESCAPE = re.compile(r"""(\\(?:[\\"/]|u[0-9A-Fa-f]{4}|n(?!eq?\b)))|\\""")
# The keys that may hold the answer, best first. The vague ones may also be a question's data.
_ANSWER_KEYS = ("final.*answer|final", "answers?|ans|答案", ".*answer")
_VAGUE_KEYS = ("(?:final_?)?result", "total|value|output")
_COMMENTARY = re.compile(
    r"confiden|certain|reason|expla|rational|justif|thought|think|step|work|calculation|check|note|^units?$"
)
# An object is read as a tuple of pairs, so that a repeated key is seen. Numbers stay as they were written.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=tuple, parse_float=str, parse_int=str)


class Found(NamedTuple):
    start: int
    end: int
    values: tuple[str, ...]  # More than one if the object gives a list, or repeats the key.
    is_named: bool  # Whether the key calls it the answer.


def escaped(text: str) -> str:
    """Doubles the backslashes that are LaTeX's, which prepares a text for `objects`."""
    return _ESCAPE.sub(lambda escape: escape[1] or r"\\", text)


def objects(text: str) -> Iterator[Found]:
    """Yields each JSON object of the text that has an answer. Python's single quotes are accepted too."""
    end = 0
    for _ in range(_MOST_OBJECTS):
        if not (opening := _START.search(text, end)):
            return
        try:
            pairs, end = _DECODER.raw_decode(text.replace(opening[1], '"'), opening.start())
            if answer := _answer(pairs):
                yield Found(opening.start(), end, *answer)
        except (ValueError, RecursionError) as error:
            end = max(getattr(error, "pos", len(text)), opening.end())


def _answer(pairs: tuple[Any, ...]) -> tuple[tuple[str, ...], bool] | None:
    """Picks the best key, or else looks one level down, or else takes the only field but commentary."""
    fields = [(re.sub(r"[\s-]", "_", key.lower()), value) for key, value in pairs]
    fields = [(key, value) for key, value in fields if key.endswith("answer") or not _COMMENTARY.search(key)]
    for pattern in _ANSWER_KEYS + _VAGUE_KEYS:
        if values := [value for key, value in fields if re.fullmatch(pattern, key)]:
            return _texts(values), pattern in _ANSWER_KEYS
    if nested := next(filter(None, (_answer(v) for _, v in fields if isinstance(v, tuple))), None):
        return nested if nested[1] or len(fields) == 1 else None
    return (_texts([fields[0][1]]), False) if len(fields) == 1 else None


def _texts(value: Any) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(itertools.chain.from_iterable(map(_texts, value))) or ("",)
    if isinstance(value, tuple):  # Such as {"value": 42, "unit": "cm"}.
        return found[0] if (found := _answer(value)) else _texts([item for _, item in value])
    return ("" if value is None else str(value).strip(),)
