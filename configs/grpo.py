"""One stage of GRPO on your model and your data.

    mimo-jax train --config=grpo --workdir=runs/mine \
        --config.model.source=HuggingFaceTB/SmolLM2-135M-Instruct \
        --config.data.train=train.jsonl --config.data.eval=test.jsonl

The optimizer and its rate suit a model of about a hundred million parameters on a few cores
(docs/results.md). `grpo:report` has the report's own settings (section 5.1), which are meant for far
larger models and batches. `grpo:trl` has the defaults of TRL's GRPOTrainer (docs/experiments.md).
"""

from typing import Literal

import ml_collections

import mimo_jax


def get_config(variant: Literal["", "report", "trl"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()  # Its optimizer is the report's.
    config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if variant == "report":
        config.rollout.update(prompts=1568, group_size=16, staleness=4)
        config.mesh.fsdp = -1
        config.log.replay = False  # Gigabytes a step at this batch.
        return config
    if variant == "trl":
        config.update(loss="ppo", advantage="group_normalized", aggregation="token_mean")
        config.rollout.update(prompts=1, group_size=8, max_new_tokens=512, top_p=1.0, filter="none")
        config.optimizer.update(name="adamw", learning_rate=1e-6, schedule="linear", b1=0.9, b2=0.999)
        return config
    config.steps = 50
    config.rollout.update(prompts=16, group_size=8, max_rounds=1)
    config.optimizer.update(name="adamw", learning_rate=1.5e-5)
    return config
