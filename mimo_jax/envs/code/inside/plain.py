"""Encodes values as JSON. Whatever is sent, decoding makes only exact types of the standard library."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable

TYPE_CHECKING = False  # Importing typing would be a tenth of a verification's time.
if TYPE_CHECKING:
    from typing import Any

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_COLLECTIONS["deque"] = collections.deque
_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_MAPPINGS["dict"] = dict
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, tuple, list, set, dict)}
# Types that are sent as text: (module, class), and the method that parses it, if not the constructor.
_SPELLED = {
    ("decimal", "Decimal"): "",
    ("fractions", "Fraction"): "",
    ("datetime", "datetime"): "fromisoformat",
    ("datetime", "date"): "fromisoformat",
    ("datetime", "time"): "fromisoformat",
}


def encode(value: Any, refer: Callable[[Any], list[Any]]) -> Any:
    """Encodes a subclass as its base type. `refer` makes the reference for any other object."""
    if value is None or type(value) is bool:
        return value
    if isinstance(value, int):  # Python refuses to read long decimal numbers.
        return int.__int__(value) if int.bit_length(value) < 64 else ["int", hex(value)]
    if isinstance(value, (float, str)):
        return value
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            items = [encode(item, refer) for item in value]
            fields = getattr(value, "_fields", None)
            return ["namedtuple", items, list(fields)] if kind is tuple and fields else [name, items]
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [name, [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if any(value is kind for kind in _TYPES.values()):
        return ["type", value.__name__]
    for module, name in _SPELLED:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return ["spelled", module, name, str(value)]
    if type(value).__module__ in ("numpy", "array") and hasattr(type(value), "tolist"):
        return encode(value.tolist(), refer)
    return refer(value)


def decode(data: Any, resolve: Callable[..., Any]) -> Any:
    """Undoes `encode`, with `resolve` undoing `refer`. Malformed data may raise any exception."""
    if type(data) is dict:
        raise ValueError("an object without a kind")
    if type(data) is not list:
        return data
    kind, *parts = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]([decode(item, resolve) for item in parts[0]])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, resolve): decode(item, resolve) for key, item in parts[0]})
    if kind == "namedtuple":
        named: Any = collections.namedtuple("named", parts[1], rename=True)  # type: ignore[misc]
        return named(*(decode(item, resolve) for item in parts[0]))
    if kind == "int":
        return int(parts[0], 16)
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray).fromhex(parts[0])
    if kind in ("complex", "range"):
        return (complex if kind == "complex" else range)(*parts)
    if kind == "type":
        return _TYPES[parts[0]]
    if kind == "spelled":
        module, name, text = parts
        method = _SPELLED[module, name]
        made = getattr(__import__(module), name)
        return getattr(made, method)(text) if method else made(text)
    return resolve(kind, *parts)


def refill(container: Any, content: Any) -> None:
    """Updates an argument in place, to match what the other side did to its copy."""
    if isinstance(container, (dict, set)):
        container.clear()
        container.update(content)
    elif isinstance(container, (list, bytearray, collections.deque)):
        container.clear()
        container.extend(content)
