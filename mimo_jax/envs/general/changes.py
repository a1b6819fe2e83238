"""Negative checks (report, section 4.2.2): finds changes to files and rows that a task does not allow."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence

from mimo_jax.envs.fields import Fields
from mimo_jax.envs.general.database import Database, SqlError, blamed_on, checked_sql
from mimo_jax.errors import UserError, suggest

ALLOWANCE_KEYS = ("file", "table", "where", "update", "insert", "delete")


@dataclasses.dataclass(frozen=True)
class Allowance:
    """The changes allowed to rows that meet `where`: before the episode, or after it for new rows."""

    table: str
    where: str
    update: frozenset[str]  # The columns that may change.
    insert: int  # The most rows that may be added.
    delete: bool


def read_allowance(fields: Fields) -> Allowance | str:
    """Reads one entry of `may_change`. An entry about files gives their glob pattern."""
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
        database.tables()  # Grading reads every table, so that must work.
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
    """Running Python leaves bytecode behind. Grading drops it, or it could replace its source."""
    return fnmatch.fnmatchcase(f"/{path}", "*/__pycache__/*.pyc")


def file_changes(
    before: Mapping[str, bytes], after: Mapping[str, bytes], paths: Collection[str], patterns: Sequence[str]
) -> Iterator[str]:
    """Describes each change to a file that is not among `paths` and matches none of `patterns`."""
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) == after.get(path) or path in paths:
            continue
        if not any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns):
            verb = "made" if path not in before else "changed" if path in after else "deleted"
            yield f"{verb} the file {path!r:.80}"


def row_changes(before: Database, after: Database, allowances: Sequence[Allowance]) -> Iterator[str]:
    """Describes each change to a table's rows that no allowance covers."""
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

    # Each new row uses up one insert. Narrow allowances go first, to save a wide one for the rest.
    added = [key for key in new if key not in old]
    places = [(after.table(table, a.where).keys() & added, a.insert) for a in allowances if a.insert > 0]
    for rows, most in sorted(places, key=lambda place: len(place[0])):
        taken = set([key for key in added if key in rows][:most])
        added = [key for key in added if key not in taken]
    for key in added:
        yield f"added a row to {table}: {new[key]!r:.80}"
