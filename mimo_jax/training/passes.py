"""Refuses the settings that read passes, when a source's reward has no check to decide them."""

from mimo_jax import progress
from mimo_jax.errors import UserError
from mimo_jax.rollout.sources import Source
from mimo_jax.training.config import Config


def require_check(config: Config, source: Source, key: str) -> None:
    """`key` is the source's `check`, as the user writes it."""
    own, reward = source.config, source.reward
    if own.env.name is not None or reward.deciding or not reward.functions:
        return
    stops_early = config.sft.steps and config.sft.until_pass_rate is not None and own.data.eval
    readers = {
        "sft.until_pass_rate": stops_early,
        "grading.method=gar": config.steps and own.grading.method == "gar",
        "grading.length_penalty": config.steps and own.grading.length_penalty.enabled,
        "teacher.keep=passed": config.transcribes(own) and own.teacher.keep == "passed",
    }
    remedy = reward.how_to_check(f"--config.{key}")
    if reader := next((name for name, reads in readers.items() if reads), None):
        raise UserError(f"{reader} needs to know which rollouts pass, but {remedy}")
    progress.say(f"There will be no pass rate, since {remedy}")
