"""From a config to its judge."""

from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.judges.base import Judge
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.judges.endpoint import EndpointJudge
from mimo_jax.judges.local import LocalJudge
from mimo_jax.judges.rules import RuleJudge
from mimo_jax.plugins import blaming, load_plugin
from mimo_jax.sandbox.base import Sandboxes

BUILT_IN: dict[str, Any] = {"rules": lambda *_: RuleJudge(), "endpoint": EndpointJudge, "local": LocalJudge}


def load_judge(config: JudgeConfig, sandboxes: Sandboxes) -> Judge:
    """Nothing is asked of a model, and none is loaded, before the first ruling."""
    make = load_plugin(config.name, BUILT_IN, "judge")
    if config.name in BUILT_IN:
        return make(config, sandboxes)
    with blaming(f"judge {config.name!r} with judge.options:"):
        judge = make(**config.options) if callable(make) else make
    if not isinstance(judge, Judge):
        raise UserError(
            f"judge {config.name!r} must be a mimo_jax.Judge, its class, or a function giving one"
        )
    return judge
