"""The polar factor of a matrix, by Newton–Schulz iteration."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mimo_jax.optim.spectral import beats_products, through_eigenvalues

# Polar Express (Amsel et al., arXiv 2505.16932). Ten steps take singular values in [0.001, 1] to 1.
POLAR_EXPRESS = (
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.875, -1.25, 0.375),
)

# The usual floor of 1e-7 is too high: in RL, the norm of one matrix's gradient can be that small.
_NORM_FLOOR = 1e-15
# Rounding to 16 bits can push a singular value past the range of the next polynomial, from where it
# diverges. Shrinking the input of every step but the last leaves room for that.
_HEADROOM = 1.02


def newton_schulz(
    matrices: Float[Array, "*stack rows columns"],
    steps: int = 10,
    dtype: DTypeLike = jnp.float32,
    coefficients: Sequence[tuple[float, float, float]] = POLAR_EXPRESS,
) -> Float[Array, "*stack rows columns"]:
    """Approximates UVᵀ for each matrix UΣVᵀ in the last two axes. A zero matrix stays zero.

    X ← X/‖X‖_F, then `steps` times: A = XXᵀ, X ← aX + (bA + cA²)X. For large matrices in float32,
    a CPU evaluates the same polynomial on A's eigenvalues, which is quicker and rounds less.

    Args:
        matrices: Any leading axes are a stack of separate matrices.
        steps: The number of iterations.
        dtype: The type of the matrix products' inputs. Sums and iterates are at least float32.
        coefficients: (a, b, c) for each step. The last triple repeats.

    Returns:
        The polar factors, in the shape and dtype of `matrices`.
    """
    table = np.array(coefficients, np.float64)[np.minimum(np.arange(steps), len(coefficients) - 1)]
    iterate = functools.partial(_through_products, table=table, dtype=dtype)
    if jnp.dtype(dtype) != jnp.float32 or not beats_products(matrices.shape, steps):
        return iterate(matrices)

    def evaluate(_: object, result: Buffer, x: Buffer) -> None:
        np.asarray(result)[...] = through_eigenvalues(np.asarray(x), table, _NORM_FLOOR)

    @jax.custom_jvp
    def on_host(x: Array) -> Array:
        # `pure_callback` would hang on a mesh: it copies `x` on the threads that the devices are holding.
        result = buffer_callback(evaluate, x, vmap_method="expand_dims")(x)
        # The zeros carry over the axes along which `x` varies inside a `shard_map`.
        return jnp.zeros_like(x) + result

    # A callback has no derivative of its own.
    on_host.defjvp(lambda primals, tangents: jax.jvp(iterate, primals, tangents))
    return jax.lax.platform_dependent(matrices, cpu=on_host, default=iterate)


def _through_products(matrices: Array, table: np.ndarray, dtype: DTypeLike) -> Array:
    wide_dtype = jnp.promote_types(dtype, jnp.float32)
    narrow = jnp.dtype(dtype) != wide_dtype
    # By default a TPU or GPU rounds float32 inputs to fewer bits.
    precision = jax.lax.Precision.DEFAULT if narrow else jax.lax.Precision.HIGHEST

    def product(subscripts: str, left: Array, right: Array) -> Array:
        left, right = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=wide_dtype)

    def step(x: Array, abc: Array) -> tuple[Array, None]:
        a, b, c = abc
        gram = product("...ik,...jk->...ij", x, x)
        polynomial = b * gram + c * product("...ik,...kj->...ij", gram, gram)
        return a * x + product("...ik,...kj->...ij", polynomial, x), None

    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).astype(wide_dtype)  # The smaller Gram matrix is cheaper.
    x = x / jnp.maximum(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True), _NORM_FLOOR)
    if narrow:
        table = np.concatenate([table[:-1] / _HEADROOM ** np.array([1, 3, 5]), table[-1:]])
    x, _ = jax.lax.scan(step, x, jnp.asarray(table, wide_dtype))
    return (x.mT if tall else x).astype(matrices.dtype)
