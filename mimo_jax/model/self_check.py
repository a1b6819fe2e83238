"""Holds a fast path to its plain twin, on the devices that are about to run it.

Kernels meet drivers, libraries and chips on which nobody has tested them. One that is wrong, perhaps only in
its gradient, would spoil a run without a sign.
"""

import functools
import logging
from collections.abc import Callable
from concurrent import futures
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mimo_jax import hosts

TOLERANCE = 0.02  # On the relative error in the 2-norm. bfloat16 rounds to 0.004.


class Trial(Protocol):
    """A small input, and two differentiable ways to one array. Equal trials are run once."""

    def __hash__(self) -> int: ...
    @property
    def name(self) -> str: ...
    def inputs(self) -> tuple[np.ndarray, ...]: ...
    def fast(self, *inputs: jax.Array) -> jax.Array: ...
    def plain(self, *inputs: jax.Array) -> jax.Array: ...


@functools.cache
def passes(trial: Trial, mesh: Mesh | None) -> bool:
    """Whether the fast path may run on this mesh. If not, one line has said why.

    The mesh's processes must all ask, as they do when they trace one program, and all get the same answer.
    For absent devices nothing runs, and the answer is yes.
    """
    with futures.ThreadPoolExecutor(1) as apart:  # A new thread is outside of the caller's trace.
        return apart.submit(_verdict, trial, mesh).result()


def _verdict(trial: Trial, mesh: Mesh | None) -> bool:
    devices = jax.local_devices() if mesh is None else list(mesh.devices.flat)
    own = [device for device in jax.local_devices() if device in devices]
    if not own:
        return True
    passed = _passes_on(trial, own[0])
    if mesh is None or len(own) == len(devices):
        return passed
    votes = hosts.place(np.full(len(devices), passed), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    agreed = bool(hosts.fetch(votes).all())
    if passed and not agreed:
        _say(trial, "failed its check on another host")
    return agreed


@functools.cache
def _passes_on(trial: Trial, device: Any) -> bool:
    inputs = jax.device_put(trial.inputs(), device)

    def run(function: Callable[..., jax.Array]) -> Any:
        return jax.device_get(jax.jit(functools.partial(_both_passes, function))(*inputs))

    try:
        found = run(trial.fast)
    except Exception as error:  # Whatever keeps the kernel from running, the twin can still run.
        reason = str(error).strip().partition("\n")[0][:200]
        _say(trial, f"cannot run on {device.device_kind} ({type(error).__name__}: {reason})")
        return False
    for number, arrays in enumerate(zip(found, run(trial.plain), strict=True)):
        ours, theirs = (np.asarray(x, np.float64) for x in arrays)
        if not (gap := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= TOLERANCE:
            _say(
                trial,
                f"is off by {gap:.0%} in {'a gradient' if number else 'its result'} on {device.device_kind}",
            )
            return False
    return True


def _both_passes(function: Callable[..., jax.Array], *inputs: jax.Array) -> tuple[jax.Array, ...]:
    out, pullback = jax.vjp(function, *inputs)
    # With noise alone, a gradient that sums over all tokens could cancel until only rounding is left.
    noise = np.random.default_rng(0).standard_normal(out.shape, np.float32)
    return out, *pullback((out + noise).astype(out.dtype))


def _say(trial: Trial, fault: str) -> None:
    logging.getLogger(__name__).warning(
        "warning: %s %s, so XLA's slower path runs instead", trial.name, fault
    )
