"""MOPD2 from the teacher's prefixes, against whole rollouts of the student (report, section 5.6).

    mimo-jax ablate --config=prefixes --workdir=runs/prefixes

`prefixes:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval, and --config.teacher.model.
"""

from typing import Literal

from mimo_jax import Ablation, Claim


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    acted, curves = dict(mechanism="groups/prefixed"), ["eval/reverse_kl", "reverse_kl", "entropy"]
    text = "Single turns from prefixes can stand in for whole rollouts (section 5.6; no comparison)."
    as_good = Claim("prefixes", "whole", **acted, margin=0.05, text=text)
    if variant == "full":
        # Equal in prompts. To make them equal in turns, divide `whole`'s by your tasks' mean number.
        arms = {"prefixes": {"teacher.prefixes": "teacher"}, "whole": {}}
        keys = {"steps": 0, "mopd.steps": 100, "mopd.prompts": 1568}
        return Ablation("flash:agent", arms, keys, claims=[as_good], curves=curves)

    text = "Single turns from prefixes pass on a teacher's skill (section 5.6; no figure)."
    distilled = {
        "model.source": "run:student",
        "sft.steps": 0,
        "teacher.model": "run:teacher",
        "mopd.steps": 40,
        "mopd.eval_every": 20,
        "mopd.optimizer.learning_rate": 3e-4,
    }
    return Ablation(
        "nano_agent",
        arms={
            "student": {},
            "teacher": {"model.source": "run:student", "sft.until_pass_rate": 0.95, "sft.eval_every": 20},
            "prefixes": {
                **distilled,
                "teacher.prefixes": "teacher",
                "teacher.tasks": 1280,
                "mopd.prompts": 96,
            },
            "whole": {**distilled, "mopd.prompts": 32},
        },
        keys={"steps": 0, "sft.eval_every": 10},
        about="nano copies a record with two tools, in three turns. The student's SFT stops at its first"
        " evaluation that reaches a pass rate of 20%, and its teacher's at the first that reaches 95%. Both"
        " arms then sample 96 turns in each of 40 steps.",
        claims=[Claim("prefixes", "student", **acted, text=text), as_good],
        curves=curves,
    )
