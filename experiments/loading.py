"""The memory that loading and exporting a checkpoint in MiMo-V2.6's layout take, beyond the weights.

The checkpoint has Flash's widths and vocabulary, three layers, no encoders, random values, and as many
experts as bring it to --gigabytes. Each arm is a process of its own, and reports its peak resident memory,
which includes Python, JAX and any mapped pages of files. It needs Linux; at 4 GB, 15 GB of memory and 8 GB of
disk.
"""

import argparse
import tempfile
from typing import Any

from experiments import harness
from experiments.loading_arms import Job

ARMS = {
    "masters": "Float32 masters, as training loads them",
    "bfloat16": "Compute weights, as `score --dtype=bfloat16` loads them",
    "export": "`export`, which keeps no weights",
}


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, flags.gigabytes)
        results = {
            name: harness.run_arm("experiments.loading_arms", name, job, {})
            for name in ("write", *flags.arms)
        }
    return {"checkpoint": results.pop("write"), "arms": results}


def show(result: dict[str, Any]) -> str:
    keys = ("weights_gb", "peak_gb", "beyond_weights_gb")
    rows = [[ARMS[name], *(f"{arm[key]:.2f}" for key in keys)] for name, arm in result["arms"].items()]
    title = f"A checkpoint of {result['checkpoint']['gigabytes']:.2f} GB"
    return harness.table([title, "Weights, GB", "Peak, GB", "Beyond the weights, GB"], rows)


if __name__ == "__main__":
    parser = harness.make_parser("loading", __doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=4.0, help="The checkpoint's size, from 3.3. Default: 4"
    )
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    harness.run(parser, measure, show)
