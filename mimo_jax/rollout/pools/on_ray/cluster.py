"""Connects this process to a Ray cluster: the user's, or one of its own on loopback."""

import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from mimo_jax.errors import UserError
from mimo_jax.plugins import describe_error

# Without the first, Ray turns 127.0.0.1 into the machine's outer address, and listens on all interfaces.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_INLINE_BYTES = 4096  # Ray keeps a smaller result in the caller's memory. By default that is 100 KiB.


def worker_options() -> dict[str, Any]:
    """Returns Ray's options for actors and tasks, which share our import path and never take a device."""
    variables = {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "RAY_max_direct_call_object_size": str(_INLINE_BYTES),
    }
    return {"runtime_env": {"env_vars": variables}}


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects to Ray for the block. If the caller has connected already, that connection stays open."""
    if address is None and "ray" not in sys.modules and "RAY_AUTH_MODE" not in os.environ:
        # Without a token, any user of this machine could run code on the cluster. Ray reads these once.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(_own_cluster())
            # This process must stay on loopback too. The variable in `_LOCAL` cannot do that: Ray reads it
            # once, on an import that may have happened already, and it would then hold for later clusters.
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        try:
            with _keeping_sigterm():
                ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(
                f"cannot join Ray at {address} (pool.address): {describe_error(error)}"
            ) from error
        yield


@contextlib.contextmanager
def _own_cluster() -> Iterator[str]:
    """Starts a cluster from a separate process, since Ray forks, which is not safe beside JAX's threads.

    The cluster ends whenever this process does, but signals to this process's group do not reach it.
    """
    command, pipe = [sys.executable, "-P", f"{os.path.dirname(__file__)}/head.py"], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=os.environ | _LOCAL, start_new_session=True, text=True
    ) as head:
        assert head.stdout is not None
        if not (address := head.stdout.readline().strip()):
            raise UserError("Ray did not start, and has said why above; pool.backend=embedded needs none")
        yield address


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restores our SIGTERM handler. Ray's would exit at once, before the run is saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
