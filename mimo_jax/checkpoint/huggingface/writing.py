"""Writes a model as a Hugging Face folder, a tensor at a time, in transformers' layout or Xiaomi's."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from mimo_jax import progress, storage
from mimo_jax.checkpoint.huggingface import (
    carried,
    drafters,
    encoder_names,
    mask_file,
    shards,
    tensor_files,
    tensor_names,
)
from mimo_jax.checkpoint.huggingface.bundles import Bundle
from mimo_jax.checkpoint.huggingface.card import CONFIG, GENERATION_CONFIG, ModelCard
from mimo_jax.checkpoint.huggingface.encoder_names import TOKENIZER_WEIGHTS
from mimo_jax.checkpoint.huggingface.preparing import (
    EXPORT_DTYPES,
    Export,
    check_empty,
    eos_token_id,
    prepare_export,
)
from mimo_jax.checkpoint.huggingface.reading import MTP, Weights, tokenizer_entries
from mimo_jax.checkpoint.huggingface.released import Layout
from mimo_jax.checkpoint.huggingface.shards import Encoder, Values
from mimo_jax.checkpoint.huggingface.tensor_files import DTYPES, FLOATS, INDEX, MTP_WEIGHTS, WEIGHTS
from mimo_jax.data import model_files
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import Precision

_LOG = logging.getLogger(__name__)

Params = Mapping[str, Any] | Weights


def export(
    card: ModelCard,
    params: Params,
    out: epath.PathLike,
    dtype: str | None = None,
    *,
    layout: str | None = None,
    carry: str | None = None,
    drafter: tuple[DrafterConfig, Params] | None = None,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes a model's weights, configs and tokenizer as a Hugging Face folder.

    A failed export removes what it wrote. A killed one has no `config.json`, so nothing loads it.

    Args:
      card: The model's card, as from `read_card`.
      params: Its parameter tree, as from `read_params`, or the opened weights of a folder.
      out: A new or empty folder.
      dtype: The type of unquantised tensors. By default float32, or bfloat16 in a quantised layout.
      layout: A name in `released.LAYOUTS`. By default, that of the imported model.
      carry: Where the imported model is now, if it has moved. The parts of it that we do not model are
        copied from there. "none" leaves them out.
      drafter: A drafter's config and parameters. Only Xiaomi's layouts can hold one.
      shard_bytes: The size at which a new weights file is begun.

    Raises:
      UserError: If `out` is not empty or cannot be written, or the layout cannot describe the model.
      ValueError: If `params` do not have the shapes of the card's config.
    """
    job = prepare_export(card, out, dtype, layout, carry, drafter[0] if drafter else None)
    write_export(job, params, drafter, shard_bytes=shard_bytes)


