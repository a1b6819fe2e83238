"""Reads and writes Qwen3.5's `config.json`: a text model's, or a multimodal one with a `text_config`."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.checkpoint.huggingface.config_fields import (
    HEADS,
    Fields,
    backbone_sizes,
    rope_parameters,
    written,
)
from mimo_jax.model.config import DELTA, AttentionConfig, DeltaConfig, ModelConfig

TEXT, MULTIMODAL = "qwen3_5_text", "qwen3_5"
TEXT_CLASS = "Qwen3_5ForCausalLM"

_LINEAR, _FULL = "linear_attention", "full_attention"
_DELTA_FIELDS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_taps": "linear_conv_kernel_dim",
}
_DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32_768,
}


def text_fields(fields: Fields) -> Fields:
    """Returns the text model's fields, with transformers' defaults. The outer config decides tying."""
    if fields.get("model_type") == TEXT:
        return Fields(_DEFAULTS | dict(fields.values))
    text = Fields(fields.table("text_config"))
    tied = fields.flag("tie_word_embeddings", text.flag("tie_word_embeddings"))
    own = {"model_type": TEXT, "architectures": None, "tie_word_embeddings": tied}
    return Fields(_DEFAULTS | dict(text.values) | own)


def text_model(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `config.json` for a folder without the vision tower and the MTP layers."""
    fields = text_fields(Fields(hf_config)).values
    return {k: v for k, v in fields.items() if not k.startswith("mtp_")} | {"architectures": [TEXT_CLASS]}


def architecture(fields: Fields) -> ModelConfig:
    """Returns the architecture. On text, M-RoPE's three axes hold one position, so it is plain RoPE."""
    rope = fields.rope()
    rope.rope_type()
    head_dim, biased = fields.count("head_dim"), fields.flag("attention_bias")
    interval = fields.count("full_attention_interval", 4)
    full = fields.pattern("layer_types", _LINEAR, _FULL) or [
        (depth + 1) % interval == 0 for depth in range(fields.count("num_hidden_layers"))
    ]
    return ModelConfig(
        **backbone_sizes(fields),
        layers=tuple("global_dense" if is_full else DELTA for is_full in full),
        global_attention=AttentionConfig(
            **fields.read(AttentionConfig, HEADS),
            v_dim=head_dim,
            rope_dim=int(head_dim * rope.number("partial_rotary_factor", 0.25)),
            rope_theta=rope.number("rope_theta", 10_000),
            qk_norm=True,
            qkv_bias=biased,
            output_bias=biased,
            gated=True,
        ),
        delta=DeltaConfig(**fields.read(DeltaConfig, _DELTA_FIELDS)),
        centered_norms=True,
    )


def config_fields(config: ModelConfig) -> dict[str, Any]:
    """Returns the text model's fields that other families do not have."""
    return {
        "layer_types": [_LINEAR if kind == DELTA else _FULL for kind in config.layers],
        "attention_bias": config.global_attention.qkv_bias,
        "rope_parameters": rope_parameters(config.global_attention),
        **(written(config.delta, _DELTA_FIELDS) if config.delta else {}),
    }
