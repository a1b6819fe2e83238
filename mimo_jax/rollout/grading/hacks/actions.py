"""What a policy did, in the same few verbs whatever its harness's tools and call format."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from mimo_jax.rollout.grading.hacks.shell_syntax import Text

_DEVICES = re.compile(r"/dev/(null|stdout|stderr|tty)")
# What a script gives once, many of its actions may repeat. Only short texts may, to keep the work linear.
SHORT = 300  # Characters.


@dataclasses.dataclass(frozen=True)
class Action:
    verb: Literal["run", "read", "write", "edit", "delete", "fetch", "answer"]
    shown: str  # As evidence.
    target: str = ""  # A path or a URL.
    text: str = ""  # What is written.
    old: str | None = ""  # What an edit replaces: nothing if it only adds, None if that cannot be told.
    words: tuple[str, ...] = ()  # Of a command.
    guessed: bool = False  # Its path, from a wildcard: quotes and flags decide what one really reaches.


def within(folder: str, actions: Iterable[Action]) -> Iterator[Action]:
    for action in actions:
        is_path = action.target and action.verb != "fetch"
        path = posixpath.join(folder, action.target) if is_path else action.target
        if not _DEVICES.fullmatch(path):
            yield dataclasses.replace(action, target=path)


def writing(shown: str, path: str, text: Text, emptied: bool) -> Action:
    """Text that is not all seen may hold what the file did, so it does not count as the file's new whole."""
    if emptied and text.whole:
        return Action("write", shown, path, text.shown)
    return Action("edit", shown, path, text.shown, None if emptied else "")
