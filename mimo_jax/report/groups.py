"""The viewer of groups: which rollouts the page shows, and what it shows of each turn."""

import codecs
import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from mimo_jax.agents.chat import in_words
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import read_steps, rollout_steps
from mimo_jax.rl import types
from mimo_jax.rl.media import Media

MAX_ACCEPTED, MAX_REJECTED = 5, 3  # The groups shown for each step.
MAX_MEMBERS = 8  # The rollouts shown for each group.
MAX_TURNS = 12  # The turns whose text is shown, for each rollout.
MAX_CELLS = 48  # The turns in a rollout's strip of coloured cells.
MAX_CHARACTERS = 1500  # The length to which one text is clipped.
ROLLOUT_CHARACTERS = 4800  # The text shown for all of a rollout's turns together.
_MAX_PIECES = 8  # A turn that spans more weight versions than this is shown undivided.


class Cell(NamedTuple):
    """A turn, as the trainer saw it."""

    number: int  # In its rollout, from 1.
    turn: types.Turn
    advantage: float | None  # None: it takes no loss.
    strength: float  # Of its shade, from 0 to 1.
    ages: tuple[int, ...]  # Of its tokens, in steps: the oldest and the youngest, or the only one.


class Exchange(NamedTuple):
    cell: Cell
    given: str  # What the model read since its last turn.
    pieces: list[tuple[int | None, str]]  # Its text, cut where the weights changed, with each piece's age.


class Member(NamedTuple):
    sequence: types.Sequence
    cells: list[Cell]
    exchanges: list[Exchange]  # Empty without a tokenizer.


class Group(NamedTuple):
    sample: types.Sample
    prompt: str
    members: list[Member]


class Examples(NamedTuple):
    step: int
    accepted: int
    sampled: int
    groups: list[Group]


def clip(value: object, limit: int = MAX_CHARACTERS) -> str:
    """Keeps both ends of a long text: a question starts it, and an answer ends it."""
    text, half = str(value), limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def examples(workdir: epath.Path, only_last: bool) -> list[Examples]:
    """Example groups from the first, a middle and the last stored step."""
    if not (steps := rollout_steps(workdir)):
        return []
    tokenizer, found = None, []
    with contextlib.suppress(UserError):  # A run that is starting may be writing it.
        tokenizer = Tokenizer.load(workdir / "model")
    middle = next(step for step in steps if 2 * step >= steps[0] + steps[-1])  # Old steps may be sparse.
    chosen = steps[-1:] if only_last else sorted({steps[0], middle, steps[-1]})
    for place, (step, samples) in enumerate(read_steps(workdir, chosen)):
        groups = [_group(sample, step - 1, tokenizer) for sample in _chosen(samples, place)]
        found.append(Examples(step, sum(s.rejection is None for s in samples), len(samples), groups))
    return found


def _chosen(samples: Sequence[types.Sample], place: int) -> list[types.Sample]:
    """Accepted groups of different sources, and a rejected one for each reason. `place` rotates sources."""
    by_source: dict[str, list[types.Sample]] = {}
    rejected: dict[str, types.Sample] = {}
    for sample in sorted(samples, key=lambda sample: not any(map(_penalised, sample.sequences))):
        if sample.rejection is None:
            by_source.setdefault(sample.source, []).append(sample)
        else:
            rejected.setdefault(sample.rejection, sample)
    names = sorted(by_source)
    start = place * MAX_ACCEPTED % len(names) if len(names) > MAX_ACCEPTED else 0
    each = 2 if len(names) == 1 else 1
    accepted = [sample for name in names[start:] + names[:start] for sample in by_source[name][:each]]
    return accepted[:MAX_ACCEPTED] + list(rejected.values())[:MAX_REJECTED]


def _penalised(sequence: types.Sequence) -> bool:
    return sequence.hacked or any(turn.hits for turn in sequence.turns)


def _ends_first(wanted: Sequence[bool], count: int) -> list[int]:
    """Picks `count` indices, preferring the two ends, then the wanted ones, then those nearest to an end."""

    def rank(place: int) -> tuple[bool, bool, int]:
        depth = min(place, len(wanted) - 1 - place)
        return depth > 0, not wanted[place], depth

    return sorted(sorted(range(len(wanted)), key=rank)[:count])


