"""The default sandboxes, for tests that run a policy's code."""

import contextlib
import secrets
from pathlib import Path

import pytest

from mimo_jax.sandbox import bubblewrap
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes


@pytest.fixture(scope="session")
def sandboxes():
    if why := bubblewrap.trouble():
        pytest.skip(why)
    return load_sandboxes(SandboxConfig())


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
