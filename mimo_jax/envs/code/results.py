"""Reads the report of inside/runner.py. Policy code in the same process could have written any line."""

import dataclasses
import json
import time
from collections.abc import Mapping, Sequence

from mimo_jax.envs.code.inside.channel import MESSAGE
from mimo_jax.envs.code.programs import START_SECONDS, FailedToStart
from mimo_jax.errors import UserError
from mimo_jax.sandbox.base import Process


@dataclasses.dataclass(frozen=True)
class Results:
    problems: Mapping[str, str | None]  # For each reported test, its failure or None.
    notes: tuple[str, ...] = ()  # Such as a module that could not be imported.
    fault: str | None = None  # Why nothing in this run counts.
    limit: str | None = None  # The sandbox limit that caused the fault, if one did.

    def passed(self, test: str) -> bool:
        return self.fault is None and self.problems.get(test, "") is None

    def reasons(self, tests: Sequence[str]) -> list[str]:
        """Returns a few lines that say why these tests do not all pass, or none if they do."""
        if self.fault:
            return [self.fault, *self.notes[:3]]
        failed = [f"{t}: {self.problems.get(t, 'it did not run')}" for t in tests if not self.passed(t)]
        more = [f"and {len(failed) - 5} more tests"] if len(failed) > 5 else []
        return [*failed[:5], *more, *self.notes[:3]] if failed else []


def read_results(
    runner: Process, word: str, canary: str, seconds: float, code: Process | None = None
) -> Results:
    """Reads the lines that start with `word`, for up to `seconds` from when the runner is ready.

    `canary` names a test that must fail. If the policy's `code` runs in another process, calls are relayed
    to it, and its lines are never read as reports.
    """
    problems: dict[str, str | None] = {}
    notes, ready, ended, deadline = [], False, False, time.monotonic() + START_SECONDS
    while line := runner.readline(max(deadline - time.monotonic(), 0)).decode(errors="replace"):
        if code and line.startswith(MESSAGE.decode()):
            code.send(line[1:].encode())
            answer = code.readline(max(deadline - time.monotonic(), 0))
            if not (answer.startswith(MESSAGE) and answer.endswith(b"\n")) or time.monotonic() > deadline:
                runner.kill()
                break
            runner.send(answer[1:])
        match _parsed(line.removeprefix(word)) if line.startswith(word) else None:
            case ["no pytest"] if not ready:
                raise UserError(
                    "the tests need pytest, here or in the sandbox: run pip install 'mimo-jax[code]'"
                )
            case ["ready"] if not ready:
                ready, deadline = True, time.monotonic() + seconds
            case ["test", str(test), str() | None as problem]:
                problems[test] = problems.get(test) or (problem if problem is None else _line(problem))
            case ["note", str(note)]:
                notes.append(_line(note))
            case ["end"]:
                ended = True
    outcome, fault = runner.finish(), None
    if not ready:
        raise FailedToStart(outcome)
    if outcome.limit:
        fault = f"the tests went over the limit on {outcome.limit}"
    elif not ended:
        fault = f"the tests ended early, with status {outcome.status}"
    elif problems.pop(canary, None) is None:
        fault = "a test that must fail was not reported as failed"
    return Results(problems, tuple(notes), fault, outcome.limit)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _line(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())[:400] or "it failed"
