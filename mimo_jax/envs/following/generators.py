"""Generates small instruction-following tasks with reference answers, in IFEval's row format."""

import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mimo_jax.data.generated import SPLITS
from mimo_jax.envs.registry import row_head

_TRAIN_ROWS = 4096


class _Rule(NamedTuple):
    sentence: str
    kind: str
    arguments: dict[str, Any]


def _row(name: str, request: Sequence[str], rules: Sequence[_Rule], answer: str) -> dict[str, Any]:
    return {
        **row_head("following", name),
        "prompt": " ".join([*request, *(rule.sentence for rule in rules)]),
        "instruction_id_list": [rule.kind for rule in rules],
        "kwargs": [rule.arguments for rule in rules],
        "answer": answer,
    }


def _start(word: str) -> _Rule:
    arguments = {"num_paragraphs": 1, "nth_paragraph": 1, "first_word": word}
    return _Rule(f"Start with {word}.", "length_constraints:nth_paragraph_first_word", arguments)


def _use(word: str) -> _Rule:
    return _Rule(f"Use {word}.", "keywords:existence", {"keywords": [word]})


def _end(word: str) -> _Rule:
    return _Rule(f"End with {word}.", "startend:end_checker", {"end_phrase": word})


# No two begin alike, so that one attended letter tells a small model which word to copy.
_TINY_WORDS = (
    "ant bee cat dog elk fox gem hen ink jam key log map net owl pig rat sun toy urn van web yak zip"
)


def tiny_rows(split: str) -> list[dict[str, Any]]:
    """Generates prompts such as "Write 4 words. Use cat. End with sun." None occurs twice."""
    words = _TINY_WORDS.split()
    tasks = [
        (count, tuple(zip(makers, chosen, strict=True)))
        for size in (1, 2)
        for makers in itertools.combinations((_start, _use, _end), size)
        for chosen in itertools.permutations(words, size)
        for count in range(3, 8)
    ]
    random.Random(0).shuffle(tasks)
    rng, rows = random.Random(split), []
    for number, (count, parts) in enumerate(tasks[SPLITS[split]][:_TRAIN_ROWS]):
        length = {"relation": "exactly", "num_words": count}
        rules = [_Rule(f"Write {count} words.", "length_constraints:number_words", length)]
        answer = rng.choices(words, k=count)
        for make, word in parts:
            answer[{_start: 0, _use: 1, _end: -1}[make]] = word
            rules.append(make(word))
        # Any words will do here, so the prompt says all that is asked.
        rows.append(_row(f"tiny-{split}-{number}", [], rules, " ".join(answer)) | {"min_words": 1})
    return rows


_PLACES = "harbour market library orchard museum bakery station garden theatre lighthouse farm workshop"
_REQUESTS = (
    "Describe a morning at the {}.",
    "Write a postcard from the {}.",
    "Tell a friend about your visit to the {}.",
    "Write a diary entry about a day at the {}.",
)
_SENTENCES = (
    "The {} was quiet when we arrived.",
    "Rain had kept most people away from the {}.",
    "An old man showed us around the {}.",
    "We spent two happy hours there.",
    "Someone was singing behind a green door.",
    "Children ran past us in yellow boots.",
    "The air smelled of wood and coffee.",
    "Nobody seemed to be in a hurry.",
    "Warm light fell across the floor.",
)
_THINGS = "lantern basket ladder kettle bicycle violin blanket compass feather ribbon barrel candle"
_ADJECTIVES = "nice good very beautiful amazing really great lovely"
_ENDINGS = ("That is all for today.", "I hope to go back soon.", "You should see it too.")

# Each of these edits the reference's sentences in place, and returns a rule that they now meet.
_Content = Callable[[random.Random, list[str]], _Rule]


def _keywords(rng: random.Random, sentences: list[str]) -> _Rule:
    first, second = things = rng.sample(_THINGS.split(), 2)
    sentences.append(f"We found a {first} beside a {second}.")
    return _Rule(f'Include the words "{first}" and "{second}".', "keywords:existence", {"keywords": things})


def _repeated(rng: random.Random, sentences: list[str]) -> _Rule:
    word, count = rng.choice(("slowly", "again", "gently")), rng.randint(2, 3)
    sentences.append(f"A bell rang {' and '.join([word] * count)}.")
    arguments = {"keyword": word, "relation": "at least", "frequency": count}
    return _Rule(f'Use the word "{word}" at least {count} times.', "keywords:frequency", arguments)


