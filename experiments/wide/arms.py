"""The process of one arm, named `ROLE:CASE`. The role `inputs` makes what the case needs."""

import dataclasses
import functools
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments import harness, peers
from experiments.wide.cases import CASES
from experiments.wide.jobs import HELD, Job


def run_arm(name: str, fields: dict[str, Any], scratch: Path) -> dict[str, Any]:
    role, _, case_name = name.partition(":")
    case, jobs = CASES[case_name], [Job(**fields | {"large": large}) for large in (False, True)]
    if role == "inputs":
        for maker in case.needs + case.rival.needs:
            for job in jobs:
                peers.once(job.input(maker), functools.partial(maker, job))
        return {}
    os.environ["XDG_CACHE_HOME"] = str(scratch)  # Or text would be tokenized in the first run only.
    arm, start, outcome = case.ours if role == "ours" else case.rival.arm, jobs[0].started, {}
    with HELD:
        for job in jobs:
            done = arm(dataclasses.replace(job, scratch=tempfile.mkdtemp(dir=scratch)))
            seconds, start = done.seconds or time.time() - start, time.time()
            outcome[job.size("small", "large")] = dataclasses.asdict(done) | {"seconds": seconds}
    usages = [resource.getrusage(whose) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    peak = max(usage.ru_maxrss for usage in usages) * (1 if sys.platform == "darwin" else 1024)
    return outcome | {"peak_gb": peak / 1e9, "cpu_seconds": sum(x.ru_utime + x.ru_stime for x in usages)}


if __name__ == "__main__":
    harness.arm_main(run_arm)
