"""A source of tasks: what plays, scores and grades its rollouts, and how its rows are read."""

import dataclasses
import os
from collections.abc import Mapping

from mimo_jax.data.readers import read_rows
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import PromptFormat, has_prompt, load_tasks, task_from_row, with_system_prompt
from mimo_jax.envs import Reward, load_reward
from mimo_jax.envs.registry import read_task_rows, task_of
from mimo_jax.errors import UserError
from mimo_jax.judges.load import load_judge
from mimo_jax.rl.types import PASS_REWARD, Task
from mimo_jax.rollout.agent_loop import AgentLoop
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.grader import Grader
from mimo_jax.rollout.penalties.detection import Detector
from mimo_jax.sandbox.load import load_sandboxes


class Source:
    """It holds no task, so that any host can make its own from the config."""

    def __init__(self, name: str, config: SourceConfig) -> None:
        self.name, self.config = name, config
        self.pass_reward = PASS_REWARD if config.pass_reward is None else config.pass_reward
        self.reward = (
            load_reward(config.reward, config.check, self.pass_reward)
            if config.has_reward
            else Reward((), ())
        )
        self.agents = None  # Without them, each rollout is one turn, straight from the engine.
        if config.has_agents:
            self.agents = AgentLoop(config.agent, config.env, config.sandbox, config.judge)
        agents = self.agents
        self.judge = agents.judge if agents else load_judge(config.judge, load_sandboxes(config.sandbox))
        self.grader = Grader(config.grading, self.judge, agents.environment if agents else None)
        self.detector = Detector(config.penalties, self.judge, config.agent.stall_seconds)

    @property
    def specs(self) -> list[str]:
        """Whatever may name the user's code, beside the reward."""
        config, agent = self.config, self.config.agent
        specs = filter(None, [config.env.name, agent.function, config.judge.name, config.sandbox.name])
        return [*specs, *self.detector.specs, *agent.harnesses, *(agent.eval_harnesses or ())]

    def close(self) -> None:
        (self.agents or self.judge).close()


def read_tasks(
    source: str | os.PathLike[str],
    split: str,
    agents: AgentLoop | None,
    columns: Mapping[str, str] | None,
    system_prompt: str | None,
    prompt_format: PromptFormat,
) -> list[Task]:
    if agents is None:
        return load_tasks(
            source, columns=columns, system_prompt=system_prompt, prompt_format=prompt_format, split=split
        )
    if prompt_format == "text":
        raise UserError('agents hold chats, so prompt_format cannot be "text"; leave it out')
    if (environment := agents.environment) is None:
        tasks = [_agents_own(row, columns) for row in read_rows(source, split=split)]
    elif columns:
        raise UserError("an environment knows its own columns; leave out data.columns")
    else:
        tasks = [task_of(environment, row) for row in read_task_rows(source, split, type(environment))]
    return [with_system_prompt(task, system_prompt) for task in tasks]


def _agents_own(row: Row, columns: Mapping[str, str] | None) -> Task:
    """An agent that brings its own environment may make its prompt of any columns."""
    if has_prompt(row) or (columns or {}).get("prompt"):
        return task_from_row(row, columns=columns, prompt_format="chat")
    named = Row({**row.values, "prompt": row.origin}, row.origin)
    return dataclasses.replace(
        task_from_row(named, columns=columns, prompt_format="chat"), columns=row.values
    )
