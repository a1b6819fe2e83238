import contextlib
import shutil

import pytest
from support.sandboxes import engine, sandboxes  # noqa: F401

from mimo_jax.envs.visual import browser
from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.judges.rules import RuleJudge


@pytest.fixture(scope="session")
def svg_env():
    """It has no sandboxes, which SVG replication does not need."""
    with contextlib.closing(VisualEnvironment(None, RuleJudge())) as environment:
        yield environment


@pytest.fixture(scope="session")
def browser_env(sandboxes):  # noqa: F811
    if not any(map(shutil.which, browser.PROGRAMS)):
        pytest.skip("Chromium is not installed")
    with contextlib.closing(VisualEnvironment(sandboxes, RuleJudge(), seconds=120)) as environment:
        yield environment
