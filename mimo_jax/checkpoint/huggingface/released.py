"""The layouts in which Xiaomi releases MiMo, and their `config.json` (docs/released.md)."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mimo_jax.checkpoint.huggingface.bundles import FP8, Bundle, bundled
from mimo_jax.checkpoint.huggingface.config_export import backbone_fields, differences
from mimo_jax.checkpoint.huggingface.config_fields import EXPERTS, HEADS, Fields, rotary_share, written
from mimo_jax.checkpoint.huggingface.config_import import from_hf_config
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.errors import UserError
from mimo_jax.model.config import ModelConfig

SHARDS_FIELD = "qkv_shards"  # Our own field, which states the row order of a fused QKV.
_CLASSES = {"mimo_v2": "MiMoV2ForCausalLM", "mimo_v2_flash": "MiMoV2FlashForCausalLM"}
_STORAGE_FIELDS = ("quantization_config", "attention_projection_layout", SHARDS_FIELD, "moe_router_dtype")
# transformers' names for the fields of `_architecture`. They would take precedence on import.
_PLAIN_FIELDS = ("layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps", "num_local_experts")
_QUANTISATIONS = {"quant_method": ("fp8",), "fmt": ("e4m3", None), "store_dtype": ("mxfp4", "fp8", None)}
_HEADS = HEADS | {"v_dim": "v_head_dim", "rope_theta": "rope_theta"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """How Xiaomi's files hold a model's matrices."""

    fused: bool = False  # Whether Q, K and V are one tensor.
    fp8_block: tuple[int, int] | None = None
    mxfp4: bool = False  # For the experts.
    qkv_shards: int | None = None  # By default, the KV heads of a global layer.
    unquantised: tuple[str, ...] = ()  # Modules that stay in floats, besides each `o_proj`.

    def shards(self, config: ModelConfig) -> int:
        return self.qkv_shards or config.global_attention.kv_heads


# None stands for transformers' own layout.
LAYOUTS = {
    "plain": None,
    "v2-flash": Layout(fp8_block=(128, 128)),
    "v2.5": Layout(fused=True, fp8_block=(128, 128)),
    "v2.6": Layout(fused=True, fp8_block=(128, 128), mxfp4=True),
    "unquantised": Layout(fused=True),
}


def is_mimo(hf_config: Mapping[str, Any] | None) -> bool:
    return hf_config is not None and hf_config.get("model_type") in tuple(_CLASSES)


def layout_of(hf_config: Mapping[str, Any] | None) -> Layout | None:
    """Returns the layout that a `config.json` describes, or None for transformers' own."""
    if hf_config is None or not is_mimo(hf_config):
        return None
    fields = Fields(hf_config)
    fused = fields.choice("attention_projection_layout", "split", "fused_qkv") == "fused_qkv"
    layout = Layout(fused, qkv_shards=fields.optional_count(SHARDS_FIELD))
    if fields.get("quantization_config"):
        return _quantised(layout, fields.table("quantization_config"))
    return layout if layout.fused or hf_config["model_type"] == "mimo_v2" else None


def _quantised(layout: Layout, fields: Mapping[str, Any]) -> Layout:
    def refusal(key: str) -> UserError:
        return UserError(
            f"the quantisation with {key}={fields.get(key)!r} is not supported: use weights in floats, "
            "or Xiaomi's own, in blocks of FP8 E4M3 and MXFP4"
        )

    for key, known in (_QUANTISATIONS | {"mxfp4_block_size": (32, None)}).items():
        if fields.get(key) not in known:
            raise refusal(key)
    block, ignored = fields.get("weight_block_size"), fields.get("ignored_layers") or []
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise refusal("weight_block_size")
    if not (isinstance(ignored, list) and all(isinstance(name, str) for name in ignored)):
        raise refusal("ignored_layers")
    mxfp4 = fields.get("store_dtype") == "mxfp4"
    return dataclasses.replace(layout, fp8_block=(block[0], block[1]), mxfp4=mxfp4, unquantised=(*ignored,))


def plain_fields(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `config.json` that the same model would have in transformers' layout."""
    if layout_of(hf_config) is None:
        return dict(hf_config)
    fields = {key: value for key, value in hf_config.items() if key not in _STORAGE_FIELDS}
    if isinstance(rope := fields.get("rope_parameters"), dict):  # Saved again by transformers 5.
        fields = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope} | fields
    return fields | {"model_type": "mimo_v2_flash"}


