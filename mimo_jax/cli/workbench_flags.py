"""The flags that set up a workbench. They are spelled as a training config's keys: `--judge.url=…`."""

import contextlib
import dataclasses
import json
import os
import secrets
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mimo_jax
from mimo_jax.cli.flag_kinds import LIST, NUMBER, SWITCH, TEXT, WHOLE, Flags
from mimo_jax.errors import UserError
from mimo_jax.limits import check_sizes

FLAGS: Flags = {
    "env": (TEXT, "An environment, or file.py:name (each row's own built-in one)."),
    "sandbox": (TEXT, "bubblewrap, docker, podman, unsafe_host or file.py:name (bubblewrap)."),
    "judge": (TEXT, "rules, endpoint, local or file.py:name (rules)."),
    "endpoint": (TEXT, "An OpenAI-compatible base URL, for the steps that can use a model."),
    "model": (TEXT, "Its name there. Without --endpoint, a model to load and serve locally."),
    "workers": (WHOLE, "Tasks that are worked on at once (one a core)."),
}
# Their keys are the user's own: `--env.options.KEY=VALUE`.
OPEN_SECTIONS = ("env.options.", "sandbox.variables.", "judge.options.")
_KINDS: dict[type, Callable[..., Any]] = {str: TEXT, int: WHOLE, float: NUMBER, bool: SWITCH, tuple: LIST}
# Each section's config, by its public name, which is loaded only when it is needed.
_SECTIONS = {
    "sandbox": "SandboxConfig",
    "sandbox.limits": "Limits",
    "judge": "JudgeConfig",
    "endpoint": "EndpointConfig",
}
_NAMED_BY_FLAGS = ("sandbox.name", "judge.name", "endpoint.url", "endpoint.model")
_WORDS = {"true": True, "false": False, "none": None}
_KEY_VARIABLE = "MIMO_JAX_LOCAL_KEY"


def section_flags() -> Flags:
    """One for each field of the sections' configs."""
    found: Flags = {}
    for section, config in _SECTIONS.items():
        for name, hint in typing.get_type_hints(getattr(mimo_jax, config)).items():
            kind = typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint
            if define := _KINDS.get(typing.get_origin(kind) or kind):
                found[f"{section}.{name}"] = (define, "")
    return found


def describe_sections() -> list[str]:
    keys = [key.rpartition(".") for key in section_flags() if key not in _NAMED_BY_FLAGS]
    listed = [f"--{name}.KEY: {', '.join(key for own, _, key in keys if own == name)}" for name in _SECTIONS]
    return [*listed, f"{', '.join(f'--{name}KEY' for name in OPEN_SECTIONS)}: keys of your own"]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _WORDS.get(text.lower(), text)


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    inner = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: tuple(x) if isinstance(x, list) else x for key, x in inner.items() if "." not in key}


def _config(section: str, given: Mapping[str, Any], **more: Any) -> Any:
    try:
        config = getattr(mimo_jax, _SECTIONS[section])(**_under(f"{section}.", given) | more)
        check_sizes(config)  # Before a local model is loaded.
        return config
    except UserError as error:  # Its message starts with the name of a field.
        raise UserError(f"--{section}.{error}") from error


@contextlib.contextmanager
def open_workbench(given: dict[str, Any], overrides: Mapping[str, str]) -> Iterator[Any]:
    """Takes its flags out of `given`."""
    own = {name: given.pop(name) for name in (*FLAGS, *section_flags()) if name in given}
    for short, key in zip(("sandbox", "judge", "endpoint", "model"), _NAMED_BY_FLAGS, strict=True):
        own |= {key: own[short]} if short in own else {}
    options, variables, judge_options = (
        {key.removeprefix(prefix): text for key, text in overrides.items() if key.startswith(prefix)}
        for prefix in OPEN_SECTIONS
    )
    sandbox = _config("sandbox", own, limits=_config("sandbox.limits", own), variables=variables)
    judge = _config("judge", own, options={key: _value(text) for key, text in judge_options.items()})
    env_options = {key: _value(text) for key, text in options.items()}
    env, workers = own.get("env"), own.get("workers")
    with (
        _endpoint(own) as model,
        mimo_jax.Workbench(env, env_options, sandbox, judge, model, workers) as bench,
    ):
        yield bench


@contextlib.contextmanager
def _endpoint(given: Mapping[str, Any]) -> Iterator[Any]:
    if not _under("endpoint.", given):
        yield None
    elif "endpoint.model" not in given:
        raise UserError("an endpoint needs --model: the name by which it knows the model")
    elif "endpoint.url" in given:
        yield _config("endpoint", given)
    else:
        config = _config("endpoint", given, url="http://127.0.0.1", key_variable=_KEY_VARIABLE)
        key = os.environ[_KEY_VARIABLE] = secrets.token_hex()  # It keeps the machine's other users out.
        try:
            with mimo_jax.serve(config.model, port=0, api_key=key) as server:
                yield dataclasses.replace(config, url=server.url)
        finally:
            del os.environ[_KEY_VARIABLE]
