"""How much of the machine's bfloat16 matmul rate a forward and backward pass reaches, and what experts cost.

The pass is the trainer's own, with cross-entropy over the whole vocabulary at every token. Only the model's
FLOPs count (mimo_jax/model/flops.py). Leave the machine otherwise idle.
"""

import argparse
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import harness, models, peers
from mimo_jax import optim, runtime
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.losses.supervised import SupervisedLoss
from mimo_jax.mesh import make_mesh
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.flops import training_flops
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.native.products import product
from mimo_jax.training.step import Trainer

_SIDE = 8192 if harness.on_gpu() else 2048  # Of the matrices that measure the machine.
_EXPERTS = (16, 128)
Work = tuple[Callable[[], Any], float]  # What to time, and its FLOPs.


def products(count: int = 16) -> dict[str, Work]:
    """XLA's, our kernel's, and on a CPU PyTorch's if it is installed. Some CPUs do best to widen first."""
    x = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE), jnp.bfloat16)

    def waited(product: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(product)
        return lambda: compiled(x, x).block_until_ready()

    ways = {"xla": waited(functools.partial(jnp.matmul, preferred_element_type=jnp.float32))}
    ways["xla_widened"] = waited(lambda a, b: a.astype(jnp.float32) @ b.astype(jnp.float32))
    if Execution().backend(x.dtype).name == "native":
        ways["kernel"] = waited(lambda a, b: product(a, b[None]))
    if jax.default_backend() == "cpu" and importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(harness.cores())
        tensor = torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16)
        if not peers.torch_emulates_bfloat16():
            ways["torch"] = lambda: tensor @ tensor
        ways["torch_widened"] = lambda: tensor.float() @ tensor.float()

    def repeated(product: Callable[[], Any]) -> None:
        for _ in range(count):
            product()

    return {name: (functools.partial(repeated, way), 2 * count * _SIDE**3) for name, way in ways.items()}


def gradient(config: ModelConfig, masters: Any, tokens: int, context: int, kernels: Any = "auto") -> Work:
    """One micro-batch: a row of `tokens`, in contexts of `context` each."""
    mesh, rng = make_mesh(devices=jax.devices()[:1]), np.random.default_rng(0)
    execution = Execution(mesh, kernels)
    loss = SupervisedLoss(Backbone(config, execution))
    trainer = Trainer(loss, masters, optim.OPTIMIZERS["adamw"], optim.OptimizerConfig(), 1, mesh)
    weights, grads = publish(masters, Precision("bfloat16"), execution), [trainer.zero_grads()]
    texts = rng.integers(config.vocab_size, size=(tokens // context, context + 1), dtype=np.int32)
    shares = np.full(context, 1 / tokens, np.float32)
    examples = [Example(x[:-1], np.arange(context), {"targets": x[1:], "weights": shares}) for x in texts]
    [batch] = map(trainer.place, pack(examples, BatchShape(1, tokens, tokens, config.vocab_size, False)))

    def run() -> None:
        grads[0], *_ = jax.block_until_ready(trainer.accumulate(weights, grads[0], None, batch))

    return run, training_flops(config, [context] * len(texts), context * len(texts))


def in_turns(works: dict[str, Work], repeats: int) -> dict[str, dict[str, Any]]:
    """Each is timed once in every round, so that a slow minute falls on all alike. Round 0 compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + repeats):
        for name, (run, _) in works.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {
        name: {
            "seconds": harness.spread(seconds[name][1:]),
            "gflops": harness.spread(flops / x / 1e9 for x in seconds[name][1:]),
        }
        for name, (_, flops) in works.items()
    }


def of_model(model: str, flags: argparse.Namespace) -> dict[str, Any]:
    source = open_model(models.folder(model, flags.cache))
    masters = source.masters(make_mesh(devices=jax.devices()[:1]))
    passes = {
        kernels: gradient(source.card.config, masters, flags.tokens, flags.context, kernels)
        for kernels in ("auto", "xla")
    }
    timed = in_turns({f"matmul_{name}": work for name, work in products().items()} | passes, flags.repeats)
    rate = max(x["gflops"]["median"] for name, x in timed.items() if name not in passes)
    for name in passes:
        timed[name]["share"] = timed[name]["gflops"]["median"] / rate
    return {"matmul_gflops": rate, **timed}


def of_experts(flags: argparse.Namespace) -> dict[str, Any]:
    """In two layers that both have experts, with next to no head, so that nothing hides their cost."""

    def work(experts: int) -> Work:
        layers = ("window_moe", "global_moe")
        config = dataclasses.replace(models.moe_config(experts), layers=layers, vocab_size=256)
        return gradient(
            config, jax.device_put(models.random_weights(config)), flags.large_batch, flags.context
        )

    passes = {str(experts): work(experts) for experts in _EXPERTS}
    return in_turns(passes, flags.repeats)


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    runtime.start()
    return {
        **{name: getattr(flags, name) for name in ("tokens", "large_batch", "context", "repeats")},
        "models": {harness.public_name(model): of_model(model, flags) for model in flags.models},
        "experts": of_experts(flags),
    }


def show(result: dict[str, Any]) -> str:
    def cells(timed: dict[str, Any]) -> list[str]:
        return [harness.with_range(**timed[key]) for key in ("seconds", "gflops")]

    passes = [
        [model, kernels, *cells(x[kernels]), f"{x['matmul_gflops']:.0f}", f"{x[kernels]['share']:.0%}"]
        for model, x in result["models"].items()
        for kernels in ("auto", "xla")
    ]
    fewest = result["experts"][str(_EXPERTS[0])]["seconds"]["median"]
    experts = [
        [n, *cells(x), f"{x['seconds']['median'] / fewest:.2f}×"] for n, x in result["experts"].items()
    ]
    return "\n\n".join(
        [
            harness.table(["Model", "model.kernels", "Seconds", "GFLOP/s", "Best matmul", "Share"], passes),
            harness.table(["Experts", "Seconds", "GFLOP/s", "Against the fewest"], experts),
        ]
    )


if __name__ == "__main__":
    parser = harness.make_parser("utilization", __doc__)
    harness.add_cache_flag(parser)
    models.add_flag(parser)
    counts = {"tokens": 2048, "large_batch": 8192, "context": 256, "repeats": 3}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=harness.count, default=default, help="Default: %(default)s")
    harness.run(parser, measure, show)
