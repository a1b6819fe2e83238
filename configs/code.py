"""GRPO on function tasks, verified in the sandbox (report, section 4.2.1).

    mimo-jax train --config=code --workdir=runs/code

`data.train` may also be MBPP or HumanEval as published. Repositories, such as `generated:repairs`, need a
larger `rollout.max_prompt_tokens`: see docs/environments/code.md.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.env.name = "code"
    config.data.train = "generated:functions:train"
    config.data.eval = "generated:functions:test"
    config.rollout.update(max_prompt_tokens=1024, max_new_tokens=256)
    config.eval.limit = 64
    return config
