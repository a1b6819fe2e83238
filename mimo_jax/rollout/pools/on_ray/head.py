"""Runs a Ray cluster of one node until its standard input ends. It prints the address."""

import logging
import os
import sys
from unittest import mock

if __name__ == "__main__":
    import ray

    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray's processes must not hold the pipe open.
    # Even with the dashboard and usage statistics off, that server asks cloud metadata addresses where it
    # is. So does the search for accelerators.
    with mock.patch("ray._private.node.Node.start_api_server"):
        none = dict.fromkeys(set(ray._private.accelerators.get_all_accelerator_resource_names()) - {"GPU"}, 0)
        cluster = ray.init(
            "local", num_gpus=0, resources=none, log_to_driver=False, logging_level=logging.ERROR
        )
    with parent:
        print(cluster.address_info["gcs_address"], file=parent)
    sys.stdin.read()
