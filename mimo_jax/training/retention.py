"""How much a resumed run keeps: forgetting a flag must not delete what the run has stored."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from mimo_jax import progress
from mimo_jax.config.root import Config

_KEYS = ("checkpoint.keep", "checkpoint.keep_every", "log.keep_rollouts")


def _value(config: Config, key: str) -> int | None:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def named_for_later_run(config: Config, name: str, overridden: Collection[str]) -> set[str]:
    """The retention keys of `then.NAME` that an override sets, directly or through the first run."""
    inherited = (key for key in _KEYS if _value(config.later_runs[name], key) == _value(config, key))
    own = {key for key in _KEYS if f"then.{name}.{key}" in overridden}
    return own | set(overridden).intersection(inherited)


def _keeps_all_of(key: str, new: int | None, old: int | None) -> bool:
    if key == "checkpoint.keep_every":
        return not old or bool(new and old % new == 0)
    return new is None or (old is not None and new >= old)


def with_own_retention(config: Config, stored: Mapping[str, Any], named: Collection[str]) -> Config:
    """Keeps the `stored` retention, unless an override has `named` a key or the config asks to keep more.

    A config file cannot ask for less, since it says the same when the flag that overrode it is forgotten.
    """
    for key in _KEYS:
        section, name = key.split(".")
        # A run that is older than a key has kept all that the key limits.
        new, old = _value(config, key), stored[section].get(name)
        asks_for_more = new != _value(Config(), key) and _keeps_all_of(key, new, old)
        if new != old and key not in named and not asks_for_more:
            progress.say(f"Keeping the run's own {key}={old}; --config.{key}={new} would change it.")
            own = dataclasses.replace(getattr(config, section), **{name: old})
            config = dataclasses.replace(config, **{section: own})
    return config