def _forbidden(rng: random.Random, sentences: list[str]) -> _Rule:
    first, second = words = rng.sample(_ADJECTIVES.split(), 2)
    sentence = f'Do not say "{first}" or "{second}".'
    return _Rule(sentence, "keywords:forbidden_words", {"forbidden_words": words})


def _no_comma(rng: random.Random, sentences: list[str]) -> _Rule:
    return _Rule("Do not use any commas.", "punctuation:no_comma", {})


def _placeholders(rng: random.Random, sentences: list[str]) -> _Rule:
    names = rng.sample(("[name]", "[friend]", "[cousin]", "[teacher]"), rng.randint(2, 3))
    sentences.append(f"There we met {' and '.join(names)}.")
    sentence = f"Include at least {len(names)} placeholders in square brackets."
    return _Rule(sentence, "detectable_content:number_placeholders", {"num_placeholders": len(names)})


def _capitals(rng: random.Random, sentences: list[str]) -> _Rule:
    words = ("PLEASE", "COME", "RIGHT", "IN")[-rng.randint(2, 4) :]
    sentences.append(f"A sign said {' '.join(words)}.")
    arguments = {"capital_relation": "at least", "capital_frequency": len(words)}
    sentence = f"Write at least {len(words)} words in capital letters."
    return _Rule(sentence, "change_case:capital_word_frequency", arguments)


_CONTENTS: tuple[_Content, ...] = (_keywords, _repeated, _forbidden, _no_comma, _placeholders, _capitals)


def _layouts(rng: random.Random, place: str, sentences: list[str]) -> Iterator[tuple[_Rule, str]]:
    """Yields layout rules that exclude each other, each with the sentences laid out to meet it."""
    count, prose, ending = len(sentences), " ".join(sentences), rng.choice(_ENDINGS)
    bullets, paragraphs = "\n".join(f"* {sentence}" for sentence in sentences), "\n***\n".join(sentences)
    limit = (len(prose.split()) // 10 + 1) * 10

    asked = f"Answer in exactly {count} bullet points, each starting with *."
    yield _Rule(asked, "detectable_format:number_bullet_lists", {"num_bullets": count}), bullets
    asked = f"Write exactly {count} paragraphs, separated by ***."
    yield _Rule(asked, "length_constraints:number_paragraphs", {"num_paragraphs": count}), paragraphs
    asked, length = f"Write exactly {count} sentences.", {"relation": "exactly", "num_sentences": count}
    yield _Rule(asked, "length_constraints:number_sentences", length), prose
    asked, length = f"Use fewer than {limit} words.", {"relation": "less than", "num_words": limit}
    yield _Rule(asked, "length_constraints:number_words", length), prose
    asked = f'Finish with the exact words "{ending}"'
    yield _Rule(asked, "startend:end_checker", {"end_phrase": ending}), f"{prose} {ending}"
    asked, marker = "Add a postscript marked P.S.", {"postscript_marker": "P.S."}
    yield _Rule(asked, "detectable_content:postscript", marker), f"{prose}\nP.S. {ending}"
    asked = "Give it a title in double angle brackets."
    yield _Rule(asked, "detectable_format:title", {}), f"<<At the {place}>>\n{prose}"
    yield _Rule("Put the whole reply in double quotation marks.", "startend:quotation", {}), f'"{prose}"'
    yield _Rule("Reply with JSON only.", "detectable_format:json_format", {}), json.dumps({place: prose})


def constraint_rows(split: str) -> list[dict[str, Any]]:
    """Generates requests for a short text under two or three rules. No combination occurs twice."""
    rng, wanted = random.Random(0), SPLITS[split]
    tasks: dict[frozenset[str], tuple[list[str], list[_Rule], str]] = {}
    while len(tasks) < (wanted.stop or wanted.start + _TRAIN_ROWS):
        place = rng.choice(_PLACES.split())
        request = rng.choice(_REQUESTS).format(place)
        sentences = [rng.choice(_SENTENCES[:3]).format(place), *rng.sample(_SENTENCES[3:], rng.randint(1, 2))]
        rules = [content(rng, sentences) for content in rng.sample(_CONTENTS, rng.randint(1, 2))]
        layout, answer = rng.choice(list(_layouts(rng, place, sentences)))
        rules.append(layout)
        tasks.setdefault(frozenset([request, *(rule.sentence for rule in rules)]), ([request], rules, answer))
    return [_row(f"constraints-{split}-{n}", *task) for n, task in enumerate([*tasks.values()][wanted])]
