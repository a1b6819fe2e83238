"""Matrix products with inputs in the compute type and float32 results, in both passes.

Plain autodiff multiplies a float32 cotangent with the bfloat16 operand in float32, at half the speed.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.execution import Execution
from mimo_jax.model.tracing import traced_once

_XLA = Execution(kernels="xla")


@flax.struct.dataclass
class Adapted:
    """A frozen matrix W + A B, whose factors are trained (see `lora`). It serves where a matrix does."""

    merged: Float[Array, "*G I O"]
    lora_a: Float[Array, "*G I rank"]
    lora_b: Float[Array, "*G rank O"]

    @property
    def dtype(self) -> Any:
        return self.merged.dtype

    def __len__(self) -> int:
        return len(self.merged)

    def product(self, x: Array, multiply: Callable[[Array, Array], Array]) -> Array:
        """`multiply(x, merged)`. The factors' gradients are those of (x A) B, from thin products alone."""
        low_rank = multiply(multiply(jax.lax.stop_gradient(x), self.lora_a), self.lora_b)
        return _including(multiply(x, self.merged), low_rank)


@jax.custom_jvp
def _including(total: Array, term: Array) -> Array:
    """A `total` whose value already has the `term` in it, so that only the term's derivative is needed."""
    return total


_including.defjvp(lambda values, tangents: (values[0], tangents[0] + tangents[1]))


def matmul(
    a: Float[Array, "*B M K"],
    b: Float[Array, "*B K N"] | Float[Array, "*B N K"] | Adapted,
    transpose: bool = False,
    execution: Execution = _XLA,
    rounded: bool = False,
) -> Float[Array, "*B M N"]:
    """`a @ b`, or `a @ b.T`, computed in the type of `b`. With an `execution`, both must be 2-D.

    With `rounded`, XLA writes the result and the gradient of `a` in that type too, after summing in float32.
    It is for callers that round them next, and spares the float32 arrays.
    """
    if isinstance(b, Adapted):
        assert not transpose
        return b.product(a, functools.partial(matmul, execution=execution, rounded=rounded))
    return _matmul(a.astype(b.dtype), b, transpose, execution, rounded)


def precision_for(dtype: jax.typing.DTypeLike) -> jax.lax.Precision | None:
    """Accelerators truncate float32 inputs unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


@traced_once("transpose", "rounded")
def _product(a: Array, b: Array, transpose: bool, rounded: bool = False) -> Array:
    spec = "...mk,...nk->...mn" if transpose else "...mk,...kn->...mn"
    written = b.dtype if rounded else jnp.float32
    result = jnp.einsum(spec, a, b, precision=precision_for(b.dtype), preferred_element_type=written)
    return result.astype(jnp.float32)


def _transposed(x: Array, of_a_product: bool = False) -> Array:
    # XLA's fast CPU kernels take no transposed left operand. The barrier keeps the compiler from
    # folding the transposition back into the product.
    def in_memory(x: Array) -> Array:
        x = jax.lax.optimization_barrier(x) if of_a_product else x
        return jax.lax.optimization_barrier(x.mT.reshape(*x.shape[:-2], -1)).reshape(x.mT.shape)

    return jax.lax.platform_dependent(x, cpu=in_memory, default=jnp.matrix_transpose)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _matmul(a: Array, b: Array, transpose: bool, execution: Execution, rounded: bool) -> Array:
    return _forward(a, b, transpose, execution, rounded)[0]


def _forward(a: Array, b: Array, transpose: bool, execution: Execution, rounded: bool) -> tuple[Array, Any]:
    kernel = execution.backend(b.dtype).matmul
    return kernel(a, b, transpose) if kernel else _product(a, b, transpose, rounded), (a, b)


@traced_once("transpose", "execution", "rounded")
def matmul_gradients(
    a: Array, b: Array, cotangent: Array, transpose: bool, execution: Execution = _XLA, rounded: bool = False
) -> tuple[Array, Array]:
    """The float32 gradients of `matmul(a, b, transpose)` with respect to `a` and `b`."""
    cotangent = cotangent.astype(b.dtype)
    if kernel := execution.backend(b.dtype).matmul_gradients:
        return kernel(a, b, cotangent, transpose)
    left, right = (cotangent, a) if transpose else (a, cotangent)
    if left.size > 2 * right.size:  # Transposing the small operand and the result is cheaper.
        grad_b = _transposed(_product(_transposed(right), left, False), of_a_product=True)
    else:
        grad_b = _product(_transposed(left), right, False)
    return _product(cotangent, b, not transpose, rounded), grad_b


def _backward(
    transpose: bool, execution: Execution, rounded: bool, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    a, b = operands
    grad_a, grad_b = matmul_gradients(a, b, cotangent, transpose, execution, rounded)
    return grad_a.astype(a.dtype), grad_b.astype(b.dtype)


_matmul.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def take_rows(table: Float[Array, "R D"], ids: Int[Array, "*B"], execution: Execution = _XLA) -> Array:
    """`table[ids]`, with the gradient summed in float32. In bfloat16, a frequent row's sum stops growing."""
    kernel = execution.backend(table.dtype).take_rows
    return kernel(table, ids) if kernel else table.at[ids].get(mode="clip")


def _add_rows(execution: Execution, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    table, ids = operands
    total = jnp.zeros(table.shape, jnp.float32).at[ids].add(cotangent.astype(jnp.float32), mode="clip")
    return total.astype(table.dtype), None


take_rows.defvjp(lambda table, ids, execution: (take_rows(table, ids, execution), (table, ids)), _add_rows)
