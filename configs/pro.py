"""MiMo-V2.6-Pro under the settings of `flash`, at 32K tokens on 1,024 chips.

    mimo-jax plan --config=pro --topology=v5p:8x8x16

To train, add --config.model.source and --config.data.train (docs/launch.md).
"""

import ml_collections

import mimo_jax


def get_config() -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("flash")
    config.model.architecture = mimo_jax.read_config("models/pro")
    config.mesh.update(fsdp=4, expert=64, context=4)
    config.rollout.mesh.update(data=-1, expert=32, tensor=8)
    config.rollout.slots = 2048
    return config
