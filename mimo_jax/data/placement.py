"""Bin packing: decides which examples share a row, and how long a prefix each shares with the one before."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

_OPEN_ROWS = 64  # Earlier rows are closed, so that placing takes linear time.


class Outline(NamedTuple):
    length: int
    targets: int
    # Needed only to share prefixes. A token is shared if these are equal up to it.
    tokens: Any = None
    routes: Any = None  # Or a digest of each token's.


class Placed(NamedTuple):
    """An example in a row: the first `shared` tokens of the one before it, then columns of its own."""

    example: int
    shared: int
    start: int
    stop: int


@dataclasses.dataclass
class _Row:
    placed: list[Placed] = dataclasses.field(default_factory=list)
    tokens: int = 0
    targets: int = 0


def place_in_rows(outlines: Sequence[Outline], tokens: int, targets: int, share: bool) -> list[list[Placed]]:
    """Places each example once, in rows that hold at most `tokens` tokens and `targets` targets."""

    def try_add(row: _Row, number: int) -> bool:
        new = outlines[number]
        shared = _common_prefix(outlines[row.placed[-1].example], new) if share and row.placed else 0
        stop = row.tokens + new.length - shared
        if stop > tokens or row.targets + new.targets > targets:
            return False
        row.placed.append(Placed(number, shared, row.tokens, stop))
        row.tokens, row.targets = stop, row.targets + new.targets
        return True

    def rank(number: int) -> Any:
        """Lexicographic order gives neighbours the longest common prefixes. Unshared, the longest lead."""
        return outlines[number].tokens.astype(">u4").tobytes() if share else -outlines[number].length

    rows: list[_Row] = []
    for number in sorted(range(len(outlines)), key=rank):
        if rows and try_add(rows[-1], number):
            continue
        length = outlines[number].length
        if not any(try_add(row, number) for row in rows[-_OPEN_ROWS:-1] if row.tokens + length <= tokens):
            rows.append(_Row())
            if not try_add(rows[-1], number):
                raise ValueError(
                    f"a context of {length} tokens does not fit {tokens} tokens and {targets} targets"
                )
    return [row.placed for row in rows]


def _common_prefix(a: Outline, b: Outline) -> int:
    length = min(a.length, b.length)
    same = a.tokens[:length] == b.tokens[:length]
    if a.routes is not None and b.routes is not None:
        same &= (a.routes[:length] == b.routes[:length]).reshape(length, -1).all(axis=1)
    return length if same.all() else int(same.argmin())
