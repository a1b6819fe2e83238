"""GRPO on office work with files and mock software (report, section 4.2.2).

    mimo-jax train --config=general --workdir=runs/general

A model as small as the default solves none of these at first, so SFT on the reference solutions comes
before RL. For a capable `model.source`, set `sft.steps=0`.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.env.name = "general"
    config.data.train = "generated:office:train"
    config.data.eval = "generated:office:test"
    config.rollout.update(max_prompt_tokens=4096, max_new_tokens=256)
    config.eval.limit = 64
    config.sft.update(steps=50, batch=8)
    return config
