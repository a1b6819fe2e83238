"""How much a resumed run keeps: forgetting a flag must not delete what the run has stored."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

from mimo_jax import progress
from mimo_jax.config.root import Config

_NAMES = ("checkpoint.keep", "checkpoint.keep_every", "checkpoint.keep_best", "log.keep_rollouts")
_KEYS = {key: operator.attrgetter(key) for key in _NAMES}


def named_for_later_run(config: Config, name: str, overridden: Collection[str]) -> set[str]:
    """The retention keys of `then.NAME` that an override sets, directly or through the first run."""
    inherited = (key for key, value in _KEYS.items() if value(config.later_runs[name]) == value(config))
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
    for key, value in _KEYS.items():
        section, name = key.split(".")
        # A run that is older than a limit has kept all that it limits. One older than a switch takes it.
        new = value(config)
        old = stored[section].get(name, new if isinstance(new, bool) else None)
        asks_for_more = new != value(Config()) and _keeps_all_of(key, new, old)
        if new != old and key not in named and not asks_for_more:
            progress.say(f"Keeping the run's own {key}={old}; --config.{key}={new} would change it.")
            config = config.changed(section, **{name: old})
    return config
