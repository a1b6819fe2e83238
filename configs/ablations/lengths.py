"""Prompt-mean against token-mean, and the length penalty (report, sections 5.1 and 4.3.3).

    mimo-jax ablate --config=lengths --workdir=runs/lengths

`lengths:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_SIZES = {
    "laptop": dict(
        base="nano_working", about="nano sorts digits for 60 steps, with or without showing its working."
    ),
    "full": dict(base="flash:agent"),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    length = dict(metric="eval/mean_length", lower_is_better=True)
    return Ablation(
        **_SIZES[variant],
        arms={
            "prompt_mean": {},
            "token_mean": {"aggregation": "token_mean"},
            "penalty": {"grading.length_penalty.enabled": True},
        },
        claims=[
            Claim(
                "prompt_mean",
                "token_mean",
                **length,
                mechanism="aggregation/moved",
                text="Prompt-mean keeps answers from growing too fast (section 5.1; no figure).",
            ),
            Claim(
                "penalty",
                "prompt_mean",
                **length,
                mechanism="grading/reranked",
                text="The length penalty curbs the growth of answers (section 4.3.3; no figure).",
            ),
            Claim(
                "penalty",
                "prompt_mean",
                mechanism="grading/reranked",
                text="The length penalty improves generalisation (section 4.3.3; no figure).",
            ),
        ],
        curves=["completions/mean_length", "entropy"],
    )
