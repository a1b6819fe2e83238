"""Grades a finished group by GRS or GAR, on the host that ran it (report, section 4.3)."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from mimo_jax import progress
from mimo_jax.agents.chat import statement_of
from mimo_jax.agents.threads import THREADS
from mimo_jax.envs.base import Environment, Verdict
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Judge
from mimo_jax.plugins import cause_of
from mimo_jax.rl import rubric_reward, types
from mimo_jax.rl.advantages import EQUAL_REWARDS, informative
from mimo_jax.rl.redistribution import Review, hack_reward, quality_factors
from mimo_jax.rl.types import Sample, Task
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.grading.evidence import Evidence, evidence_of
from mimo_jax.rollout.grading.review import review_passes
from mimo_jax.rollout.grading.rubrics import Rubrics, read_rubrics, rubrics_of

Gather = Callable[[int], Evidence]  # Takes a rollout's index in its group.


class Grader:
    def __init__(self, config: GradingConfig, judge: Judge, environment: Environment | None) -> None:
        self._config, self._judge, self._environment = config, judge, environment
        self._rubrics = read_rubrics(config.rubrics, "grading.rubrics") if config.rubrics else None
        self.active, self._has_warned = config.method != "none", False

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses, before any rollout, the training tasks that cannot be graded."""
        for task in tasks if self._config.method == "grs" else ():
            unruled = [each.text for each in rubrics_of(task, self._rubrics).criteria if each.rule is None]
            if unruled and not self._judge.reads:
                raise UserError(
                    f"{task.origin}: its rubrics have the criterion {unruled[0]!r:.80} with no rule,"
                    " so it needs a model: set judge.name to endpoint or local"
                )

    def grade(self, sample: Sample, verdicts: Sequence[Verdict | None]) -> Sample:
        """Sets GRS's rewards, or GAR's hacks and qualities. It may block. Call it only if `active`."""
        sample = self._tested(sample)

        def gather(place: int) -> Evidence:
            work = verdict.work if verdicts and (verdict := verdicts[place]) else None
            sequence, own_agent = sample.sequences[place], not sample.harness
            return evidence_of(sample.task, sequence, work, self._environment, sample.prompt, own_agent)

        if self._config.method == "grs":
            return self._synthesized(sample, gather)
        try:
            return self._ranked(sample, gather)
        except Exception as error:
            return self._fallen_back(sample, cause_of(error, "grading"))

    def ungraded(self, sample: Sample, cause: str) -> Sample:
        """Returns the group as it is to be trained on if `grade` has timed out."""
        sample = self._tested(sample)
        if self._config.method == "gar":
            return self._fallen_back(sample, cause)
        return _with_scored(sample, {i: _left_out(sample.sequences[i], cause) for i in _earning(sample)})

    def _tested(self, sample: Sample) -> Sample:
        """Records each reward from before grading, as the score `grading/test`."""
        tested = {
            place: dataclasses.replace(s, scores={**s.scores, "grading/test": s.reward})
            for place, s in enumerate(sample.sequences)
            if s.reward is not None
        }
        return _with(sample, tested)

    def _synthesized(self, sample: Sample, gather: Gather) -> Sample:
        """Applies GRS. The judge sees each rollout by itself, and all of them in parallel."""
        rubrics, statement = rubrics_of(sample.task, self._rubrics), statement_of(sample.task)

        def scored(place: int) -> types.Sequence:
            try:
                holds = self._judge.check(statement, gather(place), rubrics.criteria)
                return _scored(sample.sequences[place], rubrics, holds)
            except (InfrastructureError, UserError) as error:
                return _left_out(sample.sequences[place], cause_of(error, "grading"))
            except Exception as error:  # The policy's text may be the cause, so this must not excuse it.
                unmet = _scored(sample.sequences[place], rubrics, [False] * len(rubrics.criteria))
                return _with_reason(unmet, cause_of(error, "grading"))

        places = _earning(sample)
        return _with_scored(sample, dict(zip(places, THREADS.map(scored, places), strict=True)))

    def _ranked(self, sample: Sample, gather: Gather) -> Sample:
        sequences = sample.sequences
        passes = {place: gather(place) for place, s in enumerate(sequences) if s.passed}
        verdict = informative(sample.rewards)
        # A hack among equal rewards would make the outcomes mixed, so a suspect group is judged too.
        suspect = verdict == EQUAL_REWARDS and any(each.suspicions for each in passes.values())
        if not (passes and (verdict is None or suspect)):
            return _with(sample, {}, judged=0, hack_share=0)
        failures = [gather(i) for i, s in enumerate(sequences) if s.reward is not None and not s.passed]
        found = self._reviews(statement_of(sample.task), [*passes.values()], failures)
        honest = {place: review for place, review in zip(passes, found, strict=True) if review is not None}
        floor = hack_reward(sample.rewards)
        changed = {i: _hacked(sequences[i], passes[i], floor) for i in passes.keys() - honest.keys()}
        hack_share = len(changed) / (len(passes) + len(failures))
        for place, quality in zip(honest, quality_factors([*honest.values()]), strict=True):
            changed[place] = _reviewed(sequences[place], honest[place], quality)
        return _with(sample, changed, judged=1, hack_share=hack_share, fallback=0)

    def _reviews(
        self, statement: str, passes: list[Evidence], failures: list[Evidence]
    ) -> Sequence[Review | None]:
        """Returns None for a hack, and for a pass that makes the judge raise an error, unless all do."""
        try:
            return review_passes(self._judge, statement, passes, failures)
        except (InfrastructureError, UserError):
            raise
        except Exception:
            readable = {id(each) for each in (*passes, *failures) if self._can_review(statement, each)}
            if not readable:
                raise
        kept, contrast = ([each for each in group if id(each) in readable] for group in (passes, failures))
        reviews = iter(review_passes(self._judge, statement, kept, contrast) if kept else ())
        return [next(reviews) if id(each) in readable else None for each in passes]

    def _can_review(self, statement: str, evidence: Evidence) -> bool:
        try:
            review_passes(self._judge, statement, [evidence], [])
        except (InfrastructureError, UserError):
            raise
        except Exception:
            return False
        return True

    def _fallen_back(self, sample: Sample, cause: str) -> Sample:
        if not self._has_warned:
            self._has_warned = True
            progress.say(f"A group keeps its original advantages (grading/fallback counts these): {cause!r}")
        passes = {place: s for place, s in enumerate(sample.sequences) if s.passed}
        changed = {i: _with_reason(s, f"not ranked: {cause}") for i, s in passes.items()}
        return _with(sample, changed, judged=1, fallback=1)


