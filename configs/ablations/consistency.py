"""Routing replay, candidate-set replay, entropy control and staleness, each left out (report, 5.1 and 6.4).

    mimo-jax ablate --config=consistency --workdir=runs/consistency

`consistency:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_STATISTICS = {"log.expert_statistics": True, "log.head_statistics": True}
_SIZES = {
    "laptop": dict(
        base="nano",
        keys={
            "model.dtype": "bfloat16",
            "draft.steps": 0,
            "steps": 100,
            "rollout.prompts": 8,
            "rollout.staleness": 4,
            # These rollouts are so quick that they would otherwise be nearly fresh.
            "mixer.oversampling": 3,
            "rollout.slots": 256,
            **_STATISTICS,
        },
        about="nano sorts digits for 100 steps in bfloat16. Rollouts start up to three steps ahead. Few"
        " tokens are fresh, so the gap is that of older ones, and includes the weights' drift.",
    ),
    "full": dict(base="flash", keys=_STATISTICS),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    gap = dict(metric="logprob_gap_stale", lower_is_better=True, last=30)
    routes, candidates = dict(mechanism="experts/rerouted"), dict(mechanism={"head/top_p_mass": 1})
    stable = "That makes training more stable, which should show in its end (section 6; no figure)."
    return Ablation(
        **_SIZES[variant],
        arms={
            "report": {},
            "own_routes": {"replay.routes": False},
            "whole_vocabulary": {"replay.candidates": False},
            "fixed_bounds": {"clip.rate": 0},
            "fresh": {"rollout.staleness": 0},
        },
        claims=[
            Claim(
                "report",
                "own_routes",
                **gap,
                **routes,
                text="Replaying routes aligns the trainer with the sampler (section 6.4; no figure).",
            ),
            Claim("report", "own_routes", **routes, text=stable),
            Claim(
                "report",
                "whole_vocabulary",
                **gap,
                **candidates,
                text="Replaying candidate sets aligns the trainer with the sampler (section 6.4; no figure).",
            ),
            Claim("report", "whole_vocabulary", **candidates, text=stable),
            Claim(
                "report",
                "fixed_bounds",
                "entropy_excess",
                lower_is_better=True,
                last=30,
                mechanism=["clip_shift", "clip_ratio/region_mean"],
                text="Moving the bounds pulls entropy back to its normal range (section 5.1; no figure).",
            ),
            Claim(
                "report",
                "fresh",
                margin=0.05,
                mechanism="staleness/mean",
                text="The report trains at a staleness of 4 (section 5.1; no comparison).",
            ),
        ],
        curves=["entropy", "experts/rerouted", "clip_ratio/region_mean", "staleness/mean"],
    )
