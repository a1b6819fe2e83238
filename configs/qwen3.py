"""GRPO on Qwen3-0.6B, sized for one TPU v5e chip (16 GiB).

    mimo-jax plan --config=qwen3 --topology=v5e:1x1
    mimo-jax plan --config=qwen3 --topology=h100:1
    mimo-jax train --config=qwen3 --workdir=runs/qwen3 --config.data.train=train.jsonl

The optimizer is the report's. Its rate has not been tuned for this model.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()
    config.model.source = "Qwen/Qwen3-0.6B"
    config.model.architecture = mimo_jax.read_config("models/qwen3_0_6b")  # So that `plan` works offline.
    config.model.remat = "full"
    config.rollout.update(prompts=16, group_size=8, max_prompt_tokens=256, max_new_tokens=768, slots=32)
    config.micro_batch.tokens = 4096
    return config
