"""The grouped matrix product: rows are sorted by expert, and each is multiplied by its expert's matrix.

A back end's kernel multiplies the rows as they are. XLA's path, which is here, pads each expert's rows to
whole tiles, so that one batched product serves many experts.
"""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.matmul import Adapted, matmul, matmul_gradients
from mimo_jax.model.tracing import traced_once
from mimo_jax.native.products import Strips
from mimo_jax.sizes import ceil_div
from pallas_kernels.mxfp4 import PackedMxfp4, mxfp4_unpack

_COPIED_WEIGHTS = 1 << 25  # The most weights that XLA's path gathers at a time.


@flax.struct.dataclass
class Stack:
    """A view of one layer's `count` matrices within those of all layers, which saves the sampler a copy."""

    matrices: Float[Array, "G I O"] | PackedMxfp4 | Strips
    first: Int[Array, ""]
    count: int = flax.struct.field(pytree_node=False)
    dtype: Any = flax.struct.field(pytree_node=False)  # The compute type.

    @staticmethod
    def of(w: "Matrices", count: int) -> "Stack":
        return w if isinstance(w, Stack) else Stack(w, jnp.int32(0), count, w.dtype)

    def __len__(self) -> int:
        return self.count

    def take(self, experts: Int[Array, "N"]) -> Float[Array, "N I O"]:
        taken = jax.tree.map(lambda x: x.at[self.first + experts].get(mode="clip"), self.matrices)
        return mxfp4_unpack(taken, self.dtype) if isinstance(taken, PackedMxfp4) else from_storage(taken)


Matrices = Float[Array, "E I O"] | Stack


def arrangement(pairs: int, w: Matrices, execution: Execution) -> tuple[int, int]:
    """The tile to which each expert's rows are padded, and the rows that the worst load then needs."""
    experts, backend = len(w), execution.backend(w.dtype)
    if backend.grouped_matmul:
        return 1, backend.grouped_rows(pairs)
    mean = pairs // experts
    # A power of two near a quarter of the mean load; beyond 256 rows, near a sixteenth.
    tile = max(8, min(1 << (mean // 4).bit_length(), 256), min(1 << (mean // 16).bit_length(), 2048))
    return tile, tile * min(pairs, (pairs + experts * (tile - 1)) // tile)


def grouped_matmul(
    x: Float[Array, "R I"], w: Matrices | Adapted, sizes: Int[Array, "E"], tile: int, execution: Execution
) -> Float[Array, "R O"]:
    """Returns the type of `w`. Rows past the last group are undefined, also in the gradient of `x`."""
    if isinstance(w, Adapted):
        return w.product(x, lambda x, w: grouped_matmul(x, w, sizes, tile, execution))
    return _grouped(tile, execution, x.astype(w.dtype), w, sizes)


def _product(tile: int, execution: Execution, x: Array, w: Matrices, sizes: Array) -> Array:
    kernel = execution.backend(w.dtype).grouped_matmul
    return kernel(x, w, sizes) if kernel else _tiled(x, Stack.of(w, len(sizes)), sizes, tile)


def _gradients(tile: int, execution: Execution, operands: Any, cotangent: Array) -> tuple[Array | None, ...]:
    x, w, sizes = operands
    if kernel := execution.backend(w.dtype).grouped_gradients:
        return *kernel(x, w, sizes, cotangent), None
    return *_tiled_gradients(x, w, sizes, tile, cotangent), None


_grouped = jax.custom_vjp(_product, nondiff_argnums=(0, 1))
_grouped.defvjp(
    lambda tile, execution, *operands: (_product(tile, execution, *operands), operands), _gradients
)


def computed_once(indices: Any) -> Any:
    """Keeps XLA's GPU back end from recomputing a gather's indices for each element that it copies."""
    return jax.lax.platform_dependent(indices, cuda=jax.lax.optimization_barrier, default=lambda x: x)


def _over_tiles(
    visit: Callable[[Any, Array, Array], Any], state: Any, sizes: Array, rows: int, tile: int, at_once: int
) -> Any:
    """Folds `visit(state, numbers of tiles, their experts)` over the tiles that hold rows."""
    ends = jnp.cumsum(sizes)

    def step(number: Array, state: Any) -> Any:
        tiles = number * at_once + jnp.arange(at_once)
        experts = jnp.searchsorted(ends, tiles * tile, "right", method="compare_all")
        return visit(state, tiles, computed_once(experts))

    if at_once * tile == rows:
        return step(jnp.int32(0), state)
    return jax.lax.fori_loop(0, ceil_div(ends[-1], at_once * tile), step, state)


def _tiles_at_once(tiles: int, inputs: int, outputs: int) -> int:
    return max(1, min(tiles, _COPIED_WEIGHTS // (inputs * outputs)))


def _read(x: Float[Array, "tiles tile D"], tiles: Int[Array, "N"]) -> Float[Array, "N tile D"]:
    return x if len(x) == len(tiles) else x.at[tiles].get(mode="clip")


def _written(x: Float[Array, "tiles tile D"], tiles: Int[Array, "N"], new: Array) -> Array:
    new = new.astype(x.dtype)
    return new if len(x) == len(tiles) else x.at[tiles].set(new, mode="drop", unique_indices=True)


@traced_once("tile")
def _tiled(x: Array, w: Stack, sizes: Array, tile: int) -> Array:
    tiled, outputs = x.reshape(-1, tile, x.shape[1]), jax.tree.leaves(w.matrices)[0].shape[-1]

    def visit(y: Array, tiles: Array, experts: Array) -> Array:
        return _written(y, tiles, matmul(_read(tiled, tiles), w.take(experts)))

    y = jnp.zeros((len(tiled), tile, outputs), x.dtype)
    at_once = _tiles_at_once(len(tiled), x.shape[1], outputs)
    return _over_tiles(visit, y, sizes, len(x), tile, at_once).reshape(len(x), outputs)


@traced_once("tile")
def _tiled_gradients(x: Array, w: Array, sizes: Array, tile: int, cotangent: Array) -> tuple[Array, Array]:
    """Each gradient has a loop of its own, so that the compiler can drop that of a frozen `w`."""
    tiled, cotangent = (array.reshape(-1, tile, array.shape[1]) for array in (x, cotangent))

    def gradients(tiles: Array, experts: Array) -> tuple[Array, Array]:
        matrices = w.at[experts].get(mode="clip")
        return matmul_gradients(_read(tiled, tiles), matrices, _read(cotangent, tiles), False)

    def write_x(grad: Array, tiles: Array, experts: Array) -> Array:
        return _written(grad, tiles, gradients(tiles, experts)[0])

    def add_w(grad: Array, tiles: Array, experts: Array) -> Array:
        return grad.at[experts].add(gradients(tiles, experts)[1], mode="drop")

    tiling = sizes, len(x), tile, _tiles_at_once(len(tiled), *w.shape[1:])
    grad_x = _over_tiles(write_x, jnp.zeros_like(tiled), *tiling)
    grad_w = _over_tiles(add_w, jnp.zeros(w.shape, jnp.float32), *tiling)
    return grad_x.reshape(x.shape), grad_w.astype(w.dtype)
