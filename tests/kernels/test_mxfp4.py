import functools

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat.formats import format_info_mxfp4_e2m1

from pallas_kernels.mxfp4 import mxfp4_pack, mxfp4_qdq, mxfp4_qdq_reference, mxfp4_unpack

kernel = jax.jit(functools.partial(mxfp4_qdq, interpret=True), static_argnames="max_exponent_span")
twin = jax.jit(mxfp4_qdq_reference, static_argnames="max_exponent_span")


@functools.partial(jax.jit, static_argnames=("max_exponent_span", "reduce_max"))
def repacked(w, **options):
    return mxfp4_unpack(mxfp4_pack(w, **options), w.dtype)


every = pytest.mark.parametrize("qdq", [kernel, twin, repacked], ids=["kernel", "twin", "packed"])
dtypes = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])


def columns(*blocks):
    """A [32, len(blocks)] matrix: each block, padded with zeros, is a column."""
    return np.array([[*block] + [0] * (32 - len(block)) for block in blocks], np.float32).T


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    unsigned = f"uint{8 * expected.dtype.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(unsigned), np.asarray(expected).view(unsigned))


def gfloat_qdq(w, span=None):
    """One [in, out] matrix through gfloat, in float64, where its log2 is safe for float32 inputs."""
    blocks = np.asarray(w).astype(np.float64).T.reshape(-1, 32)
    smallest = 0 if span is None else gfloat.compute_scale_amax(2, blocks) / 2**span

    def scale(emax, block):
        return max(gfloat.compute_scale_amax(emax, block), smallest)

    rounded = [gfloat.quantize_block(format_info_mxfp4_e2m1, block, scale) for block in blocks]
    return np.reshape(rounded, w.T.shape).T.astype(w.dtype)


def hard_blocks(exponents, dtype):
    """For each exponent: a Gaussian block, a block of ties, and the ties' neighbours on either side."""
    rng = np.random.default_rng(0)
    scales = 2.0 ** np.asarray(exponents)
    gaussian = (np.clip(rng.normal(0, 2, (32, len(scales))), -7, 7) * scales).astype(dtype)
    ties = (rng.permutation(32)[:, None] / 4 * rng.choice([-1, 1], gaussian.shape) * scales).astype(dtype)
    return np.concatenate([gaussian, ties, *(np.nextafter(ties, np.full_like(ties, x)) for x in (0, np.inf))])


@every
@dtypes
def test_matches_gfloat_from_subnormals_to_the_largest_floats(qdq, dtype):
    w = hard_blocks([-147, -135, *range(-131, -121), -60, -7, -1, 0, 1, 30, 124, 125], dtype)
    assert w.dtype == dtype and np.isfinite(w).all()
    assert_same_bits(qdq(w), gfloat_qdq(w))


@every
def test_exponent_span_matches_gfloat_with_raised_scales(qdq):
    w = hard_blocks([-130, -60, *range(-16, 1)], np.float32)
    assert_same_bits(qdq(w, max_exponent_span=11), gfloat_qdq(w, 11))


@every
@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ([6.5, -3.2, 2.5, 1.3, 0.75, -0.3, 0.2, 0], [6, -3, 2, 1.5, 1, -0.5, 0, 0]),
        ([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [0, 1, 1, 2, 2, 4, 4]),  # Ties go to even.
        ([7, -7.9], [6, -6]),  # The floor rule saturates; rounding the scale up would give 8.
        # Half the scale survives and a quarter does not, so the scales are 0.25, 0.5 and 1.
        ([1.2, 0.125, 0.0625], [1, 0.125, 0]),
        ([2.7, 0.25, 0.125], [3, 0.25, 0]),
        ([5.5, 0.5, 0.25], [6, 0.5, 0]),
        ([2**20 - 2**-4, 2**16], [6 * 2**17, 2**16]),  # float32 log2 rounds this maximum up to 20.
        ([], []),
    ],
)
def test_worked_examples(qdq, block, expected):
    assert_same_bits(qdq(columns(block)), columns(expected))


