"""A frozen router against a trained one (report, section 5.4).

    mimo-jax ablate --config=router --workdir=runs/router

`router:full` is the report's size. It needs --config.model.source and --config.data.train.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_SIZES = {
    "laptop": dict(
        base="nano",
        keys={"steps": 60, "draft.steps": 0},
        about="nano, with 8 experts, sorts digits for 60 steps.",
    ),
    "full": dict(base="pro", keys={"steps": 20}),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    claim = Claim(
        "frozen",
        "trained",
        "experts/load_cv",
        lower_is_better=True,
        last=5,
        mechanism="router_update",
        text="In 20 steps, a trained router raised the variation of the load in one of Pro's layers from 0.78"
        " to 2.0. Frozen, it stayed near 0.7 (section 5.4).",
    )
    return Ablation(
        **_SIZES[variant],
        arms={"frozen": {}, "trained": {"freeze_router": False}},
        claims=[claim],
        curves=["experts/peak_load", "experts/cold_share", "eval/pass_rate"],
    )
