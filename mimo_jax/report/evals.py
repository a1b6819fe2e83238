"""The answers of an evaluation, a JSON line for each rollout; and a workdir's `evals/`, which holds them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.data.fingerprints import digest_of
from mimo_jax.report.strict_json import as_text, finite, line_of, text_or_none
from mimo_jax.rl.types import Sample

FORMAT_VERSION = 1
FOLDER = "evals"
Answer = dict[str, Any]

_FILE_NAME = re.compile(r"(\w+)-([0-9]{6,})\.jsonl")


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


def eval_path(workdir: epath.PathLike, stage: str, step: int) -> epath.Path:
    return epath.Path(workdir) / FOLDER / f"{stage}-{step:06d}.jsonl"


def stored_evals(workdir: epath.PathLike) -> list[tuple[str, int]]:
    """The stage and the step of each stored evaluation, in the order of the files' names."""
    names = storage.list_names(epath.Path(workdir) / FOLDER)
    return [(match[1], int(match[2])) for match in map(_FILE_NAME.fullmatch, names) if match]


def drop_evals_after(workdir: epath.PathLike, stages: Sequence[str], stage: str, step: int) -> None:
    """Removes the evaluations of `stage` past `step` and of the later `stages`, as a resume must."""
    later = stages[stages.index(stage) + 1 :]
    for own_stage, own_step in stored_evals(workdir):
        if own_stage in later or (own_stage == stage and own_step > step):
            storage.remove(eval_path(workdir, own_stage, own_step))
    storage.remove_partial_files(epath.Path(workdir) / FOLDER)
