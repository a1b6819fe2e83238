"""How much of a device's memory each phase of a step needs, and what to change when that is too much."""

import dataclasses
import functools
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mimo_jax.chips import GIB
from mimo_jax.device_memory import device_capacity
from mimo_jax.errors import UserError
from mimo_jax.model.execution import Execution
from mimo_jax.progress import say
from mimo_jax.training.planning.advice import advise
from mimo_jax.training.planning.listings import Listing, compile_to_read
from mimo_jax.training.planning.phases import Phase, phases
from mimo_jax.training.programs import Programs
from mimo_jax.training.update import HOST


@dataclasses.dataclass
class Usage:
    """One phase on one device.

    Attributes:
      bytes: By kind of array, with "temporaries" and "code" once the program is compiled.
      host_bytes: The device's share of what lies in its host's memory.
      refusal: The compiler's words, if it ran out of memory.
    """

    name: str
    bytes: dict[str, int]
    host_bytes: int
    compiled: Listing | None = None
    seconds: float = 0.0
    refusal: str | None = None

    @property
    def total(self) -> int:
        return sum(self.bytes.values())


def _arrays(phase: Phase) -> Usage:
    alive = phase.beside | phase.reads
    sizes = {kind: _stored_bytes(tuple(jax.tree.leaves(tree))) for kind, tree in alive.items()}
    on_device = {kind: size for kind, (size, _) in sizes.items() if size}
    return Usage(phase.name, on_device, sum(size for _, size in sizes.values()))


def measure(step: Sequence[Phase], capacity: int, for_plan: bool = False) -> list[Usage]:
    """Compiles every phase, unless the arrays alone already overflow `capacity`.

    `for_plan`, it names each program as it goes, and keeps its text.
    """
    usages = [_arrays(phase) for phase in step]
    if any(usage.total > capacity for usage in usages):
        return usages
    for phase, usage in zip(step, usages, strict=True):
        if for_plan:
            say(f"Compiling {phase.name}")
        _compile(phase, usage, for_plan)
    code = sum(usage.compiled.memory["generated_code_size_in_bytes"] for usage in usages if usage.compiled)
    for usage in usages:
        usage.bytes["code"] = code  # Every program stays loaded.
    return usages


def worst(usages: Sequence[Usage]) -> Usage:
    return max(usages, key=lambda usage: (usage.refusal is not None, usage.total))


def fits(usages: Sequence[Usage], capacity: int) -> bool:
    return all(usage.refusal is None and usage.total <= capacity for usage in usages)


def check_arrays(programs: Programs) -> None:
    """Refuses a stage whose trainer's arrays alone overflow the attached devices. It compiles nothing."""
    if capacity := _capacity(programs):
        usages = {phase.name: _arrays(phase) for phase in phases(programs, "train")}
        usages["accumulate"].bytes["temporaries"] = least_activations(programs)
        _require_fit(programs, [*usages.values()], capacity)


def least_activations(programs: Programs) -> int:
    """The bytes that a device surely keeps for the backward pass. The compiler's count is a few times this.

    They are each layer's input and, unless it is all computed again, its queries and dense SwiGLU's gates.
    """
    if not programs.stage.trains_backbone:
        return 0
    model, shape = programs.model, programs.shape
    values = model.width * len(model.layers)  # For each token.
    for kind in model.attention_kinds if programs.config.model.remat != "full" else ():
        attention, gates = model.attention(kind), 2 * model.ffn_width if kind.endswith("dense") else 0
        values += len(model.depths(kind)) * (attention.heads * attention.qk_dim + gates)
    itemsize = jnp.dtype(programs.config.model.precision.dtype).itemsize
    return shape.rows * shape.tokens * values * itemsize // programs.mesh.size


def check_memory(programs: Programs, samples: bool = True) -> None:
    """Refuses a stage whose step does not fit the attached devices. Its calls reuse what this compiles."""
    if capacity := _capacity(programs):
        _require_fit(programs, measure(phases(programs, None if samples else "train"), capacity), capacity)


def _require_fit(programs: Programs, usages: Sequence[Usage], capacity: int) -> None:
    if not fits(usages, capacity):
        peak = worst(usages)
        remedies = "; ".join(advise(programs, peak.name, peak.bytes, peak.refusal))
        need = f"needs at least {peak.total / GIB:.2f} GiB of the {capacity / GIB:.2f} on a device"
        if peak.total <= capacity:
            need = f"is refused by the compiler ({peak.refusal})"
        raise UserError(
            f"the {programs.stage_name} step does not fit: {peak.name} {need}. {remedies}."
            " memory.check=false runs it regardless"
        )


def _compile(phase: Phase, usage: Usage, with_text: bool) -> None:
    start, made = time.perf_counter(), usage.bytes.get(phase.makes or "", 0)
    listing = compile_to_read(phase.lower(), _mesh(phase.reads).devices.ravel(), with_text)
    if listing.refusal:
        usage.refusal = listing.refusal.partition("\n")[0]
        arrays = made + sum(usage.bytes.get(kind, 0) for kind in phase.reads)
        usage.bytes["temporaries"] = max(_refused_bytes(usage.refusal) - arrays, 0)
    else:
        usage.compiled, sizes = listing, listing.memory
        results = sizes["output_size_in_bytes"] - sizes["alias_size_in_bytes"] - made
        usage.bytes["temporaries"] = sizes["temp_size_in_bytes"] + max(results, 0)
        usage.host_bytes += sizes["host_temp_size_in_bytes"]
    usage.seconds = time.perf_counter() - start


def _refused_bytes(refusal: str) -> int:
    """What the compiler says the program needs, with its arguments and results; 0 if it does not say."""
    wanted = re.search(r"HBM.*?\(([\d.]+)([MGT])\)", refusal)
    return int(float(wanted[1]) * 1024 ** (2 + "MGT".index(wanted[2]))) if wanted else 0


def _mesh(arrays: Any) -> Any:
    return jax.tree.leaves(arrays)[0].sharding.mesh


def shard_bytes(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


@functools.lru_cache(maxsize=16)
def _stored_bytes(arrays: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[int, int]:
    """The bytes that the arrays take on one device, and in its host's memory."""
    on_device = [x for x in arrays if x.sharding.memory_kind != HOST]
    size, in_host = sum(map(shard_bytes, on_device)), sum(map(shard_bytes, arrays))
    if not (on_device and Execution(mesh := _mesh(on_device)).tuning.pads_arrays):
        return size, in_host - size
    # The compiler tells how much padding there is, for a program that only takes the arrays.
    taking = compile_to_read(jax.jit(lambda _: None, keep_unused=True).lower(on_device), mesh.devices.ravel())
    return taking.memory.get("argument_size_in_bytes", size), in_host - size


def _capacity(programs: Programs) -> int | None:
    return device_capacity(programs.mesh) if programs.config.memory.check else None
