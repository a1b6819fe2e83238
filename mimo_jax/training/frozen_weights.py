"""Holds a stage's frozen weights in the compute type instead of float32, wherever that loses no bit.

Most published models come in bfloat16. Weights that it cannot hold exactly stay in float32, so that
checkpoints and exports keep the user's own values.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from mimo_jax.model.parameters import Params, Path, in_float32


def exact_in_bfloat16(masters: Params, paths: Collection[Path]) -> frozenset[Path]:
    """Those of the `paths` whose weights bfloat16 holds exactly."""
    leaves = flatten_dict(masters)
    wide = {path: leaves[path] for path in paths if leaves[path].dtype == jnp.float32}
    exact = jax.device_get(_low_halves_are_zero(wide)) if wide else {}
    return frozenset(path for path in paths if exact.get(path, True))


@jax.jit
def _low_halves_are_zero(leaves: dict[Path, Array]) -> dict[Path, Array]:
    # It reads the bits, since XLA may drop a rounding that the same program widens again.
    return {path: jnp.all(x.view(jnp.uint32) & 0xFFFF == 0) for path, x in leaves.items()}


def convert(masters: Params, like: Params) -> None:
    """Gives each leaf its type in `like`, in place, so that only one leaf at a time is held twice."""
    for name, wanted in like.items():
        if isinstance(wanted, dict):
            convert(masters[name], wanted)
        elif masters[name].dtype != wanted.dtype:
            masters[name] = _converter(wanted.dtype, wanted.sharding)(masters[name]).block_until_ready()


@functools.cache
def _converter(dtype: Any, layout: jax.sharding.Sharding) -> Any:
    values = jnp.float32 if dtype == jnp.float32 else jnp.bfloat16  # uint16 means bfloat16's bits.
    return jax.jit(lambda x: in_float32(x).astype(values).view(dtype), out_shardings=layout)
