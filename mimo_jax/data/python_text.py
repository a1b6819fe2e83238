"""Parses Python that a user or a policy wrote, without running it."""

import ast
import io
import itertools
import re
import threading
import tokenize
import warnings
from typing import Any

# Between two adjacent strings there can only be spaces, continued lines, and a prefix such as `rb`.
_QUOTE_AFTER_QUOTE = re.compile(r"""['"][\s\\]*+[a-zA-Z]{0,2}['"]""")
_parsing = threading.Lock()  # Warning filters are global to the process.


def parse_python(source: str) -> ast.Module:
    """Prints no warning. Raises SyntaxError for any source that cannot be parsed."""
    with _parsing, warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "it is nested too deeply") from None


def python_literal(text: str) -> Any:
    """Refuses adjacent strings: NumPy prints a list without commas, and Python would join its items."""
    (statement,) = parse_python(text).body
    if not isinstance(statement, ast.Expr) or _has_adjacent_strings(text):
        raise ValueError("it is not one literal")
    return ast.literal_eval(statement.value)


def _has_adjacent_strings(source: str) -> bool:
    if not _QUOTE_AFTER_QUOTE.search(source):  # Most have none, and tokenizing is slower than parsing.
        return False
    kinds = (token.type for token in tokenize.generate_tokens(io.StringIO(source).readline))
    pairs = itertools.pairwise(kind for kind in kinds if kind != tokenize.NL)
    return (tokenize.STRING, tokenize.STRING) in pairs
