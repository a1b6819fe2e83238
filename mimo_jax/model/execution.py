"""How a model is run. None of these settings changes its parameters or what it computes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib

Kernels = Literal["auto", "xla", "interpret"]
Remat = Literal["none", "matmuls", "full"]


@dataclasses.dataclass(frozen=True)
class Execution:
    """Static settings of a compiled program.

    Attributes:
      mesh: The devices; None leaves placement to JAX.
      kernels: "auto" uses the Pallas kernels on TPU and their twins elsewhere, "xla" always uses the
        twins, and "interpret" runs the kernels in Pallas's slow interpreter.
      remat: What the backward pass keeps of each layer: everything ("none"), the outputs of its
        projections ("matmuls"), or only its input ("full").
      unroll: Whether to write out every layer, which makes compile time grow with depth.
    """

    mesh: Mesh | None = None
    kernels: Kernels = "auto"
    remat: Remat = "matmuls"
    unroll: bool = False

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform

    @property
    def pallas(self) -> bool:
        return self.kernels == "interpret" or (self.kernels == "auto" and self.platform == "tpu")

    def shards(self, logical: str) -> int:
        return 1 if self.mesh is None else mesh_lib.shards(self.mesh, logical)

    def constrain(self, x: jax.Array, *logical: str | None) -> jax.Array:
        if self.mesh is None or self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, mesh_lib.sharding(self.mesh, *logical))

    def per_shard(self, function: Callable[[Any, Any], Any], *logical: str | None) -> Callable[..., Any]:
        """`function(split, whole)` run by each device on its own piece of `split`.

        XLA can partition neither a Pallas call nor a sort by expert, so these run this way.
        """
        if self.mesh is None or self.mesh.size == 1:
            return function
        split, whole = mesh_lib.partition_spec(*logical), mesh_lib.partition_spec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(split, whole), out_specs=split, check_vma=False
        )

    def to_storage(self, tree: Any) -> Any:
        """Arrays that are about to be sliced or updated in place; `from_storage` undoes it.

        XLA's CPU back end widens a whole bfloat16 array to float32 to touch any part of it, so there
        such arrays are held as their bits.
        """
        if self.platform != "cpu":
            return tree
        return jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, tree)


def from_storage(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x, tree)
