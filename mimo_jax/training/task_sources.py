"""Opens a config's sources and reads their tasks, refusing whatever can be refused without a model."""

from typing import Any

from mimo_jax.config.root import Config
from mimo_jax.errors import UserError
from mimo_jax.progress import say
from mimo_jax.report.metrics import load_sinks
from mimo_jax.rl.types import Task
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.pools.load import check_pool
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.stages.base import Need
from mimo_jax.stages.inputs import HeldOutSet


def open_sources(config: Config) -> tuple[dict[str, Source], dict[str, dict[str, list[Task]]]]:
    """By name, the sources, and their tasks under the keys that name them, such as "data.train"."""
    if not config.stages:
        raise UserError("steps, sft.steps and every other stage's steps are all 0; give one of them some")
    load_sinks(config.log)
    for stage in config.stages.values():
        stage.check_inputs()
    used = {name: own for name, own in config.mixture.items() if config.needs(own)}
    for name, own in used.items():
        _check_source(config, name, own)
    check_pool(config.pool, config.mixture)
    sources, tasks = {}, {}
    for name, own in used.items():
        with config.about_source(name):
            sources[name] = Source(name, own)
            _require_check(config, sources[name])
            tasks[name] = _load_tasks(config, sources[name])
    return sources, tasks


def _check_source(config: Config, name: str, own: SourceConfig) -> None:
    def require(key: str, value: str, given: Any, why: str = "") -> None:
        if given is None:
            key = config.source_key(name, key)
            raise UserError(f"{key} is not set{why}; pass --config.{key}={value}")

    needs = config.needs(own)
    if needs & (Need.TEACHER_TRANSCRIPTS | Need.TEACHER_SCORES):
        require("teacher.model", "MODEL", own.teacher.model)
    if Need.PREFIXES in needs:
        require("data.transcripts", "FILE", own.data.transcripts, ", and SFT prefixes come from there")
    if Need.TASKS in needs or own.data.transcripts is None:
        # With transcripts, the likely mistake is RL's `steps` in place of `sft.steps`.
        why = (
            ", and RL's `steps` need it (SFT has `sft.steps`)"
            if own.data.transcripts and config.steps
            else ""
        )
        require("data.train", "FILE", own.data.train, why)
    if not (own.has_reward or own.has_agents):
        if Need.OUTCOMES in needs:
            require("reward", "REWARD", None, ", and this run learns from it")
        if Need.TEACHER_TRANSCRIPTS in needs and own.teacher.keep == "passed":
            raise UserError(f"{config.source_key(name, 'teacher.keep')}=passed needs a reward; set it to all")


def _require_check(config: Config, source: Source) -> None:
    """Refuses the settings that read passes, if the source's reward has no check to decide them."""
    own, reward = source.config, source.reward
    if own.env.name is not None or reward.deciding or not reward.functions:
        return
    readers = [key for stage in config.stages.values() for key in stage.keys_that_read_passes(own)]
    if Need.TEACHER_TRANSCRIPTS in config.needs(own) and own.teacher.keep == "passed":
        readers.append("teacher.keep=passed")
    remedy = reward.how_to_check(f"--config.{config.source_key(source.name, 'check')}")
    if readers:
        raise UserError(f"{readers[0]} needs to know which rollouts pass, but {remedy}")
    say(f"There will be no pass rate, since {remedy}")


def _load_tasks(config: Config, source: Source) -> dict[str, list[Task]]:
    data, agents, tasks = config.mixture[source.name].data, source.agents, {}
    needs = config.needs(source.config)
    held_out = {HeldOutSet(source.name, name).key: rows for name, rows in data.held_out.items()}
    for key, rows in {"data.train": data.train, **held_out}.items():
        if rows is not None:
            tasks[key] = read_tasks(rows, "test" if key in held_out else "train", agents, data.row_options)
            if agents is None and (Need.REWARDS in needs or key in held_out):
                source.reward.check(tasks[key])
    if Need.GRADING in needs:
        source.grader.check(tasks["data.train"])
    for task in tasks["data.train"] if learns_rows_answers(source.config, needs) else ():
        if task.answer is None and not task.target:
            learner = next(
                name for name, x in config.stages.items() if Need.ANSWERS in x.needs(source.config)
            )
            raise UserError(
                f"{task.origin} has no answer for the {learner} stage to learn; name its column in"
                " data.columns.answer, or give whole chats as data.transcripts"
            )
    return tasks


def learns_rows_answers(source: SourceConfig, needs: Need) -> bool:
    """Whether some stage learns from the answers in the source's rows."""
    return Need.ANSWERS in needs and source.env.name is None and source.data.transcripts is None
