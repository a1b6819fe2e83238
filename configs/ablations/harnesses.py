"""RL in four harnesses against RL in one, judged in three that neither trains in (report, Figure 10).

    mimo-jax ablate --config=harnesses --workdir=runs/harnesses

`harnesses:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval.
"""

from typing import Literal

from mimo_jax import Ablation, Claim

# The named ones' prompts are too long for a laptop. Each held-out one has a part that RL never shows.
_TRAINING = ("silent+xml+keep", "silent+json+trim", "terse+xml+compact", "brief+json+keep")
_HELD_OUT = ("silent+fenced+recent", "careful+xml+trim", "planner+json+compact")


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    curves = ["reward", "eval/agent/turns"]
    claims = [
        Claim(
            "four",
            "one",
            mechanism="agent/other_harnesses",
            text="Training in one harness may limit transfer to others (section 4.2.5; no figure).",
        )
    ]
    if variant == "full":
        arms = {"four": {}, "one": {"agent.harnesses": "bash"}}
        keys = {"agent.eval_harnesses": "ide,notebook,script"}
        return Ablation("flash:agent", arms, keys, claims=claims, curves=curves)

    from_start = {"model.source": "run:start", "sft.steps": 0}
    gain = Claim(
        "four",
        "start",
        mechanism="agent/other_harnesses",
        text="RL in four harnesses raised the pass rate in three others from about 50% to 66% (Figure 10).",
    )
    return Ablation(
        "nano_agent",
        arms={
            "start": {"agent.harnesses": _TRAINING + _HELD_OUT, "steps": 0},
            "four": {**from_start, "agent.harnesses": _TRAINING},
            "one": {**from_start, "agent.harnesses": _TRAINING[:1]},
        },
        keys={
            "agent.eval_harnesses": _HELD_OUT,
            "model.merges": 407,
            "model.architecture.vocab_size": 512,
            "rollout.max_prompt_tokens": 192,
            "rollout.max_new_tokens": 24,
            "rollout.prompts": 8,
            "sft.eval_every": 20,
            "eval.every": 15,
            "steps": 30,
        },
        claims=[*claims, gain],
        curves=curves,
        about="nano copies a record with two tools, for 30 steps. A model from random weights can use no"
        " harness that it has not seen, so SFT (`start`) shows it all seven: the three are held out from RL"
        " only.",
    )
