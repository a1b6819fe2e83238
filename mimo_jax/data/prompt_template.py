"""`data.prompt_template`: text in which `{name}` stands for a column.

It is not `str.format`, which would refuse `\\boxed{}` and JSON, and could reach into Python's objects.
"""

import re
from collections.abc import Callable

_NAME = r"[^\W\d][\w.-]*(?: [\w.-]+)*"
# Doubled braces around a name, or around nothing, stand for single ones.
_FIELD = re.compile(rf"\{{(\{{(?:{_NAME})?\}})\}}|\{{({_NAME})\}}")


def columns_in(template: str) -> list[str]:
    return [*dict.fromkeys(name for _, name in _FIELD.findall(template) if name)]


def filled(template: str, text_of: Callable[[str], str]) -> str:
    """In one pass, so that braces in a column's text stay text."""
    return _FIELD.sub(lambda field: field[1] or text_of(field[2]), template)
