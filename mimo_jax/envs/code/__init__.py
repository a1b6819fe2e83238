"""Code tasks, graded by tests (report, section 4.2.1)."""

from mimo_jax.envs.code.environment import CodeEnvironment

ENVIRONMENT = CodeEnvironment
