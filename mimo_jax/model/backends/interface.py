"""The operations for which a back end may supply a kernel."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

Kernel = Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Attention of one block of queries to one block of keys, from which `flash.py` builds whole rows.

    Both functions take (q [B K G T D], k [B K S D], v [B K S V], visible [B T S], causal). `causal` says
    whether `visible` hides every key after the query's own index; None means that it varies between calls.
    """

    name: str  # Whose they are, for a warning.
    attend: Callable[..., Any]  # Returns a `Piece`. It needs no gradient.
    gradients: Callable[..., Any]  # (..., the whole row's output, normalisers, cotangent): of q, k and v.
    queries: int  # The most in a tile,
    keys: int  # of each.
    widest: Callable[[Any], float] = lambda device: math.inf  # The widest head that they take on a device.


@dataclasses.dataclass(frozen=True)
class Backend:
    """A set of kernels. Each is optional: where one is None, the model runs its plain JAX code.

    The comments give a kernel's arguments and the plain code whose result it must match. A kernel works on
    one device's arrays. It must be differentiable, unless it reads a cache or has a `_gradients` partner.
    """

    name: str
    supports: Callable[[Any], bool] = lambda dtype: True  # Whether it can compute in this type, here.

    # `attention.py`. These take (q [B T H D], kv [B S K D], sinks [H], ...) and return [B T H V].
    causal_attention: Kernel = None  # (..., layout, window, past). It returns None to leave a case to XLA.
    window_attention: Kernel = None  # (..., reach, window, before), for a row that is split over devices.
    span_attention: Kernel = None  # (..., spans, narrow), for long or split rows, and for encoders.
    attention_tiles: Tiles | None = None  # For what those leave. They must pass `self_check.py` at first use.

    # `cache/`. These take (q [B K G T D], the stored kv, layer, cursor, v_dim, ...) and return a `Piece`.
    ring_attention: Kernel = None  # (..., window)
    paged_attention: Kernel = None
    flat_caches: bool = False  # Whether they need the second layout of `cache/stored.py`.
    ring_size: Kernel = None  # (tokens): the size of the smallest ring that they can read and holds so many.

    # `matmul.py` and `grouped.py`.
    matmul: Kernel = None  # (a, b, transpose)
    matmul_gradients: Kernel = None  # (a, b, cotangent, transpose)
    grouped_matmul: Kernel = None  # (x, w, sizes), with no padding between the experts' rows.
    grouped_gradients: Kernel = None  # (x, w, sizes, cotangent)
    grouped_rows: Callable[[int], int] = lambda rows: rows  # The number of rows to which `x` is padded.
    dense_as_grouped: bool = False  # Whether dense layers use `grouped_matmul` too, with one group.
    reorder_matrices: Kernel = None  # (matrices, transposed): the sampler's copy, in a faster order.
    skips_zero_rows: bool = False  # Whether products skip rows of zeros, so that padding should be zeroed.
    min_slots: int = 2  # To decode at once. XLA on a CPU multiplies one row ten times slower than two.

    # Operations on single rows.
    rms_norm: Kernel = None  # (x, scale, eps), as in `layers.py`.
    rotate: Kernel = None  # (x, cos, sin, the number of rotating pairs), as in `layers.py`.
    swiglu: Kernel = None  # (gate, up, scales), as in `layers.py`.
    take_rows: Kernel = None  # (table, ids), as in `matmul.py`, which supplies the gradient.
    sum_rows: Kernel = None  # (table, ids), as in `dispatch.py`, which supplies the gradient.
    router_logits: Kernel = None  # (x, w): a float32 product, as in `moe.py`.
    filter_logits: Kernel = None  # (logits, temperature, top_k, top_p), as in `sampling/filters.py`.
    bitmap: Kernel = None  # (probs), as in `sampling/filters.py`.

    # These take the arguments of the functions of the same names in `pallas_kernels`.
    mxfp4_qdq: Kernel = None
    fused_loss: Kernel = None
    fused_loss_gradients: Kernel = None
