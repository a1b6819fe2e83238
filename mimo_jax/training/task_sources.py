"""Opens a config's sources and reads their tasks, refusing whatever can be refused without a model."""

import contextlib
from typing import Any

from mimo_jax.data.documents import find_files
from mimo_jax.errors import UserError, about
from mimo_jax.report.metrics import load_sinks
from mimo_jax.rl.types import Task
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.pools.load import check_pool
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.training.config import Config
from mimo_jax.training.passes import require_check


def open_sources(config: Config) -> tuple[dict[str, Source], dict[str, dict[str, list[Task]]]]:
    """By name, the sources, and their tasks under "data.train" and "data.eval"."""
    _check_stages(config)
    used = config.mixture if config.uses_sources else {}
    for name, own in used.items():
        _check_source(config, name, own)
    whole = any(own.teacher.prefixes == "none" for own in used.values())
    if config.mopd.steps and config.mopd.outcome_weight and not whole:
        raise UserError(
            "mopd.outcome_weight has no effect, since a turn from a prefix earns no reward; set it to 0"
        )
    check_pool(config.pool, config.mixture)
    sources, tasks = {}, {}
    for name, own in used.items():
        with about_source(config, name):
            sources[name] = Source(name, own)
            require_check(config, sources[name], source_key(config, name, "check"))
            tasks[name] = _load_tasks(config, sources[name])
    return sources, tasks


def _check_stages(config: Config) -> None:
    if not config.stages:
        raise UserError("steps, sft.steps and every other stage's steps are all 0; give one of them some")
    load_sinks(config.log)
    for stage, options in config.text_stages.items():
        if not options.text:
            raise UserError(f"{stage}.text is not set; pass --config.{stage}.text=FILE")
        with about(f"{stage}.text"):
            for text in options.text:
                find_files(text)
    if config.audio_tokenizer.steps and not config.audio_tokenizer.sounds:
        raise UserError("audio_tokenizer.sounds is not set; pass --config.audio_tokenizer.sounds=FOLDER")


def _plays_tasks(config: Config, source: SourceConfig) -> bool:
    drafts = config.draft.steps and config.draft.text == "rollouts"
    imitates = config.mopd.steps and source.teacher.prefixes != "sft"
    return bool(config.steps or config.distill.steps or drafts or imitates)


def _check_source(config: Config, name: str, own: SourceConfig) -> None:
    def require(key: str, value: str, given: Any, why: str = "") -> None:
        if given is None:
            key = source_key(config, name, key)
            raise UserError(f"{key} is not set{why}; pass --config.{key}={value}")

    if config.distill.steps or config.mopd.steps:
        require("teacher.model", "MODEL", own.teacher.model)
    if config.mopd.steps and own.teacher.prefixes == "sft":
        require("data.transcripts", "FILE", own.data.transcripts, ", and SFT prefixes come from there")
    if _plays_tasks(config, own) or own.data.transcripts is None:
        require("data.train", "FILE", own.data.train)
    if not (own.has_reward or own.has_agents):
        outcomes = config.mopd.steps and config.mopd.outcome_weight and own.teacher.prefixes == "none"
        if config.steps or outcomes:
            require("reward", "REWARD", None, ", and this run learns from it")
        if config.transcribes(own) and own.teacher.keep == "passed":
            raise UserError(
                f"{source_key(config, name, 'teacher.keep')}=passed needs a reward; set it to all"
            )


def _load_tasks(config: Config, source: Source) -> dict[str, list[Task]]:
    data, agents, tasks = source.config.data, source.agents, {}
    for key, rows, split in (("data.train", data.train, "train"), ("data.eval", data.eval, "test")):
        if rows is not None:
            tasks[key] = read_tasks(rows, split, agents, data.row_options)
            if agents is None and (config.uses_rewards or key == "data.eval"):
                source.reward.check(tasks[key])
    if config.steps:
        source.grader.check(tasks["data.train"])
    if learns_answers(config, source):
        _check_answers(tasks["data.train"], learner="SFT" if config.sft.steps else "the drafter")
    return tasks


def _check_answers(tasks: list[Task], learner: str) -> None:
    for task in tasks:
        if task.answer is None and not task.target:
            raise UserError(
                f"{task.origin} has no answer for {learner} to learn; name its column in data.columns.answer,"
                " or give whole chats as data.transcripts"
            )


def learns_answers(config: Config, source: Source) -> bool:
    """Whether some stage learns from the answers in the source's rows."""
    return config.learns_answers and source.config.env.name is None and source.config.data.transcripts is None


def source_key(config: Config, source: str, key: str) -> str:
    """A source's key, as the user writes it."""
    return f"sources.{source}.{key}" if config.sources else key


def about_source(config: Config, source: str) -> contextlib.AbstractContextManager:
    return about(f"sources.{source}" if config.sources else None)
