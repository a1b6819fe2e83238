"""Reads and describes a MiMo folder's drafters: MTP layers among its weights, and DFlash in a subfolder."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax.checkpoint.huggingface import config_fields, mask_file, reading, released, tensor_files
from mimo_jax.checkpoint.huggingface.config_fields import CONFIG, Fields, changed, changes, rotary_share
from mimo_jax.checkpoint.huggingface.reading import MTP, Weights
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor, layer, linear, norm, renamed, swiglu, under
from mimo_jax.data import model_files
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig

DFLASH = "dflash"
DFLASH_WEIGHTS = "dflash_draft_model.safetensors"
MASK = "mask_embedding.pt"
DFLASH_FILES = tuple(f"{DFLASH}/{name}" for name in (CONFIG, DFLASH_WEIGHTS, tensor_files.WEIGHTS, MASK))
OWN_FIELD = "mimo_jax_drafter"  # Settings of ours for which Xiaomi's configs have no field.
DEPTHS_FIELD = "num_nextn_predict_layers"
# The defaults of a config that leaves out MiMo's additions to DFlash.
_PLAIN_DFLASH = {"attention_value_scale": 1, "attention_sink_bias": False, "partial_rotary_factor": 1}
_MTP_DEPTH = re.compile(rf"{re.escape(MTP)}layers\.(\d{{1,4}})\.")
_STRING_OR_LAST_COMMA = re.compile(rb'("(?:[^"\\]|\\.)*+")|,(?=\s*+[}\]])')


def tensors(drafter: DrafterConfig, backbone: ModelConfig) -> list[Tensor]:
    """Lists every tensor of a drafter. For DFlash, the last is the mask vector, which has its own file."""
    width, found = backbone.width, list[Tensor]()
    block = layer(drafter.attention(backbone), width, swiglu(width, backbone.ffn_width))
    if size := drafter.vocabulary:
        found += [Tensor("draft_head.weight", "head", (size, width))]
        found += [Tensor("draft_tokens", "tokens", (size,))]
    if drafter.kind == "mtp":
        one = [
            *norm("enorm", "embedding_norm", width),
            *norm("hnorm", "hidden_norm", width),
            *norm("final_layernorm", "final_norm", width),
            *linear("eh_proj", "fuse", width, 2 * width),
            *under("", "block/", renamed(block, {"post_attention": "pre_mlp"})),
        ]
        for depth in range(drafter.cached_layers):
            found += under(f"layers.{depth}.", f"depths_{depth}/", one)
        return under(MTP, "", found)
    found += linear("fc", "fuse", width, len(drafter.tapped(backbone)) * width)
    found += norm("hidden_norm", "context_norm", width) + norm("norm", "final_norm", width)
    for depth in range(drafter.layers):
        found += under(f"layers.{depth}.", f"blocks_{depth}/", block)
    return [*found, Tensor(MASK, "mask", (width,))]


def find_drafter(folder: epath.PathLike, backbone: ModelConfig) -> DrafterConfig | None:
    """Returns the config of the folder's DFlash, or else of its MTP layers, without reading weights."""
    folder = epath.Path(folder)
    if not released.is_mimo(reading.hf_config_of(folder)):
        return None
    if (fields := read_dflash_fields(folder)) is None:
        return find_mtp(folder, backbone)
    try:
        return _dflash(fields, backbone)
    except UserError as error:
        raise UserError(
            f"{folder / DFLASH / CONFIG}: {error}; mend it, or remove the folder to go without DFlash"
        ) from error


def find_mtp(folder: epath.Path, backbone: ModelConfig) -> DrafterConfig | None:
    """Counts the MTP layers by their tensors' names, since not every release's config states that."""
    found = map(_MTP_DEPTH.match, tensor_files.stored_names(folder))
    if not (depths := max((int(match[1]) + 1 for match in found if match), default=0)):
        return None
    with about(f"{folder} has {depths} MTP layers"):
        return _with_own_settings(_released_mtp(backbone, depths), reading.hf_config_of(folder))


def _released_mtp(backbone: ModelConfig, depths: int) -> DrafterConfig:
    window = backbone.window_attention and backbone.window_attention.window
    return DrafterConfig("mtp", block=depths + 1, window=max(window or DrafterConfig.window, 2))


def _with_own_settings(drafter: DrafterConfig, fields: Mapping[str, Any]) -> DrafterConfig:
    own = Fields(fields).table(OWN_FIELD)
    with about(OWN_FIELD):
        found = changed(drafter, own)
        if found.kind != drafter.kind:
            raise UserError(f"kind is {found.kind!r}, and these are the files of {drafter.kind}")
    return found


def _own_settings(drafter: DrafterConfig, described: DrafterConfig) -> dict[str, Any]:
    return {OWN_FIELD: own} if (own := changes(drafter, described)) else {}


def mtp_fields(drafter: DrafterConfig, backbone: ModelConfig) -> dict[str, Any]:
    """Returns the fields that describe the MTP layers in the backbone's `config.json`."""
    depths = drafter.cached_layers
    return {DEPTHS_FIELD: depths} | _own_settings(drafter, _released_mtp(backbone, depths))


