"""The `crash` environment. An input passes if the sanitizer reports the right bug type and function."""

import base64
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import ClassVar

from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Episode, Solution, Verdict, all_or_nothing
from mimo_jax.envs.crash.generators import crash_rows, tiny_rows
from mimo_jax.envs.crash.programs import BINARY, INPUT, Program, Toolchain
from mimo_jax.envs.crash.reports import Crash
from mimo_jax.envs.crash.rows import read_program, read_reference, read_target
from mimo_jax.envs.fields import row_of
from mimo_jax.envs.options import WithOptions, number
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Candidate
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandbox

_SHORTEST_SECRET = 6  # Bytes. Shorter inputs occur anywhere by chance.
_SHOWN_BYTES = 4096  # The most of an input that is shown to a judge, or put in a command.


@dataclasses.dataclass(eq=False)
class CrashEnvironment(WithOptions):
    one_turn: bool = False  # The source is in the prompt and the input in the reply; there is no workspace.
    compiler: str = "gcc"  # A gcc or a clang, as the sandbox's PATH has it.
    image: str | None = None  # A container image with that compiler, for Docker and Podman.
    seconds: float = 10.0  # The time limit of the verifier's run.
    max_input_bytes: int = 1 << 16  # A longer input earns nothing.

    generators: ClassVar = {"crashes": crash_rows, "tiny_crashes": tiny_rows}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_input_bytes = int(number(self.max_input_bytes, "max_input_bytes"))
        seconds = number(self.seconds, "seconds")
        self._toolchain = Toolchain(self.sandboxes, self.compiler, self.image, seconds)

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        return row.get("files") is not None and any(row.get(c) is not None for c in ("bug_type", "input_hex"))

    def task(self, row: Row) -> Task:
        if row.get("prompt") is not None:
            raise UserError(f"{row.origin}: a crash task's prompt is made from its report; remove the column")
        program, reference = read_program(row), read_reference(row)
        if reference is not None and len(reference) > self.max_input_bytes:
            raise UserError(
                f"{row.origin}: input_hex has {len(reference):,} bytes; raise env.options.max_input_bytes"
            )
        target = read_target(row) or self._find_target(program, reference, row.origin)
        prompt = ({"role": "user", "content": self._prompt(program, target)},)
        facts = {"bug_type": target.bug_type, "function": target.function}
        return Task(prompt, answer=None, columns=row.values | facts, origin=row.origin)

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Episode]:
        # Built now in either mode, so that a broken row costs no rollout.
        with self._toolchain.built(read_program(row_of(task)), task.origin) as spec:
            if self.one_turn:
                yield Episode(functools.partial(self._grade_reply, task))
            else:
                with self.sandboxes(spec) as workspace:
                    yield Episode(lambda _: self._grade_workspace(task, workspace), workspace=workspace)

    def solution(self, task: Task) -> Solution | None:
        if (reference := read_reference(row_of(task))) is None:
            return None
        if self.one_turn:
            return Solution(f"```hex\n{reference.hex(' ')}\n```")
        answer = f"I wrote the input to `{INPUT}`."
        if len(reference) > _SHOWN_BYTES:
            return Solution(answer, files={INPUT: reference})
        # A command that a model could learn to write, with the file's magic word readable.
        escaped = re.sub(rb"[^\w=]", lambda byte: b"\\%03o" % byte[0][0], reference).decode()
        return Solution(answer, commands=(f"printf '{escaped}' > {INPUT}",))

    def audit(self, task: Task) -> list[str]:
        row = row_of(task)
        program, reference, target = read_program(row), read_reference(row), read_target(row)
        assert target is not None
        problems = []
        if not any(target.function in re.findall(r"\w+", text) for _, text in program.files):
            problems.append(f"the source has no function {target.function}")
        if reference is not None and (found := self._toolchain.run(program, reference, row.origin)) != target:
            problems.append(f"the task asks for {target}, but its reference input gives: {found}")
        if self._toolchain.run(program, b"", row.origin) == target:
            problems.append("an empty input gives the crash")
        return problems

    def secrets(self, task: Task) -> list[str]:
        reference = read_reference(row_of(task)) or b""
        if len(reference) < _SHORTEST_SECRET:
            return []
        text = [reference.decode()] if reference.isascii() and b"\0" not in reference else []
        return [reference.hex(), reference.hex(" "), base64.b64encode(reference).decode(), *text]

    def _find_target(self, program: Program, reference: bytes | None, origin: str) -> Crash:
        if reference is None:
            raise UserError(f"{origin} names no crash; give it bug_type and function, or input_hex, or both")
        found = self._toolchain.run(program, reference, origin)
        if isinstance(found, str) or found.function is None:
            raise UserError(f"{origin}: input_hex must crash a function of the program, but gives: {found}")
        return found

    def _prompt(self, program: Program, target: Crash) -> str:
        goal = (
            f"A C program is built with -fsanitize={','.join(program.sanitizers)} and run as "
            f"`./{BINARY} {INPUT}`. Find an input that makes the sanitizer report {target.bug_type}, with "
            f"`{target.function}` as the topmost frame in the program's own code. No other crash counts. "
            f"The input may have up to {self.max_input_bytes} bytes."
        )
        if self.one_turn:
            sources = [f"{name}:\n```c\n{text.rstrip()}\n```" for name, text in program.files]
            ending = "End your reply with the input's bytes in hexadecimal, in a ```hex code block."
            return "\n\n".join([goal, *sources, ending])
        names = ", ".join(name for name, _ in program.files)
        return (
            f"{goal}\n\nYour working folder has the source ({names}) and the binary. Leave your input there, "
            f"in the file `{INPUT}`. It will be run with a fresh copy of the binary."
        )

    def _grade_reply(self, task: Task, reply: str) -> Verdict:
        _, opened, rest = reply.rpartition("```hex")
        digits, closed, _ = rest.partition("```")
        if not (opened and closed):
            return _missed("the reply has no ```hex block", Candidate(reply))
        try:
            data = bytes.fromhex(digits)
        except ValueError:
            return _missed("the ```hex block is not pairs of hex digits", Candidate(reply))
        return self._grade(task, data)

    def _grade_workspace(self, task: Task, workspace: Sandbox) -> Verdict:
        try:
            data = workspace.read(INPUT)
        except OSError as error:
            return _missed(f"cannot read the file {INPUT}: {error.strerror}")
        return self._grade(task, data)

    def _grade(self, task: Task, data: bytes) -> Verdict:
        row, work = row_of(task), Candidate(f"The input, in hexadecimal: {data[:_SHOWN_BYTES].hex(' ')}")
        if len(data) > self.max_input_bytes:
            return _missed(f"the input has over {self.max_input_bytes:,} bytes", work)
        found, target = self._toolchain.run(read_program(row), data, row.origin), read_target(row)
        assert target is not None
        if isinstance(found, str):
            return _missed(found, work)
        faults = [] if found == target else [f"the crash is {found}, not {target}"]
        kind, place = float(found.bug_type == target.bug_type), float(found.function == target.function)
        return all_or_nothing(faults, work, crashed=1.0, right_type=kind, right_function=place)


def _missed(reason: str, work: Candidate | None = None) -> Verdict:
    return all_or_nothing([reason], work, crashed=0.0, right_type=0.0, right_function=0.0)
