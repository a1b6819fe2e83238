"""The default sandboxes, for tests that run a policy's code."""

import contextlib
import secrets
import shutil
from pathlib import Path

import pytest

from mimo_jax.sandbox import bubblewrap
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes


@pytest.fixture(scope="session")
def sandboxes():
    if why := bubblewrap.trouble():
        pytest.skip(why)
    return load_sandboxes(SandboxConfig())


def write_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def engine(sandboxes, tmp_path, monkeypatch):
    """The state of a stand-in, which is the only Docker or Podman that the test can find."""
    if not shutil.which("nsenter"):
        pytest.skip("the stand-in for Docker needs nsenter")
    state = tmp_path / "engine"
    for folder in "bin", "containers", "images/plain", "registry":
        (state / folder).mkdir(parents=True)
    for name in "bwrap", "nsenter":
        (state / "bin" / name).symlink_to(shutil.which(name))
    script = Path(__file__).with_name("engine.sh")
    for name in "docker", "podman":
        write_program(state / "bin" / name, f'set -- "{state}" "$@"; . "{script}"')
    monkeypatch.setenv("PATH", str(state / "bin"))
    return state


def new_mark():
    """A number of seconds to sleep, by which a test knows its own processes."""
    return f"300.{secrets.randbelow(10**12)}"


def marked(mark):
    """The host's processes that have `mark` among their arguments."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (mark.encode() in path.read_bytes())
    return found
