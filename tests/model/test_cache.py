import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from support import tpu
from support.programs import OnGpu

from mimo_jax import mesh as mesh_lib
from mimo_jax.model import softmax
from mimo_jax.model.cache import KV, Cursor, Pages, Ring, page_size
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution

LAYERS, HEADS, GROUP, BLOCK = 2, 2, 2, 20
POOL = mesh_lib.partition_spec(None, "batch", "kv_heads", "cached_tokens")
WHOLE = mesh_lib.partition_spec()


def attention(kv_heads=HEADS, group=GROUP, qk_dim=24, v_dim=16, window=None):
    return AttentionConfig(
        heads=kv_heads * group,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        rope_dim=8,
        rope_theta=1e4,
        window=window,
    )


def step(execution, window, cache, q, new, cursor, counts):
    """Every layer's attention for a block of new tokens, and the cache with `counts` of them."""
    distance = jnp.arange(q.shape[3])[:, None] - jnp.arange(q.shape[3])
    visible = ((distance >= 0) & (distance < (window or q.shape[3])))[None]

    def layer(index):
        own = softmax.attend(q, new.k[index].swapaxes(1, 2), new.v[index].swapaxes(1, 2), visible)
        return softmax.normalize(cache.attend(q, own, index, cursor, window, execution), None)

    out = jax.lax.map(layer, jnp.arange(len(new.k)))
    return cache.commit(new, cursor, counts, *([] if window else [execution])), out


