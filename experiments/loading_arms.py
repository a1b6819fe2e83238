"""The processes of `experiments.loading`: one writes the checkpoint, and each other loads it."""

import dataclasses
import math
import re
import runpy
import time
from pathlib import Path
from typing import Any

from experiments import harness


@dataclasses.dataclass(frozen=True)
class Job:
    folder: str
    gigabytes: float


def write_checkpoint(job: Job) -> dict[str, Any]:
    import numpy as np
    from etils import epath

    from mimo_jax.checkpoint.huggingface import released, shards, tensor_files, tensor_names
    from mimo_jax.data import model_files
    from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig

    flash = runpy.run_path(str(harness.ROOT / "configs/models/flash.py"))["get_config"]().to_dict()
    flash |= {name: AttentionConfig(**flash[name]) for name in ("global_attention", "window_attention")}
    flash |= {"layers": ("global_dense", "window_moe", "window_moe"), "vision": None, "audio": None}
    layout, rng, folder = released.LAYOUTS["v2.6"], np.random.default_rng(0), epath.Path(job.folder)
    for experts in range(flash["moe"]["top_k"], flash["moe"]["experts"] + 1):
        config = ModelConfig(**flash | {"moe": MoEConfig(**flash["moe"] | {"experts": experts})})
        bundles = shards.Encoder(config, layout, "BF16").bundles(tensor_names.tensors(config))
        headers = {name: header for bundle in bundles for name, header in bundle.headers().items()}
        if sum(header.size for header in headers.values()) >= job.gigabytes * 1e9:
            break

    def item(name: str, header: tensor_files.Header) -> shards.Item:
        # Bytes from 32 to 62 are finite and normal in every type.
        pieces = [min(1 << 25, header.size - start) for start in range(0, header.size, 1 << 25)]
        return shards.Item({name: header}, lambda: (rng.integers(32, 63, n, np.uint8) for n in pieces))

    groups = shards.split([item(name, header) for name, header in headers.items()], 2 * 10**9)
    index = shards.write(folder, {f"model_pp0_ep0_shard{n}.safetensors": x for n, x in enumerate(groups)})
    model_files.write_json(folder / tensor_files.INDEX, index)
    model_files.write_json(folder / "config.json", released.released_fields(config, layout, None))
    parameters = sum(math.prod(tensor.shape) for tensor in tensor_names.tensors(config))
    return {"gigabytes": index["metadata"]["total_size"] / 1e9, "parameters": parameters, "experts": experts}


def run_arm(name: str, fields: dict[str, Any], scratch: Path) -> dict[str, Any]:
    job = Job(**fields)
    if name == "write":
        return write_checkpoint(job)
    import jax

    import mimo_jax
    from mimo_jax import runtime
    from mimo_jax.checkpoint.sources import open_model
    from mimo_jax.mesh import make_mesh
    from mimo_jax.model.execution import Execution

    runtime.start()
    start, weights = time.perf_counter(), {}
    if name == "export":
        mimo_jax.export(job.folder, scratch / "export")
    elif name == "masters":
        weights = open_model(job.folder).masters(make_mesh())
    else:
        source = open_model(job.folder)
        weights = source.weights(source.precision("bfloat16"), Execution(make_mesh()))
    seconds, held = time.perf_counter() - start, sum(x.nbytes for x in jax.tree.leaves(weights)) / 1e9
    peak = int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    return {"weights_gb": held, "peak_gb": peak, "beyond_weights_gb": peak - held, "seconds": seconds}


if __name__ == "__main__":
    harness.arm_main(run_arm)
