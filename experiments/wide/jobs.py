"""What an arm is given, and what it gives back.

An arm is a function from a `Job` to a `Done`. Its process calls it on the small input, and then on the large
one. It imports what it needs inside, so that its time and its memory are its own.
"""

import contextlib
import dataclasses
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Size = TypeVar("Size")
# What an arm keeps between its two calls, such as a server, is closed with this.
HELD = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Job:
    model: str  # A hub id or a folder.
    inputs: str  # The folder in which the inputs are kept between runs.
    started: float = 0.0  # When the arm's process was started, by `time.time`.
    large: bool = False
    scratch: str = ""  # An empty folder.

    def size(self, small: Size, large: Size) -> Size:
        return large if self.large else small

    def input(self, maker: "Maker") -> Path:
        """The folder that `maker` has filled for this size."""
        return Path(self.inputs, maker.__name__, self.size("small", "large"))


@dataclasses.dataclass(frozen=True)
class Done:
    amount: float  # Of work, in the case's unit.
    seconds: float | None = None  # If only a part of the call is to count.
    value: float | None = None  # A summary of the result, on which a peer must agree.
    least_seconds: float | None = None  # For a case whose limit is a part of its own work.


Arm = Callable[[Job], Done]
Maker = Callable[[Job, Path], None]


def command_line(name: str, *operands: Any, **flags: Any) -> list[str]:
    words = [name, *map(str, operands), *(f"--{flag}={x}" for flag, x in flags.items())]
    return [sys.executable, "-m", "mimo_jax", *words]


def command(name: str, *operands: Any, **flags: Any) -> list[str]:
    """Runs one of mimo-jax's commands, and returns the lines of its output."""
    done = subprocess.run(
        command_line(name, *operands, **flags), stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.splitlines()


def json_lines(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text().splitlines()]
