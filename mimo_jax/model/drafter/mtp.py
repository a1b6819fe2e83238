"""MTP: drafts one token after another, each by a window layer of its own (report, sections 2 and 6.4).

Depth k, counted from 0, pairs the token at position s with the backbone's last residual at s − k − 1,
and predicts the token at s + 1. Before a context's start that residual is zero. A depth has one
layer, so its keys and values depend on the pair alone: they are cached as soon as the token is fed.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import context
from mimo_jax.model.attention import causal_attention
from mimo_jax.model.block import Block
from mimo_jax.model.cache import KV, Past
from mimo_jax.model.drafter.base import Drafter
from mimo_jax.model.layers import Linear, RMSNorm, rotation
from mimo_jax.model.layout import Layout


class _Depth(nn.Module):
    block: Block

    def setup(self) -> None:
        model = self.block.config
        self.embedding_norm, self.hidden_norm = RMSNorm(model.norm_eps), RMSNorm(model.norm_eps)
        self.fuse = Linear(model.width, model.init_std, self.block.execution)
        self.final_norm = RMSNorm(model.norm_eps)

    def _fused(
        self, embedded: Float[Array, "B T D"], earlier: Float[Array, "B T D"]
    ) -> Float[Array, "B T D"]:
        """u = W·[RMSNorm(embedding); RMSNorm(h)]."""
        embedded = self.block.execution.gather(embedded, "width", -1)
        pair = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(earlier)], axis=-1)
        return self.fuse(pair).astype(jnp.float32)

    def keys_values(self, embedded: Array, earlier: Array, positions: Array) -> KV:
        normed = self.block.attention_norm(self._fused(embedded, earlier))
        return self.block.attention.keys_values(normed, rotation(self.block.heads, positions))

    def __call__(self, embedded: Array, earlier: Array, layout: Layout, past: Past | None) -> Array:
        heads, execution = self.block.heads, self.block.execution
        mix = functools.partial(
            causal_attention, layout=layout, window=heads.window, execution=execution, past=past
        )
        x = execution.own(self._fused(embedded, earlier), "width", -1)
        x, _, _ = self.block(x, rotation(heads, layout.positions), mix)
        return self.final_norm(execution.gather(x, "width", -1))


def _earlier(states: Float[Array, "B S D"], positions: Int[Array, "B T"], depth: int) -> Array:
    """For each of the last T tokens, the state depth + 1 places earlier, or zero before its context."""
    shifted = states[:, -positions.shape[1] - depth - 1 : -depth - 1]
    return jnp.where((positions > depth)[..., None], shifted, 0)


class Mtp(Drafter):
    def setup(self) -> None:
        self.depths = [_Depth(self._block()) for _ in range(self.config.block - 1)]
        self._declare_vocabulary()

    def context(
        self, embedded: Float[Array, "B T D"], states: Float[Array, "B depths+T D"], positions: Array
    ) -> KV:
        """Each depth's keys and values [L B T K D] for new tokens, whose own states are the last T."""
        layers = [
            depth.keys_values(embedded, _earlier(states, positions, k), positions)
            for k, depth in enumerate(self.depths)
        ]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *layers)

    def __call__(
        self, embedded: Float[Array, "B T D"], states: Float[Array, "B depths D"], past: Past
    ) -> Float[Array, "B D"]:
        """The hidden state of the next draft, by depth T − 1, after an anchor and the drafts so far.

        `states` are the backbone's just before the anchor. This depth pairs the last T with the T tokens.
        """
        count, (_, _, cursor) = embedded.shape[1], past
        positions = cursor.lengths[:, None] + jnp.arange(count)
        earlier = jnp.where((positions >= count)[..., None], states[:, -count:], 0)
        layout = Layout(positions, jnp.full(positions.shape, count))
        return self.depths[count - 1](embedded, earlier, layout, past)[:, -1]

    def over_packed_rows(
        self,
        tokens: Int[Array, "B T"],
        embedded: Float[Array, "B T D"],
        targets: Int[Array, "B N"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Float[Array, "B N block-1 D"]:
        """Every depth's prediction of the token after each target."""
        assert not layout.shared, "the states before a token must lie just before it in its row"
        own, count = taps[:, :, -1], len(self.depths)
        before = context.halo(own, count, self.execution)
        states = context.joined(jnp.pad(before, ((0, 0), (count - before.shape[1], 0), (0, 0))), own)
        hidden = [
            depth(embedded, _earlier(states, layout.positions, k), layout, None)
            for k, depth in enumerate(self.depths)
        ]
        return jnp.take_along_axis(jnp.stack(hidden, axis=2), targets[..., None, None], axis=1)