def read_dflash_fields(folder: epath.Path) -> dict[str, Any] | None:
    """Reads DFlash's config. Flash's was released with a trailing comma, so those are accepted."""
    if not (folder / DFLASH).exists():
        return None
    path = folder / DFLASH / CONFIG
    mended = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or b" ", model_files.read_bytes(path))
    return model_files.parse_json(mended, path)


def _flat(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the config's tables into one, since releases differ in where they put a field."""
    tables = [fields.get("rope_parameters"), fields, fields.get("dflash_config")]
    items = (item for table in tables if isinstance(table, dict) for item in table.items())
    return {key: value for key, value in items if value is not None and not isinstance(value, dict)}


def _dflash(stored: Mapping[str, Any], backbone: ModelConfig) -> DrafterConfig:
    Fields(stored).table("dflash_config")
    fields = Fields(_PLAIN_DFLASH | _flat(stored))
    taps = fields.counts("target_layer_ids")
    usual = DrafterConfig(
        layers=fields.count("num_hidden_layers"),
        block=fields.count("block_size"),
        window=fields.count("sliding_window"),
        taps=len(taps),
    )
    heads = usual.attention(backbone)
    settings = {
        "tap_layers": (taps, usual.tapped(backbone)),
        "value_scale": (fields.number("attention_value_scale"), heads.value_scale),
        "rope_theta": (fields.number("rope_theta"), heads.rope_theta),
        "norm_eps": (fields.number("rms_norm_eps"), backbone.norm_eps),
    }
    unusual: dict[str, Any] = {name: given for name, (given, default) in settings.items() if given != default}
    drafter = dataclasses.replace(usual, **unusual)
    rope_dim = heads.qk_dim * fields.number("partial_rotary_factor") // 1
    found = {**fields.values, "partial_rotary_factor": rope_dim}
    needed = _flat(_dflash_fields(drafter, backbone)) | {"partial_rotary_factor": heads.rope_dim}
    for key, value in needed.items():
        if key != "architectures" and found.get(key, value) != value:
            raise UserError(
                f"{key} is {_flat(stored).get(key)}, which does not fit MiMo's DFlash for this model"
            )
    return _with_own_settings(drafter, stored)


def _dflash_fields(drafter: DrafterConfig, backbone: ModelConfig) -> dict[str, Any]:
    heads = drafter.attention(backbone)
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": backbone.vocab_size,
        "hidden_size": backbone.width,
        "intermediate_size": backbone.ffn_width,
        "hidden_act": "silu",
        "num_hidden_layers": drafter.layers,
        "num_target_layers": len(backbone.layers),
        **config_fields.written(heads, config_fields.HEADS),
        "v_head_dim": heads.v_dim,
        "partial_rotary_factor": rotary_share(heads),
        "rope_theta": float(heads.rope_theta),
        "layer_types": ["sliding_attention"] * drafter.layers,
        "sliding_window": drafter.window,
        "is_causal": False,
        "block_size": drafter.block,
        "rms_norm_eps": float(drafter.norm_eps or backbone.norm_eps),
        "dflash_config": {
            "target_layer_ids": list(drafter.tapped(backbone)),
            "attention_value_scale": float(heads.value_scale),
            "attention_sink_bias": True,
        },
    }


def dflash_fields(
    drafter: DrafterConfig, backbone: ModelConfig, original: Mapping[str, Any] | None, mask_token: int
) -> dict[str, Any]:
    """Returns `dflash/config.json`. The `original` is kept if it still describes this drafter."""
    fields: dict[str, Any] = _dflash_fields(drafter, backbone) | {"use_sliding_window": True}
    fields |= _own_settings(drafter, _dflash(fields, backbone))
    if original is not None and _dflash(original, backbone) == drafter:
        fields = {key: value for key, value in original.items() if key != "auto_map"}
    return fields | {"dflash_config": {"mask_token_id": mask_token} | (fields.get("dflash_config") or {})}


def open_drafter(folder: epath.PathLike, drafter: DrafterConfig, backbone: ModelConfig) -> Weights:
    folder, expected = epath.Path(folder), tensors(drafter, backbone)
    if drafter.kind == "mtp":
        entries = tensor_files.folder_entries(folder, (MTP,))
        layout = released.layout_of(reading.hf_config_of(folder))
        return Weights(reading.checked_bundles(folder, backbone, expected, entries, layout), entries)
    folder, mask = folder / DFLASH, expected.pop()
    named = (folder / name for name in (DFLASH_WEIGHTS, tensor_files.WEIGHTS))
    if (path := next((path for path in named if path.exists()), None)) is None:
        raise UserError(f"{folder} lacks {DFLASH_WEIGHTS}: download the model again")
    entries = tensor_files.read_entries(path)
    bundles = reading.checked_bundles(folder, backbone, expected, entries)
    return Weights(bundles, entries, {mask: mask_file.read_mask(folder / MASK, backbone.width)})
