"""`generated:office`: small office tasks whose facts are spread over files and two or three programs."""

import random
from typing import Any

from mimo_jax.envs.general.assignment import INTERFACES
from mimo_jax.envs.general.office import money, people
from mimo_jax.envs.registry import row_head

SCENARIOS = (people.meeting, people.handover, people.expenses, money.invoice, money.reorder, money.refund)
_COUNTS = {"test": 256, "train": 2048}


def office_rows(split: str) -> list[dict[str, Any]]:
    """Generates the rows, cycling through the scenarios and through the interfaces of each."""
    rng, rows = random.Random(f"office {split}"), []
    for number in range(_COUNTS[split]):
        turn, place = divmod(number, len(SCENARIOS))
        scenario, interface = SCENARIOS[place], INTERFACES[turn % len(INTERFACES)]
        row = row_head("general", f"{scenario.__name__}-{split}-{turn}")
        rows.append(row | {"interface": interface} | scenario(rng))
    return rows
