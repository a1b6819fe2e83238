"""What the kinds of drafter have in common."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.block import Block
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter.config import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import matrix_param
from mimo_jax.model.layout import Layout


class Drafter(nn.Module):
    """A drafter uses the backbone's embedding, and also its head unless the config sets a `vocabulary`."""

    config: DrafterConfig
    backbone: ModelConfig
    execution: Execution = Execution()

    def over_packed_rows(
        self,
        tokens: Int[Array, "B T"],
        embedded: Float[Array, "B T D"],
        targets: Int[Array, "B N"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Any:
        """For training: the hidden states [B N block-1 D] of the drafts after each index in `targets`.

        `embedded` holds the rows' token embeddings, from `backbone.embed`. A pointer returns `Pointed`.
        """
        raise NotImplementedError

    @nn.nowrap
    def _block(self) -> Block:
        model = self.backbone
        return Block(model, self.config.attention(model), model.ffn_width, self.execution)

    @nn.nowrap
    def _declare_vocabulary(self) -> None:
        """Declares the drafter's own `head`, and the untrained `tokens`: the token id of each row."""
        if (size := self.config.vocabulary) is not None:
            width = self.backbone.width // self.execution.shards("table_width")
            matrix_param(self, "head", (size, width), self.backbone.init_std)
            self.param("tokens", lambda _: jnp.arange(size, dtype=jnp.float32))
