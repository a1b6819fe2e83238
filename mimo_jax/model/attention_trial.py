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
        small = dataclasses.replace(self.tiles, queries=_TILE, keys=_TILE)
        out = flash.in_spans(*softmax.by_kv_head(*inputs[:3]), _spans(), inputs[3], small)
        return softmax.by_token(out)

    def plain(self, *inputs: Array) -> Array:
        visible = visibility.in_spans(_spans(), jnp.int32(0), sum(_TOKENS))
        piece = softmax.attend(*softmax.by_kv_head(*inputs[:3]), visible)
        return softmax.normalize(piece, inputs[3]).astype(self.dtype)


def _spans() -> visibility.Spans:
    real = [first + np.arange(count) for first, count in zip(_FIRST_POSITIONS, _TOKENS, strict=False)]
    positions = np.concatenate([*real, np.full(_TOKENS[-1], -1)])
    reach = [np.repeat(_REACH, _TOKENS), np.full(len(positions), len(positions))]
    return visibility.row_spans(
        Layout(np.stack([positions, np.arange(len(positions))]), np.stack(reach), True)
    )
