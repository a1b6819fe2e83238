"""Finds the held-out prompts that also occur in training data, in time linear in their text.

Two prompts are the same if their users' turns and media are, apart from white space. System text does not
count, since another system prompt does not make a question new. An agent's prompt, such as "Fix the bug",
may pose many tasks, so its setting has to be the same too: the columns with its files, software and so on.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.data.column_names import USUAL
from mimo_jax.data.fingerprints import digest_of
from mimo_jax.data.prompt_template import columns_in
from mimo_jax.data.rows import Row, as_text, fold
from mimo_jax.rl.media import media_in
from mimo_jax.rl.types import Message, Task

_NAMES_THE_ROW = re.compile(r"(.*_)?(u?u?id|idx|index)|key|name|split")
# The columns that do not make an agent's task another: they label it, word it, limit it or grade it.
_BESIDE_THE_SETTING = re.compile(
    rf"{_NAMES_THE_ROW.pattern}|(.*_)?(source|version)|seconds|tests|rubric|reference|reward_model|"
    + "|".join([*USUAL["prompt"], *USUAL["system"], *USUAL["answer"]])
)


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

    def __str__(self) -> str:
        places = ", ".join(f"{count} in {key}" for key, count in self.found_in.items())
        return (
            f"{self.prompts} of {self.of} held-out prompts also occur in the training data ({places}). For"
            f" example, {self.example[0]} has the prompt of {self.example[1]}."
        )


def chat_hashes(messages: Iterable[Message], origin: str) -> Hashes:
    hashes = [0]
    for message in messages:
        if message["role"] == "user":
            words = unicodedata.normalize("NFC", message["content"]).split()
            hashes.append(hash((hashes[-1], *words, *media_in(message))))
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
    return found._replace(columns=_flat(task.columns)) if for_agent else found


def _flat(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """verl's `extra_info` holds a row's index and split beside its setting."""
    if not isinstance(extra := columns.get("extra_info"), Mapping):
        return columns
    return {**extra, **columns, "extra_info": None}


def _row_digest(columns: Mapping[str, Any]) -> str:
    content = {name: x for name, x in columns.items() if not _NAMES_THE_ROW.fullmatch(fold(name))}
    return digest_of([[content or columns]])


def overlaps(
    held_out: Mapping[str, Sequence[Hashes]], training: Mapping[str, Iterable[Hashes]]
) -> dict[str, Overlap]:
    """Both are by config key. The result has only the held-out sets that overlap."""
    if not (wanted := {each for rows in held_out.values() for row in rows for each in row.whole}):
        return {}
    alike = {
        key: [row for row in rows if not wanted.isdisjoint((*row.whole, *row.beginnings))]
        for key, rows in training.items()
    }
    found = {}
    for key, rows in held_out.items():
        repeats = {name: own for name, theirs in alike.items() if (own := _repeats(rows, theirs))}
        if places := {at for own in repeats.values() for at in own}:
            first = min(places)
            example = rows[first].origin, next(own[first] for own in repeats.values() if first in own)
            counts = {name: len(own) for name, own in repeats.items()}
            found[key] = Overlap(len(places), len(rows), counts, example)
    return found


def _repeats(held_out: Sequence[Hashes], training: Sequence[Hashes]) -> dict[int, str]:
    """By a held-out row's place, the origin of a training row that poses its task."""
    ours, theirs = ({name for row in rows for name in row.columns or ()} for rows in (held_out, training))
    # A column that only one side has was added for another purpose, such as filtering.
    names = sorted(name for name in ours & theirs if not _BESIDE_THE_SETTING.fullmatch(fold(name)))

    def setting(row: Hashes) -> str:
        return digest_of([[*map((row.columns or {}).get, names)]]) if names else ""

    seen: dict[int, dict[str, str]] = {}  # By prompt and then by setting, the first row.
    for row in training:
        own = setting(row)
        for each in (*row.whole, *row.beginnings):
            seen.setdefault(each, {}).setdefault(own, row.origin)
    found = (
        (at, seen[x].get(setting(row))) for at, row in enumerate(held_out) for x in row.whole if x in seen
    )
    return {at: origin for at, origin in found if origin is not None}
