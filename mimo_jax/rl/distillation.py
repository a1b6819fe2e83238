"""On-policy distillation (report, section 5.6): each token's advantage comes from a teacher's log π."""

import jax
import jax.numpy as jnp

from mimo_jax.rl.objectives import LossInputs, masked_policy_gradient
from mimo_jax.rl.ppo import Losses


def on_policy_distillation(inputs: LossInputs, limit: float, outcome_weight: float) -> Losses:
    """Eq. 1, with A = stop_gradient(clip(log π_teacher − log π, ±limit)) + outcome_weight · A_outcome.

    On fresh tokens and within the limit, its expected gradient is that of KL(π‖π_teacher).
    """
    assert inputs.reference_logprobs is not None
    gap = jax.lax.stop_gradient(inputs.reference_logprobs - inputs.logprobs)
    advantages = jnp.clip(gap, -limit, limit) + outcome_weight * inputs.advantages
    losses, statistics = masked_policy_gradient(inputs._replace(advantages=advantages))
    return losses, statistics | {"reverse_kl": -gap, "clip_ratio/teacher": 1.0 * (jnp.abs(gap) > limit)}
