"""Muown against Muon and AdamW as RL's batch grows, each at its own best rate (report, section 3).

    mimo-jax ablate --config=optimizers --workdir=runs/optimizers

`optimizers:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval.
"""

from typing import Literal

from mimo_jax import Ablation, Claim, Tuned

# The base, the groups that every arm trains on, and for each batch the rates to try.
_SIZES = {
    "laptop": ("nano", 768, {8: Tuned(3e-5, 1e-4, 3e-4, 1e-3), 64: Tuned(1e-4, 3e-4, 1e-3, 3e-3)}),
    "full": ("flash", 78_400, {196: Tuned(3e-7, 1e-6, 3e-6, 1e-5), 1568: Tuned(1e-6, 3e-6, 1e-5, 3e-5)}),
}
_ABOUT = (
    "nano sorts digits, after SFT with Muown. Every arm trains on up to 768 groups: 96 steps of 8, or 12 of"
    " 64. Its rate is the best of four on a seed of its own."
)
# For the small batch, and for the large one.
_RIVALS = {
    "adamw": (
        "A control: the report expects a lead over AdamW only at large batches.",
        "AdamW lost efficiency as the batch grew; Muon's update keeps it (section 3; no figure).",
    ),
    "muon": ("The report chose Muown over Muon (section 3; no comparison).", "The same, at the large batch."),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    base, groups, rates = _SIZES[variant]
    arms = {
        f"{name}_{batch}": {
            "optimizer.name": name,
            "optimizer.learning_rate": rate,
            "rollout.prompts": batch,
            "steps": groups // batch,
        }
        for batch, rate in rates.items()
        for name in ("muown", *_RIVALS)
    }
    claims = [
        Claim(f"muown_{batch}", f"{rival}_{batch}", mechanism="gain_update", text=text)
        for rival, texts in _RIVALS.items()
        for batch, text in zip(rates, texts, strict=True)
    ]
    keys = {"rollout.patience": groups}  # A rate that ruins the policy must lose, and not stop the rest.
    if variant == "full":
        return Ablation(base, arms, keys, claims=claims, curves=["reward", "entropy"])
    keys |= {"draft.steps": 0, "eval.every": 0, "eval.n": 4, "checkpoint.every": 0}
    return Ablation(base, arms, keys, claims=claims, curves=["reward", "entropy"], about=_ABOUT)
