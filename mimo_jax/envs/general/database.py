"""An in-memory SQLite database that runs a task's SQL within limits, with no access to anything else."""

import contextlib
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from mimo_jax.errors import UserError

Access = Literal["read", "write", "define"]
Record = dict[str, Any]
Table = dict[tuple[Any, ...], Record]  # By primary key, or else by rowid.

MAX_STEPS = 5_000_000  # Instructions of SQLite's virtual machine, in one transaction.
MAX_CPU_SECONDS = 2.0  # Catches slow instructions. A thread's CPU time does not depend on load.
MAX_DATABASE_BYTES = 16 << 20
MAX_VALUE_BYTES = 64 << 10
_PAGE_BYTES, _STEPS_PER_LOOK = 4096, 200

_READ = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_WRITE = _READ | {sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE}
_DEFINE = _WRITE | {
    *(sqlite3.SQLITE_CREATE_TABLE, sqlite3.SQLITE_CREATE_VIEW, sqlite3.SQLITE_CREATE_TRIGGER),
    *(sqlite3.SQLITE_CREATE_INDEX, sqlite3.SQLITE_REINDEX),
}
_ACTIONS = {"read": _READ, "write": _WRITE, "define": _DEFINE}
_UNSAFE_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_WIDE_FIELD = re.compile(r"%[-+ #!,.\d]*(?:\*|\d{5})")
_UNREPEATABLE = re.compile(
    r"\brandom(?:blob)?\s*\(|\bcurrent_(?:date|time|timestamp)\b|[(,]\s*'now'\s*[,)]|"
    r"\b(?:date|time|datetime|julianday|unixepoch)\s*\(\s*\)",
    re.IGNORECASE,
)
_REFUSALS = {
    "read": "only SELECT is allowed here",
    "write": "only SELECT, INSERT, UPDATE and DELETE are allowed here",
    "define": "only INSERT and CREATE TABLE, INDEX, VIEW or TRIGGER are allowed here",
}


class SqlError(Exception):
    """A statement failed, and its transaction was undone."""


@contextlib.contextmanager
def blamed_on(where: str) -> Iterator[None]:
    try:
        yield
    except SqlError as error:
        raise UserError(f"{where}: {error}; mend the task") from None


def checked_sql(sql: str, where: str) -> str:
    if found := _UNREPEATABLE.search(sql):
        raise UserError(f"{where}: {found[0]!r} would differ from run to run; write a fixed value")
    return sql


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _printf(*arguments: Any) -> Any:
    """Refuses very wide fields, which SQLite's own printf pads in one step that no limit can interrupt."""
    if arguments and _WIDE_FIELD.search(str(arguments[0])):
        raise OverflowError  # Which SQLite reports as a value that is too long.
    with contextlib.closing(sqlite3.connect(":memory:")) as plain:
        return plain.execute(f"SELECT printf({', '.join('?' * len(arguments))})", arguments).fetchone()[0]


