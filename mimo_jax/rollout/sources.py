"""A source of tasks: what plays, scores and grades its rollouts."""

import contextlib

from mimo_jax.data.held_rows import without_rows
from mimo_jax.envs import Reward, load_reward
from mimo_jax.judges.load import load_judge
from mimo_jax.rl.types import PASS_REWARD
from mimo_jax.rollout.agent_loop import AgentLoop
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.grader import Grader
from mimo_jax.rollout.penalties.detection import Detector
from mimo_jax.sandbox.load import load_sandboxes


class Source:
    """Holds no tasks, so that a host in another process can build it from the config alone."""

    def __init__(self, name: str, config: SourceConfig) -> None:
        self.name, self.config = name, without_rows(config)
        self.pass_reward = PASS_REWARD if config.pass_reward is None else config.pass_reward
        self.reward = (
            load_reward(config.reward, config.check, self.pass_reward)
            if config.has_reward
            else Reward((), ())
        )
        sandboxes = load_sandboxes(config.sandbox)
        self.judge = load_judge(config.judge, sandboxes)
        self.agents = None  # If it stays None, each rollout is a single turn.
        if config.has_agents:
            self.agents = AgentLoop(config.agent, config.env, sandboxes, self.judge)
        self._environment = self.agents.environment if self.agents else None
        self.grader = Grader(config.grading, self.judge, self._environment)
        self.detector = Detector(config.penalties, self.judge, config.agent.stall_seconds)

    @property
    def specs(self) -> list[str]:
        """The settings, other than the reward, that may name a file of the user's code."""
        config, agent = self.config, self.config.agent
        specs = filter(None, [config.env.name, agent.function, config.judge.name, config.sandbox.name])
        return [*specs, *self.detector.specs, *agent.harnesses, *(agent.eval_harnesses or ())]

    def close(self) -> None:
        with contextlib.closing(self.judge):
            if self._environment:
                self._environment.close()
