"""The keys under `agent`. docs/agents.md explains them."""

import dataclasses

from mimo_jax.agents.harness import TRAINING
from mimo_jax.errors import UserError, above_zero


@dataclasses.dataclass(frozen=True)
class AgentConfig:
    harnesses: tuple[str, ...] = tuple(TRAINING)  # Groups take them in turn.
    eval_harnesses: tuple[str, ...] | None = None  # By default, the same.
    function: str | None = None  # The user's own agent as a function, in place of the harnesses.
    command: str | None = None  # The same as a shell command, which runs in the sandbox.
    max_turns: int = 20  # The limit for a rollout, over all its contexts.
    seconds: float = 1800.0  # The time limit of a rollout's agent, including its waits for the sampler.
    stall_seconds: float = 900.0  # The time limit of one call of an environment, a grader or a reward.
    concurrency: int = 64  # The most rollouts that run at once.
    graders: int | None = None  # The most that are graded at once; by default, two for each core.

    def __post_init__(self) -> None:
        if self.function and self.command:
            raise UserError("function and agent.command are both set; keep one")
        if not self.harnesses:
            raise UserError(f"harnesses is empty; name some, such as {','.join(TRAINING)}")
        above_zero(self, "max_turns", "seconds", "stall_seconds", "concurrency", "graders", optional=True)

    @property
    def external(self) -> bool:
        return bool(self.function or self.command)
