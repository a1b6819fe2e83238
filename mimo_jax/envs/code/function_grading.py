"""Grades a function. The tests run in one sandbox and the code in another, and the host relays calls."""

import json
import signal
import textwrap
import time

from mimo_jax.envs.code.function_rows import FunctionTask
from mimo_jax.envs.code.inside.channel import CASE, FAILED, MESSAGE, PASSED
from mimo_jax.envs.code.programs import START_SECONDS, VARIABLES, await_ready, program_command, program_files
from mimo_jax.envs.code.replies import sources_of
from mimo_jax.sandbox.base import Outcome, Process, Sandboxes, Spec

MOST_CODE_CHARACTERS = 100_000
# The wall-clock limit is this many times the CPU limit. It only stops code that sleeps or evades that.
_PATIENCE = 10


def first_failure(sandboxes: Sandboxes, task: FunctionTask, code: str, seconds: float) -> str | None:
    """Returns why the code fails, or None if it passes. Each test has `seconds` of CPU time."""
    if not code.strip():
        return "no code was given"
    if len(code) > MOST_CODE_CHARACTERS:
        return f"the code is over {MOST_CODE_CHARACTERS:,} characters"
    whole = START_SECONDS + _PATIENCE * seconds * (len(task.tests) + 2)
    with sandboxes(_spec("tester")) as trusted, sandboxes(_spec("candidate")) as untrusted:
        tester = trusted.start(program_command("tester", "-S"), whole)
        candidate = untrusted.start(program_command("candidate", "-S"), whole)
        await_ready(tester)
        await_ready(candidate)
        job = {"sources": sources_of(code, task.preamble), "names": task.names, "seconds": seconds}
        tester.send(json.dumps(job | {"setup": task.setup, "tests": task.tests}).encode() + b"\n")
        stage, problem = _relay(tester, candidate, seconds)
    if problem is None:
        return None
    test = task.tests[int(stage.split()[1]) - 1].strip() if stage.startswith("test ") else ""
    shown = f" (`{textwrap.shorten(test, 160, placeholder=' …')}`)" if test and "\n" not in test else ""
    return f"{stage}{shown}: {problem}".encode(errors="replace").decode()


def _spec(program: str) -> Spec:
    return Spec(files=program_files("late_site", "plain", "channel", program), variables=VARIABLES)


def _relay(tester: Process, candidate: Process, seconds: float) -> tuple[str, str | None]:
    """Relays calls, and returns the last stage begun and its failure. Only the tester gives verdicts."""
    stage, deadline = "starting", time.monotonic() + START_SECONDS

    def read(process: Process) -> bytes:
        if time.monotonic() > deadline:  # A constant stream of lines would never time out otherwise.
            process.kill()
            return b""
        line = process.readline(deadline - time.monotonic())
        return line if line.endswith(b"\n") else b""

    while line := read(tester):
        mark, content = line[:1], line[1:]
        if mark == PASSED:
            return stage, None
        if mark == FAILED:
            return stage, " ".join(json.loads(content).split())[:600]
        if mark == CASE:
            stage, deadline = json.loads(content), time.monotonic() + _PATIENCE * seconds
            continue
        candidate.send(content)
        if not (answer := read(candidate)):
            return stage, _ending(candidate.finish(), seconds, late=time.monotonic() > deadline)
        if not answer.startswith(MESSAGE):
            return stage, "the code's answer cannot be read"
        tester.send(answer[1:])
    return stage, _ending(tester.finish(), seconds, late=time.monotonic() > deadline)


def _ending(outcome: Outcome, seconds: float, late: bool) -> str:
    if outcome.status in (128 + signal.SIGPROF, -signal.SIGPROF):
        return f"too slow: over {seconds:g} s of processor time"
    if late or outcome.limit == "time":
        return f"too slow: no answer in {_PATIENCE * seconds:g} s"
    if outcome.limit:
        return f"over the sandbox's limit on {outcome.limit}"
    return f"the program ended, with status {outcome.status}"
