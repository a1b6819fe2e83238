"""Reads the Pallas kernels out of a program that is lowered for a TPU, and checks their memory.

Lowering accepts a block of any size. The figures here come from the Mosaic module that the TPU compiler would
be given. They leave out a kernel's intermediate values, so a kernel that passes may still fail to compile.
"""

import base64
import dataclasses
import json
import math
import re

from jax.experimental.pallas import tpu as pltpu
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.mosaic.python import tpu as tpu_dialect

MIB = 2**20
# The VMEM that the TPU compiler allows a kernel that sets no `vmem_limit_bytes`.
_DEFAULT_LIMITS = {"v5e": 16 * MIB, "v5p": 16 * MIB, "v6e": 32 * MIB, "tpu7x": 32 * MIB}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One `pallas_call`. Its memory is in bytes: two buffers for each block, and one for all else."""

    name: str
    grid: tuple[int, ...]  # An axis that is sized at run time is negative.
    vmem: int
    smem: int
    vmem_limit: int | None


def kernels(lowered):
    """The kernels of a `jax.stages.Lowered`."""
    return [
        _read(call, function.attributes["sym_name"].value)
        for function in lowered.compiler_ir().body.operations
        for call in _operations(function, "stablehlo.custom_call")
        if call.attributes["call_target_name"].value == "tpu_custom_call"
    ]


def check_memory(kernel, chip):
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip.removeprefix("tpu")), 1)
    limit = kernel.vmem_limit or _DEFAULT_LIMITS[chip]
    for what, needed, available in (
        ("asks for a VMEM limit of", limit, info.vmem_capacity_bytes),
        ("has blocks and scratch in VMEM of", kernel.vmem, limit),
        ("has tables in SMEM of", kernel.smem, info.smem_capacity_bytes),
    ):
        assert needed <= available, (
            f"{kernel.name} {what} {needed / MIB:.1f} MiB, and may have {available / MIB:.0f} on {chip}"
        )


def _operations(root, name):
    found = []

    def visit(operation):
        if operation.name.endswith(name):
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def _read(call, caller):
    name = call.attributes["kernel_name"].value
    if name == "kernel":  # Megablox names none of its kernels, but each is in a jitted function.
        name = re.sub(r"_\d+$", "", caller)
    config = json.loads(call.attributes["backend_config"].value)
    context = mlir.make_ir_context()
    tpu_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]), context)
    main = module.body.operations[0]

    # The arguments are the grid's indices, the prefetched scalars, the blocks and the scratch.
    grid = tuple(main.attributes["iteration_bounds"]) if "iteration_bounds" in main.attributes else ()
    arguments = list(main.regions[0].blocks[0].arguments)[len(grid) :]
    scalars, scratch = (main.attributes[key].value for key in ("scalar_prefetch", "scratch_operands"))
    blocks = arguments[scalars : len(arguments) - scratch]
    scoped = [operation.result for operation in _operations(main, "memref.alloca")]  # From `pl.run_scoped`.
    buffers = [value.type for value in (*arguments, *blocks, *scoped)]
    vmem = sum(_tiled_bytes(x) for x in buffers if "<vmem>" in str(x.memory_space))
    smem = sum(math.prod(x.shape) * _bits(x) // 8 for x in buffers if "<smem>" in str(x.memory_space))
    limit = next((each["size"] for each in config.get("scoped_memory_configs", ())), None)
    return Kernel(name, grid, vmem, smem, limit)


def _bits(buffer):
    return buffer.element_type.width


def _tiled_bytes(buffer):
    """VMEM pads the last two axes to whole tiles of 8 × 128 words. Narrow types share a word along rows."""
    *leading, rows, columns = (1, 1, *buffer.shape)
    tiles = math.ceil(rows * _bits(buffer) / (8 * 32)) * math.ceil(columns / 128)
    return math.prod(leading) * tiles * 8 * 128 * 4
