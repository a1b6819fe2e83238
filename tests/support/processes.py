"""Real processes on loopback: those of one run, and a stand-in for Google Cloud Storage."""

import contextlib
import pathlib
import socket
import subprocess
import sys
import time

import pytest

# The emulator leaves out a header that Cloud Storage sends with each download, and that TensorStore needs.
# It also ignores conditions on writes, which matter only when two writers race for one object.
_EMULATOR = """
import http.server, sys, threading
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, *rest, original=objects.download):
    original(request, response, storage, *rest)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]

objects.download = download
http.server.HTTPServer.request_queue_size = 128
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
threading.Event().wait()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, *processes, seconds=600):
    """Fails if one of the processes ends first."""
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, getattr(process, "log", pathlib.Path("log")).read_text()
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.05)


def running(part, *words):
    """Whether a process has these words in its `cmdline` or its `environ`."""
    for path in pathlib.Path("/proc").glob(f"[0-9]*/{part}"):
        with contextlib.suppress(OSError):
            if "".join(f"{word}\0" for word in words).encode() in path.read_bytes():
                return True
    return False


def sleeping(mark):
    return running("cmdline", "sleep", mark)


@contextlib.contextmanager
def ended(*processes):
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def gcs_emulator():
    """Serves an empty `gs://bucket`. Yields the environment that points each client at it.

    With these settings no client looks for credentials, so none asks a metadata server.
    """
    pytest.importorskip("gcp_storage_emulator")
    port = free_port()
    server = subprocess.Popen([sys.executable, "-c", _EMULATOR, str(port)], stderr=subprocess.DEVNULL)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ended(server):
        wait_for(listens, server)
        yield {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        }
