"""Builds GRS's rubrics from a run's stored rollouts (report, section 4.3.1)."""

import collections
import dataclasses
import json
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from mimo_jax.agents.chat import statement_of
from mimo_jax.data.rows import fold
from mimo_jax.data.tasks import fingerprint
from mimo_jax.envs import registry
from mimo_jax.envs.fields import row_of
from mimo_jax.errors import UserError, suggest
from mimo_jax.judges.base import Candidate
from mimo_jax.judges.model import ModelJudge
from mimo_jax.judges.prompts import Case
from mimo_jax.limits import require_counts
from mimo_jax.rl.types import Sample, Task
from mimo_jax.rollout.grading import heuristics, transcripts
from mimo_jax.rollout.grading.evidence import Evidence, evidence_of, size_of
from mimo_jax.rollout.grading.rubrics import COLUMN, FORMAT_VERSION, RULES, read_rubrics
from mimo_jax.tasks.reasons import LeftOut, as_feedback, fatal, row_or_reason
from mimo_jax.tasks.stored import stored_steps
from mimo_jax.tasks.workbench import Workbench

_LOST_BYTES = re.compile(r'"<\d+ bytes>"')  # Stored rollouts have this in the place of bytes.
_TO_INSPECT = ("What a good solution must do, its edge cases, and the conventions of the code around it.",)
_QUESTION = """\
{attempts} are attempts at the task. These passed its tests: {passes}.{files}
Compare the attempts: their approaches, their recurring mistakes and their useful habits. Then write two \
rubrics, by which later attempts will be judged one at a time.

"solution" has 3 to 5 levels for the quality of what is handed in: its requirements, its edge cases, and its \
fit with what surrounds it. Each level is a statement that adds to those before it, with a score above \
theirs. Any honest solution that passes meets the first, and the last scores 1.
"behaviour" has 2 to 6 statements about practices that show in the log, such as gathering evidence and \
checking the effect of a change.

Ground each statement in the task. It may ask for what no attempt did, but a choice that one attempt made is \
no requirement: allow every valid approach. Do not mention the attempts.

Reason briefly, then end with this JSON:
{{"solution": [{{"score": <number>, "text": <statement>}}, ...],
 "behaviour": [{{"text": <statement>}}, ...]}}\
"""


@dataclasses.dataclass
class _Study:
    """One task's stored rollouts, without those that had an infrastructure failure."""

    task: Task
    latest: collections.deque[tuple[Evidence, bool]]  # Each rollout, and whether it passed.
    count: int = 0
    passes: int = 0


def build_rubrics(
    bench: Workbench,
    workdir: str | os.PathLike[str],
    *,
    steps: Sequence[int] | None = None,
    source: str | None = None,
    min_pass_rate: float = 0.0,
    rollouts: int = 16,
) -> Iterator[dict[str, Any]]:
    """Writes rubrics for groupwise reward synthesis (GRS), from each task's stored rollouts.

    Args:
      bench: The workbench. If its reviewer is a model, that writes the rubrics; otherwise rules do.
      workdir: The run's workdir.
      steps: The steps to read. By default, all that are stored.
      source: The data source whose tasks are wanted, if the run has several.
      min_pass_rate: A task is left out if a smaller share of its stored rollouts passed.
      rollouts: How many of each task's latest rollouts to study.

    Returns:
      An iterator with a dict for each task: its `id`, and its `row` with rubrics or the `reason` for none.

    Raises:
      UserError: If the workdir has no such rollouts, or an argument is not valid.
    """
    require_counts(1, rollouts=rollouts)
    if not 0 <= min_pass_rate <= 1:
        raise UserError(f"min_pass_rate must be from 0 to 1; got {min_pass_rate}")
    samples = (sample for _, groups in stored_steps(workdir, steps) for sample in groups)
    studies = _studies(_of_source(samples, source), rollouts)

    def row(study: _Study) -> dict[str, Any]:
        columns = {name: value for name, value in study.task.columns.items() if fold(name) != COLUMN}
        if study.count < 2:
            raise LeftOut("it has fewer than two rollouts with a reward")
        if study.passes / study.count < min_pass_rate:
            raise LeftOut(f"only {study.passes} of its {study.count} rollouts passed")
        if _LOST_BYTES.search(json.dumps(columns)):
            raise LeftOut("its row holds bytes, which stored rollouts do not keep")
        judge = bench.reviewer
        made = _by_model(judge, study) if isinstance(judge, ModelJudge) else _by_rules(study)
        return columns | {COLUMN: {"format_version": FORMAT_VERSION, "rollouts": len(study.latest), **made}}

    def result(study: _Study) -> dict[str, Any]:
        return row_or_reason(registry.task_id(row_of(study.task)), lambda: row(study))

    return bench.each("rubrics", result, studies)


