"""Converts a `ModelConfig` to `config.json`. A family fits if importing it gives the same architecture."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax.checkpoint.huggingface import qwen3_5
from mimo_jax.checkpoint.huggingface.config_fields import (
    BACKBONE,
    EXPERTS,
    HEADS,
    LLAMA3_ROPE,
    QWEN_EXPERTS,
    rope_parameters,
    written,
)
from mimo_jax.checkpoint.huggingface.config_import import ARCHITECTURES, from_hf_config
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig

_MIMO_LIMITS = (
    "transformers gives MiMo's window layers sinks and twice the KV heads of its global layers, "
    "and otherwise the same shapes"
)
# An export drops these fields of an imported config: they describe its files, or are written anew.
_OF_FILES = ("auto_map", "transformers_version", "_name_or_path")
_STALE_FIELDS = (*_OF_FILES, "rope_scaling", "rope_parameters")


def to_hf_config(config: ModelConfig, original: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns the `config.json` from which transformers builds this architecture. Raises UserError.

    A model that was imported from `original` keeps its family, and the fields that other tools read. The
    encoders are for `encoder_configs` to describe.
    """
    config, original = config.text_only, original and _with_context(original, config)
    families, kept = [family for family in ARCHITECTURES if family != qwen3_5.MULTIMODAL], {}
    if original is not None and from_hf_config(original) == config:
        if original["model_type"] in (qwen3_5.TEXT, qwen3_5.MULTIMODAL):
            return _without(original, (*_OF_FILES, "dtype", "torch_dtype"))
        families = [original["model_type"]]
        kept = _without(original, _STALE_FIELDS)
    elif config.recurrent or config.centered_norms:
        families = [qwen3_5.TEXT]
    elif config.moe and config.moe_layers and config.moe.scoring == "softmax":
        families = ["qwen3_moe"]
    elif config.moe_layers or any(config.attention(kind).sinks for kind in config.attention_kinds):
        families = ["mimo_v2_flash"]
    misfits = {}
    for family in families:
        fields = _shared_fields(config, family)
        own = {"mimo_v2_flash": _mimo_fields, qwen3_5.TEXT: qwen3_5.config_fields}.get(family)
        fields |= own(config) if own else _llama_or_qwen_fields(config, family)
        misfits[family] = _misfits(config, fields)
        if not misfits[family]:
            return kept | fields
    closest = min(misfits, key=lambda family: len(misfits[family]))
    limits = f" ({_MIMO_LIMITS})" if closest == "mimo_v2_flash" else ""
    raise UserError(
        f"transformers has no class for this model: the closest, {closest}, needs "
        f"{' and '.join(misfits[closest])}{limits}"
    )


