"""Copies the grading programs of inside/ into a sandbox, and builds the commands that run them."""

import functools
from importlib import resources

from mimo_jax.envs.code.inside.channel import READY
from mimo_jax.errors import InfrastructureError
from mimo_jax.sandbox.base import Outcome, Process, last_words

START_SECONDS = 120.0  # For Python to start, on a busy machine.
FOLDER = ".grader"  # In the working folder.
# Hashes are fixed so that the order of a set, and with it a reward, is the same on every run.
VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}


class FailedToStart(InfrastructureError):
    """A program ended before it had run any of the policy's code."""

    def __init__(self, outcome: Outcome) -> None:
        said = last_words(outcome.stderr) or f"status {outcome.status}"
        cause = f"it passed the {outcome.limit} limit" if outcome.limit else said
        super().__init__(f"the verifier did not start in the sandbox, which needs python3: {cause}")


def await_ready(process: Process) -> None:
    if not process.readline(START_SECONDS).startswith(READY):
        raise FailedToStart(process.finish())


@functools.cache
def program_files(*modules: str) -> dict[str, bytes]:
    inside = resources.files(__package__) / "inside"
    names = [f"{module}.py" for module in ("__init__", *modules)]
    return {f"{FOLDER}/_grader/{name}": (inside / name).read_bytes() for name in names}


def program_command(module: str, *options: str) -> list[str]:
    """Returns the command. The working folder is off the import path, so it cannot shadow a library."""
    path = f"sys.path[:] = [{FOLDER!r}, *filter(None, sys.path)]"
    return ["python3", *options, "-c", f"import sys; {path}; from _grader.{module} import main; main()"]