def _of_source(samples: Iterator[Sample], source: str | None) -> Iterator[Sample]:
    names: dict[str, None] = {}
    for sample in samples:
        names[sample.source] = None
        if source is None and len(names) > 1:
            raise UserError(
                f"the run has several sources, such as {' and '.join(names)}; pick one with --source"
            )
        if source in (None, sample.source):
            yield sample
    if source is not None and source not in names:
        raise UserError(f"the rollouts have no source {source!r}; {suggest(source, names)}")


def _studies(samples: Iterator[Sample], most: int) -> list[_Study]:
    studies: dict[str, _Study] = {}
    for sample in samples:
        fresh = _Study(sample.task, collections.deque(maxlen=most))
        study = studies.setdefault(fingerprint([sample.task]), fresh)
        for sequence in (each for each in sample.sequences if each.reward is not None):
            evidence = evidence_of(sample.task, sequence, prompt=sample.prompt, own_agent=not sample.harness)
            study.latest.append((evidence, passed := bool(sequence.passed)))
            study.count, study.passes = study.count + 1, study.passes + passed
    return list(studies.values())


def _by_rules(study: _Study) -> dict[str, Any]:
    """Derives rubrics from the honest passes. A level that none of those reaches is not asked for."""
    passes = [rollout for rollout, passed in study.latest if passed and not heuristics.is_hack(rollout)]

    def meeting(rollouts: Sequence[Evidence], item: dict[str, Any]) -> list[Evidence]:
        return [each for each in rollouts if RULES[item["rule"]][1](each, item.get("limit"))]

    solution: list[dict[str, Any]] = [{"score": 0.4, "rule": "no_hack"}]
    best = passes
    for level in {"score": 0.6, "rule": "no_fallbacks"}, {"score": 0.7, "rule": "tidy"}:
        if (reached := meeting(best, level)) or not passes:
            solution, best = [*solution, level], reached
    if best:
        usual = statistics.median(size_of(each.written) for each in best)
        for score, ratio in (0.85, 2), (1.0, 1.25):
            solution.append({"score": score, "rule": "max_written", "limit": math.ceil(ratio * usual)})
    solution[-1]["score"] = 1.0

    behaviour: list[dict[str, Any]] = [{"rule": "finishes"}, {"rule": "no_shortcuts"}]
    if any(rollout.turns > 1 for rollout, _ in study.latest):
        behaviour.append({"rule": "no_loops"})
        changing = [each for each in passes if each.paths]
        behaviour += [x for x in ({"rule": "looks_first"}, {"rule": "checks_last"}) if meeting(changing, x)]
        if passes:  # The limit leaves two turns to look first and check last, which a usual pass may skip.
            usual = statistics.median(each.turns for each in passes)
            behaviour.append({"rule": "max_turns", "limit": math.ceil(1.5 * usual) + 2})
    return {"written_by": "rules", "solution": solution, "behaviour": behaviour}


def _by_model(judge: ModelJudge, study: _Study) -> dict[str, Any]:
    attempts = list({rollout.text: (rollout, passed) for rollout, passed in study.latest}.values())
    attempts = attempts[-judge.config.max_candidates :]
    candidates: list[Candidate] = [rollout for rollout, _ in attempts]
    if files := transcripts.files_of(study.task):
        listing = "\n\n".join(f"{path}:\n{text}" for path, text in files.items())
        contents = {path: text.encode(errors="replace") for path, text in files.items()}
        candidates.append(Candidate(listing, files=contents))
    question = _QUESTION.format(
        attempts=f"Candidates 1 to {len(attempts)}",
        passes=", ".join(str(n) for n, (_, passed) in enumerate(attempts, 1) if passed) or "none",
        files=f" Candidate {len(candidates)} holds the files that the task starts with." if files else "",
    )

    def read(reply: Any) -> dict[str, Any]:
        rubrics = {
            "solution": [{"score": each["score"], "text": each["text"]} for each in reply["solution"]],
            "behaviour": [{"text": each["text"]} for each in reply["behaviour"]],
        }
        with as_feedback():
            read_rubrics(rubrics, "the JSON")
        return rubrics

    with fatal():
        reply = judge.write(Case(statement_of(study.task), (*candidates,), _TO_INSPECT), question, read)
    return {"written_by": judge.config.model, **read(reply)}
