"""The interface of environments: what a task is, how one rollout is set up, and how it is graded."""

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
    """The result of grading one rollout.

    Attributes:
      reward: From 0, for doing nothing, to 1.
      scores: Further numbers by name, which are averaged into the metrics.
      reasons: Why the reward is below 1. They are stored for people to read, and the policy never sees them.
      work: What the policy handed in, for groupwise grading and for audits.
      passed: Whether the task was done. If None, `reward` is compared with the pass threshold.
    """

    reward: float
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    work: Candidate | None = None
    passed: bool | None = None

    def passes(self, pass_reward: float = PASS_REWARD) -> bool:
        return bool(self.reward >= pass_reward if self.passed is None else self.passed)


def all_or_nothing(faults: Sequence[str], work: Candidate | None = None, **scores: float) -> Verdict:
    return Verdict(float(not faults), scores, tuple(faults), work, passed=not faults)


@dataclasses.dataclass(frozen=True)
class Solution:
    """A scripted policy that solves a task. Its parts are played in the order below.

    Attributes:
      files: Files to write in the workspace, by path. None deletes a file.
      calls: Calls to the episode's tools.
      commands: Shell commands to run in the workspace.
      answer: The final reply.
    """

    answer: str = ""
    calls: tuple[ToolCall, ...] = ()
    files: Mapping[str, str | bytes | None] = dataclasses.field(default_factory=dict)
    commands: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Episode:
    """The state of one rollout. With neither tools nor a workspace, the task has a single turn.

    Attributes:
      grade: Takes the final reply without its reasoning, and returns a reward or a `Verdict`. It is called
        once, after the agent has stopped.
      tools: The tools that the policy may call.
      workspace: A sandbox, for which the harness adds its own shell and file tools.
      variables: Returns the environment variables through which an agent on the host reaches the tools.
        It may start a server for that.
    """

    grade: Callable[[str], Verdict | float]
    tools: Sequence[Tool] = ()
    workspace: Sandbox | None = None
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
    """Turns rows into tasks, sets up each rollout, and grades it. A subclass needs only `start`.

    One instance serves all rollouts from many threads, so keep a rollout's state inside `start`. Whatever
    the policy does should lead to a low reward, and never to an exception.

    Args:
      sandboxes: A function that makes a sandbox from a `SandboxSpec`.
      judge: The config's judge. A subclass may take further keyword arguments, which `env.options` sets.
    """

    # For `generated:NAME:SPLIT`: by name, a function from the split ("train" or "test") to its rows.
    generators: ClassVar[Mapping[str, Callable[[str], list[dict[str, Any]]]]] = {}

    def __init__(self, sandboxes: Sandboxes, judge: Judge) -> None:
        self.sandboxes, self.judge = sandboxes, judge

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        """Returns whether a row without an `env` column, as in a published set, is of this environment."""
        return False

    def task(self, row: Row) -> Task:
        """Checks a row, and makes its task. This runs for every row of a file, so keep it quick.

        Args:
          row: The row's `values` by column, and its `origin` for messages.

        Returns:
          A task whose prompt is a chat, and whose columns are the row's.

        Raises:
          UserError: If the row is not valid.
        """
        return task_from_row(row, prompt_format="chat")

    @abc.abstractmethod
    def start(self, task: Task) -> contextlib.AbstractContextManager[Episode]:
        """Sets up one rollout, in the same initial state every time.

        Args:
          task: A task that the method `task` made.

        Returns:
          A context manager that yields the `Episode`, and cleans up when it exits.

        Raises:
          InfrastructureError: If something broke that no policy could have broken.
        """

    def solution(self, task: Task) -> Solution | None:
        """Returns the task's reference solution, which audits play and SFT learns, or None."""
        return None

    def compare(self, task: Task, verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
        """Takes the verdicts of a whole group, and returns them in order, perhaps with new rewards."""
        return verdicts

    def audit(self, task: Task) -> list[str]:
        """Returns a line for each fault that grading the reference or an idle policy would not show."""
        return []

    def secrets(self, task: Task) -> list[str]:
        """Returns the texts that give the solution away. `tasks probe` checks that none can be found."""
        return []

    def close(self) -> None:  # noqa: B027
        """Frees what episodes share, such as a browser."""
