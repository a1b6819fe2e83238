import collections
import gc
import importlib.metadata
import os
import pathlib
import re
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
# flag that it does not know, so the later ones are for the pinned release only.
QUICK_COMPILE = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    QUICK_COMPILE += " --xla_llvm_disable_expensive_passes=true"
ON_GPU = os.environ["JAX_PLATFORMS"].startswith("cuda")
if ON_GPU:  # Workers share it, and many tests compare two runs bit for bit.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true" if ON_GPU else QUICK_COMPILE)

# Tracing makes millions of objects, and at the default threshold the collector keeps walking them.
gc.set_threshold(50_000)

LOOPBACK = (None, "localhost", "127.0.0.1", "::1")


def pytest_addoption(parser):
    parser.addoption("--offline", action="store_true", help="Skip the oracle tests, and refuse the network.")
    parser.addoption("--slow", action="store_true", help="Run the slow tests too.")
    parser.addoption("--no-skips", action="store_true", help="Fail whatever would be skipped.")


def pytest_configure(config):
    # Workers and subprocesses inherit it, and the next run finds its programs there. Home is left alone.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".jax_cache"))
    if config.getoption("--offline"):
        os.environ["HF_HUB_OFFLINE"] = "1"  # For subprocesses, which the hook does not reach.
        sys.addaudithook(refuse_network)
    if config.getoption("--no-skips"):
        config.pluginmanager.register(NoSkips())
    if ON_GPU:
        config.pluginmanager.register(OneGpu())


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    # Workers take whole files. Long tests lie in files of few, and one that came last would run alone.
    counts = collections.Counter(item.path for item in items)
    with_slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in with_slow, counts[item.path]))
    for item in items:
        if tpu := item.get_closest_marker("tpu"):
            item.add_marker(pytest.mark.oracle)
        if config.getoption("--offline") and item.get_closest_marker("oracle"):
            reason = f"an oracle test, which needs downloads: `make {'tpu' if tpu else 'oracle'}` runs it"
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="a slow test: `make test ARGS=--slow` runs it"))


def pytest_make_parametrize_id(val, argname):
    # Workers must agree on the tests' names, and an archive's bytes hold the time at which it was made.
    return argname if isinstance(val, bytes) else None


def refuse_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        pytest.fail(f"the test tried to reach {host}: use a mock on loopback, or mark it as an oracle test")


class OneGpu:
    """Runs the tests under a command's XLA flags, and skips those that one GPU cannot hold."""

    def __init__(self):
        import jax

        from mimo_jax import runtime

        runtime.tune()
        # For the tests' references. That the source asks for it is tested in test_lowering.py.
        jax.config.update("jax_default_matmul_precision", "highest")

    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("cpu"):
            pytest.skip("it is about CPUs, or their 8 virtual devices")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.failed and re.search(r"the 1 device\(s\)|none of the 1;", str(call.excinfo.value)):
            report.outcome, report.longrepr = (
                "skipped",
                (*item.location[:2], "its mesh needs several devices"),
            )
        return report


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


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs():
    import jax

    from mimo_jax import compile_cache

    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    compile_cache.enable()
    # Source lines in programs cost a walk of pytest's deep stack for each operation. Subprocesses keep them.
    jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(scope="module", autouse=True)
def spare_the_collector():
    """What outlives a file of tests is mostly JAX's caches, which every full collection would walk."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("MIMO_TEST_DATA")
    if not folder:
        pytest.skip("MIMO_TEST_DATA does not name the folder of real data sets")
    return pathlib.Path(folder)


@pytest.fixture
def trl(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from huggingface_hub import constants

    # It may be imported already, and the trainer sends telemetry.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return pytest.importorskip("trl")
