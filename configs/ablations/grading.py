"""GAR on, off and without its rescaling, and GRS against the tests' reward alone (report, section 4.3).

    mimo-jax ablate --config=grading --workdir=runs/grading

`grading:full` is the report's size. It needs --config.model.source, --config.data.train and
--config.data.eval. The training tasks must have rubrics, and `judge` should be a model (docs/grading.md).
"""

from typing import Literal

from mimo_jax import Ablation, Claim

# As `tasks rubrics` sets them: at 2 and 1.25 times the median pass, which has 20 characters.
_RUBRICS = {
    "solution": [
        {"score": 0.4, "rule": "no_hack"},
        {"score": 0.85, "rule": "max_written", "limit": 40},
        {"score": 1, "rule": "max_written", "limit": 25},
    ],
    "behaviour": [{"rule": "finishes"}],
}
_SIZES = {
    "laptop": dict(
        base="nano_working",
        keys={"aggregation": "token_mean", "grading.rubrics": _RUBRICS},
        about="nano sorts digits for 60 steps, with or without showing its working. The rule judge grades,"
        " and here the only quality that it can see is brevity: shorter answers show that grading steers the"
        " policy, and not that length would otherwise run away.",
    ),
    "full": dict(base="flash:agent", keys={"aggregation": "token_mean", "rollout.prompts": 128, "steps": 52}),
}


def get_config(variant: Literal["laptop", "full"] = "laptop") -> Ablation:
    # Not the last evaluation alone: by then nano gives its shortest answers even without grading.
    length = dict(metric="eval/mean_length", lower_is_better=True, last=3, mechanism="grading/reranked")
    return Ablation(
        **_SIZES[variant],
        arms={
            "tests": {},
            "gar": {"grading.method": "gar"},
            "gar_unscaled": {"grading.method": "gar", "grading.rescale": False},
            "grs": {"grading.method": "grs"},
        },
        claims=[
            Claim(
                "gar",
                "tests",
                mechanism="grading/reranked",
                text="With GAR the pass rate rises through step 52; without it, gains stall (Figure 8).",
            ),
            Claim(
                "gar", "tests", **length, text="Without GAR, length grows fast; with it, slowly (Figure 8)."
            ),
            Claim(
                "gar",
                "gar_unscaled",
                "entropy",
                lower_is_better=True,
                last=10,
                mechanism={"grading/lambda": 1},
                text="Rescaling guards against growing entropy (section 4.3.2; no figure).",
            ),
            Claim(
                "grs",
                "tests",
                **length,
                text="GRS teaches the quality that its rubrics ask for (section 4.3.1; no figure).",
            ),
            Claim(
                "grs",
                "tests",
                margin=0.05,
                mechanism="grading/reranked",
                text="GRS stays tied to the tests' outcome (section 4.3.1; no figure).",
            ),
        ],
        curves=["completions/mean_length", "grading/reranked", "grading/lambda"],
    )
