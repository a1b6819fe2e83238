"""Each of the soak's checks must be able to fail."""

import ctypes
import json
import shutil
import subprocess
import sys

import pytest

from experiments import harness, soak, soak_checks

STEPS = 12


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_metrics(workdir, steps=range(1, STEPS + 1), seconds=1.0):
    rows = [{"stage": "rl", "step": step, "seconds": seconds, "skipped": 0} for step in steps]
    write_lines(workdir / "metrics.jsonl", [{"stage": "rl", "step": 0}, *rows])


def write_step(workdir, step, index=None):
    row = {"group": 0, "source": "code", "index": step if index is None else index}
    write_lines(workdir / f"rollouts/{step:06d}.jsonl", [row, row])


def write_checkpoint(workdir, step=STEPS, updates=STEPS, taken=STEPS + 1, waiting=(0,)):
    ledger = {"taken": taken, "open": [[index, 7] for index in waiting]}
    progress = {"updates": updates, "stage": {"ledgers": {"code": ledger}}}
    write_lines(workdir / f"checkpoints/rl/{step}/state.json", [{"progress": progress}])


@pytest.fixture
def audit(tmp_path):
    write_metrics(tmp_path)
    write_checkpoint(tmp_path)
    for step in range(1, STEPS + 1):
        write_step(tmp_path, step)
    audit = soak_checks.Audit(tmp_path)
    assert not [*audit.faults(2, 3), *soak_checks.leftovers(tmp_path)]
    return audit


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda run: shutil.rmtree(run / "checkpoints"), "rl:12 has gone"),
        (lambda run: [write_checkpoint(run, step) for step in range(1, 5)], "5 checkpoints"),
        (lambda run: write_metrics(run, [*range(1, STEPS + 1), STEPS]), "each step once"),
        (lambda run: write_metrics(run, range(2, STEPS + 1)), "each step once"),
        (lambda run: write_metrics(run, seconds=2.0), "done again"),
        (lambda run: write_checkpoint(run, updates=11), "12 updates"),
        (lambda run: write_checkpoint(run, waiting=()), "lost, such as ('code', 0)"),
        (lambda run: write_checkpoint(run, waiting=(0, 5)), "twice, such as ('code', 5)"),
        (lambda run: (run / "rollouts/000010.jsonl").unlink(), "step 10 are missing"),
        (lambda run: (run / "rollouts/000005.jsonl").unlink(), "step 5 are missing"),
        (lambda run: (run / "rollouts/000008.jsonl").unlink(), "step 8 are missing"),
        (lambda run: write_step(run, 4, index=99), "step 4 have changed"),
        (lambda run: write_step(run, 13), "13 steps are kept"),
    ],
)
def test_the_audit_finds_each_kind_of_loss(audit, damage, fault):
    damage(audit.workdir)
    assert fault in "; ".join(audit.faults(2, 3))


def test_an_earlier_stage_must_keep_its_last_checkpoint(audit):
    audit.rows.insert(0, (soak_checks.Place(0, 1), b""))
    assert "the last checkpoint of sft has gone" in audit.faults(2, 3)


def test_what_was_pruned_for_a_step_that_a_kill_undid_is_not_missed(audit):
    write_metrics(audit.workdir, range(1, STEPS + 2))
    (audit.workdir / "rollouts/000010.jsonl").unlink()
    assert not [*audit.faults(2, 3)]
    write_metrics(audit.workdir)
    assert not [*audit.faults(2, 3)]


def test_leftovers_are_found(audit):
    for name in ("rollouts/.partial-1", "tensorboard/rl/a", "tensorboard/rl/b", "checkpoints/rl/13/policy"):
        write_lines(audit.workdir / name, [])
    expected = ["rollouts/.partial-1", "tensorboard/rl/*", "checkpoint rl:13"]
    assert soak_checks.leftovers(audit.workdir) == expected


def growth(name, values):
    flat = dict.fromkeys([*soak_checks.ALLOWED_GROWTH, "compilations"], 50)
    return [*soak_checks.growth_faults(soak_checks.quarters([flat | {name: x} for x in values]))]


@pytest.mark.parametrize("name", soak_checks.ALLOWED_GROWTH)
def test_growth_is_a_fault_unless_it_ends_with_the_warm_up(name):
    levels = "60 to 80" if name == "heap_in_use_mib" else "64.5 to 84.5"
    assert growth(name, range(50, 90)) == [f"{name} grew from {levels}"]
    assert not growth(name, [*range(50, 60), *[60] * 30])


@pytest.mark.parametrize(
    ("counts", "excess"),
    [
        ([16] * 183 + [*range(17, 41)], 24),
        ([*range(16, 86)] + [86] * 137, 66),
        ([16] * 206 + [17], 1),
        ([16] * 207, 0),
        ([16] * 2 + [18] * 18 + [21] * 187, 0),  # The first save, and the first evaluation.
    ],
)
def test_only_a_first_evaluation_or_save_may_compile_after_the_first_step(counts, excess):
    assert [int(fault.split()[0]) for fault in growth("compilations", counts)] == [excess] * bool(excess)


def test_a_leak_is_told_from_the_heap_being_seen_more_often_at_its_upper_level():
    seen = [260, 260, 278] * 2 + [260, 278, 278] * 2
    assert not growth("heap_in_use_mib", seen)
    assert growth("heap_in_use_mib", [x + step for step, x in enumerate(seen)])


def test_a_run_that_hangs_is_a_fault(audit, monkeypatch):
    monkeypatch.setattr(soak, "_PATIENCE", 0.1)
    life = soak.Life(["sleep", "60"], audit.workdir, audit)
    assert [*soak.live(life, "starting", 60, audit, None)] == ["it took no step for 0.1 seconds"]


@pytest.mark.skipif(sys.platform != "linux", reason="The soak reads /proc")
def test_an_orphan_that_stays_is_found():
    script = (
        "import subprocess; from experiments import soak; soak.adopt_orphans();"
        " subprocess.run('sleep 60 & true &', shell=True); print(soak.stray_processes(1))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=harness.ROOT) == b"['sleep']\n"


def test_the_heap_in_use_follows_what_is_held_and_not_its_peak():
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("The soak needs glibc 2.33")
    script = (
        "from experiments.soak_run import heap_in_use as used;"
        " before = used(); held = bytes(64 << 20); during = used(); del held;"
        " print(round((during - before) / 2**20), round((used() - before) / 2**20))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=harness.ROOT) == b"64 0\n"
