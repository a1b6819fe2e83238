"""Tells words from products of variables. math-verify reads both as products, so `no` would equal `on`."""

import re

from mimo_jax.envs import formulas

_TEXT_MARKUP = re.compile(r"\\(?:text[a-z]*+|math[a-z]++|mbox|left|right)|\\[ ,;()\[\]]|\\?[{}$]|\*\*|[.!\"]")
_WORDS = re.compile(r"(?:\d++ )?[A-Za-z]{2,}+(?:[-' ][A-Za-z]++)*+")


def spelled_alike(reference: list[str], answer: list[str], prompt: str) -> bool | None:
    """Compares the words of two lists of expressions, ignoring case.

    Returns:
      True if the reference has words and the answer repeats it item by item. False if the answer has
      another word, or an anagram, in the place of one of them. Otherwise None: SymPy decides.
    """
    expected, given = _items(reference), _items(answer)
    variables = formulas.variables(prompt) if any(map(_WORDS.fullmatch, expected)) else set()
    if not (words := [item for item in expected if _is_words(item, variables)]):
        return None
    if [*map(str.lower, given)] == [*map(str.lower, expected)]:
        return True
    ours, theirs = _spellings(given), _spellings(words)
    # math-verify takes "east" and "west" for units, and drops them. After a number, that is right.
    others = _spellings([item for item in given if item[0].isalpha() and _is_words(item, variables)])
    is_anagram = any(ours.get(letters, wanted) != wanted for letters, wanted in theirs.items())
    return False if is_anagram or (others.keys() - theirs.keys() and theirs.keys() - ours.keys()) else None


def _items(expressions: list[str]) -> list[str]:
    """Splits lists, tuples and equations into their items, without text markup."""
    items = re.split(r"[,;=()\[\]]", _TEXT_MARKUP.sub(" ", ",".join(expressions)))
    return [" ".join(item.split()) for item in items if item.strip()]


def _is_words(item: str, variables: set[str]) -> bool:
    """`xy` and `mgh` are products. So is `ab`, if the prompt's formulas use both letters as variables."""
    if not _WORDS.fullmatch(item):
        return False
    runs = re.findall("[A-Za-z]+", item)
    has_no_vowel = all(re.fullmatch("[b-df-hj-np-tv-z]{1,3}", run) for run in runs)
    return not (has_no_vowel or (item.islower() and set("".join(runs)) <= variables))


def _spellings(items: list[str]) -> dict[str, list[str]]:
    """Groups the distinct spellings of the items by their sorted letters, so that anagrams share a key."""
    spellings = (re.sub(r"\\[a-z]++|[^a-z]", "", item.lower()) for item in items)
    groups: dict[str, list[str]] = {}
    for spelling in dict.fromkeys(spellings):
        groups.setdefault("".join(sorted(spelling)), []).append(spelling)
    return groups
