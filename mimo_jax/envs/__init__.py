"""Rewards and verifiers."""

from mimo_jax.envs.calls import Rollout
from mimo_jax.envs.rewards import Reward, RewardSpec, Score, load_reward

__all__ = ["Reward", "RewardSpec", "Rollout", "Score", "load_reward"]
