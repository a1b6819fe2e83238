"""Trains `mixed`: its SFT, and then an hour of RL that is stopped at random. It needs Linux.

After each stop it checks that nothing is lost and nothing is left behind. A restart would hide a leak, so one
life takes a third of the time, and in it memory, open files, threads and the count of compilations must stay
flat. Compilations are counted in JAX's own log, which also lists programs that come from the cache.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments import harness, soak_checks
from experiments.soak_checks import Audit, Place

_KEYS: dict[str, Any] = {
    "steps": 1_000_000,
    "optimizer.learning_rate": 1e-5,  # So slow that groups stay informative, and every step updates.
    # The rest bring more steps, evaluations, saves and pruning into the hour.
    "rollout.prompts": 8,
    "sft.eval_every": 100,
    "eval.every": 20,
    "eval.limit": 16,
    "checkpoint.every": 3,
    "checkpoint.keep": 2,
    "log.keep_rollouts": 10,
}
# How a short life ends: SIGKILL before its first step, at any time after it, or inside a save; or SIGTERM.
_ENDS = ("starting", "running", "running", "saving", "saving", "sigterm")
_LONGEST_WAIT = {"starting": 30.0, "running": 45.0, "saving": 30.0, "sigterm": 45.0}  # In seconds.
_PATIENCE = 600.0  # Seconds without a step, or to obey SIGTERM.
_ORPHAN_SECONDS = 15.0
_COMPILED = re.compile(r"Finished XLA compilation of (\S+)")
_PR_SET_CHILD_SUBREAPER = 36


class Life:
    """One process of the run, watched from outside."""

    def __init__(self, command: list[str], scratch: Path, audit: Audit) -> None:
        self._audit, self._log, self._metrics = audit, scratch / "log", audit.workdir / "metrics.jsonl"
        self.samples: list[dict[str, Any]] = []  # One for each step that is seen.
        self._seen, self.start = self._last_row(), time.monotonic()
        self._resumed, self._advanced = audit.newest, self.start
        self._heap = scratch / "heap"
        own = {"TMPDIR": str(scratch / "tmp"), "JAX_LOG_COMPILES": "1", "SOAK_HEAP": str(self._heap)}
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)

    @property
    def said(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def hangs(self) -> bool:
        return time.monotonic() > self._advanced + _PATIENCE

    def watch(self, seconds: float) -> Iterator[None]:
        """Yields every few milliseconds, for so long, or until the run ends or hangs."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline and not self.hangs:
            if (row := self._last_row()) != self._seen:
                self._seen = row
                self._audit.follow()
                if row and (place := row[0]) > self._resumed:
                    self._sample(place)
            yield
            time.sleep(0.05)

    def wait(self, seconds: float) -> None:
        for _ in self.watch(seconds):
            pass

    def end(self, how: signal.Signals) -> int:
        """Signals the run alone: its children must go by themselves."""
        self.process.send_signal(how)
        try:
            return self.process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            return self.end(signal.SIGKILL)

    def _last_row(self) -> tuple[Place, bytes] | None:
        with contextlib.suppress(IndexError), open(self._metrics, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 2**15, 0))
            *_, line, _ = b"", *file.read().split(b"\n")
            return soak_checks.steps_in(line + b"\n")[0]
        return None

    def _sample(self, place: Place) -> None:
        self._advanced, folder = time.monotonic(), Path("/proc", str(self.process.pid))
        with contextlib.suppress(OSError, KeyError):  # It has just ended.
            status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
            sample = {
                "step": str(place),
                "seconds": round(self._advanced - self.start),
                "memory_mib": int(status["RssAnon"].split()[0]) >> 10,  # Not libraries: those come and go.
                "heap_in_use_mib": int(self._heap.read_bytes() or 0) >> 20,
                "open_files": len(os.listdir(folder / "fd")),
                "threads": int(status["Threads"]),
                "compilations": len(_COMPILED.findall(self.said)),
                "mappings": (folder / "maps").read_bytes().count(b"\n"),
                "processes": len(children(self.process.pid)),
            }
            self.samples.append(sample)
            print(json.dumps(sample), file=sys.stderr, flush=True)


