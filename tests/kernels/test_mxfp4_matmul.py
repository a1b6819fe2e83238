import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from support import kernel_cases, tpu

from pallas_kernels.mxfp4 import PackedMxfp4, mxfp4_pack
from pallas_kernels.mxfp4_matmul import mxfp4_matmul, mxfp4_matmul_reference

kernel = jax.jit(functools.partial(mxfp4_matmul, interpret=True))
twin = jax.jit(mxfp4_matmul_reference)
both = pytest.mark.parametrize("matmul", [kernel, twin], ids=["kernel", "twin"])


def decoded(packed):
    """The weights in float64, by `ml_dtypes`' definitions of E2M1 and E8M0."""
    groups, _, outputs = packed.codes.shape
    codes = np.stack([packed.codes & 15, packed.codes >> 4], axis=2).reshape(groups, -1, outputs)
    scales = packed.scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.repeat(32, axis=1)


def random_weights(rng, groups, inputs, outputs):
    return PackedMxfp4(
        rng.integers(0, 256, (groups, inputs // 2, outputs), np.uint8),
        rng.integers(120, 126, (groups, inputs // 32, outputs), np.uint8),
    )


@both
def test_every_code_at_every_scale_is_exact(matmul):
    packed = random_weights(np.random.default_rng(0), 1, 32, 256)
    packed.codes[0, :8] = np.arange(0x10, 0x100, 0x22)[:, None]
    packed.scales[0, 0] = [2, 2, *range(2, 253), 252, 252, 255]  # All whose weights are normal, and NaN.
    result = matmul(np.eye(32, dtype=np.float32), packed, np.array([32]), 0)
    np.testing.assert_array_equal(result, decoded(packed)[0])


def test_blocks_of_zeros_and_of_subnormals_give_zeros():
    w = np.zeros((1, 32, 256), np.float32)
    w[..., 1::2] = 2.0**-128
    assert not kernel(np.eye(32, dtype=np.float32), jax.jit(mxfp4_pack)(w), np.array([32]), 0).any()


@both
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "groups", "dtype"),
    [(5, 64, 64, 8, "float32"), (200, 96, 800, 4, "bfloat16"), (600, 32, 32, 3, "float32")],
)
def test_random_groups_match_numpy(matmul, rows, inputs, outputs, groups, dtype):
    rng = np.random.default_rng(rows)
    for used in (0, 1, rows // 2, rows - 1, rows, rows):
        sizes = rng.multinomial(used, rng.dirichlet(np.full(groups, 0.4)))
        first = rng.integers(groups + 1)
        matrices = first + np.repeat(np.arange(groups), sizes)
        packed = random_weights(rng, 2 * groups, inputs, outputs)
        packed.scales[~np.isin(np.arange(2 * groups), matrices)] = 255
        x = rng.normal(size=(rows, inputs)).astype(jnp.dtype(dtype))
        x[used:] = np.nan
        expected, w = np.zeros((rows, outputs)), decoded(packed)
        for row, matrix in enumerate(matrices):
            expected[row] = x[row].astype(np.float64) @ w[matrix]
        result = matmul(x, packed, sizes, first)
        assert result.dtype == jnp.float32
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_no_rows():
    packed = random_weights(np.random.default_rng(0), 1, 32, 64)
    assert kernel(np.zeros((0, 32), np.float32), packed, np.array([0]), 0).shape == (0, 64)


@both
@pytest.mark.parametrize(
    ("shape", "dtype", "groups", "message"),
    [
        ((4, 32), "float16", 2, "bfloat16"),
        ((4, 64), "float32", 2, "packed from"),
        ((4, 32), "float32", 3, "1 to 2"),
    ],
)
def test_bad_arguments_are_refused(matmul, shape, dtype, groups, message):
    packed = random_weights(np.random.default_rng(0), 2, 32, 32)
    with pytest.raises(ValueError, match=message):
        matmul(np.zeros(shape, dtype), packed, np.ones(groups, int), 0)


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [(1, 4096, 256, "bfloat16"), (100, 256, 4096, "bfloat16"), (4096, 6144, 2048, "float32")],
    ids=["flash-up-split", "flash-down-split", "pro"],
)
def test_the_compiled_program_reads_the_stack_in_place(rows, inputs, outputs, dtype):
    case = kernel_cases.packed_experts(rows, inputs, outputs, dtype, layers=47)
    text = tpu.compile_for_tpu(case.function, *case.arguments, topology="v6e:2x2").as_text()
    assert text.count('custom_call_target="tpu_custom_call"') == 1
    assert set(re.findall(r"= \(?u8\[\S* ([\w-]+)\(", text)) == {"parameter"}


@pytest.mark.tpu
def test_a_small_stack_is_not_prefetched_whole():
    def second(x, w, packed, sizes):  # The first product gives XLA time to prefetch.
        return mxfp4_matmul(x @ w, packed, sizes, sizes[0])

    x, w = Shape((512, 4096), "bfloat16"), Shape((4096, 4096), "bfloat16")
    packed = jax.eval_shape(mxfp4_pack, Shape((32, 4096, 512), "bfloat16"))
    text = tpu.compile_for_tpu(second, x, w, packed, Shape((4,), jnp.int32), topology="v6e:2x2").as_text()
    assert set(re.findall(r"= \(?u8\[\S* ([\w-]+)\(", text)) == {"parameter"}
