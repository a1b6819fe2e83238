"""The pointer: drafts one token after another, from its vocabulary or by copying one from the context.

It has no attention layers. Its state starts from the backbone's hidden states just before the anchor, and one
small network updates it with each token. One softmax covers the head's rows and the places of the context
(Merity et al., arXiv 1609.07843). A place scores higher if the tokens before it repeat the latest ones. So
the drafter starts out as n-gram lookup, and needs little text to learn the rest.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model import context
from mimo_jax.model.drafter.base import Drafter
from mimo_jax.model.layers import FeedForward, Linear, RMSNorm
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import matmul

MATCHED = 5  # Longer repeats count as this long.


class Places(NamedTuple):
    """The tokens that drafts may copy, in order."""

    tokens: Int[Array, "B S"]
    positions: Int[Array, "B S"]  # Within their contexts.
    embedded: Float[Array, "B S D"]

    def repeats(self, latest: Int[Array, "B N MATCHED"]) -> Int[Array, "B N S"]:
        """How many of the tokens just before each place equal the last of `latest`."""
        length = jnp.int32(0)
        for back in range(MATCHED, 0, -1):
            before = jnp.where(self.positions >= back, jnp.roll(self.tokens, back, axis=1), -1)
            length = jnp.where(before[:, None] == latest[..., -back, None], length + 1, 0)
        return length


class Pointed(NamedTuple):
    """The drafts of each rank for the token after each target."""

    hidden: Float[Array, "B N block-1 D"]  # For the head.
    logits: Float[Array, "B N block-1 S"]  # Of the places,
    tokens: Int[Array, "B N S"]  # which hold these tokens.


class Pointer(Drafter):
    def setup(self) -> None:
        model, execution = self.backbone, self.execution
        std = model.width**-0.5
        self.tap_norms = [RMSNorm(model.norm_eps) for _ in self.config.tapped(model)]
        self.embedding_norm, self.ffn_norm, self.final_norm = (RMSNorm(model.norm_eps) for _ in range(3))
        self.fuse = Linear(model.width, std, execution)
        self.ffn = FeedForward(model.width // execution.shards("mlp"), std, execution)
        self.copy_scale = self.param("copy_scale", nn.initializers.constant(0.5), (model.width,))
        # By the length of a place's repeat. At first each token of it triples the odds.
        self.repeat_bias = self.param("repeat_bias", lambda _: 1.2 * jnp.arange(MATCHED + 1.0) - 2)
        self.repeat_gate = self.param("repeat_gate", nn.initializers.zeros, (model.width, MATCHED + 1))
        self._declare_vocabulary()

    def context(self, taps: Float[Array, "B T taps D"]) -> Float[Array, "B T D"]:
        """The state that drafting starts from, if the next token is the anchor."""
        return jnp.stack([norm(taps[:, :, i]) for i, norm in enumerate(self.tap_norms)]).mean(axis=0)

    def __call__(self, state: Float[Array, "B T D"], embedded: Float[Array, "B T D"]) -> Array:
        """The state after one more token. The head reads it as it is."""
        x = self.fuse(jnp.concatenate([state, self.embedding_norm(embedded)], axis=-1)).astype(jnp.float32)
        return self.final_norm(x + self.execution.sum(self.ffn(self.ffn_norm(x)), "mlp"))

    def point(
        self,
        state: Float[Array, "B N D"],
        latest: Int[Array, "B N MATCHED"],
        places: Places,
        visible: Bool[Array, "B N S"],
    ) -> Float[Array, "B N S"]:
        """The places' logits. `latest` are the tokens that the state has taken in, oldest first."""
        by_length = self.repeat_bias + jnp.dot(state, self.repeat_gate, precision="highest")
        lengths = places.repeats(latest)
        # A sum of selections, since the gradient of a gather would be a slow scatter.
        repeats = sum(jnp.where(lengths == n, by_length[..., n, None], 0) for n in range(MATCHED + 1))
        logits = matmul(state * self.copy_scale, places.embedded.astype(jnp.float32), True) + repeats
        return jnp.where(visible, logits, -jnp.inf)

    def over_packed_rows(
        self,
        tokens: Int[Array, "B T"],
        embedded: Float[Array, "B T D"],
        targets: Int[Array, "B N"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Pointed:
        """Rank k, counted from 0, drafts from an anchor k places before the target."""
        assert not layout.shared, "the tokens before a target must lie just before it in its row"
        window, execution = self.config.window, self.execution
        own = (Places(tokens, layout.positions, execution.gather(embedded, "width", -1)), self.context(taps))
        places, state = context.joined(
            context.halo(own, window + MATCHED + self.config.block, execution), own
        )
        rows, targets = jnp.arange(len(tokens))[:, None], targets + state.shape[1] - tokens.shape[1]
        latest = places.tokens[rows[..., None], targets[..., None] + jnp.arange(1 - MATCHED, 1)]
        hidden, logits = [], []
        for rank in range(self.config.block - 1):
            state = jnp.where(places.positions[..., None] > 0, jnp.roll(state, 1, axis=1), 0)
            state = self(state, places.embedded)
            back = targets[..., None] - rank - jnp.arange(state.shape[1])  # From the anchor.
            reach = jnp.minimum(places.positions[rows, targets] - rank, window)[..., None]
            hidden.append(state[rows, targets])
            logits.append(self.point(hidden[-1], latest, places, (back > 0) & (back <= reach)))
        copied = jnp.broadcast_to(places.tokens[:, None], logits[0].shape)
        return Pointed(jnp.stack(hidden, axis=2), jnp.stack(logits, axis=2), copied)
