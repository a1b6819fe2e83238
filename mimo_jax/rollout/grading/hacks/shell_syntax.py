"""Parses a shell script, so that rules see what ran and not what was merely quoted."""

import dataclasses
import re
from typing import NamedTuple

_ARITHMETIC = r"\(\((?:[^()]|\([^()]*+\))*+\)\)"
_TOKEN = re.compile(
    rf"(?P<skipped>\#[^\n]*|\\\n|{_ARITHMETIC})"
    r"|(?P<opening>\$\((?!\()|[<>]?\()"
    r"|(?P<redirection>\d?>[&>|]?|&>>?|<<<|<<-?|\d?<[&>]?)"
    r"|(?P<separator>\|[|&]|&&|[;&|)`\n])"
    rf"""|(?P<word>(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|\${_ARITHMETIC}|\$(?!\()|[^\s;&|()<>`'"\\$])++)""",
    re.DOTALL,
)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|\\(.)""", re.DOTALL)
_EXPANSION = re.compile(r"\$[\w({@*]|`")
_KEYWORDS = ("if", "then", "elif", "else", "do", "while", "until", "!", "time")
_MAX_NESTING = 20


class Text(NamedTuple):
    """What flows through a pipe or into a file, as far as the script shows it."""

    shown: str = ""
    whole: bool = True


UNSEEN = Text(whole=False)


@dataclasses.dataclass
class Command:
    words: list[str] = dataclasses.field(default_factory=list)  # Unquoted.
    expands: bool = False  # Whether the shell puts other text in the place of some of them.
    substitutions: list[list["Command"]] = dataclasses.field(default_factory=list)
    members: list["Command"] = dataclasses.field(default_factory=list)  # Of a group.
    subshell: bool = True  # Unlike a group in braces.
    piped: bool = False  # Into the next.
    input: Text | None = None  # From a redirection.
    reads: list[str] = dataclasses.field(default_factory=list)  # By redirection.
    opened: dict[str, bool] = dataclasses.field(default_factory=dict)  # By redirection: whether emptied.
    descriptors: dict[str, str | None] = dataclasses.field(default_factory=dict)  # The file behind each.

    def add(self, word: str, adjoins: bool) -> None:
        """A substitution cuts a word into parts, each of which `adjoins` the last."""
        if adjoins and self.words:
            self.words[-1] += _unquoted(word)
        elif self.words or word not in _KEYWORDS:
            self.words.append(_unquoted(word))
        self.expands |= _expands(word)

    def redirect(self, operator: str, word: str) -> None:
        (source, _, mode), target = operator.partition(">"), _unquoted(word)
        if operator == "<<<":
            self.input = Text(target + "\n", whole=not _expands(word))
        elif "<" in operator:
            self.input = UNSEEN
            self.reads.append(target)
        elif mode == "&" and re.fullmatch(r"\d+-?|-", target):
            self.descriptors[source or "1"] = self.descriptors.get(target.rstrip("-"))
        else:
            self.opened[target] = self.opened.get(target, False) or mode != ">"
            both = source == "&" or mode == "&"
            self.descriptors |= dict.fromkeys("12" if both else source or "1", target)


def parse_script(script: str) -> list[Command]:
    """Parses as much as it can, and never raises, since a policy wrote the script."""
    return _Parser(script).commands(closing=None, nesting=0)


class _Parser:
    def __init__(self, script: str) -> None:
        self._script, self._place = script, 0
        self._documents: list[tuple[Command, str, str]] = []  # Those whose text starts on the next line.

    def commands(self, closing: str | None, nesting: int) -> list[Command]:
        commands, word_end = [Command()], None
        while token := self._next():
            mark, kind = token[0], token.lastgroup
            if kind == "redirection":
                self._redirect(commands[-1], mark)
                continue
            if kind == "word" and commands[-1].members:  # Such as a function's body, after its `()`.
                commands.append(Command())
            current, adjoins = commands[-1], token.start() == word_end
            # Braces are special only where a command starts.
            if kind == "word" and (current.words or mark not in ("{", "}")):
                current.add(mark, adjoins)
                word_end = self._place
            elif mark == closing:
                break
            elif (kind == "opening" or mark in ("{", "`")) and nesting < _MAX_NESTING:
                self._nest(current, mark, nesting + 1)
                if mark not in ("(", "{"):
                    current.add("$()", adjoins)
                    word_end = self._place
            else:
                current.piped = mark in ("|", "|&")
                if mark == "\n":
                    self._read_documents()
                if current != Command():  # A pipe may go on in the next line.
                    commands.append(Command())
        return commands

    def _next(self) -> re.Match[str] | None:
        while token := _TOKEN.search(self._script, self._place):
            self._place = token.end()
            if token.lastgroup != "skipped":
                break
        return token

    def _redirect(self, command: Command, operator: str) -> None:
        if not (token := self._next()):
            return
        if token.lastgroup != "word":
            self._place = token.start()
        elif operator in ("<<", "<<-"):
            self._documents.append((command, operator, token[0]))
        else:
            command.redirect(operator, token[0])

    def _nest(self, command: Command, opening: str, nesting: int) -> None:
        inner = self.commands({"{": "}", "`": "`"}.get(opening, ")"), nesting)
        if opening in ("(", "{"):
            command.members += inner
            command.subshell = opening == "("
        else:
            command.substitutions.append(inner)

    def _read_documents(self) -> None:
        for command, operator, word in self._documents:
            delimiter, lines = _unquoted(word), []
            while self._place < len(self._script):
                end = self._script.find("\n", self._place) + 1 or len(self._script)
                line, self._place = self._script[self._place : end], end
                line = line.lstrip("\t") if operator == "<<-" else line
                if line.removesuffix("\n") == delimiter:
                    break
                lines.append(line)
            text = "".join(lines)
            command.input = Text(text, whole=word != delimiter or not _EXPANSION.search(text))
        self._documents.clear()


def _expands(word: str) -> bool:
    return bool(_EXPANSION.search(_QUOTED.sub(lambda match: re.sub(r"\\.", "", match[2] or ""), word)))


def _unquoted(word: str) -> str:
    def inside(match: re.Match[str]) -> str:
        if match[2]:
            return re.sub(r'\\(?:\n|(["\\$`]))', r"\1", match[2])
        return match[1] or (match[3] or "").strip("\n")

    return _QUOTED.sub(inside, word)
