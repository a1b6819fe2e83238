"""Follows a shell script without running it: in which folder each program runs, and what it prints."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Sequence

from mimo_jax.rollout.grading.hacks.shell_syntax import UNSEEN, Command, Text, parse_script

# Words that come before the program that does the work.
_PREFIX = re.compile(r"sudo|env|time|timeout|nohup|exec|xargs|\w+=.*|\d+s?|-.*", re.DOTALL)
_SHELLS = ("sh", "bash", "zsh", "dash")
_SILENT = ("", ":", "true", "cd")
_MAX_SHELLS = 3  # One inside another.
_LONGEST_PATH = 4096  # Linux's.
MAX_COPIES = 8  # A text is followed through this many pipes or files, since each copy is read again.


@dataclasses.dataclass
class Process:
    command: Command
    words: list[str]  # From the program's name on. A group has none.
    folder: str  # As seen from the one that the script starts in.
    input: Text
    printed: Text = UNSEEN

    @property
    def program(self) -> str:
        return posixpath.basename(self.words[0]) if self.words else ""

    @property
    def operands(self) -> list[str]:
        return [word for word in self.words[1:] if not word.startswith("-")]

    def written(self, path: str) -> Text:
        """Returns what the process writes to `path`, one of the files that its redirections open."""
        return self.printed if self.command.descriptors.get("1") == path else Text()


def processes_of(script: str) -> list[Process]:
    found: list[Process] = []
    _follow(parse_script(script), "", 0, found)
    return [each for each in found if each.words or each.command.opened or each.command.reads]


def folder_after(script: str, start: str) -> str:
    return _follow(parse_script(script), start, 0, [])[1]


def moved(folder: str, to: str) -> str:
    return posixpath.normpath(posixpath.join(folder, to))[:_LONGEST_PATH]


def _follow(commands: Sequence[Command], folder: str, shells: int, found: list[Process]) -> tuple[Text, str]:
    """Adds to `found`. Returns what they print together, and the folder that they end in."""
    outputs, piped, stage, earlier, pushed = [], UNSEEN, 0, folder, list[str]()
    for command in commands:
        for inner in command.substitutions:
            _follow(inner, folder, shells, found)
        words = [*itertools.dropwhile(_PREFIX.fullmatch, command.words)]
        found.append(process := Process(command, words, folder, command.input or piped))
        if command.members:
            process.printed, reached = _follow(command.members, folder, shells, found)
            folder = folder if command.subshell else reached
        elif shells < _MAX_SHELLS and (script := _script_of(process)):
            process.words = []
            process.printed, _ = _follow(parse_script(script), folder, shells + 1, found)
        else:
            process.printed = _printed(process)
        if process.program == "pushd":
            pushed.append(folder)
        if process.program in ("cd", "pushd"):
            earlier, folder = folder, earlier if "-" in words else moved(folder, [*process.operands, "~"][0])
        elif process.program == "popd" and pushed:
            earlier, folder = folder, pushed.pop()
        output = Text() if "1" in command.descriptors else process.printed
        stage = stage + 1 if command.piped else 0
        piped = output if 0 < stage < MAX_COPIES else UNSEEN
        outputs += [] if command.piped else [output]
    return Text("".join(x.shown for x in outputs), all(x.whole for x in outputs)), folder


def _script_of(process: Process) -> str:
    if process.program not in _SHELLS:
        return ""
    inline = any(re.fullmatch(r"-[a-z]*c", word) for word in process.words)
    return process.operands[0] if inline and process.operands else process.input.shown


def _unescaped(text: str, whole: bool) -> Text:
    text = text.replace("\\n", "\n").replace("\\t", "\t")
    return Text(text, whole and "\\" not in text)


def _printed(process: Process) -> Text:
    program, operands, literal = process.program, process.operands, not process.command.expands
    if program == "echo":
        return _unescaped(" ".join(operands) + "\n" * ("-n" not in process.words), literal)
    if program == "printf" and operands:
        form, *values = operands
        if form in ("%s", "%s\\n"):
            return Text("".join(value + "\n" * (form != "%s") for value in values), literal)
        return _unescaped("\n".join(operands), literal and "%" not in form)
    if literal and (program in _SILENT or process.words == ["cat", "/dev/null"]):
        return Text()
    copies = program == "tee" or (literal and process.words in (["cat"], ["cat", "-"]))
    return process.input if copies else process.input._replace(whole=False)  # A filter keeps much of it.
