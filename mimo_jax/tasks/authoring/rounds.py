"""Asks a model for a task, and sends each draft back with its faults, a bounded number of times."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.agents.chat import statement_of
from mimo_jax.agents.client import last_json
from mimo_jax.judges.base import Candidate
from mimo_jax.tasks.authoring import prompts
from mimo_jax.tasks.authoring.drafts import Function, Repository, open_draft
from mimo_jax.tasks.check import reward_faults
from mimo_jax.tasks.reasons import LeftOut, fatal
from mimo_jax.tasks.workbench import Workbench


def write_task(
    bench: Workbench,
    identifier: str,
    method: str,
    given: Mapping[str, str],
    shape: Function | Repository,
    rounds: int,
    reruns: int,
) -> dict[str, Any]:
    """Returns a row that passes `tasks check` and whose tests match its statement. Raises LeftOut."""
    client, environment = bench.model("writing a task"), bench.environment("code")
    opening = prompts.opening(method, shape.form, {**given, **shape.material_about(" ".join(given.values()))})

    def tried(reply: str) -> tuple[dict[str, Any], list[str]]:
        try:
            row, tests = shape.row(environment, identifier, _parsed(reply))
            task = open_draft(environment, row)
        except LeftOut as error:
            return {}, [str(error)]
        for times in sorted({1, reruns}):  # Once first, since a draft that never ends is slow to fail.
            if faults := reward_faults(environment, task, times):
                return row, faults
        with fatal():
            criteria = list(prompts.ALIGNMENT.values())
            rulings = bench.reviewer.check(statement_of(task), Candidate(tests), criteria)
        return row, [fault for fault, holds in zip(prompts.ALIGNMENT, rulings, strict=True) if not holds]

    messages = opening
    for _ in range(rounds):
        reply = client.reply(messages)["content"]
        row, faults = tried(reply)
        if not faults:
            return row | {"written_by": client.config.model}
        messages = [*opening, {"role": "assistant", "content": reply}, prompts.repair_request(faults)]
    raise LeftOut(f"draft {rounds} of {rounds}: {'; '.join(faults)}")


def _parsed(reply: str) -> Any:
    try:
        draft = last_json(reply)
    except ValueError as error:
        raise LeftOut(str(error)) from None
    if not isinstance(draft, dict):
        raise LeftOut("the JSON must be an object")
    return draft
