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
    """Removes what could give a solution away from the files of each code task.

    Args:
      source: A file, a hub data set, `generated:NAME`, or the rows themselves.
      split: The split to read from a data set or a generator.

    Returns:
      A pair for every row: the cleaned row, and a description of each removed file or folder, by path.

    Raises:
      UserError: If the source cannot be read, or a row's files are not valid.
    """
    return [clean_row(row.values, row.origin) for row in rows_of(source, split)]


def probe_tasks(
    bench: Workbench, source: Source, *, max_turns: int = 20, split: str = "train", limit: int | None = None
) -> Iterator[dict[str, Any]]:
    """Searches each task's own sandbox for leaks, first with scripts and then with a model, if there is one.

    Args:
      bench: The sandboxes and optional model to work with.
      source: A file, a hub data set, `generated:NAME`, or the rows themselves.
      max_turns: The most turns that the model may take on one task.
      split: The split to read from a data set or a generator.
      limit: The most tasks to probe.

    Returns:
      An iterator with a dict for each task, as from `check_tasks`. Its `reasons` are the leaks.

    Raises:
      UserError: If an argument is not valid, the source cannot be read, or the workbench cannot work.
    """
    require_at_least(1, max_turns=max_turns)

    def probed(row: Row) -> dict[str, Any]:
        try:
            return result_of(row, probe(*bench.open_task(row), bench.client, max_turns))
        except Exception as error:
            return result_of(row, [as_reason(error)])

    return bench.each("probe", probed, bench.rows_to_audit(source, split, limit))
