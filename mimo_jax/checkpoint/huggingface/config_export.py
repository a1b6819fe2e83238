"""`ModelConfig` to `config.json`. A family fits if reading its fields back gives the same architecture."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax.checkpoint.huggingface.config_import import ARCHITECTURES, from_hf_config
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig

_MIMO_LIMITS = (
    "transformers gives MiMo's window layers sinks and twice the KV heads of its global layers, "
    "and otherwise the same shapes"
)
# Of an imported config, these describe its files or are written afresh under another name.
_STALE_FIELDS = ("auto_map", "transformers_version", "_name_or_path", "rope_scaling", "rope_parameters")


def to_hf_config(config: ModelConfig, original: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `config.json` from which transformers builds this architecture, or a `UserError` with the reason.

    A model that was imported from `original` keeps its family, and the fields that other tools read.
    """
    families, kept = list(ARCHITECTURES), {}
    if original is not None and from_hf_config(original) == config:
        families = [original["model_type"]]
        kept = {key: value for key, value in original.items() if key not in _STALE_FIELDS}
    elif config.moe_layers or any(config.attention(kind).sinks for kind in config.kinds):
        families = ["mimo_v2_flash"]
    misfits = {}
    for family in families:
        fields = _shared_fields(config, family)
        fields |= _mimo_fields(config) if family == "mimo_v2_flash" else _dense_fields(config, family)
        misfits[family] = _misfits(config, fields)
        if not misfits[family]:
            return kept | fields
    closest = min(misfits, key=lambda family: len(misfits[family]))
    limits = f" ({_MIMO_LIMITS})" if closest == "mimo_v2_flash" else ""
    raise UserError(
        f"transformers has no class for this model: the closest, {closest}, needs "
        f"{' and '.join(misfits[closest])}{limits}"
    )


def _misfits(config: ModelConfig, fields: Mapping[str, Any]) -> list[str]:
    """What would have to change in `config` for `fields` to describe it."""
    try:
        actual, described = _in_use(config), _in_use(from_hf_config(fields))
    except UserError as error:
        return [f"other sizes: {error}"]
    misfits = [
        f"{key}={described[key]} instead of {value}"
        for key, value in actual.items()
        if described.get(key, value) != value
    ]
    if fields["model_type"] == "llama" and config.width % fields["num_attention_heads"]:
        misfits.append("a width that is a multiple of the heads")
    return misfits


def _in_use(config: ModelConfig) -> dict[str, Any]:
    """The layer pattern and the attention fields that some layer reads. Every family can hold the rest."""
    fields: dict[str, Any] = {"layers": config.layers}
    for kind in config.kinds:
        name = kind.split("_")[0]
        attention = dataclasses.asdict(config.attention(kind))
        fields |= {f"{name}_attention.{key}": value for key, value in attention.items()}
    return fields


def _main_attention(config: ModelConfig) -> AttentionConfig:
    """That of the global layers, if there are any."""
    return config.attention(min(config.kinds))


def _layer_types(config: ModelConfig) -> list[str]:
    return ["sliding_attention" if kind.startswith("window") else "full_attention" for kind in config.layers]


def _window_attention(config: ModelConfig) -> AttentionConfig | None:
    return config.window_attention if "sliding_attention" in _layer_types(config) else None


def _shared_fields(config: ModelConfig, family: str) -> dict[str, Any]:
    attention = _main_attention(config)
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": len(config.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.qk_dim,
        "hidden_act": "silu",
        "rms_norm_eps": float(config.norm_eps),
        "tie_word_embeddings": config.tie_embeddings,
        "max_position_embeddings": config.max_positions,
        "initializer_range": float(config.init_std),
    }


def _dense_fields(config: ModelConfig, family: str) -> dict[str, Any]:
    attention, window = _main_attention(config), _window_attention(config)
    # Every version of transformers reads these two; `rope_parameters` needs version 5.
    fields: dict[str, Any] = {"rope_theta": float(attention.rope_theta), "rope_scaling": None}
    if scaling := attention.rope_scaling:
        fields["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": float(scaling.factor),
            "low_freq_factor": float(scaling.low_freq_factor),
            "high_freq_factor": float(scaling.high_freq_factor),
            "original_max_position_embeddings": scaling.original_max_positions,
        }
    if family != "qwen2":
        fields["attention_bias"] = attention.qkv_bias
    if family != "llama":
        fields |= {"layer_types": _layer_types(config), "use_sliding_window": window is not None}
        fields |= {"sliding_window": window.window} if window else {}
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
            "full_attention": _mimo_rope(attention),
            "sliding_attention": _mimo_rope(window or attention),
        },
    }
    if window:
        fields["sliding_window"] = window.window
    if "full_attention" not in fields["layer_types"]:
        fields["num_key_value_heads"] = max(attention.kv_heads // 2, 1)
    if config.moe:
        fields |= {
            "n_routed_experts": config.moe.experts,
            "num_experts_per_tok": config.moe.top_k,
            "moe_intermediate_size": config.moe.width,
            "norm_topk_prob": config.moe.normalize,
            "routed_scaling_factor": float(config.moe.scale),
        }
    return fields


def _mimo_rope(attention: AttentionConfig) -> dict[str, Any]:
    share = attention.rope_dim / attention.qk_dim
    if int(attention.qk_dim * share) < attention.rope_dim:  # Readers round down, and the quotient did too.
        share = (attention.rope_dim + 0.5) / attention.qk_dim
    return {"rope_type": "default", "rope_theta": float(attention.rope_theta), "partial_rotary_factor": share}
