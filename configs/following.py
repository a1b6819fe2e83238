"""GRPO on instructions whose constraints code can check.

    mimo-jax train --config=following --workdir=runs/following

`data.train` may also be IFEval as published: see docs/environments/following.md.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.env.name = "following"
    config.data.train = "generated:constraints:train"
    config.data.eval = "generated:constraints:test"
    config.rollout.update(max_prompt_tokens=512, max_new_tokens=256)
    config.eval.limit = 64
    return config
