"""Made-up people and software for the office tasks."""

import random
import tomllib
from collections.abc import Iterable
from importlib import resources
from typing import Any

Json = dict[str, Any]

_PROGRAMS = tomllib.loads(resources.files(__package__).joinpath("programs.toml").read_text())
_FIRST_NAMES = "Ada Bram Chen Dara Emil Farah Goran Hana Imran Jun Kofi Lena"
_LAST_NAMES = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Olive", "Rowan", "Willow")
_NAMES = [f"{first} {last}" for first in _FIRST_NAMES.split() for last in _LAST_NAMES]
MANAGERS = 3


def persons(rng: random.Random, count: int, domain: str) -> list[Json]:
    """Draws people whose email addresses cannot be guessed from their names."""
    named = zip(rng.sample(_NAMES, count), rng.sample(range(10, 100), count), strict=True)
    return [{"name": name, "email": f"{name.split()[1].lower()}{n}@{domain}"} for name, n in named]


def staff(rng: random.Random) -> list[Json]:
    """Draws the staff. The first MANAGERS people each have three direct reports."""
    people = persons(rng, 4 * MANAGERS, "office.example")
    for place, person in enumerate(people[MANAGERS:]):
        person["manager"] = people[place % MANAGERS]["email"]
    return people


def program(name: str, **rows: list[Json]) -> Json:
    operations = [{"name": key, **operation} for key, operation in _PROGRAMS[name]["operations"].items()]
    return {"name": name, **_PROGRAMS[name], "operations": operations} | ({"rows": rows} if rows else {})


def shuffled(rng: random.Random, things: Iterable[Any]) -> list[Any]:
    """Returns a shuffled list, so that an item's position gives nothing away."""
    listed = list(things)
    return rng.sample(listed, len(listed))


def lines(*parts: str) -> str:
    return "\n".join(parts) + "\n"


def call(name: str, /, **arguments: Any) -> Json:
    return {"name": name, "arguments": arguments} if arguments else {"name": name}


def item(text: str, sql: str, equals: Any) -> Json:
    return {"text": text, "sql": sql, "equals": equals}
