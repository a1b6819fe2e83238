"""Counts words and sentences, and detects a text's language, all in linear time."""

import functools
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mimo_jax.envs.letters import UNSPACED
from mimo_jax.plugins import require_extra

_COPIED_RUN = 4  # This many shared words in a row count as copying.
_LANGUAGE_SAMPLE = 10_000  # Characters. The detector reads no more, but would scan them all.
_ABBREVIATIONS = frozenset(("mr", "mrs", "ms", "dr", "prof", "sr", "jr", "st", "vs", "inc", "ltd", "co"))
_OPENERS, _CLOSERS = "\"'“‘([{*_", "\"'”’)]}*_"
_loading = threading.Lock()


def count_words(text: str) -> int:
    """Counts runs of letters and digits, as IFEval does, so "don't" is two words."""
    return len(re.findall(r"\w+", text))


def count_capital_words(text: str) -> int:
    return sum(word.isupper() for word in re.findall(r"\w+(?:[-'’./]\w+)*", text))


def count_sentences(text: str) -> int:
    count, under_way = 0, False
    for line in text.splitlines():
        for place, token in enumerate(line.split()):
            under_way = under_way or any(map(str.isalnum, token))
            if under_way and _ends_sentence(token, opens_line=place == 0):
                count, under_way = count + 1, False
    return count + under_way


def _ends_sentence(token: str, opens_line: bool) -> bool:
    token = token.lstrip(_OPENERS).rstrip(_CLOSERS)
    if not token.endswith("."):
        return token.endswith(("!", "?", "。", "！", "？", "।", "؟"))
    word = token[:-1]
    initials = word != "I" and all(len(part) == 1 and part.isalpha() for part in word.split("."))
    list_number = opens_line and word.isdigit()
    return not (initials or list_number or word.endswith(".") or word.lower() in _ABBREVIATIONS)


def own_words(reply: str, sources: Iterable[str]) -> set[str]:
    """Returns the distinct words of a reply, outside the passages that it copies from `sources`."""
    words = _folded_words(reply)
    copied = [False] * len(words)
    for source in filter(None, map(_folded_words, sources)):
        size = min(_COPIED_RUN, len(source))
        runs = {source[start : start + size] for start in range(len(source) - size + 1)}
        for start in range(len(words) - size + 1):
            if words[start : start + size] in runs:
                copied[start : start + size] = [True] * size
    return {word for word, is_copied in zip(words, copied, strict=True) if not is_copied}


def _folded_words(text: str) -> tuple[str, ...]:
    # Going through upper case makes a dotless i match its copy in capitals.
    return tuple(re.findall(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+", text.upper().casefold()))


def known_languages() -> set[str]:
    return {name.partition("-")[0] for name in _detectors().get_lang_list()}


def language_of(text: str) -> str | None:
    """Returns the text's ISO 639-1 code, or None if it has no letters."""
    detector = _detectors().create()  # With a random stream of its own, from the fixed seed.
    from langdetect import LangDetectException

    detector.append(text[:_LANGUAGE_SAMPLE].lower())  # It would pass over words in capitals.
    try:
        return detector.detect().partition("-")[0]
    except LangDetectException:
        return None


def _detectors() -> Any:
    with _loading:
        return _load_detectors()


@functools.cache
def _load_detectors() -> Any:
    """Builds our own factory, since langdetect's is unseeded and other threads can see it half loaded."""
    require_extra("checking a language", "following", "langdetect")
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    profiles = sorted(Path(PROFILES_DIRECTORY).glob("[a-z]*"))
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in profiles])
    factory.set_seed(0)
    return factory
