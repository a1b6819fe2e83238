"""Supervised fine-tuning of your model on your transcripts.

    mimo-jax train --config=sft --workdir=runs/sft \
        --config.model.source=HuggingFaceTB/SmolLM2-135M-Instruct \
        --config.data.transcripts=chats.jsonl --config.data.eval_transcripts=held_out.jsonl

A step takes `sft.batch` transcripts, so 800 of them are one pass; raise `sft.steps` for more. With
`data.train` in place of transcripts it learns the rows' answers, and `data.eval` then gives a pass rate.
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()
    config.model.source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.steps = 0
    config.sft.update(steps=100, batch=8, eval_every=25)
    config.sft.optimizer.update(name="adamw", learning_rate=1e-4, warmup=5, schedule="linear")
    return config
