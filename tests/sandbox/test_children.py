import os
import subprocess
import sys


def test_a_temporary_folder_goes_when_its_process_is_killed(tmp_path):
    script = """
import os, pathlib, signal, tempfile, time
from mimo_jax.sandbox.children import temporary_folder
if not os.fork():
    with temporary_folder() as folder:
        pathlib.Path(folder, "socket").touch()
        print(len(os.listdir(tempfile.gettempdir())), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
os.wait()
while os.listdir(tempfile.gettempdir()):
    time.sleep(0.01)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=60) == b"1\n"
