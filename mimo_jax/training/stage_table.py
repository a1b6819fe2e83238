"""Each stage's class, by its name."""

from collections.abc import Callable

from mimo_jax.checkpoint import store
from mimo_jax.training.audio_stage import AudioTokenizerStage
from mimo_jax.training.config import Config
from mimo_jax.training.mopd_stage import Mopd
from mimo_jax.training.rl_stage import Rl
from mimo_jax.training.setup import Setup
from mimo_jax.training.stages import Distill, Draft, Sft, Stage
from mimo_jax.training.text_stages import Midtrain, Omni, Pretrain

STAGES: dict[str, Callable[[Setup], Stage]] = {
    stage.name: stage
    for stage in (AudioTokenizerStage, Pretrain, Omni, Midtrain, Sft, Distill, Draft, Rl, Mopd)
}


def stages_ahead(start: store.Checkpoint | None, config: Config) -> list[str]:
    """Those that a run enters from this checkpoint on."""
    return [name for name in config.stages if name in store.stages_from(start)]
