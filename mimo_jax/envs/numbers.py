"""Finds the number that a text gives as its answer, in time linear in the text."""

import collections
import dataclasses
import decimal
import re
from decimal import Decimal

# Decimals, unlike ints and floats, take any number of digits quickly and exactly.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![A-Za-z0-9)\]}}%])-[$€£¥₹]?)?     # The dash of "5-3" is no sign.
    (?:
        (?:(?P<whole>\d++)\ ?)?\\frac\{{(?P<latex_top>-?{_DIGITS})\}}\{{(?P<latex_bottom>{_DIGITS})\}}
      | (?:(?P<mixed>\d++)\ (?=\d++/))?(?P<top>{_DIGITS})\ ?/\ ?(?P<bottom>{_DIGITS})
      | (?P<plain>(?:{_DIGITS}|(?<![\w.])\.\d++)(?:[eE][-+]?\d{{1,3}}(?!\d))?)
    )""",
    re.VERBOSE,
)
# "#### Step 1" is a Markdown heading, not an answer.
_HASHES = re.compile(r"####(?!#)[\s*:$€£¥₹]*+(?:(?i:(?:final |the )?answer(?: is)?)[\s*:$€£¥₹]*+)?")
_SPELLINGS = (
    (re.compile(r"[−–]"), "-"),
    (re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))"), ","),
    (re.compile(r"\\(?=[$%])"), ""),
    (re.compile(r"\\[dt]frac"), r"\\frac"),
    (re.compile(r"\\frac ?(\d)(\d)"), r"\\frac{\1}{\2}"),
)
# Units and type faces, which may surround a number without changing it.
_DECORATION = re.compile(r"(?<=[a-z]\})\^\{?[23]|\^\{?\\circ|\\(?:text|math|mbox)[a-z]*|\\[ ,;!()\[\]]")
# Beside a number, these may change its value: accountants write -3 as "(3)" or "3-". "km/h" is a unit.
_FORMULA = re.compile(r"[\d\\^√π()\[\]<>≤≥+±!#]|(?<![A-Za-z])[-/]|[-/](?![A-Za-z])")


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
    r"""The number in the last `\boxed{}` or after the last `####`, whichever is later; else the last one."""
    text = _normalise(text)
    marked = _marked(text)
    if marked is not None:
        return _only_number(marked)
    last = collections.deque(_NUMBER.finditer(text), maxlen=1)
    return _value(last[0]) if last else None


def reference_number(text: str) -> Number | None:
    """Like `final_number`, but it never guesses: "2,5" and "3 or 4" are not numbers."""
    text = _normalise(text)
    marked = _marked(text)
    return _only_number(re.split(r"(?i)answer is|answer:", text)[-1] if marked is None else marked)


def _normalise(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _marked(text: str) -> str | None:
    marked, position = None, -1
    for hashes in _HASHES.finditer(text):
        if number := _NUMBER.match(text, hashes.end()):
            # All of "2,5" or "2\sqrt{3}", so that neither passes for 2.
            rest = re.match(r"(?:,\d|\\[a-z]|\^)?", text[number.end() : number.end() + 2])
            marked, position = number[0] + (rest[0] if rest else ""), hashes.start()
    box = text.rfind("\\boxed{")
    if box > position:
        start, depth = box + len("\\boxed{"), 1
        for brace in re.compile(r"[{}]").finditer(text, start):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[start : brace.start()].strip() or marked
    return marked


def _only_number(text: str) -> Number | None:
    """The one number after the last "=", unless it is part of a formula."""
    text = re.sub(r"^\s*+-\s++", "-", _DECORATION.sub(" ", text.rpartition("=")[2]))
    number = _NUMBER.search(text)
    if not number or _FORMULA.search(f"{text[: number.start()]} {text[number.end() :]}"):
        return None
    return _value(number)


def _value(match: re.Match[str]) -> Number | None:
    top = match["plain"] or match["top"] or match["latex_top"]
    bottom = match["bottom"] or match["latex_bottom"] or "1"
    whole = match["whole"] or match["mixed"] or "0"
    with decimal.localcontext(_EXACT):
        numerator, denominator = (Decimal(digits.replace(",", "")) for digits in (top, bottom))
        numerator += Decimal(whole) * denominator
        return Number(-numerator if match["minus"] else numerator, denominator) if denominator else None
