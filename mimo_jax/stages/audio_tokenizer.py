"""The stage that trains the audio tokenizer, by reconstruction (report, section 2)."""

import dataclasses
from typing import Any

import numpy as np

from mimo_jax.data.held_rows import DataKeys
from mimo_jax.data.media.items import mel_frames, mel_of
from mimo_jax.data.packing import HeldExamples
from mimo_jax.data.sounds import read_sounds
from mimo_jax.errors import UserError, about, at_least
from mimo_jax.loaded.devices import Score
from mimo_jax.losses.reconstruction import ReconstructionLoss, clip_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import MEL_FRAMES_PER_CODE
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.types import Sample
from mimo_jax.stages.base import Stage
from mimo_jax.stages.feed import Feed, Lengths, Models, Purpose, StepBatch
from mimo_jax.stages.goals import AUDIO_TOKENIZER, Goal, Trained
from mimo_jax.stages.inputs import RunInputs

_ONE_IN = 10  # At most one sound in so many is held out.
_TOKENIZER_ALONE = Trained(
    ("backbone",),
    lambda old: {AUDIO_TOKENIZER: old.backbone[AUDIO_TOKENIZER]},
    lambda old, new: old._replace(backbone=old.backbone | new),
)


@dataclasses.dataclass(frozen=True)
class AudioTokenizerStageConfig:
    steps: int = 0
    sounds: DataKeys = ()
    batch: int = 32  # Stretches of sound in a step.
    length: int = 1000  # The most mel frames in a stretch.
    eval_every: int = 0
    eval_sounds: int = 64
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig("adamw", 3e-4, warmup=100, b1=0.9)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every", "eval_sounds")
        at_least(self, 1, "batch")
        at_least(self, MEL_FRAMES_PER_CODE, "length")


class AudioTokenizer(Stage[AudioTokenizerStageConfig]):
    name, section = "audio_tokenizer", AudioTokenizerStageConfig
    trains_backbone = rounds_experts = False
    fixed_length = aligned_targets = True
    frozen_encoders = ()

    def feed(self, run: RunInputs) -> Feed:
        return SoundFeed(self, run)

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        loss = _loss(backbone)
        (example,) = clip_examples([np.zeros((MEL_FRAMES_PER_CODE, loss.config.bands), np.float32)])
        return Goal(loss, example, _TOKENIZER_ALONE)

    def score(self, backbone: Backbone) -> Score:
        """The reconstruction error of each target at each level of the quantiser."""
        return lambda weights, batch: _loss(backbone).terms(weights, batch)[0]

    def check_inputs(self) -> None:
        if not self.options.sounds:
            raise UserError("audio_tokenizer.sounds is not set; pass --config.audio_tokenizer.sounds=FOLDER")

    def open_data(self, run: RunInputs) -> None:
        audio = run.model.card.config.audio
        if audio is None or not audio.tokenizer.decoder_width:
            raise UserError(
                "audio_tokenizer.steps needs a model.architecture.audio whose tokenizer has a decoder_width;"
                " give it one, or set the steps to 0"
            )
        with about(self.key("sounds")):
            found = dict.fromkeys(sound for source in self.options.sounds for sound in read_sounds(source))
            sounds = [sound for sound in found if mel_frames(sound, audio.tokenizer) >= MEL_FRAMES_PER_CODE]
            if not sounds:
                raise UserError("there is no sound there that is long enough for one frame of codes")
        run.add_stage_data(self.key("sounds"), sounds)


def _loss(backbone: Backbone) -> ReconstructionLoss:
    assert backbone.config.audio is not None
    return ReconstructionLoss(backbone.config.audio.tokenizer, backbone.execution)


class SoundFeed(Feed):
    samples = plays_held_out = False

    def __init__(self, stage: AudioTokenizer, run: RunInputs) -> None:
        super().__init__(run, stage.lengths_at_limits())
        self._options, sounds = stage.options, run.stage_data[stage.key("sounds")]
        assert run.model.card.config.audio is not None
        self._tokenizer = run.model.card.config.audio.tokenizer
        order = np.random.default_rng(0).permutation(len(sounds))
        held_out = min(self._options.eval_sounds, len(sounds) // _ONE_IN)
        self._held_out, self._train = ([sounds[at] for at in own] for own in np.split(order, [held_out]))
        self.scores_held_out = bool(self._held_out)
        codes = self._options.length // MEL_FRAMES_PER_CODE
        self.lengths = Lengths(prompt=1, context=codes, usual=codes)

    @property
    def rows(self) -> dict[str, int]:
        return {"sounds": len(self._train)}

    @property
    def order(self) -> dict[str, list[Any]]:
        return {"sounds": [self.config.seed, self.run.hashes["audio_tokenizer.sounds"], len(self._train)]}

    def batch(self, step: int, models: Models) -> StepBatch:
        rng, length = np.random.default_rng((self.config.seed, Purpose.SOUNDS, step)), self._options.length
        ledger, clips = self.ledgers["sounds"], []
        for _ in range(self._options.batch):
            position, row = ledger.take()
            ledger.close(position)
            clips.append(_random_stretch(mel_of(self._train[row], self._tokenizer), length, rng))
        return StepBatch([HeldExamples(clip_examples(clips))])

    def held_out_metrics(self, samples: list[Sample], models: Models) -> dict[str, float]:
        clips = [mel_of(sound, self._tokenizer)[: self._options.length] for sound in self._held_out]
        errors = models.policy.weighted_score(HeldExamples(clip_examples(clips)))
        by_level = {f"level/{level}/error": float(error) for level, error in enumerate(errors, 1)}
        return {"loss": float(errors.mean()), **by_level}


def _random_stretch(mel: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Even a short sound is shifted, by less than a code's frames, so that its codes vary."""
    small_shift = min(MEL_FRAMES_PER_CODE - 1, len(mel) - MEL_FRAMES_PER_CODE)
    start = rng.integers(max(len(mel) - length, small_shift) + 1)
    return mel[start : start + length]
