import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import ended, wait_for

from mimo_jax.errors import UserError
from mimo_jax.sandbox import bubblewrap
from mimo_jax.sandbox.base import Limits, Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

PLUGIN = """
from mimo_jax.sandbox.host import UnsafeHost
class Mine(UnsafeHost):
    def read(self, path):
        return b"mine"
def wrong(spec):
    return spec
constant = 1
"""


@pytest.fixture
def fresh_machine(tmp_path, monkeypatch):
    """The only folder in which programs are found."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "trouble", bubblewrap.trouble.__wrapped__)
    return tmp_path


def test_with_no_sandbox_the_first_use_is_refused_with_the_remedy(fresh_machine, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    make = load_sandboxes(SandboxConfig())
    with pytest.raises(UserError, match=r"apt install bubblewrap.*docker.*sandbox\.name=unsafe_host"):
        make(Spec())
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(UserError, match=r"only on Linux.*docker"):
        make(Spec())


def test_a_bubblewrap_that_cannot_work_is_quoted(sandboxes, fresh_machine):
    (program := fresh_machine / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permissions' >&2; exit 1")
    program.chmod(0o755)
    with pytest.raises(UserError, match=r"bwrap: no permissions.*user namespaces"):
        sandboxes(Spec())


def test_a_plug_in_gets_the_spec_with_the_configs_settings(tmp_path):
    (file := tmp_path / "my_sandbox.py").write_text(PLUGIN)
    limits = Limits(seconds=7)
    config = SandboxConfig(f"{file}:Mine", limits, mounts=(str(tmp_path),), variables={"A": "1", "B": "1"})
    with load_sandboxes(config)(Spec(variables={"B": "2"})) as sandbox:
        assert sandbox.read("any") == b"mine"
        assert sandbox.spec == Spec(
            variables={"A": "1", "B": "2"}, mounts={str(tmp_path): tmp_path}, limits=limits
        )
    for name, message in ("wrong", "must make a Sandbox"), ("constant", "class or a function"):
        with pytest.raises(UserError, match=message):
            load_sandboxes(SandboxConfig(f"{file}:{name}"))(Spec())


@pytest.mark.parametrize(
    ("config", "spec", "message"),
    [
        (SandboxConfig("bublewrap"), Spec(), "did you mean 'bubblewrap'"),
        (SandboxConfig("none"), Spec(), "unknown sandbox"),
        (SandboxConfig(limits=Limits(disk_mib=0)), Spec(), "limits.disk_mib must be a positive"),
        (SandboxConfig(mounts=("/no/such/folder",)), Spec(), "no such file"),
        (SandboxConfig(mounts=(".:relative",)), Spec(), "absolute path"),
        (SandboxConfig(variables={"A": 1}), Spec(), "variable 'A'"),
        (SandboxConfig("unsafe_host"), Spec(workdir="/a/.."), "absolute path"),
        (SandboxConfig("unsafe_host"), Spec(ports={80: Path(__file__)}), "from 1024"),
        (SandboxConfig("unsafe_host"), Spec(image="python"), "needs an image"),
    ],
)
def test_a_mistake_is_named(config, spec, message):
    with pytest.raises(UserError, match=message):
        load_sandboxes(config)(spec)


def test_the_folder_of_unsafe_host_goes_when_its_owner_is_killed(tmp_path):
    program = "from mimo_jax.sandbox import base, host; kept = host.UnsafeHost(base.Spec()); input('up\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    owner = subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    )
    with owner, ended(owner):
        assert owner.stdout.readline() and os.listdir(tmp_path)
        owner.kill()
        wait_for(lambda: not os.listdir(tmp_path), seconds=60)