@every
def test_exponent_span_is_limited_within_each_expert(qdq):
    elements = np.array([6, 3, 1, 0.5])
    first, second, last = (elements * 2.0 ** (byte - 127) for byte in (120, 118, 107))
    w = np.stack([columns(first, second, last), columns(last, last, [])])
    # Byte 107 rises to 109. The elements become [1.5, 0.75, 0.25, 0.125], and their ties go to even.
    raised = np.array([1.5, 1, 0, 0]) * 2.0 ** (109 - 127)
    assert_same_bits(qdq(w, max_exponent_span=11), np.stack([columns(first, second, raised), w[1]]))
    assert_same_bits(qdq(w), w)


@every
@dtypes
def test_a_non_finite_weight_turns_its_own_block_to_nan(qdq, dtype):
    w = columns([1, np.nan], [1, np.inf], [1, -np.inf], [1, 0.5]).astype(dtype)
    result = np.asarray(qdq(w, max_exponent_span=11))
    assert np.isnan(result[:, :3]).all()
    assert_same_bits(result[:, 3], w[:, 3])


@pytest.mark.parametrize(
    ("shape", "dtype", "span"),
    [((3, 4, 64, 32), jnp.float32, 0), ((2, 96, 16), jnp.bfloat16, None), ((2, 288, 1030), jnp.float32, 11)],
)
def test_kernel_equals_twin_on_stacks_and_ragged_tiles(shape, dtype, span):
    rng = np.random.default_rng(1)
    w = (rng.normal(size=shape) * 2.0 ** rng.integers(-20, 0, (*shape[:-2], 1, shape[-1]))).astype(dtype)
    w *= (2.0 ** rng.integers(-20, 20, (*shape[:-2], 1, 1))).astype(dtype)
    result = twin(w, max_exponent_span=span)
    assert_same_bits(kernel(w, max_exponent_span=span), result)
    assert_same_bits(repacked(w, max_exponent_span=span), result)
    assert_same_bits(twin(result, max_exponent_span=span), result)  # Idempotent.
    assert_same_bits(result.astype(jnp.bfloat16).astype(dtype), result)


@pytest.mark.parametrize("qdq", [kernel, twin], ids=["kernel", "twin"])
def test_gradient_passes_straight_through(qdq):
    w, cotangent = columns([7.9, 0.01, -1.3], []), np.arange(64, dtype=np.float32).reshape(32, 2)
    result, pullback = jax.vjp(qdq, w)
    assert_same_bits(result, columns([6, 0, -1.5], []))
    assert_same_bits(pullback(cotangent)[0], cotangent)


@every
@pytest.mark.parametrize(
    ("shape", "dtype", "span", "message"),
    [
        ((48, 32), "float32", None, "multiple of 32"),
        ((32,), "float32", None, "multiple of 32"),
        ((32, 4), "float16", None, "float32 or bfloat16"),
        ((32, 4), "float32", -1, "max_exponent_span"),
    ],
)
def test_bad_arguments_are_refused(qdq, shape, dtype, span, message):
    with pytest.raises(ValueError, match=message):
        qdq(np.zeros(shape, dtype), max_exponent_span=span)


@pytest.mark.parametrize("qdq", [functools.partial(mxfp4_qdq, interpret=True), mxfp4_qdq_reference, repacked])
def test_shards_of_a_matrix_agree_on_its_span(qdq):
    w = hard_blocks(range(-16, 0), np.float32)
    w = np.stack([w, w * 2**-30])
    shards = np.stack(np.split(w, 2, axis=-1))
    qdq = functools.partial(qdq, max_exponent_span=4, reduce_max=lambda x: jax.lax.pmax(x, "shard"))
    result = jax.jit(jax.vmap(qdq, axis_name="shard"))(shards)
    assert_same_bits(np.concatenate(result, axis=-1), twin(w, max_exponent_span=4))
    assert not np.array_equal(result, twin(shards, max_exponent_span=4))


def test_packed_arrays_split_between_blocks_and_columns():
    w = hard_blocks(range(-4, 0), np.float32)
    packed = jax.jit(mxfp4_pack)(w)
    assert 8 * (packed.codes.nbytes + packed.scales.nbytes) == 4.25 * w.size
    shard = packed._replace(codes=packed.codes[16:48, 2:], scales=packed.scales[1:3, 2:])
    assert_same_bits(jax.jit(mxfp4_unpack, static_argnums=1)(shard, w.dtype), twin(w)[32:96, 2:])
