"""The wide benchmark: its arithmetic, its refusals, and that what its arms name still exists."""

import ast
import json
import pkgutil
import subprocess
import sys

import pytest

import mimo_jax
from experiments import harness
from experiments.wide import __main__ as wide
from experiments.wide import stages
from experiments.wide.cases import CASES
from experiments.wide.jobs import Job
from mimo_jax.stages.table import STAGES


def outcome(seconds, amount=100, value=None, least_seconds=None):
    large = {"amount": amount, "seconds": seconds, "value": value, "least_seconds": least_seconds}
    return {"small": large | {"seconds": 1 + seconds}, "large": large, "peak_gb": seconds, "compiled": 0}


def test_the_widest_gap_comes_first():
    cases = {
        "ahead": wide.compare(CASES["score, call"], outcome(1), outcome(3)),
        "behind": wide.compare(CASES["train sft, call"], outcome(4) | {"compiled": 2}, outcome(5, 1000)),
        "near": wide.compare(CASES["train draft, call"], outcome(5, least_seconds=4), {}),
        "broken": wide.compare(CASES["score, call"], outcome(1), {"failed": "it ended"}),
    }
    assert cases["ahead"]["gaps"] == pytest.approx({"rate": 1 / 3, "first": 0.5, "memory": 1 / 3})
    rows = [[x.strip() for x in line.split("|")] for line in wide.show({"cases": cases}).splitlines()[2:6]]
    assert [(row[1], row[4]) for row in rows] == [
        ("broken", ""),
        ("behind †", "8.00×"),
        ("near", "1.25×"),
        ("ahead", "0.33×"),
    ]


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (outcome(1, amount=0), "did no work"),
        (outcome(1, amount=50), "our amount is 50, and the peer's 100"),
        (outcome(1, value=-2.5), "our value is -2.5, and the peer's -2"),
    ],
)
def test_other_work_than_the_peers_gets_no_time(ours, message):
    found = wide.compare(CASES["score, call"], ours, outcome(1, value=-2))
    assert [*found] == ["failed"] and message in found["failed"]


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_has_a_case_that_runs_it_alone(stage, tmp_path):
    assert f"train {stage}, call" in CASES
    assert [*mimo_jax.load_config(stages.config_of(stage, Job("model", str(tmp_path)))).stages] == [stage]


def test_what_the_arms_import_exists():
    """They import inside their functions, so only a run of minutes would otherwise show a renaming."""
    trees = [ast.parse(file.read_text()) for file in (harness.ROOT / "experiments" / "wide").glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {f"{x.module}.{own.name}" for x in imports if x.module.startswith("mimo_jax") for own in x.names}
    assert len([*map(pkgutil.resolve_name, names)]) > 10


def test_an_arm_starts_with_no_heavy_library():
    """A peer would be charged for the time and memory of our imports, or we for a peer's."""
    code = "import sys, experiments.wide.arms; print(*{'jax', 'torch', 'pyarrow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=harness.ROOT, text=True).split() == []


@pytest.mark.slow
def test_a_failed_case_does_not_stop_the_next(tmp_path):
    flags = [f"--out={tmp_path}/out.json", f"--cache={tmp_path}", f"--model={tmp_path}/missing"]
    command = [sys.executable, "-m", "experiments.wide", *flags, "--only", "score, call", "read CSV"]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)

    failed, read = json.loads((tmp_path / "out.json").read_text())["cases"].values()
    assert done.returncode == 1 and [*failed] == ["failed"] and "| read CSV " in done.stdout
    assert read["ours"]["large"]["amount"] == read["rival"]["large"]["amount"] == 10_000
