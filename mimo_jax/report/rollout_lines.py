"""The stored form of groups: a JSON line for each rollout, and arrays for replay (docs/workdir.md)."""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mimo_jax import storage
from mimo_jax.data.media import stored
from mimo_jax.errors import UserError
from mimo_jax.report.strict_json import as_text, finite, jsonable, line_of, text_or_none
from mimo_jax.rl import types

FORMAT_VERSION = 1

_Row = dict[str, Any]
Arrays = Mapping[str, np.ndarray]

# Fields that a line of this format may lack, since the first release did not write them.
_OPTIONAL: _Row = {
    **{"harness": None, "source": types.ONLY_SOURCE, "group_scores": {}, "reasons": "", "failure": None},
    **{"passed": None, "hacked": False, "quality": None},
}
# A segment's arrays that are stored as lists. One that it lacks is left out.
_LISTED = {"tokens": np.int32, "logprobs": np.float32, "entropy": np.float32, "versions": np.int32}


def encode(step: int, samples: Sequence[types.Sample], replay: bool) -> tuple[bytes, Arrays]:
    """A step's JSONL and its arrays of routes and candidate sets, which are empty without `replay`."""
    records = _ReplayRecords(keep=replay)
    lines = [
        line_of(row) for group, sample in enumerate(samples) for row in _rows(step, group, sample, records)
    ]
    return b"".join(lines), records.arrays()


def decode(lines: bytes, arrays: Arrays, file: object) -> list[types.Sample]:
    rows = [
        _parse(line, f"{file} line {number}")
        for number, line in enumerate(lines.split(b"\n"), start=1)
        if line.strip()
    ]
    try:
        return [_sample(list(group), arrays) for _, group in itertools.groupby(rows, lambda r: r["group"])]
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(f"{file} lacks lines or fields ({error!r}); restore or delete it") from error


class _ReplayRecords:
    """Lays a step's routes and candidate sets end to end. Adding some returns their [start, stop]."""

    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._pieces: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._ends = collections.Counter[str]()

    def add(self, name: str, piece: np.ndarray | None) -> list[int] | None:
        if piece is None or not self._keep:
            return None
        self._pieces[name].append(piece)
        self._ends[name] += len(piece)
        return [self._ends[name] - len(piece), self._ends[name]]

    def arrays(self) -> Arrays:
        arrays = {name: np.concatenate(pieces) for name, pieces in self._pieces.items()}
        if (sizes := arrays.pop("candidate_sizes", None)) is not None:
            arrays["candidate_offsets"] = np.cumsum(np.append(0, sizes), dtype=np.int64)
        return arrays


def _rows(step: int, group: int, sample: types.Sample, records: _ReplayRecords) -> list[_Row]:
    task = stored.without_files(sample.task)
    answer = jsonable(task.answer)
    shared = {
        "format_version": FORMAT_VERSION,
        "step": int(step),
        "group": group,
        "member": None,
        "index": int(sample.index),
        "origin": task.origin,
        "prompt": sample.prompt,
        "answer": text_or_none(answer),
        "rejection": sample.rejection,
        "harness": sample.harness,
        "source": sample.source,
        "version": int(sample.version),
        "group_scores": {name: finite(score) for name, score in sample.scores.items()},
    }
    rows = [
        shared | {"member": member} | _sequence_fields(sequence, records)
        for member, sequence in enumerate(sample.sequences)
    ] or [shared]
    fields = {"prompt": task.prompt, "answer": answer, "columns": task.columns}
    fields |= {name: value for name in ("tools", "template_kwargs") if (value := getattr(task, name))}
    rows[0]["task"] = as_text(fields)
    return rows


def _sequence_fields(sequence: types.Sequence, records: _ReplayRecords) -> _Row:
    return {
        "completion": sequence.text,
        "reward": finite(sequence.reward),
        "advantage": finite(sequence.advantage),
        "scores": {name: finite(score) for name, score in sequence.scores.items()},
        "length": sequence.length,
        "reasons": "\n".join(" ".join(reason.splitlines()) for reason in sequence.reasons),
        "failure": sequence.failure,
        "passed": None if sequence.passed is None else bool(sequence.passed),
        "hacked": bool(sequence.hacked),
        "quality": finite(sequence.quality),
        "turns": [
            {"hits": list(turn.hits), "masked": turn.masked, "advantage": finite(turn.advantage)}
            for turn in sequence.turns
        ],
        "contexts": [
            {
                "segments": [_segment_fields(segment, records) for segment in context.segments],
                "routes": records.add("routes", context.routes),
                "messages": as_text(context.messages),
            }
            for context in sequence.contexts
        ],
    }


