"""How a model is run. None of these settings changes its parameters or what it computes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax import native
from mimo_jax.model import backends

Kernels = Literal["auto", "xla", "interpret"]
Remat = Literal["none", "matmuls", "full"]
MAX_EXPERT_CAPACITY = 2


@dataclasses.dataclass(frozen=True)
class Execution:
    """Static settings of a compiled program.

    Attributes:
      mesh: The devices; None leaves placement to JAX.
      kernels: "auto" uses the platform's back end (see `backends`): Pallas on a TPU, cuDNN on a GPU, and C++
        on a CPU. "xla" uses plain JAX everywhere, and "interpret" runs the TPU's kernels, slowly, on any.
      remat: What the backward pass keeps of each layer: everything ("none"), the outputs of its
        projections ("matmuls"), or only its input ("full").
      unroll: Whether to write out every layer, which makes compile time grow with depth.
      expert_capacity: The rows of an expert rank's buffers, as a multiple of the mean load.
      alone: Whether each device computes on unsharded weights with no collectives, as the media encoders do.
    """

    mesh: Mesh | None = None
    kernels: Kernels = "auto"
    remat: Remat = "matmuls"
    unroll: bool = False
    expert_capacity: float = 1.25
    alone: bool = False

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform

    @property
    def tuning(self) -> backends.Platform:
        return backends.tuning(self.platform, self.kernels)

    def backend(self, dtype: jax.typing.DTypeLike) -> backends.Backend:
        """The kernels for a model that computes in `dtype`."""
        return backends.choose(self.tuning, dtype)

    @property
    def faster_dtype(self) -> Literal["float32", "bfloat16"]:
        """What the compute type "auto" stands for on these devices."""
        on_cpu = self.platform == "cpu" and self.kernels != "interpret"
        return "float32" if on_cpu and not native.bfloat16_is_faster(self.kernels == "auto") else "bfloat16"

    def shards(self, logical: str) -> int:
        return 1 if self.mesh is None or self.alone else mesh_lib.shards(self.mesh, logical)

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """`function`, run by each device on its own piece of the arguments.

        The model runs this way, since XLA can partition neither a Pallas call nor a sort by expert. The
        methods below are for use inside, and do nothing along an axis that is not split.
        """
        if self.shards("devices") == 1:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _axes(self, logical: str) -> tuple[str, ...]:
        return () if self.mesh is None or self.alone else mesh_lib.splitting_axes(self.mesh, logical)

    def index(self, logical: str) -> Any:
        """The index of this device's shard along a logical axis."""
        return jax.lax.axis_index(axes) if (axes := self._axes(logical)) else 0

    def own(self, x: jax.Array, logical: str, axis: int) -> jax.Array:
        """Slices this device's shard out of a replicated array."""
        size = x.shape[axis] // self.shards(logical)
        return jax.lax.dynamic_slice_in_dim(x, self.index(logical) * size, size, axis % x.ndim)

    def gather(self, x: Any, logical: str, axis: int) -> Any:
        """All-gather: concatenates all devices' shards along `axis`."""
        if not (axes := self._axes(logical)):
            return x
        return jax.tree.map(lambda x: jax.lax.all_gather(x, axes, axis=axis % x.ndim, tiled=True), x)

    def scatter_sum(self, x: jax.Array, logical: str, axis: int) -> jax.Array:
        """Reduce-scatter: this device's shard of the sum over devices."""
        if not (axes := self._axes(logical)):
            return x
        return jax.lax.psum_scatter(x, axes, scatter_dimension=axis % x.ndim, tiled=True)

    def sum(self, x: Any, logical: str) -> Any:
        return jax.lax.psum(x, axes) if (axes := self._axes(logical)) else x

    def max(self, x: Any, logical: str) -> Any:
        return jax.lax.pmax(x, axes) if (axes := self._axes(logical)) else x

    def exchange(self, x: Any, logical: str) -> Any:
        """All-to-all: sends part i of the leading axis to device i, and replaces it with that device's."""
        return jax.lax.all_to_all(x, axes, 0, 0, tiled=True) if (axes := self._axes(logical)) else x

    def send(self, x: Any, logical: str, to: Callable[[int], int]) -> Any:
        """What this device receives when each device i sends to `to(i)`; zeros if nothing comes."""
        count = self.shards(logical)
        pairs = [(i, to(i)) for i in range(count) if 0 <= to(i) < count]
        return jax.lax.ppermute(x, self._axes(logical), pairs)

    def to_storage(self, tree: Any) -> Any:
        """Prepares arrays to be sliced or updated in place. `from_storage` undoes it.

        XLA's CPU back end widens a whole bfloat16 array to float32 to touch any part of it, so there
        such arrays are viewed as uint16.
        """
        if not self.tuning.bfloat16_as_bits:
            return tree
        return jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, tree)


def from_storage(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x, tree)
