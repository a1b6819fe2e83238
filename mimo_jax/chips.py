"""What accelerators hold and how fast they are at best, from their makers' published figures."""

import dataclasses

GIB = 2**30
# The options to compile for an absent GPU. The calls of cuDNN and cuBLAS stay in the program, but cuDNN,
# which needs a driver, is not asked to build its kernels.
WITHOUT_GPU: dict[str, str | bool] = {"xla_gpu_experimental_disable_binary_libraries": True}


@dataclasses.dataclass(frozen=True)
class Chip:
    """The figures of one JAX device. Rates are per second."""

    name: str
    memory: int  # Bytes of HBM.
    flops: float  # Dense bfloat16 matrix products.
    memory_bandwidth: float  # Bytes.
    interconnect_bandwidth: float  # Bytes sent over all links at once: half the makers' two-way figure.
    reserved: int = 0  # Bytes of HBM that the TPU compiler gives to no program.


_V5E = Chip("v5e", 16 * GIB, 197e12, 819e9, 200e9, reserved=256 << 20)
_V5P = Chip("v5p", 95 * GIB, 459e12, 2765e9, 600e9)
_V6E = Chip("v6e", 32 * GIB, 918e12, 1638e9, 400e9, reserved=779 << 20)

# From cloud.google.com/tpu/docs/{v5e,v5p,v6e,tpu7x}. A v5p device is a whole chip; a tpu7x chip is two.
_TPUS = {
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": Chip("tpu7x", 192 * GIB // 2, 2307e12 / 2, 7380e9 / 2, 600e9 / 2, reserved=1291 << 20),
}

# From NVIDIA's data sheets, without sparsity, by the name that the driver gives. The links are NVLink,
# or PCIe on the cards that plug into it.
_GPUS = {
    "NVIDIA A100-SXM4-40GB": Chip("A100", 40 * GIB, 312e12, 1555e9, 300e9),
    "NVIDIA A100-SXM4-80GB": Chip("A100", 80 * GIB, 312e12, 2039e9, 300e9),
    "NVIDIA A100-PCIE-40GB": Chip("A100 PCIe", 40 * GIB, 312e12, 1555e9, 32e9),
    "NVIDIA A100 80GB PCIe": Chip("A100 PCIe", 80 * GIB, 312e12, 1935e9, 32e9),
    "NVIDIA H100 80GB HBM3": Chip("H100", 80 * GIB, 989e12, 3350e9, 450e9),
    "NVIDIA H100 PCIe": Chip("H100 PCIe", 80 * GIB, 756e12, 2000e9, 64e9),
    "NVIDIA H100 NVL": Chip("H100 NVL", 94 * GIB, 835e12, 3900e9, 300e9),
    "NVIDIA H200": Chip("H200", 141 * GIB, 989e12, 4800e9, 450e9),
    "NVIDIA H200 NVL": Chip("H200 NVL", 141 * GIB, 835e12, 4800e9, 450e9),
    "NVIDIA B200": Chip("B200", 180 * GIB, 2250e12, 7700e9, 900e9),
}


def chip(device_kind: str) -> Chip | None:
    """The figures for a `jax.Device.device_kind`; None for a CPU, or a kind that is not listed."""
    return _TPUS.get(device_kind) or _GPUS.get(device_kind)
