"""MiMo-V2.6-Flash under the report's RL settings (section 5.1), laid out for TPU slices.

    mimo-jax plan --config=flash --topology=v5p:4x8x8
    mimo-jax plan --config=flash:1m --topology=v5p:8x8x8
    mimo-jax plan --config=flash:decode --topology=v6e:4x4 --only=decode

`flash` has contexts of 32K tokens, and `flash:1m` of 1M. `flash:decode` is the sampler alone, on 16 chips.
`flash:agent` is `flash` in the code environment.
To train, add --config.model.source and --config.data.train (docs/launch.md).
"""

from typing import Literal

import ml_collections

import mimo_jax

PROMPT_TOKENS = TURN_TOKENS = 4096


def get_config(variant: Literal["", "1m", "decode", "agent"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()  # Its optimizer, clipping and frozen router are the report's.
    config.model.architecture = mimo_jax.read_config("models/flash")
    config.model.update(mxfp4=True, remat="full")
    config.rollout.update(prompts=1568, group_size=16, top_p=0.97, draft_block=6, staleness=4)
    config.memory.offload_optimizer = True  # Section 6.4.
    config.log.replay = False  # Gigabytes a step at this batch.

    tokens = 32_768
    if variant in ("", "agent"):
        config.mesh.update(fsdp=8, expert=32)
        config.rollout.mesh.update(data=-1, expert=16, tensor=4)
        config.rollout.slots = 1024
    elif variant == "1m":
        tokens = 1_048_576
        config.mesh.update(expert=8, context=64)
        config.rollout.mesh.update(data=-1, expert=32, tensor=4)
        config.rollout.slots = 512
    elif variant == "decode":
        config.mesh.update(expert=4, tensor=4)
        config.rollout.mesh.update(expert=4, tensor=4)
        config.rollout.update(slots=64, cache_tokens=64 * tokens)  # Enough with no prompt shared.
    config.micro_batch.tokens = tokens
    config.rollout.update(max_prompt_tokens=PROMPT_TOKENS, max_new_tokens=tokens - PROMPT_TOKENS)
    if variant == "agent":  # A request holds the whole history, and a reply is one turn.
        config.env.name = "code"
        config.rollout.update(max_prompt_tokens=tokens - TURN_TOKENS, max_new_tokens=TURN_TOKENS)
        config.agent.update(max_turns=200, concurrency=1568 * 16)
    return config