def write_export(
    job: Export,
    params: Params,
    drafter: tuple[DrafterConfig, Params] | None = None,
    trained: Precision = Precision(),  # noqa: B008 (frozen)
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes a prepared export. Experts that were `trained` in MXFP4 are rounded as in training."""
    card, out, layout, hf_config = job.card, job.out, job.layout, dict(job.hf_config)
    tensors = tensor_names.tensors(card.config)
    of_encoders = encoder_names.tensors(card.config)
    of_tokenizer = encoder_names.tokenizer_tensors(card.config)
    values = shards.values_of(params, [*tensors, *of_encoders, *of_tokenizer])
    encoder = Encoder(card.config, layout, EXPORT_DTYPES[job.dtype], trained)
    floats = dataclasses.replace(encoder, layout=None)
    if layout and _router_fits_bfloat16(job, tensors, values):
        hf_config["moe_router_dtype"] = "bfloat16"
        encoder = dataclasses.replace(encoder, router_dtype="BF16")
    bundles = sorted(encoder.bundles(tensors) + floats.bundles(of_encoders), key=_reading_order)
    items = [encoder.item(x, values, lambda name: tensor_names.stored_name(name, hf_config)) for x in bundles]
    if job.source is not None:
        entries = tensor_files.folder_entries(job.source, tuple(p for p in job.carries.prefixes if p != MTP))
        items += [shards.copied(name, entry) for name, entry in entries.items()]
    files = _named(shards.split(items, shard_bytes), layout)
    if drafter and drafter[0].kind == "pointer":
        _LOG.warning("Leaving out the drafter: no layout holds a pointer.")
        drafter = None
    if drafter and layout is None:
        _LOG.warning("Leaving out the drafter: only Xiaomi's layouts hold one.")
    elif mtp := _mtp(job, drafter):
        own = drafters.tensors(mtp[0], card.config)
        mtp_values = shards.values_of(mtp[1], own)
        files[MTP_WEIGHTS] = [encoder.item(bundle, mtp_values) for bundle in encoder.bundles(own)]
        hf_config |= drafters.mtp_fields(mtp[0], card.config)

    apart = {TOKENIZER_WEIGHTS: _tokenizer_items(job, floats, of_tokenizer, values)} if of_tokenizer else {}

    with storage.explained("write", out), _removed_on_failure(out):
        with progress.bar("export", sum(map(len, (files | apart).values()))) as advance:
            index = shards.write(out, files, advance)
            shards.write(out, apart, advance)
        if layout and layout.fused:
            index["metadata"]["tp_size"] = layout.shards(card.config)
        if list(files) != [WEIGHTS]:
            model_files.write_json(out / INDEX, index)
        if layout and drafter and drafter[0].kind == "dflash":
            _write_dflash(job, *drafter)
        if job.source is not None:
            for name in sorted(set(job.carries.files) - apart.keys()):
                carried.copy_file(job.source / name, out / name)
        _write_card(job, hf_config)


def _write_card(job: Export, hf_config: Mapping[str, Any]) -> None:
    """Writes the small files. `config.json` comes last, and marks the folder as complete."""
    card, out = job.card, job.out
    for name, fields in job.documents.items():
        model_files.write_json(out / name, fields)
    if card.tokenizer is not None:
        card.tokenizer.save(out)
    stops = {"eos_token_id": eos_token_id(card)}  # So that `generate` stops where the sampler stops.
    model_files.write_json(out / GENERATION_CONFIG, card.generation_config | stops)
    model_files.write_json(out / CONFIG, hf_config)


def _reading_order(bundle: Bundle) -> tuple[str, tuple[int, ...]]:
    """Sorts by leaf and then by expert, so that each chunk of a run's checkpoint is read once."""
    return bundle.parts[0].path, bundle.parts[0].index[::-1]


def _tokenizer_items(
    job: Export, encoder: Encoder, tensors: list[tensor_names.Tensor], values: Values
) -> list[shards.Item]:
    """Lists the audio tokenizer's tensors, in the source's type if that is lossless, or else float32."""
    source = job.source if TOKENIZER_WEIGHTS in job.carries.files else None
    stored, others = tokenizer_entries(source) if source else ({}, {})

    def typed(bundle: Bundle) -> Bundle:
        if (entry := stored.get(bundle.names[0])) is None or entry.dtype not in FLOATS:
            return bundle
        whole = values(bundle.parts[0], slice(None))
        fits = np.array_equal(whole.astype(DTYPES[entry.dtype]), whole)
        return dataclasses.replace(bundle, dtype=entry.dtype) if fits else bundle

    items = [encoder.item(typed(x), values) for x in sorted(encoder.bundles(tensors), key=_reading_order)]
    return items + [shards.copied(name, entry) for name, entry in others.items()]


def _router_fits_bfloat16(job: Export, tensors: list[tensor_names.Tensor], values: Values) -> bool:
    """V2.6 stores its router in bfloat16, but rounding a trained one would change the chosen experts."""
    if job.dtype != "bfloat16" or (job.card.hf_config or {}).get("moe_router_dtype") != "bfloat16":
        return False
    routers = (values(tensor, slice(None)) for tensor in tensors if tensor.path.endswith("router/kernel"))
    return all(np.array_equal(router.astype(jnp.bfloat16), router) for router in routers)


def _named(groups: list[list[shards.Item]], layout: Layout | None) -> dict[str, list[shards.Item]]:
    if layout is not None:
        return {f"model_pp0_ep0_shard{number}.safetensors": group for number, group in enumerate(groups)}
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)}


def _mtp(job: Export, drafter: tuple[DrafterConfig, Params] | None) -> tuple[DrafterConfig, Params] | None:
    """Returns the model's drafter if it is MTP, or else the source's MTP layers, which it did not use."""
    if drafter and drafter[0].kind == "mtp":
        return drafter
    if job.source is None or MTP not in job.carries.prefixes:
        return None
    config = drafters.find_mtp(job.source, job.card.config)
    return (config, drafters.open_drafter(job.source, config, job.card.config)) if config else None


def _write_dflash(job: Export, drafter: DrafterConfig, params: Params) -> None:
    card, folder, tensors = job.card, job.out / drafters.DFLASH, drafters.tensors(drafter, job.card.config)
    values, encoder = shards.values_of(params, tensors), Encoder(card.config, None, EXPORT_DTYPES[job.dtype])
    items = [encoder.item(bundle, values) for bundle in encoder.bundles(tensors[:-1])]
    shards.write(folder, {drafters.DFLASH_WEIGHTS: items})
    # Engines put the mask vector in this token's place, so it should be one that has no text.
    spare = min(card.tokenizer.vocab_size if card.tokenizer else np.inf, card.config.vocab_size - 1)
    original = card.origin.dflash_config if card.origin else None
    fields = drafters.dflash_fields(drafter, card.config, original, int(spare))
    mask = values(tensors[-1], slice(None)).astype(jnp.dtype(job.dtype))
    mask_file.write_mask(folder / drafters.MASK, mask, fields["dflash_config"]["mask_token_id"])
    model_files.write_json(folder / CONFIG, fields)


@contextlib.contextmanager
def _removed_on_failure(out: epath.Path) -> Iterator[None]:
    check_empty(out)  # Again, since loading the weights may have taken a while.
    existed = out.exists()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in list(out.iterdir()):
                path.rmtree() if path.is_dir() else path.unlink()
            if not existed:
                out.rmdir()
        raise
