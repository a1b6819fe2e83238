"""How much memory a device has, and what to tell a user whose command has run out of it."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mimo_jax.errors import UserError

if TYPE_CHECKING:  # The command line imports this file, and must start without JAX.
    from jax.sharding import Mesh

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# XLA's messages on any device. A full disk is RESOURCE_EXHAUSTED too, and so is a service's quota.
_EXHAUSTED = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED[^\n]*(allocat|memory)|CUDA_ERROR_OUT_OF_MEMORY|bad_alloc",
    re.IGNORECASE,
)
_SMALLER = "or use --dtype=bfloat16 or a smaller model"
_TRAINING = (
    "lower micro_batch.tokens, micro_batch.rows, rollout.slots, rollout.max_new_tokens or rollout.prompts;"
    " or set model.remat=full or memory.offload_optimizer=true, or split the model with mesh.fsdp"
)
REMEDIES = {  # By command.
    "train": _TRAINING,
    "ablate": _TRAINING,
    "plan": _TRAINING,
    "sample": f"lower --max_new_tokens or --n, shorten the longest prompt, {_SMALLER}",
    "eval": f"lower --max_new_tokens, --n or --limit, shorten the longest prompt, {_SMALLER}",
    "score": f"shorten the longest row of --input, {_SMALLER}",
    "serve": f"lower --cache_tokens, --context_tokens or --slots, {_SMALLER}",
}


def device_capacity(mesh: "Mesh") -> int | None:
    """A device's memory in bytes, if known. Virtual CPU devices share what this process is allowed."""
    device = mesh.local_devices[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    if not hasattr(os, "sysconf"):
        return None
    import resource  # Not on Windows.

    groups = [path.read_text().strip() for path in map(pathlib.Path, _CGROUP_LIMITS) if path.is_file()]
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [machine, *map(int, filter(str.isdecimal, groups)), *(size for size in own if size > 0)]
    return min(limits) // len(mesh.local_devices)


def _exhaustion(error: BaseException | None) -> str | None:
    """The allocator's message, if the error or one of its causes says that memory ran out."""
    if error is None:
        return None
    # JAX raises XLA's errors as a RuntimeError, or from a cached call as a ValueError.
    from_xla = isinstance(error, RuntimeError | ValueError) and _EXHAUSTED.search(str(error))
    if from_xla or isinstance(error, MemoryError):
        return str(error).partition("\n")[0][:200].rstrip(". ")
    return _exhaustion(error.__cause__)


@contextlib.contextmanager
def naming_remedies(command: str) -> Iterator[None]:
    """Turns a failed allocation, on the host or on a device, into a `UserError` that says what to lower."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or (words := _exhaustion(error)) is None:
            raise
        remedy = REMEDIES.get(command, "give it less input at a time, or a machine with more")
        raise UserError(f"out of memory{f' ({words})' if words else ''}; {remedy}") from error
