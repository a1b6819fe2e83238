"""The Pallas TPU kernels of `window_attention`: FlashAttention on a band of blocks.

Time is the last axis: queries are [B, H, D, T], keys and values [B, Hkv, D, S], and a block of logits is
[keys, queries]. So time fills a TPU's 128 lanes whatever the head's width, and each softmax statistic is a
row of T numbers instead of a column padded to 128 lanes. Segment ids are [B, 1, T] and [B, S, 1].

A grid step pairs one block of keys with one block of queries from several heads of that KV head.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Ref = Any  # A block in a TPU's vector memory.
Index = jax.Array

_MAX_HEADS_PER_STEP = 8  # Bounds the vector memory that a step needs.


@dataclasses.dataclass(frozen=True)
class Band:
    """Query block i meets key block i + blocks_behind − lag, for lag from 0 (its own keys) upwards."""

    window: int
    block: int
    blocks_behind: int
    first_key: int  # Keys before this index are padding.
    interpret: bool

    def key_block(self, query_block: Index, lag: Index) -> Index:
        return query_block + self.blocks_behind - lag

    def query_block(self, key_block: Index, lag: Index) -> Index:
        return key_block - self.blocks_behind + lag

    def has_keys(self, key_block: Index) -> jax.Array:
        return (key_block + 1) * self.block > self.first_key

    def visible(self, key_block: Index, lag: Index, q_ids: jax.Array, k_ids: jax.Array) -> jax.Array:
        key = lax.broadcasted_iota(jnp.int32, (self.block, self.block), 0)
        query = lax.broadcasted_iota(jnp.int32, (self.block, self.block), 1)
        distance = lag * self.block + query - key
        real = key_block * self.block + key >= self.first_key
        return (distance >= 0) & (distance < self.window) & real & (q_ids == k_ids)


def _dot(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
    """a @ b in the dtype of `a`, summed in float32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (1 if transpose_b else 0,)), ((), ()))
    return lax.dot_general(a, b.astype(a.dtype), axes, precision, preferred_element_type=jnp.float32)


def _logits(keys: jax.Array, q: jax.Array, visible: jax.Array) -> jax.Array:
    return jnp.where(visible, _dot(keys, q) * q.shape[0] ** -0.5, -jnp.inf)


