"""Compares LaTeX expressions for the `math` reward, in a child process (worker_main.py)."""

import functools
import itertools
import os
import re
import sys
import unicodedata
from typing import Any

import math_verify
import sympy
from math_verify import grader
from sympy.parsing import sympy_parser

_SIDE_EFFECTS = re.compile(r"(?:os|subprocess|socket|ctypes|shutil)\.(?!listdir|scandir)")
_SPELLINGS = (
    (r"\s++", " "),
    (r"(?<!\\)\\[()\[\]]|(?<!\\)\$|\*\*(?![\w(])|(?<![\w)])\*\*|\. ?$", ""),
    (r"\*\*", "^"),
    (r"(?<![\w.^/])(\d++) (\d++)/(\d++)$", r"\1\\frac{\2}{\3}"),  # math-verify reads "1 1/2" as 1.
    ("²", "^2"),
    ("³", "^3"),
    (r"(?<=\d)[eE]([-+]?\d{1,3})$", r"\\times 10^{\1}"),
    # math-verify would drop these as units, and with them a second guess or a variable.
    (r"\\text\w*+ ?\{[^{}]{0,20}?\b(?:or|maybe|perhaps)\b([^{}]*+)\}", r", \1"),
    (r"(?:(?<=[\d}])|(?<=\D ))(ab|bc|[cdot])$", r"{\1}"),
)
_EQUALS = r"(?<![<>!])=(?![^{}]*+\})"  # An equals sign, but not that of a sum's index.
_FRACTION = re.compile(r"[-$ ]*+(?:\\[dt]?frac\{(\d{1,99})\}\{(\d{1,99})\}|(\d{1,99}) ?/ ?(\d{1,99}))[$. ]*+")
_MARKUP = re.compile(r"\\text\w*+ ?\{[^{}]*+\}|\\(?:[A-Za-z]++|[()\[\]])|sqrt|pi")
# Operations are found in the text, since the parser evaluates some. A final "min" or "sec" is a unit.
_OPERATION = re.compile(
    r"(?<![A-Za-z])(?:i++nt|sum|prod|lim|partial|gcd|lcm|[dt]?binom|choose|det|vmatrix|[bp]?mod|max|min|lfloor"
    r"|lceil|log|ln|(?:arc)?(?:sin|cos|tan|sec|csc|cot)h?)(?![A-Za-z]|[}$. ]*+$)"
    r"|frac\{d[^{}]*+\}\{d|(?<!\\)!(?!=)"
)