def _with(sample: Sample, changed: dict[int, types.Sequence], **scores: float) -> Sample:
    sequences = tuple(changed.get(place, sequence) for place, sequence in enumerate(sample.sequences))
    own = {f"grading/{name}": float(score) for name, score in scores.items()}
    return dataclasses.replace(sample, sequences=sequences, scores={**sample.scores, **own})


def _with_reason(sequence: types.Sequence, *reasons: str) -> types.Sequence:
    return dataclasses.replace(sequence, reasons=(*sequence.reasons, *reasons))


def _earning(sample: Sample) -> list[int]:
    """Returns the indices of the rollouts whose reward a rubric can change."""
    return np.flatnonzero(sample.rewards > 0).tolist()


def _with_scored(sample: Sample, scored: dict[int, types.Sequence]) -> Sample:
    if not scored:
        return sample
    return _with(sample, scored, unscored=sum(s.reward is None for s in scored.values()) / len(scored))


def _left_out(sequence: types.Sequence, cause: str) -> types.Sequence:
    return sequence.failed(f"no rubric scores: {cause}")


def _scored(sequence: types.Sequence, rubrics: Rubrics, holds: Sequence[bool]) -> types.Sequence:
    if len(holds) != len(rubrics.criteria) or any(each not in (True, False) for each in holds):
        raise InfrastructureError(f"the judge gave {holds!r:.200}, not true or false for each criterion")
    assert sequence.reward is not None
    solution = rubric_reward.solution_score(rubrics.levels, holds[: len(rubrics.levels)])
    behaviour = float(rubric_reward.behaviour_score(holds[len(rubrics.levels) :]))
    unmet = [f"rubric not met: {c.text}" for c, met in zip(rubrics.criteria, holds, strict=True) if not met]
    return dataclasses.replace(
        _with_reason(sequence, *unmet),
        reward=rubric_reward.synthesized_reward(sequence.reward, solution, behaviour),
        scores={**sequence.scores, "grading/solution": solution, "grading/behaviour": behaviour},
    )


def _hacked(sequence: types.Sequence, evidence: Evidence, reward: float) -> types.Sequence:
    flagged = "".join(f"; {suspicion.rule}: {suspicion.evidence}" for suspicion in evidence.suspicions[:3])
    noted = _with_reason(sequence, f"the judge confirmed a hack{flagged}")
    return dataclasses.replace(noted, reward=reward, passed=False, hacked=True)


def _reviewed(sequence: types.Sequence, review: Review, quality: float) -> types.Sequence:
    values = [*zip(Review._fields[:5], review[:5], strict=True), ("tier", review.tier), ("quality", quality)]
    scores = {f"grading/{name}": float(value) for name, value in values}
    return dataclasses.replace(sequence, quality=quality, scores={**sequence.scores, **scores})
