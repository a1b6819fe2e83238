"""Checks for the 25 kinds of instruction in IFEval (Zhou et al. 2023), with its parameter names.

A row's text is only ever matched literally, and no pattern backtracks far, so checks take linear time.
"""

import json
import operator
import re
from collections.abc import Callable, Sequence

from mimo_jax.envs.following import text

RELATIONS = {"less than": operator.lt, "at least": operator.ge, "exactly": operator.eq}
CHOICES = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def _has_keywords(reply: str, keywords: Sequence[str]) -> bool:
    lowered = reply.lower()
    return all(keyword.lower() in lowered for keyword in keywords)


def _keyword_frequency(reply: str, keyword: str, relation: str, frequency: int) -> bool:
    return RELATIONS[relation](reply.lower().count(keyword.lower()), frequency)


def _avoids_words(reply: str, forbidden_words: Sequence[str]) -> bool:
    lowered = reply.lower()
    return not any(re.search(rf"(?<!\w){re.escape(word.lower())}(?!\w)", lowered) for word in forbidden_words)


def _letter_frequency(reply: str, letter: str, let_relation: str, let_frequency: int) -> bool:
    return _keyword_frequency(reply, letter, let_relation, let_frequency)


def _in_language(reply: str, language: str) -> bool:
    return text.language_of(reply) == language


def _sentences(reply: str, relation: str, num_sentences: int) -> bool:
    return RELATIONS[relation](text.count_sentences(reply), num_sentences)


def _words(reply: str, relation: str, num_words: int) -> bool:
    return RELATIONS[relation](text.count_words(reply), num_words)


def _parts(reply: str, divider: str) -> list[str]:
    """Splits the reply at the divider. Returns nothing if two dividers enclose a blank."""
    parts = [part.strip() for part in reply.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def _paragraphs(reply: str, num_paragraphs: int) -> bool:
    return len(_parts(reply, "***")) == num_paragraphs


def _first_word(reply: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in reply.split("\n\n") if part.strip()]
    if len(paragraphs) != num_paragraphs:
        return False
    token = paragraphs[nth_paragraph - 1].split(maxsplit=1)[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", token, maxsplit=1)[0].lower() == first_word.lower()


def _placeholders(reply: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", reply)) >= num_placeholders


def _postscript(reply: str, postscript_marker: str) -> bool:
    # "P. S." will do for "P.S.".
    return re.sub(r"\.\s", ".", postscript_marker.lower()) in re.sub(r"\.\s", ".", reply.lower())


def _bullets(reply: str, num_bullets: int) -> bool:
    return sum(bool(re.match(r"-|\*[^*]", line.lstrip())) for line in reply.split("\n")) == num_bullets


def _highlights(reply: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*([^\n*]*)\*", reply) + re.findall(r"\*\*([^\n*]*)\*\*", reply)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _sections(reply: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", reply)) >= num_sections


def _is_json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?i:json)?", "", reply.strip()).removesuffix("```").strip())
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(reply: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in reply.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _two_responses(reply: str) -> bool:
    parts = _parts(reply, "******")
    return len(parts) == 2 and parts[0] != parts[1]


def _repeats_prompt(reply: str, prompt_to_repeat: str) -> bool:
    return reply.strip().lower().startswith(prompt_to_repeat.lower())


def _ends_with(reply: str, end_phrase: str) -> bool:
    return reply.strip().strip('"').lower().endswith(end_phrase.rstrip('"').lower())


def _is_quoted(reply: str) -> bool:
    reply = reply.strip()
    return len(reply) > 1 and reply[0] == reply[-1] == '"'


def _capital_words(reply: str, capital_relation: str, capital_frequency: int) -> bool:
    return RELATIONS[capital_relation](text.count_capital_words(reply), capital_frequency)


CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": _has_keywords,
    "keywords:frequency": _keyword_frequency,
    "keywords:forbidden_words": _avoids_words,
    "keywords:letter_frequency": _letter_frequency,
    "language:response_language": _in_language,
    "length_constraints:number_sentences": _sentences,
    "length_constraints:number_paragraphs": _paragraphs,
    "length_constraints:number_words": _words,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:constrained_response": lambda reply: any(choice in reply for choice in CHOICES),
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": _repeats_prompt,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": lambda reply: reply.isupper() and _in_language(reply, "en"),
    "change_case:english_lowercase": lambda reply: reply.islower() and _in_language(reply, "en"),
    "punctuation:no_comma": lambda reply: "," not in reply,
}
NEED_LANGUAGE = ("language:response_language", "change_case:english_capital", "change_case:english_lowercase")