class Database:
    """One episode's database. Only one thread may use it at a time."""

    def __init__(self) -> None:
        # Statements are authorized when compiled, so a cached one could run with the wrong access.
        self._connection = connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=0
        )
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.executescript(
            f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA max_page_count = {MAX_DATABASE_BYTES // _PAGE_BYTES};"
            "PRAGMA foreign_keys = ON;"
        )
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, 100)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 1000)
        for name in ("printf", "format"):
            connection.create_function(name, -1, _printf, deterministic=True)

    @contextlib.contextmanager
    def transaction(self, access: Access) -> Iterator[sqlite3.Cursor]:
        """Yields a cursor whose statements share one budget, and are all undone if any fails."""
        connection, steps, deadline = self._connection, 0, time.thread_time() + MAX_CPU_SECONDS
        refused = False

        def spent() -> bool:
            nonlocal steps
            steps += _STEPS_PER_LOOK
            return steps > MAX_STEPS or time.thread_time() > deadline

        def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
            nonlocal refused
            # SQLite asks this when json_each is first used, and itself refuses real writes to that table.
            internal = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
            unsafe = action == sqlite3.SQLITE_FUNCTION and second in _UNSAFE_FUNCTIONS
            if internal or (action in _ACTIONS[access] and not unsafe):
                return sqlite3.SQLITE_OK
            refused = True
            return sqlite3.SQLITE_DENY

        cursor = connection.cursor()
        connection.executescript("BEGIN; PRAGMA defer_foreign_keys = ON;")  # Tables load in any order.
        try:
            connection.set_authorizer(authorize)
            connection.set_progress_handler(spent, _STEPS_PER_LOOK)
            try:
                yield cursor
            finally:
                cursor.close()
                connection.set_authorizer(None)
                connection.set_progress_handler(None, 0)
            connection.commit()
        except (sqlite3.Error, OverflowError, MemoryError, ValueError) as error:
            reason = f"not authorized: {_REFUSALS[access]}" if refused else self._reason(error)
            raise SqlError(reason) from None
        finally:
            connection.rollback()

    def _reason(self, error: Exception) -> str:
        name = getattr(error, "sqlite_errorname", None)
        if name == "SQLITE_INTERRUPT":
            return f"stopped after {MAX_STEPS:,} steps or {MAX_CPU_SECONDS:g} s"
        if name == "SQLITE_FULL":
            return f"the database would pass {MAX_DATABASE_BYTES >> 20} MiB"
        if name == "SQLITE_TOOBIG" or isinstance(error, MemoryError):
            return f"a value, row or statement passes {MAX_VALUE_BYTES >> 10} KiB"
        if name == "SQLITE_CONSTRAINT_FOREIGNKEY":
            with contextlib.suppress(sqlite3.Error):
                if broken := self._connection.execute("PRAGMA foreign_key_check").fetchone():
                    return f"a row of {broken[0]} refers to none of {broken[2]}"
        return " ".join(str(error).split())

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        with self.transaction("read") as cursor:
            return fetch(cursor.execute(sql))

    def compile(self, sql: str, access: Access, parameters: Mapping[str, Any]) -> None:
        """Raises SqlError if the statement could never run."""
        with self.transaction(access) as cursor:
            cursor.execute(f"EXPLAIN {sql}", parameters)

    def columns(self) -> dict[str, list[str]]:
        """Returns the names of each table's columns."""
        names = self.query("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
        return {name: [column for column, _ in self._layout(name)] for (name,) in names}

    def table(self, name: str, where: str = "1") -> Table:
        """Returns a table's rows that meet `where`, by key, without generated columns."""
        layout = self._layout(name)
        columns = [column for column, _ in layout]
        if "_rowid_" in map(str.lower, columns):
            raise SqlError(f"the column _rowid_ of {name} hides the name by which its rows are told apart")
        # A primary key may be null in many rows, unless it is the rowid or the table has none.
        key = [quoted(column) for column, in_key in layout if in_key]
        null = " OR ".join(f"{column} IS NULL" for column in key) or "1"
        key.append(f"CASE WHEN {null} THEN _rowid_ END" if self._has_rowid(name) else "NULL")
        selected = ", ".join([*key, *map(quoted, columns)])
        with self.transaction("read") as cursor:
            rows = cursor.execute(f"SELECT {selected} FROM {quoted(name)} WHERE ({where}\n)")
            return {
                row[: len(key)]: dict(zip(columns, row[len(key) :], strict=True))
                for row in fetch(rows, 4 * MAX_DATABASE_BYTES)
            }

    def tables(self) -> dict[str, Table]:
        return {name: self.table(name) for name in self.columns()}

    def _layout(self, table: str) -> list[tuple[str, bool]]:
        described = self._connection.execute(f"PRAGMA table_info({quoted(table)})")
        return [(column[1], bool(column[5])) for column in described]

    def _has_rowid(self, table: str) -> bool:
        try:
            self._connection.execute(f"SELECT _rowid_ FROM {quoted(table)} LIMIT 0")
        except sqlite3.OperationalError:
            return False
        return True

    def copy(self) -> "Database":
        other = Database()
        self._connection.backup(other._connection)
        return other

    def close(self) -> None:
        self._connection.close()


def fetch(cursor: sqlite3.Cursor, limit: int = 1 << 20) -> list[tuple[Any, ...]]:
    """Returns a query's rows. Raises SqlError if they take more than about `limit` bytes."""
    rows, size = [], 0
    for row in cursor:
        size += sum(len(cell) + 1 if isinstance(cell, str | bytes) else 8 for cell in row)
        if size > limit:
            raise SqlError(f"the result passes {limit >> 10} KiB; ask for less")
        rows.append(row)
    return rows
