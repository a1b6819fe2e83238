"""The config keys that name a built-in or the user's own function, and what can be checked of each."""

import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mimo_jax import optim, storage
from mimo_jax.config.root import Config
from mimo_jax.errors import UserError
from mimo_jax.losses.policy import checked_loss
from mimo_jax.plugins import blaming, load_plugin, plugin_file
from mimo_jax.rl import advantages, objectives
from mimo_jax.rl.entropy_control import clip_bounds
from mimo_jax.stages.table import STAGES

_OPTIMIZER = (optim.OPTIMIZERS, ("config", "learning_rate", "axes"))
# For each key: its built-ins, and the arguments that its function is given.
_KEYS: dict[str, tuple[Mapping[str, Any], tuple[str, ...]]] = {
    "advantage": (advantages.ADVANTAGES, ("rewards",)),
    "rollout.filter": (advantages.GROUP_FILTERS, ("rewards",)),
    "loss": (objectives.LOSSES, ("inputs",)),
    "aggregation": (objectives.AGGREGATIONS, ("tokens",)),
    **{stage.key("optimizer.name"): _OPTIMIZER for stage in STAGES.values()},
    "online_draft.optimizer.name": _OPTIMIZER,
}


def plugin_specs(config: Config) -> dict[str, str]:
    return {key: operator.attrgetter(key)(config) for key in _KEYS}


def load_plugins(config: Config) -> dict[str, Callable[..., Any]]:
    """Loads each key's function. A user's loss is traced once on shapes, to find its mistakes early."""
    plugins = {}
    for key, spec in plugin_specs(config).items():
        builtins, arguments = _KEYS[key]
        plugins[key] = plugin = load_plugin(spec, builtins, key)
        if spec in builtins:
            continue
        if not _takes(plugin, arguments):
            raise UserError(f"{key}: {spec} must be a function of ({', '.join(arguments)})")
        if key == "loss":
            _try_loss(plugin, config)
        elif key == "aggregation":
            plugins[key] = functools.partial(_aggregate, plugin)
    return plugins


def _takes(function: Any, arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A compiled function may not tell.
        pass
    return True


def _try_loss(loss: objectives.Loss, config: Config) -> None:
    number, flag, index = (jax.ShapeDtypeStruct((2, 3), dtype) for dtype in (jnp.float32, bool, jnp.int32))
    shapes: Any = (number, number, number, flag, index, index, clip_bounds(0, config.clip), config.ppo)
    shapes += (index, number, number if config.kl_weight else None)
    jax.eval_shape(lambda inputs: checked_loss(loss, inputs), objectives.LossInputs(*shapes))


def _aggregate(aggregation: objectives.Aggregation, tokens: np.ndarray) -> np.ndarray:
    if not len(tokens):
        return np.zeros(tokens.shape)
    with blaming("aggregation raised"):
        weights = np.asarray(aggregation(tokens), float)
    if (
        weights.shape not in (tokens.shape, (len(tokens), 1), (len(tokens),))
        or not np.isfinite(weights).all()
    ):
        raise UserError(
            f"aggregation returned {weights.tolist()}; return a finite weight for each group or each rollout"
        )
    return weights.reshape(len(tokens), -1)


def device_code(config: Config) -> dict[str, str]:
    """By config key, the hashes of the user's files whose functions are compiled into the programs."""
    specs = plugin_specs(config)
    files = {key: plugin_file(specs[key]) for key in specs if key.endswith(("loss", "optimizer.name"))}
    return {key: hashlib.sha256(storage.read_bytes(file)).hexdigest() for key, file in files.items() if file}


def check_device_code(config: Config, leaders: dict[str, str]) -> None:
    """Refuses code that differs from the leader's: the processes would hang, or silently drift apart."""
    for key, digest in device_code(config).items():
        if digest != leaders[key]:
            raise UserError(
                f"{key}: the file of {plugin_specs(config)[key]} differs from process 0's; copy it over"
            )
