"""Grouped matrix products."""

from typing import Any

import chex
import flax.struct
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shaped
from jaxtyping import Array, Float, Int, UInt16

from mimo_jax.native.calls import call, halves, ints
from mimo_jax.sizes import ceil_div, round_up
from pallas_kernels.mxfp4 import BLOCK_SIZE, PackedMxfp4

_ROWS, _COLUMNS, _STRIPS, _MXFP4 = range(4)  # How a matrix lies in memory.
_STRIP_WIDTH = 32


@flax.struct.dataclass
class Strips:
    """Matrices [*G I O] in the order in which a product reads them, which depends on the processor.

    With few rows, a product's time goes to reading its matrix, and sequential reads are the fastest.
    """

    bits: UInt16[Array, "*G strips size"]
    sides: tuple[int, int] = flax.struct.field(pytree_node=False)

    @property
    def dtype(self) -> Any:
        return jnp.dtype(jnp.bfloat16)


def _strips_shape(inputs: int, outputs: int) -> tuple[int, int]:
    return ceil_div(outputs, _STRIP_WIDTH), round_up(inputs, 2) * _STRIP_WIDTH


def to_strips(matrices: Float[Array, "*G I O"] | Float[Array, "*G O I"], transposed: bool = False) -> Strips:
    *groups, height, width = matrices.shape
    sides = (width, height) if transposed else (height, width)
    result, order = Shaped((*groups, *_strips_shape(*sides)), jnp.uint16), _COLUMNS if transposed else _ROWS
    stack = halves(matrices.reshape(-1, height, width))
    return Strips(call("to_strips", result, *stack, settings=(order, *sides)), sides)


def _result(shape: tuple[int, ...], dtype: Any) -> Shaped:
    assert dtype in (jnp.bfloat16, jnp.float32), dtype
    return Shaped(shape, dtype)


def product(
    x: Float[Array, "R I"],
    matrices: Float[Array, "G I O"] | Float[Array, "G O I"] | Strips | PackedMxfp4,
    sizes: Int[Array, "E"] | None = None,
    first: Int[Array, ""] | int = 0,
    *,
    transposed: bool = False,
    dtype: Any = jnp.bfloat16,
) -> Float[Array, "R O"]:
    """Multiplies the e-th run of `sizes[e]` rows (by default, all) by matrix `first + e`. Others give 0."""
    runs, start = ints([len(x)] if sizes is None else sizes, first)
    order, (inputs, outputs), (data, *scales) = _described(matrices, transposed)
    chex.assert_shape([x, runs, start], [(None, inputs), (None,), ()])
    assert 0 < len(runs) <= len(data)
    result = _result((len(x), outputs), dtype)
    return call("product", result, *halves(x), data, runs, start, *scales, settings=(order,))


def _described(matrices: Any, transposed: bool) -> tuple[int, tuple[int, int], tuple[Array, ...]]:
    """The matrices' memory order, shape and arrays. Only plain matrices can be `transposed`."""
    if isinstance(matrices, Strips):
        chex.assert_shape(matrices.bits, (None, *_strips_shape(*matrices.sides)))
        return _STRIPS, matrices.sides, halves(matrices.bits)
    if isinstance(matrices, PackedMxfp4):
        count, blocks, outputs = matrices.scales.shape
        chex.assert_shape(matrices.codes, (count, blocks * BLOCK_SIZE // 2, outputs))
        chex.assert_type([*matrices], jnp.uint8)
        return _MXFP4, (blocks * BLOCK_SIZE, outputs), matrices
    _, height, width = matrices.shape
    if transposed:
        return _COLUMNS, (width, height), halves(matrices)
    return _ROWS, (height, width), halves(matrices)


def outer_product(
    a: Float[Array, "R I"],
    b: Float[Array, "R O"],
    sizes: Int[Array, "E"] | None = None,
    *,
    dtype: Any = jnp.bfloat16,
) -> Float[Array, "E I O"]:
    """aᵀ·b over each run of rows."""
    (runs,) = ints([len(a)] if sizes is None else sizes)
    chex.assert_shape([a, b, runs], [(None, None), (len(a), None), (None,)])
    return call("outer_product", _result((len(runs), a.shape[1], b.shape[1]), dtype), *halves(a, b), runs)
