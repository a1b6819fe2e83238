"""A full disk gives one line and leaves the last checkpoint whole. The run goes on once there is room."""

import errno
import os
import pathlib
import subprocess
import sys

import pytest
from support import runs

from mimo_jax.checkpoint import store

_CAUSE = "No space left on device; free some space and run again"
# Saves with ever more room, on a real file system. Many arrays leave transfers under way at the failure.
_SAVES = """
import itertools, jax, numpy as np
from mimo_jax.checkpoint import store
from mimo_jax.errors import UserError

arrays = jax.device_put({f"w{n}": np.full(4096, n, np.float32) for n in range(12)})
like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in arrays.items()}
first, second = (store.Checkpoint(store.absolute("disk"), "rl", step) for step in (1, 2))
first.save(lambda same: same.write({"policy": arrays}), {})
for room in itertools.count(0, 10 << 12):
    with open("disk/filler", "wb", buffering=0) as filler:
        filler.truncate(filler.write(bytes(1 << 20)) - room)  # The write stops where the disk ends.
    try:
        second.save(lambda same: same.write({"policy": arrays}), {})
        break
    except UserError as error:
        print(error)
        assert store.list_checkpoints("disk") == [first]
for each in first, second:
    np.testing.assert_equal(jax.device_get(each.restore("policy", like)), jax.device_get(arrays))
"""


def test_a_save_to_a_real_disk_that_fills(tmp_path):
    (tmp_path / "disk").mkdir()
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none disk && exec "$@"', "-"]
    if sys.platform != "linux" or subprocess.run([*on_a_small_disk, "true"], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(store.__file__).parents[2])}
    command = [*on_a_small_disk, sys.executable, "-c", _SAVES]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    lines = done.stdout.splitlines()
    assert len(lines) > 3 and all(line.startswith("cannot write") and line.endswith(_CAUSE) for line in lines)


def fill_at(patch, pattern):
    """The disk fills as this file is written, and stays full."""
    replace, full = os.replace, False

    def replace_if_there_is_room(source, target):
        nonlocal full
        if full := full or pathlib.Path(target).match(pattern):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    patch.setattr(os, "replace", replace_if_there_is_room)


@pytest.mark.slow
def test_a_run_names_the_first_file_that_it_could_not_write_and_goes_on_later(project):
    workdir = runs.rewound(project.plain(), "rl:1")
    for pattern in ("config.json", "metrics.jsonl", "events.out.*", "000002.jsonl", "state.json"):
        with pytest.MonkeyPatch.context() as patch:
            fill_at(patch, pattern)
            error = runs.run("train", runs.PLAIN, f"--workdir={workdir}").error
        assert pattern.rstrip("*") in error and error.endswith(_CAUSE)
        assert os.listdir(f"{workdir}/checkpoints/rl") == ["1"]
        assert not [*pathlib.Path(workdir).rglob(".partial-*")]
    runs.train(workdir)
    runs.assert_same_run(workdir, "plain")
