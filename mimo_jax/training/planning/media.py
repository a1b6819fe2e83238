"""The encoders' inputs at their largest, as shapes and layouts."""

import jax
import numpy as np
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax.data.media.rounds import room_for
from mimo_jax.data.packing import Batch
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.model.encoders.audio_tokenizer import Frames
from mimo_jax.model.encoders.embedding import Embedded, Inputs, Round
from mimo_jax.model.encoders.vision import Patches
from mimo_jax.model.layout import Layout
from mimo_jax.shapes import laid_out
from mimo_jax.sizes import ceil_div
from mimo_jax.training.programs import Programs


def largest_items(programs: Programs) -> dict[str, int]:
    """By encoder, in tokens: the most that its config allows and that a row of the micro-batch holds."""
    found = {}
    if vision := programs.model.vision:
        pixels = max(vision.max_pixels, vision.max_video_pixels)
        found["vision"] = max(pixels // (vision.patch * vision.merge) ** 2, 1)
    if audio := programs.model.audio:
        found["audio"] = ceil_div(audio.tokenizer.segment, audio.frames_per_token)
    return {encoder: min(tokens, programs.shape.tokens) for encoder, tokens in found.items()}


def largest_inputs(programs: Programs, encoder: str, mesh: Mesh) -> Inputs:
    """The shapes of an encoder's largest input: the longest row that a device can be given."""
    tokens, layout = room_for(largest_items(programs)[encoder]), mesh_lib.sharding(mesh, "devices")
    vision, audio = programs.model.vision, programs.model.audio

    def array(*shape: int, dtype: type = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((mesh.size, *shape), dtype, sharding=layout)

    if encoder == "vision":
        assert vision is not None
        n = tokens * vision.merge**2
        values = array(n, vision.patch_values, dtype=np.float32)
        return Patches(values, array(n, 2), array(n), array(n), array(n))
    assert audio is not None
    n = tokens * audio.frames_per_token
    return Frames(array(n, audio.tokenizer.bands, dtype=np.float32), Layout(array(n), array(n)))


def with_media(programs: Programs) -> Batch:
    """The largest batch, with a round for each of `largest_items`, and their embeddings."""
    batch, mesh = programs.largest_batch, programs.mesh
    shape = batch.tokens.shape
    rounds = tuple(
        Round(largest_inputs(programs, name, mesh), batch.tokens) for name in largest_items(programs)
    )
    values = jax.ShapeDtypeStruct((*shape, programs.model.width), np.float32)
    batch = batch._replace(media=rounds, embedded=Embedded(values, jax.ShapeDtypeStruct(shape, np.bool_)))
    return laid_out(batch, batch_shardings(mesh, batch))
