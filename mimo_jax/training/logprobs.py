"""Log-probabilities of chosen tokens, over the vocabulary or over the sampler's candidate sets."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from mimo_jax.data.packing import Candidates, Pairs
from mimo_jax.model.matmul import matmul
from mimo_jax.shapes import ceil_div, round_up

_EXCLUDED = -1e30  # Finite, so that padding, whose set is empty, gives no NaN.
_CHUNK_LOGITS = 1 << 26  # For each row of a batch; beyond it the vocabulary is taken in chunks.


def token_logprobs(
    hidden: Float[Array, "B N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B N"],
    temperature: float = 1.0,
    candidates: Candidates = None,
) -> Float[Array, "B N"]:
    """log π(y) = z_y/T − logsumexp_{v∈S}(z_v/T), where S is the candidate set (report, section 6.4)."""
    if isinstance(candidates, Pairs):
        return jax.vmap(_over_pairs, (0, None, 0, None, 0))(hidden, head, targets, temperature, candidates)
    return _over_vocabulary(hidden, head, targets, temperature, candidates)


def _over_pairs(
    hidden: Float[Array, "N D"], head: Float[Array, "V D"], targets: Array, temperature: float, pairs: Pairs
) -> Float[Array, "N"]:
    """Reads the head's rows for the candidates alone."""
    count = len(targets)
    hidden = hidden.astype(head.dtype).astype(jnp.float32)  # Rounded as the sampler's product rounds it.
    owners = jnp.minimum(pairs.targets, count - 1)
    logits = jnp.sum(hidden[owners] * head.astype(jnp.float32)[pairs.ids], axis=-1) / temperature
    logits = jnp.where(pairs.targets < count, logits, _EXCLUDED)
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(logits), owners, count)
    shifted = logits - peaks[owners]
    mass = jax.ops.segment_sum(jnp.exp(shifted), pairs.targets, count)
    chosen = jax.ops.segment_sum(jnp.where(pairs.ids == targets[owners], shifted, 0), pairs.targets, count)
    return chosen - jnp.log(jnp.where(mass == 0, 1, mass))


def _over_vocabulary(
    hidden: Float[Array, "B N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B N"],
    temperature: float,
    bitmaps: UInt8[Array, "B N bytes"] | None,
) -> Float[Array, "B N"]:
    vocabulary = len(head)
    chunks = ceil_div(targets.shape[1] * vocabulary, _CHUNK_LOGITS)
    size = round_up(ceil_div(vocabulary, chunks), 8)
    head = jnp.pad(head, ((0, chunks * size - vocabulary), (0, 0)))
    if bitmaps is not None:
        bitmaps = jnp.pad(bitmaps, ((0, 0), (0, 0), (0, chunks * size // 8 - bitmaps.shape[-1])))

    def chunk(start: Array, rows: Float[Array, "C D"]) -> tuple[Array, Array]:
        """The logsumexp of these rows' logits, and the target's logit if it is among them."""
        ids = start + jnp.arange(size)
        logits = matmul(hidden.reshape(-1, hidden.shape[-1]), rows, transpose=True) / temperature
        allowed = ids < vocabulary
        if bitmaps is not None:
            bits = jax.lax.dynamic_slice_in_dim(bitmaps, start // 8, size // 8, axis=2)
            allowed = (bits[..., None] >> jnp.arange(8, dtype=jnp.uint8) & 1).reshape(-1, size) > 0
        logits = jnp.where(allowed, logits, _EXCLUDED)
        chosen = jnp.where(ids == targets.reshape(-1, 1), logits, 0).sum(axis=-1)
        return jax.nn.logsumexp(logits, axis=-1), chosen

    if chunks == 1:
        normalizer, chosen = chunk(jnp.int32(0), head)
        return (chosen - normalizer).reshape(targets.shape)
    pieces = (jnp.arange(chunks) * size, head.reshape(chunks, size, -1))
    normalizers, chosen = jax.lax.map(jax.checkpoint(lambda piece: chunk(*piece)), pieces)
    return (chosen.sum(axis=0) - jax.nn.logsumexp(normalizers, axis=0)).reshape(targets.shape)
