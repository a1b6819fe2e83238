"""Reads and writes typed fields of a `config.json`, with errors that name the wrong field."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from mimo_jax import sections
from mimo_jax.errors import UserError
from mimo_jax.limits import MOST, require_at_most
from mimo_jax.model.config import AttentionConfig, ModelConfig

CONFIG = "config.json"
Settings = TypeVar("Settings")

# Each table gives the stored names of some fields of one dataclass, for `Fields.read` and for `written`.
BACKBONE = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "max_positions": "max_position_embeddings",
    "init_std": "initializer_range",
}
HEADS = {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "qk_dim": "head_dim"}
EXPERTS = {
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "width": "moe_intermediate_size",
    "normalize": "norm_topk_prob",
    "scale": "routed_scaling_factor",
}
QWEN_EXPERTS = {ours: key for ours, key in EXPERTS.items() if ours != "scale"} | {"experts": "num_experts"}
LLAMA3_ROPE = {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
LLAMA3_ROPE["original_max_positions"] = "original_max_position_embeddings"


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

    def optional_count(self, key: str, least: int = 1) -> int | None:
        return None if self.get(key) is None else self.count(key, least=least)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, (int, float), "a number from 0"))

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(key, default, (bool,), "true or false")

    def table(self, key: str) -> dict[str, Any]:
        return self._checked(key, {}, (dict,), "a JSON object")

    def counts(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return self._list(key, default, (int,), "whole numbers")

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        return self._list(key, default, (int, float), "numbers")

    def _list(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.get(key, default)
        if isinstance(value, list | tuple) and all(type(x) in kinds and abs(x) < math.inf for x in value):
            return tuple(value)
        raise UserError(f"{key} must be a list of {wanted}, not {value!r}")

    def choice(self, key: str, *supported: Any) -> Any:
        """Reads a field of which we implement only some values. The first is its default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise UserError(f"{key}={value!r} is not supported: only {' or '.join(map(repr, supported))} is")
        return value

    def read(self, kind: type, names: Mapping[str, str], **defaults: Any) -> dict[str, Any]:
        """Reads arguments of a dataclass, each by its type. Its own defaults come after `defaults`."""
        readers: dict[Any, Callable[..., Any]] = {int: self.count, float: self.number, bool: self.flag}
        readers |= {tuple[int, ...]: self.counts, tuple[float, ...]: self.numbers}
        types, usual = kind.__annotations__, vars(kind) | defaults
        return {ours: readers[types[ours]](theirs, usual.get(ours)) for ours, theirs in names.items()}

    def rope(self) -> "Fields":
        """Returns these fields, overridden by `rope_scaling` or by its newer name, `rope_parameters`."""
        return Fields({**self.values, **(self.table("rope_scaling") or self.table("rope_parameters"))})

    def rope_type(self, *scalings: str) -> str:
        """Reads the kind of RoPE, which must be the default or one of these."""
        kind, supported = self.get("rope_type", self.get("type", "default")), ("default", *scalings)
        if kind not in supported:
            raise UserError(f"RoPE scaling {kind!r} is not supported here: only {', '.join(supported)}")
        return kind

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


def written(settings: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """Undoes `Fields.read`. transformers refuses a whole number in the place of a float."""
    casts: dict[Any, type] = {int: int, float: float, bool: bool}
    types = type(settings).__annotations__
    return {key: casts.get(types[ours], list)(getattr(settings, ours)) for ours, key in names.items()}


def backbone_sizes(fields: Fields, default_eps: float = 1e-6) -> dict[str, Any]:
    """Returns the arguments of `ModelConfig` that every family stores under the same names."""
    sizes = fields.read(ModelConfig, BACKBONE, max_positions=None)  # Each family has its own default.
    return sizes | {"norm_eps": fields.number("rms_norm_eps", default_eps)}


def changed(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Returns a copy of a dataclass, with some fields replaced by type-checked values from JSON."""
    return sections.checked(type(settings), sections.plain(settings) | dict(values), finite=True)


def changes(ours: Any, described: Any) -> dict[str, Any]:
    """Returns what `changed` needs to make `ours` of `described`, apart from the sections within it."""
    own = {name: value for name, value in vars(ours).items() if not dataclasses.is_dataclass(value)}
    return {name: value for name, value in own.items() if value != getattr(described, name)}


def rotary_share(attention: AttentionConfig) -> float:
    """Returns the `partial_rotary_factor` that gives `rope_dim` when a reader rounds down."""
    rope_dim, head_dim = attention.rope_dim, attention.qk_dim
    share = rope_dim / head_dim
    return share if int(head_dim * share) == rope_dim else (rope_dim + 0.5) / head_dim


def rope_parameters(attention: AttentionConfig) -> dict[str, Any]:
    share = rotary_share(attention)
    return {"rope_type": "default", "rope_theta": float(attention.rope_theta), "partial_rotary_factor": share}
