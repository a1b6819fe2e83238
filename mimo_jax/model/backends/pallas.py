"""The back end of TPUs: the kernels in `pallas_kernels`, and JAX's splash attention and megablox.

Each function takes `interpret` first. It runs the kernel in Pallas's slow interpreter, on any platform.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array

from mimo_jax.model import visibility
from mimo_jax.model.backends.interface import Backend
from mimo_jax.model.cache import KV, Cursor, Past, Ring
from mimo_jax.model.execution import from_storage
from mimo_jax.model.grouped import Matrices, Stack
from mimo_jax.model.layout import Layout
from mimo_jax.model.softmax import Piece
from mimo_jax.sizes import round_up
from pallas_kernels import decode_attention, splash
from pallas_kernels.fused_loss import fused_loss, fused_loss_gradients
from pallas_kernels.mxfp4 import PackedMxfp4, mxfp4_qdq
from pallas_kernels.mxfp4_matmul import mxfp4_matmul
from pallas_kernels.span_attention import span_attention
from pallas_kernels.window_attention import window_attention

_MIN_QUERIES = 32  # A decode step or a draft block would leave the attention kernels' tiles empty.
_SPAN_BLOCK, _NARROW_SPAN_BLOCK = 512, 128
_TILE_ROWS = 512
_TILE_BYTES = 2048  # The side of a megablox tile. Three tiles, double-buffered, fit every TPU's VMEM.


def _causal(
    interpret: bool,
    q: Array,
    kv: KV,
    sinks: Array | None,
    layout: Layout,
    window: int | None,
    past: Past | None,
) -> Array | None:
    length = q.shape[1]
    if length < _MIN_QUERIES or (window and layout.shared) or (past and not window):
        return None
    if window:
        return _window(interpret, q, kv, sinks, layout.reach, window, past and _from_ring(past, kv, layout))
    if layout.shared or length > splash.MAX_LENGTH:
        return _spans(interpret, q, kv, sinks, visibility.row_spans(layout), narrow=False)
    return splash.splash_attention(q, *kv, segment_ids=layout.reach, sinks=sinks, interpret=interpret)


def _from_ring(past: Past, like: KV, layout: Layout) -> tuple[Array, Array, Array]:
    """The keys, values and reach of the cached tokens, which the window kernel takes as a prefix."""
    ring, layer, cursor = past
    assert isinstance(ring, Ring)
    k, v, exists = ring.in_order(layer, cursor, like)
    return k, v, jnp.where(exists, layout.reach[:, :1], 0)


def _window(interpret: bool, q: Array, kv: KV, sinks: Any, reach: Array, window: int, before: Any) -> Array:
    options: Any = {"segment_ids": reach, "sinks": sinks, "prefix": before}
    return window_attention(q, *kv, window=window, interpret=interpret, **options)


def _spans(interpret: bool, q: Array, kv: KV, sinks: Any, spans: visibility.Spans, narrow: bool) -> Array:
    block = _NARROW_SPAN_BLOCK if narrow else _SPAN_BLOCK
    return span_attention(q, kv.k, kv.v, **spans._asdict(), sinks=sinks, block=block, interpret=interpret)


def _ring(interpret: bool, q: Array, kv: KV, layer: Array, cursor: Cursor, v_dim: int, window: int) -> Piece:
    k, v = (from_storage(x).squeeze(2) for x in kv)
    options: Any = {"window": window, "v_dim": v_dim, "interpret": interpret}
    return Piece(*decode_attention.ring_attention(q, k, v, layer, cursor.lengths, **options))


def _paged(interpret: bool, q: Array, kv: KV, layer: Array, cursor: Cursor, v_dim: int) -> Piece:
    k, v = (from_storage(x).squeeze(2) for x in kv)
    return Piece(*decode_attention.paged_attention(q, k, v, layer, *cursor, v_dim=v_dim, interpret=interpret))


def _tile_rows(rows: int) -> int:
    return min(round_up(rows, 16), _TILE_ROWS)


def _megablox(interpret: bool, kernel: Any, a: Array, b: Array, sizes: Array, sides: Any) -> Array:
    tiling = (_tile_rows(len(a)), *(min(side, _TILE_BYTES // a.dtype.itemsize) for side in sides))
    with jax.default_matmul_precision("highest" if a.dtype == jnp.float32 else "default"):
        return kernel(a, b, sizes, a.dtype, tiling, interpret=interpret)


def _grouped_matmul(interpret: bool, x: Array, w: Matrices, sizes: Array) -> Array:
    matrices: Any = Stack.of(w, len(sizes)).matrices
    if isinstance(w, Stack):
        if isinstance(matrices, PackedMxfp4):
            return mxfp4_matmul(x, matrices, sizes, w.first, interpret=interpret).astype(x.dtype)
        # The other layers' groups get no rows, so the kernel skips them.
        sizes = jax.lax.dynamic_update_slice(jnp.zeros(len(matrices), sizes.dtype), sizes, (w.first,))
    return _megablox(interpret, gmm, x, from_storage(matrices), sizes, matrices.shape[1:])


def _grouped_gradients(interpret: bool, x: Array, w: Array, sizes: Array, cotangent: Array) -> Any:
    def outer(x: Array, *rest: Any, **options: Any) -> Array:
        return tgmm(x.T, *rest, **options)

    transposed = functools.partial(gmm, transpose_rhs=True)
    grad_x = _megablox(interpret, transposed, cotangent, w, sizes, w.shape[:0:-1])
    return grad_x, _megablox(interpret, outer, x, cotangent, sizes, w.shape[1:])


def _backend(interpret: bool) -> Backend:
    return Backend(
        "pallas",
        causal_attention=functools.partial(_causal, interpret),
        window_attention=functools.partial(_window, interpret),
        span_attention=functools.partial(_spans, interpret),
        ring_attention=functools.partial(_ring, interpret),
        paged_attention=functools.partial(_paged, interpret),
        flat_caches=True,
        ring_size=decode_attention.ring_size,
        grouped_matmul=functools.partial(_grouped_matmul, interpret),
        grouped_gradients=functools.partial(_grouped_gradients, interpret),
        grouped_rows=lambda rows: round_up(rows, _tile_rows(rows)),
        mxfp4_qdq=functools.partial(mxfp4_qdq, interpret=interpret),
        fused_loss=functools.partial(fused_loss, interpret=interpret),
        fused_loss_gradients=functools.partial(fused_loss_gradients, interpret=interpret),
    )


COMPILED, INTERPRETED = _backend(interpret=False), _backend(interpret=True)
