"""The audio tokenizer (report, section 2): convolutions, causal hybrid attention, and residual quantisation.

Mel frames at 100 Hz become codes at 25 Hz. A clip's codes do not depend on the others in its row.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.attention import Attention, Mix, causal_attention
from mimo_jax.model.config import MEL_FRAMES_PER_CODE, AudioTokenizerConfig
from mimo_jax.model.encoders.stack import GLOBAL, LOCAL, gelu, run_stack
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, Rotation, rotation
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import matmul
from mimo_jax.shapes import AnyArray

_NORM_EPS = 1e-5
_COMMITMENT = 0.25
_STRAY_PULL = 1e-3  # Draws every codeword towards the residuals, so that an unused one comes back into use.
_layer_norm = functools.partial(nn.LayerNorm, _NORM_EPS, use_fast_variance=False)


class Frames(NamedTuple):
    """Clips packed end to end. Each starts on a token's boundary, and the frames in between are padding."""

    mel: Float[AnyArray, "B F bands"]
    layout: Layout


class Quantised(NamedTuple):
    codes: Int[Array, "B T levels"]
    sums: Float[Array, "B T levels D"]  # Of the codewords up to each level.
    loss: Float[Array, "B T"]  # Trains the codebooks, and keeps the features near them.


def quantise(features: Float[Array, "B T D"], codebooks: list[Float[Array, "size D"]]) -> Quantised:
    """At each level, the nearest codeword to the residual r that the levels before have left.

    With d_c = ‖r − c‖², a level's loss is (min d_c + stray pull · mean d_c + commitment · min d_c) / D. The
    first two terms move only the codewords, and the last only the features.
    """
    residual, levels = features, []
    for book in codebooks:
        rows = jax.lax.stop_gradient(residual).reshape(-1, book.shape[1])
        distances = (rows**2).sum(1, keepdims=True) - 2 * matmul(rows, book, True) + (book**2).sum(1)
        codes = distances.argmin(1).reshape(features.shape[:2])
        pull = (distances.min(1) + _STRAY_PULL * distances.mean(1)).reshape(codes.shape)
        residual = residual - jax.lax.stop_gradient(book)[codes]
        loss = (pull + _COMMITMENT * (residual**2).sum(-1)) / book.shape[1]
        levels.append((codes, jax.lax.stop_gradient(features - residual), loss))
    codes, sums, losses = (jnp.stack(each, 2) for each in zip(*levels, strict=True))
    return Quantised(codes, sums, losses.mean(2))


class _Layer(nn.Module):
    config: AudioTokenizerConfig
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], rotation: Rotation, mix: Mix) -> tuple[Array]:
        config, settings = self.config, (self.config.init_std, self.execution)
        attention = Attention(config.attention, config.width, _NORM_EPS, *settings, name="attention")
        x += attention(_layer_norm(name="attention_norm")(x), rotation, mix)[0]
        hidden = Linear(config.ffn_width, *settings, True, name="up")(_layer_norm(name="ffn_norm")(x))
        return (x + Linear(config.width, *settings, True, name="down")(gelu(hidden)),)


class AudioTokenizer(nn.Module):
    config: AudioTokenizerConfig
    execution: Execution

    @nn.compact
    def __call__(self, frames: Frames) -> tuple[Float[Array, "B F/4 D"], Quantised, Array | None]:
        """The features, their codes, and the mel frames [B F/4 levels 4·bands] rebuilt at each level."""
        config, execution, positions = self.config, self.execution, jnp.asarray(frames.layout.positions)
        linear = functools.partial(Linear, init_std=config.init_std, execution=execution, use_bias=True)
        x = gelu(linear(config.width, name="conv1")(_neighbours(jnp.asarray(frames.mel), positions)))
        x = gelu(linear(config.width, name="conv2")(_neighbours(x, positions)[:, ::2]))

        layout = Layout(positions[:, ::2] // 2, frames.layout.reach[:, ::2] // 2)
        blocks = dict.fromkeys((LOCAL, GLOBAL), _Layer(config, execution, parent=None))
        pattern = ((LOCAL, GLOBAL) * config.layers)[: config.layers]

        def mixer(kind: str, depth: Array, layout: Layout) -> Mix:
            window = config.window if kind == LOCAL else None
            return functools.partial(causal_attention, layout=layout, window=window, execution=execution)

        turns = rotation(config.attention, layout.positions)
        x = run_stack(self, blocks, pattern, mixer, x, turns, layout, execution, config.skip_layer - 1)
        x = jnp.where(layout.real[..., None], _layer_norm(name="norm")(x), 0)
        x = linear(config.width, use_bias=False, name="pool")(x.reshape(len(x), -1, 2 * config.width))
        features = _layer_norm(name="pool_norm")(gelu(x))

        init = nn.initializers.normal(config.init_std)
        books = [
            self.param(f"codebook_{n}", init, (size, config.width)) for n, size in enumerate(config.codebooks)
        ]
        quantised = quantise(features, books)
        if not config.decoder_width:
            return features, quantised, None
        straight_through = quantised.sums + (features - jax.lax.stop_gradient(features))[:, :, None]
        hidden = gelu(linear(config.decoder_width, name="decoder_up")(straight_through))
        return features, quantised, linear(MEL_FRAMES_PER_CODE * config.bands, name="decoder_down")(hidden)


def _neighbours(x: Float[Array, "B F D"], positions: Int[Array, "B F"]) -> Float[Array, "B F 3D"]:
    """The frames before, at and after each: a convolution's input. Beyond a clip's ends they are zeros."""

    def shifted(by: int) -> Array:
        theirs = jnp.roll(positions, -by, 1)
        return jnp.where(((theirs == positions + by) & (theirs >= 0))[..., None], jnp.roll(x, -by, 1), 0)

    return jnp.concatenate([shifted(by) for by in (-1, 0, 1)], -1)
