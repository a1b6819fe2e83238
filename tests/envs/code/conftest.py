import pytest
from support.sandboxes import sandboxes  # noqa: F401

from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Solution
from mimo_jax.judges.rules import RuleJudge


@pytest.fixture(scope="session")
def code(sandboxes):  # noqa: F811
    return registry.load_environment("code", sandboxes, RuleJudge())


@pytest.fixture(scope="session")
def grade(code):
    """The verdict on an answer or on files; with neither, on the reference."""

    def grade(values, answer=None, files=None, environment=code):
        task = registry.task_of(environment, Row(values, "row 1"))
        given = Solution(answer or "", files=files or {})
        with environment.start(task) as episode:
            return episode.play(environment.solution(task) if answer is None and files is None else given)

    return grade
