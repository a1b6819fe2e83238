"""Reads the `progress` of a checkpoint that an earlier release wrote as today's. The file stays as it is."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.rl.types import ONLY_SOURCE


def from_format_1(progress: Mapping[str, Any]) -> dict[str, Any]:
    """It had one stream of tasks, and none of them was under way between two steps."""
    if "stream" not in progress.get("stage", {}):
        return dict(progress)
    stage = dict(progress["stage"])
    stream = stage.pop("stream")
    stage["ledgers"] = {
        ONLY_SOURCE: {"stream": stream, "taken": stream["iterator"]["next_index"], "open": []}
    }
    if "shift" in stage:  # RL's.
        stage |= {"mixer": None, "failing": 0, "failures": {}}
    return {**progress, "stage": stage, "order": {ONLY_SOURCE: progress["order"]}, "unevaluated": False}
