"""The stage that trains the audio tokenizer, by reconstruction (report, section 2)."""

from typing import Any

import numpy as np

from mimo_jax.data.media.items import mel_of
from mimo_jax.data.packing import HeldExamples
from mimo_jax.losses.reconstruction import clip_examples
from mimo_jax.model.config import MEL_FRAMES_PER_CODE
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.training.batch_shapes import Lengths
from mimo_jax.training.setup import Setup
from mimo_jax.training.stages import Purpose, Stage, Work

_ONE_IN = 10  # Of the sounds, at most, is held out.


class AudioTokenizerStage(Stage):
    name = "audio_tokenizer"
    samples = plays_held_out = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._options, sounds = self.config.audio_tokenizer, setup.sounds
        assert setup.model.card.config.audio is not None
        self._tokenizer = setup.model.card.config.audio.tokenizer
        order = np.random.default_rng(0).permutation(len(sounds))
        held_out = min(self._options.eval_sounds, len(sounds) // _ONE_IN)
        self._held_out, self._train = ([sounds[at] for at in own] for own in np.split(order, [held_out]))
        self.eval_every, self.scores_held_out = self._options.eval_every, bool(self._held_out)
        codes = self._options.length // MEL_FRAMES_PER_CODE
        self.lengths = Lengths(prompt=1, context=codes, usual=codes)

    @property
    def rows(self) -> dict[str, int]:
        return {"sounds": len(self._train)}

    @property
    def order(self) -> dict[str, list[Any]]:
        return {"sounds": [self.config.seed, self.setup.hashes["audio_tokenizer.sounds"], len(self._train)]}

    def work(self, step: int, sampler: GroupSampler) -> Work:
        rng, length = np.random.default_rng((self.config.seed, Purpose.SOUNDS, step)), self._options.length
        ledger, clips = self.ledgers["sounds"], []
        for _ in range(self._options.batch):
            position, row = ledger.take()
            ledger.close(position)
            clips.append(_random_stretch(mel_of(self._train[row], self._tokenizer), length, rng))
        return Work(HeldExamples(clip_examples(clips)))

    def held_out_metrics(self, samples: list[Sample], sampler: GroupSampler) -> dict[str, float]:
        clips = [mel_of(sound, self._tokenizer)[: self._options.length] for sound in self._held_out]
        errors = self.scorer.weighted_sum(HeldExamples(clip_examples(clips)))
        by_level = {f"level/{level}/error": float(error) for level, error in enumerate(errors, 1)}
        return {"loss": float(errors.mean()), **by_level}


def _random_stretch(mel: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Even a short sound is shifted, by less than a code's frames, so that its codes vary."""
    small_shift = min(MEL_FRAMES_PER_CODE - 1, len(mel) - MEL_FRAMES_PER_CODE)
    start = rng.integers(max(len(mel) - length, small_shift) + 1)
    return mel[start : start + length]
