"""Chooses the kernels and the tuning for each platform. The model asks through `Execution`.

To add a back end, write a file here that defines a `Backend`, and name it in the platform's line of
`PLATFORMS`.
"""

import dataclasses
import pkgutil

import jax

from mimo_jax.model.backends.interface import Backend

XLA = Backend("xla")  # It has no kernels, so the plain JAX code runs.


@dataclasses.dataclass(frozen=True)
class Platform:
    """A platform's back end, and the sizes that run fastest on it."""

    backend: str | None = None  # "file:NAME" in this folder. Other platforms never import that file.
    bfloat16_as_bits: bool = False  # See `Execution.to_storage`.
    slow_init_compile: bool = False  # Whether the program that draws random weights should go unoptimised.
    page_size: int = 16  # The tokens that one device holds of a cache page.
    row_read: int = 32  # XLA's paged attention reads this many keys at a time for one row,
    tile_read: int = 128  # and this many for a tile of rows that share their pages.
    costly_launches: bool = False  # Whether starting an operation costs more than a small one's work.
    delta_chunk: int = 64  # The tokens in a chunk of the delta rule. Smaller chunks need less arithmetic.
    prefill_chunk: int = 512  # The most tokens of one prompt that are prefilled in one call.
    prefill_tokens: int = 256  # The tokens of all prompts in one call: enough to fill the matrix units.
    row_tile: int | None = None  # Each shard's half of a training row is a multiple of this, if it is set.
    launches_ahead: bool = True  # Whether to queue a micro-batch while one runs. A CPU allocates on launch.
    slow_update_compile: bool = False  # Whether the update should be compiled at a lower optimisation level.
    pads_arrays: bool = False  # Whether an array in a device's memory is padded to whole tiles.
    narrow_inputs: bool = False  # Whether remat="full" keeps a dense bfloat16 layer's input in bfloat16.
    narrow_results: bool = False  # Whether a projection writes bfloat16 at once. XLA would not fuse the cast.


PLATFORMS = {
    "cpu": Platform(
        "cpu:BACKEND",
        bfloat16_as_bits=True,
        slow_init_compile=True,
        delta_chunk=32,
        prefill_chunk=64,
        launches_ahead=False,
    ),
    "gpu": Platform(
        "gpu:BACKEND",
        row_read=512,
        tile_read=512,
        costly_launches=True,
        prefill_tokens=2048,
        narrow_inputs=True,
        narrow_results=True,
    ),
    # A TPU's decode kernel makes one memory transfer for each page, so its pages are large.
    "tpu": Platform(
        "pallas:COMPILED", page_size=128, row_tile=128, slow_update_compile=True, pads_arrays=True
    ),
}


def tuning(platform: str, kernels: str) -> Platform:
    """The platform's entry, changed as the `kernels` setting of `Execution` asks."""
    entry = PLATFORMS.get(platform, Platform())
    if kernels == "xla":
        return dataclasses.replace(entry, backend=None, page_size=Platform.page_size)
    return dataclasses.replace(entry, backend="pallas:INTERPRETED") if kernels == "interpret" else entry


def choose(platform: Platform, dtype: jax.typing.DTypeLike) -> Backend:
    """The platform's back end if it can compute in `dtype` on this machine, and otherwise `XLA`."""
    backend = pkgutil.resolve_name(f"{__name__}.{platform.backend}") if platform.backend else XLA
    return backend if backend.supports(dtype) else XLA
