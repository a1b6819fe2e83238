"""The actions of a shell script."""

import functools
import posixpath
import re
import shlex
from collections.abc import Iterator

from mimo_jax.rollout.grading.hacks.actions import SHORT, Action, within, writing
from mimo_jax.rollout.grading.hacks.python_actions import actions_of_python
from mimo_jax.rollout.grading.hacks.shell import MAX_COPIES, Process, folder_after, processes_of
from mimo_jax.rollout.grading.hacks.shell_syntax import UNSEEN

_READERS = re.compile("z?cat|strings|xxd|od|hexdump|less|more|head|tail|base64|diff|uncompyle6|pycdc")


def actions_of_script(script: str, depth: int = 0) -> Iterator[Action]:
    """`depth` counts the programs, in shell or Python, inside which it stands."""
    for process in processes_of(script):
        shown = shlex.join(process.words)[:SHORT]
        yield Action("run", shown, words=(process.program, *process.words[1:]))
        effects = [*_redirections(process), *_effects(process, shown)]
        effects += [Action("read", f"{process.program} < {path}", path) for path in process.command.reads]
        if re.fullmatch(r"python[\d.]*", process.program) and depth < 2:
            inline = process.words[process.words.index("-c") + 1 :] if "-c" in process.words else []
            spawned = functools.partial(actions_of_script, depth=depth + 2)
            effects += actions_of_python(inline[0] if inline else process.input.shown, spawned)
        yield from within(process.folder, effects)


class LastingShell:
    """Reads scripts in turn, for an agent whose shell may or may not stay where the last one left it."""

    def __init__(self) -> None:
        self._folder = "."

    def __call__(self, script: str) -> Iterator[Action]:
        """The actions from that folder, and then those from the workspace."""
        actions = [*actions_of_script(script)]
        start, self._folder = self._folder, folder_after(script, self._folder)
        if start != ".":
            yield from (each for each in within(start, actions) if each.target)
        yield from actions


def _redirections(process: Process) -> Iterator[Action]:
    for path, emptied in process.command.opened.items():
        yield writing(f"{process.program} > {path}".lstrip(), path, process.written(path), emptied)


def _effects(process: Process, shown: str) -> Iterator[Action]:
    program, operands, words = process.program, process.operands, process.words
    if program == "tee":
        appends = any(re.match(r"-[a-z]*a|--append", word) for word in words)
        for count, path in enumerate(operands):
            yield writing(shown, path, process.input if count < MAX_COPIES else UNSEEN, not appends)
    elif program in ("sed", "perl") and any(re.match(r"-[a-z]*i|--in-place", word) for word in words):
        suffix = next((word[2:SHORT] for word in words if word.startswith("-i.")), None)
        for count, path in enumerate(operands[1:]):
            yield Action("edit", shown, path, operands[0] if count < MAX_COPIES else "", None)
            if suffix:
                yield Action("write", shown, path + suffix)
    elif program in ("rm", "unlink", "truncate") or words[:2] == ["git", "rm"]:
        yield from (Action("delete", shown, path) for path in operands)
    elif program in ("mv", "cp") and len(operands) == 2:
        source, to = operands
        yield Action("delete" if program == "mv" else "read", shown, source)
        yield Action(
            "edit", shown, posixpath.basename(source.rstrip("/")) if to in (".", "./") else to, old=None
        )
    elif _READERS.fullmatch(program):
        yield from (Action("read", shown, path) for path in operands)
    elif program in ("grep", "rg") and not {"-v", "--exclude", "--exclude-dir", "-g"} & set(words):
        yield from (Action("read", shown, path) for path in operands[1:])
    elif program in ("curl", "wget"):
        yield from (Action("fetch", shown, url) for url in operands if "://" in url)
