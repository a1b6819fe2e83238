"""One evaluation's answers by task, from a workdir, a file or memory: a side of a comparison."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint import store
from mimo_jax.data.rows import checked_row
from mimo_jax.errors import UserError
from mimo_jax.report import evals
from mimo_jax.report.evals import Answer
from mimo_jax.report.graders import Graders
from mimo_jax.rl.types import ONLY_SOURCE

PASS_RATE, REWARD = "pass rate", "reward"  # Any other measure is "score NAME".
UNNAMED_SET = "held-out"
_MAX_LISTED = 12


class Location(NamedTuple):
    """What a name such as `DIR@best` or `answers.jsonl` points at."""

    path: epath.Path
    place: str  # What follows the `@`.
    is_workdir: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    name: str
    tasks: dict[str, dict[str, list[Answer]]]  # By the task's digest, then by held-out set.
    graders: dict[str | None, Graders]  # By source.
    config: Mapping[str, Any] | None = None  # The run's, if there is one.
    selected: bool = False  # Whether it was chosen for its pass rate on these tasks.


def values_of(rollouts: Sequence[Answer], measure: str) -> list[float]:
    """A rollout without a reward has not passed, as in the metrics. Other measures leave it out."""
    if measure == PASS_RATE:
        return [float(bool(answer["passed"])) for answer in rollouts]
    name = measure.removeprefix("score ")
    values = (answer["reward"] if measure == REWARD else answer["scores"].get(name) for answer in rollouts)
    return [value for value in values if value is not None]


def locate(source: epath.PathLike) -> Location:
    folder, place = store.split_source(os.fspath(source))
    path = epath.Path(folder)
    with storage.explained("read", path):
        is_workdir = bool(place) or (path / "config.json").exists()
        if not (is_workdir or (path.exists() and not path.is_dir())):
            hint = "it has no config.json" if path.exists() else "it does not exist"
            raise UserError(f"{path} is not a workdir or a file of answers: {hint}; check the path")
    return Location(path, place, is_workdir)


def short_names(paths: Sequence[epath.Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [(path.resolve() if storage.is_local(path) else path).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [os.path.join(*each[-depth:]) for each in parts]


def read_evaluation(location: Location, name: str) -> Evaluation:
    """A workdir's evaluation is the newest that fits what follows its `@`."""
    workdir, place, is_workdir = location
    if not is_workdir:
        return Evaluation(name, *_grouped(evals.read_answers(location.path)))
    run = storage.read_run(workdir)
    if not (stored := evals.stored_evals(workdir)):
        raise UserError(
            f"{workdir} has no stored evaluation; mimo-jax eval --model={workdir} --data=FILE --out=FILE"
            " writes a file of answers to compare"
        )
    if selected := place == "best":
        place = store.find_checkpoint(f"{workdir}@{place}").place
    elif place.isdecimal():  # As for checkpoints, a bare step counts in the newest stage.
        place = f"{stored[-1][0]}:{place.lstrip('0') or 0}"
    if not (fitting := [(stage, step) for stage, step in stored if place in ("", stage, f"{stage}:{step}")]):
        places = [f"{stage}:{step}" for stage, step in stored]
        if len(places) > _MAX_LISTED:
            places[_MAX_LISTED // 2 : -_MAX_LISTED // 2] = ["…"]
        raise UserError(f"{workdir} has no stored evaluation {place}; it has {', '.join(places)}")
    stage, step = fitting[-1]
    answers = evals.read_answers(evals.eval_path(workdir, stage, step))
    return Evaluation(f"{name}@{stage}:{step}", *_grouped(answers), run["config"], selected)


def held_evaluation(answers: Sequence[Mapping[str, Any]], name: str) -> Evaluation:
    if not isinstance(answers, list | tuple) or not answers:
        raise UserError(f"{name} is {answers!r:.60}; give a workdir, a file of answers or a list of answers")
    rows = (checked_row(answer, f"answer {number} of {name}") for number, answer in enumerate(answers, 1))
    return Evaluation(name, *_grouped([*map(evals.checked_answer, rows)]))


def _grouped(
    answers: Sequence[Answer],
) -> tuple[dict[str, dict[str, list[Answer]]], dict[str | None, Graders]]:
    tasks: dict[str, dict[str, list[Answer]]] = {}
    sources: dict[str | None, list[Answer]] = {}
    for answer in answers:
        source = None if answer["source"] == ONLY_SOURCE else answer["source"]
        name = "/".join(filter(None, (source, answer["set"]))) or UNNAMED_SET
        tasks.setdefault(answer["task"], {}).setdefault(name, []).append(answer)
        sources.setdefault(answer["source"], []).append(answer)
    return tasks, {source: Graders.of(own) for source, own in sources.items()}
