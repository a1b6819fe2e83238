"""The audio tokenizer's examples and loss. A target is one frame of codes, and its value the mel frames."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from mimo_jax.data.packing import Batch, Example
from mimo_jax.losses.targets import Stats
from mimo_jax.mesh import partition_spec
from mimo_jax.model.config import MEL_FRAMES_PER_CODE, AudioTokenizerConfig
from mimo_jax.model.encoders.audio_tokenizer import AudioTokenizer, Frames
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import Params


def clip_examples(clips: Sequence[Float[np.ndarray, "frames bands"]]) -> list[Example]:
    """Every frame of codes weighs the same. Mel frames that do not fill one are left out."""
    lengths = [len(clip) // MEL_FRAMES_PER_CODE for clip in clips]

    def example(clip: np.ndarray, length: int) -> Example:
        targets = clip[: length * MEL_FRAMES_PER_CODE].reshape(length, -1)
        values = {"targets": targets, "weights": np.full(length, 1 / sum(lengths), np.float32)}
        return Example(np.zeros(length, np.int32), np.arange(length), values)

    return [example(clip, length) for clip, length in zip(clips, lengths, strict=True) if length]


@dataclasses.dataclass(frozen=True)
class ReconstructionLoss:
    """The mean absolute error of the mel frames that each level gives back, and the codebooks' loss.

    The report gives no loss. Every level is decoded, so that the first few codes serve by themselves.
    """

    config: AudioTokenizerConfig
    execution: Execution

    def terms(self, weights: Params, batch: Batch) -> tuple[Float[Array, "B T levels"], Float[Array, "B T"]]:
        """For a batch whose targets are aligned with its tokens."""
        tokenizer = AudioTokenizer(self.config, dataclasses.replace(self.execution, alone=True))

        def run(weights: Params, targets: Array, layout: Layout) -> tuple[Array, Array]:
            each = MEL_FRAMES_PER_CODE
            positions = (each * layout.positions[..., None] + jnp.arange(each)).reshape(len(targets), -1)
            by_frame = Layout(jnp.maximum(positions, -1), each * jnp.repeat(layout.reach, each, 1))
            frames = Frames(targets.reshape(len(targets), -1, self.config.bands), by_frame)
            found: Any = tokenizer.apply({"params": weights}, frames)
            _, quantised, decoded = found
            return jnp.abs(decoded - targets[:, :, None]).mean(-1), quantised.loss

        rows = partition_spec("batch")
        on_each = self.execution.per_device(run, (PartitionSpec(), rows, rows), rows)
        return on_each(weights["audio_tokenizer"], batch.values["targets"], batch.layout)

    def __call__(self, weights: Params, fixed: None, batch: Batch) -> tuple[Array, Stats]:
        errors, of_codebooks = self.terms(weights, batch)
        error, quantisation = (jnp.sum(batch.values["weights"] * x) for x in (errors.mean(-1), of_codebooks))
        return error + quantisation, {"audio/error": error, "audio/codebook_loss": quantisation}