def released_fields(
    config: ModelConfig, layout: Layout, original: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns Xiaomi's `config.json`. An imported `original` is changed only where it must be."""
    fields, family = _architecture(config), "mimo_v2" if layout.fused else "mimo_v2_flash"
    if original is not None and layout_of(original) is not None:
        was = _architecture(from_hf_config(plain_fields(original)))
        changed = {key: value for key, value in fields.items() if value != was.get(key)}
        fields = {key: value for key, value in original.items() if key not in _STORAGE_FIELDS} | changed
        if changed:
            fields = _architecture(config) | fields
            fields.pop("rope_parameters", None)
        family = original["model_type"] if layout == layout_of(original) else family
    elif original is not None and is_mimo(original):
        fields = {k: v for k, v in original.items() if k not in (*_PLAIN_FIELDS, *_STORAGE_FIELDS)} | fields
    fields |= {"model_type": family, "architectures": [_CLASSES[family]]}
    if layout.fused:
        fields["attention_projection_layout"] = "fused_qkv"
        fields |= {SHARDS_FIELD: layout.qkv_shards} if layout.qkv_shards else {}
    if layout.fp8_block:
        outputs = [f"model.layers.{depth}.self_attn.o_proj" for depth in range(len(config.layers))]
        if not layout.unquantised:
            outputs.append("model.decoder.self_attn.o_proj")  # The releases list it too.
        fields["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(layout.fp8_block),
            **({"store_dtype": "mxfp4", "mxfp4_block_size": 32} if layout.mxfp4 else {}),
            "ignored_layers": list(dict.fromkeys([*layout.unquantised, *outputs])),
        }
    _check_describes(fields, config)
    return fields


def _architecture(config: ModelConfig) -> dict[str, Any]:
    full, moe = config.global_attention, config.moe
    window = config.window_attention or full
    fields = {
        **backbone_fields(config),
        "hybrid_layer_pattern": [int(kind.startswith("window")) for kind in config.layers],
        "moe_layer_freq": [int(kind.endswith("moe")) for kind in config.layers],
        **written(full, _HEADS),
        **{f"swa_{key}": value for key, value in written(window, _HEADS).items()},
        "partial_rotary_factor": rotary_share(full),
        "attention_value_scale": float(full.value_scale),
        "attention_bias": full.qkv_bias,
        "add_full_attention_sink_bias": full.sinks,
        "add_swa_attention_sink_bias": window.sinks,
        "layernorm_epsilon": float(config.norm_eps),
    }
    if window.window:  # Xiaomi counts the keys before the query.
        fields |= dict.fromkeys(("sliding_window", "sliding_window_size"), window.window - 1)
    if moe:
        fields |= written(moe, EXPERTS)
        fields |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1}
    return fields


def _check_describes(fields: Mapping[str, Any], config: ModelConfig) -> None:
    described = from_hf_config(plain_fields(fields))
    same_layers = described.layers == config.layers
    misfits = differences(config, described) if same_layers else ["only window and global attention"]
    if misfits:
        needs = " and ".join(misfits)
        raise UserError(f"Xiaomi's layouts cannot describe this model: they need {needs}; use --layout=plain")


def bundles_in(
    layout: Layout | None, tensors: Sequence[Tensor], config: ModelConfig, joint: Callable[[Bundle], bool]
) -> list[Bundle]:
    """Groups the tensors into the bundles of a layout, without choosing their types yet.

    A fused QKV is a series of [Q; K; V] shards for consecutive heads, with as many in every kind of layer.
    V2-Flash stores the three apart, but quantises each global head's [K; V] together where `joint` is true.
    """
    if layout is None:
        return bundled(tensors)
    joined, shards, by_name = [], layout.shards(config), {tensor.name: tensor for tensor in tensors}
    if layout.fused:
        for heads in filter(None, (config.global_attention, config.window_attention)):
            if heads.kv_heads % shards:
                raise UserError(
                    f"a fused QKV of {shards} shards cannot hold {heads.kv_heads} KV heads: "
                    f"set {SHARDS_FIELD} in config.json to a divisor, or export in another layout"
                )
        for name in (name for name in by_name if ".q_proj." in name):
            parts = tuple(by_name[name.replace(".q_proj.", f".{x}_proj.")] for x in "qkv")
            joined.append(Bundle((name.replace(".q_proj.", ".qkv_proj."),), parts, shards))
    elif layout.fp8_block:
        for name, key in by_name.items():
            if name.endswith(".k_proj.weight") and key.path.startswith("layers/global"):
                value, heads = by_name[name.replace(".k_proj.", ".v_proj.")], config.global_attention
                pair = Bundle((name, value.name), (key, value), heads.kv_heads, FP8, layout.fp8_block)
                if pair.can_be_told_from_separate_grids() and joint(pair):
                    joined.append(pair)
    return bundled(tensors, joined)
