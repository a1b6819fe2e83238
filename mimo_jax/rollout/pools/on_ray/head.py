"""Runs a Ray cluster of one node until its standard input ends. It prints the address."""

import logging
import os
import sys
from unittest import mock

if __name__ == "__main__":
    import ray

    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray's processes must not hold the pipe open.
    # Ray's API server queries cloud metadata addresses even with the dashboard and usage statistics off, and
    # no public setting keeps it from starting. The search for TPUs does too, unless their number is given.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.init(
            "local", num_gpus=0, resources={"TPU": 0}, log_to_driver=False, logging_level=logging.ERROR
        )
    with parent:
        print(cluster.address_info["gcs_address"], file=parent)
    sys.stdin.read()
