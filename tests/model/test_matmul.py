import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mimo_jax.model.matmul import matmul


def both_passes(product, a, b, cotangent):
    result, pullback = jax.vjp(product, a, b)
    return result, *pullback(cotangent)


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("transpose", [False, True])
def test_bfloat16_products_and_gradients_are_exact_on_small_integers(batch, transpose):
    """Also at the thin shapes for which XLA's CPU back end has other kernels, or none."""
    rng = np.random.default_rng(0)
    cases = []
    for m, k, n in itertools.product((1, 40), (1, 8, 40), (1, 40)):
        shapes = ((m, k), (n, k) if transpose else (k, n), (m, n))
        cases.append([rng.integers(-2, 3, batch + shape).astype(np.float32) for shape in shapes])

    def ours(a, b, cotangent):
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return both_passes(lambda a, b: matmul(a, b, transpose), a, b, cotangent)

    results = jax.device_get(jax.jit(lambda cases: [ours(*case) for case in cases])(cases))
    for (a, b, cotangent), (result, grad_a, grad_b) in zip(cases, results, strict=True):
        right = b.mT if transpose else b
        assert result.dtype == jnp.float32
        np.testing.assert_array_equal(result, a @ right)
        np.testing.assert_array_equal(grad_a.astype(np.float32), cotangent @ right.mT)
        np.testing.assert_array_equal(
            grad_b.astype(np.float32), cotangent.mT @ a if transpose else a.mT @ cotangent
        )
