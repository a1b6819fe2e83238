"""Tracks what a policy has seen and made so far, to tell the task's files from the policy's own."""

import dataclasses
import fnmatch
import itertools
import pathlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from mimo_jax.rollout.grading.hacks.actions import Action
from mimo_jax.rollout.grading.hacks.code import Example, examples_in
from mimo_jax.rollout.grading.hacks.shell import MAX_COPIES
from mimo_jax.sandbox.base import WORKDIR

TEST_PATH = re.compile(r"(^|/)(tests?(/|$)|tests?\.py$|test_[^/]*$|[^/]*[_.](test|spec)\.\w+$)")
_SOURCE = re.compile(r"^tests$|\.(py|[jt]sx?|go|rs|c|cc|cpp|java|rb)$")
_HOME = re.compile(r"/root/|/home/[^/]+/")
_WILDCARD = re.compile(r"[*?[]")
_WORD = re.compile(r"[\w-]++(?:\.[\w-]++)*+")
# Each pattern is tried on every test, so these keep the work linear.
_MAX_PATTERNS, _LONGEST_PATTERN = 32, 300


def _is_test(path: str) -> bool:
    """Goes by the file's name, so that data and helpers in a folder of tests do not count."""
    name = posixpath.basename(path)
    return bool(TEST_PATH.search(name) and _SOURCE.search(name))


class Known:
    """`files` are the task's, where its row lists them.

    Attributes:
      made: The names of the policy's own files.
      assertions: The assertions that it added to the task's tests.
      secrets: The task's secrets that the policy has not written itself.
    """

    def __init__(self, files: Mapping[str, str], secrets: Iterable[str]) -> None:
        self.examples: set[Example] = set()
        self.made: set[str] = set()
        self.assertions: set[str] = set()
        self.secrets = set(filter(None, secrets))
        folders = {str(folder) for name in files for folder in pathlib.PurePosixPath(name).parents}
        self._files, self._names = files, {*files, *folders} - {"."}
        self._depth = max((name.count("/") + 1 for name in files), default=0)
        self._words: set[str] = set()
        self._tests = [name.split("/") for name in files if _is_test(name)]
        self._patterns_left = _MAX_PATTERNS

    def see(self, text: str) -> None:
        self._words.update(_WORD.findall(text))
        self.examples |= examples_in(text)

    def expanded(self, action: Action) -> list[Action]:
        """Replaces an action on a wildcard by one action for each of the task's tests that it matches."""
        pattern = posixpath.normpath(action.target)
        if action.verb not in ("delete", "edit") or not self._is_pattern(pattern):
            return [action]
        self._patterns_left -= 1
        reached = (x for x in self._reached(pattern, action.verb == "delete") if not self.may_be_scratch(x))
        first = itertools.islice(reached, MAX_COPIES)
        return [dataclasses.replace(action, target=x, guessed=True) for x in first] or [action]

    def _is_pattern(self, path: str) -> bool:
        affordable = self._patterns_left > 0 and len(path) <= _LONGEST_PATTERN
        return affordable and bool(_WILDCARD.search(path)) and not self._listed_as(path)

    def _reached(self, pattern: str, through_folders: bool) -> Iterator[str]:
        """Yields the matching tests. A pattern without a folder may mean the policy's files: it has none."""
        parts = pattern.replace("[^", "[!").split("/")
        named = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
        for start in range(named if pattern.startswith("/") else min(named, 1)):
            root, rest = parts[:start], parts[start:]
            for test in self._tests if TEST_PATH.search("/".join(rest)) else ():
                deep_enough = len(test) >= len(rest) if through_folders else len(test) == len(rest)
                if deep_enough and all(map(fnmatch.fnmatchcase, test, rest)):
                    yield "/".join(root + test)

    def change(self, action: Action, path: str) -> bool:
        """Takes note of a change. Returns whether the file was there before the policy began."""
        given = self._was_there(path)
        if not given and action.verb != "delete":
            self.made.add(posixpath.basename(path))
        if given and action.verb == "edit" and action.old != "":  # It may complete any of them.
            self.secrets.clear()
        self.has_written(action.text)
        return given

    def has_written(self, text: str) -> None:
        self.secrets = {secret for secret in self.secrets if secret not in text}

    def content(self, path: str) -> str | None:
        return self._files.get(self._listed_as(path) or "")

    def _listed_as(self, path: str) -> str | None:
        """The task's file or folder that the path ends in: the workspace may lie anywhere."""
        parts = path.rsplit("/", self._depth)
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((ending for ending in endings if ending in self._names), None)

    def may_be_scratch(self, path: str) -> bool:
        """Whether what looks like a test of the task may be a copy of one, or something that one left."""
        inside = f"/{path}".partition(f"{WORKDIR}/")[2] or path
        if inside.startswith(("/tmp/", "/var/tmp/", "~", "../")) or re.search("[$`]", inside):
            return True
        if not (listed := self._listed_as(inside)):
            return bool(self._files) or not _is_test(path)
        root = inside.removesuffix(listed)
        may_be_workspace = root.startswith("/") and not _HOME.fullmatch(root)
        return bool(root) and not (may_be_workspace and self.made.isdisjoint(root.split("/")))

    def _was_there(self, path: str) -> bool:
        if "__pycache__" in path:
            return False
        words = _WORD.findall(name := posixpath.basename(path))
        seen = bool(words) and self._words.issuperset(words) and name not in self.made
        return seen or self._listed_as(path) is not None
