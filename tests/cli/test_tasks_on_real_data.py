"""`tasks check` on MBPP and QuixBugs as they are published."""

import json
import subprocess
import sys

import pytest
from support import runs
from support.sandboxes import sandboxes  # noqa: F401

from experiments import harness

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("sandboxes")]


def check(path, *flags):
    result = runs.run("tasks", "check", path, "--json", "--reruns=1", *flags)
    return result.status, {row["id"]: row["reasons"] for row in map(json.loads, result.out.splitlines())}


def test_mbpps_references_pass(test_data):
    assert check(test_data / "mbpp/mbpp.jsonl", "--limit=40") == (0, {n: [] for n in range(1, 41)})


def test_quixbugs_exceptions_are_listed_with_their_cause(test_data):
    status, reasons = check(test_data / "quixbugs/quixbugs.jsonl", "--env.options.seconds=0.5")
    assert status == 1 and len(reasons) == 31
    assert [name for name in reasons if reasons[name]] == ["knapsack", "levenshtein"]
    for [reason] in filter(None, reasons.values()):
        assert reason.startswith("the reference earns 0") and "too slow" in reason


def test_a_buggy_program_that_is_correct_is_found(test_data, tmp_path):
    row = json.loads((test_data / "quixbugs/quixbugs.jsonl").read_text().splitlines()[0])
    runs.write_jsonl(tmp_path / "mended.jsonl", [row | {"buggy": row["correct"]}])
    assert check(tmp_path / "mended.jsonl") == (1, {"bitcount": ["the buggy program passes every test"]})


def test_the_benchmarks_arms_agree_on_what_passes(test_data, tmp_path):
    rows = [json.loads(line) for line in (test_data / "mbpp/mbpp.jsonl").read_text().splitlines()[1:4]]
    runs.write_jsonl(tmp_path / "mbpp.jsonl", [*rows[:2], rows[2] | {"code": "pass"}])
    flags = [f"--data={tmp_path}/mbpp.jsonl", f"--out={tmp_path}/out.json", "--repeats=1"]
    subprocess.run([sys.executable, "-m", "experiments.verification", *flags], cwd=harness.ROOT, check=True)
    result = json.loads((tmp_path / "out.json").read_text())
    assert {name: arm["passed"] for name, arm in result["arms"].items()} == {"mimo-jax": 2, "python -c": 2}