def _segment_fields(segment: types.Segment, records: _ReplayRecords) -> _Row:
    fields: _Row = {"generated": bool(segment.generated), "finish": segment.finish}
    fields |= {name: array.tolist() for name in _LISTED if (array := getattr(segment, name)) is not None}
    if (sets := segment.candidates) is not None:
        records.add("candidate_ids", sets.ids[sets.offsets[0] : sets.offsets[-1]])
        fields["candidates"] = records.add("candidate_sizes", sets.sizes)
    fields["media"] = [*map(stored.inset_fields, segment.media)] or None
    return {name: value for name, value in fields.items() if value is not None}


def _parse(line: bytes, where: str) -> _Row:
    try:
        row = json.loads(line)
        storage.check_format_version(row.get("format_version"), FORMAT_VERSION, where)
        return _OPTIONAL | (json.loads(row["escaped"]) if row.get("escaped") else row)
    except (ValueError, AttributeError) as error:
        raise UserError(f"{where} is not a JSON object; restore or delete the file") from error


def _sample(rows: list[_Row], arrays: Arrays) -> types.Sample:
    first = rows[0]
    return types.Sample(
        index=first["index"],
        task=_task(json.loads(first["task"]), first["origin"]),
        prompt=first["prompt"],
        sequences=tuple(_sequence(row, arrays) for row in rows if row["member"] is not None),
        rejection=first["rejection"],
        harness=first["harness"],
        source=first["source"],
        version=first.get("version", first["step"] - 1),
        scores=_scores(first["group_scores"]),
    )


def _task(fields: _Row, origin: str) -> types.Task:
    return types.Task(
        prompt=fields["prompt"] if isinstance(fields["prompt"], str) else _messages(fields["prompt"]),
        answer=fields["answer"],
        columns=fields["columns"],
        origin=origin,
        tools=tuple(fields.get("tools", ())),
        template_kwargs=fields.get("template_kwargs", {}),
    )


def _scores(scores: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if score is None else score for name, score in scores.items()}


def _sequence(row: _Row, arrays: Arrays) -> types.Sequence:
    sequence = types.Sequence(
        contexts=tuple(_context(context, arrays) for context in row["contexts"]),
        text=row["completion"],
        reward=row["reward"],
        scores=_scores(row["scores"]),
        advantage=math.nan if row["advantage"] is None else row["advantage"],
        reasons=tuple(row["reasons"].splitlines()),
        failure=row["failure"],
        passed=row["passed"],
        hacked=row["hacked"],
        quality=row["quality"],
    )
    if "turns" not in row:
        return sequence
    turns = (
        dataclasses.replace(turn, hits=tuple(own["hits"]), masked=own["masked"], advantage=own["advantage"])
        for turn, own in zip(sequence.turns, row["turns"], strict=True)
    )
    return dataclasses.replace(sequence, turns=tuple(turns))


def _context(fields: _Row, arrays: Arrays) -> types.Context:
    routes = arrays["routes"][slice(*fields["routes"])] if arrays and fields["routes"] else None
    segments = tuple(_segment(segment, arrays) for segment in fields["segments"])
    return types.Context(segments, routes, _messages(json.loads(fields.get("messages", "[]"))))


def _messages(fields: list[_Row]) -> tuple[types.Message, ...]:
    return tuple(map(stored.message_of, fields))


def _segment(fields: _Row, arrays: Arrays) -> types.Segment:
    listed: _Row = {name: np.array(fields[name], dtype) for name, dtype in _LISTED.items() if name in fields}
    if arrays and "candidates" in fields:
        start, stop = fields["candidates"]
        offsets = arrays["candidate_offsets"][start : stop + 1]
        ids = arrays["candidate_ids"][offsets[0] : offsets[-1]]
        listed["candidates"] = types.CandidateSets(ids, offsets - offsets[0])
    media = tuple(map(stored.inset_of, fields.get("media") or ()))
    return types.Segment(generated=fields["generated"], finish=fields.get("finish"), media=media, **listed)
