"""Joins processes through `jax.distributed`, and gives each its role."""

import atexit
import functools
import ipaddress
import struct

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils

from mimo_jax import runtime
from mimo_jax.cluster.link import SECRET_BYTES, Door, knock
from mimo_jax.cluster.roles import Follower, Leader
from mimo_jax.errors import UserError
from mimo_jax.limits import MAX_HOSTS, require_at_most

_INVITATION = struct.Struct(f"!H{SECRET_BYTES}s")  # The leader's port and secret.
_FLAGS = "--coordinator=HOST:PORT, --processes=N and --process_id=I"


def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Makes this process one of several that `train` together. Each calls it first, before JAX computes.

    With no arguments, JAX works them out on a Cloud TPU slice or under Slurm, for which it may ask the
    cloud's metadata server. With all three, it asks nothing.

    Args:
      coordinator: `HOST:PORT`: the machine of process 0, and a free port on it.
      processes: How many there are.
      process_id: From 0. Process 0 leads: it alone reads the data and runs rewards.

    Raises:
      UserError: If JAX has started, an argument is missing or invalid, or there is no cluster to join.
    """
    options = _options(coordinator, processes, process_id)
    if jax.distributed.is_initialized() or xla_bridge.backends_are_initialized():
        raise UserError("JAX has already started; restart Python, and call mimo_jax.connect once, first")
    runtime.tune()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise UserError(f"found no TPU slice or Slurm job to join ({error}); give {_FLAGS}") from error
    if loopback := _loopback(distributed.global_state.coordinator_address):
        _keep_gloo_on(loopback)
    role()


def _options(coordinator: str | None, processes: int | None, process_id: int | None) -> dict:
    if coordinator is None and processes is None and process_id is None:
        return {}
    if coordinator is None or processes is None or process_id is None:
        raise UserError(f"give all of {_FLAGS}, or --distributed alone on a TPU slice or under Slurm")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"coordinator must be HOST:PORT, such as 10.0.0.1:8476; got {coordinator!r}")
    require_at_most(MAX_HOSTS, "processes", processes)
    if not 0 <= process_id < processes:
        raise UserError(f"process_id must be from 0 to processes - 1; got {process_id} of {processes}")
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator if _loopback(coordinator) else None,
    }


def _host(address: str | None) -> str:
    return (address or "").rpartition(":")[0].strip("[]")


def _loopback(address: str | None) -> str:
    """Returns the host of `HOST:PORT` if it is a loopback address, and otherwise ""."""
    host = "127.0.0.1" if _host(address) == "localhost" else _host(address)
    try:
        return host if ipaddress.ip_address(host).is_loopback else ""
    except ValueError:
        return ""


def _keep_gloo_on(host: str) -> None:
    """Binds the CPU's collectives to `host`. They would use the machine's name, and JAX has no setting."""
    if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
        return
    gloo = xla_bridge._jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


@functools.cache
def role() -> Leader | Follower:
    """Returns this process's role. With several processes, the first call waits for all of them."""
    if jax.process_count() == 1:
        return Leader({})
    if not jax.distributed.is_initialized():
        raise UserError(f"the devices belong to {jax.process_count()} hosts; pass --distributed on each")
    # A program records the Python stack that traced it, which differs between leader and follower. Their
    # programs must be the same to the byte, or their collectives may not find each other.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # The id is the user's or the scheduler's. On a TPU, `jax.process_index()` follows the wiring instead.
    process, coordinator = distributed.global_state.process_id, distributed.global_state.coordinator_address
    door = Door(_loopback(coordinator)) if process == 0 else None
    invitation = _INVITATION.pack(door.port, door.secret) if door else bytes(_INVITATION.size)
    # The secret goes over the devices, since the coordinator would tell it to anyone who asks.
    sent = multihost_utils.broadcast_one_to_all(np.array(list(invitation), np.int32), door is not None)
    port, secret = _INVITATION.unpack(bytes(sent.tolist()))
    mine: Leader | Follower
    if door:
        mine = Leader(door.admit(jax.process_count() - 1))
    else:
        host = _loopback(coordinator) or _host(coordinator)
        mine = Follower(knock(host, port, secret, process, jax.process_index()))
    atexit.register(mine.leave)  # Runs before JAX's own, which waits for every process.
    return mine
