"""Converts a `config.json` to a `ModelConfig`. Absent fields take transformers' defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mimo_jax.checkpoint.huggingface import qwen3_5
from mimo_jax.checkpoint.huggingface.config_fields import (
    EXPERTS,
    LLAMA3_ROPE,
    QWEN_EXPERTS,
    Fields,
    backbone_sizes,
)
from mimo_jax.errors import UserError
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig, RopeScaling

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mimo_v2_flash": "MiMoV2FlashForCausalLM",
    qwen3_5.TEXT: qwen3_5.TEXT_CLASS,
    qwen3_5.MULTIMODAL: "Qwen3_5ForConditionalGeneration",
}

_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "qwen3_moe": _QWEN_DEFAULTS
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "mimo_v2_flash": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 129,
        "attention_value_scale": 0.707,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
}

# Fields that change the computation, with the values that the backbone implements.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "n_shared_experts": (0,),
    "topk_method": ("noaux_tc",),
    "attention_projection_layout": ("split",),
    "attn_output_gate": (True,),
    "per_layer_config": ({},),
}


def from_hf_config(hf_config: Mapping[str, Any]) -> ModelConfig:
    """Returns the architecture in a `config.json`. Refuses any that we would compute wrongly."""
    _refuse_unsupported(Fields(hf_config))
    family = hf_config["model_type"]
    if family in (qwen3_5.TEXT, qwen3_5.MULTIMODAL):
        text = qwen3_5.text_fields(Fields(hf_config))
        _refuse_unsupported(text)
        return qwen3_5.architecture(text)
    fields = Fields(_DEFAULTS[family] | dict(hf_config))
    if family == "mimo_v2_flash":
        return _mimo(fields)
    return _llama_or_qwen(fields, family)


def _refuse_unsupported(fields: Fields) -> None:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise UserError(
            f"model_type {family!r} is not supported: use one of {', '.join(ARCHITECTURES)}, mimo_v2"
        )
    if fields.get("quantization_config") or fields.get("quantization"):
        raise UserError(
            "quantised checkpoints (quantization_config) are not supported: "
            "use the model's bfloat16, float16 or float32 weights"
        )
    classes = fields.get("architectures")
    if classes and not any(name in str(classes) for name in ("ForCausalLM", ARCHITECTURES[family])):
        raise UserError(f"architectures {classes} is not supported: use a {ARCHITECTURES[family]} checkpoint")
    for key, supported in _SUPPORTED_VALUES.items():
        fields.choice(key, *supported)
    fields.choice("scoring_func", "softmax" if family == "qwen3_moe" else "sigmoid")
    if fields.count("topk_group", 1) < fields.count("n_group", 1):
        raise UserError(f"routing by expert groups (n_group={fields.get('n_group')}) is not supported")


def _llama_or_qwen(fields: Fields, family: str) -> ModelConfig:
    heads, depth = fields.count("num_attention_heads"), fields.count("num_hidden_layers")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    rope = fields.rope()
    if rope.number("partial_rotary_factor", 1) != 1:
        raise UserError(f"partial_rotary_factor is not supported for {family}")
    biased = family != "qwen2" and fields.flag("attention_bias")
    attention = AttentionConfig(
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        qk_dim=head_dim,
        v_dim=head_dim,
        rope_dim=head_dim,
        rope_theta=rope.number("rope_theta", 10_000),
        rope_scaling=_rope_scaling(rope),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=biased or family == "qwen2",
        output_bias=biased,
    )
    windowed = [False] * depth if family == "llama" else _qwen_windows(fields, family)
    window = dataclasses.replace(attention, window=fields.count("sliding_window")) if any(windowed) else None
    sparse, moe = _qwen_experts(fields) if family == "qwen3_moe" else ([False] * depth, None)
    layers, sizes = _layers(windowed, sparse), backbone_sizes(fields)
    return ModelConfig(layers=layers, global_attention=attention, window_attention=window, moe=moe, **sizes)


def _qwen_windows(fields: Fields, family: str) -> list[bool]:
    """Whether each layer has a window. Qwen3-MoE gives one to all of its layers or to none."""
    depths = range(fields.count("num_hidden_layers"))
    sliding = fields.flag("use_sliding_window") and fields.get("sliding_window") is not None
    listed = fields.pattern("layer_types", "full_attention", "sliding_attention")
    if listed and any(listed) and not sliding:
        raise UserError("layer_types has sliding_attention: set use_sliding_window and sliding_window")
    if family != "qwen3_moe":
        return listed or [sliding and depth >= fields.count("max_window_layers", least=0) for depth in depths]
    if listed and sliding and not all(listed):
        raise UserError(
            f"layer_types has full_attention, but use_sliding_window covers all of {family}'s layers"
        )
    return [sliding] * len(depths)


def _qwen_experts(fields: Fields) -> tuple[list[bool], MoEConfig | None]:
    """Whether each layer has experts, and what they are. transformers 5 has a new name for their count."""
    count = fields.count("num_local_experts", fields.count("num_experts", least=0), least=0)
    step, dense = fields.count("decoder_sparse_step", 1), fields.counts("mlp_only_layers", ())
    depths = range(fields.count("num_hidden_layers"))
    sparse = [count > 0 and depth not in dense and (depth + 1) % step == 0 for depth in depths]
    if not any(sparse):
        return sparse, None
    own = Fields({**fields.values, "num_experts": count}).read(MoEConfig, QWEN_EXPERTS, normalize=False)
    return sparse, MoEConfig(**own, scoring="softmax")


def _rope_scaling(rope: Fields) -> RopeScaling | None:
    if rope.rope_type("llama3") == "default":
        return None
    positions = rope.count("max_position_embeddings")
    return RopeScaling(**rope.read(RopeScaling, LLAMA3_ROPE, original_max_positions=positions))


def _mimo(fields: Fields) -> ModelConfig:
    """Reads transformers' field names first, then Xiaomi's."""
    depths = range(fields.count("num_hidden_layers"))
    windowed = (
        fields.pattern("layer_types", "full_attention", "sliding_attention")
        or fields.pattern("hybrid_layer_pattern", 0, 1)
        or [depth > 0 and depth % 6 != 5 for depth in depths]
    )
    sparse = (
        fields.pattern("mlp_layer_types", "dense", "sparse")
        or fields.pattern("moe_layer_freq", 0, 1)
        or [depth > 0 for depth in depths]
    )
    moe = None
    if any(sparse):
        own = fields.read(MoEConfig, EXPERTS)
        own["experts"] = fields.count("num_local_experts", own["experts"])
        moe = MoEConfig(**own)
    attention = _mimo_attention(fields, sliding=False)
    window = _mimo_attention(fields, sliding=True) if any(windowed) else None
    layers = _layers(windowed, sparse)
    sizes = backbone_sizes(fields, fields.number("layernorm_epsilon", 1e-5))
    return ModelConfig(layers=layers, global_attention=attention, window_attention=window, moe=moe, **sizes)


def _mimo_attention(fields: Fields, sliding: bool) -> AttentionConfig:
    def size(key: str, factor: int = 1) -> int:
        return fields.count(f"swa_{key}", factor * fields.count(key)) if sliding else fields.count(key)

    by_layer_type = Fields(fields.table("rope_parameters"))
    rope = Fields(by_layer_type.table("sliding_attention" if sliding else "full_attention"))
    for table in (rope, by_layer_type, Fields(fields.table("rope_scaling"))):
        table.rope_type()
    theta = fields.number("swa_rope_theta", 1e4) if sliding else fields.number("rope_theta", 5e6)
    rotating = rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 0.334))
    window = None
    if sliding:
        before = fields.optional_count("sliding_window_size", least=0)  # The keys before the query.
        window = fields.count("sliding_window") if before is None else before + 1
    return AttentionConfig(
        heads=size("num_attention_heads"),
        kv_heads=size("num_key_value_heads", factor=2),
        qk_dim=size("head_dim"),
        v_dim=size("v_head_dim"),
        rope_dim=int(size("head_dim") * rotating),
        rope_theta=rope.number("rope_theta", theta),
        window=window,
        sinks=fields.flag(f"add_{'swa' if sliding else 'full'}_attention_sink_bias", sliding),
        value_scale=fields.number("attention_value_scale", 1),
        qkv_bias=fields.flag("attention_bias"),
    )


def _layers(windowed: list[bool], sparse: list[bool]) -> tuple[Any, ...]:
    return tuple(
        f"{'window' if is_windowed else 'global'}_{'moe' if is_sparse else 'dense'}"
        for is_windowed, is_sparse in zip(windowed, sparse, strict=True)
    )
