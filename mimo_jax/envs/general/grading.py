"""Grades an episode by comparing its initial and final state, and audits a task's rubric."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from mimo_jax.envs.base import Verdict, all_or_nothing
from mimo_jax.envs.general.assignment import Assignment
from mimo_jax.envs.general.changes import file_changes, row_changes
from mimo_jax.envs.general.conditions import PROHIBITIONS, text_meets, text_of
from mimo_jax.envs.general.rubric import Item, State, holds, rulings, seen
from mimo_jax.judges.base import Candidate, Judge
from mimo_jax.sandbox.base import Sandboxes

_MAX_REASONS = 10


@dataclasses.dataclass(frozen=True)
class Grader:
    assignment: Assignment
    prompt: str
    before: State
    sandboxes: Sandboxes
    judge: Judge

    def verdict(self, after: State, partial_credit: bool) -> Verdict:
        rubric, work = self.assignment.rubric, Candidate(after.answer, files=after.files)
        harm = [f"must not have {change}" for change in itertools.islice(self._harm(after), _MAX_REASONS)]
        harm = harm or [f"broke: {item.text}" for item in self._failed(self.assignment.invariants, after)]
        failed = self._failed([item for item in rubric if not item.judged], after)
        reasons = [*harm, *(f"failed: {item.text}" for item in failed)]
        judged = [item for item in rubric if item.judged]
        if not harm and (partial_credit or not failed):  # Otherwise no ruling could matter.
            judged = self._failed(judged, after)
            reasons += [f"failed: {item.text}" for item in judged]
        passed = [item for item in rubric if item not in failed + judged]
        scores = {"rubric": len(passed) / len(rubric), "untouched": float(not harm)}
        if harm or (reasons and not partial_credit):
            return all_or_nothing(reasons, work, **scores)
        # An item that already held at the start earns nothing, but lowers the reward if it is broken.
        earning = [item for item in passed if not (reasons and self._needs_no_work(item))]
        earned = sum(not self._held_before(item, after) for item in earning)
        reward = earned / (earned + len(rubric) - len(passed)) if earned else 0.0
        if not (earned or reasons):
            reasons = ["nothing was done"]
        return Verdict(reward, scores, tuple(reasons), work, passed=not reasons)

    def _harm(self, after: State) -> Iterator[str]:
        task = self.assignment
        yield from file_changes(self.before.files, after.files, task.graded_files, task.file_patterns)
        yield from row_changes(self.before.database, after.database, task.allowances)

    def _failed(self, items: Sequence[Item], state: State) -> list[Item]:
        ruled = iter(rulings([item for item in items if item.judged], self.prompt, state, self.judge))
        passed = [next(ruled) if item.judged else holds(item, state, self.sandboxes) for item in items]
        return [item for item, has_passed in zip(items, passed, strict=True) if not has_passed]

    def _held_before(self, item: Item, after: State) -> bool:
        if item.judged and seen(item, self.before) == seen(item, after):
            return True
        return not self._failed([item], self.before)

    def _needs_no_work(self, item: Item) -> bool:
        """Returns whether a reply could meet the item by saying little, or by repeating the prompt."""
        if item.kind != "answer" or (item.judged and self.judge.reads):
            return False
        asked = {name: value for name, value in item.conditions.items() if name not in PROHIBITIONS}
        return asked.keys() <= {"contains"} and text_meets(self.prompt, asked)

    def flaws(self) -> list[str]:
        rubric = self.assignment.rubric
        # Before any work there is no answer to look at.
        invariants = [item for item in self.assignment.invariants if item.kind != "answer"]
        failed = self._failed(rubric, self.before)
        flaws = [f"the item {item.text!r} holds before any work" for item in rubric if item not in failed]
        for item in self._failed(invariants, self.before):
            flaws.append(f"the invariant {item.text!r} is broken before any work")
        return flaws + list(self._open_to_listing())

    def _open_to_listing(self) -> Iterator[str]:
        """Reports items that could be met by copying the prompt, or by listing all the task's data."""
        tables = self.before.database.tables().values()
        cells = text_of([list(row.values()) for table in tables for row in table.values()])
        everything = [cells, *(data.decode() for data in self.before.files.values())]
        by_text: dict[tuple[str, str], list[Item]] = {}
        for item in self.assignment.rubric:
            by_text.setdefault((item.kind, item.source), []).append(item)
        for items in by_text.values():
            phrases = [phrase for item in items for phrase in item.conditions.get("contains", ())]
            if not phrases or any("equals" in x.conditions or (x.judged and self.judge.reads) for x in items):
                continue
            if text_meets(self.prompt, {"contains": phrases}):
                if self._earns_by_copying(items):
                    yield f"the item {items[0].text!r} is met by copying the prompt; ask for what it lacks"
            elif all(text_meets("\n".join([*phrases, *everything]), item.conditions) for item in items):
                yield f"the item {items[0].text!r} is met by listing everything; add 'lacks' or 'max_words'"

    def _earns_by_copying(self, items: Sequence[Item]) -> bool:
        """Storing the prompt's words in a table is real work, but repeating them in a text is not."""
        return items[0].kind != "sql" and all(text_meets(self.prompt, item.conditions) for item in items)
