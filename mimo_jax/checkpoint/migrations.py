"""Reads what an earlier release stored as if it were written today. The files stay as they are."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.rl.types import ONLY_SOURCE

# The stages that did not round experts, for a checkpoint that does not say.
UNROUNDED_STAGES = ("audio_tokenizer", "pretrain", "omni")
# The order of the checkpoints in a workdir whose `config.json` has no `stages`.
UNLISTED_STAGES = (*UNROUNDED_STAGES, "midtrain", "sft", "distill", "draft", "rl", "mopd")


def from_format_1(progress: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had a single stream of tasks, and no task was in flight between two steps."""
    if "stream" not in progress.get("stage", {}):
        return dict(progress)
    stage = dict(progress["stage"])
    stream = stage.pop("stream")
    stage["ledgers"] = {
        ONLY_SOURCE: {"stream": stream, "taken": stream["iterator"]["next_index"], "open": []}
    }
    if "shift" in stage:  # Only an RL stage has this.
        stage |= {"mixer": None, "failing": 0, "failures": {}}
    return {**progress, "stage": stage, "order": {ONLY_SOURCE: progress["order"]}, "unevaluated": False}
