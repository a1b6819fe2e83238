"""The back end of CPUs: the C++ kernels in `mimo_jax/native`, which compute in bfloat16."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mimo_jax import native
from mimo_jax.model.backends.interface import Backend
from mimo_jax.model.cache import KV, Pages, Past
from mimo_jax.model.grouped import Matrices, Stack
from mimo_jax.model.layout import Layout
from mimo_jax.native import attending, products, rowwise


def _attention(
    q: Array, kv: KV, sinks: Array | None, layout: Layout, window: int | None, past: Past | None
) -> Array:
    cached = None
    if past is not None:
        cache, layer, (lengths, pages) = past
        cached = attending.Cached(*cache.kv, layer, lengths, pages if isinstance(cache, Pages) else None)
    return attending.attention(q, *kv, sinks, layout.positions, layout.reach, window, cached)


def _matmul(a: Array, b: Array | products.Strips, transpose: bool) -> Array:
    return products.product(a, jax.tree.map(lambda x: x[None], b), transposed=transpose, dtype=jnp.float32)


def _matmul_gradients(a: Array, b: Array, cotangent: Array, transpose: bool) -> tuple[Array, Array]:
    left, right = (cotangent, a) if transpose else (a, cotangent)
    return _matmul(cotangent, b, not transpose), products.outer_product(left, right, dtype=jnp.float32)[0]


def _grouped_matmul(x: Array, w: Matrices, sizes: Array) -> Array:
    stack = Stack.of(w, len(sizes))
    return products.product(x, stack.matrices, sizes, stack.first)


def _grouped_gradients(x: Array, w: Array, sizes: Array, cotangent: Array) -> tuple[Array, Array]:
    return products.product(cotangent, w, sizes, transposed=True), products.outer_product(x, cotangent, sizes)


def _swiglu(gate: Array, up: Array, scales: Array | None) -> Array:
    rows = [x.reshape(-1, x.shape[-1]) for x in (gate, up)]
    scales = jnp.ones((len(rows[0]), 1)) if scales is None else scales.reshape(-1, 1)
    return rowwise.swiglu(*rows, scales).reshape(gate.shape)


BACKEND = Backend(
    "native",
    supports=lambda dtype: dtype == jnp.bfloat16 and native.available(),
    causal_attention=_attention,
    matmul=_matmul,
    matmul_gradients=_matmul_gradients,
    grouped_matmul=_grouped_matmul,
    grouped_gradients=_grouped_gradients,
    dense_as_grouped=True,
    reorder_matrices=products.to_strips,
    skips_zero_rows=True,
    min_slots=1,
    rms_norm=rowwise.rms_norm,
    rotate=rowwise.rotate,
    swiglu=_swiglu,
    take_rows=rowwise.take_rows,
    sum_rows=rowwise.sum_rows,
    router_logits=rowwise.exact_product,
    filter_logits=rowwise.filtered,
    bitmap=rowwise.bitmap,
)
