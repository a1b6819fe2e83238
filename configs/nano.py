"""The report's recipe in miniature: SFT from random weights, a drafter, then GRPO.

    mimo-jax train --config=nano --workdir=runs/nano

The task is to sort ten digits: 23 tokens, against a window of 8. SFT stops as soon as a fifth of the
held-out answers are right, which leaves RL something to learn. It needs no download, and takes a few
minutes on two cores (docs/results.md). `nano:smoke` runs two steps of each stage.
"""

from typing import Literal

import ml_collections

import mimo_jax


def get_config(variant: Literal["", "smoke"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()
    config.model.architecture = mimo_jax.read_config("models/nano")
    config.model.alphabet = "0123456789"
    config.model.dtype = "float32"
    config.model.mxfp4 = True
    config.data.train = "generated:sort:train"
    config.data.eval = "generated:sort:test"
    config.reward = "exact"
    config.micro_batch.rows = 4
    config.micro_batch.tokens = 96

    config.sft.steps = 600
    config.sft.batch = 32
    config.sft.eval_every = 5
    config.sft.until_pass_rate = 0.2
    config.sft.optimizer.learning_rate = 2e-3
    config.sft.optimizer.warmup = 10

    config.draft.steps = 60
    config.draft.batch = 32
    config.draft.anchors = 8
    config.draft.model.update(layers=1, block=4, window=32, taps=2)
    config.draft.optimizer.learning_rate = 1e-2

    config.steps = 80
    config.rollout.update(
        prompts=16, group_size=8, max_prompt_tokens=64, max_new_tokens=12, max_rounds=2, draft_block=4
    )
    config.optimizer.learning_rate = 2e-4
    config.eval.every = 20
    config.eval.n = 2
    config.checkpoint.every = 50

    if variant == "smoke":
        config.steps = config.sft.steps = config.draft.steps = 2
        config.rollout.filter = "none"  # An untrained model passes nothing.
        config.eval.limit = 16
    return config
