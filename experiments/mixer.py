"""Simulates the Sample Mixer on 25 sources, and varies one thing at a time (docs/mixer.md).

Nothing is sampled or trained: the real scheduler is driven by drawn durations, lengths and verdicts.
"""

import argparse
import dataclasses
import sys
from typing import Any

from experiments import harness
from experiments.mixer_simulation import Scenario, run
from mimo_jax.rollout.mixer import MixerConfig

ARMS = {
    "default": Scenario(),
    "alpha_0": Scenario(config=MixerConfig(alpha=0.0)),
    "alpha_1": Scenario(config=MixerConfig(alpha=1.0)),
    "replay": Scenario(replay=True),
    "slowest_dead": Scenario(dead=24),
    "mostly_slow": Scenario(shares="slow"),
    "mostly_fast": Scenario(shares="fast"),
    "sigma_1.5": Scenario(sigma=1.5),
    "concurrency_2": Scenario(batches=2),
    "concurrency_3": Scenario(batches=3),
    "staleness_1": Scenario(staleness=1),
    "kv_0.75": Scenario(kv=0.75),
}
_TIMES = ("time", "first_time", "second_time", "later_time")
_PERCENTAGES = ("occupancy", "expired", "most_expired_of_a_source")


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    arms = {}
    for name in flags.arms:
        print(f"== {name}", file=sys.stderr, flush=True)
        scenario = dataclasses.replace(ARMS[name], steps=flags.steps + 1)
        runs = [run(scenario, seed) for seed in range(flags.seeds)]
        arms[name] = {"scenario": dataclasses.asdict(scenario), "runs": runs}
    return {"simulated": True, "arms": arms}


def table(result: dict[str, Any]) -> str:
    def row(runs: list[dict[str, Any]]) -> list[Any]:
        return [
            *(harness.with_range(**harness.spread(run[key] for run in runs)) for key in _TIMES),
            *(harness.with_range(**harness.spread(100 * run[key] for run in runs)) for key in _PERCENTAGES),
            sum(run["missed_quotas"] for run in runs),
        ]

    header = ["arm", *_TIMES, *(f"{key}, %" for key in _PERCENTAGES), "missed_quotas"]
    return harness.table(header, ([name, *row(arm["runs"])] for name, arm in result["arms"].items()))


if __name__ == "__main__":
    parser = harness.make_parser("mixer", __doc__)
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS), help="Default: all")
    parser.add_argument("--seeds", type=harness.count, default=3, help="Each draws its sources. Default: 3")
    parser.add_argument("--steps", type=harness.count, default=19, help="After the first. Default: 19")
    harness.run(parser, measure, table)