def confine() -> None:
    """Stops SymPy from running text as Python, which it does in two places.

    `parse_expr` evaluates its text, and is left to do so only for arithmetic or a lone name, which can call
    nothing. `lambdify` pastes symbols' names into source code, and an infinite sum gets there with a name
    that the answer chose.
    """
    stringify = sympy_parser.stringify_expr

    def only_arithmetic(text: str, *args: Any) -> str:
        if not re.fullmatch(r"\w++|(?:[-+*/(). \d]|(?<=[\d.])[eE](?=[-+\d]))*+", text):
            raise ValueError("only arithmetic is evaluated")
        return str(stringify(text, *args))

    def unavailable(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError  # SymPy catches this, and sums the series in another way.

    def refuse_side_effects(event: str, args: tuple[Any, ...]) -> None:
        if _SIDE_EFFECTS.match(event) or (
            event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        ):
            raise PermissionError(event)

    sympy_parser.stringify_expr = only_arithmetic
    sympy.lambdify.__code__ = unavailable.__code__  # Many modules have imported the function by name.
    sys.dont_write_bytecode = True
    sys.addaudithook(refuse_side_effects)  # In case another version of these libraries has a third place.


def _compare_small_numbers_by_size() -> None:
    """math-verify rounds to six decimals and chops small differences, which makes all tiny numbers equal."""
    roughly_equal = grader.sympy_numeric_eq

    def equal(a: Any, b: Any, *precision: int) -> bool:
        if not roughly_equal(a, b, *precision):
            return False
        if a.is_Matrix:  # Its entries have come through here.
            return True
        a, b = a.doit(), b.doit()
        if not (a.is_number and b.is_number):
            return False  # The symbolic comparison follows.
        size = max(abs(a.evalf()), abs(b.evalf()))
        tolerance = 1e-3 if (a - b).has(sympy.Float) else 1e-12
        return bool(size >= 1 or abs((a - b).evalf()) <= tolerance * size)

    grader.sympy_numeric_eq = equal


@functools.lru_cache(maxsize=1024)
def _parse(*expressions: str) -> list[Any]:
    """Parses one expression, or several as a set. What cannot be parsed whole is compared as text."""
    cleaned = []
    for latex in expressions:
        for pattern, replacement in _SPELLINGS:
            latex = re.sub(pattern, replacement, latex).strip()
        cleaned.append(latex)
    whole = [math_verify.LatexExtractionConfig(boxed_match_priority=-1)]
    text = f"$${', '.join(cleaned)}$$"
    return list(math_verify.parse(text, whole, extraction_mode="first_match", parsing_timeout=None))


def _is_compound(value: Any) -> bool:
    """Returns whether a value has any arithmetic, other than a number's sign, percent or power of ten."""

    def is_scale(factor: Any) -> bool:
        is_power = factor.is_Pow and factor.base == 10 and factor.exp.is_Integer
        return bool(is_power or factor == -1 or isinstance(factor, sympy.UnevaluatedExpr))

    if isinstance(value, sympy.MatrixBase):
        return any(map(_is_compound, value))
    if not isinstance(value, sympy.Basic) or is_scale(value):
        return False
    if value.is_Mul and len(factors := [factor for factor in value.args if not is_scale(factor)]) <= 1:
        return any(map(_is_compound, factors))
    return bool(isinstance(value, sympy.Expr) and value.args) or any(map(_is_compound, value.args))


def _leaves_work_undone(reference: list[str], answer: str) -> bool:
    """A question is often equal to its answer, as 9 + 9 is to 18, and to repeat it must earn nothing."""
    expected, sides = ", ".join(reference), re.split(_EQUALS, answer)
    result = f"{sides[0]}={sides[-1]}" if len(sides) > 1 and re.search(_EQUALS, expected) else sides[-1]
    if not _OPERATION.search(expected) and _OPERATION.search(result):
        return True
    if (fraction := _FRACTION.fullmatch(sides[-1])) and not re.search("/|frac", expected):
        top, bottom = map(int, filter(None, fraction.groups()))
        return bottom > 1 and not top % bottom
    return any(map(_is_compound, _parse(result))) and not any(map(_is_compound, _parse(*reference)))


def _form(formula: str) -> tuple[int, list[str]]:
    """Returns the last side's number of terms, and its sorted digits and letters. A 1 is ignored."""
    bare = _MARKUP.sub("", re.split(_EQUALS, formula)[-1])
    bare = unicodedata.normalize("NFKC", bare).lstrip("$ -")
    depths = itertools.accumulate((each in "([{") - (each in ")]}") for each in bare)
    terms = 1 + sum(each in "+-−" and not depth for each, depth in zip(bare, depths, strict=True))
    return terms, sorted(re.findall(r"[02-9A-Za-z]", bare))


@functools.lru_cache(maxsize=1024)
def _asks_for_a_form(reference: str, *question: str) -> bool:
    """True where the question holds the reference in another form, as one to expand or factor does."""
    expected = _parse(re.split(_EQUALS, reference)[-1])
    return any(
        math_verify.verify(expected, _parse(side), timeout_seconds=None)
        for formula in question
        for side in re.split(_EQUALS, formula)
        if _form(side) != _form(reference) and not _OPERATION.search(side)
    )


def _has_the_wrong_form(reference: list[str], answer: list[str], question: list[str]) -> bool:
    differs = len(reference) == 1 and any(
        _form(each) != _form(reference[0]) and any(map(_is_compound, _parse(re.split(_EQUALS, each)[-1])))
        for each in answer
    )
    return differs and _asks_for_a_form(reference[0], *question)


def respond(reference: list[str], answer: list[str] | None, question: list[str]) -> bool:
    """Returns whether the answer is right or, if it is None, whether the reference can be parsed."""
    expected = _parse(*reference)
    if answer is None:
        return bool(expected)
    if any(_leaves_work_undone(reference, each) for each in answer):
        return False
    given = _parse(*answer)
    parts = given[0].args if given and isinstance(given[0], sympy.FiniteSet) else ()
    if parts and isinstance(expected[0], sympy.Union) and all(part.is_Relational for part in parts):
        given = [sympy.Or(*parts).as_set()]  # "x < 2 or x > 3".
    matches = functools.partial(
        math_verify.verify, expected, allow_set_relation_comp=True, timeout_seconds=None
    )
    # Several answers may be the parts of the reference, or each may be all of it.
    is_equal = matches(given) or (len(answer) > 1 and all(matches(_parse(each)) for each in answer))
    return bool(is_equal) and not _has_the_wrong_form(reference, answer, question)


def prepare() -> None:
    _compare_small_numbers_by_size()
    _parse("1")  # Loads the grammar, which should not count against the first answer.
    confine()
