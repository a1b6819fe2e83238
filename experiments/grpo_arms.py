"""The arms of `grpo_step`. Each imports only its own framework, so that its memory is its own."""

import dataclasses
import functools
import json
import resource
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness

PROMPTS, GROUP_SIZE, NEW_TOKENS, TOP_P, LEARNING_RATE = 4, 8, 64, 0.97, 1e-6
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    data: str
    steps: int
    seed: int
    chats: list[Any]  # The prompts of all steps, in the order in which mimo-jax takes them from `data`.


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Varies within every group, but teaches nothing: the arms' completions stay alike in length."""
    return [zlib.crc32(json.dumps(ids).encode()) / 2**32 for ids in completion_ids]


def peak_memory_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def run_ours(job: Job, folder: Path, optimizer: str) -> dict[str, Any]:
    """`mimo-jax train --config=grpo`. The peak memory includes the last checkpoint's save."""
    import jax.monitoring

    workdir, compilations = folder / "run", []

    def record(event: str, seconds: float, **_: Any) -> None:
        if event == _COMPILE_EVENT:
            compilations.append((len(mimo_jax.read_metrics(workdir)), seconds))  # With the steps done.

    jax.monitoring.register_event_duration_secs_listener(record)
    overrides = {
        "seed": job.seed,
        "steps": job.steps,
        "model.source": job.model,
        "model.dtype": "bfloat16",
        "data.train": job.data,
        "data.prompt_format": "chat",
        "reward": checksum_reward,
        "rollout.prompts": PROMPTS,
        "rollout.group_size": GROUP_SIZE,
        "rollout.max_new_tokens": NEW_TOKENS,
        "rollout.temperature": 1.0,
        "rollout.top_p": TOP_P,
        "rollout.filter": "none",
        "optimizer.name": optimizer,
        "optimizer.learning_rate": LEARNING_RATE,
        "checkpoint.every": 0,
    }
    rows = mimo_jax.train(mimo_jax.load_config("grpo", overrides), workdir)
    peak = peak_memory_gb()
    if not compilations:
        raise RuntimeError(f"JAX no longer reports {_COMPILE_EVENT}, so recompilation would go unseen")
    steps = [
        {
            "seconds": row["seconds"],
            "generation_seconds": row["time/rollout"],
            "completion_tokens": row["completions/mean_length"] * PROMPTS * GROUP_SIZE,
            "grad_norm": row["grad_norm"],
            "prompts": [
                sequence.contexts[0].segments[0].tokens.tolist()
                for sample in mimo_jax.read_rollouts(workdir, row["step"])
                for sequence in sample.sequences
            ],
        }
        for row in rows
    ]
    return {
        "steps": steps,
        "peak_memory_gb": peak,
        "compile_seconds": sum(seconds for done, seconds in compilations if done == 0),
        "compilations_after_first_step": sum(0 < done < job.steps for done, _ in compilations),
    }


def run_trl(job: Job, folder: Path, batch: int) -> dict[str, Any]:
    """`GRPOTrainer`. A step runs from its generation to the end of its update."""
    import datasets
    import torch
    import transformers
    import trl

    steps: list[dict[str, Any]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append({})
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = time.perf_counter() - self.start

    class Trainer(trl.GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            start = time.perf_counter()
            outputs = super()._generate(prompts)
            prompt_ids, completion_ids = outputs[:2]
            steps[-1].update(
                generation_seconds=time.perf_counter() - start,
                completion_tokens=sum(map(len, completion_ids)),
                prompts=prompt_ids,
            )
            return outputs

    torch.set_num_threads(harness.cores())  # As many as XLA takes.
    config = trl.GRPOConfig(
        output_dir=str(folder / "run"),
        seed=job.seed,
        max_steps=job.steps,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // batch,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        temperature=1.0,
        top_p=TOP_P,
        beta=0.0,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data = datasets.Dataset.from_list([{"prompt": chat} for chat in job.chats])
    trainer = Trainer(job.model, checksum_reward, config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    return {
        "steps": [step | {"grad_norm": norm} for step, norm in zip(steps, norms, strict=True)],
        "peak_memory_gb": peak_memory_gb(),
    }


@dataclasses.dataclass(frozen=True)
class Arm:
    run: Callable[[Job, Path], dict[str, Any]]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


# glibc keeps freed memory for reuse, as mimo-jax has it do by itself.
_TRL = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "HF_HUB_DISABLE_TELEMETRY": "1"}
ARMS = {
    "adamw": Arm(functools.partial(run_ours, optimizer="adamw")),
    "muown": Arm(functools.partial(run_ours, optimizer="muown")),
    "trl": Arm(functools.partial(run_trl, batch=4), _TRL),
    # With huge pages too.
    "trl_8x4": Arm(functools.partial(run_trl, batch=8), _TRL | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}),
}


def main(name: str, folder: Path) -> None:
    job = Job(**json.loads((folder / "job.json").read_text()))
    (folder / "outcome.json").write_text(json.dumps(ARMS[name].run(job, folder)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
