"""The Pallas TPU kernel of `decode_attention`: an online softmax over pages that it fetches itself.

A grid step takes one tile of one row's queries, for all heads, through that row's pages, a block of them at
a time. While it works on one block the next is on its way, even if that belongs to the next step.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels._common import Ref, dot

Partial = tuple[jax.Array, jax.Array, jax.Array]

NO_KEYS = -1e30  # The peak of a query that sees nothing. Finite, so that merging gives no NaN.

# These bound the vector memory that a step needs.
_TILE_QUERIES = 512  # For one KV head.
_STEP_QUERIES = 2048  # For all KV heads together.
_BLOCK_BYTES = 2**21
_BLOCK_LOGITS = 2**17
_VMEM_BYTES = 48 * 2**20


class Window(NamedTuple):
    """A sliding window. With one, each row's pages are read as a ring buffer."""

    size: int  # Keys that a query sees, its own included.
    tokens: int  # Query i of a KV head belongs to new token i mod tokens.


@functools.partial(jax.jit, static_argnames=("window", "v_dim", "block", "interpret"))
def attend_to_pages(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array | int,
    lengths: jax.Array,
    tables: jax.Array,
    window: Window | None,
    v_dim: int,
    block: int,
    interpret: Any,
) -> Partial:
    rows, heads, group, tokens, qk_dim = q.shape
    page, width, queries = k.shape[2], tables.shape[1], group * tokens
    tiles = pl.cdiv(queries, min(_TILE_QUERIES, max(_STEP_QUERIES // heads, 16)))
    tile = 16 * pl.cdiv(queries, 16 * tiles)
    block = min(block, _BLOCK_BYTES // ((k.shape[3] + v.shape[3]) * k.dtype.itemsize), _BLOCK_LOGITS // tile)
    block = page * min(max(block // page, 1), width)
    # A v5p chip has two cores, so the steps form two chains, which prefetch independently.
    chains = 1 if rows * tiles % 2 else 2
    steps = rows * tiles // chains

    def per_query(size: int) -> pl.BlockSpec:
        def index(chain: jax.Array, i: jax.Array, *_: Ref) -> tuple[Any, ...]:
            return lax.div(chain * steps + i, tiles), 0, lax.rem(chain * steps + i, tiles), 0

        return pl.BlockSpec((None, heads, tile, size), index)

    def table(ahead: int) -> pl.BlockSpec:  # All tables of long rows would not fit in scalar memory.
        def index(chain: jax.Array, i: jax.Array, *_: Ref) -> tuple[Any, ...]:
            return jnp.minimum(lax.div(chain * steps + i + ahead, tiles), rows - 1), 0, 0

        return pl.BlockSpec((None, 1, width), index, memory_space=pltpu.SMEM)

    flat = q.reshape(rows, heads, queries, qk_dim).astype(k.dtype)
    flat = jnp.pad(flat, ((0, 0), (0, 0), (0, tiles * tile - queries), (0, 0)))
    tables = tables.astype(jnp.int32)[:, None]
    if not interpret:  # Or XLA may prefetch a whole cache into vector memory, for every call.
        k, v = (pltpu.with_memory_space_constraint(x, pltpu.HBM) for x in (k, v))
    pool = pl.BlockSpec(memory_space=pl.ANY)
    peak, mass, values = pl.pallas_call(
        functools.partial(_kernel, window, tiles),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(chains, steps),
            in_specs=[table(0), table(1), per_query(qk_dim), [pool, pool]],
            out_specs=[per_query(1), per_query(1), per_query(v_dim)],
            scratch_shapes=[
                [pltpu.VMEM((2, block, x.shape[3]), x.dtype) for x in (k, v)],
                pltpu.SemaphoreType.DMA((2, 2)),
                pltpu.SMEM((1,), jnp.int32),
            ],
        ),
        out_shape=[jax.ShapeDtypeStruct((*flat.shape[:3], size), jnp.float32) for size in (1, 1, v_dim)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        interpret=interpret,
        name="paged_attention" if window is None else "ring_attention",
    )(jnp.asarray(layer, jnp.int32).reshape(1), lengths.astype(jnp.int32), tables, tables, flat, [k, v])
    peak, mass, values = (x[:, :, :queries].reshape(*q.shape[:4], -1) for x in (peak, mass, values))
    return peak[..., 0], mass[..., 0], values


def _kernel(
    window: Window | None,
    tiles: int,
    layer: Ref,
    lengths: Ref,
    table: Ref,
    next_table: Ref,
    q: Ref,
    pools: list[Ref],
    peak: Ref,
    mass: Ref,
    values: Ref,
    buffers: list[Ref],
    semaphores: Ref,
    blocks_done: Ref,
) -> None:
    page, block, tile = pools[0].shape[2], buffers[0].shape[1], q.shape[1]
    capacity = table.shape[1] * page
    first, last = pl.program_id(1) == 0, pl.program_id(1) == pl.num_programs(1) - 1
    step = pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)
    length = lengths[lax.div(step, tiles)]
    count = jnp.minimum(length, capacity)
    blocks = jnp.maximum(pl.cdiv(count, block), 1)  # An empty row still starts the next row's fetch.

    def transfer(action: str, table: Ref, count: jax.Array, index: jax.Array | int, slot: Any) -> None:
        """Starts, or waits for, the copies of those pages of block `index` that hold tokens."""

        @pl.loop(0, pl.cdiv(jnp.clip(count - index * block, 0, block), page))
        def _page(i: jax.Array) -> None:
            source, target = (
                table[0, index * (block // page) + i],
                pl.ds(pl.multiple_of(i * page, page), page),
            )
            for j, (pool, buffer) in enumerate(zip(pools, buffers, strict=True)):
                copy = pltpu.make_async_copy(
                    pool.at[layer[0], source], buffer.at[slot, target], semaphores.at[j, slot]
                )
                copy.start() if action == "start" else copy.wait()

    def visible(index: jax.Array) -> jax.Array:
        key = index * block + lax.broadcasted_iota(jnp.int32, (tile, block), 1)
        if window is None:
            return key < count
        age = lax.rem(length - 1, capacity) - key
        query = lax.rem(step, tiles) * tile + lax.broadcasted_iota(jnp.int32, (tile, 1), 0)
        distance = jnp.where(age < 0, age + capacity, age) + 1 + lax.rem(query, window.tokens)
        return (key < count) & (distance < window.size)

    @pl.when(first)
    def _start_chain() -> None:
        blocks_done[0] = 0
        transfer("start", table, count, 0, 0)

    peak[...] = jnp.full_like(peak, NO_KEYS)
    mass[...] = jnp.zeros_like(mass)
    values[...] = jnp.zeros_like(values)

    @pl.loop(0, blocks)
    def _block(index: jax.Array) -> None:
        slot, held = (blocks_done[0] + index) & 1, count - index * block
        k, v = (buffer.at[slot] for buffer in buffers)
        transfer("start", table, count, index + 1, 1 - slot)

        @pl.when((index == blocks - 1) & ~last)
        def _start_next_step() -> None:
            next_count = jnp.minimum(lengths[lax.div(step + 1, tiles)], capacity)
            transfer("start", next_table, next_count, 0, 1 - slot)

        transfer("wait", table, count, index, slot)

        @pl.when((held > 0) & (held < block))
        def _clear_the_rest() -> None:  # A weight of 0 does not cancel a NaN.
            v[...] = jnp.where(lax.broadcasted_iota(jnp.int32, v.shape, 0) < held, v[...], 0)

        pl.when(held > 0)(lambda: _accumulate(q, k, v, visible(index), peak, mass, values))

    blocks_done[0] += blocks


def _accumulate(q: Ref, k: Ref, v: Ref, visible: jax.Array, peak: Ref, mass: Ref, values: Ref) -> None:
    (heads, _, qk_dim), v_dim = q.shape, values.shape[2]
    for head in range(heads):
        logits = dot(q[head], k[:, head * qk_dim : (head + 1) * qk_dim], transpose_b=True)
        logits = jnp.where(visible, logits * qk_dim**-0.5, -jnp.inf)
        new_peak = jnp.maximum(peak[head], logits.max(axis=1, keepdims=True))
        decay, weights = jnp.exp(peak[head] - new_peak), jnp.exp(logits - new_peak)
        mixed = dot(weights.astype(v.dtype), v[:, head * v_dim : (head + 1) * v_dim])
        peak[head] = new_peak
        mass[head] = mass[head] * decay + weights.sum(axis=1, keepdims=True)
        values[head] = values[head] * decay + mixed
