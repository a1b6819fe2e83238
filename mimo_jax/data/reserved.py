"""Keeps text from becoming the tokens that give a chat its structure.

Before a chat is rendered, a mark goes inside whatever spells such a token, or could with the template's help.
The rendered text is then cut at the marks, and no token is made across a cut.
"""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mimo_jax.data.replies import REPLY_TAGS
from mimo_jax.rl.types import Message

_CALL_TAG = re.compile(r"(tool|function)\W?_?(call|sep)|python_tag|arg_(key|value)|^\[ARGS\]$", re.IGNORECASE)
_RANDOM = random.Random()  # Seeded by the system, so no text can hold a mark.
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_ROLE = re.compile(
    r"\W+(system|developer|user|assistant|tool|function|ipython|observation)\W+", re.IGNORECASE
)


def is_tag(token: str) -> bool:
    """Whether it marks reasoning, an answer or a call. The model writes those within its own turn."""
    return token in REPLY_TAGS or bool(_BRACKETED.fullmatch(token) and _CALL_TAG.search(token))


def marks_turns(token: str, templates: Iterable[str]) -> bool:
    """Whether an added token delimits turns without being special, like DeepSeek-R1's `<｜User｜>`."""
    if is_tag(token) or not _BRACKETED.fullmatch(token):
        return False
    return bool(_ROLE.fullmatch(token)) or any(token in template for template in templates)


def _new_mark() -> str:
    return f"{_RANDOM.getrandbits(120):037d}"  # Digits outlast `upper`, `tojson` and every other filter.


class _Spellings:
    """Finds some tokens in a text, in a time that does not depend on how many there are."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._starts = {token[:length] for token in self._tokens for length in range(1, len(token) + 1)}
        self._ends = {token[start:] for token in self._tokens for start in range(1, len(token) - 1)}
        # Some templates put brackets around a parameter's name.
        self._middles = {t[1:-1] for t in self._tokens if len(t) > 3 and not t[1:-1].isalnum()}
        firsts = re.escape("".join(sorted({token[0] for token in self._tokens})))
        self._first = re.compile(f"[{firsts}]" if firsts else "(?!)")
        self.longest = max(map(len, self._tokens), default=0)
        lasts = re.escape("".join(sorted({token[-1] for token in self._tokens})))
        self._head = re.compile(rf"\s*+([^{lasts}]{{1,{self.longest}}}+[{lasts}])" if lasts else "(?!)")

    def _end(self, text: str, start: int) -> int:
        """The end of the shortest token at `start`, or else of the longest prefix of a token there."""
        end = start
        while end < len(text) and text[start : end + 1] in self._starts:
            end += 1
            if text[start:end] in self._tokens:
                break
        return end

    def marked(self, text: str, mark: str) -> str:
        """The text with a mark inside each token, and inside any partial token at its start or end."""
        if (head := self._head.match(text)) and head[1] in self._ends:
            return text[: head.start(1) + 1] + mark + self._from_firsts(text[head.start(1) + 1 :], mark)
        if text in self._middles:
            return text[0] + mark + text[1:]
        return self._from_firsts(text, mark)

    def _from_firsts(self, text: str, mark: str) -> str:
        if not self._first.search(text):
            return text
        last = len(text.rstrip())

        def with_mark(first: re.Match[str]) -> str:
            end = self._end(text, first.start())
            return first[0] + mark if end >= last or text[first.start() : end] in self._tokens else first[0]

        return self._first.sub(with_mark, text)

    def spans(self, before: str, after: str) -> bool:
        """Whether a token begins in one text and ends in the other."""
        text = before + after
        ends = ((x.start(), self._end(text, x.start())) for x in self._first.finditer(before))
        return any(end > len(before) and text[start:end] in self._tokens for start, end in ends)


class ReservedTokens:
    """The tokens that only a chat template may write. An assistant may write reasoning and call tags too."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        self._all = _Spellings(self.tokens)
        self._own = _Spellings(token for token in self.tokens if not is_tag(token))

    def pieces(
        self, render: Callable[..., str], messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[str]:
        """`render(messages, **variables)`, cut inside each reserved token that those spell."""
        mark = _new_mark()

        def marked(value: Any, spellings: _Spellings) -> Any:
            if isinstance(value, str):
                return spellings.marked(value, mark)
            if isinstance(value, list | tuple):
                return [marked(item, spellings) for item in value]
            if isinstance(value, Mapping):
                return {marked(key, spellings): marked(item, spellings) for key, item in value.items()}
            return value

        def turn(message: Message) -> Message:
            spellings = self._own if message.get("role") == "assistant" else self._all
            return {name: x if name == "role" else marked(x, spellings) for name, x in message.items()}

        given = {name: marked(value, self._all) for name, value in variables.items()}
        return self._needed(render([*map(turn, messages)], **given).split(mark))

    def own_pieces(self, text: str) -> list[str]:
        """Like `pieces`, for an assistant's text that goes through no template."""
        mark = _new_mark()
        return self._needed(self._own.marked(text, mark).split(mark))

    def _needed(self, parts: list[str]) -> list[str]:
        """Rejoins the parts where no reserved token spans the cut, so that they are tokenized normally."""
        if len(parts) == 1:
            return parts
        text, reach = "".join(parts), self._all.longest
        pieces, start, cut = [], 0, 0
        for part in parts[:-1]:
            cut += len(part)
            if self._all.spans(text[max(cut - reach, start) : cut], text[cut : cut + reach]):
                pieces.append(text[start:cut])
                start = cut
        return [*pieces, text[start:]]
