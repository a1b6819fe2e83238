"""MTP-3 against DFlash at blocks 6 and 8, before and after RL adapts them; and FP8 (report, section 6.4).

    mimo-jax ablate --config=drafters --workdir=runs/drafters

`drafters:full` is the report's size. It needs --config.model.source and --config.data.train, and trains
both kinds of drafter anew. Leave the machine otherwise idle.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_SIZES = {
    "laptop": dict(
        base="nano_working",
        keys={
            "draft.steps": 100,
            "draft.model.layers": 3,  # As many as MTP has.
            "online_draft.optimizer.learning_rate": 1e-3,
            "steps": 20,
            "eval.every": 0,
            "eval.limit": 128,
        },
        about="nano sorts digits, with or without showing its working. Each drafter has three layers, and"
        " learns for 100 steps after SFT; an adapted one goes on through 20 steps of RL. One DFlash serves"
        " both blocks. Throughput is of 64 sequences at once, on a CPU.",
    ),
    "full": dict(base="flash", keys={"draft.steps": 1000, "draft.batch": 256, "steps": 20}),
}
_DRAFTERS = {
    "mtp": {"draft.model.kind": "mtp", "draft.model.block": 4, "rollout.draft_block": 4},
    "dflash6": {"draft.model.block": 8, "rollout.draft_block": 6},
    "dflash8": {"draft.model.block": 8, "rollout.draft_block": 8},
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    arms = _DRAFTERS | {
        f"{name}_adapted": {**keys, "online_draft.batch": 32} for name, keys in _DRAFTERS.items()
    }
    arms["fp8"] = arms["dflash6_adapted"] | {"rollout.draft_fp8": True}
    accepted = dict(metric="draft/accepted_length", last=10)
    speed = dict(metric="speed/rollout_tokens_per_second", last=10)
    adapted = dict(mechanism="draft/grad_norm")
    # Each rests at the drafts that the second arm proposes in a round: 3 for MTP, and 7 at block 8.
    longer, shorter = (dict(mechanism={"draft/proposed_length": drafts}) for drafts in (3, 7))
    smaller = "Block 6 has about 6% more throughput than block 8 (section 6.4)."
    return Ablation(
        **_SIZES[variant],
        arms=arms,
        claims=[
            Claim(
                "dflash6_adapted",
                "mtp",
                **accepted,
                **adapted,
                text="Adapted DFlash at block 6 accepts 31.3% more than the MTP-3 from SFT (section 6.4).",
            ),
            Claim("dflash6", "mtp", **accepted, **longer, text="The same, before adaptation (no figure)."),
            Claim("dflash6_adapted", "mtp", **speed, **adapted, text="So it replaced MTP-3 (no figure)."),
            *(
                Claim(f"{name}_adapted", name, **accepted, **adapted, text="Adaptation helps (no figure).")
                for name in _DRAFTERS
            ),
            Claim("dflash6_adapted", "dflash8_adapted", **speed, **shorter, text=smaller),
            Claim("dflash6", "dflash8", **speed, **shorter, text="The same, before adaptation (no figure)."),
            Claim(
                "dflash6_adapted",
                "dflash8_adapted",
                **accepted,
                **shorter,
                margin=0.3,
                text="Block 6 accepts little less than block 8 (section 6.4).",
            ),
            Claim(
                "fp8",
                "dflash6_adapted",
                **accepted,
                margin=0.3,
                mechanism="draft/rounding_error",
                text="An adapted drafter accepts little less in FP8 (section 6.4, whose 10.3% more throughput"
                " needs FP8 units).",
            ),
        ],
        curves=["completions/mean_length"],
    )
