"""From an `OptimizerConfig` to a whole optimizer: schedule, clipping and frozen leaves."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, get_args, get_origin

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from mimo_jax.errors import at_least, require
from mimo_jax.optim.axes import matrix_mask
from mimo_jax.optim.polar import newton_schulz
from mimo_jax.optim.transforms import muon, muown, negated, select

# The fraction of the peak rate, given the fraction of the steps after warm-up that are done.
_SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: jnp.cos(jnp.pi / 2 * done) ** 2,
}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The `optimizer` keys of a config. The defaults are those of the report's RL run (section 5.1)."""

    name: str = "muown"  # A key of OPTIMIZERS, or a plug-in.
    learning_rate: float = 3e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: int = 0  # In steps.
    weight_decay: float = 0.0  # On the declared matrices only.
    clip: float | None = 1.0  # The largest global gradient norm; 0 or None turns clipping off.
    b1: float = 0.95
    b2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95
    update_scale: float = 0.5
    newton_schulz_steps: int = 10
    newton_schulz_dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        require(self, "name", bool(self.name), f"{', '.join(OPTIMIZERS)} or a plug-in's name")
        for name in ("learning_rate", "weight_decay"):
            require(self, name, 0 <= getattr(self, name) < math.inf, "at least 0")
        for name in ("eps", "update_scale"):
            require(self, name, 0 < getattr(self, name) < math.inf, "above 0")
        for name in ("b1", "b2", "momentum"):
            require(self, name, 0 <= getattr(self, name) < 1, "from 0 to below 1")
        require(self, "clip", 0 <= (self.clip or 0) < math.inf, "above 0, or 0 for no clipping")
        for field in dataclasses.fields(self):
            if get_origin(field.type) is Literal:
                choices = get_args(field.type)
                require(self, field.name, getattr(self, field.name) in choices, " or ".join(choices))
        at_least(self, 0, "warmup")
        at_least(self, 1, "newton_schulz_steps")


# Takes (config, learning rate, axes). The updates of its result are added to the parameters unscaled.
OptimizerBuilder = Callable[[OptimizerConfig, optax.Schedule, PyTree], optax.GradientTransformation]

_orthogonalize = jax.jit(newton_schulz, static_argnums=(1, 2), inline=True)  # Equal shapes share a trace.


def _build_orthogonal(
    optimizer: Callable[..., optax.GradientTransformation],
    config: OptimizerConfig,
    learning_rate: optax.Schedule,
    axes: PyTree,
) -> optax.GradientTransformation:
    return optimizer(
        learning_rate,
        axes=axes,
        momentum=config.momentum,
        update_scale=config.update_scale,
        b1=config.b1,
        b2=config.b2,
        eps=config.eps,
        weight_decay=config.weight_decay,
        orthogonalize=lambda x: _orthogonalize(x, config.newton_schulz_steps, config.newton_schulz_dtype),
    )


def _build_adamw(
    config: OptimizerConfig, learning_rate: optax.Schedule, axes: PyTree
) -> optax.GradientTransformation:
    decay, mask = config.weight_decay, matrix_mask(axes)
    return optax.adamw(learning_rate, config.b1, config.b2, config.eps, weight_decay=decay, mask=mask)


OPTIMIZERS: dict[str, OptimizerBuilder] = {
    "muown": functools.partial(_build_orthogonal, muown),
    "muon": functools.partial(_build_orthogonal, muon),
    "adamw": _build_adamw,
}


def learning_rate_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Maps the number of updates done, out of `steps`, to the learning rate. No update has a rate of zero.

    Update number `warmup` (from 1) is the first at the peak. A decay reaches zero just after the last.
    """
    return functools.partial(_learning_rate, config, steps)


# An update that goes one parameter at a time asks for the rate dozens of times. They share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _learning_rate(config: OptimizerConfig, steps: int, count: ArrayLike) -> Array:
    position = jnp.asarray(count, jnp.float32)
    ramp = jnp.minimum((position + 1) / max(config.warmup, 1), 1)
    done = jnp.clip((position - config.warmup) / max(steps - config.warmup, 1), 0, 1)
    return config.learning_rate * ramp * _SCHEDULES[config.schedule](done)


def build_optimizer(
    builder: OptimizerBuilder, config: OptimizerConfig, steps: int, axes: PyTree, frozen: PyTree
) -> optax.GradientTransformation:
    """Clips the gradient of the leaves that are not frozen, then applies the builder's optimizer to them.

    Args:
        builder: A value of `OPTIMIZERS`, or a plug-in. Where a leaf is frozen, its `axes`, parameters and
            gradients all hold an `optax.MaskedNode`, which tree functions skip.
        config: Passed on to the builder.
        steps: The length of the schedule.
        axes: A tree like the parameters, with a `MatrixAxes` for each hidden matrix and None elsewhere.
        frozen: A tree of bools like the parameters. Frozen leaves get zero updates and hold no state.
    """
    inner = builder(config, learning_rate_schedule(config, steps), select(negated(frozen), axes))
    clip = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
    labels = jax.tree.map(lambda is_frozen: "frozen" if is_frozen else "trained", frozen)
    return optax.partition({"trained": optax.chain(clip, inner), "frozen": optax.set_to_zero()}, labels)
