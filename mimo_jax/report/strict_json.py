"""Writes users' and models' values as JSON lines that strict, columnar readers take."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mimo_jax.data.media import stored
from mimo_jax.rl.media import Media

_SURROGATE = re.compile("[\ud800-\udfff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False)


def finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def jsonable(value: Any) -> Any:
    """The nearest value that strict JSON holds; the same in every process."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return finite(value)
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((jsonable(item) for item in value), key=repr)
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.longdouble):
        return jsonable(value.tolist())
    if isinstance(value, Media):
        return stored.media_fields(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes>"
    if type(value).__str__ is object.__str__:  # Its repr may hold an address.
        return f"<{type(value).__name__}>"
    return str(value)


def line_of(row: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(row).encode() + b"\n"
    except ValueError:  # A number that is not finite, or a lone surrogate, which UTF-8 cannot hold.
        row = jsonable(row)
    if _SURROGATE.search(_ENCODER.encode(row)):
        # pyarrow refuses a lone surrogate even when escaped, but not when escaped twice.
        row["escaped"] = json.dumps(row)
    return _SURROGATE.sub("\ufffd", _ENCODER.encode(row)).encode() + b"\n"


def as_text(value: Any) -> str:
    """Columnar readers refuse a field whose type varies from line to line, so such a field is JSON text."""
    return _ENCODER.encode(jsonable(value))


def text_or_none(value: Any) -> str | None:
    value = jsonable(value)
    return value if value is None or isinstance(value, str) else as_text(value)
