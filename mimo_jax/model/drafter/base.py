"""What the two kinds of drafter have in common."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.block import Block
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter.config import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout


class Drafter(nn.Module):
    """Its embedding is the backbone's, and so is its head unless it has a `vocabulary`."""

    config: DrafterConfig
    backbone: ModelConfig
    execution: Execution = Execution()

    def over_packed_rows(
        self,
        embedded: Float[Array, "B T D"],
        targets: Int[Array, "B N"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Float[Array, "B N block-1 D"]:
        """Training: the hidden states of one draft of each rank, for each of the tokens `targets`.

        `embedded` is as `embed` gives it.
        """
        raise NotImplementedError

    @nn.nowrap
    def _block(self) -> Block:
        model = self.backbone
        return Block(model, self.config.attention(model), model.ffn_width, self.execution)

    @nn.nowrap
    def _declare_vocabulary(self) -> None:
        """`tokens` says which token each row of `head` stands for. It is never trained."""
        if (size := self.config.vocabulary) is not None:
            width = self.backbone.width // self.execution.shards("table_width")
            init = nn.initializers.normal(self.backbone.init_std)
            # Not `param`, whose check of the shape would refuse the sampler's `Strips`.
            self.variable("params", "head", lambda: init(self.make_rng("params"), (size, width)))
            self.param("tokens", lambda _: jnp.arange(size, dtype=jnp.float32))
