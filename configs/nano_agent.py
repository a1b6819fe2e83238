"""An agent from random weights: SFT on an environment's reference solutions, then GRPO in it.

    mimo-jax train --config=nano_agent --workdir=runs/agent

The task is to read one record with a tool and write its code into another: three turns. The variant
`nano_agent:constraints` has one turn, in the context-following environment. SFT stops as soon as a fifth
of the held-out tasks pass. Neither needs a download or a sandbox; docs/results.md has their gains.
"""

import string
from typing import Literal

import ml_collections

import mimo_jax

# The environment, its generator, and the longest prompt and reply.
_TASKS = {
    "records": ("general", "records", 104, 12),
    "constraints": ("following", "tiny_constraints", 32, 16),
}


def get_config(variant: Literal["records", "constraints"] = "records") -> ml_collections.ConfigDict:
    environment, generator, prompt, reply = _TASKS[variant]
    config = mimo_jax.read_config("nano")
    config.model.update(alphabet=string.printable, merges=215, mxfp4=False)
    config.model.architecture.vocab_size = 320
    config.env.name = environment
    config.reward = mimo_jax.default_config().reward
    config.agent.update(harnesses=("silent+xml",), max_turns=4, concurrency=128)
    config.data.train = f"generated:{generator}:train"
    config.data.eval = f"generated:{generator}:test"
    config.rollout.update(max_prompt_tokens=prompt, max_new_tokens=reply)
    config.micro_batch.update(rows=2, tokens=256)
    config.sft.update(steps=2000, eval_every=5)
    config.eval.n = 1
    config.draft.steps = 0
    config.steps = 60
    config.optimizer.learning_rate = 2e-4
    if variant == "constraints":  # It learns more slowly, in both stages.
        config.steps, config.optimizer.learning_rate, config.sft.eval_every = 240, 6e-4, 20
        config.eval.every = 40
    return config
