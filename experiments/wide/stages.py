"""The arms that train: three steps of one stage on the little model, and the machine's matmul rate."""

import functools
import time
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import grpo_arms
from experiments.wide import inputs
from experiments.wide.jobs import Done, Job, command

_STEPS = 3
# A stage's forward passes for each trained token, beside the training's own: the sampler's, the teacher's.
_FURTHER_PASSES = {"rl": 1, "mopd": 2}


def config_of(stage: str, job: Job) -> dict[str, Any]:
    """Both sizes have the same shapes of micro-batches, so they run the same programs."""
    lessons, batch, model = job.input(inputs.lessons), job.size(4, 64), inputs.little_model()
    teacher = {"model": str(job.input(inputs.little_run) / "run"), "tasks": job.size(32, 512), "keep": "all"}
    tasks = {
        "data": {"train": str(lessons / "rows.jsonl")},
        "reward": grpo_arms.checksum_reward,
    }
    windows = {"steps": _STEPS, "batch": batch // 2, "length": 128, "eval_tokens": 256, "mtp_weight": 0}
    steps = {"steps": _STEPS, "batch": batch}
    if stage in ("audio_tokenizer", "omni"):
        encoders = mimo_jax.read_config("omni").model.architecture.to_dict()
        vision = {"vision": encoders["vision"] | {"layers": ("global",)}}
        model["architecture"] |= vision if stage == "omni" else {"audio": encoders["audio"]}
    if stage in ("pretrain", "omni", "midtrain"):  # These train a tokenizer on their text.
        model = {"architecture": model["architecture"] | {"vocab_size": 512}}
    own = {
        "audio_tokenizer": {"audio_tokenizer": steps | {"sounds": [str(lessons / "sounds")], "length": 128}},
        "pretrain": {"pretrain": windows | {"text": [str(lessons / "text.txt")]}},
        "omni": {"omni": windows | {"text": [str(lessons / "captions.jsonl")]}},
        "midtrain": {"midtrain": windows | {"text": [str(lessons / "text.txt")]}},
        "sft": tasks | {"sft": steps},
        "distill": tasks | {"distill": steps, "teacher": teacher},
        "draft": tasks | {"draft": steps | {"anchors": 8, "model": {"layers": 1, "block": 4, "taps": 2}}},
        "rl": tasks | {"steps": _STEPS},
        "mopd": tasks | {"mopd": {"steps": _STEPS, "prompts": batch}, "teacher": {"model": teacher["model"]}},
    }[stage]
    rollout = {"prompts": batch // 4, "group_size": 4, "max_prompt_tokens": 64, "slots": 32}
    return {
        "seed": 1,  # The teacher's is 0.
        "steps": 0,
        "model": model,
        "micro_batch": {"rows": 2, "tokens": 512},
        "rollout": rollout | {"max_new_tokens": inputs.NEW_TOKENS},
        "log": {"peak_tflops": 1.0},  # With it, `speed/mfu` is in TFLOP/s.
    } | own


def _done(stage: str, job: Job, workdir: Path) -> Done:
    """The small run counts whole. Of the large one, the steps after the first count."""
    rows = [row for row in mimo_jax.read_metrics(workdir) if "seconds" in row]
    if [row["stage"] for row in rows if row["grad_norm"] > 0 and not row["skipped"]] != [stage] * _STEPS:
        raise RuntimeError(f"the run did not make {_STEPS} updates in the {stage} stage")

    def total(rate: str) -> float:
        return sum(row[rate] * row["time/train"] for row in rows[1:])

    seconds = job.size(None, sum(row["seconds"] for row in rows[1:]))
    if "speed/mfu" not in rows[0]:
        updates = sum(row["time/train"] for row in rows[1:])
        return Done(total("speed/train_tokens_per_second"), seconds, least_seconds=updates)
    return Done(1000 * total("speed/mfu") * (1 + _FURTHER_PASSES.get(stage, 0) / 3), seconds)


def train_call(stage: str, job: Job) -> Done:
    mimo_jax.train(config_of(stage, job), workdir := Path(job.scratch, "run"))
    return _done(stage, job, workdir)


def train_by_hand(stage: str, job: Job) -> Done:
    with mimo_jax.open_run(config_of(stage, job), workdir := Path(job.scratch, "run")) as run:
        while run.step < _STEPS:
            groups = run.advantage(run.reward(run.sample(run.config.rollout.prompts)))
            run.gradient(groups)
            run.update()
            run.publish()
            run.end_step(groups)
    return _done(stage, job, workdir)


def train_command(stage: str, job: Job) -> Done:
    file = Path(job.scratch, "config.py")
    file.write_text(
        "from experiments.wide.jobs import Job\nfrom experiments.wide.stages import config_of\n"
        f"def get_config():\n    return config_of({stage!r}, {job!r})\n"
    )
    command("train", config=file, workdir=(workdir := Path(job.scratch, "run")))
    return _done(stage, job, workdir)


@functools.cache
def _products() -> Any:
    from experiments import utilization
    from mimo_jax import runtime

    runtime.start()
    return [work for name, work in utilization.products(count=2).items() if not name.startswith("torch")]


def matmul(job: Job) -> Done:
    """The best of XLA's products and our kernel's. The first call compiles them."""
    timed = []
    for run, flops in _products():
        start = time.perf_counter()
        run()
        timed.append(Done(flops / 1e9, time.perf_counter() - start))
    return min(timed, key=lambda done: done.seconds)
