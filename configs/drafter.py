"""A drafter for SmolLM2-135M-Instruct, on word problems with worked answers of about 120 tokens.

    mimo-jax train --config=drafter --workdir=runs/drafter
    mimo-jax eval --model=runs/drafter --data=generated:stock --dtype=bfloat16 --draft

A short SFT stage teaches the policy to show its work, and then the drafter learns from the policy's
rollouts. That is sized for two cores (docs/drafters.md). Run it again with --config.steps=N to add RL, with
speculative rollouts and a drafter that goes on learning from them. `drafter:mtp` trains three depths of MTP
in place of DFlash.

`drafter:gsm8k` leaves the policy as it was released, and trains a pointer on its answers to 384 of GSM8K's
training questions.
"""

from typing import Literal

import ml_collections

import mimo_jax


def get_config(variant: Literal["", "mtp", "gsm8k"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("grpo")
    config.model.remat = "none"
    config.data.update(train="generated:stock:train", eval="generated:stock:test")
    config.micro_batch.tokens = 672  # Three problems and their answers.
    config.eval.limit = 32
    config.checkpoint.every = 0

    config.sft.update(steps=24, batch=3)
    config.sft.optimizer.update(name="adamw", learning_rate=3e-4, warmup=2, schedule="linear", b1=0.8)

    config.draft.update(steps=96, batch=12, anchors=64)
    config.draft.model.update(layers=1, block=8, window=256, taps=5, vocabulary=1024, temperature=0.0)
    config.draft.optimizer.update(learning_rate=3e-3, warmup=5, schedule="linear", newton_schulz_steps=5)

    config.steps = 0
    config.rollout.update(prompts=4, group_size=8, max_new_tokens=144)
    config.online_draft.batch = 6
    config.online_draft.optimizer.update(learning_rate=3e-4, newton_schulz_steps=5)

    if variant == "mtp":
        config.draft.model.update(kind="mtp", block=4)
    if variant == "gsm8k":
        config.data.update(train="openai/gsm8k", eval=None)
        config.micro_batch.tokens = 512
        config.sft.steps = 0
        config.rollout.update(prompts=8, max_prompt_tokens=256)  # Room to sample the whole batch at once.
        config.draft.update(steps=6, batch=64, minibatches=16, anchors=144, decay=2.0)
        # Late layers tell more of the tokens to come than the last, which serves the next token alone.
        config.draft.model.update(kind="pointer", block=4, tap_layers=(22, 26), temperature=0.8)
        config.draft.optimizer.update(name="muon", learning_rate=5e-3, warmup=3, momentum=0.8, b1=0.8)
    return config
