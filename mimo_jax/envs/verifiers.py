"""The built-in rewards: 1 for a right answer, else 0. Each is a reward function in verl's convention."""

from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from mimo_jax.envs import numbers
from mimo_jax.envs.workers import Died, NotStarted, Workers
from mimo_jax.errors import UserError
from mimo_jax.plugins import require_extra


def _as_text(reference: Any) -> str:
    if isinstance(reference, float | Decimal):
        return format(Decimal(str(reference)), "f")
    if reference is None or isinstance(reference, list | tuple | dict | bytes):
        raise ValueError(
            f"{reference!r:.60} is not text or a number; give one value, or write your own reward"
        )
    return str(reference)


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else "…" + text[-60:])


class NumberVerifier:
    """The answer's final number equals the reference's."""

    def __call__(self, solution_str: str, ground_truth: Any) -> float:
        reference, answer = self.check_reference(ground_truth), numbers.final_number(solution_str)
        if answer is None or (answer.is_undone_division and not reference.is_undone_division):
            return 0.0
        return float(answer.matches(reference))

    def check_reference(self, ground_truth: Any) -> numbers.Number:
        text = _as_text(ground_truth)
        reference = numbers.reference_number(text)
        if reference is None:
            raise ValueError(
                f"{_quote(text)} is not one number; write it like 1234.5, end it with '#### 1234.5', "
                "or choose the reward 'math' or 'exact'"
            )
        return reference


class ExactVerifier:
    """The answer equals the reference, once white space is stripped from the ends of both."""

    def __call__(self, solution_str: str, ground_truth: Any) -> float:
        return float(solution_str.strip() == self.check_reference(ground_truth))

    def check_reference(self, ground_truth: Any) -> str:
        return _as_text(ground_truth).strip()


class MathVerifier(Workers):
    """The answer is symbolically equal to the reference, by math-verify.

    That runs in a child process: its own time-outs rest on signals, which work only on the main thread of a
    POSIX process and cannot stop arithmetic that runs in C.
    """

    def __init__(self, seconds: float = 10.0) -> None:
        super().__init__(Path(__file__).with_name("math_worker.py"), seconds)

    def __call__(self, solution_str: str, ground_truth: Any) -> float | None:
        verdict = self._verify(_as_text(ground_truth), solution_str)
        return None if verdict is None else float(verdict)

    def check_reference(self, ground_truth: Any) -> None:
        require_extra("the reward 'math'", "math", "math_verify")
        text = _as_text(ground_truth)
        if not self._verify(text, None):
            raise ValueError(f"math-verify finds no expression in {_quote(text)}; put one in \\boxed{{}}")

    def _verify(self, reference: str, answer: str | None) -> bool | None:
        """False if time ran out, which is the answer's doing; None if the process died otherwise."""
        try:
            return self.ask([reference, answer])
        except Died as died:
            return False if died.out_of_time else None
        except NotStarted as error:
            raise UserError(f"{error}; run pip install 'mimo-jax[math]'") from None


VERIFIERS: dict[str, Callable[..., Any]] = {
    "number": NumberVerifier(),
    "exact": ExactVerifier(),
    "math": MathVerifier(),
}
