"""Lossless speculative sampling (report, section 6.4; Leviathan et al., arXiv 2211.17192).

p is the target's distribution after its filters, and q the one that a draft was really drawn from.
With no drafts, `verify` is plain sampling.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.sampling.filters import draw


def acceptance(
    p: Float[Array, "*B V"], q: Float[Array, "*B V"], drafts: Int[Array, "*B"]
) -> Float[Array, "*B"]:
    """min(1, p(x) / q(x))."""
    p_x, q_x = (jnp.take_along_axis(probs, drafts[..., None], axis=-1)[..., 0] for probs in (p, q))
    return jnp.minimum(1, p_x / q_x)


def residual(p: Float[Array, "*B V"], q: Float[Array, "*B V"]) -> Float[Array, "*B V"]:
    """max(p − q, 0), not normalised; p itself if rounding leaves nothing."""
    excess = jnp.maximum(p - q, 0)
    return jnp.where(excess.sum(axis=-1, keepdims=True) > 0, excess, p)


def verify(
    p: Float[Array, "B K+1 V"],
    q: Float[Array, "B K V"],
    drafts: Int[Array, "B K"],
    accept_uniforms: Float[Array, "B K"],
    draw_uniforms: Float[Array, "B K+1 2"],
) -> tuple[Int[Array, "B K+1"], Int[Array, "B"]]:
    """The tokens to emit and their number: the drafts up to the first rejection, then one more.

    That one comes from the residual, or from p after the last draft if all were accepted.
    """
    rows, depth = jnp.arange(len(p)), drafts.shape[1]
    if depth == 0:
        return draw(p, draw_uniforms), jnp.ones_like(rows)
    accepted = jnp.cumprod(accept_uniforms < acceptance(p[:, :-1], q, drafts), axis=1).sum(axis=1)
    rejected_q = jnp.where((accepted < depth)[:, None], q[rows, jnp.minimum(accepted, depth - 1)], 0)
    last = draw(residual(p[rows, accepted], rejected_q), draw_uniforms[rows, accepted])
    tokens = jnp.where(
        jnp.arange(depth + 1) == accepted[:, None], last[:, None], jnp.pad(drafts, ((0, 0), (0, 1)))
    )
    return tokens, accepted + 1


def truncate(
    tokens: Int[Array, "B T"], counts: Int[Array, "B"], budgets: Int[Array, "B"], stop_tokens: tuple[int, ...]
) -> tuple[Int[Array, "B"], Bool[Array, "B"]]:
    """Cuts each row at its budget or after its first stop token; returns the counts, and which stopped."""
    counts = jnp.minimum(counts, budgets)
    is_stop = jnp.isin(tokens, jnp.array(stop_tokens, jnp.int32))
    stops = is_stop & (jnp.arange(tokens.shape[1]) < counts[:, None])
    stopped = stops.any(axis=1)
    return jnp.where(stopped, stops.argmax(axis=1) + 1, counts), stopped
