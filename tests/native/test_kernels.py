"""The C++ kernels against NumPy in float64 and against JAX's autodiff of the plain formulas."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mimo_jax.model import layers, visibility
from mimo_jax.model.backends import XLA
from mimo_jax.model.backends.cpu import BACKEND
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.layout import Layout
from mimo_jax.native import attending, products, rowwise
from mimo_jax.sampling import filters
from pallas_kernels.mxfp4 import PackedMxfp4, mxfp4_unpack

BF16 = jnp.bfloat16
ROUNDING = 2**-8  # Of bfloat16, relative.
in_rows = jax.jit(visibility.in_rows, static_argnums=2)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(BF16)


def exact(x):
    return np.asarray(x).astype(np.float64)


SIDES = [(1, 1, 1), (3, 7, 5), (8, 64, 32), (37, 33, 95), (70, 130, 200), (600, 2100, 131)]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "width"), SIDES)
def test_grouped_products_equal_numpys(rows, depth, width, transposed):
    rng = np.random.default_rng(rows)
    x, w = normal(rng, rows, depth), normal(rng, 6, depth, width)
    x[rows // 3 : rows // 2], x[::7, 0] = 0, 0
    sizes = rng.multinomial(rows - rows // 9, [0.05, 0.9, 0, 0.05])
    expected = np.zeros((rows, width))
    for group, run in enumerate(np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])):
        expected[run] = exact(x[run]) @ exact(w[1 + group])
    stored = (w.swapaxes(1, 2).copy() if transposed else w).view(np.uint16)
    wide = np.asarray(products.product(x, stored, sizes, 1, transposed=transposed, dtype=jnp.float32))
    np.testing.assert_allclose(wide, expected, atol=1e-6 * depth)
    strips = products.to_strips(stored, transposed)
    np.testing.assert_array_equal(products.product(x, strips, sizes, 1, dtype=jnp.float32), wide)
    np.testing.assert_array_equal(
        products.product(x, stored, sizes, 1, transposed=transposed), wide.astype(BF16)
    )


@pytest.mark.parametrize(("rows", "height", "width"), [*SIDES, (2100, 600, 70)])
def test_outer_products_equal_numpys(rows, height, width):
    rng = np.random.default_rng(rows)
    a, b = normal(rng, rows, height), normal(rng, rows, width)
    a[rows // 5 : rows // 2], a[::2, 0] = 0, 0
    sizes = rng.multinomial(rows - rows // 9, [0.3, 0, 0.7])
    runs = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    wide = np.asarray(products.outer_product(a, b, sizes, dtype=jnp.float32))
    np.testing.assert_allclose(wide, [exact(a[run]).T @ exact(b[run]) for run in runs], atol=1e-6 * rows)
    np.testing.assert_array_equal(products.outer_product(a, b, sizes), wide.astype(BF16))


@pytest.mark.parametrize("width", [5, 200])
def test_a_product_from_mxfp4_equals_that_of_the_unpacked_weights(width):
    rng = np.random.default_rng(width)
    codes, scales = rng.integers(256, size=(3, 48, width)), rng.integers(120, 130, (3, 3, width))
    scales[2, 1, 3] = 255  # NaN.
    packed = PackedMxfp4(np.uint8(codes), np.uint8(scales))
    x, sizes = normal(rng, 40, 96), np.array([9, 30])
    unpacked = jax.jit(mxfp4_unpack, static_argnums=1)(packed, BF16)
    ours, plain = (products.product(x, w, sizes, 1, dtype=jnp.float32) for w in (packed, unpacked))
    np.testing.assert_array_equal(ours, plain)
    assert np.isnan(ours).sum() == 30


def test_a_rows_product_does_not_depend_on_its_batch():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 600, 300), normal(rng, 1, 300, 70)
    whole = np.asarray(products.product(x, w, dtype=jnp.float32))
    for matrix in (w, products.to_strips(w)):
        product = jax.jit(products.product, static_argnames="dtype")
        for rows in range(1, 18):  # Every height of tile.
            some = np.asarray(product(x[5:25], matrix, np.array([rows]), dtype=jnp.float32))
            np.testing.assert_array_equal(some[:rows], whole[5 : 5 + rows])


@pytest.mark.parametrize(("depth", "width"), [(3, 5), (770, 40)])
def test_the_routers_product_keeps_float32_and_does_not_depend_on_its_batch(depth, width):
    rng = np.random.default_rng(depth)
    x, w, d_out = (np.float32(rng.normal(size=shape)) for shape in [(64, depth), (depth, width), (64, width)])
    whole = np.asarray(rowwise.exact_product(x, w))
    np.testing.assert_allclose(whole, exact(x) @ exact(w), atol=1e-4)
    np.testing.assert_array_equal(rowwise.exact_product(x[7], w), whole[7])
    assert_twins(rowwise.exact_product, jnp.matmul, (x, w), d_out)


def test_nan_and_infinity_reach_their_own_row_only():
    x = np.ones((3, 5), BF16)
    x[0, 4], x[1, 0] = np.nan, np.inf
    y = products.product(x, np.ones((1, 5, 2), BF16))
    np.testing.assert_array_equal(exact(y), [[np.nan] * 2, [np.inf] * 2, [5, 5]])


def test_sizes_and_indices_out_of_range_stay_within_the_arrays():
    x, w = np.ones((4, 2), BF16), np.arange(3).reshape(3, 1, 1).astype(BF16) * np.ones((3, 2, 1), BF16)
    np.testing.assert_array_equal(exact(products.product(x, w, np.array([-3, 99]), 7)), np.full((4, 1), 4))


def test_shapes_and_types_that_do_not_match_never_reach_the_kernels():
    x = np.ones((4, 2), BF16)
    for matrices in (np.ones((1, 3, 5), BF16), np.ones((1, 2, 5), np.float32)):
        with pytest.raises(AssertionError):
            products.product(x, matrices)


def trie(rng, length):
    """A row of contexts that share prefixes, depth first, and then padding."""
    positions, reach, path = np.full(length, -1), np.full(length, length), []
    for token in range(length - length // 8):
        if rng.random() < 0.02:
            path = path[: rng.choice([0, rng.integers(len(path) + 1)])]
        positions[token], path = len(path), [*path, token]
        reach[path] = token + 1
    return positions, reach


@jax.jit
def plain_attention(q, k, v, sinks, visible):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    logits = jnp.where(visible[:, None], jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5, -1e30)
    extra = jnp.broadcast_to(
        jnp.reshape(-1e30 if sinks is None else sinks, (-1, 1, 1)), (*logits.shape[:3], 1)
    )
    weights = jax.nn.softmax(jnp.concatenate([logits, extra], axis=-1))[..., :-1]
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def assert_close(actual, expected):
    np.testing.assert_allclose(exact(actual), expected, atol=3 * ROUNDING * np.abs(expected).max())
    assert np.linalg.norm(exact(actual) - expected) < 2 * ROUNDING * np.linalg.norm(expected)


def assert_twins(kernel, plain, inputs, d_out):
    """In their results and their gradients. `plain` runs in float32."""

    def with_gradients(function, inputs, d_out):
        out, pullback = jax.vjp(function, *inputs)
        return jax.tree.leaves((out, pullback(d_out)))

    run = jax.jit(with_gradients, static_argnums=0)
    expected = run(plain, *jax.tree.map(lambda x: x.astype(np.float32), (inputs, d_out)))
    for actual, wanted in zip(run(kernel, inputs, d_out), expected, strict=True):
        assert_close(actual, np.asarray(wanted))


@pytest.mark.parametrize("width", [5, 150])
def test_swiglu_and_rms_norm_equal_flaxs(width):
    rng = np.random.default_rng(width)
    gate, up, d_out = (normal(rng, 300, width) for _ in range(3))
    gate[0, :2] = -200, 200  # Where exp(±gate) overflows.
    up[0, :2] = 0.01
    inputs = (gate, up, rng.random((300, 1), np.float32))
    assert_twins(rowwise.swiglu, lambda gate, up, scales: nn.silu(gate) * up * scales, inputs, d_out)
    x, d_out, scale = (x.astype(np.float32) for x in (up, d_out, normal(rng, width)))

    def plain(x, scale):
        return nn.RMSNorm(0.3).apply({"params": {"scale": scale}}, x)

    assert_twins(lambda *x: rowwise.rms_norm(*x, 0.3), plain, (x, scale), d_out)


@pytest.mark.parametrize(("dim", "rope_dim"), [(6, 6), (96, 32), (80, 72)])
def test_rotation_equals_its_twin(dim, rope_dim):
    rng = np.random.default_rng(dim)
    config = AttentionConfig(heads=3, kv_heads=1, qk_dim=dim, v_dim=dim, rope_dim=rope_dim, rope_theta=1e4)
    by = jax.jit(layers.rotation, static_argnums=0)(config, rng.integers(99, size=(2, 7)))
    x, d_out = normal(rng, 2, 2, 7, 3, dim)
    assert_twins(
        lambda x: rowwise.rotate(x, *by[:2], rope_dim // 2), lambda x: layers.rotate(x, by), (x,), d_out
    )


def test_rows_are_taken_and_summed_as_numpy_does():
    rng = np.random.default_rng(0)
    table, ids = normal(rng, 9, 70), rng.integers(-2, 12, (300, 4))
    taken = table.take(ids, axis=0, mode="clip")
    np.testing.assert_array_equal(rowwise.take_rows(table, ids), taken)
    within = ((ids >= 0) & (ids < 9))[..., None]
    np.testing.assert_allclose(rowwise.sum_rows(table, ids), (exact(taken) * within).sum(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "dims", "window", "sinks"),
    [(5, 2, 2, (7, 3), None, False), (330, 6, 2, (48, 32), None, True), (300, 5, 1, (16, 70), 41, True)],
)
def test_attention_and_its_gradients_equal_the_plain_formulas(length, heads, kv_heads, dims, window, sinks):
    rng = np.random.default_rng(length)
    layout = Layout(*np.stack([trie(rng, length), trie(rng, length)], axis=1))
    q, d_out = (normal(rng, 2, length, heads, dim) for dim in dims)
    k, v = (normal(rng, 2, length, kv_heads, dim) for dim in dims)
    inputs = (q, k, v, rng.normal(1, 2, heads).astype(np.float32) if sinks else None)
    visible = in_rows(layout, np.tile(np.arange(length), (2, 1)), length, window)

    def plain(*inputs):
        return plain_attention(*inputs, visible) * layout.real[..., None, None]

    assert_twins(
        lambda *x: attending.attention(*x, layout.positions, layout.reach, window), plain, inputs, d_out
    )


# Decoding reads whole panels in place, and packs the others. It has code for each small number of heads.
@pytest.mark.parametrize(("v_dim", "heads"), [(40, 2), (64, 6), (64, 8)])
@pytest.mark.parametrize("window", [None, 21])
def test_attention_to_pages_and_rings_equals_that_over_the_whole_row(window, v_dim, heads):
    rng = np.random.default_rng(v_dim)
    lengths, new, total, size = np.array([0, 13, 150]), 40, 192, window or 16
    q, k, v = normal(rng, 3, total, heads, 24), normal(rng, 3, total, 2, 24), normal(rng, 3, total, 2, v_dim)
    table = None if window else rng.permutation(36).reshape(3, 12)

    def stored(x):
        cache = np.full((2, 36, 2, size, x.shape[-1]), np.nan, BF16)  # What is never written is never read.
        for row, length in enumerate(lengths):
            for position in range(length):
                cache[1, row if window else table[row, position // size], :, position % size] = x[
                    row, position
                ]
        return cache

    rows, positions = np.arange(3)[:, None], lengths[:, None] + np.arange(new)
    cached = attending.Cached(stored(k), stored(v), 1, lengths, table)

    def attended(positions):
        fed = (x[rows, positions] for x in (q, k, v))
        reach = np.full_like(positions, positions.shape[1])
        attention = jax.jit(attending.attention, static_argnums=6)
        return np.asarray(attention(*fed, None, positions, reach, window, cached))

    prefilled, decoded = attended(positions), attended(positions[:, :1])
    visible = in_rows(Layout.causal((3, total)), positions, total, window)
    expected = plain_attention(*(x.astype(np.float32) for x in (q[rows, positions], k, v)), None, visible)
    assert_close(prefilled, np.asarray(expected))
    np.testing.assert_array_equal(decoded, prefilled[:, :1])


@pytest.mark.parametrize("vocabulary", [3, 1003])
def test_filters_equal_their_twin(vocabulary):
    rng = np.random.default_rng(vocabulary)
    settings = np.array(np.meshgrid([0, 0.6, 1], [0, 1, 20, 5000], [1e-6, 0.5, 0.97, 1])).reshape(3, -1)
    settings = filters.Filters(*(x.astype(kind) for x, kind in zip(settings, "fif", strict=True)))
    logits = rng.normal(0, 4, (3, len(settings.top_k), vocabulary)).astype(np.float32)
    logits[1] = logits[1].round()  # Ties.
    logits[2, :, ::2] = -np.inf
    ours, twin = (jax.device_get(filters.filtered(logits, settings, x)) for x in (BACKEND, XLA))
    np.testing.assert_array_equal(ours.probs > 0, twin.probs > 0)
    np.testing.assert_allclose(ours.probs, twin.probs, rtol=1e-5)
    np.testing.assert_allclose(ours.logprobs, twin.logprobs, rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(ours.entropy, twin.entropy, atol=1e-5)
    np.testing.assert_array_equal(rowwise.bitmap(ours.probs), np.packbits(ours.probs > 0, -1, "little"))


def test_a_row_of_nan_gives_nan_as_its_twin_does():
    settings = filters.Filters(np.float32([0, 1, 1]), np.int32([0, 0, 5]), np.float32([1, 0.9, 1]))
    assert np.isnan(filters.filtered(jnp.full((3, 50), jnp.nan), settings, BACKEND).logprobs).all()
