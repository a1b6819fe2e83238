"""The soak's checks. They read a workdir as docs/workdir.md describes it, without mimo-jax's readers."""

import collections
import hashlib
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

STAGES = ("sft", "rl")
_FIRST_STEPS = 5  # Whose rollouts are always kept, at a staleness of 4.
# How far a long life's last quarter may lie above its second: a share, plus a count.
ALLOWED_GROWTH = {
    "memory_mib": (0.03, 0),
    "heap_in_use_mib": (0.02, 0),
    "open_files": (0.1, 2),
    "threads": (0.1, 2),
    "mappings": (0.1, 0),
    "processes": (0.1, 4),  # Sandboxes come and go.
}
# The soak evaluates every 20 steps and saves more often. The first of each may compile, and a reading of the
# count may fall in the middle of either.
_STEPS_TO_FIRST_EVALUATION, _RISES_ALLOWED = 21, 4


class Place(NamedTuple):
    """Orders as a run proceeds."""

    stage: int = 0  # In `STAGES`.
    step: int = 0

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Place":
        return cls(STAGES.index(row["stage"]), row["step"])

    def __str__(self) -> str:
        return f"{STAGES[self.stage]}:{self.step}"


def checkpoints(workdir: Path, whole: bool = True) -> list[Place]:
    folders = [f for f in workdir.glob("checkpoints/*/*") if (f / "state.json").exists() == whole]
    return sorted(Place(STAGES.index(folder.parent.name), int(folder.name)) for folder in folders)


def steps_in(lines: bytes) -> list[tuple[Place, bytes]]:
    """Without evaluations, or a torn last line."""
    return [(Place.of(json.loads(line)), line) for line in lines.split(b"\n")[:-1] if b'"seconds"' in line]


class Audit:
    """Remembers all that a whole checkpoint has vouched for, since the run prunes its own record."""

    def __init__(self, workdir: Path) -> None:
        self.workdir, self.newest = workdir, Place()
        self.rows: list[tuple[Place, bytes]] = []
        self.tasks: dict[int, list[tuple[str, int]]] = {}  # Each RL step's sources and indices.
        self._digests: dict[int, bytes] = {}
        self._furthest = 0  # Pruning goes by the furthest step, even if a kill has since undone it.

    def follow(self) -> None:
        """Also while the run lives."""
        if (newest := max(checkpoints(self.workdir), default=Place())) <= self.newest:
            return
        rows = [(place, line) for place, line in self._rows() if self.newest < place <= newest]
        self.newest, self.rows = newest, self.rows + rows
        for place, _ in rows:
            if STAGES[place.stage] == "rl" and (file := self._rollouts(place.step)).exists():
                content = file.read_bytes()
                groups = {row["group"]: row for row in map(json.loads, content.split(b"\n")[:-1])}
                self.tasks[place.step] = [(row["source"], row["index"]) for row in groups.values()]
                self._digests[place.step] = hashlib.sha256(content).digest()

    def faults(self, keep_checkpoints: int, keep_rollouts: int) -> Iterator[str]:
        """Once the run's process has ended."""
        self.follow()
        if self.newest not in (whole := checkpoints(self.workdir)):
            yield f"the checkpoint {self.newest} has gone"
            return
        for stage in {place.stage for place, _ in self.rows} - {place.stage for place in whole}:
            yield f"the last checkpoint of {STAGES[stage]} has gone"
        # Each stage's last is kept, and a kill may come between a save and its pruning.
        if len(whole) > keep_checkpoints + len(STAGES):
            yield f"{len(whole)} checkpoints are kept"
        yield from self._faults_of_rows(rows := self._rows())
        if STAGES[self.newest.stage] == "rl":
            yield from self._faults_of_tasks()
            self._furthest = max(self._furthest, rows[-1][0].step if rows else 0)
            yield from self._faults_of_rollouts(self._furthest, keep_rollouts)

    def progress(self) -> dict[str, Any]:
        folder = self.workdir / "checkpoints" / STAGES[self.newest.stage] / str(self.newest.step)
        return json.loads((folder / "state.json").read_bytes())["progress"]

    def _rows(self) -> list[tuple[Place, bytes]]:
        return steps_in((self.workdir / "metrics.jsonl").read_bytes())

    def _rollouts(self, step: int) -> Path:
        return self.workdir / "rollouts" / f"{step:06d}.jsonl"

    def _faults_of_rows(self, rows: list[tuple[Place, bytes]]) -> Iterator[str]:
        places = [place for place, _ in rows]
        counts = sorted(collections.Counter(place.stage for place in places).items())
        expected = [Place(stage, step + 1) for stage, count in counts for step in range(count)]
        if places != expected or self.newest not in places:
            yield "metrics.jsonl does not have each step once, in order"
        if rows[: len(self.rows)] != self.rows:  # A row holds its step's time, so a second try differs.
            yield "a step before the newest checkpoint was dropped or done again"
        own = [json.loads(line) for place, line in self.rows if place.stage == self.newest.stage]
        if (updates := sum(not row["skipped"] for row in own)) != self.progress()["updates"]:
            yield f"the rows tell of {updates} updates, and the checkpoint of another number"

    def _faults_of_tasks(self) -> Iterator[str]:
        ledgers = self.progress()["stage"]["ledgers"]
        found = collections.Counter(task for tasks in self.tasks.values() for task in tasks)
        found.update((name, index) for name, own in ledgers.items() for index, _ in own["open"])
        due = collections.Counter(
            (name, index) for name, own in ledgers.items() for index in range(own["taken"])
        )
        for what, tasks in (("lost", due - found), ("counted twice", found - due)):
            if tasks:
                yield f"{len(tasks)} tasks are {what}, such as {min(tasks)}"

    def _faults_of_rollouts(self, last: int, keep: int) -> Iterator[str]:
        stored = {int(file.stem) for file in self.workdir.glob("rollouts/*.jsonl")}
        steps, stride = range(1, self.newest.step + 1), 1
        while stride < last / keep * 2:  # No finer than the rule's.
            stride *= 2
        due = {step for step in steps if step <= _FIRST_STEPS or step > last - keep or not step % stride}
        if missing := due - stored:
            yield f"the rollouts of step {min(missing)} are missing"
        if len(stored) > 2 * keep + _FIRST_STEPS + 1:  # One may not yet be pruned for.
            yield f"the rollouts of {len(stored)} steps are kept"
        for step in stored & self._digests.keys():
            if hashlib.sha256(self._rollouts(step).read_bytes()).digest() != self._digests[step]:
                yield f"the rollouts of step {step} have changed"


