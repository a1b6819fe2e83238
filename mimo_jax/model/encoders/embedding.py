"""Encodes media items (images, video slices, clips) into their tokens' embeddings (report, section 6.2).

Each device encodes one row of items with unsharded weights, whichever device holds their tokens. The
embeddings are then passed round all devices, and each keeps those of its own tokens.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.mesh import partition_spec
from mimo_jax.model.config import MEL_FRAMES_PER_CODE, ModelConfig
from mimo_jax.model.encoders.audio import AudioPatches
from mimo_jax.model.encoders.audio_tokenizer import AudioTokenizer, Frames
from mimo_jax.model.encoders.vision import Patches, Vision
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import ENCODERS, Params
from mimo_jax.shapes import AnyArray

Inputs = Patches | Frames  # With a row for each device.
BY_DEVICE, _BY_TOKEN = partition_spec("devices"), partition_spec("batch", "sequence")


class Round(NamedTuple):
    """The items of a micro-batch that are encoded in one call."""

    inputs: Inputs
    sources: Int[AnyArray, "B T"]  # Each token's place among all the rows' embeddings, or -1.


class Embedded(NamedTuple):
    values: Float[AnyArray, "B T D"]
    mask: Bool[AnyArray, "B T"]  # The tokens that are media.


ROUND_SPECS = Round(BY_DEVICE, _BY_TOKEN)  # type: ignore[arg-type]
EMBEDDED_SPECS = Embedded(partition_spec("batch", "sequence", "width"), _BY_TOKEN)  # type: ignore[arg-type]


def trained_encoder(inputs: Inputs) -> str:
    """The encoder that these embeddings train. No gradient passes through the audio tokenizer's codes."""
    return "vision" if isinstance(inputs, Patches) else "audio"


def encoders_of(params: Params) -> Params:
    return {name: params[name] for name in ENCODERS if name in params}


def init_encoders(model: ModelConfig, key: Array) -> Params:
    execution, params = Execution(kernels="xla"), {}

    def init(name: str, module: Any, *inputs: Any) -> None:
        params[name] = module.init(jax.random.fold_in(key, ENCODERS.index(name)), *inputs)["params"]

    if vision := model.vision:
        zeros = jnp.zeros((1, vision.merge**2), jnp.int32)
        values = jnp.zeros((*zeros.shape, vision.patch_values))
        patches = Patches(values, jnp.stack([zeros] * 2, -1), zeros, zeros, zeros)
        init("vision", Vision(vision, model.width, execution), patches)
    if audio := model.audio:
        shape = (1, MEL_FRAMES_PER_CODE)
        frames = Frames(jnp.zeros((*shape, audio.tokenizer.bands)), Layout.causal(shape))
        init("audio_tokenizer", AudioTokenizer(audio.tokenizer, execution), frames)
        codes = jnp.zeros((1, audio.group, len(audio.tokenizer.codebooks)), jnp.int32)
        init("audio", AudioPatches(audio, model.width, execution), codes, codes[..., 0] == 0)
    return params


def _encode_row(model: ModelConfig, execution: Execution, weights: Params, inputs: Inputs) -> Any:
    if isinstance(inputs, Patches):
        assert model.vision is not None
        return Vision(model.vision, model.width, execution).apply({"params": weights["vision"]}, inputs)
    assert model.audio is not None
    tokenizer = AudioTokenizer(model.audio.tokenizer, execution)
    found: Any = tokenizer.apply({"params": jax.lax.stop_gradient(weights["audio_tokenizer"])}, inputs)
    _, quantised, _ = found
    real = inputs.layout.real[:, ::MEL_FRAMES_PER_CODE]
    patches = AudioPatches(model.audio, model.width, execution)
    return patches.apply({"params": weights["audio"]}, quantised.codes, real)


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode(
    model: ModelConfig, execution: Execution, weights: Params, inputs: Inputs
) -> Float[Array, "B N D"]:
    """Each row's embeddings, on the device that made them. `weights` come from `encoders_of`."""
    run = functools.partial(_encode_row, model, dataclasses.replace(execution, alone=True))
    with jax.named_scope(trained_encoder(inputs)):
        return execution.per_device(run, (PartitionSpec(), BY_DEVICE), BY_DEVICE)(weights, inputs)


def _kept(execution: Execution, embeddings: Float[Array, "1 N D"], sources: Int[Array, "B T"]) -> Array:
    """Picks this device's tokens from all rows. They pass round a ring, so only one is held at a time."""
    devices, (owners, rows) = execution.shards("devices"), jnp.divmod(sources, embeddings.shape[1])

    def pick(parcel: Array, turn: Any) -> Array:
        from_there = owners == (execution.index("devices") - turn) % devices
        return jnp.where(
            from_there[..., None], execution.own(parcel, "width", 1).astype(jnp.float32)[rows], 0
        )

    def step(carry: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], None]:
        parcel = execution.send(carry[0], "devices", lambda device: (device + 1) % devices)
        return (parcel, carry[1] + pick(parcel, turn)), None

    own = pick(embeddings[0], 0)
    if devices == 1:
        return own
    return jax.lax.scan(jax.checkpoint(step), (embeddings[0], own), jnp.arange(1, devices))[0][1]


def _delivered(model: ModelConfig, execution: Execution, weights: Params, round: Round) -> Array:
    keep = execution.per_device(functools.partial(_kept, execution), ROUND_SPECS[:], EMBEDDED_SPECS.values)
    return keep(encode(model, execution, weights, round.inputs), round.sources)


@functools.partial(jax.jit, static_argnums=(0, 1))
def embed_round(model: ModelConfig, execution: Execution, weights: Params, round: Round) -> Embedded:
    """The round's embeddings at their tokens, and zeros elsewhere, so that rounds can be summed."""
    return Embedded(_delivered(model, execution, weights, round), round.sources >= 0)


def round_gradient(
    model: ModelConfig, execution: Execution, weights: Params, round: Round, cotangent: Float[Array, "B T D"]
) -> Params:
    """The gradient of the `trained_encoder`. Its forward pass is rerun, to leave memory for the backbone."""
    name = trained_encoder(round.inputs)
    _, pullback = jax.vjp(
        lambda own: _delivered(model, execution, weights | {name: own}, round), weights[name]
    )
    return pullback(cotangent)[0]
