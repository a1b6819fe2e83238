"""GRPO on reproducing a named crash of a small C program (report, section 4.2.4).

    mimo-jax train --config=crash --workdir=runs/crash

A model as small as the default solves none of these at first, so SFT on the reference solutions comes
before RL. For a capable `model.source`, set `sft.steps=0`.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.env.name = "crash"
    config.data.train = "generated:crashes:train"
    config.data.eval = "generated:crashes:test"
    config.rollout.update(max_prompt_tokens=4096, max_new_tokens=256)
    config.eval.limit = 64
    config.sft.update(steps=50, batch=8)
    return config
