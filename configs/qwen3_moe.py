"""GRPO on Qwen3-30B-A3B, with routing replay and a frozen router, sized for 8 H200s or 16 H100s.

    mimo-jax plan --config=qwen3_moe --topology=h200:8
    mimo-jax plan --config=qwen3_moe --topology=h100:16
    mimo-jax plan --config=qwen3_moe:lora --topology=h100:8
    mimo-jax train --config=qwen3_moe --workdir=runs/moe --config.data.train=train.jsonl

`qwen3_moe:lora` trains an adapter of rank 16, with AdamW, on 8 H100s. Otherwise the optimizer is the
report's. Neither rate has been tuned for this model.
"""

from typing import Literal

import ml_collections

import mimo_jax


def get_config(variant: Literal["", "lora"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()
    config.model.source = "Qwen/Qwen3-30B-A3B"
    config.model.architecture = mimo_jax.read_config("models/qwen3_30b_a3b")  # So that `plan` works offline.
    config.model.remat = "full"
    config.rollout.update(prompts=32, group_size=8, max_prompt_tokens=1024, max_new_tokens=7168, slots=128)
    config.micro_batch.tokens = 8192
    config.mesh.update(fsdp=-1, expert=8)  # So that tokens travel to their experts within a host.
    config.rollout.mesh.update(data=-1, expert=8)
    config.log.replay = False  # The trainer still replays routes. Storing them takes up to 1.5 GiB a step.
    if variant == "lora":
        config.model.lora.rank = 16
        config.optimizer.update(name="adamw", learning_rate=1e-5)
    return config
