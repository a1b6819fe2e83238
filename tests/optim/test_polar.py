import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mimo_jax.optim import newton_schulz

orthogonalize = jax.jit(newton_schulz, static_argnames=("steps", "dtype", "coefficients"))

SIMPLE = ((3.4445, -4.7750, 2.0315),)
QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


@pytest.mark.parametrize(
    ("options", "diagonal"),
    [
        ({}, [1, 1]),
        ({"coefficients": SIMPLE}, [1.076811, 0.738409]),
        ({"coefficients": QUINTIC * 2}, [1.022394, 0.990421]),
        ({"coefficients": (*SIMPLE * 8, (2, -1.5, 0.5))}, [1.000109, 1.000456]),
    ],
)
def test_worked_examples(options, diagonal):
    with jax.enable_x64():
        result = orthogonalize(np.diag([3.0, 4.0]), dtype="float64", **options)
    assert_allclose(result, np.diag(diagonal), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 3, 8, 20), (2, 3, 20, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-2)])
def test_each_matrix_of_a_stack_gets_its_polar_factor_at_any_scale(shape, dtype, tolerance):
    scales = np.array([[1e-12, 1e-8, 1e-4], [1, 1e4, 1e8]])[..., None, None]
    matrices = np.random.default_rng(0).normal(size=shape) * scales
    u, _, vt = np.linalg.svd(matrices, full_matrices=False)
    result = orthogonalize(matrices, dtype=dtype)
    assert result.dtype == jnp.float32
    assert_allclose(result, u @ vt, atol=tolerance)
    assert_allclose(np.linalg.svd(result, compute_uv=False), 1, atol=tolerance / 5)


def test_small_singular_values_reach_one_and_zero_stays_zero():
    assert_allclose(orthogonalize(np.diag([1, 1e-3, 0])), np.diag([1, 1, 0]), atol=1e-5)
    assert not orthogonalize(np.zeros((3, 3))).any()


def test_bfloat16_rounding_does_not_diverge():
    # Small matrices average out the least rounding. Without headroom, two of these overflow.
    matrices = np.random.default_rng(0).normal(size=(8000, 2, 2))
    assert np.abs(orthogonalize(matrices, dtype="bfloat16")).max() < 1.02


@pytest.mark.parametrize(("dtype", "marker"), [("float32", "HIGHEST"), ("bfloat16", "xbf16>) -> tensor")])
def test_products_ask_for_the_stated_precision(dtype, marker):
    program = orthogonalize.lower(np.ones((4, 8), np.float32), dtype=dtype).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == 3
    assert all(marker in line and line.endswith("xf32>") for line in products)
