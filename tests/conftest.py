import importlib.metadata
import os
import pathlib
import sys

import pytest

# Set before JAX loads, and inherited by subprocesses. Without the TPU settings, libtpu looks for a
# cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Tests spend their time compiling tiny programs, which these make four times quicker. XLA aborts on a
# flag that it does not know, so the second is for the pinned release only.
QUICK_COMPILE = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)

LOOPBACK = (None, "localhost", "127.0.0.1", "::1")


def pytest_addoption(parser):
    parser.addoption("--offline", action="store_true", help="Skip the oracle tests, and refuse the network.")
    parser.addoption("--no-skips", action="store_true", help="Fail whatever would be skipped.")


def pytest_configure(config):
    if config.getoption("--offline"):
        os.environ["HF_HUB_OFFLINE"] = "1"  # For subprocesses, which the hook does not reach.
        sys.addaudithook(refuse_network)
    if config.getoption("--no-skips"):
        config.pluginmanager.register(NoSkips())


def pytest_collection_modifyitems(config, items):
    reason = "an oracle test, which needs downloads: `make oracle` runs it"
    for item in items:
        if config.getoption("--offline") and item.get_closest_marker("oracle"):
            item.add_marker(pytest.mark.skip(reason=reason))


def refuse_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        pytest.fail(f"the test tried to reach {host}: use a mock on loopback, or mark it as an oracle test")


class NoSkips:
    """A missing package or data set must not pass for a green run."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.fail_if_skipped((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self.fail_if_skipped((yield))

    def fail_if_skipped(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
        return report


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("MIMO_TEST_DATA")
    if not folder:
        pytest.skip("MIMO_TEST_DATA does not name the folder of real data sets")
    return pathlib.Path(folder)
