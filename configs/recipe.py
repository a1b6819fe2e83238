"""The report's whole pipeline in miniature, from a text of your choice.

    mimo-jax train --config=recipe --workdir=runs/recipe --config.pretrain.text=tinyshakespeare.txt

The first run trains a tokenizer and a small MiMo: pre-training, mid-training, a little SFT on two tasks,
and the drafter. Then two specialists learn a task each, by SFT and RL; MOPD2 brings both into the first
run's model; and that is distilled into a smaller one. docs/results.md has the time and the figures.
`recipe:smoke` runs two steps of each stage.
"""

from typing import Any, Literal

import ml_collections

import mimo_jax

_TASKS = {"sort": "Sort.", "reverse": "Reverse."}


def _architecture(width: int) -> dict[str, Any]:
    model = mimo_jax.read_config("models/nano")
    model.update(vocab_size=512, width=width, ffn_width=2 * width, max_positions=128)
    model.window_attention.window = 32
    return model.to_dict()


def _specialist(task: str) -> dict[str, Any]:
    return {
        "sources": {other: None for other in _TASKS if other != task},
        "sft": {"steps": 200, "until_pass_rate": 0.8},
        "steps": 40,
    }


def get_config(variant: Literal["", "smoke"] = "") -> ml_collections.ConfigDict:
    config = mimo_jax.default_config()
    config.model.update(architecture=_architecture(96), dtype="float32", mxfp4=True)
    config.micro_batch.update(rows=2, tokens=256)
    config.checkpoint.every = 200

    config.pretrain.update(steps=400, batch=16, length=128, eval_every=100, eval_tokens=16_384)
    config.pretrain.optimizer.update(learning_rate=3e-3, warmup=30, schedule="cosine")
    config.midtrain.update(steps=100, batch=8, length=256, rope_theta=40_000.0, eval_every=10)
    config.midtrain.eval_tokens = config.pretrain.eval_tokens
    config.midtrain.optimizer.update(learning_rate=2e-4, warmup=20, schedule="cosine")

    config.reward = "exact"
    for task, instruction in _TASKS.items():
        data = {"train": f"generated:{task}:train", "eval": f"generated:{task}:test"}
        config.sources[task] = {"data": data | {"system_prompt": instruction}}
    # To pass half takes some skill at both tasks. MOPD2 may not teach one that the student never gets right.
    config.sft.update(steps=600, batch=32, eval_every=10, until_pass_rate=0.5)
    config.sft.optimizer.update(learning_rate=1e-3, warmup=10)
    config.draft.update(steps=40, batch=32, anchors=8, text="answers")
    config.draft.model.update(kind="mtp", block=4, window=32)

    config.steps = 0  # The runs below take their other RL keys from here.
    config.rollout.update(prompts=16, group_size=8, max_prompt_tokens=64, max_new_tokens=12, max_rounds=2)
    config.optimizer.update(learning_rate=2e-4, schedule="linear")
    config.eval.every = 20
    config.mopd.update(prompts=64, eval_every=50)
    config.mopd.optimizer.update(learning_rate=3e-4, warmup=10, schedule="linear")
    config.distill.update(batch=32, eval_every=100)
    config.distill.optimizer.update(learning_rate=2e-3, warmup=10, schedule="cosine")

    for task in _TASKS:
        config.then[task] = _specialist(task)
    teachers = {task: {"teacher": {"model": f"run:{task}"}} for task in _TASKS}
    config.then.merged = {"sources": teachers, "mopd": {"steps": 300}}
    small = {"source": None, "architecture": _architecture(64), "tokenizer": "run:main"}
    teacher = {"model": "run:merged", "tasks": 4096}
    config.then.small = {"model": small, "teacher": teacher, "distill": {"steps": 800}}

    if variant == "smoke":
        for section in (config.pretrain, config.midtrain, config.sft, config.draft):
            section.steps = 2
        config.sft.update(eval_every=0, until_pass_rate=None)
        for task in _TASKS:
            config.then[task].update(steps=2, sft={"steps": 0})
        config.then.merged.mopd.steps = config.then.small.distill.steps = 2
        config.then.small.teacher.update(tasks=256, keep="all")
        config.rollout.filter = "none"  # An untrained model passes nothing.
        config.eval.limit = 16
    return config
