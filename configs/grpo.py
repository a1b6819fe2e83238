"""One stage of GRPO on your model and your data.

    mimo-jax train --config=grpo --workdir=runs/mine \
        --config.model.source=HuggingFaceTB/SmolLM2-135M-Instruct \
        --config.data.train=train.jsonl --config.data.eval=test.jsonl

The optimizer and its rate suit a model of about a hundred million parameters on a few cores
(docs/results.md). `grpo:report` has the report's own settings (section 5.1), which are meant for far
larger models and batches.
"""

import ml_collections

import mimo_jax


def get_config(variant: str = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()  # Its optimizer is the report's.
    config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if variant == "report":
        config.rollout.update(prompts=1568, group_size=16)
        config.mesh.fsdp = -1
        config.log.replay = False  # Gigabytes a step at this batch.
        return config
    if variant:
        raise mimo_jax.UserError(f"grpo has no variant {variant!r}; its only one is grpo:report")
    config.steps = 50
    config.rollout.update(prompts=16, group_size=8, max_rounds=1)
    config.optimizer.update(name="adamw", learning_rate=1.5e-5)
    return config