def _forward_kernel(band: Band, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    """An online softmax, in which the sink is the first logit."""
    q, k, v, q_ids, k_ids, sinks = inputs
    out, log_sum = outputs
    weighted, maximum, total = scratch
    lag = pl.program_id(3)
    key_block = band.key_block(pl.program_id(2), lag)

    @pl.when(lag == 0)
    def _start() -> None:
        weighted[...] = jnp.zeros_like(weighted)
        maximum[...] = sinks[...]
        total[...] = jnp.ones_like(total)

    @pl.when(band.has_keys(key_block))
    def _accumulate() -> None:
        keys, visible = k[...].T, band.visible(key_block, lag, q_ids[...], k_ids[...])

        @pl.loop(0, q.shape[0], unroll=True)
        def _head(h: Index) -> None:
            logits = _logits(keys, q[h], visible)
            # Finite even where all is masked: lag 0 comes first, and holds each query's own key.
            new_maximum = jnp.maximum(maximum[h], logits.max(axis=0, keepdims=True))
            weights, decay = jnp.exp(logits - new_maximum), jnp.exp(maximum[h] - new_maximum)
            weighted[h] = decay * weighted[h] + _dot(v[...], weights)
            total[h] = decay * total[h] + weights.sum(axis=0, keepdims=True)
            maximum[h] = new_maximum

    @pl.when(lag == band.blocks_behind)
    def _finish() -> None:
        out[...] = (weighted[...] / total[...]).astype(out.dtype)
        log_sum[...] = maximum[...] + jnp.log(total[...])


def _for_each_head_gradient(
    band: Band, inputs: list[Ref], key_block: Index, lag: Index, use: Callable[..., None]
) -> None:
    """Recomputes a block's p, and calls `use(head, p, d(q·k))`, where da = p (v·d_out − out·d_out)."""
    q, k, v, q_ids, k_ids, d_out, log_sum, out_dot_d_out = inputs
    keys, values, visible = k[...].T, v[...].T, band.visible(key_block, lag, q_ids[...], k_ids[...])

    @pl.loop(0, q.shape[0], unroll=True)
    def _head(h: Index) -> None:
        probs = jnp.exp(_logits(keys, q[h], visible) - log_sum[h])
        d_logits = probs * (_dot(values, d_out[h]) - out_dot_d_out[h])
        use(h, probs, d_logits * q.shape[1] ** -0.5)


def _dq_kernel(band: Band, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    k, (dq,), (dq_sum,) = inputs[1], outputs, scratch
    lag = pl.program_id(3)
    key_block = band.key_block(pl.program_id(2), lag)

    @pl.when(lag == 0)
    def _start() -> None:
        dq_sum[...] = jnp.zeros_like(dq_sum)

    def add(h: Index, _probs: jax.Array, d_products: jax.Array) -> None:
        dq_sum[h] += _dot(k[...], d_products)

    @pl.when(band.has_keys(key_block))
    def _accumulate() -> None:
        _for_each_head_gradient(band, inputs, key_block, lag, add)

    @pl.when(lag == band.blocks_behind)
    def _finish() -> None:
        dq[...] = dq_sum[...].astype(dq.dtype)


def _dkv_kernel(band: Band, inputs: list[Ref], outputs: list[Ref], scratch: list[Ref]) -> None:
    q, d_out, (dk, dv), (dk_sum, dv_sum) = inputs[0], inputs[5], outputs, scratch
    key_block, chunk, lag = pl.program_id(2), pl.program_id(3), pl.program_id(4)
    query_block = band.query_block(key_block, lag)
    query_blocks = pl.num_programs(2) - band.blocks_behind

    @pl.when((chunk == 0) & (lag == 0))
    def _start() -> None:
        dk_sum[...] = jnp.zeros_like(dk_sum)
        dv_sum[...] = jnp.zeros_like(dv_sum)

    def add(h: Index, probs: jax.Array, d_products: jax.Array) -> None:
        dk_sum[...] += _dot(q[h], d_products, transpose_b=True)
        dv_sum[...] += _dot(d_out[h], probs, transpose_b=True)

    @pl.when(band.has_keys(key_block) & (query_block >= 0) & (query_block < query_blocks))
    def _accumulate() -> None:
        _for_each_head_gradient(band, inputs, key_block, lag, add)

    @pl.when((chunk == pl.num_programs(3) - 1) & (lag == band.blocks_behind))
    def _finish() -> None:
        dk[...] = dk_sum[...].astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """A walk over the band. Its first three axes are independent; a kernel sums over the rest."""

    band: Band
    shape: tuple[int, ...]
    heads: int  # Query heads in a step.
    locate: Callable[..., tuple[Index, ...]]  # To (row, chunk of heads, query block, KV head, key block).

    def per_query(self, x: jax.Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        shape = (None, self.heads, x.shape[2], self.band.block)
        return self._spec(shape, lambda row, chunk, i, kv_head, j: (row, chunk, 0, i))

    def per_key(self, x: jax.Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        shape = (None, None, x.shape[2], self.band.block)
        return self._spec(shape, lambda row, chunk, i, kv_head, j: (row, kv_head, 0, j))

    def _spec(self, shape: tuple[int | None, ...], index: Callable[..., tuple]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *step: index(*self.locate(*step)))

    def run(
        self,
        kernel: Callable[..., None],
        inputs: list[jax.Array],
        outputs: list[jax.ShapeDtypeStruct],
        output_spec: Callable[..., pl.BlockSpec],
        sums: list[tuple[int, ...]],
    ) -> list[jax.Array]:
        """`inputs` are q, k, v, the two segment ids, then anything per query. `sums` are scratch shapes."""
        q, k, v, _, _, *rest = inputs
        q_ids = self._spec((None, 1, self.band.block), lambda row, chunk, i, kv_head, j: (row, 0, i))
        k_ids = self._spec((None, self.band.block, 1), lambda row, chunk, i, kv_head, j: (row, j, 0))
        in_specs = [self.per_query(q), self.per_key(k), self.per_key(v), q_ids, k_ids]
        semantics: Any = ("parallel",) * 3 + ("arbitrary",) * (len(self.shape) - 3)
        return pl.pallas_call(
            functools.partial(kernel, self.band),
            grid=self.shape,
            in_specs=[in_specs + [self.per_query(x) for x in rest]],
            out_specs=[[output_spec(x) for x in outputs]],
            out_shape=[outputs],
            scratch_shapes=[[pltpu.VMEM(shape, jnp.float32) for shape in sums]],
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.band.interpret,
            name=f"window_attention{kernel.__name__}",
        )(inputs)[0]


def _grids(band: Band, q: jax.Array, k: jax.Array) -> tuple[_Grid, _Grid]:
    """The band walked query block by query block, and key block by key block."""
    batch, kv_heads, group = q.shape[0], k.shape[1], q.shape[1] // k.shape[1]
    heads = max(n for n in range(1, _MAX_HEADS_PER_STEP + 1) if group % n == 0)
    chunks, lags = group // heads, band.blocks_behind + 1
    query_blocks, key_blocks = q.shape[3] // band.block, k.shape[3] // band.block

    def by_query(row: Index, chunk: Index, i: Index, lag: Index) -> tuple[Index, ...]:
        return row, chunk, i, lax.div(chunk, jnp.int32(chunks)), band.key_block(i, lag)

    def by_key(row: Index, kv_head: Index, j: Index, chunk: Index, lag: Index) -> tuple[Index, ...]:
        i = jnp.clip(band.query_block(j, lag), 0, query_blocks - 1)  # The kernel skips clipped steps.
        return row, kv_head * chunks + chunk, i, kv_head, j

    return (
        _Grid(band, (batch, kv_heads * chunks, query_blocks, lags), heads, by_query),
        _Grid(band, (batch, kv_heads, key_blocks, chunks, lags), heads, by_key),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(band: Band, *operands: jax.Array) -> jax.Array:
    """Attention [B, H, Dv, T] of padded q, k, v, the segment ids of queries and of keys, and sinks [H]."""
    return _forward(band, *operands)[0]


def _forward(band: Band, *operands: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    q, k, v, q_ids, k_ids, sinks = operands
    batch, heads, _, length = q.shape
    out = jax.ShapeDtypeStruct((batch, heads, v.shape[2], length), q.dtype)
    statistic = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
    grid, _ = _grids(band, q, k)
    result, log_sum = grid.run(
        _forward_kernel,
        [q, k, v, q_ids, k_ids, jnp.broadcast_to(sinks[:, None, None], statistic.shape)],
        [out, statistic],
        grid.per_query,
        sums=[(grid.heads, width, band.block) for width in (v.shape[2], 1, 1)],
    )
    return result, (*operands, result, log_sum)


def _backward(band: Band, saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, q_ids, k_ids, sinks, out, log_sum = saved
    out_dot_d_out = (out.astype(jnp.float32) * d_out).sum(axis=2, keepdims=True)
    inputs = [q, k, v, q_ids, k_ids, d_out, log_sum, out_dot_d_out]
    like_q, like_k, like_v = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v))
    by_query, by_key = _grids(band, q, k)

    dq_sums: list[tuple[int, ...]] = [(by_query.heads, q.shape[2], band.block)]
    (dq,) = by_query.run(_dq_kernel, inputs, [like_q], by_query.per_query, dq_sums)
    dk, dv = by_key.run(
        _dkv_kernel, inputs, [like_k, like_v], by_key.per_key, [(x.shape[2], band.block) for x in (k, v)]
    )
    # The sink is a key whose value is zero.
    d_sinks = -(jnp.exp(sinks[:, None, None] - log_sum) * out_dot_d_out).sum(axis=(0, 2, 3))
    return dq, dk, dv, None, None, d_sinks


attend.defvjp(_forward, _backward)
