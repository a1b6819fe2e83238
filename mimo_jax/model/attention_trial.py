"""The small input on which a back end's attention tiles must match plain attention before they are used."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mimo_jax.model import flash, softmax, visibility
from mimo_jax.model.backends.interface import Tiles
from mimo_jax.model.layout import Layout

_TILE = 128
# The tokens and the reach of each stretch: a prefix, its two continuations, another context, and padding. The
# row has tiles that are seen whole, causally and in part. A second row is one context, with another mask.
_TOKENS, _REACH = (200, 30, 150, 110, 22), (380, 230, 380, 490, 512)
_FIRST_POSITIONS = (0, 200, 200, 0)
# Short rows, windows and prefills call a single tile, which may be oblong, and which a kernel divides again.
# Each is (the first rows, the last queries, the first keys, causal). In the first, some queries see none of
# the first 380 keys.
_SINGLE_TILES = ((1, 512, 512, True), (2, 150, 512, False), (1, 512, 100, False))


@dataclasses.dataclass(frozen=True)
class AttentionTrial:
    """A `self_check.Trial` at one layer's heads, since a library picks its kernel by them."""

    tiles: Tiles
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    dtype: Any

    @property
    def name(self) -> str:
        return f"{self.tiles.name} attention for heads of {self.qk_dim} and {self.v_dim}"

    def inputs(self) -> tuple[np.ndarray, ...]:
        heads = [(self.heads, self.qk_dim), (self.kv_heads, self.qk_dim), (self.kv_heads, self.v_dim)]
        rng = np.random.default_rng(1)
        qkv = (rng.standard_normal((2, sum(_TOKENS), *head), np.float32).astype(self.dtype) for head in heads)
        return *qkv, rng.uniform(2, 4, self.heads).astype(np.float32)  # Sinks that take a fair share.

    def fast(self, *inputs: Array) -> Array:
        qkv, sinks = softmax.by_kv_head(*inputs[:3]), inputs[3]
        long = flash.in_spans(
            *qkv, _spans(), sinks, dataclasses.replace(self.tiles, queries=_TILE, keys=_TILE)
        )
        single = (
            flash.in_one_tile(*_cut(*qkv, *size), sinks, self.tiles, causal)
            for *size, causal in _SINGLE_TILES
        )
        return jnp.concatenate([softmax.by_token(out).ravel() for out in (long, *single)])

    def plain(self, *inputs: Array) -> Array:
        qkv, sizes = softmax.by_kv_head(*inputs[:3]), [(2, 512, 512), *(tile[:3] for tile in _SINGLE_TILES)]
        outputs = (softmax.normalize(softmax.attend(*_cut(*qkv, *size)), inputs[3]) for size in sizes)
        return jnp.concatenate([out.ravel() for out in outputs]).astype(self.dtype)


def _cut(
    q: Array, k: Array, v: Array, rows: int, queries: int, keys: int
) -> tuple[Array, Array, Array, Array]:
    """The operands and the mask of one tile."""
    visible = visibility.in_spans(_spans(), jnp.int32(0), keys)
    return q[:rows, ..., -queries:, :], k[:rows, :, :keys], v[:rows, :, :keys], visible[:rows, -queries:]


def _spans() -> visibility.Spans:
    real = [first + np.arange(count) for first, count in zip(_FIRST_POSITIONS, _TOKENS, strict=False)]
    positions = np.concatenate([*real, np.full(_TOKENS[-1], -1)])
    reach = [np.repeat(_REACH, _TOKENS), np.full(len(positions), len(positions))]
    return visibility.row_spans(
        Layout(np.stack([positions, np.arange(len(positions))]), np.stack(reach), True)
    )
