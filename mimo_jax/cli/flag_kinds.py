"""The kinds of flags. Each is a function that defines one, and reads its text into the library's value."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from absl import flags

Flags = dict[str, tuple[Callable[..., Any], str]]  # By name: the kind, and the help.


def _read_by(read: Callable[[str], Any], bare: bool = False) -> Callable[..., Any]:
    """`read` refuses text with a ValueError. A `bare` flag may also stand alone, as a switch does."""

    class Parser(flags.ArgumentParser):
        def parse(self, argument: str) -> Any:
            return read(argument)

    return lambda *about, **where: flags.DEFINE(Parser(), *about, boolean=bare, **where)


def _draft(text: str) -> Any:
    """`--draft` alone, `--draft=BLOCK` or `--draft=auto`."""
    if text == "auto":
        return text
    return int(text) if text.isdecimal() and int(text) > 1 else flags.BooleanParser().parse(text)


def _whole_numbers(text: str) -> list[int]:
    if not all(item.strip().isdecimal() for item in text.split(",")):
        raise ValueError("give whole numbers, as in 0,1,2")
    return [int(item) for item in text.split(",")]


def _mapping(text: str) -> Any:
    pairs = [item.partition("=") for item in text.split(",") if item]
    with contextlib.suppress(ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            return json.loads(text)
        if all(equals for _, equals, _ in pairs):
            return {name.strip(): value.strip() for name, _, value in pairs}
    raise ValueError("write it as a=b,c=d, or as a JSON object")


def _sizes(text: str) -> dict[str, int]:
    with contextlib.suppress(ValueError):
        return {name: int(str(size)) for name, size in _mapping(text).items()}
    raise ValueError("give whole numbers, as in tensor=2,data=-1")


TEXT, WHOLE, NUMBER = flags.DEFINE_string, flags.DEFINE_integer, flags.DEFINE_float
SWITCH, LIST, REPEATED = flags.DEFINE_boolean, flags.DEFINE_list, flags.DEFINE_multi_string
DRAFT, WHOLES, MAPPING = _read_by(_draft, bare=True), _read_by(_whole_numbers), _read_by(_mapping)
SIZES = _read_by(_sizes)
