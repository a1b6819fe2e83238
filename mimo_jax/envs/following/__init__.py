"""Context following: a reply is checked against the constraints that its prompt states."""

from mimo_jax.envs.following.environment import FollowingEnvironment

ENVIRONMENT = FollowingEnvironment
