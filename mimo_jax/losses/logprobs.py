"""Log-probabilities of chosen tokens, over the vocabulary or over the sampler's candidate sets.

The full matrix of logits is never held. The arrays are one device's (docs/kernels/fused_loss.md).
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.data.candidates import Candidates
from mimo_jax.losses.head_walk import Piece, Walk, walked_softmax
from mimo_jax.model.execution import Execution
from pallas_kernels.fused_loss import Softmax

_DEFAULT = Execution()


def token_logprobs(
    hidden: Float[Array, "B N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B N"] | Int[Array, "B N K"],
    temperature: float = 1.0,
    candidates: Candidates | None = None,
    execution: Execution = _DEFAULT,
) -> Float[Array, "B N"] | Float[Array, "B N K"]:
    """log π(y) = z_y/T − logsumexp_{v∈S}(z_v/T), where S is the candidate set (report, section 6.4).

    A position may have K targets, such as a teacher's most likely tokens.
    """
    softmax = softmax_at(Walk(temperature, execution), hidden, head, targets, candidates)
    return softmax.logprobs.reshape(targets.shape)


def head_statistics(
    walk: Walk, hidden: Array, head: Array, targets: Array, candidates: Candidates | None
) -> dict[str, Float[Array, "B N"]]:
    """Statistics of the softmax over the whole vocabulary, from extra forward passes without a gradient.

    They are its entropy, the target's logit before the temperature, and the probability of the candidate set.
    """
    inputs = (walk, *jax.lax.stop_gradient((hidden, head)), targets)
    whole = softmax_at(*inputs, None)
    statistics = {"entropy": whole.entropy, "label_logit": whole.logits[..., 0] * walk.temperature}
    if candidates is not None:
        statistics["top_p_mass"] = jnp.exp(softmax_at(*inputs, candidates).normalizer - whole.normalizer)
    return statistics


@jax.named_scope("loss")
def softmax_at(
    walk: Walk, hidden: Array, head: Array, targets: Array, candidates: Candidates | None
) -> Softmax:
    """The softmax at each target, with leading axes [B N], by the fused kernel or by chunks of the head."""
    rows, length, width = hidden.shape
    pieces = 1 if candidates is None else rows * candidates.ids.shape[1]
    hidden = hidden.astype(head.dtype).reshape(pieces, -1, width)
    ids = targets.reshape(*hidden.shape[:2], -1)
    if candidates is None and (kernel := walk.execution.backend(head.dtype).fused_loss):
        options = {"temperature": walk.temperature, "entropy_gradient": walk.entropy_gradient}
        softmax = jax.tree.map(lambda x: x[None], kernel(hidden[0], head, ids[0], **options))
    else:
        sets = jax.tree.map(lambda x: x.reshape(pieces, *x.shape[2:]), candidates)
        softmax = walked_softmax(walk, head, Piece(hidden, ids, sets))
    return jax.tree.map(lambda x: x.reshape(rows, length, *x.shape[2:]), softmax)
