"""What FlashAttention does in one grid step: a block of keys meets a block of queries from several heads.

Time is the last axis, and a tile of logits is [keys, queries]. So time fills a TPU's 128 lanes whatever the
head's width, and each softmax statistic is a row of numbers instead of a column padded to 128 lanes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels._common import Ref, dot

_MAX_UNROLLED_TILE = 128 * 128  # Larger tiles keep the chip busy alone, and are slow to compile unrolled.


class Step(NamedTuple):
    """Where a grid step stands in the sum for one block of results."""

    starts: jax.Array
    finishes: jax.Array
    live: jax.Array  # Whether a query of the tile may see a key of it.
    visible: Callable[[], jax.Array]  # Computes the tile's mask.
    interpret: bool

    def dot(self, a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
        """a @ b in the dtype of `a`, summed in float32."""
        b = b.astype(a.dtype)
        if self.interpret:  # XLA's CPU back end lacks some layouts of this product in bfloat16.
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return dot(a, b, transpose_b=transpose_b)


def _for_each_head(step: Step, q: Ref, k: Ref, use: Callable[[jax.Array, jax.Array], None]) -> None:
    """Calls `use(head, logits)` with the masked, scaled logits [keys, queries] of each query head."""
    keys, visible = k[...].T, step.visible()

    @pl.loop(0, q.shape[0], unroll=visible.size <= _MAX_UNROLLED_TILE)
    def _head(h: jax.Array) -> None:
        use(h, jnp.where(visible, step.dot(keys, q[h]) * q.shape[1] ** -0.5, -jnp.inf))


def forward(step: Step, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    """An online softmax. It starts from the sink's logit, which keeps the running maximum finite."""
    q, k, v, sinks = inputs
    out, log_sum = outputs
    weighted, maximum, total = scratch

    @pl.when(step.starts)
    def _start() -> None:
        weighted[...] = jnp.zeros_like(weighted)
        maximum[...] = sinks[...]
        total[...] = jnp.ones_like(total)

    def add(h: jax.Array, logits: jax.Array) -> None:
        new_maximum = jnp.maximum(maximum[h], logits.max(axis=0, keepdims=True))
        weights, decay = jnp.exp(logits - new_maximum), jnp.exp(maximum[h] - new_maximum)
        weighted[h] = decay * weighted[h] + step.dot(v[...], weights)
        total[h] = decay * total[h] + weights.sum(axis=0, keepdims=True)
        maximum[h] = new_maximum

    pl.when(step.live)(lambda: _for_each_head(step, q, k, add))

    @pl.when(step.finishes)
    def _finish() -> None:
        out[...] = (weighted[...] / total[...]).astype(out.dtype)
        log_sum[...] = maximum[...] + jnp.log(total[...])


def _sum_gradients(
    step: Step, inputs: list[Ref], outputs: list[Ref], sums: list[Ref], add: Callable[..., None]
) -> None:
    """Recomputes a tile's p, and calls `add(head, p, d(q·k))`, where da = p (v·d_out − out·d_out)."""
    q, k, v, d_out, log_sum, out_dot_d_out = inputs

    @pl.when(step.starts)
    def _start() -> None:
        for total in sums:
            total[...] = jnp.zeros_like(total)

    @pl.when(step.live)
    def _accumulate() -> None:
        values = v[...].T

        def use(h: jax.Array, logits: jax.Array) -> None:
            probs = jnp.exp(logits - log_sum[h])
            d_logits = probs * (step.dot(values, d_out[h]) - out_dot_d_out[h])
            add(h, probs, d_logits * q.shape[1] ** -0.5)

        _for_each_head(step, q, k, use)

    @pl.when(step.finishes)
    def _finish() -> None:
        for output, total in zip(outputs, sums, strict=True):
            output[...] = total[...].astype(output.dtype)


def dq(step: Step, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    k, (dq_sum,) = inputs[1], scratch

    def add(h: jax.Array, _probs: jax.Array, d_products: jax.Array) -> None:
        dq_sum[h] += step.dot(k[...], d_products)

    _sum_gradients(step, inputs, outputs, scratch, add)


def dkv(step: Step, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    q, d_out, (dk_sum, dv_sum) = inputs[0], inputs[3], scratch

    def add(h: jax.Array, probs: jax.Array, d_products: jax.Array) -> None:
        dk_sum[...] += step.dot(q[h], d_products, transpose_b=True)
        dv_sum[...] += step.dot(d_out[h], probs, transpose_b=True)

    _sum_gradients(step, inputs, outputs, scratch, add)
