"""The segment penalty on faulty tool calls, and its rebalancing (report, section 4.3.3).

    mimo-jax ablate --config=segments --workdir=runs/segments

`segments:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_SIZES = {
    "laptop": dict(
        base="nano_agent",
        keys={"steps": 30, "rollout.prompts": 8, "sft.eval_every": 10, "eval.every": 15},
        about="nano copies a record with two tools, in three turns, for 30 steps.",
    ),
    "full": dict(base="flash:agent"),
}


def _penalties(action: str) -> dict[str, str]:
    return {f"penalties.{rule}.action": action for rule in ("malformed_call", "unknown_tool")}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    penalty, rebalanced = _penalties("segment_penalty"), dict(mechanism={"penalty/beta": 1})
    return Ablation(
        **_SIZES[variant],
        arms={
            "penalty": penalty,
            "monitor": _penalties("monitor"),
            "unbalanced": {**penalty, "rebalance.max_alpha": 1, "rebalance.min_beta": 1},
        },
        claims=[
            Claim(
                "penalty",
                "monitor",
                "penalty/malformed_call/hit_rate",
                lower_is_better=True,
                last=15,
                mechanism="penalty/flagged_tokens",
                text="The segment penalty counters malformed calls (section 4.3.3; no figure).",
            ),
            Claim(
                "penalty",
                "unbalanced",
                **rebalanced,
                text="Rebalancing improves the assignment of credit (section 4.3.3; no figure).",
            ),
            Claim(
                "penalty",
                "unbalanced",
                "entropy",
                lower_is_better=True,
                last=15,
                **rebalanced,
                text="Rebalancing limits the growth of entropy (section 4.3.3; no figure).",
            ),
        ],
        curves=["penalty/unknown_tool/hit_rate"],
    )
