"""One pre-norm layer, of the backbone, of a drafter or of an encoder."""

from typing import Any, Generic, TypeVar

import flax.linen as nn
import jax
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.attention import Attention, Mix
from mimo_jax.model.backends import XLA
from mimo_jax.model.cache import KV, Writes
from mimo_jax.model.config import AttentionConfig, DeltaConfig, LayerOwner, MoEConfig
from mimo_jax.model.delta_net import DeltaNet, Recurrence
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import FeedForward, RMSNorm, Rotation
from mimo_jax.model.moe import MixtureOfExperts

Heads = TypeVar("Heads", bound=AttentionConfig | DeltaConfig)


class Block(nn.Module, Generic[Heads]):
    """x += Attention(RMSNorm(x)), then x += FFN(RMSNorm(x)). DeltaNet may replace attention."""

    config: LayerOwner
    heads: Heads
    ffn_config: MoEConfig | int  # Experts, or the width of a dense layer.
    execution: Execution
    ffn_bias: bool = False

    def setup(self) -> None:
        config = self.config
        self.attention_norm, self.ffn_norm = norm_of(config), norm_of(config)
        settings = (config.norm_eps, config.init_std, self.execution)
        self.attention: Any = (
            DeltaNet(self.heads, *settings)
            if isinstance(self.heads, DeltaConfig)
            else Attention(self.heads, config.width, *settings, config.centered_norms)
        )
        self.ffn = (
            MixtureOfExperts(self.ffn_config, config.init_std, self.execution)
            if isinstance(self.ffn_config, MoEConfig)
            else FeedForward(self.ffn_config // self.execution.shards("mlp"), *settings[1:], self.ffn_bias)
        )

    @property
    def _dtype(self) -> Any:
        return self.variables["params"]["attention"]["q"]["kernel"].dtype

    def __call__(
        self,
        x: Float[Array, "B T D"],
        rotation: Rotation | None,
        mix: Mix | Recurrence,
        real: Bool[Array, "B T"] | None = None,
        replay: Int[Array, "B T k"] | None = None,
    ) -> tuple[Float[Array, "B T D"], KV | Writes | None, Int[Array, "B T k"] | None]:
        execution, routes = self.execution, None
        backend = XLA if self.is_initializing() else execution.backend(self._dtype)
        with jax.named_scope("attention"):
            normed = self.attention_norm(execution.gather(x, "width", -1), backend)
            y, kv = self.attention(normed, mix) if rotation is None else self.attention(normed, rotation, mix)
            x += execution.scatter_sum(y, "width", -1)
        with jax.named_scope("ffn"):
            normed = self.ffn_norm(execution.gather(x, "width", -1), backend)
            if isinstance(self.ffn, MixtureOfExperts):
                assert real is not None
                y, routes = self.ffn(normed, real, replay, backend)
            else:
                y = self.ffn(normed)
            return x + execution.scatter_sum(y, "width", -1), kv, routes


def norm_of(config: LayerOwner, name: str | None = None) -> RMSNorm:
    return RMSNorm(config.norm_eps, config.centered_norms, name=name)
