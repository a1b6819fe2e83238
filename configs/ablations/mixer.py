"""The Sample Mixer's α at 0, 0.5 and 1, with and without Sample Replay (report, Figure 16).

    mimo-jax ablate --config=mixer --workdir=runs/mixer

`mixer:full` is the report's size. It needs --config.model.source, and --config.sources.NAME.data.train for
each domain. Leave the machine otherwise idle.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

_DOMAINS = {"code": 68, "general": 12, "visual": 13, "crash": 4, "following": 3}
_ALPHAS = {"deficit": 0.0, "corrected": 0.5, "target": 1.0}
# As in the report's figure, the limit on concurrency binds, and the sources' budgets are as loose as can be.
_LOOSE = {"mixer.oversampling": 3, "mixer.min_oversampling": 3}
_SIZES = {
    "laptop": dict(
        base="nano_delays",
        keys=_LOOSE | {"mixer.concurrency": 64},
        about="nano trains for 10 steps on four sources whose rewards sleep, the slowest 66 times as long as"
        " the fastest. One batch of rollouts may be under way. The times are the wall's. An arm with"
        " replay reads the first groups of the same seed's run without it.",
    ),
    "full": dict(
        base="flash:agent",
        keys=_LOOSE
        | {"mixer.concurrency": 25_088, "steps": 10, "log.replay": True}
        | {f"sources.{name}": {"share": share, "env": {"name": name}} for name, share in _DOMAINS.items()},
    ),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    arms = {name: {"mixer.alpha": alpha} for name, alpha in _ALPHAS.items()}
    arms |= {f"{name}_replay": {**keys, "mixer.replay": f"run:{name}"} for name, keys in arms.items()}
    of_alpha = dict(lower_is_better=True, last=8, mechanism="mixer/changed_by_alpha")
    of_replay = dict(
        lower_is_better=True,
        first=1,
        mechanism="groups/replayed",
        text="Replay shortens the wait for the first batch, which was 1.8 times a later one's (section 6.3).",
    )
    return Ablation(
        **_SIZES[variant],
        arms=arms,
        claims=[
            Claim(
                "corrected",
                "deficit",
                "mixer/occupancy_swing",
                **of_alpha,
                text="α = 0.5 keeps the sources' occupancy steadier than α = 0 (Figure 16).",
            ),
            Claim(
                "corrected",
                "target",
                "mixer/imbalance",
                **of_alpha,
                text="α = 0.5 collects more evenly than α = 1 (Figure 16).",
            ),
            *(Claim(f"{name}_replay", name, "time/rollout", **of_replay) for name in _ALPHAS),
        ],
        curves=["groups/expired", "staleness/mean"],
    )
