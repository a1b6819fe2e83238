"""The answers of an evaluation, a JSON line for each rollout; and a workdir's `evals/`, which holds them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint import store
from mimo_jax.data.fingerprints import digest_of
from mimo_jax.data.readers import file_rows
from mimo_jax.data.rows import Row, check_version, fold, is_blank, parsed
from mimo_jax.envs.fields import as_number
from mimo_jax.errors import UserError
from mimo_jax.report.strict_json import as_text, finite, line_of, text_or_none
from mimo_jax.rl.types import Sample

FORMAT_VERSION = 1
FOLDER = "evals"
Answer = dict[str, Any]

_FILE_NAME = re.compile(r"(\w+)-([0-9]{6,})\.jsonl")
_TEXTS = ("set", "source", "task", "origin", "prompt", "answer", "completion", "finish", "reasons", "failure")
_TEXTS_OF_GRADERS = ("rewarded_by", "checked_by")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def answers_of(samples: Iterable[Sample], held_out_set: str | None = None) -> list[Answer]:
    """A line for each rollout. The samples must have their payloads."""
    answers = []
    for sample in samples:
        task = sample.task
        shared = {
            "format_version": FORMAT_VERSION,
            "set": held_out_set,
            "source": sample.source,
            # The row names the task, so that runs pair even if they prompt differently.
            "task": digest_of([[task.columns or task.prompt]])[:16],
            "origin": task.origin,
            "prompt": sample.prompt,
            "answer": text_or_none(task.answer),
        }
        for member, rollout in enumerate(sample.sequences):
            dialogues = [context.messages for context in rollout.contexts if context.messages]
            own = {
                "member": member,
                "completion": rollout.text,
                "reward": finite(rollout.reward),
                "scores": {name: finite(score) for name, score in rollout.scores.items()},
                "passed": None if rollout.passed is None or rollout.reward is None else bool(rollout.passed),
                "finish": "length" if rollout.clipped else "stop",
                "length": rollout.length,
                "reasons": "\n".join(rollout.reasons),
                "failure": rollout.failure,
                "dialogues": as_text(dialogues) if dialogues else None,
            }
            answers.append(shared | own)
    return answers


def write_answers(path: epath.PathLike, answers: Iterable[Answer]) -> None:
    with storage.streamed(path) as write:
        for answer in answers:
            write(line_of(answer))


def read_answers(path: epath.Path) -> list[Answer]:
    """Reads a file of answers, also as CSV or Parquet, which is how a table's tools may have saved it."""
    if not (answers := [checked_answer(row) for row in file_rows(str(path), path)]):
        raise UserError(f"{path} has no answers")
    return answers


def checked_answer(row: Row) -> Answer:
    """The fields that comparisons and pages use, each with its type or else None."""
    given = {fold(key): value for key, value in row.values.items()}
    if given.get("format_version") != FORMAT_VERSION:
        check_version(row, FORMAT_VERSION)
    if is_blank(given.get("task")) or not ("passed" in given or "reward" in given) or "contexts" in given:
        raise UserError(
            f"{row.origin} is no evaluation's answer, which has a task and passed or reward (it has"
            f" {row.names}); name a workdir, or a file of its evals/ or of eval --out"
        )

    def number(name: str, value: Any) -> float | None:
        if is_blank(value):
            return None
        if not math.isfinite(read := as_number(value)):
            raise UserError(f"{row.origin}: {name} is {value!r:.60}; write a number such as 0.5, or null")
        return read

    answer: Answer = {name: _text(given.get(name)) for name in (*_TEXTS, *_TEXTS_OF_GRADERS)}
    answer |= {name: number(name, given.get(name)) for name in ("reward", "member")}
    answer["task"], passed = answer["task"].strip(), given.get("passed")
    answer["passed"] = _TRUTHS.get(str(passed).strip().lower())
    if answer["passed"] is None and not is_blank(passed):
        raise UserError(f"{row.origin}: passed is {passed!r:.60}; write true, false or null")
    scores = {} if is_blank(given.get("scores")) else parsed(given["scores"], f"{row.origin}: scores")
    if not isinstance(scores, Mapping):
        raise UserError(f"{row.origin}: scores is {scores!r:.60}; write an object of names and numbers")
    answer["scores"] = {str(name): number(name, x) for name, x in scores.items() if not is_blank(x)}
    return answer


def _text(value: Any) -> str | None:
    return (value if value is None or isinstance(value, str) else text_or_none(value)) or None


def eval_path(workdir: epath.PathLike, stage: str, step: int) -> epath.Path:
    return epath.Path(workdir) / FOLDER / f"{stage}-{step:06d}.jsonl"


def stored_evals(workdir: epath.PathLike) -> list[tuple[str, int]]:
    """The stage and the step of each stored evaluation, oldest first. The user's own files are left out."""
    names, stages = storage.list_names(epath.Path(workdir) / FOLDER), store.stage_order(workdir)
    found = sorted((int(match[2]), match[1]) for match in map(_FILE_NAME.fullmatch, names) if match)
    return [(stage, step) for stage in stages for step, own in found if own == stage]


def drop_evals_after(workdir: epath.PathLike, stages: Sequence[str], stage: str, step: int) -> None:
    """Removes the evaluations of `stage` past `step` and of the later `stages`, as a resume must."""
    later = stages[stages.index(stage) + 1 :]
    for own_stage, own_step in stored_evals(workdir):
        if own_stage in later or (own_stage == stage and own_step > step):
            storage.remove(eval_path(workdir, own_stage, own_step))
    storage.remove_partial_files(epath.Path(workdir) / FOLDER)