def leftovers(workdir: Path) -> list[str]:
    """What a kill may leave, and the next start must clear away."""
    partial = [file.relative_to(workdir).as_posix() for file in workdir.rglob(".partial-*")]
    events = [f"tensorboard/{f.name}/*" for f in workdir.glob("tensorboard/*") if len([*f.iterdir()]) > 1]
    return partial + events + [f"checkpoint {place}" for place in checkpoints(workdir, whole=False)]


def quarters(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """Each quantity's median in each quarter of one life's steps, but the heap's least.

    The heap in use has two levels within a step, and its median jumps between them. A leak raises both.
    """
    parts = [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)]

    def level(name: str, values: list[float]) -> float:
        return min(values) if name == "heap_in_use_mib" else statistics.median(values)

    names = (*ALLOWED_GROWTH, "compilations")
    levels = {name: [level(name, [each[name] for each in part]) for part in parts] for name in names}
    return levels | {"excess_compilations": _excess_compilations([each["compilations"] for each in samples])}


def _excess_compilations(counts: Sequence[int]) -> list[float]:
    """In each quarter, the compilations after the first step that no first evaluation or save explains."""
    rises = [at for at in range(1, len(counts)) if counts[at] > counts[at - 1]]
    excused = [at for at in rises if at <= _STEPS_TO_FIRST_EVALUATION][:_RISES_ALLOWED]
    excess = [0.0] * 4
    for at in rises[len(excused) :]:
        excess[4 * at // len(counts)] += counts[at] - counts[at - 1]
    return excess


def growth_faults(levels: Mapping[str, Sequence[float]]) -> Iterator[str]:
    """The first quarter is for warming up, but compilations count from the first step."""
    if excess := sum(levels["excess_compilations"]):
        yield f"{excess:g} compilations came after the first step, evaluation and save"
    for name, (share, count) in ALLOWED_GROWTH.items():
        _, second, _, last = levels[name]
        if last > second * (1 + share) + count:
            yield f"{name} grew from {second:g} to {last:g}"