def numpy_attention(q, k, v, window):
    """Queries [K G T D] that belong to the last T of the tokens [L S K D]."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    distance = np.arange(k.shape[1])[-q.shape[2] :, None] - np.arange(k.shape[1])
    weights = np.exp(np.einsum("kgtd,lskd->lkgts", q, k) / np.sqrt(q.shape[3]))
    weights *= (distance >= 0) & (distance < (window or np.inf))
    out = np.einsum("lkgts,lskd->ltkgd", weights / weights.sum(axis=-1, keepdims=True), v)
    return out.reshape(LAYERS, q.shape[2], HEADS * GROUP, -1)


def decode_randomly(run, cache, tables, window, dtype):
    """Commits a random part of each block, checks all outputs, and returns the cache and its tokens."""
    rng, rows = np.random.default_rng(0), len(tables)
    kept = [[np.zeros((LAYERS, 0, HEADS, dim)) for dim in (24, 16)]] * rows
    for _ in range(8):
        q = rng.normal(size=(rows, HEADS, GROUP, BLOCK, 24)).astype(dtype)
        new = KV(*(rng.normal(size=(LAYERS, rows, BLOCK, HEADS, dim)).astype(dtype) for dim in (24, 16)))
        lengths = np.array([k.shape[1] for k, _ in kept])
        counts = rng.choice([0, 1, 2, 7, BLOCK - 1, BLOCK], rows)
        cache, out = run(cache, q, new, Cursor(lengths, tables), counts)
        for row in range(rows):
            tokens = [np.concatenate([x, y[:, row]], axis=1) for x, y in zip(kept[row], new, strict=True)]
            expected = numpy_attention(q[row], *tokens, window)
            np.testing.assert_allclose(
                np.asarray(out)[:, row], expected, atol=1e-5 if dtype == "f4" else 2e-2
            )
            kept[row] = [x[:, : lengths[row] + counts[row]] for x in tokens]
    return cache, kept


@pytest.mark.parametrize(
    ("kernels", "context", "rows", "dtype"),
    [
        ("xla", 1, 3, jnp.bfloat16),
        ("xla", 4, 8, "f4"),
        ("interpret", 1, 3, jnp.bfloat16),
        ("interpret", 2, 4, "f4"),
    ],
)
def test_pages_give_attention_over_all_that_was_committed(kernels, context, rows, dtype):
    execution = Execution(mesh_lib.make_mesh(mesh_lib.MeshConfig(context=context)), kernels)
    width = math.ceil(8 * BLOCK / page_size(execution))
    tables = np.random.default_rng(0).permutation(rows * width).reshape(rows, width)
    empty = functools.partial(Pages.empty, attention(), LAYERS, rows * width, jnp.dtype(dtype), execution)
    cache = jax.jit(execution.per_device(empty, (), POOL))()
    assert cache.kv.k.shape[3] == page_size(execution) == 16 * context
    run = execution.per_device(functools.partial(step, execution, None), (POOL, *[WHOLE] * 4), (POOL, WHOLE))
    decode_randomly(jax.jit(run), cache, tables, None, dtype)


@pytest.mark.parametrize(("shared", "width"), [(2, 10), (40, 80)], ids=["one_read", "two_reads_of_each_kind"])
def test_a_gpus_longer_reads_find_shared_and_own_pages(shared, width):
    rng, rows, execution = np.random.default_rng(0), 8, OnGpu()
    tables = rng.permutation(rows * width).reshape(rows, width)
    tables[:, :shared] = tables[0, :shared]
    lengths = np.linspace(16 * shared, 16 * width - BLOCK, rows).astype(int)
    pool = KV(*(np.float32(rng.normal(size=(LAYERS, rows * width, HEADS, 16, dim))) for dim in (24, 16)))
    new = KV(*(np.float32(rng.normal(size=(LAYERS, rows, BLOCK, HEADS, dim))) for dim in (24, 16)))
    q = np.float32(rng.normal(size=(rows, HEADS, GROUP, BLOCK, 24)))
    run = jax.jit(functools.partial(step, execution, None))
    _, out = run(Pages(pool), q, new, Cursor(lengths, tables), 0 * lengths)
    for row, length in enumerate(lengths):
        cached = (x[:, tables[row]].swapaxes(2, 3).reshape(LAYERS, 16 * width, HEADS, -1) for x in pool)
        tokens = [np.concatenate([x[:, :length], y[:, row]], 1) for x, y in zip(cached, new, strict=True)]
        np.testing.assert_allclose(np.asarray(out)[:, row], numpy_attention(q[row], *tokens, None), atol=1e-5)


@pytest.mark.parametrize(
    ("kernels", "window", "size"), [("xla", 17, 17), ("interpret", 17, 16), ("interpret", 5, 16)]
)
def test_a_ring_gives_attention_over_its_window(kernels, window, size):
    execution, rows = Execution(kernels=kernels), 3
    ring = Ring.empty(attention(window=window), LAYERS, rows, 1000, jnp.float32, execution)
    assert ring.size == size
    run = jax.jit(functools.partial(step, execution, window))
    ring, kept = decode_randomly(run, ring, np.zeros((rows, 0), int), window, "f4")

    cursor = Cursor(np.array([k.shape[1] for k, _ in kept]), None)
    *ordered, exists = jax.device_get(jax.jit(Ring.in_order)(ring, 1, cursor, KV(*kept[0])))
    for row, tokens in enumerate(kept):
        for actual, expected in zip(ordered, tokens, strict=True):
            np.testing.assert_array_equal(actual[row][exists[row]], expected[1, -size:])


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("topology", "config", "rows", "tokens", "padding"),
    [
        pytest.param("v6e:2x2", attention(4, 16, 192, 128), 16, 1, 1, id="pages"),
        pytest.param("v5p:2x2x1", attention(2, 16, 192, 128), 1, 512, 1, id="pages-prefill"),
        pytest.param("v5e:2x2", attention(1, 16, 192, 128), 16, 7, 1.2, id="pages-one-head"),
        pytest.param("v6e:2x2", attention(8, 8, 192, 128, 129), 256, 1, 1, id="ring"),
        pytest.param("tpu7x:2x2x1", attention(1, 8, 192, 128, 1024), 256, 7, 1.2, id="ring-drafter"),
    ],
)
def test_a_tpu_updates_the_cache_in_place(topology, config, rows, tokens, padding):
    """A loop of attend and commit on a donated cache, which is far too large to hide in vector memory."""
    execution = Execution(mesh_lib.make_mesh(devices=tpu.tpu_devices(topology)[:1]))
    layers, window, dtype = 9, config.window, jnp.bfloat16

    def empty():
        if window:
            return Ring.empty(config, layers, rows, 32768, dtype, execution)
        return Pages.empty(config, layers, 4096, dtype, execution)

    def loop(cache, q, new, cursor, counts):
        def advance(_, carry):
            cache, cursor, total = carry
            cache, out = step(execution, window, cache, q, new, cursor, counts)
            return cache, cursor._replace(lengths=cursor.lengths + counts), total + out.sum()

        if not window:
            cache = cache.fork(cursor.pages[:, 0], cursor.pages[:, 1])
        return jax.lax.fori_loop(0, counts[0], advance, (cache, cursor, 0.0))

    cache, heads, integers = jax.eval_shape(empty), config.kv_heads, Shape((rows,), jnp.int32)
    q = Shape((rows, heads, config.heads // heads, tokens, 192), dtype)
    new = KV(*(Shape((layers, rows, tokens, heads, dim), dtype) for dim in (192, 128)))
    arguments = cache, q, new, Cursor(integers, Shape((rows, 256), jnp.int32)), integers
    jitted = jax.jit(loop, in_shardings=mesh_lib.sharding(execution.mesh), donate_argnums=0)
    compiled = jitted.lower(*arguments).compile()

    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text.count('custom_call_target="tpu_custom_call"') == 1
    cached_tokens = layers * cache.kv.k.shape[1] * cache.kv.k.shape[3]
    assert memory.alias_size_in_bytes == pytest.approx(cached_tokens * heads * 320 * 2 * padding, rel=1e-3)
    assert memory.temp_size_in_bytes < cache.kv.v.size  # Half of the smaller array.
    for shape in re.findall(r"= \(?bf16\[([\d,]+)\][^=]* (?:copy|copy-start|transpose|reshape)\(", text):
        assert math.prod(map(int, shape.split(","))) < cache.kv.v.size / layers
