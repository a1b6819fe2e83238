"""Opens a folder's weights, and checks every name, type and shape before any is read."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mimo_jax.checkpoint.huggingface import encoder_names, released, tensor_files, tensor_names
from mimo_jax.checkpoint.huggingface.bundles import FP8, MXFP4, Bundle, slabs
from mimo_jax.checkpoint.huggingface.config_fields import CONFIG, Fields
from mimo_jax.checkpoint.huggingface.encoder_names import TOKENIZER, TOKENIZER_WEIGHTS
from mimo_jax.checkpoint.huggingface.released import Layout
from mimo_jax.checkpoint.huggingface.tensor_files import FLOATS, INDEX, Entry, some
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.data import model_files
from mimo_jax.errors import UserError, about
from mimo_jax.model.config import ModelConfig

MTP = "model.mtp."
# Other families' multi-token prediction layers, and the RoPE tables that old versions of transformers saved.
_HARMLESS = re.compile(r"^(model\.)?mtp\.|\.rotary_emb\.")


class Weights:
    """A folder's tensors, which can be read a few rows at a time. `given` ones are already in memory."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        entries: Mapping[str, Entry],
        given: Mapping[Tensor, np.ndarray] | None = None,
    ) -> None:
        self._entries, self._given = entries, given or {}
        self._bundles = {part: bundle for bundle in bundles for part in bundle.parts}
        self.tensors = [*self._bundles, *self._given]

    def __call__(self, tensor: Tensor, rows: slice = slice(None)) -> np.ndarray:
        """Reads some rows of a tensor, in its stored orientation: kernels are [out, in]."""
        if tensor in self._given:
            return self._given[tensor][rows]
        return self._bundles[tensor].read(self._entries, tensor, rows)

    def stored_as(self, bundle: Bundle) -> list[Entry] | None:
        """Returns the bundle's entries if the folder already stores it in exactly this way, or None."""
        if self._bundles.get(bundle.parts[0]) != bundle:
            return None
        headers = bundle.headers()
        same = all(self._entries[name].dtype == header.dtype for name, header in headers.items())
        return [self._entries[name] for name in headers] if same else None


def hf_config_of(folder: epath.Path) -> dict[str, Any]:
    return model_files.read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}


def unmodelled(config: ModelConfig, hf_config: Mapping[str, Any] | None) -> tuple[str, ...]:
    """Returns the name prefixes of the tensors that loading skips and an export copies."""
    if hf_config is None or not released.is_mimo(hf_config):
        return ("model.visual.", "mtp.") if config.centered_norms else ()  # Only Qwen3.5 has such norms.
    unseen = encoder_names.VISION if hf_config.get("vision_config") and not config.vision else ()
    return unseen + (encoder_names.AUDIO if hf_config.get("audio_config") and not config.audio else ())


def open_backbone(folder: epath.PathLike, config: ModelConfig) -> Weights:
    """Opens the weights of the backbone and its encoders, and checks them against the config."""
    folder = epath.Path(folder)
    hf_config, tensors = hf_config_of(folder), tensor_names.tensors(config)
    entries, encoders = dict[str, Entry](), dict[str, Entry]()
    kept, mimo = unmodelled(config, hf_config), released.is_mimo(hf_config)
    carried, skipped = [], []
    for name, entry in tensor_files.folder_entries(folder).items():
        if name.startswith(kept):
            carried.append(name)
        elif name.startswith(encoder_names.VISION + encoder_names.AUDIO) and not _HARMLESS.search(name):
            encoders[name] = entry
        elif not _HARMLESS.search(name):
            entries |= _in_xiaomis_names(tensor_names.plain_name(name), entry)
        elif not (mimo and name.startswith(MTP)):  # Those are a drafter.
            skipped.append(name)
    if config.tie_embeddings:
        _untie(folder, next(t for t in tensors if t.path == "embedding"), entries)
    bundles = checked_bundles(folder, config, tensors, entries, released.layout_of(hf_config))
    bundles += checked_bundles(folder, config, encoder_names.tensors(config), encoders)
    if config.audio:
        stored, others = tokenizer_entries(folder)
        own = encoder_names.tokenizer_tensors(config)
        bundles += checked_bundles(folder / TOKENIZER, config, own, stored)
        carried += [f"{TOKENIZER}/{name}" for name in others]
        encoders |= stored
    for names, reason in ((carried, "they are not modelled, and an export copies them"), (skipped, "unused")):
        if names:
            logging.getLogger(__name__).warning("Skipping %s: %s.", some(names), reason)
    return Weights(bundles, entries | encoders)


def tokenizer_entries(folder: epath.Path) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Returns the audio tokenizer's tensors that we use, and those that we do not."""
    if not (folder / TOKENIZER_WEIGHTS).exists():
        raise UserError(f"{folder} lacks {TOKENIZER_WEIGHTS}: download the model again")
    entries = tensor_files.read_entries(folder / TOKENIZER_WEIGHTS)
    others = {name: entries.pop(name) for name in [*entries] if encoder_names.UNMODELLED.search(name)}
    return entries, others


