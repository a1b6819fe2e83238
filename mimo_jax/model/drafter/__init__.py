"""Drafters: small models that guess the backbone's next tokens from its hidden states (docs/drafters.md)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mimo_jax.model.backbone import Params
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter.base import Drafter
from mimo_jax.model.drafter.config import DrafterConfig
from mimo_jax.model.drafter.dflash import DFlash
from mimo_jax.model.drafter.mtp import Mtp
from mimo_jax.model.drafter.pointer import Pointer
from mimo_jax.model.drafter.tail import Tail
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout

__all__ = ["DFlash", "Drafter", "DrafterConfig", "Mtp", "Tail", "init_drafter", "make_drafter"]


def make_drafter(config: DrafterConfig, backbone: ModelConfig, execution: Execution) -> Drafter:
    backbone = dataclasses.replace(backbone, norm_eps=config.norm_eps or backbone.norm_eps)
    return {"dflash": DFlash, "mtp": Mtp, "pointer": Pointer}[config.kind](config, backbone, execution)


@functools.partial(jax.jit, static_argnums=(0, 1))
def init_drafter(config: DrafterConfig, backbone: ModelConfig, key: Array) -> Params:
    """Random float32 parameters."""
    embedded, zero = jnp.zeros((1, 1, backbone.width)), jnp.zeros((1, 1), jnp.int32)
    taps = jnp.zeros((1, 1, len(config.tapped(backbone)), backbone.width))
    drafter = make_drafter(config, backbone, Execution(kernels="xla"))
    inputs = (zero, embedded, zero, taps, Layout.causal((1, 1)))
    return drafter.init(key, *inputs, method="over_packed_rows")["params"]
