"""The arms of `grpo_step`. Each imports only its own framework, so that its memory is its own."""

import dataclasses
import functools
import json
import resource
import socket
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness

PROMPTS, GROUP_SIZE, NEW_TOKENS, TOP_P, LEARNING_RATE = 4, 8, 64, 0.97, 1e-6
LORA_RANK = 16
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclasses.dataclass(frozen=True)
class Job:
    model: str  # A folder.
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


def run_ours(
    job: Job, folder: Path, optimizer: str, lora_rank: int = 0, dtype: str | None = None
) -> dict[str, Any]:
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
        **({"model.dtype": dtype} if dtype else {}),
        "model.lora.rank": lora_rank,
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
    peak = (
        jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9 if harness.on_gpu() else peak_memory_gb()
    )
    if not compilations:
        raise RuntimeError(f"JAX no longer reports {_COMPILE_EVENT}, so recompilation would go unseen")
    steps = [
        {
            "seconds": row["seconds"],
            "generation_seconds": row["time/rollout"],
            "completion_tokens": row["completions/mean_length"] * PROMPTS * GROUP_SIZE,
            "grad_norm": row["grad_norm"],
            "logprob_gap": row["logprob_gap"],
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
        "dtype": json.loads((workdir / "config.json").read_text())["config"]["model"]["dtype"],
        "compile_seconds": sum(seconds for done, seconds in compilations if done == 0),
        "compilations_after_first_step": sum(0 < done < job.steps for done, _ in compilations),
    }


def run_trl(job: Job, folder: Path, batch: int, autocast: bool = True) -> dict[str, Any]:
    """`GRPOTrainer`. A step runs from its generation to the end of its update."""
    import datasets
    import torch
    import transformers
    import trl

    steps: list[dict[str, Any]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append({})
            self.start = harness.torch_clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = harness.torch_clock() - self.start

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
        use_cpu=not harness.on_gpu(),
        bf16=autocast,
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
        "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9 if harness.on_gpu() else peak_memory_gb(),
    }


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. Tunix brings the clients of several cloud services, and needs none of them."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        raise RuntimeError(f"this arm must stay off the network, but called {event}")


def run_tunix(job: Job, folder: Path) -> dict[str, Any]:
    """`GRPOLearner` with the vanilla rollout, in float32: its Llama has no mixed precision.

    All rollouts are one batch, and the gradient is taken a group at a time.
    """
    sys.addaudithook(refuse_network)
    import jax
    import numpy as np
    import optax
    import transformers
    import tunix
    from flax import nnx
    from tunix.models.llama3 import model as llama
    from tunix.models.llama3 import params

    steps: list[dict[str, Any]] = []

    class Cluster(tunix.RLCluster):
        def generate(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            output = super().generate(*args, **kwargs)
            steps[-1].update(
                generation_seconds=time.perf_counter() - start,
                # Tunix drops the stop token, which the other arms count.
                completion_tokens=sum(min(len(tokens) + 1, NEW_TOKENS) for tokens in output.tokens),
                prompts=[row[row != pad].tolist() for row in output.left_padded_prompt_tokens],
            )
            return output

    class Learner(tunix.GRPOLearner):
        def _run_global_step(self, *args: Any) -> None:
            steps.append({})
            start = time.perf_counter()
            super()._run_global_step(*args)
            jax.block_until_ready(nnx.state(self.rl_cluster.actor_trainer.model))
            steps[-1]["seconds"] = time.perf_counter() - start

    def reward(completions: list[str], **_: Any) -> list[float]:
        return checksum_reward([list(text.encode()) for text in completions])

    # Tunix masks every pad token, and SmolLM2's own also ends each turn of a prompt.
    tokenizer, pad = transformers.AutoTokenizer.from_pretrained(job.model), 0
    tokenizer.pad_token_id = pad
    texts = tokenizer.apply_chat_template(job.chats, add_generation_prompt=True, tokenize=False)
    longest = max(len(tokenizer.encode(text)) for text in texts)  # One shape, so one compilation.

    hf = transformers.AutoConfig.from_pretrained(job.model)
    sizes = llama.ModelConfig(
        num_layers=hf.num_hidden_layers,
        vocab_size=hf.vocab_size,
        embed_dim=hf.hidden_size,
        hidden_dim=hf.intermediate_size,
        num_heads=hf.num_attention_heads,
        head_dim=hf.head_dim,
        num_kv_heads=hf.num_key_value_heads,
        rope_theta=hf.rope_parameters["rope_theta"],
        norm_eps=hf.rms_norm_eps,
        weight_tying=hf.tie_word_embeddings,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(tunix.Role, mesh),
        rollout_engine="vanilla",
        # With no `metrics_logging_options`, it logs to memory alone.
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.chain(
                optax.clip_by_global_norm(1.0), optax.adamw(LEARNING_RATE, weight_decay=0.0)
            ),
            max_steps=job.steps,
            eval_every_n_steps=job.steps + 1,
            mini_batch_size=PROMPTS,
            train_micro_batch_size=1,
            rollout_micro_batch_size=PROMPTS,
        ),
        rollout_config=tunix.RolloutConfig(
            max_tokens_to_generate=NEW_TOKENS,
            max_prompt_length=longest,
            kv_cache_size=longest + NEW_TOKENS,
            temperature=1.0,
            top_p=TOP_P,
            seed=job.seed,
        ),
    )
    model = params.create_model_from_safe_tensors(job.model, sizes, mesh, jax.numpy.float32)
    cluster = Cluster(actor=model, tokenizer=tokenizer, cluster_config=config)
    learner = Learner(cluster, tunix.GRPOConfig(num_generations=GROUP_SIZE, beta=0.0), reward)
    learner.train({"prompts": np.array(texts[i : i + PROMPTS])} for i in range(0, len(texts), PROMPTS))
    norms = cluster.actor_trainer.metrics_logger.get_metric_history("actor", "grad_norm", "train")
    return {
        "steps": [step | {"grad_norm": float(norm)} for step, norm in zip(steps, norms, strict=True)],
        "peak_memory_gb": peak_memory_gb(),
        "version": tunix.__version__,
    }


@dataclasses.dataclass(frozen=True)
class Arm:
    run: Callable[[Job, Path], dict[str, Any]]
    peer: str | None = None
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


_TRL = harness.KEEP_FREED_MEMORY
# XLA's threads would each take an arena, which keeps no large block.
_TUNIX = _TRL | harness.HUGE_PAGES | {"MALLOC_ARENA_MAX": "1", "HF_HUB_OFFLINE": "1", "NO_GCE_CHECK": "true"}
ARMS = {
    "adamw": Arm(functools.partial(run_ours, optimizer="adamw")),
    "adamw_bfloat16": Arm(functools.partial(run_ours, optimizer="adamw", dtype="bfloat16")),
    "adamw_float32": Arm(functools.partial(run_ours, optimizer="adamw", dtype="float32")),
    "muown": Arm(functools.partial(run_ours, optimizer="muown")),
    "lora": Arm(functools.partial(run_ours, optimizer="adamw", lora_rank=LORA_RANK)),
    "trl": Arm(functools.partial(run_trl, batch=4), "trl", _TRL),
    # Without bfloat16 instructions, a processor may be faster without autocast.
    "trl_float32": Arm(functools.partial(run_trl, batch=4, autocast=False), "trl", _TRL),
    "trl_8x4": Arm(functools.partial(run_trl, batch=8), "trl", _TRL | harness.HUGE_PAGES),
    "trl_32x1": Arm(functools.partial(run_trl, batch=32), "trl", _TRL),
    "tunix": Arm(run_tunix, "tunix", _TUNIX),
}


if __name__ == "__main__":
    harness.arm_main(lambda name, fields, folder: ARMS[name].run(Job(**fields), folder))
