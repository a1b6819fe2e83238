import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.sandboxes import engine, sandboxes, write_program  # noqa: F401

from mimo_jax.sandbox import launch
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

ORDINARY_USER = 65533


@pytest.fixture
def open_folder():
    """Like tmp_path, but every user can read it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def as_ordinary_user(sandboxes, open_folder, monkeypatch):  # noqa: F811
    """Under root, bwrap is started as another user, for whom it works in another way."""
    if not launch._is_root():
        return
    own = open_folder / "ordinary"
    own.mkdir()
    become = f"{shutil.which('setpriv')} --reuid={ORDINARY_USER} --regid={ORDINARY_USER} --clear-groups"
    write_program(own / "bwrap", f'exec {become} {shutil.which("bwrap")} "$@"')
    monkeypatch.setenv("PATH", f"{own}:{os.environ['PATH']}")
    monkeypatch.setattr(launch, "_is_root", lambda: False)


def _of_kind(request):
    if request.param == "docker":
        request.getfixturevalue("engine")
    if request.param == "ordinary user":
        request.getfixturevalue("as_ordinary_user")
    if request.param in ("bubblewrap", "ordinary user"):
        return request.getfixturevalue("sandboxes")
    return load_sandboxes(SandboxConfig(name=request.param, image="plain"))


STAND_IN = pytest.param("docker", marks=pytest.mark.slow)


@pytest.fixture(params=["bubblewrap", "ordinary user"])
def bubblewraps(request):
    return _of_kind(request)


@pytest.fixture(params=["bubblewrap", "ordinary user", STAND_IN])
def isolating(request):
    return _of_kind(request)


@pytest.fixture(params=["bubblewrap", "unsafe_host", STAND_IN])
def every_kind(request):
    return _of_kind(request)
