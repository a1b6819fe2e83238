"""The built-in rewards: 1 for a right answer, else 0. Each is a reward function in verl's convention."""

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from mimo_jax.data.replies import final_answer
from mimo_jax.envs import answers, formulas, numbers, words
from mimo_jax.envs.workers import Died, NotStarted, Workers
from mimo_jax.errors import UserError
from mimo_jax.plugins import require_extra

_OPTION = re.compile(r"(?:\\text[a-z]*|[\s${(])*+([A-J])[\s$}).]*+")
_PROSE = re.compile(
    r"[A-Za-z]{2},? [A-Za-z]{2}|[A-Za-z]{2}(?::|,? \$)|\$ [a-z]{2}|^[A-Z][a-z]++,? |\b(?:is|are)\b|[一-鿿]"
)
_MARK = re.compile(r"\\boxed|\\fbox|####")


def _as_text(reference: Any) -> str:
    """Returns a reference as text. It may be a whole reply, in which case its reasoning is dropped."""
    if isinstance(reference, float | Decimal):
        return format(Decimal(str(reference)), "f")
    if reference is None or isinstance(reference, list | tuple | dict | bytes):
        raise ValueError(
            f"{reference!r:.60} is not text or a number; give one value, or write your own reward"
        )
    return final_answer(str(reference))


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else "…" + text[-60:])


class NumberVerifier:
    """The answer's final number equals the reference's."""

    def __call__(self, solution_str: str, ground_truth: Any, prompt_text: str = "") -> float:
        reference = self.check_reference(ground_truth)
        answer = numbers.final_number(final_answer(solution_str, prompt_text))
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

    def __call__(self, solution_str: str, ground_truth: Any, prompt_text: str = "") -> float:
        reference, answer = self.check_reference(ground_truth), final_answer(solution_str, prompt_text)
        if solution_str.strip() and not answer:  # Reasoning alone does not match an empty reference.
            return 0.0
        return float(answers.untagged(answer) == reference)

    def check_reference(self, ground_truth: Any) -> list[str]:
        return answers.untagged(_as_text(ground_truth))


class MathVerifier(Workers):
    """The answer is symbolically equal to the reference, by math-verify.

    That runs in a child process: its own time-outs rest on signals, which work only on the main thread of a
    POSIX process and cannot stop arithmetic that runs in C. The child also takes from SymPy its means of
    running text as Python.
    """

    def __init__(self, seconds: float = 10.0) -> None:
        super().__init__(Path(__file__).with_name("math_worker.py"), seconds)

    def __call__(self, solution_str: str, ground_truth: Any, prompt_text: str = "") -> float:
        reference = _expressions(_as_text(ground_truth))
        answer = final_answer(solution_str, prompt_text)
        if len(reference) == 1 and (option := _OPTION.fullmatch(reference[0])):
            return float(_options(answer) == {option[1]})
        if not (given := _expressions(answer)):
            return 0.0
        alike = words.spelled_alike(reference, given, prompt_text)
        return float(self._verify(reference, given, _question(prompt_text)) if alike is None else alike)

    def check_reference(self, ground_truth: Any) -> None:
        require_extra("the reward 'math'", "math", "math_verify")
        text = _as_text(ground_truth)
        if not self._verify(_expressions(text), None, []):
            raise ValueError(f"math-verify finds no expression in {_quote(text)}; put one in \\boxed{{}}")

    def _verify(self, reference: list[str], answer: list[str] | None, question: list[str]) -> bool:
        """Asks the worker. An answer that times out is wrong, and so is one that crashes two workers."""
        for _ in range(2):
            try:
                return bool(self.ask([reference, answer, question]))
            except Died as died:
                if died.out_of_time:
                    break
            except NotStarted as error:
                raise UserError(f"{error}; run pip install 'mimo-jax[math]'") from None
        return False


def _expressions(text: str) -> list[str]:
    """Returns the expressions that a text answers with. Without prose or marks, that is all of it."""
    found = []
    for part in answers.unwrapped(text):
        if _PROSE.search(re.sub(r"\\[A-Za-z]++(?:\{[A-Za-z ]*+\})?", "", part)) or _MARK.search(part):
            after_hashes = part.rpartition("####")[2].split() if "####" in part else []
            found += answers.stated(part, formulas.symbolic) or after_hashes
        elif "\\begin" in part or part.startswith(("$$", "\\[")):
            found.append(part)
        else:  # A line that starts or ends with an operator belongs to its neighbour.
            found += re.split(r"(?<![-+=,({\s])[ \r]*+\n\s*+(?![+=)}]|- )", part) if part else []
    return found


def _question(prompt: str) -> list[str]:
    """Returns the prompt's last formulas. Each costs a comparison, and earlier ones are often examples."""
    return [found[0] for found in formulas.symbolic(prompt[-2000:])][-8:]


def _options(text: str) -> set[str]:
    """Returns the letters that a text chooses, with "" for a choice that is not a letter."""
    chosen = [each for part in answers.unwrapped(text) for each in answers.stated(part, formulas.choices)]
    letters = ([found[0].upper() for found in formulas.choices(answer)] or [""] for answer in chosen)
    return {letter for each in letters for letter in each}


VERIFIERS: dict[str, Callable[..., Any]] = {
    "number": NumberVerifier(),
    "exact": ExactVerifier(),
    "math": MathVerifier(),
}
