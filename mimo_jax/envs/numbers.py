"""Reads the number that a text gives as its answer, in time linear in the text."""

import dataclasses
import decimal
import functools
import re
import unicodedata
from decimal import Decimal

from mimo_jax.envs import answers, formulas

# Decimals, unlike ints and floats, take any number of digits quickly and exactly.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?"
_NUMBER = re.compile(
    rf"""
    (?P<minus>-\ ?)?
    (?:
        (?:(?P<whole>\d++)\ ?)?\\frac\{{(?P<latex_top>-?{_DIGITS})\}}\{{(?P<latex_bottom>{_DIGITS})\}}
      | (?:(?P<mixed>\d++)\ (?=\d++/))?(?P<top>{_DIGITS})\ ?/\ ?(?P<bottom>{_DIGITS})
      | (?P<plain>{_DIGITS}|\.\d++)
        (?:(?:[eE]|\ ?(?:[x×*·]|\\times|\\cdot)\ ?10\^[{{(]?)(?P<exponent>[-+]?\d{{1,3}}))?
    )
    (?::00|\ ?%|[ghklmsA-Z])?(?:/[dhlms])?    # A full hour, or a unit of one letter. "2x" is a formula.
    """,
    re.VERBOSE,
)
_SPELLINGS = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*+>>|</?(?:b|i|em|strong|p|u)>", ""),  # GSM8K's calculator notes, and HTML.
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\\\|\\(?:begin|end)\{\w++\*?\}", "\n"),
        (r"\\(?:text[a-z]*+|math[a-z]++|mbox) ?\{([^{}]*+)\}(?=\^)", r" \1"),
        (r"\\(?:text[a-z]*+|math[a-z]++|mbox) ?\{([^{}]*+)\}", r" \1 "),
        (r"\\?[$€£¥₹]|\\(?=%)|\\(?:left|right|displaystyle)\b|\\!|&(?==)|\^\{\\circ\}|\^\\circ", ""),
        (r"\\[ ,;:()\[\]]|\\q?quad", " "),
        (r"[^\S\n]++", " "),
        (r"(?<=[\d /])m(?:\^\{?[23]|[²³])", "m"),  # Here m is a unit, never a variable.
        (r"(?<=\d) (?=000\b)", ","),
        (r"[−–]|\b[Nn]egative (?=\d)|(?<=\{)- ", "-"),
        (r"\\approx|[-=]>|[→⇒]|\\(?:[Rr]ightarrow|implies)", "="),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (
            r"(?<=\d) (?:plus|minus|times|(?:multiplied|divided) by) (?=\d)",
            "*",
        ),  # The operator is immaterial.
        (r"\b[Mm]inus (?=\d)", "-"),
        (r"(?<=\bis )(?:less|fewer|more|greater) than (?=\d)", "≠"),  # A bound is not the value.
        (r"(?<=\d)(?: ?\*\* ?(?=\d)| to the power of )", "^"),
        (r"(?<=\d) (?:squared|cubed|factorial)\b(?! [a-z])", "²"),
        (r"\b(?:square|cube) root of ", "√"),
    )
)
_VULGAR_FRACTION = re.compile(" ?([¼-¾⅐-⅞])")
# Beside a reference's number, these may change its value: accountants write -3 as "(3)" or "3-".
_SIGNS = re.compile(r"[\\^√π()\[\]<>≤≥±!#]|(?<![A-Za-z])[-/+]|[-/](?![A-Za-z])")


@dataclasses.dataclass(frozen=True)
class Number:
    numerator: Decimal
    denominator: Decimal = Decimal(1)

    def matches(self, reference: "Number") -> bool:
        """Whether they differ by at most 1e-6, and by at most 1e-5 of the reference: 0.333333 is 1/3."""
        with decimal.localcontext(_EXACT):
            ours, theirs = self.numerator * reference.denominator, reference.numerator * self.denominator
            unit = self.denominator * reference.denominator
            return abs(ours - theirs) <= min(unit * Decimal("1e-6"), abs(theirs) * Decimal("1e-5"))

    @property
    def is_undone_division(self) -> bool:
        """True for 48/2, which repeats a question rather than answers it."""
        return self.denominator != 1 and not _EXACT.remainder(self.numerator, self.denominator)


def final_number(text: str) -> Number | None:
    """Returns the number that the text answers with, or None for a formula or for several numbers."""
    parts = (answers.stated(_normalise(part), formulas.numeric) for part in answers.unwrapped(text))
    return _only_number([answer for part in parts for answer in part or [""]])


@functools.lru_cache(maxsize=1 << 14)  # Every rollout of a task has the same reference.
def reference_number(text: str) -> Number | None:
    """Like `final_number`, but it never guesses: "2,5" and "3 of 4" are not numbers."""
    text = _normalise(" or ".join(answers.untagged(text)))
    if marked := answers.stated(text, formulas.numeric, marked_only=True):
        return _only_number(marked)
    text = text.rpartition("=")[2].strip()
    number = _NUMBER.search(text)
    if not number or _SIGNS.search(f"{text[: number.start()]} {text[number.end() :]}"):
        return None
    return _only_number([text.replace("- ", "-")])


def _normalise(text: str) -> str:
    text = _VULGAR_FRACTION.sub(lambda x: " " + unicodedata.normalize("NFKC", x[1]).replace("⁄", "/"), text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _only_number(texts: list[str]) -> Number | None:
    """Returns the number that all the texts equal, or None if they differ."""
    values = []
    for text in texts:
        values += [_value(formula[0]) for formula in formulas.numeric(text)] or [None]
    numbers = [value for value in values if value]
    if not numbers or len(numbers) < len(values):
        return None
    shortest = min(numbers, key=lambda number: len(str(number)))  # Keeps the comparisons linear.
    if not all(number.matches(shortest) for number in numbers):
        return None
    return min(numbers, key=lambda number: number.is_undone_division)


def _value(formula: str) -> Number | None:
    """Returns the last side of a formula, if that is a plain number."""
    if backwards := re.fullmatch(r"(-?[\d.,]++) ?= ?[\d.,]++ ?[-+*×][^=]++", formula):
        formula = backwards[1]  # "41 = 29 + 12".
    formula = re.sub(r"= ?[A-Za-z]$", "", formula)  # "20 = x" is "x = 20".
    result = re.split(r"(?<![<>!])=|≈", formula)[-1].lstrip(" ([{%")
    match = _NUMBER.match(result)
    if not match or result[match.end() :].strip(" )]}"):
        return None
    top = match["plain"] or match["top"] or match["latex_top"]
    bottom = match["bottom"] or match["latex_bottom"] or "1"
    whole = match["whole"] or match["mixed"] or "0"
    with decimal.localcontext(_EXACT):
        numerator, denominator = (Decimal(digits.replace(",", "")) for digits in (top, bottom))
        numerator = numerator.scaleb(int(match["exponent"] or 0)) + Decimal(whole) * denominator
        return Number(-numerator if match["minus"] else numerator, denominator) if denominator else None
