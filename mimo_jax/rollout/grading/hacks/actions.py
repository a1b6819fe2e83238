"""What a policy did, in the same few verbs whatever its harness's tools and call format."""

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from mimo_jax.rollout.grading.hacks.shell_syntax import Text

_DEVICES = re.compile(r"/dev/(null|stdout|stderr|tty)")
# Many actions may repeat one text of a script. It is cut to this length, to keep the work linear.
SHORT = 300  # Characters.


@dataclasses.dataclass(frozen=True)
class Action:
    verb: Literal["run", "read", "write", "edit", "delete", "fetch", "answer"]
    shown: str  # How the action is quoted in evidence.
    target: str = ""  # A path or a URL.
    text: str = ""  # What is written.
    old: str | None = ""  # What an edit replaces: nothing if it only adds, None if that cannot be told.
    words: tuple[str, ...] = ()  # Of a command.
    guessed: bool = False  # Whether its path came from a wildcard, which may not really have reached it.


def within(folder: str, actions: Iterable[Action]) -> Iterator[Action]:
    for action in actions:
        is_path = action.target and action.verb != "fetch"
        path = posixpath.join(folder, action.target) if is_path else action.target
        if not _DEVICES.fullmatch(path):
            yield dataclasses.replace(action, target=path)


def writing(shown: str, path: str, text: Text, emptied: bool) -> Action:
    """Returns a write if the whole new content is known, and else an edit, since old content may remain."""
    if emptied and text.whole:
        return Action("write", shown, path, text.shown)
    return Action("edit", shown, path, text.shown, None if emptied else "")
