"""Cleans and probes whole task sets (report, section 4.2.6), with clean.py and probe.py for each task."""

from collections.abc import Iterator
from typing import Any

from mimo_jax.data.rows import Row
from mimo_jax.errors import require_at_least
from mimo_jax.tasks.check import as_reason, result_of
from mimo_jax.tasks.clean import clean_row
from mimo_jax.tasks.probe import probe
from mimo_jax.tasks.workbench import Source, Workbench, rows_of


def clean_tasks(source: Source, *, split: str = "train") -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Each row without its leftovers, and what each removed file or folder is. No row is left out."""
    return [clean_row(row.values, row.origin) for row in rows_of(source, split)]


def probe_tasks(
    bench: Workbench, source: Source, *, max_turns: int = 20, split: str = "train", limit: int | None = None
) -> Iterator[dict[str, Any]]:
    """A result for each task, as from `check_tasks`. Its `reasons` are the leaks that were found.

    Scripted routes are tried inside the task's own sandbox; then the workbench's model, if any, searches.
    """
    require_at_least(1, max_turns=max_turns)

    def probed(row: Row) -> dict[str, Any]:
        try:
            return result_of(row, probe(*bench.open_task(row), bench.client, max_turns))
        except Exception as error:
            return result_of(row, [as_reason(error)])

    return bench.each("probe", probed, bench.rows_to_audit(source, split, limit))
