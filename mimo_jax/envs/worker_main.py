"""The main loop of a child process of workers.py. Its arguments are a script, and the time of one request.

It loads the script, calls any `prepare` in it, and prints "ready". Then it passes each line, a JSON list,
to the script's `respond`, and prints the result. It exits with 1 if out of time, and with 2 on an error.
"""

import faulthandler
import json
import os
import runpy
import sys

_MEMORY_BYTES = 1 << 30


def main(script: str, seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's print must not pass for a reply.
    try:
        names = runpy.run_path(script)
        if "prepare" in names:
            names["prepare"]()
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return
    if sys.platform == "linux":  # macOS refuses this limit.
        import resource

        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        most = _MEMORY_BYTES if hard < 0 else min(hard, _MEMORY_BYTES)
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # This watchdog needs neither signals nor the interpreter lock, and outlives a killed parent.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            reply = names["respond"](*json.loads(line))
        except BaseException:
            os._exit(2)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
