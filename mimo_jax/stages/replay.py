"""Sample Replay: stored groups that spare the first batch its wait for slow sources (report, section 6.3)."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from etils import epath

from mimo_jax.data.media.items import Encoders, items_of
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import read_rollouts, rollout_steps, write_rollouts
from mimo_jax.rl.media import Inset
from mimo_jax.rl.types import Context, Sample, Segment, Task
from mimo_jax.rollout.ledger import Ledger
from mimo_jax.stages.inputs import RunInputs

_HELD = 0  # The step under which a checkpoint's folder stores them.


def write_held(checkpoint: epath.Path, samples: Sequence[Sample]) -> None:
    write_rollouts(checkpoint, _HELD, samples)


def read_held(checkpoint: epath.Path) -> list[Sample]:
    return read_rollouts(checkpoint, _HELD) if rollout_steps(checkpoint) else []


def first_folder(workdir: str) -> epath.Path:
    if 1 not in rollout_steps(folder := epath.Path(os.path.expanduser(workdir))):
        raise UserError(f"mixer.replay: {workdir} has no rollouts of RL's first step; name one that has")
    return folder


def read_first(workdir: str, run: RunInputs, ledgers: Mapping[str, Ledger]) -> list[Sample]:
    """The groups that another run's starting weights sampled. Their tasks are opened in the ledgers."""
    folder, first = first_folder(workdir), []
    for step in rollout_steps(folder)[: run.config.steps_under_way]:
        for sample in read_rollouts(folder, step):
            versions = {v for s in sample.sequences for turn in s.turns for v, _ in turn.versions}
            if versions == {0} and sample.source in ledgers:
                ledgers[sample.source].reach(sample.index)
                first.append(sample)
    if not usable(first, run, ledgers):
        raise UserError(
            f"mixer.replay: no group of {workdir} fits this run; it needs the same seed, data, sources and"
            " rollout keys, its records for replay (log.replay), and a staleness above 0 here"
        )
    return first


def usable(stored: Sequence[Sample], run: RunInputs, ledgers: Mapping[str, Ledger]) -> list[Sample]:
    """Selects the stored groups whose task is still open, and that have all that the trainer needs."""
    rollout = run.config.rollout

    def fits(sample: Sample) -> bool:
        row = ledgers[sample.source].open.get(sample.index)
        if row is None or not run.sources[sample.source].config.staleness:
            return False
        contexts = [context for sequence in sample.sequences for context in sequence.contexts]
        return (
            run.train[sample.source][row].task.origin == sample.task.origin
            and len(sample.sequences) == rollout.group_size
            and all(len(c.tokens) <= rollout.max_prompt_tokens + rollout.max_new_tokens for c in contexts)
            and has_records(sample, run)
        )

    def filled(sample: Sample) -> Sample | None:
        row = ledgers[sample.source].open[sample.index]
        return with_files(sample, run.train[sample.source][row].task, Encoders.of(run.model.card.config))

    fitting = [sample for sample in stored if sample.source in ledgers and fits(sample)]
    return [sample for sample in map(filled, fitting) if sample is not None]


def has_records(sample: Sample, run: RunInputs) -> bool:
    """Whether a group has routes and candidate sets exactly where this run's sampler records them."""
    routed, filtered = run.model.card.config.moe_layers > 0, run.config.rollout.sampling.filtered
    return all(
        (c.routes is not None) == routed and all((s.candidates is not None) == filtered for s in c.generated)
        for sequence in sample.sequences
        for c in sequence.contexts
    )


def with_files(sample: Sample, task: Task, encoders: Encoders) -> Sample | None:
    """Attaches the task's files to a stored group. Returns None if they or their items have changed."""
    own = task.media
    if sample.task.media != own:
        return None
    items = {item: item for media in own for item in items_of(media, encoders)}  # Equal without their files.
    if any(x.item not in items for s in sample.sequences for context in s.contexts for x in context.media):
        return None

    def segment(stored: Segment) -> Segment:
        return dataclasses.replace(stored, media=tuple(Inset(at, items[item]) for at, item in stored.media))

    def context(stored: Context) -> Context:
        return dataclasses.replace(stored, segments=tuple(map(segment, stored.segments)))

    sequences = (dataclasses.replace(s, contexts=tuple(map(context, s.contexts))) for s in sample.sequences)
    return dataclasses.replace(sample, sequences=tuple(sequences))
