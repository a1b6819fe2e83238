"""The interface of environments: tasks, the episodes in which agents work on them, and verdicts."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from mimo_jax.agents.tools import Tool, call_tool
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.judges.base import Candidate, Judge
from mimo_jax.rl.types import PASS_REWARD, Task
from mimo_jax.sandbox.base import Sandbox, Sandboxes


@dataclasses.dataclass(frozen=True)
class Verdict:
    reward: float  # From 0, for doing nothing, to 1.
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Averaged into the metrics.
    reasons: tuple[str, ...] = ()  # Why it is short of 1, for people. The policy never sees them.
    work: Candidate | None = None  # What was handed in, for groupwise grading and audits.
    passed: bool | None = None  # Whether the task was done. None leaves that to `reward` and a threshold.

    def passes(self, pass_reward: float = PASS_REWARD) -> bool:
        return bool(self.reward >= pass_reward if self.passed is None else self.passed)


@dataclasses.dataclass(frozen=True)
class Solution:
    """A scripted policy. It writes the files (None deletes one), calls, runs the commands, and answers."""

    answer: str = ""
    calls: tuple[ToolCall, ...] = ()
    files: Mapping[str, str | bytes | None] = dataclasses.field(default_factory=dict)
    commands: tuple[str, ...] = ()  # For the workspace's shell.


@dataclasses.dataclass(frozen=True)
class Episode:
    """One rollout's world. With neither tools nor a workspace, the task has one turn."""

    grade: Callable[[str], Verdict | float]  # Of the agent's last reply. Called once, after it has stopped.
    tools: Sequence[Tool] = ()
    workspace: Sandbox | None = None  # A harness adds its own tools for this.
    # Gives the environment variables by which an agent on the host reaches the tools. It may start a server.
    variables: Callable[[], Mapping[str, str]] = dict

    def verdict(self, answer: str) -> Verdict:
        graded = self.grade(answer)
        return graded if isinstance(graded, Verdict) else Verdict(float(graded))

    def play(self, solution: Solution) -> Verdict:
        for path, content in solution.files.items():
            assert self.workspace is not None
            self.workspace.write(path, content)
        for call in solution.calls:
            call_tool(self.tools, call)
        for command in solution.commands:
            assert self.workspace is not None
            self.workspace.run(command)
        return self.verdict(solution.answer)


class Environment(abc.ABC):
    """Shared by all rollouts, from many threads. Keyword arguments of `__init__` are `env.options`.

    A bad row raises UserError, in `task`. A fault that is not the policy's raises InfrastructureError.
    Nothing that a policy can do raises anything.
    """

    # The rows of `generated:NAME:SPLIT`, as a function of the split: "train" or "test".
    generators: ClassVar[Mapping[str, Callable[[str], list[dict[str, Any]]]]] = {}

    def __init__(self, sandboxes: Sandboxes, judge: Judge) -> None:
        self.sandboxes, self.judge = sandboxes, judge

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        """Whether a row that names no `env`, as published ones do not, is of this environment."""
        return False

    def task(self, row: Row) -> Task:
        """Checks a row, quickly. The task's prompt is a chat, and its columns are the row's."""
        return task_from_row(row, prompt_format="chat")

    @abc.abstractmethod
    def start(self, task: Task) -> contextlib.AbstractContextManager[Episode]:
        """Sets up the task's fixed first state, and cleans up on the way out."""

    def solution(self, task: Task) -> Solution | None:
        """The reference, for audits and for SFT."""
        return None

    def compare(self, task: Task, verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
        """The verdicts of a group, once all are in."""
        return verdicts

    def audit(self, task: Task) -> list[str]:
        """What is wrong with a task, beyond what its reference and doing nothing would show."""
        return []

    def secrets(self, task: Task) -> list[str]:
        """Pieces of text that give the solution away, and that an agent must not be able to find."""
        return []

    def close(self) -> None:  # noqa: B027
        """Frees what episodes share, such as a browser."""
