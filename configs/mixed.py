"""The report's RL at nano size: five domains in one batch, asynchronous, with groupwise grading.

    mimo-jax train --config=mixed --workdir=runs/mixed

A model from random weights learns each environment's references by SFT, and then trains at the report's
shares and staleness (section 5.1), with the length and segment penalties. The rule judge grades code by GAR,
and office work by GRS. It needs a sandbox, gcc and the `visual` extra, but no download.
`mixed:ray` runs the rollouts on Ray's actors, and `mixed:smoke` two steps of each stage.
"""

import string
from typing import Literal

import ml_collections

import mimo_jax

# The environment, its share of a batch, and its generator.
_DOMAINS = {
    "code": (68, "tiny_functions"),
    "general": (12, "records"),
    "visual": (13, "tiny_shapes"),
    "crash": (4, "tiny_crashes"),
    "following": (3, "tiny_constraints"),
}


def get_config(variant: Literal["", "ray", "smoke"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("nano")
    config.model.update(alphabet=string.printable, merges=343)
    config.model.architecture.vocab_size = 448
    config.reward = mimo_jax.default_config().reward
    config.data.update(train=None, eval=None)
    config.agent.update(harnesses=("silent+xml",), max_turns=4, concurrency=128)
    split = "test" if variant == "smoke" else "train"  # It is quicker to load.
    for name, (share, generator) in _DOMAINS.items():
        data = {"train": f"generated:{generator}:{split}", "eval": f"generated:{generator}:test"}
        config.sources[name] = {"share": share, "sft_share": 1, "env": {"name": name}, "data": data}
    config.sources.crash.env.options = {"one_turn": True}
    config.sources.crash.sft_share = 0.25  # Each of its programs is compiled.
    config.sources.following.sft_share = 3  # It takes the most examples to learn.
    config.sources.code.grading = {"method": "gar"}
    rubrics = {
        "solution": [{"score": 1, "rule": "no_hack"}],
        "behaviour": [{"rule": "finishes"}, {"rule": "no_loops"}],
    }
    config.sources.general.grading = {"method": "grs", "rubrics": rubrics}
    config.grading.length_penalty.enabled = True
    config.penalties.unknown_tool = {"action": "segment_penalty"}
    config.penalties.malformed_call = {"action": "segment_penalty"}
    config.penalties.garbled = {"action": "monitor"}
    config.micro_batch.update(rows=2, tokens=256)

    config.sft.update(steps=1000, eval_every=25, until_pass_rate=0.3)
    config.draft.steps = 0

    config.steps = 20
    config.rollout.update(prompts=16, group_size=8, max_prompt_tokens=208, max_new_tokens=48, staleness=4)
    config.eval.update(every=0, n=1, limit=32)
    config.checkpoint.every = 10

    if variant == "smoke":
        config.steps = config.sft.steps = 2
        config.rollout.update(prompts=8, group_size=2, filter="none")  # An untrained model passes nothing.
        config.eval.limit = 2
    elif variant == "ray":
        config.pool.backend = "ray"
    return config
