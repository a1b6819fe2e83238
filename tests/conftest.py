import os
import pathlib

import pytest

# Set before JAX loads, and inherited by subprocesses. Without the TPU settings, libtpu looks for a
# cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("MIMO_TEST_DATA")
    if not folder:
        pytest.skip("MIMO_TEST_DATA does not name the folder of real data sets")
    return pathlib.Path(folder)
