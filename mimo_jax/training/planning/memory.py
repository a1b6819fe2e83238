"""How much of a device's memory each phase of a step needs, and what to change when that is too much."""

import dataclasses
import functools
import math
import os
import pathlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from mimo_jax.chips import GIB
from mimo_jax.errors import UserError
from mimo_jax.training.planning.advice import advise
from mimo_jax.training.planning.listings import Listing, compile_to_read
from mimo_jax.training.planning.phases import Phase, phases
from mimo_jax.training.programs import Programs
from mimo_jax.training.update import HOST

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
    compiled: jax.stages.Compiled | Listing | None = None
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


def measure(step: Sequence[Phase], capacity: int, say: Callable[[str], None] | None = None) -> list[Usage]:
    """Compiles every phase, unless the arrays alone already overflow `capacity`."""
    usages = [_arrays(phase) for phase in step]
    if any(usage.total > capacity for usage in usages):
        return usages
    for phase, usage in zip(step, usages, strict=True):
        if say:
            say(f"Compiling {phase.name}")
        _compile(phase, usage)
    code = sum(_analysis(usage.compiled).generated_code_size_in_bytes for usage in usages if usage.compiled)
    for usage in usages:
        usage.bytes["code"] = code  # Every program stays loaded.
    return usages


def worst(usages: Sequence[Usage]) -> Usage:
    return max(usages, key=lambda usage: (usage.refusal is not None, usage.total))


def fits(usages: Sequence[Usage], capacity: int) -> bool:
    return all(usage.refusal is None and usage.total <= capacity for usage in usages)


def check_arrays(programs: Programs) -> None:
    """Refuses a stage whose trainer's arrays alone overflow the attached devices. It is quick."""
    if capacity := _capacity(programs):
        _require_fit(programs, [_arrays(phase) for phase in phases(programs, "train")], capacity)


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
            f"the {programs.stage} step does not fit: {peak.name} {need}. {remedies}."
            " memory.check=false runs it regardless"
        )


def _compile(phase: Phase, usage: Usage) -> None:
    start, made = time.perf_counter(), usage.bytes.get(phase.makes or "", 0)
    try:
        usage.compiled = compile_to_read(phase.lower(), _devices(phase.reads))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        usage.refusal = str(error).partition("\n")[0]
        arrays = made + sum(usage.bytes.get(kind, 0) for kind in phase.reads)
        usage.bytes["temporaries"] = max(_refused_bytes(usage.refusal) - arrays, 0)
    else:
        stats = _analysis(usage.compiled)
        results = stats.output_size_in_bytes - stats.alias_size_in_bytes - made
        usage.bytes["temporaries"] = stats.temp_size_in_bytes + max(results, 0)
        usage.host_bytes += stats.host_temp_size_in_bytes
    usage.seconds = time.perf_counter() - start


def _refused_bytes(refusal: str) -> int:
    """What the compiler says the program needs, with its arguments and results; 0 if it does not say."""
    wanted = re.search(r"HBM.*?\(([\d.]+)([MGT])\)", refusal)
    return int(float(wanted[1]) * 1024 ** (2 + "MGT".index(wanted[2]))) if wanted else 0


def _devices(arrays: Any) -> list[Any]:
    return list(jax.tree.leaves(arrays)[0].sharding.mesh.devices.flat)


def _analysis(compiled: jax.stages.Compiled | Listing) -> Any:
    return compiled.memory_analysis()


def _shard_bytes(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


@functools.lru_cache(maxsize=16)
def _stored_bytes(arrays: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[int, int]:
    """On one device, and in its host."""
    on_device = [x for x in arrays if x.sharding.memory_kind != HOST]
    size, in_host = sum(map(_shard_bytes, on_device)), sum(map(_shard_bytes, arrays))
    if not on_device or on_device[0].sharding.mesh.devices.flat[0].platform != "tpu":
        return size, in_host - size
    # A TPU pads arrays to whole tiles. The compiler tells by how much, for a program that only takes them.
    try:
        taking = compile_to_read(
            jax.jit(lambda _: None, keep_unused=True).lower(on_device), _devices(on_device)
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return size, in_host - size
    return _analysis(taking).argument_size_in_bytes, in_host - size


def _capacity(programs: Programs) -> int | None:
    return device_capacity(programs.mesh) if programs.config.memory.check else None


def device_capacity(mesh: Mesh) -> int | None:
    """In bytes, if it is known. Virtual CPU devices share the machine's memory, or its container's."""
    device = mesh.local_devices[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    limits = [path.read_text().strip() for path in map(pathlib.Path, _CGROUP_LIMITS) if path.is_file()]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *map(int, filter(str.isdecimal, limits))]) // len(mesh.local_devices)