def _group(sample: types.Sample, version: int, tokenizer: Tokenizer | None) -> Group:
    ranked = sorted(sample.sequences, key=lambda s: math.inf if s.reward is None else -s.reward)
    shown = [ranked[place] for place in _ends_first([*map(_penalised, ranked)], MAX_MEMBERS)]
    largest = max((abs(_advantage(s, turn) or 0) for s in shown for turn in s.turns), default=0)
    members = []
    for sequence in shown:
        cells = [_cell(n, sequence, turn, version, largest) for n, turn in enumerate(sequence.turns, 1)]
        exchanges = _exchanges(sequence, cells, version, tokenizer) if tokenizer else []
        members.append(Member(sequence, _some(cells, MAX_CELLS), exchanges))
    # A group that expired under way has no rendered prompt.
    prompt = sample.prompt or sample.task.prompt
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{message['role']}: {in_words(message, _label)}" for message in prompt)
    opening = next((s.contexts[0].segments[0] for s in sample.sequences if s.contexts), None)
    if tokenizer and opening and opening.media:
        prompt = _spelt(opening, tokenizer)
    return Group(sample, prompt, members)


def _label(media: Media) -> str:
    sizes = [f"{media.width}×{media.height}"] if media.width else []
    sizes += [f"{media.seconds:.3g} s"] if media.seconds else []
    return f"{media.kind} {media.digest[:8]}, {', '.join(sizes)}"


def _spelt(segment: types.Segment, tokenizer: Tokenizer) -> str:
    """The segment's text, with a label in place of each run of media placeholders."""
    parts, done = [], 0
    for inset in segment.media:
        parts.append(tokenizer.spell(segment.tokens[done : max(inset.start, 0)]))
        parts.append(f"[{_label(inset.item.media)}: {inset.item.tokens} tokens]")
        done = inset.stop
    return "".join(parts) + tokenizer.spell(segment.tokens[done:])


def _advantage(sequence: types.Sequence, turn: types.Turn) -> float | None:
    value = sequence.advantage_of(turn)
    return value if sequence.trains_on(turn) and not math.isnan(value) else None


def _cell(number: int, sequence: types.Sequence, turn: types.Turn, version: int, largest: float) -> Cell:
    advantage, ages = _advantage(sequence, turn), sorted(version - sampled for sampled, _ in turn.versions)
    strength = abs(advantage) / largest if advantage else 0
    return Cell(number, turn, advantage, strength, tuple(ages[-1:] + ages[:-1][:1]))


def _some(cells: Sequence[Cell], count: int) -> list[Cell]:
    """Picks cells, preferring penalised turns. A hit with a colon only echoes another turn's early stop."""
    at_fault = [any(":" not in hit for hit in cell.turn.hits) for cell in cells]
    return [cells[place] for place in _ends_first(at_fault, count)]


def _exchanges(
    sequence: types.Sequence, cells: Sequence[Cell], version: int, tokenizer: Tokenizer
) -> list[Exchange]:
    turns, shown = [], _some(cells, MAX_TURNS)
    for context in sequence.contexts:
        given: list[types.Segment] = []
        for segment in context.segments:
            if segment.generated:
                turns.append((given, segment))
            given = [] if segment.generated else [*given, segment]
    room, exchanges = min(ROLLOUT_CHARACTERS // max(len(shown), 1), 2 * MAX_CHARACTERS), []
    for cell in shown:
        given, segment = turns[cell.number - 1]
        given = given if cell.number > 1 else []  # That is the prompt.
        read = "".join(_spelt(each, tokenizer) for each in given)
        pieces = _pieces(segment, version, tokenizer)
        each = min(2 * room // 3, MAX_CHARACTERS) // max(len(pieces), 1)
        exchanges.append(Exchange(cell, clip(read, room // 3), [(age, clip(x, each)) for age, x in pieces]))
    return exchanges


def _pieces(segment: types.Segment, version: int, tokenizer: Tokenizer) -> list[tuple[int | None, str]]:
    versions = segment.versions
    cuts = np.flatnonzero(np.diff(versions)) + 1 if versions is not None else np.zeros(0, int)
    if versions is None or not 0 < len(cuts) < _MAX_PIECES:
        return [(None, tokenizer.spell(segment.tokens))]
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # A character may span a cut.
    texts = (decode(b"".join(map(tokenizer.token_bytes, p.tolist()))) for p in np.split(segment.tokens, cuts))
    return list(zip((version - versions[[0, *cuts]]).tolist(), texts, strict=True))