def _with_context(original: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Updates the imported config's context length and RoPE base, which mid-training may have raised."""
    was, fields, theta = from_hf_config(original), dict(original), config.global_attention.rope_theta

    def with_theta(table: Mapping[str, Any]) -> dict[str, Any]:
        if "full_attention" in table:
            return {**table, "full_attention": with_theta(table["full_attention"] or {})}
        return {**table, "rope_theta": float(theta)}

    nested = original["model_type"] == qwen3_5.MULTIMODAL
    text = dict(fields.get("text_config") or {}) if nested else fields
    if was.max_positions != config.max_positions:
        text["max_position_embeddings"] = config.max_positions
    if was.global_attention.rope_theta != theta:
        text["rope_theta"] = float(theta)
        text |= {key: with_theta(text[key]) for key in ("rope_scaling", "rope_parameters") if text.get(key)}
    return fields | {"text_config": text} if nested else fields


def _without(fields: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Drops these keys, also from the sections of a multimodal config."""
    return {
        key: _without(value, keys) if key in ("text_config", "vision_config") and value else value
        for key, value in fields.items()
        if key not in keys
    }


def _misfits(config: ModelConfig, fields: Mapping[str, Any]) -> list[str]:
    """Lists what would have to change in `config` for `fields` to describe it."""
    try:
        misfits = differences(config, from_hf_config(fields))
    except UserError as error:
        return [f"other sizes: {error}"]
    if fields["model_type"] == "llama" and config.width % fields["num_attention_heads"]:
        misfits.append("a width that is a multiple of the heads")
    return misfits


def differences(config: ModelConfig, described: ModelConfig) -> list[str]:
    """Lists the settings in which the re-imported model, `described`, would compute differently."""
    theirs = _in_use(described)
    return [
        f"{key}={theirs[key]} instead of {value}"
        for key, value in _in_use(config).items()
        if theirs.get(key, value) != value
    ]


def _in_use(config: ModelConfig) -> dict[str, Any]:
    """Returns the layer pattern, the kind of norm, and the other settings that some layer uses."""
    fields: dict[str, Any] = {"layers": config.layers, "centered_norms": config.centered_norms}
    for kind in config.attention_kinds:
        name = kind.split("_")[0]
        attention = dataclasses.asdict(config.attention(kind))
        fields |= {f"{name}_attention.{key}": value for key, value in attention.items()}
    if config.moe and config.moe_layers:
        fields |= {f"moe.{key}": value for key, value in vars(config.moe).items()}
    return fields


def _main_attention(config: ModelConfig) -> AttentionConfig:
    """Returns the attention of the global layers, or else that of the window layers."""
    return config.attention(min(config.attention_kinds, default="global_dense"))


def _layer_types(config: ModelConfig) -> list[str]:
    return ["sliding_attention" if kind.startswith("window") else "full_attention" for kind in config.layers]


def _window_attention(config: ModelConfig) -> AttentionConfig | None:
    return config.window_attention if "sliding_attention" in _layer_types(config) else None


def backbone_fields(config: ModelConfig) -> dict[str, Any]:
    """Returns the fields that every family and every layout stores under the same names."""
    return written(config, BACKBONE) | {"num_hidden_layers": len(config.layers), "hidden_act": "silu"}


def _shared_fields(config: ModelConfig, family: str) -> dict[str, Any]:
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **backbone_fields(config),
        **written(_main_attention(config), HEADS),
        "rms_norm_eps": float(config.norm_eps),
    }


def _llama_or_qwen_fields(config: ModelConfig, family: str) -> dict[str, Any]:
    attention, window = _main_attention(config), _window_attention(config)
    # Every version of transformers reads these two; `rope_parameters` needs version 5.
    fields: dict[str, Any] = {"rope_theta": float(attention.rope_theta), "rope_scaling": None}
    if scaling := attention.rope_scaling:
        fields["rope_scaling"] = {"rope_type": "llama3"} | written(scaling, LLAMA3_ROPE)
    if family != "qwen2":
        fields["attention_bias"] = attention.qkv_bias
    if family != "llama":
        fields["use_sliding_window"] = window is not None
        fields |= {"sliding_window": window.window} if window else {}
    if family == "qwen3_moe":
        dense = [depth for depth, kind in enumerate(config.layers) if kind.endswith("dense")]
        fields |= {"mlp_only_layers": dense, "decoder_sparse_step": 1}
        fields |= written(config.moe, QWEN_EXPERTS) if config.moe else {}
    elif family != "llama":
        fields["layer_types"] = _layer_types(config)
    return fields


def _mimo_fields(config: ModelConfig) -> dict[str, Any]:
    attention, window = _main_attention(config), _window_attention(config)
    fields: dict[str, Any] = {
        "layer_types": _layer_types(config),
        "mlp_layer_types": ["sparse" if kind.endswith("moe") else "dense" for kind in config.layers],
        "v_head_dim": attention.v_dim,
        "attention_bias": attention.qkv_bias,
        "attention_value_scale": float(attention.value_scale),
        "rope_parameters": {
            "full_attention": rope_parameters(attention),
            "sliding_attention": rope_parameters(window or attention),
        },
    }
    if window:
        fields["sliding_window"] = window.window
    if "full_attention" not in fields["layer_types"]:
        fields["num_key_value_heads"] = max(attention.kv_heads // 2, 1)
    return fields | (written(config.moe, EXPERTS) if config.moe else {})
