"""Reads typed fields from a `config.json`, with errors that name the wrong field."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from mimo_jax.errors import UserError, suggest
from mimo_jax.limits import MOST, require_at_most
from mimo_jax.model.config import AttentionConfig

CONFIG = "config.json"
Settings = TypeVar("Settings")


@dataclasses.dataclass(frozen=True)
class Fields:
    """Typed access to a JSON object, in which null means the default."""

    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def _checked(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str, least: float = 0) -> Any:
        value = self.get(key, default)
        if value is None:
            raise UserError(f"{key} is missing")
        if type(value) not in kinds or (type(value) is not dict and not least <= value < math.inf):
            raise UserError(f"{key} must be {wanted}, not {value!r}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._checked(key, default, (int,), f"a whole number from {least}", least)
        # A list of the layers is built before any tensor could show that this number is wrong.
        if key == "num_hidden_layers":
            require_at_most(MOST["layers"], key, value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, (int, float), "a number from 0"))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(key, default, (bool,), "true or false")

    def table(self, key: str) -> dict[str, Any]:
        return self._checked(key, {}, (dict,), "a JSON object")

    def rope(self) -> "Fields":
        """Returns these fields, overridden by `rope_scaling` or by its newer name, `rope_parameters`."""
        return Fields({**self.values, **(self.table("rope_scaling") or self.table("rope_parameters"))})

    def counts(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return _rebuilt(self.get(key, default), tuple[int, ...], key)

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        return _rebuilt(self.get(key, default), tuple[float, ...], key)

    def pattern(self, key: str, off: Any, on: Any) -> list[bool] | None:
        """Reads a list that has `off` or `on` for each layer, as booleans. Returns None if it is absent."""
        value, depth = self.get(key), self.count("num_hidden_layers")
        if value is None:
            return None
        if not isinstance(value, list) or len(value) != depth:
            raise UserError(f"{key} must have one entry for each of the {depth} layers")
        if unknown := [entry for entry in value if entry not in (off, on)]:
            raise UserError(f"{key} has {unknown[0]!r}, which is not supported: only {off!r} and {on!r} are")
        return [entry == on for entry in value]


def backbone_sizes(fields: Fields, default_eps: float = 1e-6) -> dict[str, Any]:
    """Returns the arguments of `ModelConfig` that every family stores under the same names."""
    return {
        "vocab_size": fields.count("vocab_size"),
        "width": fields.count("hidden_size"),
        "ffn_width": fields.count("intermediate_size"),
        "norm_eps": fields.number("rms_norm_eps", default_eps),
        "tie_embeddings": fields.flag("tie_word_embeddings"),
        "max_positions": fields.count("max_position_embeddings"),
        "init_std": fields.number("initializer_range", 0.02),
    }


def rebuilt(values: Any, kind: type[Settings]) -> Settings:
    """Undoes `dataclasses.asdict` and JSON, and checks every type."""
    return _rebuilt(values, kind, kind.__name__)


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Returns a copy of a dataclass, with some fields replaced by type-checked values from JSON."""
    return rebuilt(dataclasses.asdict(settings) | dict(changes), type(settings))  # type: ignore[call-overload]


def _rebuilt(value: Any, kind: Any, key: str) -> Any:
    origin, options = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Here always with None.
        return None if value is None else _rebuilt(value, options[0], key)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_rebuilt(item, options[0], key) for item in value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = typing.get_type_hints(kind)
        if unknown := value.keys() - kinds.keys():
            raise UserError(f"{min(unknown)!r} is not a setting; {suggest(min(unknown), kinds)}")
        try:
            return kind(**{name: _rebuilt(item, kinds[name], name) for name, item in value.items()})  # type: ignore[operator]
        except TypeError as error:
            raise UserError(f"{key} is incomplete ({error})") from error
    if origin is Literal and value not in options:
        raise UserError(f"{key} must be one of {', '.join(options)}, not {value!r}")
    number = origin is float and type(value) in (int, float) and abs(value) < math.inf
    if origin is Literal or number or (origin is not float and type(value) is origin):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a list"}
    raise UserError(f"{key} has {value!r} in the place of {wanted.get(origin, 'a JSON object')}")


def rotary_share(attention: AttentionConfig) -> float:
    """Returns the `partial_rotary_factor` that gives `rope_dim` when a reader rounds down."""
    rope_dim, head_dim = attention.rope_dim, attention.qk_dim
    share = rope_dim / head_dim
    return share if int(head_dim * share) == rope_dim else (rope_dim + 0.5) / head_dim
