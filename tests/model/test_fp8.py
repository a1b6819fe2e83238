import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.drafters import random_drafter
from support.models import MIMO

from mimo_jax.model import fp8
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish

# Every finite E4M3 value that is not negative, from the format's definition.
VALUES = np.array(
    [m / 8 * 2.0**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)]
)[:-1]
quantize, widened = jax.jit(fp8.quantize, static_argnums=1), jax.jit(fp8.widened)


@pytest.mark.parametrize(("largest", "scale"), [(448, 1), (449, 2), (0.875, 2**-9), (0.88, 2**-8)])
def test_weights_round_to_the_nearest_value_under_the_least_scale(largest, scale):
    kernel = np.float32(largest * np.random.default_rng(0).uniform(-1, 1, (16, 16)) ** 5)
    kernel[0, 0] = -largest
    held = quantize(kernel, jnp.bfloat16)
    nearest = VALUES[np.abs(np.abs(kernel)[..., None] / scale - VALUES).argmin(-1)]
    assert float(held[fp8.SCALE]) == scale
    np.testing.assert_array_equal(np.float32(widened(held)["kernel"]), np.sign(kernel) * nearest * scale)


def test_a_program_that_widens_at_once_still_rounds():
    rounded = jax.jit(lambda kernel: fp8.widened(fp8.quantize(kernel, jnp.float32))["kernel"])
    kernel = jnp.array([[448.0, 17.5]])
    assert rounded(kernel).tolist() == [[448, 18]]
    # A CPU rounds in any case.
    lowered = rounded.trace(kernel).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"optimization_barrier.*f8E4M3FN", lowered)


def test_a_matrix_of_zeros_stays_zero():
    assert not np.any(np.asarray(widened(quantize(np.zeros((2, 2), np.float32), jnp.float32))["kernel"]))


def test_publishing_leaves_a_drafters_matrices_one_byte_each():
    masters = random_drafter(DrafterConfig(layers=1, vocabulary=8), MIMO)
    weights = publish.eval_shape(masters, Precision("bfloat16", fp8=True), Execution())
    kernels = [x for path, x in jax.tree.leaves_with_path(weights) if path[-1].key == "kernel"]
    assert [x.dtype for x in kernels] == [jnp.float8_e4m3fn] * 8
    assert jax.eval_shape(fp8.widened, weights) == publish.eval_shape(
        masters, Precision("bfloat16"), Execution()
    )
