"""Finds the held-out prompts that also occur in training data, in time linear in their text.

Two prompts are the same if their users' turns and media are, apart from white space. System text does not
count, since another system prompt does not make a question new.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.data.fingerprints import digest_of
from mimo_jax.data.prompt_template import columns_in
from mimo_jax.data.rows import Row, as_text, fold
from mimo_jax.rl.media import media_in
from mimo_jax.rl.types import Message, Task

_NAMES_THE_ROW = re.compile(r"(.*_)?(u?u?id|idx|index)|key|name|split")


class Hashes(NamedTuple):
    """A row's prompt as hashes, which hold only within this process."""

    origin: str
    whole: Sequence[int]  # One for each way in which it may be written.
    beginnings: Sequence[int]  # Of the chat up to each earlier turn of the user's, which training shows too.
    columns: Mapping[str, Any] | None = None  # For an agent, whose task is more than its prompt.


class Overlap(NamedTuple):
    prompts: int  # How many of the set's prompts occur in training.
    of: int
    found_in: dict[str, int]  # How many of them each key of training data has.
    example: tuple[str, str]  # The first such row, and a training row that has its prompt.
    same_rows: int | None  # For an agent's tasks, how many of those also agree in the other columns.

    def __str__(self) -> str:
        places = ", ".join(f"{count} in {key}" for key, count in self.found_in.items())
        said = (
            f"{self.prompts} of {self.of} held-out prompts also occur in the training data ({places}). For"
            f" example, {self.example[0]} has the prompt of {self.example[1]}."
        )
        if self.same_rows is None:
            return said
        return f"{said} An agent's task is more than its prompt: {self.same_rows} of them are the same row."


def chat_hashes(messages: Iterable[Message], origin: str) -> Hashes:
    hashes = [0]
    for message in messages:
        if message["role"] == "user":
            hashes.append(hash((hashes[-1], *message["content"].split(), *media_in(message))))
    return Hashes(origin, hashes[1:][-1:], hashes[1:-1])


def task_hashes(task: Task, template: str | None, for_agent: bool = False) -> Hashes:
    """A template's columns count without it too, since transcripts and other sources do not have it."""

    def asked(text: str) -> Hashes:
        return chat_hashes([{"role": "user", "content": text, "media": task.media}], task.origin)

    found = asked(task.prompt) if isinstance(task.prompt, str) else chat_hashes(task.prompt, task.origin)
    if found.whole == asked(task.origin).whole:  # A row without a prompt, for the user's own agent.
        return asked(_row_digest(task.columns))
    if template:
        values = map(Row(dict(task.columns), "").get, columns_in(template))
        bare = asked(" ".join(as_text(value) for value in values if value is not None))
        found = found._replace(whole=[*found.whole, *bare.whole])
    return found._replace(columns=task.columns) if for_agent else found


def _row_digest(columns: Mapping[str, Any]) -> str:
    content = {name: x for name, x in columns.items() if not _NAMES_THE_ROW.fullmatch(fold(name))}
    return digest_of([[content or columns]])


def overlaps(
    held_out: Mapping[str, Sequence[Hashes]], training: Mapping[str, Iterable[Hashes]]
) -> dict[str, Overlap]:
    """Both are by config key. The result has only the held-out sets that overlap."""
    wanted = {each for rows in held_out.values() for row in rows for each in row.whole}
    seen = collections.defaultdict[int, dict[str, str]](dict)  # By hash, the first row under each key.
    seen_rows = set()
    for key, rows in training.items() if wanted else ():
        for row in rows:
            for each in wanted.intersection((*row.whole, *row.beginnings)):
                seen[each].setdefault(key, row.origin)
            if row.columns and not wanted.isdisjoint(row.whole):
                seen_rows.add(_row_digest(row.columns))
    found = {}
    for key, rows in held_out.items():
        places = ((row, {k: x for each in row.whole for k, x in seen[each].items()}) for row in rows)
        if shared := [(row, where) for row, where in places if where]:
            counts = collections.Counter(name for _, where in shared for name in where)
            example = shared[0][0].origin, next(iter(shared[0][1].values()))
            same = [_row_digest(row.columns) in seen_rows for row, _ in shared if row.columns]
            found[key] = Overlap(len(shared), len(rows), dict(counts), example, sum(same) if same else None)
    return found
