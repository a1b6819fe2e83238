"""Finds the numbers, formulas and choices in prose, in time linear in the text."""

import re
from collections.abc import Callable, Iterator

Finder = Callable[[str], Iterator[re.Match[str]]]  # Yields a text's candidate answers.

_LETTER = r"(?<![A-Za-z'’])[A-Za-z](?![A-Za-z'’])"
_FUNCTION = r"(?:\\[A-Za-z]++|[√∛±]|(?<![A-Za-z])(?:sqrt|log|ln|exp|sin|cos|tan)(?![A-Za-z]))"
_TERM = rf"""(?:
    \d++(?:[.,:]\d++)*+(?:[ ](?=\d++/\d))? | (?<![\w.])\.\d++
  | {_LETTER} | [ ]?(?:[π∞]|(?<![A-Za-z])pi\b) | [⁰¹²³⁴-⁹⁻%] | (?<=\w)_(?=[\w{{])
  | (?:(?<=[\d)}}])[ ])?{_FUNCTION}[ ]?-?
  | (?:\\\{{|[(\[{{])[ ]?-? | [ ]?(?:\\\}}|[)\]}}])
)++"""
_OPERATOR = r"(?:[-+/^×÷·=≈≠≤≥]|[<>!]=|[<>]|(?<!\*)\*(?!\*)|(?<=\d[ ])x(?=[ ]\d))"
_FORMULA = rf"""
    (?:(?<![A-Za-z0-9%])-|[\^≠≤≥][ ]?|(?<=\w[ ])(?:[+*×÷<>]|[<>]=)[ ])?
    {_TERM}(?:[ ]?{_OPERATOR}[ ]?(?:-[ ]?)?{_TERM})*+"""
_PLAIN = re.compile(_FORMULA, re.VERBOSE)
# Each delimiter stops at its next opening, so unclosed ones take linear time. "$5 or $6" is money.
_ANY = re.compile(
    rf"""
    \$\$[^$]++\$\$ | (?<!\\)\$(?:\\.|[^$\n\\])++\$(?!\d)
  | \\\[(?:[^\\]|\\[^\[\]])++\\\] | \\\((?:[^\\]|\\[^()])++\\\)
  | \\begin(?:(?!\\begin|\\end)[\s\S])++\\end\{{\w++\*?\}}
  | {_FORMULA}""",
    re.VERBOSE,
)
_NAME = re.compile(r"[(\[]?[A-Za-z]_?\{?\d++\}?[A-Za-z]?[)\]]?")  # As in "H2O" and "x_1".
_CHOICE = re.compile(
    r"""
    (?<![\w'’^\\])(?<![-+/][ ])(?<![-+/])
    (?: (?!A[ ](?!(?:is|or|and|because|since)\b)[a-z]|I[ ](?!is\b)[a-z])[A-J]
      | (?:(?<=[({])|(?<=is[ ])|(?<=:[ ])|^)[a-j](?=[.)}]|$)
    )(?![\w'’^(]|[ ]?[+=]|[-/]\w)""",
    re.VERBOSE,
)


def numeric(text: str) -> Iterator[re.Match[str]]:
    """Finds numbers, each together with the whole formula that it is part of."""
    return (found for found in _PLAIN.finditer(text) if _has_number(found))


def symbolic(text: str) -> Iterator[re.Match[str]]:
    """Finds numbers, LaTeX and formulas, but not a lone variable, as in "for all $x$"."""
    for found in _ANY.finditer(text):
        inner = re.sub(r"\\[()\[\]]|[$()\[\]{} ]", "", found[0])
        opens_text = found.start() == 0 and inner != found[0]  # As it does after "the answer is".
        is_formula = opens_text or re.search(r"[\\+^=π∞]|\w.?\w", inner)
        if _has_number(found) or (is_formula and not re.search(r"\d", inner)):
            yield found


def choices(text: str) -> Iterator[re.Match[str]]:
    """Finds the letters of a multiple choice, but not the words "A" and "I"."""
    return _CHOICE.finditer(text)


def variables(text: str) -> set[str]:
    """Returns the letters that stand alone inside the text's formulas, such as the x of "$x$" or "2x"."""
    found = " ".join(formula[0] for formula in _ANY.finditer(text) if len(formula[0]) > 1)
    return set(re.findall(rf"(?<!\\){_LETTER}", found))


def _has_number(found: re.Match[str]) -> bool:
    in_name = _NAME.fullmatch(found[0]) or re.fullmatch(
        r"[A-Z]\d", found.string[max(found.start() - 1, 0) : found.start() + 1]
    )
    return bool(re.search(r"\d", found[0])) and not in_name
