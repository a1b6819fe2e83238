"""The Sample Mixer decides which source's group starts next, on which rank, and which groups make a batch."""

from mimo_jax.rollout.mixer.config import MixerConfig
from mimo_jax.rollout.mixer.scheduler import Mixer
from mimo_jax.rollout.mixer.types import Outcome, Ranks, SourceTerms, Taken, Ticket

__all__ = ["Mixer", "MixerConfig", "Outcome", "Ranks", "SourceTerms", "Taken", "Ticket"]
