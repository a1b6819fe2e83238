import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.experimental.pallas import tpu as pltpu
from support import tpu

from pallas_kernels.decode_attention import (
    paged_attention,
    paged_attention_reference,
    ring_attention,
    ring_attention_reference,
)

HEADS, QK_DIM, V_DIM, PAGE, LAYERS = 2, 24, 16, 16, 2
TOLERANCE = {"float32": 1e-5, "bfloat16": 5e-2}  # Of sums over up to 300 keys, not of their means.


def jitted(function, **options):
    return jax.jit(functools.partial(function, v_dim=V_DIM, **options))


def random_tokens(rng, count, dtype):
    return [rng.normal(size=(count, HEADS, dim)).astype(jnp.dtype(dtype)) for dim in (QK_DIM, V_DIM)]


def poisoned(pages, size, dtype):
    return [np.full((LAYERS, pages, size, 128), np.nan, jnp.dtype(dtype)) for _ in "kv"]


def store(caches, index, tokens):
    for cache, x in zip(caches, tokens, strict=True):
        cache[(*index, slice(HEADS * x.shape[2]))] = x.reshape(len(x), HEADS * x.shape[2])


def numpy_attention(q, k, v, window=np.inf):
    """One row's queries [K G T D], which follow its whole history [S K D]."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    distance = len(k) + np.arange(q.shape[2])[:, None] - np.arange(len(k))
    logits = np.where(distance < window, np.einsum("kgtd,skd->kgts", q, k) / np.sqrt(QK_DIM), -np.inf)
    peak = logits.max(axis=-1, initial=-1e30)
    weights = np.exp(logits - peak[..., None])
    return peak, weights.sum(axis=-1), np.einsum("kgts,skd->kgtd", weights, v)


def paged_case(rng, lengths, group, tokens, dtype):
    """Rows that share some pages. All that no row holds is NaN."""
    rows, width = len(lengths), 5
    tables, layer = rng.permutation(rows * width).reshape(rows, width), rng.integers(LAYERS)
    q = rng.normal(size=(rows, HEADS, group, tokens, QK_DIM)).astype(jnp.dtype(dtype))
    caches, expected, previous = poisoned(rows * width, PAGE, dtype), [], random_tokens(rng, 0, dtype)
    for row, length in enumerate(lengths):
        shared = rng.integers(min(length, len(previous[0])) // PAGE + 1)
        fresh = random_tokens(rng, length - shared * PAGE, dtype)
        previous = [np.concatenate([x[: shared * PAGE], y]) for x, y in zip(previous, fresh, strict=True)]
        tables[row, :shared], tables[row, -(-length // PAGE) :] = tables[row - 1, :shared], 10**6
        store(caches, (layer, tables[row, np.arange(length) // PAGE], np.arange(length) % PAGE), previous)
        expected.append(numpy_attention(q[row], *previous))
    return (q, *caches, layer, lengths, tables), expected


def ring_case(rng, rows, tokens, size, window, dtype):
    lengths = rng.choice([0, 1, size - 1, size, size + 1, 2 * size, *rng.integers(3 * size, size=6)], rows)
    q = rng.normal(size=(rows, HEADS, 3, tokens, QK_DIM)).astype(jnp.dtype(dtype))
    caches, expected, layer = poisoned(rows, size, dtype), [], rng.integers(LAYERS)
    for row, length in enumerate(lengths):
        history = random_tokens(rng, length, dtype)
        store(caches, (layer, row, np.arange(length)[-size:] % size), [x[-size:] for x in history])
        expected.append(numpy_attention(q[row], *history, window))
    return (q, *caches, layer, lengths), expected


def assert_matches(result, expected, dtype):
    for actual, wanted in zip(result, zip(*expected, strict=True), strict=True):
        assert actual.dtype == jnp.float32
        np.testing.assert_allclose(actual, np.stack(wanted), atol=TOLERANCE[dtype], rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "group", "tokens", "dtype"),
    [(6, 1, 1, "float32"), (5, 3, 7, "bfloat16"), (3, 4, 150, "float32")],
    ids=["token", "draft", "chunk"],
)
def test_pages_match_numpy(rows, group, tokens, dtype):
    functions = jitted(paged_attention, block=32, interpret=True), jitted(paged_attention_reference)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        lengths = rng.choice([0, 0, 1, 16, 32, 33, 80, *rng.integers(80, size=7)], rows)
        arguments, expected = paged_case(rng, lengths, group, tokens, dtype)
        for function in functions:
            assert_matches(function(*arguments), expected, dtype)


@pytest.mark.parametrize(
    ("rows", "tokens", "size", "window", "dtype"),
    [
        (6, 1, 16, 17, "float32"),
        (3, 8, 384, 300, "bfloat16"),
        (4, 6, 16, 4, "float32"),
        (2, 175, 48, 49, "float32"),
    ],
    ids=["token", "several-blocks", "draft-past-the-window", "several-tiles"],
)
def test_rings_match_numpy(rows, tokens, size, window, dtype):
    kernel = jitted(ring_attention, window=window, block=256, interpret=True)
    twin = jitted(ring_attention_reference, window=window)
    for seed in range(8):
        arguments, expected = ring_case(np.random.default_rng(seed), rows, tokens, size, window, dtype)
        for function in (kernel, twin):
            assert_matches(function(*arguments), expected, dtype)


def test_copies_are_waited_for_and_stay_in_bounds(capsys):
    """This interpreter models two cores, delays each copy until its wait, and fills fresh memory with NaN."""
    interpret = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    arguments, expected = paged_case(
        np.random.default_rng(0), np.array([70, 0, 5, 0, 64, 33]), 1, 1, "float32"
    )
    assert_matches(jitted(paged_attention, block=32, interpret=interpret)(*arguments), expected, "float32")
    assert capsys.readouterr().out == ""  # Where it reports races, and semaphores that were left set.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": np.zeros(3, int)}, r"lengths \[B\]"),
        ({"v": np.zeros((1, 2, 16, 128), np.float16)}, "both be"),
        ({"v": np.zeros((1, 2, 16, 32), np.float32)}, "v must be .* 128"),
        (dict.fromkeys("kv", np.zeros((1, 2, 8, 128), np.float32)), "multiple of 16"),
        (dict.fromkeys("kv", np.zeros((1, 1, 16, 128), np.float32)), "its own ring"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = dict.fromkeys("kv", np.zeros((1, 2, 16, 128), np.float32))
    arguments |= {"q": np.zeros((2, HEADS, 1, 1, QK_DIM)), "lengths": np.zeros(2, int)}
    with pytest.raises(ValueError, match=message):
        ring_attention(**arguments | change, layer=0, window=4, v_dim=V_DIM)


@pytest.mark.tpu
def test_a_small_cache_is_not_prefetched_whole():
    def second(x, w, k, v, lengths):  # The product gives XLA time to prefetch.
        return ring_attention(
            (x @ w).reshape(16, 1, 8, 1, -1), k, v, lengths[0], lengths, window=9, v_dim=512
        )

    x, w, k = (Shape(shape, "bfloat16") for shape in ((16, 8192), (8192, 4096), (3, 16, 128, 512)))
    text = tpu.compile_for_tpu(second, x, w, k, k, Shape((16,), jnp.int32), topology="v6e:2x2").as_text()
    assert set(re.findall(r"= bf16\[3,16,128,512\]\S* ([\w-]+)\(", text)) == {"parameter"}
