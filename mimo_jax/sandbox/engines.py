"""Builds and runs the command lines of Docker and Podman, which are nearly the same."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Limits, Spec, last_words
from mimo_jax.sandbox.inside.keeper import SOCKETS

ENGINES = ("docker", "podman")
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*")
# Both engines hand a container the user's proxies, passwords included, unless these are set.
_PROXIES = [f"{scheme}_proxy" for scheme in ("http", "https", "ftp", "all", "no")]
# An image's files have many owners, and its root must be able to work on them all.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER")
_OWN_PROCESSES = 16  # The keeper, and the threads of the runtime as it starts a command.


def trouble(name: str) -> str | None:
    """Returns why this engine cannot run containers here, or None if it can."""
    if not (program := shutil.which(name)):
        return f"{name} is not installed"
    try:
        _call(program, "info")
    except InfrastructureError as error:
        return f"`{name} info` fails: {error}"
    return None


def fetch(program: str, image: str) -> None:
    if not _IMAGE.fullmatch(image):
        raise UserError(f"{image!r:.100} is not the name of an image; write one such as python:3.12")
    try:
        _call(program, "image", "inspect", image)
    except InfrastructureError:
        try:
            _call(program, "pull", image, seconds=3600)
        except InfrastructureError as error:
            raise UserError(
                f"cannot pull the image {image}: {error}; check its name, or load it first"
            ) from None


def run_options(spec: Spec, limits: Limits) -> list[str]:
    memory, disk = f"{limits.memory_mib}m", limits.disk_mib << 20
    options = ["--rm", "--interactive", "--init=false", "--no-healthcheck", "--log-driver=none"]
    options += ["--network=none", "--security-opt=no-new-privileges", "--cap-drop=ALL"]
    options += [f"--cap-add={name}" for name in _CAPABILITIES]
    options += [f"--memory={memory}", f"--memory-swap={memory}", f"--shm-size={limits.disk_mib}m"]
    options += [f"--pids-limit={limits.processes + _OWN_PROCESSES}"]
    options += ["--ulimit=core=0:0", f"--ulimit=fsize={disk}:{disk}"]
    options += [f"--env={name}=" for proxy in _PROXIES for name in (proxy, proxy.upper())]
    sockets = {f"{SOCKETS}/{port}": source for port, source in spec.ports.items()}
    return options + [_bind(source, place) for place, source in {**spec.mounts, **sockets}.items()]


def _bind(source: Path, place: str) -> str:
    if re.search(r'[,"\n]', f"{source}{place}"):
        raise UserError(f"cannot mount {source} at {place} in a container: drop the commas and quotes")
    return f"--mount=type=bind,source={source},target={place},readonly"


@functools.cache  # Only successes are cached.
def _call(*words: str, seconds: float = 60) -> None:
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureError(str(error)) from error
    if done.returncode:
        raise InfrastructureError(last_words(done.stderr))
