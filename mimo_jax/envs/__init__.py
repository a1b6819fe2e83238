"""Rewards: the built-in verifiers, users' reward functions, and environments for agents."""

from mimo_jax.envs.calls import Rollout
from mimo_jax.envs.rewards import Reward, RewardSpec, Score, load_reward

__all__ = ["Reward", "RewardSpec", "Rollout", "Score", "load_reward"]
