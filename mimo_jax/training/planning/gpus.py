"""NVIDIA GPUs that are not there, which XLA's GPU compiler can compile for."""

import dataclasses
from typing import Any

import jax
from jax.experimental import topologies
from jaxlib import xla_client

from mimo_jax import runtime
from mimo_jax.errors import UserError

_PER_HOST = 8
_MOST = 16384


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What the compiler is told of a GPU. Sizes are in bytes."""

    kind: str  # The driver's name for it, and a key of `chips.py`.
    capability: int  # CUDA's major version.
    cores: int
    units_per_core: int
    clock_ghz: float
    memory: int
    bandwidth: int
    l2_cache: int
    shared_memory: int  # Of one core.

    @property
    def description(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        return f"""
            platform_name: "CUDA" device_description_str: "{self.kind}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{
                    major: {self.capability}
                    feature_extension: {"ACCELERATED_FEATURES" if self.capability > 8 else "NONE"}
                }}
                core_count: {self.cores} fpus_per_core: {self.units_per_core} clock_rate_ghz: {self.clock_ghz}
                device_memory_size: {self.memory} memory_bandwidth: {self.bandwidth}
                l2_cache_size: {self.l2_cache} shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block: 49152 shared_memory_per_block_optin: {self.shared_memory - 1024}
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
                thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            }}"""


# The SXM boards, with the figures of OpenXLA's xla/backends/gpu/target_config/specs/.
GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 85100068864, 2039040000000, 41943040, 167936),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 84942979072, 3352320000000, 52428800, 233472),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 1.98, 151397597184, 4800000000000, 52428800, 233472),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.965, 191502876672, 7672320000000, 132644864, 233472),
}


def gpu_devices(name: str, count: int) -> list[Any]:
    """`count` GPUs of the kind `GPUS[name]`, in hosts of eight."""
    if count > _MOST or (count > _PER_HOST and count % _PER_HOST):
        raise UserError(
            f"{name}:{count} is not a number of whole hosts; give up to {_PER_HOST} GPUs, or a multiple of"
            f" {_PER_HOST} up to {_MOST}"
        )
    if not runtime.has_cuda_plugin():
        raise UserError(
            "plan needs XLA's GPU compiler, which runs on Linux: pip install 'mimo-jax[plan-cuda]'"
        )
    jax.devices()  # JAX loads its plugins at the first such call.
    # Each host is a partition, which is XLA's word for the GPUs that NVLink joins.
    layout = f"{max(count // _PER_HOST, 1)}x1x{min(count, _PER_HOST)}"
    target = GPUS[name].description
    try:
        return list(
            topologies.get_topology_desc(platform="cuda", target_config=target, topology=layout).devices
        )
    except NotImplementedError as error:  # Beside a real GPU, the plugin loads only if it could run there.
        raise UserError(
            "JAX's CUDA plugin cannot use this machine's GPU, for the reason above. To plan without it, set"
            " JAX_PLATFORMS=cpu; to run on it, pip install 'mimo-jax[cuda]'"
        ) from error


def usable_memory(kind: str) -> int | None:
    """The bytes that JAX would take of a GPU of this kind; None if it is not one of `GPUS`."""
    share: Any = xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction", 0.75)
    return next((int(gpu.memory * share) for gpu in GPUS.values() if gpu.kind == kind), None)
