"""Builds sandboxes of the configured kind. If none can be made, it refuses to run a model's code."""

import dataclasses
import functools
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from mimo_jax.errors import UserError
from mimo_jax.plugins import load_plugin
from mimo_jax.sandbox import bubblewrap, engines, specs
from mimo_jax.sandbox.base import Limits, Sandbox, Sandboxes, Spec
from mimo_jax.sandbox.container import Container
from mimo_jax.sandbox.host import UnsafeHost

_OPT_OUT = "or run a model's code on this machine with no protection, by sandbox.name=unsafe_host"


@dataclasses.dataclass(frozen=True)
class SandboxConfig:
    """The config's `sandbox` section. docs/sandboxes.md describes each key."""

    name: str = "bubblewrap"  # Or "docker", "podman", "unsafe_host", or file.py:name.
    limits: Limits = dataclasses.field(default_factory=Limits)
    image: str = "docker.io/library/python:3.12"  # For Docker and Podman, if a task names none.
    # Both apply to tasks that name no image. A mount is read-only, and is "PATH" or "PATH:PLACE".
    mounts: tuple[str, ...] = ()
    variables: dict[str, str] = dataclasses.field(default_factory=dict)


def load_sandboxes(config: SandboxConfig) -> Sandboxes:
    """Checks the config, and returns a function that makes a sandbox from a `Spec`.

    Raises:
      UserError: If the config is not valid. If this machine cannot make such sandboxes, the returned
        function raises it instead.
    """
    built_in: dict[str, Sandboxes] = {"bubblewrap": _default, "unsafe_host": UnsafeHost}
    built_in |= {name: functools.partial(_container, (name,), config.image) for name in engines.ENGINES}
    make = load_plugin(config.name, built_in, "sandbox")
    if not callable(make):
        raise UserError(f"sandbox {config.name!r} must be a class or a function that takes a Spec")
    for name, value in dataclasses.asdict(config.limits).items():
        if not 0 < value < math.inf:
            raise UserError(f"sandbox.limits.{name} must be a positive number, not {value}")
    extra = Spec(mounts=dict(map(_mount, config.mounts)), variables=config.variables)
    specs.check(extra)

    def sandboxes(spec: Spec) -> Sandbox:
        if spec.image_if_any and config.name not in ("bubblewrap", "unsafe_host"):
            spec = dataclasses.replace(spec, image=spec.image_if_any)
        added = Spec() if spec.image else extra  # A task's own image has its own programs and PATH.
        mounts = {place: Path(path).absolute() for place, path in {**added.mounts, **spec.mounts}.items()}
        ports = {port: Path(path).absolute() for port, path in spec.ports.items()}
        variables, limits = {**added.variables, **spec.variables}, spec.limits or config.limits
        if "PYTHONPATH" in added.variables and "PYTHONPATH" in spec.variables:
            variables["PYTHONPATH"] += f":{added.variables['PYTHONPATH']}"
        folders = tuple(path for path in spec.folders if not any(map(Path(path).is_relative_to, mounts)))
        spec = dataclasses.replace(spec, mounts=mounts, ports=ports, folders=folders)
        made = make(dataclasses.replace(spec, variables=variables, limits=limits))
        if not isinstance(made, Sandbox):
            raise UserError(f"sandbox {config.name!r} made a {type(made).__name__}; it must make a Sandbox")
        return made

    return sandboxes


def _default(spec: Spec) -> Sandbox:
    if spec.image:
        return _container(engines.ENGINES, spec.image, spec)
    if why := bubblewrap.trouble():
        raise UserError(f"no sandbox: {why}. Mend that, set sandbox.name to docker or podman, {_OPT_OUT}")
    return bubblewrap.Bubblewrap(spec)


def _container(names: Sequence[str], image: str, spec: Spec) -> Sandbox:
    troubles = []
    for name in names:
        if not (why := engines.trouble(name)):
            return Container(shutil.which(name) or name, dataclasses.replace(spec, image=spec.image or image))
        troubles.append(why)
    if spec.image:
        raise UserError(
            f"a task names the image {spec.image}, but {'; '.join(troubles)}. Start Docker or Podman"
        )
    raise UserError(f"no sandbox: {troubles[0]}. Mend that, set sandbox.name to bubblewrap, {_OPT_OUT}")


def _mount(entry: str) -> tuple[str, Path]:
    source, _, place = entry.partition(":")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    return place or str(path), path
