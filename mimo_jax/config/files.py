"""From a config file and its overrides to a typed `Config`."""

import dataclasses
import inspect
import os
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import ml_collections
from flax.traverse_util import unflatten_dict

from mimo_jax import sections
from mimo_jax.config.root import FIRST_RUN, Config
from mimo_jax.data.held_rows import HeldRows
from mimo_jax.errors import UserError, suggest
from mimo_jax.plugins import blaming, load_module
from mimo_jax.rollout.config import INHERITED
from mimo_jax.stages.table import STAGES

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

ConfigSource: typing.TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | ml_collections.ConfigDict | Config
)


def default_config() -> ml_collections.ConfigDict:
    """Returns every key at its default, for a config file to start from. A mistyped key is refused."""
    # Any type is accepted, so that `reward` may become a list. `Config` checks the types.
    config = ml_collections.ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()
    options = (config.data.columns, config.env.options, config.judge.options, config.sandbox.variables)
    for names in (*options, config.data.chat_template_kwargs, config.penalties, config.sources, config.then):
        names.unlock()
    return config


def call_config(spec: str, shipped_in: str = "") -> Any:
    """What `get_config` returns for `name[:variant]` of a shipped config, or for `file.py[:variant]`."""
    folder = _SHIPPED / shipped_in
    location, colon, variant = spec.rpartition(":")
    if not colon or variant.endswith(".py"):
        location, variant = spec, ""
    if not location.endswith(".py"):
        if not (folder / f"{location}.py").is_file():
            shipped = (path.stem for path in folder.glob("*.py"))
            raise UserError(
                f"there is no shipped config {location!r}: {suggest(location, shipped)} (or give file.py)"
            )
        location = str(folder / f"{location}.py")
    get_config = getattr(load_module(location), "get_config", None)
    if not callable(get_config):
        raise UserError(f"{location} must define get_config()")
    if variant:
        _check_variant(spec, variant, get_config)
    with blaming(f"config {spec}:"):
        return get_config(variant) if variant else get_config()


def _check_variant(spec: str, variant: str, get_config: Callable[..., Any]) -> None:
    """A `Literal` annotation lists those that there are."""
    if not (parameters := [*inspect.signature(get_config).parameters.values()]):
        raise UserError(f"{spec}: its get_config() takes no variant; leave out :{variant}")
    kind = parameters[0].annotation
    if typing.get_origin(kind) is Literal and variant not in (known := typing.get_args(kind)):
        names = ", ".join(f"{spec.removesuffix(variant)}{each}" for each in known if each)
        raise UserError(f"{spec}: there is no such variant; choose from {names}")


def read_config(spec: str) -> ml_collections.ConfigDict:
    """Reads a config file without checking its values, so that another config can build on it.

    Args:
      spec: `name[:variant]` of a shipped config, or `file.py[:variant]`.

    Returns:
      What the file's `get_config` returns.

    Raises:
      UserError: If there is no such file or variant, or if `get_config` fails.
    """
    if isinstance(config := call_config(spec), ml_collections.ConfigDict):
        return config
    if not isinstance(config, Mapping):
        raise UserError(f"{spec}: get_config() must return a ConfigDict, not {type(config).__name__}")
    return ml_collections.ConfigDict(dict(config))


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a config, applies overrides to it, and checks the result.

    Args:
      source: What `read_config` takes or returns, a nested dict, or a `Config`.
      overrides: Maps dotted keys to values, or to their text as it would follow a flag. A key that
        names data may have the rows themselves, which are copied.

    Returns:
      The frozen, typed config.

    Raises:
      UserError: If a key is unknown, or if a value has the wrong type or is out of range.
    """
    if isinstance(source, str | os.PathLike):
        source = read_config(os.fspath(source))
    values = sections.plain(source)
    for key, value in (overrides or {}).items():
        *path, last = key.split(".")
        section = values
        for name in path:
            replaced = name == "eval" and _replaces_one_set(key, overrides or {})
            if section.get(name) is None or (replaced and not isinstance(section[name], dict)):
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise UserError(f"unknown config key {key}: {name} is a value, and has no keys")
        is_text = isinstance(value, str) and not isinstance(value, HeldRows)
        section[last] = sections.FlagText(value) if is_text else sections.plain(value)
    config = sections.checked(Config, _with_inherited(_with_later_runs(values)))
    # This is not a field, so two configs are equal, and are stored alike, however their values were given.
    object.__setattr__(config, "_overridden", overridden_keys(source) | set(overrides or ()))
    return config


def _replaces_one_set(key: str, overrides: Mapping[str, Any]) -> bool:
    """Whether `key` is `data.eval.NAME`, which takes the place of a config's one held-out set."""
    outer = key.rpartition(".")[0]
    if not f".{outer}".endswith(".data.eval"):
        return False
    if outer in overrides:
        raise UserError(f"{outer} and {key} are both given; name every held-out set, as {outer}.NAME")
    return True


def overridden_keys(config: ConfigSource) -> frozenset[str]:
    """Those that flags, or the `overrides` of `load_config`, have set."""
    return vars(config).get("_overridden", frozenset()) if isinstance(config, Config) else frozenset()


def _with_later_runs(values: dict[str, Any]) -> dict[str, Any]:
    """A run under `then` inherits the first run's keys, except its steps, and starts from its model."""
    if not isinstance(later := values.get("then"), dict) or not later:
        return values
    rest = {key: value for key, value in values.items() if key != "then"}
    model = dict(source=f"run:{FIRST_RUN}", architecture=None, alphabet="", merges=0, tokenizer=None)
    idle = unflatten_dict({stage.key("steps"): 0 for stage in STAGES.values()}, sep=".")
    shared = _merged(rest, idle | {"model": model})
    return rest | {"then": {name: _with_inherited(_merged(shared, own)) for name, own in later.items()}}


def _with_inherited(values: Any) -> Any:
    """Each source starts from the top-level keys. It comes last, so a mistake in those is named there."""
    if not isinstance(values, dict) or not isinstance(sources := values.get("sources"), dict):
        return values
    shared = {key: values[key] for key in INHERITED if key in values}
    if isinstance(rollout := values.get("rollout"), dict) and "staleness" in rollout:
        shared["staleness"] = rollout["staleness"]
    rest = {key: value for key, value in values.items() if key not in ("sources", "then")}
    later = {"then": values["then"]} if "then" in values else {}
    return rest | {"sources": {name: _merged(shared, own) for name, own in sources.items()}} | later


def _merged(shared: Any, own: Any) -> Any:
    if not (isinstance(shared, dict) and isinstance(own, dict)):
        return own
    return shared | {key: _merged(shared.get(key), value) for key, value in own.items()}
