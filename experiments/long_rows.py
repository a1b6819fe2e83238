"""The memory and the speed of the RL trainer on one GPU, with a long row in each micro-batch.

The memory is compiled, not run, and needs only the extra plan-cuda. With JAX_PLATFORMS=cuda the first
length is also timed, on random weights and tokens.
"""

import argparse
import dataclasses
import time
from typing import Any

import numpy as np

import mimo_jax
from experiments import harness

_CANDIDATES = 8  # In each token's set.


def config_for(name: str, tokens: int) -> Any:
    """The config with rows of `tokens`, and with contexts as long as the row and the model allow."""
    config = mimo_jax.load_config(name)
    context = min(tokens, config.model.architecture.max_positions)
    config = config.changed("model", source=None).changed("micro_batch", tokens=tokens, rows=1)
    return config.changed("rollout", max_new_tokens=context - config.rollout.max_prompt_tokens)


def compiled(config: Any, topology: str) -> dict[str, Any]:
    plan = mimo_jax.plan(config, topology, "train")
    return {key: plan[key] for key in ("memory_per_chip_gib", "peak_phase", "memory_gib", "kernels")}


def full_context(programs: Any, rng: np.random.Generator) -> Any:
    """An example at the config's limits. Its tokens and candidates follow Zipf's law, as those of text do."""
    from mimo_jax.rl.types import CandidateSets

    like, rollout = programs.goal.example, programs.config.rollout
    prompt, new = rollout.max_prompt_tokens, rollout.max_new_tokens
    firsts = rng.zipf(1.2, prompt + new) % (programs.model.vocab_size - _CANDIDATES)
    sets = (firsts[:, None] + np.arange(_CANDIDATES)).astype(np.int32)
    values = {name: np.ones(new, x.dtype) for name, x in like.values.items()}
    values |= {
        "targets": sets[prompt:, 0],
        "sampler_logprobs": np.full(new, -np.log(_CANDIDATES), np.float32),
    }
    candidates = like.candidates and CandidateSets.from_sizes(
        sets[prompt:].ravel(), np.full(new, _CANDIDATES)
    )
    index = np.arange(prompt - 1, prompt + new - 1)
    return dataclasses.replace(
        like, tokens=sets[:-1, 0], index=index, values=values, routes=None, candidates=candidates
    )


def timed(config: Any, rows: int, repeats: int) -> dict[str, Any]:
    """Whole updates: publishing the weights, the gradient of `rows` micro-batches, and the optimizer."""
    import jax

    from mimo_jax import runtime
    from mimo_jax.data.packing import pack
    from mimo_jax.mesh import make_mesh
    from mimo_jax.model.backbone import init_params
    from mimo_jax.model.parameters import publish
    from mimo_jax.sampling.state import Weights
    from mimo_jax.training.programs import Programs
    from mimo_jax.training.update import TrainState

    runtime.start()
    device, model, rng = jax.devices()[0], config.model.architecture, np.random.default_rng(0)
    programs = Programs(config, model, (0,), None, make_mesh(devices=[device]), "rl")
    trainer, examples = programs.trainer, [full_context(programs, rng) for _ in range(rows)]
    batches, tokens = list(pack(examples, programs.shape)), sum(len(x.tokens) for x in examples)
    layouts = jax.tree.map(lambda x: x.sharding, programs.masters.backbone)
    masters = jax.device_put(init_params(model, jax.random.key(0)), layouts)
    state, rates = TrainState(masters, trainer.init_optimizer(masters)), []
    for _ in range(1 + repeats):  # The first one compiles.
        start = time.perf_counter()
        weights = publish(state.masters, programs.precision("backbone"), programs.execution)
        grads, _ = trainer.gradient(weights, programs.fixed(Weights(weights, None)), batches)
        del weights
        state, outcome = jax.block_until_ready(trainer.apply(state, grads))
        del grads
        rates.append(tokens / (time.perf_counter() - start))
        if not 0 < outcome["grad_norm"] < np.inf:
            raise mimo_jax.UserError(
                f"the gradient's norm is {outcome['grad_norm']}, so the time means nothing"
            )
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return {
        "device": device.device_kind,
        "tokens_in_update": tokens,
        "tokens_per_second": harness.spread(rates[1:]),
        "peak_gib": peak and peak / 2**30,
    }


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    configs = {str(tokens): config_for(flags.config, tokens) for tokens in flags.tokens}
    run = timed(configs[str(flags.tokens[0])], flags.rows, flags.repeats) if harness.on_gpu() else None
    memory = {tokens: compiled(config, flags.topology) for tokens, config in configs.items()}
    return {"config": flags.config, "topology": flags.topology, "compiled": memory, "run": run}


def show(result: dict[str, Any]) -> str:
    peaks = {tokens: plan["memory_gib"][plan["peak_phase"]] for tokens, plan in result["compiled"].items()}
    kinds = dict.fromkeys(kind for peak in peaks.values() for kind in peak)
    rows = [[kind, *(f"{peak.get(kind, 0):.2f}" for peak in peaks.values())] for kind in kinds]
    rows.append(["total", *(f"{sum(peak.values()):.2f}" for peak in peaks.values())])
    speed = "Compiled, not run."
    if run := result["run"]:
        speed = f"{harness.with_range(**run['tokens_per_second'])} tokens a second on {run['device']}."
    return f"{harness.table(['GiB at the peak', *(f'{n} tokens' for n in peaks)], rows)}\n\n{speed}"


if __name__ == "__main__":
    parser = harness.make_parser("long_rows", __doc__)
    parser.add_argument("--config", default="qwen3", help="With an architecture. Default: %(default)s")
    parser.add_argument("--topology", default="h100:1", help="Default: %(default)s")
    lengths = [16384, 65536]
    parser.add_argument(
        "--tokens", nargs="+", type=harness.count, default=lengths, help="Default: %(default)s"
    )
    for name, default in {"rows": 8, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=harness.count, default=default, help="Default: %(default)s")
    harness.run(parser, measure, show)
