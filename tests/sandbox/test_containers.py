"""Docker and Podman, against the stand-in of engine.sh. No real engine is called."""

import collections
import io
import os
import tarfile

import pytest

from mimo_jax.errors import UserError
from mimo_jax.sandbox import archives
from mimo_jax.sandbox.base import Limits, Outcome, Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "absent"), [("bubblewrap", "docker"), ("docker", "podman")])
def test_an_image_keeps_its_content_and_changes_last(engine, name, absent):
    (engine / "bin" / absent).unlink()
    (testbed := engine / "registry/repo:1/testbed").mkdir(parents=True)
    (testbed / "a.py").write_text("of the image")
    make = load_sandboxes(SandboxConfig(name=name, variables={"PATH": "/for/other/tasks"}))
    with make(Spec(image="repo:1", workdir="/testbed", files={"b.py": "added"})) as sandbox:
        assert sandbox.run("mkdir /anywhere && cat a.py b.py >/anywhere/both").status == 0
        assert sandbox.run("cat /anywhere/both") == Outcome(0, b"of the imageadded", b"")
    assert not os.listdir(engine / "containers")


def test_the_engine_is_asked_for_isolation_and_limits_and_its_counts_are_read(engine):
    limits = Limits(memory_mib=100, processes=10, disk_mib=2)
    with load_sandboxes(SandboxConfig(name="podman", image="plain", limits=limits))(Spec()) as sandbox:
        [home] = (engine / "containers").iterdir()
        options = collections.defaultdict(list)
        for option in (home / "options").read_text().splitlines():
            name, _, value = option.removeprefix("--").partition("=")
            options[name.replace("-", "_")].append(value)
        expected = {
            "network": ["none"],
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "memory": ["100m"],
            "memory_swap": ["100m"],
            "pids_limit": ["26"],
            "shm_size": ["2m"],
            "ulimit": ["core=0:0", "fsize=2097152:2097152"],
            "mount": [],
        }
        assert {key: options[key] for key in expected} == expected
        assert {"HTTPS_PROXY=", "http_proxy="} <= set(options["env"])

        (home / "cgroup/memory.events").write_text("low 0\nmax 7\noom 1\noom_kill 1\noom_group_kill 0\n")
        assert sandbox.run("true").limit == "memory"
        (home / "cgroup/pids.events").write_text("max 3\n")
        assert sandbox.run("true").limit == "processes"
        assert sandbox.run("true").limit is None


@pytest.mark.slow
def test_a_policy_that_wrecks_its_container_fails_by_itself(engine):
    with load_sandboxes(SandboxConfig(name="docker", image="plain"))(Spec()) as sandbox:
        sandbox.run("rmdir /workspace")
        assert sandbox.run("true").status == 126
        with pytest.raises(OSError):
            sandbox.files()


@pytest.mark.parametrize(
    ("image", "message"), [("unknown", "cannot pull.*manifest unknown"), ("--privileged", "not the name")]
)
def test_a_bad_image_is_named(engine, image, message):
    with pytest.raises(UserError, match=message):
        load_sandboxes(SandboxConfig())(Spec(image=image))


def test_an_image_with_no_engine_is_refused(engine):
    (engine / "down").touch()
    (engine / "bin/podman").unlink()
    with pytest.raises(
        UserError, match=r"image plain, but `docker info` fails: Cannot.*podman is not installed"
    ):
        load_sandboxes(SandboxConfig())(Spec(image="plain"))
    with pytest.raises(UserError, match=r"no sandbox.*unsafe_host"):
        load_sandboxes(SandboxConfig(name="docker"))(Spec())


def test_a_mount_cannot_add_options(engine, tmp_path):
    with pytest.raises(UserError, match="commas"):
        load_sandboxes(SandboxConfig())(Spec(image="plain", mounts={"/a,readonly=false": tmp_path}))


@pytest.mark.parametrize("name", ["../out", "/etc/file", None])
def test_a_forged_archive_is_refused(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name or "a"))
    with pytest.raises(OSError, match="Cannot read"):
        archives.unpack(buffer.getvalue() if name else b"not an archive" * 100, 1000)
