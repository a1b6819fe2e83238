"""The back end of NVIDIA GPUs: cuDNN's fused attention, for one tile of `flash.py` at a time.

Only plain calls are used, with or without a causal mask and a bias, which every GPU from the A100 on has.
cuDNN's own packing needs an H100, holds no shared prefix, and takes memory for each context that might come.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mimo_jax.model import softmax
from mimo_jax.model.backends.interface import Backend, Tiles
from mimo_jax.shapes import padded
from mimo_jax.sizes import round_up

_TILE = 2048  # With 16 heads, a smaller tile leaves an H100 waiting for launches. A larger one skips less.
_TOKENS_UNIT, _WIDTH_UNIT = 64, 8
_UNEQUAL_WIDTHS = (192, 128)  # cuDNN has kernels for this pair. Other keys and values get one width.
_HIDDEN = -(2.0**41)  # The bias that JAX gives cuDNN for a mask. A larger one breaks its subtractions.


def _cudnn(
    q: Array, k: Array, v: Array, *saved: Array, bias: Array | None, causal: bool, scale: float
) -> Any:
    """The output and the normalisers, or, given (normalisers, output, cotangent), the three gradients.

    This binds JAX's private primitives. Its public function keeps the backward pass from being given the
    merged output and normalisers, computes a gradient for the bias, and cannot compile for absent devices.
    """
    from jax._src.cudnn import fused_attention_stablehlo as fused  # Here, so that the self-check covers it.

    options: dict[str, Any] = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),  # Whether there is a bias, and a gradient for it.
        "mask_type": fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK,
        "layout": fused.AttentionLayout.BNTH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # JAX 0.10 has none.
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}
    none = jnp.zeros(0, q.dtype)
    operands = (q, k, v, none if bias is None else bias, *[none] * 6)  # No lengths, offsets or page tables.
    if saved:
        return fused._dot_product_attention_bwd_p.bind(*operands, *saved, **options)
    return fused._dot_product_attention_fwd_p.bind(*operands, is_training=True, **options)


def _cheapest(call: Callable[..., Any], visible: Bool[Array, "B T S"], causal: bool | None) -> Any:
    """Runs `call(bias, causal)` in the cheapest way that gives the mask `visible`.

    A bias is slow to read, and a causal mask lets cuDNN skip half of the tile.
    """

    def with_bias(causal: bool) -> Any:
        return call(bias=jnp.where(visible, 0, _HIDDEN).astype(jnp.bfloat16)[:, None], causal=causal)

    if causal is not None:
        return with_bias(causal)
    ways = [(visible.all(), lambda: call(bias=None, causal=False))]
    if visible.shape[1] == visible.shape[2]:
        triangle = jnp.tri(visible.shape[1], dtype=bool)
        ways.append(((visible == triangle).all(), lambda: call(bias=None, causal=True)))
        ways.append(((visible <= triangle).all(), lambda: with_bias(True)))
    fits, branches = zip(*ways, (True, lambda: with_bias(False)), strict=True)
    return jax.lax.switch(jnp.array(fits).argmax(), branches)


def _tile(q: Array, k: Array, v: Array, visible: Array, causal: bool | None, *saved: Array) -> list[Array]:
    """Pads the operands to sizes that cuDNN takes. For a query that sees no key, its results are replaced."""
    widths = (q.shape[-1], v.shape[-1])
    if widths != _UNEQUAL_WIDTHS:
        widths = (round_up(max(widths), _WIDTH_UNIT),) * 2

    def fitted(x: Array, width: int | None = None) -> Array:  # [B K G? tokens ...] → [B heads tokens ...]
        x = padded(jax.lax.collapse(x, 1, -2 if width else -1), 2, _TOKENS_UNIT)
        return padded(x, 3, width) if width else x

    def restored(x: Array, shape: tuple[int, ...]) -> Array:
        return jax.lax.slice(x, [0] * x.ndim, (*x.shape[:2], *shape[2 - x.ndim :])).reshape(shape)

    rows = q.shape[:-1]
    visible = jnp.broadcast_to(visible, (len(q), rows[-1], k.shape[2]))
    sees = visible.any(axis=-1)[:, None, None]
    operands = [fitted(q, widths[0]), fitted(k, widths[0]), fitted(v, widths[1])]
    if saved:
        out, normalizer, cotangent = saved
        operands += [
            fitted(jnp.where(sees, normalizer, 0)),
            fitted(out, widths[1]),
            fitted(cotangent, widths[1]),
        ]
    call = functools.partial(_cudnn, *operands, scale=q.shape[-1] ** -0.5)
    results = _cheapest(call, padded(padded(visible, 1, _TOKENS_UNIT), 2, _TOKENS_UNIT), causal)
    if saved:
        return [restored(grad, x.shape) for grad, x in zip(results, (q, k, v), strict=True)]
    out, normalizer = restored(results[0], (*rows, v.shape[-1])), restored(results[1], rows)
    return [jnp.where(sees[..., None], out, 0), jnp.where(sees, normalizer, softmax.HIDDEN)]


def _attend(q: Array, k: Array, v: Array, visible: Array, causal: bool | None) -> softmax.Piece:
    out, normalizer = _tile(q, k, v, visible, causal)
    return softmax.Piece(normalizer, jnp.ones_like(normalizer), out.astype(jnp.float32))


def _widest(device: Any) -> int:
    return 256 if float(getattr(device, "compute_capability", 0)) >= 9 else 128


BACKEND = Backend(
    "cudnn",
    supports=lambda dtype: dtype == jnp.bfloat16,
    attention_tiles=Tiles("cuDNN's", _attend, _tile, queries=_TILE, keys=_TILE, widest=_widest),
)
