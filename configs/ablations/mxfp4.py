"""Training with MXFP4 experts, against rounding them afterwards (report, section 3).

    mimo-jax ablate --config=mxfp4 --workdir=runs/mxfp4

`mxfp4:full` is the report's size. It is of mid-training, and needs --config.model.source, with experts that
are not yet rounded, and --config.midtrain.text.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

# What all arms set, and the keys of a run that only evaluates: one step at a rate of 0.
_SIZES = {
    "laptop": (
        dict(
            base="nano",
            keys={
                "sft.steps": 80,
                "sft.until_pass_rate": None,
                "sft.eval_every": 0,
                "draft.steps": 0,
                "steps": 40,
                "eval.n": 8,
                "eval.every": 0,
            },
            about="nano sorts digits, with 80 steps of SFT and 40 of RL. `afterwards` is `unrounded`'s final"
            " model, with its experts rounded.",
        ),
        {"sft.steps": 0, "steps": 1, "optimizer.learning_rate": 0},
    ),
    "full": (
        dict(
            base="flash",
            keys={"steps": 0, "midtrain.steps": 1000, "midtrain.length": 32_768, "midtrain.batch": 256},
        ),
        {"midtrain.steps": 1, "midtrain.optimizer.learning_rate": 0, "midtrain.bias_step": 0},
    ),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    size, idle = _SIZES[variant]
    rounded = {"model.mxfp4": True, "log.expert_statistics": True}
    metric = dict(mechanism="experts/rounding_error")
    if variant == "full":
        metric |= dict(metric="eval/loss", lower_is_better=True)
    return Ablation(
        **size,
        arms={
            "qat": rounded,
            "unrounded": {"model.mxfp4": False},
            "afterwards": {**rounded, **idle, "model.source": "run:unrounded"},
        },
        claims=[
            Claim(
                "qat",
                "afterwards",
                **metric,
                text="QAT lets the model adapt to MXFP4 (section 3; no figure).",
            ),
            Claim(
                "qat",
                "unrounded",
                **metric,
                margin=0.02,
                text="QAT preserves its quality (section 3; no figure).",
            ),
            Claim(
                "unrounded",
                "afterwards",
                **metric,
                text="The premise: rounding a finished model costs something.",
            ),
        ],
    )
