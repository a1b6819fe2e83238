"""From a config file and its overrides to a typed `Config`. `ml_collections` goes no further than here."""

import ast
import contextlib
import dataclasses
import inspect
import json
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import ml_collections

from mimo_jax.checkpoint.store import STAGES
from mimo_jax.errors import UserError, suggest
from mimo_jax.model.config import ModelConfig
from mimo_jax.plugins import describe_error, load_module
from mimo_jax.rollout.config import INHERITED
from mimo_jax.training.config import FIRST_RUN, Config

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_WORDS = {"true": True, "false": False, "none": None, "null": None}

ConfigSource: typing.TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | ml_collections.ConfigDict | Config
)


def default_config() -> ml_collections.ConfigDict:
    """Every key at its default, locked against mistyped ones: where a config file starts."""
    config = ml_collections.ConfigDict(_nested(dataclasses.asdict(Config())), type_safe=False).lock()
    options = (config.data.columns, config.env.options, config.judge.options, config.sandbox.variables)
    for names in (*options, config.data.chat_template_kwargs, config.penalties, config.sources, config.then):
        names.unlock()
    return config


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    """Sections that accept any type too, so that `reward` may become a list; `Config` checks types."""
    return {
        key: ml_collections.ConfigDict(_nested(value), type_safe=False) if isinstance(value, dict) else value
        for key, value in values.items()
    }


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
    try:
        return get_config(variant) if variant else get_config()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"config {spec}: {describe_error(error)}") from error


def _check_variant(spec: str, variant: str, get_config: Callable[..., Any]) -> None:
    """A `Literal` annotation lists those that there are."""
    if not (parameters := [*inspect.signature(get_config).parameters.values()]):
        raise UserError(f"{spec}: its get_config() takes no variant; leave out :{variant}")
    kind = parameters[0].annotation
    if typing.get_origin(kind) is Literal and variant not in (known := typing.get_args(kind)):
        names = ", ".join(f"{spec.removesuffix(variant)}{each}" for each in known if each)
        raise UserError(f"{spec}: there is no such variant; choose from {names}")


def read_config(spec: str) -> ml_collections.ConfigDict:
    """The keys of `name[:variant]` of a shipped config, or of `file.py[:variant]`."""
    if not isinstance(config := call_config(spec), ml_collections.ConfigDict | Mapping):
        raise UserError(f"{spec}: get_config() must return a ConfigDict, not {type(config).__name__}")
    return (
        config if isinstance(config, ml_collections.ConfigDict) else ml_collections.ConfigDict(dict(config))
    )


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """A checked config. `overrides` maps dotted keys to values, or to their text as typed after a flag."""
    if isinstance(source, str | os.PathLike):
        source = read_config(os.fspath(source))
    values = _plain(source)
    for key, value in (overrides or {}).items():
        *sections, last = key.split(".")
        section = values
        for name in sections:
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise UserError(f"unknown config key {key}: {name} is a value, and has no keys")
        section[last] = _Typed(value) if isinstance(value, str) else _plain(value)
    config = _convert(_with_inherited(_with_later_runs(values)), Config, "")
    # It is no key: two configs are equal, and are stored alike, however their values were given.
    object.__setattr__(config, "_overridden", overridden_keys(source) | set(overrides or ()))
    return config


def overridden_keys(config: ConfigSource) -> frozenset[str]:
    """Those that flags, or the `overrides` of `load_config`, have set."""
    return vars(config).get("_overridden", frozenset()) if isinstance(config, Config) else frozenset()


def with_newer_fields(architecture: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `model.architecture`, with the default of each field that it is older than."""
    return to_json(_convert(_plain(architecture), ModelConfig, "model.architecture"))


def _with_later_runs(values: dict[str, Any]) -> dict[str, Any]:
    """Each starts from the first run's keys, but with no steps, and from the model that it has made."""
    if not isinstance(later := values.get("then"), dict) or not later:
        return values
    rest = {key: value for key, value in values.items() if key != "then"}
    model = {
        "source": f"run:{FIRST_RUN}",
        "architecture": None,
        "alphabet": "",
        "merges": 0,
        "tokenizer": None,
    }
    idle = {"steps": 0} | {stage: {"steps": 0} for stage in STAGES if stage != "rl"}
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


class _Typed(str):
    """Text from a command line, which the key's type gives a meaning."""


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, ml_collections.ConfigDict | Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse(text: str, kind: Any) -> Any:
    origin, stripped = typing.get_origin(kind), text.strip()
    bracketed = stripped.startswith(("[", "(", "{"))
    if kind is str or origin is Literal or (kind is Any and not bracketed):
        return str(text)
    if origin is dict and not bracketed:
        return dict(item.partition("=")[::2] for item in stripped.split(",") if item)
    if origin is tuple and not bracketed:
        return [_Typed(item) for item in stripped.split(",")]
    for reader in (json.loads, ast.literal_eval, float):
        try:
            return reader(stripped)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            pass
    return _WORDS.get(stripped.lower(), str(text))


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Always `X | None`.
        absent = value is None or (isinstance(value, _Typed) and value.lower() in ("", "none", "null"))
        return None if absent else _convert(value, arguments[0], key)
    if isinstance(value, _Typed):
        value = _parse(value, kind)
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind):
        return _convert_section(value, kind, key)
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} is {value!r}; {suggest(str(value), arguments)}")
        return value
    if origin is dict and isinstance(value, dict):
        return {name: _convert(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(item, arguments[0], key) for item in value)
    return _convert_scalar(value, origin or kind, key)


def _convert_scalar(value: Any, kind: type, key: str) -> Any:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value
    if kind is str and isinstance(value, str):
        return value
    if kind is bool and value in (0, 1):
        return bool(value)
    if number and (kind is float or (kind is int and value % 1 == 0)):
        with contextlib.suppress(OverflowError):
            return kind(value)
    wanted = {str: "text", bool: "true or false", int: "a whole number", float: "a number", tuple: "a list"}
    raise UserError(f"{key} is {value!r}; give {wanted.get(kind, 'names and values, as a=b,c=d')}")


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in typing.get_type_hints(section).items():
        yield from _keys(kind, f"{prefix}{name}.") if dataclasses.is_dataclass(kind) else [prefix + name]


def _convert_section(values: Any, kind: Any, key: str) -> Any:
    kinds, prefix = typing.get_type_hints(kind), f"{key}." if key else ""
    if not isinstance(values, dict):
        raise UserError(f"{key} is a section; set one of its keys, such as {prefix}{next(iter(kinds))}")
    for name in values:
        if name not in kinds:
            # A real key in the wrong section is a likelier meaning than a similar one in this section.
            misplaced = [key for key in _keys(Config) if key.rpartition(".")[2] == name]
            remedy = suggest(prefix + name, [prefix + other for other in kinds])
            if misplaced:
                remedy = f"did you mean {' or '.join(map(repr, misplaced))}?"
            raise UserError(f"unknown config key {prefix}{name}: {remedy}")
    fields = {name: _convert(value, kinds[name], prefix + name) for name, value in values.items()}
    for field in dataclasses.fields(kind):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{prefix}{field.name} is missing; give it a value")
    try:
        return kind(**fields)
    except UserError as error:  # Each section's messages start with the name of a field.
        raise UserError(f"{prefix}{error}") from error


def to_json(config: Config | ModelConfig) -> dict[str, Any]:
    """The config as a workdir stores it. A function given as a reward appears under its name."""

    def name(function: Any) -> str:
        function = getattr(function, "func", function)
        return getattr(function, "__qualname__", type(function).__qualname__)

    return json.loads(json.dumps(_plain(config), default=name))
