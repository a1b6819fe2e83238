"""Negative checks (report, section 4.2.2): all that a task does not allow to change must stay as it was."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence

from mimo_jax.envs.fields import Fields
from mimo_jax.envs.general.database import Database, SqlError
from mimo_jax.envs.general.programs import blamed_on, checked_sql
from mimo_jax.errors import UserError, suggest

ALLOWANCE_KEYS = ("file", "table", "where", "update", "insert", "delete")


@dataclasses.dataclass(frozen=True)
class Allowance:
    """What may happen to the rows of a table that meet `where`: as they were, or if new, as they are."""

    table: str
    where: str
    update: frozenset[str]  # These columns.
    insert: int  # This many rows.
    delete: bool


def read_allowance(fields: Fields) -> Allowance | str:
    """For a file, its pattern."""
    if fields.one_of("file", "table") == "file":
        return Fields(fields.values, fields.where, ("file",)).get("file", str)
    allowance = Allowance(
        table=fields.get("table", str),
        where=checked_sql(fields.get("where", str, "1"), fields.where),
        update=frozenset(fields.texts("update", ())),
        insert=fields.get("insert", int, 0),
        delete=fields.get("delete", bool, False),
    )
    if not (allowance.update or allowance.insert > 0 or allowance.delete):
        raise UserError(f"{fields.where} allows nothing; give 'update', 'insert' or 'delete'")
    return allowance


def check_allowances(allowances: Sequence[Allowance], database: Database, where: str) -> None:
    with blamed_on(where):
        columns = database.columns()
        database.tables()  # As grading will.
    for allowance in allowances:
        if allowance.table not in columns:
            remedy = suggest(allowance.table, columns) if columns else "the software has no tables"
            raise UserError(f"{where}: may_change names the unknown table {allowance.table!r:.60}; {remedy}")
        for column in sorted(allowance.update - {*columns[allowance.table]}):
            remedy = suggest(column, columns[allowance.table])
            raise UserError(f"{where}: {allowance.table} has no column {column!r:.60}; {remedy}")
        with blamed_on(f"{where}: may_change's 'where' for {allowance.table}"):
            database.table(allowance.table, allowance.where)


def is_bytecode(path: str) -> bool:
    """Running Python leaves it behind. It is dropped before grading, or it could stand in for its source."""
    return fnmatch.fnmatchcase(f"/{path}", "*/__pycache__/*.pyc")


def file_changes(
    before: Mapping[str, bytes], after: Mapping[str, bytes], paths: Collection[str], patterns: Sequence[str]
) -> Iterator[str]:
    """Those to files that are not among the paths and match no pattern."""
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) == after.get(path) or path in paths:
            continue
        if not any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns):
            verb = "made" if path not in before else "changed" if path in after else "deleted"
            yield f"{verb} the file {path!r:.80}"


def row_changes(before: Database, after: Database, allowances: Sequence[Allowance]) -> Iterator[str]:
    """Those that are not allowed."""
    for table in before.columns():
        try:
            yield from _table_changes(table, before, after, [a for a in allowances if a.table == table])
        except SqlError as error:
            yield f"left {table} unreadable: {error}"


def _table_changes(
    table: str, before: Database, after: Database, allowances: Sequence[Allowance]
) -> Iterator[str]:
    old, new = before.table(table), after.table(table)
    if old == new:
        return
    covered = [(a, before.table(table, a.where)) for a in allowances if a.update or a.delete]
    for key, row in old.items():
        if new.get(key) == row:
            continue
        allowed = [allowance for allowance, rows in covered if key in rows]
        if key not in new:
            if not any(allowance.delete for allowance in allowed):
                yield f"deleted a row of {table}: {row!r:.80}"
            continue
        changed = {column for column in row if row[column] != new[key][column]}
        if forbidden := changed.difference(*(allowance.update for allowance in allowed)):
            yield f"changed {', '.join(sorted(forbidden))} in a row of {table}: {row!r:.80}"

    # Each new row takes one place. Narrow allowances go first, so that a wide one is kept for the rest.
    added = [key for key in new if key not in old]
    places = [(after.table(table, a.where).keys() & added, a.insert) for a in allowances if a.insert > 0]
    for rows, most in sorted(places, key=lambda place: len(place[0])):
        taken = set([key for key in added if key in rows][:most])
        added = [key for key in added if key not in taken]
    for key in added:
        yield f"added a row to {table}: {new[key]!r:.80}"