def children(parent: int) -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(file.parent.name))
    return found


def adopt_orphans() -> None:
    """Makes this process the parent of whatever outlives a run."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot adopt orphans")


def stray_processes(patience: float = _ORPHAN_SECONDS) -> list[str]:
    """Ends the orphans that do not end by themselves, and returns their names."""
    deadline, strays = time.monotonic() + patience, []
    while orphans := children(os.getpid()):
        for pid in orphans:
            if not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() > deadline:
                strays.append(Path(f"/proc/{pid}/comm").read_text().strip())
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        time.sleep(0.05)
    return strays


def live(life: Life, end: str, seconds: float, audit: Audit, rng: random.Random) -> Iterator[str]:
    """Ends it `seconds` after its first step, or after its start. Yields the faults."""
    if end != "starting":
        next((None for _ in life.watch(_PATIENCE) if life.samples), None)
    life.wait(seconds)
    if end == "saving":
        for _ in life.watch(_PATIENCE):
            if max(soak_checks.checkpoints(audit.workdir, whole=False), default=Place()) > audit.newest:
                time.sleep(rng.uniform(0, 0.3))
                break
    how, expected = (signal.SIGTERM, 0) if end == "sigterm" else (signal.SIGKILL, -signal.SIGKILL)
    if life.hangs:
        yield f"it took no step for {_PATIENCE:g} seconds"
    ended_early = life.process.poll() is not None
    if life.end(how) != expected or ended_early or "Traceback" in life.said:
        print(life.said[-4000:], file=sys.stderr)
        yield f"it ended with status {life.process.returncode}{' by itself' * ended_early}, or a traceback"
    if end != "starting" and not life.samples:
        yield "it took no step"


def one_life(
    command: list[str], scratch: Path, audit: Audit, end: str, seconds: float, rng: random.Random
) -> tuple[Life, dict[str, Any]]:
    before, litter = audit.newest, {*os.listdir(scratch / "tmp")}
    life = Life(command, scratch, audit)
    try:
        faults = [*live(life, end, seconds, audit, rng)]
    finally:
        life.end(signal.SIGKILL)
    lasted = time.monotonic() - life.start
    faults += [f"{name} outlived it" for name in stray_processes()]
    faults += [f"it left {name} in the temporary folder" for name in {*os.listdir(scratch / "tmp")} - litter]
    faults += audit.faults(_KEYS["checkpoint.keep"], _KEYS["log.keep_rollouts"])
    resumed = re.search(r"Resuming from .*@(\S+)", life.said)
    if life.samples and not (resumed and resumed[1] == str(before)):
        faults.append(f"it did not go on from {before}")
    rows = soak_checks.steps_in((audit.workdir / "metrics.jsonl").read_bytes())
    unsaved = sum(place > audit.newest for place, _ in rows)
    if end == "sigterm":
        faults += [f"it left {name} in the workdir" for name in soak_checks.leftovers(audit.workdir)]
        faults += [f"it did not save its last {unsaved} steps"] * bool(unsaved)
    unfinished = soak_checks.checkpoints(audit.workdir, whole=False)
    return life, {
        "end": end,
        "seconds": lasted,
        "from": str(before),
        "saved": str(audit.newest),
        "unsaved_steps": unsaved,
        "inside_a_save": bool(life.samples) and max(unfinished, default=Place()) > audit.newest,
        "last_sample": life.samples[-1] if life.samples else None,
        "workdir_mib": sum(f.stat().st_size for f in audit.workdir.rglob("*") if f.is_file()) / 2**20,
        "faults": faults,
    }


def soak(flags: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    keys = [*(f"--config.{key}={value}" for key, value in _KEYS.items()), *flags.flags.split()]
    audit, rng, total = Audit(scratch / "run"), random.Random(flags.seed), 60 * flags.minutes
    arguments = ["train", "--config=mixed", *keys, f"--workdir={audit.workdir}"]
    command = [sys.executable, "-m", "experiments.soak_run", *arguments]
    (scratch / "tmp").mkdir(parents=True, exist_ok=True)
    if not soak_checks.checkpoints(audit.workdir):
        only_sft = ["--config.steps=0", "--config.checkpoint.every=0"]
        subprocess.run([sys.executable, "-m", "mimo_jax", *arguments, *only_sft], check=True)
    audit.follow()
    adopt_orphans()
    start, lives, ends, long = time.monotonic(), [], [], None
    while True:
        elapsed = time.monotonic() - start
        ends = ends or rng.sample(_ENDS, len(_ENDS))
        is_long = long is None and elapsed > total / 6
        is_last = elapsed > total and not is_long
        end = "running" if is_long else "sigterm" if is_last else ends.pop()
        seconds = total / 3 if is_long else rng.uniform(0, _LONGEST_WAIT[end])
        life, outcome = one_life(command, scratch, audit, end, seconds, rng)
        if is_long and len(life.samples) >= 4:
            long = {"life": len(lives), "seconds": outcome["seconds"], **flatness(life)}
            outcome["faults"] += soak_checks.growth_faults(long["quarters"])
            outcome["faults"] += ["JAX's log names no compilation"] * (not _COMPILED.search(life.said))
        lives.append(outcome)
        print(json.dumps(outcome), file=sys.stderr, flush=True)
        if is_last:
            break
    faults = [f"life {number}: {fault}" for number, each in enumerate(lives) for fault in each["faults"]]
    faults += ["no kill fell inside a save"] * (not any(each["inside_a_save"] for each in lives))
    return {
        "seed": flags.seed,
        "flags": keys,
        "minutes": (time.monotonic() - start) / 60,
        "faults": faults + ["no long life took four steps"] * (long is None),
        "totals": totals(audit, lives),
        "long_life": long,
        "lives": lives,
    }


def flatness(life: Life) -> dict[str, Any]:
    programs = _COMPILED.findall(life.said)
    return {
        "quarters": soak_checks.quarters(life.samples),
        "compiled_after_first_step": programs[life.samples[0]["compilations"] :],
        "columns": " ".join(life.samples[0]),
        "samples": [" ".join(map(str, sample.values())) for sample in life.samples],
    }


def totals(audit: Audit, lives: list[dict[str, Any]]) -> dict[str, Any]:
    rows = [json.loads(line) for _, line in audit.rows]
    ledgers = audit.progress()["stage"]["ledgers"].values() if audit.tasks else ()
    return {
        "steps": {row["stage"]: row["step"] for row in rows},
        "steps_without_update": sum(row["skipped"] for row in rows),
        "sigkills": sum(life["end"] != "sigterm" for life in lives),
        "sigkills_inside_a_save": sum(life["inside_a_save"] for life in lives),
        "sigterms": sum(life["end"] == "sigterm" for life in lives),
        "tasks_dispatched": sum(ledger["taken"] for ledger in ledgers),
        "tasks_in_rollouts": sum(map(len, audit.tasks.values())),
        "tasks_open": sum(len(ledger["open"]) for ledger in ledgers),
        "steps_with_stored_rollouts": len([*audit.workdir.glob("rollouts/*.jsonl")]),
    }


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return soak(flags, Path(flags.folder or scratch).resolve())


def show(result: dict[str, Any]) -> str:
    quarters = result["long_life"]["quarters"] if result["long_life"] else {}
    growth = harness.table(["Long life's quarter", *"1234"], [[name, *x] for name, x in quarters.items()])
    return "\n".join([json.dumps(result["totals"]), growth, *(result["faults"] or ["No faults."])])


if __name__ == "__main__":
    parser = harness.make_parser("soak", __doc__)
    parser.add_argument("--minutes", type=harness.count, default=60, help="Default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="Of the kills")
    parser.add_argument("--flags", default="", help="More for mimo-jax train, such as --config.sft.steps=5")
    parser.add_argument(
        "--folder", help="Keeps the run, in run/. If that is there, it must have just ended its SFT"
    )
    sys.exit(bool(harness.run(parser, measure, show)["faults"]))
