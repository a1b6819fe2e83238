"""Finds the held-out prompts that also occur in training data, in time linear in their text.

Two prompts are the same if their users' turns and media are, apart from white space. System text does not
count, since another system prompt does not make a question new.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mimo_jax.data.prompt_template import columns_in
from mimo_jax.data.rows import Row, as_text
from mimo_jax.rl.media import media_in
from mimo_jax.rl.types import Message, Task


class Hashes(NamedTuple):
    """A row's prompt as hashes, which hold only within this process."""

    origin: str
    whole: Sequence[int]  # One for each way in which it may be written.
    beginnings: Sequence[int]  # Of the chat up to each earlier turn of the user's, which training shows too.


class Overlap(NamedTuple):
    prompts: int  # How many of the set's prompts occur in training.
    of: int
    found_in: dict[str, int]  # How many of them each key of training data has.
    example: tuple[str, str]  # The first such row, and a training row that has its prompt.

    def __str__(self) -> str:
        places = ", ".join(f"{count} in {key}" for key, count in self.found_in.items())
        return (
            f"{self.prompts} of {self.of} held-out prompts also occur in the training data ({places}), which"
            f" may flatter the model. For example, {self.example[0]} is also {self.example[1]}."
        )


def chat_hashes(messages: Iterable[Message], origin: str) -> Hashes:
    hashes = [0]
    for message in messages:
        if message["role"] == "user":
            hashes.append(hash((hashes[-1], *message["content"].split(), *media_in(message))))
    return Hashes(origin, hashes[1:][-1:], hashes[1:-1])


def task_hashes(task: Task, template: str | None) -> Hashes:
    """A template's columns count without it too, since transcripts and other sources do not have it."""

    def asked(text: str) -> Hashes:
        return chat_hashes([{"role": "user", "content": text, "media": task.media}], task.origin)

    found = asked(task.prompt) if isinstance(task.prompt, str) else chat_hashes(task.prompt, task.origin)
    if found.whole == asked(task.origin).whole:  # A row without a prompt, for the user's own agent.
        return asked(as_text({name: x for name, x in sorted(task.columns.items()) if x is not None}))
    if not template:
        return found
    values = map(Row(dict(task.columns), "").get, columns_in(template))
    bare = asked(" ".join(as_text(value) for value in values if value is not None))
    return found._replace(whole=[*found.whole, *bare.whole])


def overlaps(
    held_out: Mapping[str, Sequence[Hashes]], training: Mapping[str, Iterable[Hashes]]
) -> dict[str, Overlap]:
    """Both are by config key. The result has only the held-out sets that overlap."""
    wanted = {each for rows in held_out.values() for row in rows for each in row.whole}
    seen = collections.defaultdict[int, dict[str, str]](dict)  # By hash, the first row under each key.
    for key, rows in training.items() if wanted else ():
        for row in rows:
            for each in wanted.intersection((*row.whole, *row.beginnings)):
                seen[each].setdefault(key, row.origin)
    found = {}
    for key, rows in held_out.items():
        places = ((row, {k: x for each in row.whole for k, x in seen[each].items()}) for row in rows)
        if shared := [(row, where) for row, where in places if where]:
            counts = collections.Counter(name for _, where in shared for name in where)
            example = shared[0][0].origin, next(iter(shared[0][1].values()))
            found[key] = Overlap(len(shared), len(rows), dict(counts), example)
    return found