def _in_xiaomis_names(name: str, entry: Entry) -> dict[str, Entry]:
    """Renames a tensor to Xiaomi's name. transformers' stacked experts are split into one entry each."""
    fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
    matrices = fused[2].split("_") if fused else []
    if not fused or len(entry.shape) != 3 or not entry.size or entry.shape[1] % len(matrices):
        return {re.sub(r"\.sinks$", ".attention_sink_bias", name): entry}
    experts, rows, columns = entry.shape
    names = [f"{fused[1]}.{expert}.{matrix}_proj.weight" for expert in range(experts) for matrix in matrices]
    one = dataclasses.replace(entry, shape=(rows // len(matrices), columns), size=entry.size // len(names))
    return {name: dataclasses.replace(one, start=one.start + i * one.size) for i, name in enumerate(names)}


def _untie(folder: epath.Path, embedding: Tensor, entries: dict[str, Entry]) -> None:
    """Merges a tied head into the embedding, since the table may be stored under either name or both."""
    if (head := entries.pop(tensor_names.HEAD, None)) is None:
        return
    table = entries.setdefault(embedding.name, head)
    if table is head or table.shape != embedding.shape or not {table.dtype, head.dtype} <= FLOATS.keys():
        return
    same = (np.array_equal(table.read(rows), head.read(rows)) for rows in slabs(embedding))
    if head.shape != table.shape or not all(same):
        raise UserError(
            f"{folder}: {tensor_names.HEAD} differs from the embedding: "
            "set tie_word_embeddings to false in config.json"
        )


def checked_bundles(
    folder: epath.Path,
    config: ModelConfig,
    tensors: Sequence[Tensor],
    entries: Mapping[str, Entry],
    layout: Layout | None = None,
) -> list[Bundle]:
    """Works out how `entries` store `tensors`. Refuses any that is missing, unexpected or misshapen."""

    def has_joint_scales(pair: Bundle) -> bool:
        name = f"{pair.names[0]}_scale_inv"
        return name in entries and entries[name].shape == pair.headers()[name].shape

    with about(str(folder)):
        layout = layout and _with_shards(folder, config, layout, entries)
        bundles = released.bundles_in(layout, tensors, config, has_joint_scales)
        bundles = [_typed(bundle, entries, layout) for bundle in bundles]
        _check(bundles, entries)
    return bundles


def _with_shards(
    folder: epath.Path, config: ModelConfig, layout: Layout, entries: Mapping[str, Entry]
) -> Layout:
    """Finds the row order of a fused QKV. Shapes do not show it, and a wrong one fails silently."""
    if not layout.fused or layout.qkv_shards:
        return layout
    index = Fields(tensor_files.read_index(folder))
    with about(INDEX):
        if shards := Fields(index.table("metadata")).optional_count("tp_size"):
            return dataclasses.replace(layout, qkv_shards=shards)
    fused = {name: entry for name, entry in entries.items() if name.endswith(".qkv_proj.weight")}
    if fused and layout.shards(config) > 1 and all(entry.dtype in FLOATS for entry in fused.values()):
        raise UserError(
            f"{min(fused)} is not in FP8 as Xiaomi's are, so the order of its rows is unknown: "
            f'in config.json, set "{released.SHARDS_FIELD}" to 1 if they are plain Q;K;V, '
            f"or to {layout.shards(config)} if they keep Xiaomi's order"
        )
    return layout


def _typed(bundle: Bundle, entries: Mapping[str, Entry], layout: Layout | None) -> Bundle:
    name, first = bundle.names[0], bundle.parts[0]
    if name not in entries:
        return bundle
    dtype, block = entries[name].dtype, layout and layout.fp8_block
    if dtype in FLOATS:
        return dataclasses.replace(bundle, dtype=dtype)
    if not block:
        raise UserError(
            f"{name} is stored as {dtype}, and quantised weights are read only for MiMo's backbone, "
            "with a quantization_config: use the model's bfloat16, float16 or float32 weights"
        )
    if len(first.shape) == 2 and (dtype == FP8 or (dtype == MXFP4 and "/experts/" in first.path)):
        return dataclasses.replace(bundle, dtype=dtype, block=block)
    raise UserError(
        f"{name} is stored as {dtype}, which is an unknown quantisation for it: only matrices in {FP8} and "
        f"experts in MXFP4 ({MXFP4}) are read; use Xiaomi's own files"
    )


def _check(bundles: Sequence[Bundle], entries: Mapping[str, Entry]) -> None:
    remedy = "the weights and config.json must come from the same model"
    expected = {name: header for bundle in bundles for name, header in bundle.headers().items()}
    missing, unexpected = expected.keys() - entries.keys(), entries.keys() - expected.keys()
    if missing:
        others = f", and hold {some(unexpected)} instead" if unexpected else ""
        raise UserError(f"the weights lack {some(missing)}{others}; {remedy}")
    if unexpected:
        raise UserError(f"the model has no place for {some(unexpected)}; {remedy}")
    for name, wanted in expected.items():
        found = entries[name]
        if found.dtype != wanted.dtype and not {found.dtype, wanted.dtype} <= FLOATS.keys():
            raise UserError(f"{name} is stored as {found.dtype}, not {wanted.dtype}: an unknown quantisation")
        if found.shape != wanted.shape:
            if name.endswith("qkv_proj.weight_scale_inv"):
                remedy = f'if its rows are plain Q;K;V, set "{released.SHARDS_FIELD}" to 1 in config.json'
            raise UserError(f"{name} has shape {found.shape}, not {wanted.shape}; {remedy}")
