"""The audio patch encoder (report, section 2): four frames of codes become one embedding, at 6.25 Hz."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.attention import Mix, two_sided_attention
from mimo_jax.model.block import Block, norm_of
from mimo_jax.model.config import AudioConfig
from mimo_jax.model.encoders.stack import GLOBAL, Projector, run_stack
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import rotation
from mimo_jax.model.matmul import take_rows
from mimo_jax.model.visibility import Spans

_EXPANSION = 4  # Of the projector.


class AudioPatches(nn.Module):
    config: AudioConfig
    width: int  # The backbone's.
    execution: Execution

    @nn.compact
    def __call__(
        self, codes: Int[Array, "B T levels"], real: Bool[Array, "B T"]
    ) -> Float[Array, "B N width"]:
        """A clip's last patch is filled up with its last frame."""
        config, execution, levels = self.config, self.execution, codes.shape[2]
        own = jnp.arange(codes.shape[1])
        codes = jnp.take_along_axis(codes, jax.lax.cummax(jnp.where(real, own, 0), 1)[..., None], 1)
        shape = (levels, config.vocab_size, config.width)
        tables = self.param("tables", nn.initializers.normal(config.init_std), shape)
        rows = codes + config.vocab_size * jnp.arange(levels)
        x = take_rows(tables.reshape(-1, config.width), rows).astype(jnp.float32).sum(2)

        def mixer(kind: str, depth: Array, patches: Spans) -> Mix:
            radius = config.group - 1
            return functools.partial(
                two_sided_attention, contexts=patches, radius=radius, execution=execution
            )

        first = jnp.broadcast_to(own - own % config.group, real.shape)
        blocks = {GLOBAL: Block(config, config.attention, config.ffn_width, execution, parent=None)}
        layout = (rotation(config.attention, own - first), Spans(first, first + config.group - 1))
        x = run_stack(self, blocks, (GLOBAL,) * config.layers, mixer, x, *layout, execution)
        sizes = (config.group, _EXPANSION * config.group * config.width, self.width)
        return Projector(*sizes, config.init_std, execution, name="projector")(norm_of(config, "norm")(x))
