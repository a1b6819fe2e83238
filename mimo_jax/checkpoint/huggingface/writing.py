"""Writes a model as a folder that transformers loads."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import tensor_names
from mimo_jax.checkpoint.huggingface.card import CONFIG, GENERATION_CONFIG, ModelCard
from mimo_jax.checkpoint.huggingface.config_export import to_hf_config
from mimo_jax.checkpoint.huggingface.reading import INDEX, WEIGHTS
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.data import model_files
from mimo_jax.errors import UserError, suggest

_DTYPES = ("float32", "bfloat16")


def export(
    card: ModelCard,
    params: Mapping[str, Any],
    out: epath.PathLike,
    dtype: str = "float32",
    *,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes weights, config, generation config and tokenizer into the new or empty folder `out`.

    The router stays in float32. A failed export removes what it wrote; a killed one has no
    `config.json`, so nothing loads it.
    """
    out = epath.Path(out)
    if dtype not in _DTYPES:
        raise UserError(f"cannot export as {dtype!r}: {suggest(dtype, _DTYPES)}")
    hf_config, generation_config = _configs(card, dtype)
    tensors = tensor_names.tensors(card.config)
    leaves = traverse_util.flatten_dict(dict(params), sep="/")
    shapes = {(path, tuple(leaf.shape)) for path, leaf in leaves.items()}
    if wrong := shapes ^ {(tensor.path, tensor.leaf_shape) for tensor in tensors}:
        raise ValueError(f"the parameters do not fit the card's config at {sorted(wrong)}")

    with storage.explained("write", out), _fresh_folder(out):
        _write_weights(out, tensors, leaves, dtype, shard_bytes)
        if card.tokenizer is not None:
            card.tokenizer.save(out)
        model_files.write_json(out / GENERATION_CONFIG, generation_config)
        model_files.write_json(out / CONFIG, hf_config)


def _configs(card: ModelCard, dtype: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """`config.json` and `generation_config.json`. The latter stops `generate` where the sampler stops."""
    stops = list(card.stop_tokens)
    eos = stops[0] if len(stops) == 1 else stops or None
    # Left out, these would take a family's defaults, which belong to another vocabulary.
    tokens = {"bos_token_id": None, "eos_token_id": eos}
    dtypes = {"dtype": dtype, "torch_dtype": dtype}  # transformers 4 reads the second.
    hf_config = tokens | to_hf_config(card.config, card.hf_config) | dtypes
    return hf_config, card.generation_config | {"eos_token_id": eos}


@contextlib.contextmanager
def _fresh_folder(out: epath.Path) -> Iterator[None]:
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder: export to a new one")
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in list(out.iterdir()):
                path.rmtree() if path.is_dir() else path.unlink()
            if not existed:
                out.rmdir()
        raise


def _write_weights(
    out: epath.Path, tensors: Sequence[Tensor], leaves: Mapping[str, Any], dtype: str, shard_bytes: int
) -> None:
    def stored_dtype(tensor: Tensor) -> np.dtype:
        return jnp.dtype("float32" if tensor.always_float32 else dtype)

    def stored(tensor: Tensor) -> np.ndarray:
        value = np.asarray(leaves[tensor.path][tensor.index])
        return np.ascontiguousarray(value.T if tensor.transposed else value, stored_dtype(tensor))

    sizes = [math.prod(tensor.shape) * stored_dtype(tensor).itemsize for tensor in tensors]
    shards: list[list[Tensor]] = []
    room = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(tensor)
        room -= size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        arrays = {tensor.name: stored(tensor) for tensor in shard}
        storage.write_whole(out / name, safetensors.numpy.save(arrays, metadata={"format": "pt"}))
        weight_map |= dict.fromkeys(arrays, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
        model_files.write_json(out / INDEX, index)
