"""Plans and checks an export before any weight is loaded: its layout, its configs, and what it copies."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import (
    carried,
    drafters,
    encoder_configs,
    hub,
    qwen3_5,
    released,
    tensor_files,
    tensor_names,
)
from mimo_jax.checkpoint.huggingface.card import CONFIG, ModelCard, read_config
from mimo_jax.checkpoint.huggingface.carried import Origin
from mimo_jax.checkpoint.huggingface.config_export import to_hf_config
from mimo_jax.checkpoint.huggingface.reading import MTP
from mimo_jax.checkpoint.huggingface.released import LAYOUTS, Layout
from mimo_jax.errors import UserError, suggest
from mimo_jax.model.drafter import DrafterConfig

NOTHING = "none"  # The value of `carry` that copies nothing.
EXPORT_DTYPES = {"float32": "F32", "bfloat16": "BF16"}
_STALE_FIELDS = ("transformers_version", "_name_or_path", drafters.DEPTHS_FIELD, drafters.OWN_FIELD)

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Export:
    """An export whose options have been checked, before any weight is loaded for it."""

    card: ModelCard
    out: epath.Path
    dtype: str
    layout: Layout | None
    hf_config: dict[str, Any]
    documents: dict[str, Any]  # The encoders' other JSON files.
    source: epath.Path | None  # The folder that `carries` is copied from.
    carries: Origin


def prepare_export(
    card: ModelCard,
    out: epath.PathLike,
    dtype: str | None = None,
    layout: str | None = None,
    carry: str | None = None,
    drafter: DrafterConfig | None = None,
) -> Export:
    """Checks an export's options, and plans it. `writing.export` documents the arguments."""
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"layout is {layout!r}; {suggest(layout, LAYOUTS)}")
    out, chosen = epath.Path(out), LAYOUTS[layout] if layout else released.layout_of(card.hf_config)
    dtype = dtype or ("bfloat16" if chosen and chosen.fp8_block else "float32")
    if dtype not in EXPORT_DTYPES:
        raise UserError(f"cannot export as {dtype!r}: {suggest(dtype, EXPORT_DTYPES)}")
    with storage.explained("write", out):
        check_empty(out)
    if carry == NOTHING and card.hf_config:
        card = dataclasses.replace(card, hf_config=_without_carried(card.hf_config, card))
    origin = card.origin or Origin("")
    originals = {CONFIG: _hf_config(card, chosen, dtype), **origin.documents}
    documents = encoder_configs.describe(card.config, originals)
    hf_config = documents.pop(CONFIG)
    if carry == NOTHING:
        return Export(card, out, dtype, chosen, hf_config, documents, None, Origin(""))
    if chosen is None or hf_config["model_type"] != (card.hf_config or {}).get("model_type"):
        hf_config.pop("auto_map", None)
        if code := [name for name in origin.files if name.endswith(".py")]:
            _LOG.warning("Leaving out %s: that code does not read this layout.", tensor_files.some(code))
        origin = dataclasses.replace(origin, files=tuple(name for name in origin.files if name not in code))
    if chosen is None or (drafter and drafter.kind == "mtp"):
        origin = dataclasses.replace(origin, prefixes=tuple(p for p in origin.prefixes if p != MTP))
    return Export(card, out, dtype, chosen, hf_config, documents, _source(card, origin, carry), origin)


def check_empty(out: epath.Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder: export to a new one")


def _without_carried(hf_config: Mapping[str, Any], card: ModelCard) -> dict[str, Any]:
    """Drops the fields that describe parts which the export leaves out."""
    if hf_config.get("model_type") in (qwen3_5.TEXT, qwen3_5.MULTIMODAL):
        return qwen3_5.text_model(hf_config)
    vision, audio = card.config.vision, card.config.audio
    kept = {
        "auto_map": None,
        "vision_config": vision,
        "audio_config": audio,
        "processor_config": vision or audio,
    }
    return {key: value for key, value in hf_config.items() if kept.get(key, True)}


def _hf_config(card: ModelCard, layout: Layout | None, dtype: str) -> dict[str, Any]:
    original = card.hf_config and {k: v for k, v in card.hf_config.items() if k not in _STALE_FIELDS}
    if layout is None:
        fields = to_hf_config(card.config, original and released.plain_fields(original))
    else:
        fields = released.released_fields(card.config, layout, original)
    # Left out, the tokens would take a family's defaults, which belong to another vocabulary.
    tokens = {"bos_token_id": None, "eos_token_id": eos_token_id(card)}
    return tokens | fields | {"dtype": dtype, "torch_dtype": dtype}  # transformers 4 reads the last.


def eos_token_id(card: ModelCard) -> int | list[int] | None:
    stops = list(card.stop_tokens)
    return stops[0] if len(stops) == 1 else stops or None


def _source(card: ModelCard, origin: Origin, carry: str | None) -> epath.Path | None:
    """Finds the imported model's folder, and checks that it still has all that `origin` lists."""
    if not (wanted := [*(f"{prefix}*" for prefix in origin.prefixes), *origin.files]):
        return None
    try:
        folder = hub.locate(carry or origin.location, None if carry else origin.revision, origin)
        hf_config, config = read_config(folder)
        if tensor_names.tensors(config) != tensor_names.tensors(card.config):
            raise UserError(f"{folder} is a model of other sizes")
        found = carried.origin_of(folder, config, hf_config)
        if missing := {*origin.prefixes, *origin.files} - {*found.prefixes, *found.files}:
            raise UserError(f"{folder} lacks {tensor_files.some(missing)}")
        holding = {e.path.name for e in tensor_files.folder_entries(folder, origin.prefixes).values()}
        if links := [name for name in (*origin.files, *holding) if carried.leads_out(folder, name)]:
            raise UserError(f"{folder}: {tensor_files.some(links)} is a link that leads out of the model")
    except UserError as error:
        raise UserError(
            f"cannot copy {tensor_files.some(wanted)} from the model's source ({error}); name a copy of the "
            f"source with --carry=MODEL, or go without these with --carry={NOTHING}"
        ) from error
    return folder
