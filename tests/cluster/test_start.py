import signal

import pytest
from support import processes, runs

from mimo_jax import lock
from mimo_jax.cluster import start
from mimo_jax.errors import UserError

TASK = """
import os, signal
import jax, mimo_jax
from mimo_jax import progress
from mimo_jax.cluster import roles, start

mimo_jax.connect()
assert not jax.config.read("jax_cpu_enable_async_dispatch")
text = jax.jit(jax.named_scope("a_scope")(jax.numpy.sin)).lower(1.0).as_text(debug_info=True)
assert "a_scope" in text and "<string>" not in text, text  # With its stack in it, JAX 0.12 deadlocks.
if isinstance(role := start.role(), roles.Follower):
    role.run()
with role.run():
    role.ask_followers(progress.say, "Asked.")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator=127.0.0.1:1"], "give all of"),
        (["--distributed", "--processes=2"], "give all of"),
        (["--coordinator=127.0.0.1", "--processes=2", "--process_id=0"], "must be HOST:PORT"),
        (["--coordinator=127.0.0.1:70000", "--processes=2", "--process_id=0"], "must be HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--processes=2", "--process_id=2"], "got 2 of 2"),
    ],
)
def test_flags_that_cannot_join_anything_are_refused(flags, message):
    assert message in runs.run("train", "--config=nano", *flags).error


def test_explicit_flags_probe_nothing_and_a_loopback_coordinator_stays_there():
    for address in ("127.0.0.1:8476", "localhost:8476", "[::1]:8476"):
        options = start._options(address, 2, 1)
        assert (options["cluster_detection_method"], options["coordinator_bind_address"]) == (
            "deactivate",
            address,
        )
    assert start._options("node1:8476", 2, 1)["coordinator_bind_address"] is None


def test_a_workdir_that_only_has_the_leaders_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SHARED_SECONDS", 0)
    with lock.exclusive(tmp_path / "a"), lock.exclusive(tmp_path / "b"):
        lock.check_shared(tmp_path / "a", lock.token(tmp_path / "a"))
        for other in ("b", "none"):
            with pytest.raises(UserError, match="in a bucket or on a shared file system"):
                lock.check_shared(tmp_path / other, lock.token(tmp_path / "a"))


def test_tasks_join_from_slurms_variables_and_the_follower_ends_with_a_killed_leader(project):
    port = str(processes.free_port())
    job = {  # JAX tries Slurm before any cloud.
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    tasks = [
        project.python("-c", TASK, folder=folder, SLURM_PROCID=task, SLURM_LOCALID=task, **job)
        for task, folder in (("0", "."), ("1", "my data"))
    ]
    with processes.ended(*tasks) as (leader, follower):
        assert leader.wait(300) == -signal.SIGKILL, leader.log.read_text()
        assert follower.wait(60) != 0
    log = follower.log.read_text()
    # The coordinator dies with the leader, and JAX's own report of that may come first.
    assert "Asked." in log and ("process 0 was lost" in log or "JAX distributed service" in log)
