"""The keys under `agent`. docs/agents.md explains them."""

import dataclasses

from mimo_jax.agents.harness import TRAINING
from mimo_jax.errors import UserError, above_zero


@dataclasses.dataclass(frozen=True)
class AgentConfig:
    harnesses: tuple[str, ...] = tuple(TRAINING)  # Groups take them in turn.
    eval_harnesses: tuple[str, ...] | None = None  # By default, the same.
    function: str | None = None  # The user's own agent, in place of the harnesses,
    command: str | None = None  # as is this.
    max_turns: int = 20  # Of a rollout, in all its contexts.
    seconds: float = 1800.0  # Of a rollout's interaction, with its waits for the sampler.
    stall_seconds: float = 900.0  # Of one call of an environment, a grader or a reward on a thread.
    concurrency: int = 64  # Rollouts under way.
    graders: int | None = None  # Of those, how many are graded at once; by default, two for each core.

    def __post_init__(self) -> None:
        if self.function and self.command:
            raise UserError("function and agent.command are both set; keep one")
        if not self.harnesses:
            raise UserError(f"harnesses is empty; name some, such as {','.join(TRAINING)}")
        above_zero(self, "max_turns", "seconds", "stall_seconds", "concurrency", "graders", optional=True)

    @property
    def external(self) -> bool:
        return bool(self.function or self.command)
