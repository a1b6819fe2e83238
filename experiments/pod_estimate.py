"""Estimates a pod config's memory without libtpu, by compiling its step for as many virtual CPU devices.

The arrays are those that a TPU would hold, without its padding. The temporaries are the CPU compiler's, and a
TPU's will differ: only `plan` says whether a config fits.
"""

import argparse
from typing import Any

import jax

from experiments import harness
from mimo_jax.chips import GIB
from mimo_jax.config.files import load_config
from mimo_jax.training.planning import memory
from mimo_jax.training.planning.phases import phases
from mimo_jax.training.planning.plan import model_in_rl, read_source
from mimo_jax.training.programs import Programs


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", flags.devices)
    config = load_config(flags.config)
    programs = Programs(config, *model_in_rl(config, read_source(config)), config.trainer_mesh(), "rl")
    usages = memory.measure(phases(programs, media=True), capacity=1 << 60)
    return {
        "config": flags.config,
        "devices": flags.devices,
        "row_tokens": programs.shape.tokens,
        "memory_gib": {u.name: {kind: size / GIB for kind, size in u.bytes.items()} for u in usages},
    }


def table(result: dict[str, Any]) -> str:
    rows = []
    for phase, sizes in result["memory_gib"].items():
        total, temporaries = sum(sizes.values()), sizes["temporaries"]
        rows.append([phase, *(f"{size:.1f}" for size in (total - temporaries, temporaries, total))])
    return harness.table(["Phase", "Arrays, GiB", "A CPU's temporaries", "Sum"], rows)


if __name__ == "__main__":
    parser = harness.make_parser("pod_estimate", __doc__)
    parser.add_argument("--config", default="distill_9b")
    parser.add_argument("--devices", type=harness.count, default=32)
    harness.run(parser, measure, table)
