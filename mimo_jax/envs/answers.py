"""Extracts the final answer from a reply, in time linear in its length.

The result is a list: one item for one answer, and several if the reply offers alternatives. The reference
is never consulted, so no reply can be right for two different references.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from mimo_jax.data.replies import ANSWER_TAGS
from mimo_jax.envs import json_answers
from mimo_jax.envs.formulas import Finder

_NEAR = 200  # Characters on each side of a value that are read as its sentence.
_ANSWER_TAG = re.compile("|".join(re.escape(tag) for pair in ANSWER_TAGS.items() for tag in pair))
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_MARKER = re.compile(
    r"""(?:
        (?P<hashes>(?<!\#)\#{4}(?!\#))
      | (?<!if[ ]the[ ])(?P<final>\bfinal[ ])?\banswer
        (?: (?P<phrase>(?:[ ]to[ ](?:the|this|your)[ ]\w++)?[ ](?:is|would[ ]be|must[ ]be|should[ ]be)\b)
          | \*{0,2}[ ]?(?:[:=]|(?=\n)) )
      | 答案[是为:：]
    )[\s*:：]*+""",
    re.VERBOSE | re.IGNORECASE,
)
_LABELS = re.compile(
    r"""
    ^(?P<heading>\#++[ *]*+\d++(?:\.\d++)*+)(?=(?:[.):][ *]++\w|[ ][A-Z][a-z]).*+\n\s*+\S)
  | ^[#* ]*+(?P<item>\d{1,3})[.)](?=[ *]++\S)
  | \b[Ss]tep[ ]\d++(?=\*{0,2}(?::|\.[ ]|$))
  | ^[ ]*+[-*•>][ ]""",
    re.VERBOSE | re.MULTILINE,
)
_POWER_OF_UNIT = re.compile(
    r"""
    (?P<unit>(?<![A-Za-z\\])(?:[ckmd]m|ft|in|yd|mi|(?:unit|meter|metre|mile)s?|inch(?:es)?|feet)
      | (?<=\d[ ])m(?=\^?[23²³](?:[.,]|[ ][a-z]{2}|$)) | (?<=[a-z]/)[ms](?=[\^²³])
      | (?:(?<=\{[ ])|(?<=text\{)|(?<=mathrm\{))[ms](?=\}) )
    (?P<brace>[ ]?\})?(?:\$?\^(?:\{-?[123]\}|-?[123])|[²³]|[23]\b)""",
    re.VERBOSE,
)
_SENTENCE_END = re.compile(r"[.!?](?=[\s*]|$)|[\n。]")
_CLAUSE_END = re.compile(r"[.!?,;](?=[\s*]|$)|[\n。，]")
_EXPLANATION = re.compile(r"\b(?:because|since|which|as|where|when|if)\b|(?<=[\w*]) \((?=[^()]*+\)[ .]*+$)")
_REASON = re.compile(r"(?<!and )(?<!but )\b(?:because|since)\b(?!.*(?:,|\bso\b))")
_WORKING = re.compile(r"(?i)=|\b(?:so|thus|hence|therefore|then|total|final(?:ly)?|altogether)\b|所以|因此")
_COMPUTES = re.compile(r"=|\b(?:so|is|are|equals?|makes?|gives?|leaves?)\b")
_CORRECTION = re.compile(
    r"""
    (?P<retracts>\b(?:no|nope)[.!]|(?:\b(?:that|this|which)[ ](?:is|was)|that['’]s)
        [ ](?:wrong|incorrect|not[ ](?:right|correct))|\b(?:made[ ]an?|my)[ ](?:mistake|error)|不对)
  | (?<![a-z][ ])\b(?:actually|wait(?![^.\n]{0,40}(?:check|verify))|sorry|oops|correction)\b
  | \b(?:no|nope)(?=[,:;]|[ ]wait|[ ]-)
  | \bI[ ]meant?\b|\bon[ ]second[ ]thought|\b(?:or[ ]rather|but[ ]actually)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_HEDGES = (
    r"or|maybe|perhaps|possibly|probably|alternatively|otherwise|(?:could|might|may|can)(?: also| even)? be"
    r"|(?:an)?other (?:guess|option|possibility|possible answer|answer)|vs|versus|ou|oder|или"
)
_HEDGE = re.compile(rf"(?i)\b(?:{_HEDGES})\b|或")
_FILLER = re.compile(
    rf"(?i)\b(?:{_HEDGES}|and|but|else|even|either|also|it|that|there|the|an?|is|are|be|answer|about|around"
    r"|option|choice|if not|i think|i guess|text|quad|[a-z])\b|或者?|是"
)
_MEASURE = re.compile(
    r"[ *$]*+(%|(?:percent|cent|dollar|second|minute|hour|day|week|month|year|inch|feet|foot|yard|mile|meter"
    r"|gram|pound|ounce|liter|dozen|[ckm]?m\b|k?g\b))"
)


@dataclasses.dataclass(frozen=True)
class _Claim:
    """A span of the text that offers values. `kind` says how it is marked as an answer, or is "plain"."""

    start: int
    end: int
    values: tuple[str, ...]
    kind: str = "plain"


def untagged(text: str) -> list[str]:
    """Returns the contents of the text's answer tags, or the whole text if it has none."""
    claims, start, opened = list[_Claim](), 0, False
    for tag in _ANSWER_TAG.finditer(text):
        # A lone closing tag ends an answer that the prompt opened.
        if tag[0] not in ANSWER_TAGS and (opened or not start):
            claims.append(_Claim(start, tag.end(), (text[start : tag.start()].strip(),), "tags"))
        start, opened = tag.end(), tag[0] in ANSWER_TAGS
    if opened and text[start:].strip():
        claims.append(_Claim(start, len(text), (text[start:].strip(),), "tags"))
    return _values(_last_run(text, claims)) if claims else [text.strip()]


def unwrapped(text: str) -> list[str]:
    """Like `untagged`, but a JSON object is also replaced by the answer that it holds."""
    return [answer for part in untagged(text) for answer in _json_answers(part) or [part]]


def _json_answers(text: str) -> list[str]:
    """Returns the answers of the last JSON object, or nothing if the prose around it overrules them."""
    text = json_answers.escaped(text)
    if not (found := list(json_answers.objects(text))):
        return []
    found = [each for each in found if each.is_named] or found
    run = _last_run(text, [_Claim(each.start, each.end, each.values, "json") for each in found])
    before, after = text[: run[0].start], text[run[-1].end :]
    goes_on = bool(re.search(r"\d|\\boxed", after))
    if not found[-1].is_named:  # The object may be only the question's data.
        return [] if goes_on or _MARKER.search(before) or r"\boxed" in before else _values(run)
    if goes_on and _HEDGE.match(after.lstrip("`, \n")):
        return [*_values(run), after]
    is_overruled = r"\boxed" in after or any(x.search(after) for x in (_WORKING, _MARKER, _CORRECTION))
    return [] if goes_on and is_overruled else _values(run)


def stated(text: str, find: Finder, marked_only: bool = False) -> list[str]:
    """Returns the answers that the text marks as such, or else the last values that `find` finds."""
    text = _POWER_OF_UNIT.sub(r"\g<unit>\g<brace>", re.sub(r"[^\S\n]++", " ", text))
    bare = _without_labels(text)
    if marks := _marks(bare, find) or ([] if marked_only else _opening_line(bare, find)):
        run = _last_run(bare, marks)
        rest = bare[run[-1].end :]
        if corrections := list(_CORRECTION.finditer(rest)):
            corrected = _unmarked(rest[corrections[0].start() :], find)
            if corrected or any(correction["retracts"] for correction in corrections):
                return corrected
        return _values([*_preceding(bare, run[0], find), *run, *_following(bare, run[-1], find)])
    if marked_only:
        return []
    return _unmarked(bare if any(find(bare)) else text, find)  # In "1. That is all", 1 is the answer.


def _values(claims: list[_Claim]) -> list[str]:
    return list(dict.fromkeys(value for claim in claims for value in claim.values))


def _without_labels(text: str) -> str:
    """Drops bullets, and the numbers of headings, steps and items."""
    expected = 1

    def drop(label: re.Match[str]) -> str:
        nonlocal expected
        number = label["item"] or (label["heading"] or "").lstrip("#* ")
        if label["item"] and int(number) not in (1, expected):
            return label[0]
        if number.isdecimal() and len(number) <= 3:
            expected = int(number) + 1
        return ""

    return _LABELS.sub(drop, text)


def _plain(text: str, find: Finder, start: int = 0) -> list[_Claim]:
    return [_Claim(start + found.start(), start + found.end(), (found[0],)) for found in find(text[start:])]


def _boxes(text: str) -> Iterator[_Claim]:
    r"""Yields the innermost `\boxed{}` spans that are closed and not empty."""
    box, depth = None, 0
    for brace in _BRACE.finditer(text):
        if len(brace[0]) > 2:
            box, depth = brace, 1
        elif box and not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            if (content := text[box.end() : brace.start()].strip()).strip("."):
                yield _Claim(box.start(), brace.end(), (content,), "box")
            box = None


def _marks(text: str, find: Finder) -> list[_Claim]:
    marks = list(_boxes(text))
    edges = [0, *(edge for box in marks for edge in (box.start, box.end)), len(text)]
    last_working = max((found.start() for found in _WORKING.finditer(text)), default=-1)
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        for marker, following in itertools.pairwise([*_MARKER.finditer(text, start, stop), None]):
            assert marker
            said = text[marker.end() : following.start() if following else stop]
            if not following and stop < len(text) and not _SENTENCE_END.search(said):
                continue  # The sentence leads up to a box.
            if mark := _marked(marker, said, find, last_working):
                marks.append(mark)
    return sorted(marks, key=lambda mark: mark.start)


def _opening_line(text: str, find: Finder) -> list[_Claim]:
    """Finds an answer that stands alone on the first line, with only prose after it."""
    line, _, rest = text.lstrip().partition("\n")
    first = next(find(line), None)
    if not first or first[0] != line.strip(" *.") or _WORKING.search(text) or not _words(rest):
        return []
    if re.search(r"\d ?[-+*×÷/]", line):  # The question, repeated.
        return []
    start = text.index(first[0])
    return [_Claim(start, start + len(first[0]), (first[0],), "line")]


def _marked(marker: re.Match[str], said: str, find: Finder, last_working: int) -> _Claim | None:
    """Returns the answer that follows "####", "Answer:" or "the answer is", if there is one."""
    if not (found := _plain(said, find)):
        return None
    first, lead = found[0], said[: found[0].start]
    direct = re.fullmatch(r"(?i)(?:[\W_]|about|approximately|exactly|option|choice)*+", lead)
    end = _SENTENCE_END.search(said, first.end if direct else 0)
    sentence = said[: end.start() if end else None]
    if explanation := _EXPLANATION.search(sentence, first.end):
        sentence = sentence[: explanation.start()]
    is_result = direct and (marker["hashes"] or not _COMPUTES.search(sentence, first.end))
    if is_result:
        run = [first]
    elif marker["hashes"]:
        return None
    else:
        if not (marker["phrase"] or marker["final"]):
            sentence = said.partition("\n")[0]
        if not (run := _last_values(sentence, find)):
            return None
    # "Answer:" may also open a worked solution, whose first step is not the result.
    if not (marker["hashes"] or marker["phrase"] or marker["final"]):
        is_step = not is_result or "=" in first.values[0] or len(sentence[first.end :].split()) > 2
        if is_step and last_working > marker.end() + len(sentence):
            return None
    kind = "hashes" if marker["hashes"] else "final" if marker["final"] else "words"
    return _Claim(marker.start(), marker.end() + run[-1].end, tuple(_values(run)), kind)


def _unmarked(text: str, find: Finder) -> list[str]:
    return _values(_last_values(re.sub(r"\\(?:boxed|fbox)", "", text), find))


def _last_values(text: str, find: Finder) -> list[_Claim]:
    claims = _without_reason(text, _plain(text, find))
    worked = next((claim.values[0] for claim in reversed(claims) if "=" in claim.values[0]), "")
    result = worked.rpartition("=")[2].strip(" $\\)]\n")
    while claims and _is_aside(text, claims[-2] if len(claims) > 1 else None, claims[-1], result):
        claims.pop()
    return _last_run(text, claims) if claims else []


def _without_reason(text: str, claims: list[_Claim]) -> list[_Claim]:
    """Drops the reason in "7 because 7 - 3 = 4", but not one that works out the result, as 3 + 4 = 7 does."""
    sentence = _around(text, claims[-1], _SENTENCE_END)[0] if claims else ""
    if not (reason := _REASON.search(sentence)):
        return claims
    start = claims[-1].start - len(sentence)
    earlier = [claim for claim in claims if claim.end <= start + reason.start()]
    if not earlier or earlier[-1].start < start:
        return claims
    operands, equals, _ = claims[-1].values[0].rpartition("=")
    is_check = earlier[-1].values[0].rpartition("=")[2].strip() in re.findall(r"[\d.,]++", operands)
    return earlier if is_check or not equals else claims


def _is_aside(text: str, previous: _Claim | None, claim: _Claim, result: str) -> bool:
    """True for the last value of "7, not 6", "7 (3 + 4)" and "3 * 30 = 90 in 3 weeks".

    `result` is that of the text's last equation.
    """
    before, after = _around(text, claim, _SENTENCE_END)
    if re.search(r"(?:\bnot|n['’]t|instead of|rather than)(?: be)?[ *$]*+$", before):
        return True
    if re.match(r"[ *$]*+is (?:wrong|incorrect|not)\b", after):
        return True
    if previous and re.fullmatch(r" ?(?:That|This)(?: is|['’]s) (?:for|over|after|in) ", before):
        return True
    if not previous or _CLAUSE_END.search(gap := text[previous.end : claim.start]) or _HEDGE.search(gap):
        return False
    if ("(" in gap or claim.values[0].startswith("(")) and not _COMPUTES.search(gap):
        return "=" not in claim.values[0] and not re.fullmatch(r"\(\d++\)", claim.values[0])
    is_bold = text.endswith(("**", "**$"), 0, previous.start)
    is_result = "=" in previous.values[0] or previous.values[0] == result or is_bold
    is_circumstance = re.search(r"\b(?:in|for|after|over|per|of|the|all|every) $", gap) and after.strip(" *")
    return bool(is_result and is_circumstance and "=" not in claim.values[0] and not _COMPUTES.search(gap))


def _last_run(text: str, claims: list[_Claim]) -> list[_Claim]:
    """Returns the last claim, with the claims just before it that are offered as alternatives."""
    first = len(claims) - 1
    while first and _are_offered_together(text, claims[first - 1], claims[first]):
        first -= 1
    return claims[first:]


def _preceding(text: str, mark: _Claim, find: Finder) -> list[_Claim]:
    r"""Returns a value that is offered before a marked one, such as the 4 of "4 or \boxed{5}"."""
    claims = _plain(text[: mark.start], find, max(mark.start - _NEAR, 0))[-1:]
    gap = text[claims[0].end : mark.start] if claims else ""
    is_offered = _HEDGE.search(gap) and not _CORRECTION.search(gap) and _are_listed(text, claims[0], mark)
    return claims if is_offered else []


def _following(text: str, mark: _Claim, find: Finder) -> list[_Claim]:
    """Returns the values that are offered after a marked one, such as the 5 of "Answer: 4, or 5"."""
    run = [mark]
    for claim in _plain(text, find, mark.end):
        if not _are_offered_together(text, run[-1], claim):
            break
        run.append(claim)
    return run[1:]


def _are_offered_together(text: str, first: _Claim, second: _Claim) -> bool:
    gap = text[first.end : second.start]
    if corrections := list(_CORRECTION.finditer(gap)):
        return bool(_HEDGE.search(gap, corrections[-1].end())) and bool(_HEDGE.search(gap[:20]))
    if second.kind == "plain":
        return _are_listed(text, first, second)
    if first.kind != second.kind and (first.values == second.values or second.kind == "final"):
        return bool(_HEDGE.search(gap)) and first.values != second.values
    # Two marked answers are alternatives, unless some working leads from one to the other.
    if _HEDGE.search(_SENTENCE_END.split(gap.rstrip())[-1]):
        return True
    return not _WORKING.search(re.sub(r"\b\w ?=", "", gap)) and len(_words(gap)) < 4


def _are_listed(text: str, first: _Claim, second: _Claim) -> bool:
    gap = text[first.end : second.start]
    (before, between), (lead, after) = (_around(text, claim, _CLAUSE_END) for claim in (first, second))
    if _HEDGE.search(gap):
        works_it_out = (
            re.match(r"[^=]*?\d ?[-+*×÷/][^=]*+=", second.values[0][:_NEAR]) and "=" not in first.values[0]
        )
        if works_it_out or _is_conversion(text, first, second):
            return False
        # Units may come before the hedge, but "Maybe she has 5" says something new.
        *_, hedge = _HEDGE.finditer(gap)
        new_words = set(_words(gap[hedge.end() :])) - set(_words(before))
        return len(_words(gap[: hedge.start()])) <= 3 and not new_words
    if re.search(r"[\w)] ?[-+*×÷/] ?[\w(]", first.values[0].rpartition("=")[2]) and "," not in gap:
        return False  # A sum, and then its result.
    if joint := re.fullmatch(r"[ ,;|/*$，、\"'`]*+(?:\(?[a-z]\) )?(and|&|和|to)?[ *$\"'`]*+", gap):
        if "=" in second.values[0]:  # "x = 5, x = 6" is a list, and "x = 5, y = 6" is working.
            return first.values[0].startswith(second.values[0].partition("=")[0] + "=")
        if joint[1] and joint[1] != "to":
            return not _COMPUTES.search(after)
        # "Out of 20, 12 are red" is no list.
        opens_list = re.search(r"(?:^|\b(?:is|are|be|about)|:)[ *$]*+$", before) or first.kind != "plain"
        return bool(opens_list or not (_words(after) or joint[1]))
    if first.values[0].isalpha() and text[first.end] in ".)" and "\n" in gap and not _words(lead):
        return True  # The options of a multiple choice, one on each line.
    # The same sentence twice, with another value in it.
    frames = [re.findall(r"\w+", part.lower()) for part in (before, between, lead, after)]
    is_next = len(gap) <= len(between) + len(lead) + 4 and _CLAUSE_END.search(gap)
    return bool(is_next and frames[:2] == frames[2:] and "=" not in first.values[0] + second.values[0])


def _is_conversion(text: str, first: _Claim, second: _Claim) -> bool:
    """True for "90 minutes, or 1.5 hours" and "0.25, or 25%"."""
    units = []
    for claim in (first, second):
        measure = _MEASURE.match(text, claim.end)
        units.append("%" if claim.values[-1].endswith("%") else measure[1] if measure else "")
    return units[0] != units[1] and (bool(units[1]) or units[0] == "%")


def _around(text: str, claim: _Claim, end: re.Pattern[str]) -> tuple[str, str]:
    """Returns the parts of a claim's sentence or clause that come before it and after it."""
    before, after = text[max(claim.start - _NEAR, 0) : claim.start], text[claim.end : claim.end + _NEAR]
    return end.split(before)[-1], end.split(after)[0]


def _words(text: str) -> list[str]:
    """Returns the text's words in lower case, without hedges and other filler."""
    return re.findall(r"[^\W\d_]++", _FILLER.sub(" ", text).lower())
