"""Xiaomi's released recipe for code RL on MiMo-V2.6-Distill-Qwen-9B (report, section 7), on 32 TPU chips.

    mimo-jax plan --config=distill_9b --topology=v5p:2x4x4
    mimo-jax train --config=distill_9b --workdir=runs/9b --config.data.train=code.parquet

The settings are those of `recipes/code/config/train.yaml` in XiaomiMiMo/verl, and the limits of a turn and an
episode those of its launch script. docs/qwen3_5.md says what differs, and what has been checked.
"""

import ml_collections

import mimo_jax

CONTEXT_TOKENS, TURN_TOKENS = 262_144, 32_768


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()  # Centred advantages, prompt-mean, a group filter, and no penalties.
    config.model.source = "XiaomiMiMo/MiMo-V2.6-Distill-Qwen-9B"
    config.model.architecture = mimo_jax.read_config("models/qwen3_5_9b")  # So that `plan` works offline.
    config.env.name = "code"
    config.update(steps=200, loss="ppo", minibatches=1)
    config.ppo.update(low=0.2, high=0.2, dual=3.0)
    config.optimizer.update(name="adamw", learning_rate=1e-6, weight_decay=0.01, b1=0.9, b2=0.999)
    config.rollout.update(prompts=32, group_size=16, temperature=1.0, top_p=0.95, top_k=20, staleness=2)
    config.rollout.update(max_prompt_tokens=CONTEXT_TOKENS - TURN_TOKENS, max_new_tokens=TURN_TOKENS)
    config.agent.update(seconds=4800.0, max_turns=200, concurrency=512)

    config.mesh.update(fsdp=4, tensor=8)  # DeltaNet rules out `context`, so `tensor` splits the long rows.
    config.model.remat = "full"
    config.micro_batch.tokens = CONTEXT_TOKENS
    config.rollout.mesh.update(data=-1, tensor=4)
    config.rollout.update(slots=128, host_cache_gib=512.0)
    return config
