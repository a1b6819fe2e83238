"""The options of a multiple-choice row, labelled in the way that the file's answers name them."""

import dataclasses
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from mimo_jax.data.rows import CURLY_QUOTES, Row, as_text, is_blank, parsed
from mimo_jax.errors import UserError

Labelling = Literal["letters", "from 0", "from 1", "dashes"]
_LETTERS = string.ascii_uppercase
_ONE_EACH = re.compile(r"[A-J]|(?i:(option|choice)[ _-]?[a-j0-9])")
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[.):]")


@dataclasses.dataclass(frozen=True)
class Choices:
    items: Sequence[Any]
    columns: Sequence[str]
    labels: Sequence[Any] | None = None  # The labels that the row itself gives.
    places: Sequence[int] | None = None  # Indices from 0, when the labels come from column names.

    def text(self, labelling: Labelling) -> str:
        texts = [as_text(item) for item in self.items]
        if self.labels is None and (len(texts) == 1 or _label_themselves(texts)):
            return "\n".join(texts)
        # Where the answers are texts, a letter would invite an answer that earns nothing.
        if labelling == "dashes" and (self.places or all(str(x).isalpha() for x in self.labels or ())):
            return "\n".join(f"- {text}" for text in texts)
        labels = self.labels or _labels(labelling)
        if self.places:
            usual = [*itertools.islice(_labels(labelling), max(self.places) + 1)]
            labels = [usual[place] for place in self.places]
        return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))


def _labels(labelling: Labelling) -> Iterator[Any]:
    if labelling != "letters":
        return itertools.count(int(labelling == "from 1"))
    return ("".join(each) for size in itertools.count(1) for each in itertools.product(_LETTERS, repeat=size))


def _label_themselves(texts: Sequence[str]) -> bool:
    found = [match[1].upper() if (match := _OWN_LABEL.match(text)) else None for text in texts]
    return found == [*_LETTERS[: len(texts)]]


def choices_in(value: Any, column: str) -> Choices | None:
    """A list, an object by label, ARC's two lists, or text that lists them. None for anything else."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = parsed(value, column)
        except UserError:  # Text such as "[A] one [B] two" lists the choices itself.
            if value.lstrip("[{ \t\n").startswith((*CURLY_QUOTES,)):
                raise
    if isinstance(value, Mapping) and all(isinstance(value.get(key), list) for key in ("text", "label")):
        return Choices(value["text"], [column], value["label"])
    if isinstance(value, Mapping):
        given = {key: item for key, item in value.items() if item is not None}
        is_labelled = given and all(re.fullmatch(r"[A-Za-z]|\d+", str(key)) for key in given)
        return Choices([*given.values()], [column], [*given]) if is_labelled else None
    if isinstance(value, list | tuple) and value:
        if all(isinstance(item, Mapping) and {"text", "label"} <= item.keys() for item in value):
            return Choices([item["text"] for item in value], [column], [item["label"] for item in value])
        return Choices(value, [column])
    return Choices([value], [column]) if isinstance(value, str) and value.strip() else None


def one_in_each_column(row: Row) -> Choices | None:
    """The choices of a row that has one in each of the columns A, B, C… or option_a, option_b…"""
    columns = sorted(key for key, x in row.values.items() if _ONE_EACH.fullmatch(key) and not is_blank(x))
    labels = [column[-1].upper() for column in columns]
    # Two columns A and B are as likely the operands of a sum.
    if len(columns) < (3 if columns[:1] == ["A"] else 2) or labels[0] not in "A01":
        return None
    places = [ord(label) - ord(labels[0] if label.isdigit() else "A") for label in labels]
    return Choices([row.values[column] for column in columns], columns, labels, places)


def labelling_of(offers: Iterable[tuple[Choices, Any]]) -> Labelling:
    """Picks the labels that match the file's answers, so that the prompt asks for what the reward expects."""
    offers = [*offers]
    rows = [(choices.items, answer) for choices, answer in offers if answer is not None]
    if all(isinstance(answer, str) and answer.strip("() ") in [*_LETTERS] for _, answer in rows):
        return "letters"
    if all(answer in items for items, answer in rows):
        return "dashes"
    if all(re.fullmatch(r"[0-9]{1,3}(\.0)?", str(answer)) for _, answer in rows):
        places = [(int(float(answer)), len(items)) for items, answer in rows]
        from_1 = all(0 < place <= count for place, count in places)
        if from_1 and all(choices.labels and str(choices.labels[0]) == "1" for choices, _ in offers):
            return "from 1"
        if all(place < count for place, count in places):
            return "from 0"
        if from_1:
            return "from 1"
    return "dashes" if all(str(answer) in map(str, items) for items, answer in rows) else "letters"
