"""Removing the traces of deleted rows from a SQLite file, while other connections go on writing.

`secure_delete` overwrites a deleted row, but not the copies that it left when it moved between
pages. VACUUM removes those, and holds the write lock throughout. So each table is copied here in
short transactions, with triggers that keep the copy current. The copy then takes the table's
place, and the old pages are freed, which overwrites them. A crash loses nothing but the copy.
"""

import asyncio
import contextlib
import functools
import os
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator

from plainloop.journal.sqlite import locks
from plainloop.journal.sqlite.database import Database, transaction

LOCK_SECONDS = 0.01  # how long one transaction goes on taking more steps
PAUSE_SECONDS = 0.006  # after it: longer than a waiting writer sleeps
KEYS_AT_ONCE = 64
PAGES_AT_ONCE = 64

# Facts are erased in place, so their tables hold nothing to remove.
_CLEAN_TABLES = {"slots", "free_slots", "facts", "plainloop_fact_changes"}
_COPY = "scrub_copy"
_OLD = "scrub_old"
_TRIGGERS = ("scrub_insert", "scrub_update", "scrub_delete")

Steps = Callable[[sqlite3.Connection], Iterator[None]]


async def scrub(database: Database) -> None:
    """Rebuild the tables. It blocks, so give it a connection and an event loop of its own."""
    async with _only_scrubber(database):
        await _drop_leftovers(database)
        # A full-text index only marks a row's terms as deleted, until its parts are merged.
        for name in await _names(database, "sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'"):
            await in_short_transactions(database, functools.partial(_merge, name))
        for name in await _names(database, "rootpage > 0 AND name NOT LIKE 'sqlite%'"):
            if name not in _CLEAN_TABLES:
                await _rebuild(database, name)
        await in_short_transactions(database, _shrink)
    await database.empty_log()


async def in_short_transactions(database: Database, steps: Steps) -> None:
    """Take the steps, and let other writers in between. Each must be safe to commit by itself."""
    remaining: Iterator[None] | None = None

    def take_some(db: sqlite3.Connection) -> bool:
        nonlocal remaining
        with transaction(db):  # once it has begun, no other writer can make it fail
            remaining = remaining or steps(db)
            until = time.monotonic() + LOCK_SECONDS
            return any(time.monotonic() > until for _ in remaining)

    while await database.run(take_some):
        await asyncio.sleep(PAUSE_SECONDS)


@contextlib.asynccontextmanager
async def _only_scrubber(database: Database) -> AsyncIterator[None]:
    path = f"{database.file}-scrub"
    handle = await database.run(lambda _: os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    try:
        while not locks.try_lock(handle):
            await asyncio.sleep(0.05)
        yield
    finally:
        locks.unlock(handle)  # a forked child may share the handle
        os.close(handle)


async def _names(database: Database, condition: str) -> list[str]:
    sql = f"SELECT name FROM sqlite_master WHERE type = 'table' AND {condition}"
    return [name for (name,) in await database.run(lambda db: db.execute(sql).fetchall())]


async def _rebuild(database: Database, table: str) -> None:
    try:
        await in_short_transactions(database, functools.partial(_copy_and_swap, table))
    finally:
        await _drop_leftovers(database)


async def _drop_leftovers(database: Database) -> None:
    for name in await _names(database, f"name IN ('{_COPY}', '{_OLD}')"):
        await in_short_transactions(database, functools.partial(_drop, name))


def _copy_and_swap(table: str, db: sqlite3.Connection) -> Iterator[None]:
    key = _key_of(db, table)
    columns = [row[0] for row in db.execute("SELECT name FROM pragma_table_info(?)", [table])]
    columns = [f'"{name}"' for name in columns] + (key if key == ["rowid"] else [])
    _create_copy(db, table)
    _create_triggers(db, table, key, columns)
    listed = ", ".join(columns)
    copy_row = f"""
        INSERT OR IGNORE INTO {_COPY} ({listed}) SELECT {listed} FROM "{table}"
        WHERE {_compare(key, "=")}
    """
    for values in _keys(db, table, key):
        db.execute(copy_row, values)  # a trigger may have put it there already
        yield
    _swap(db, table)


def _create_copy(db: sqlite3.Connection, table: str) -> None:
    schema = "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? AND sql IS NOT NULL"
    parts = db.execute(f"{schema} ORDER BY type DESC", [table]).fetchall()
    for kind, name, sql in parts:
        if kind == "table":
            db.execute(f"CREATE TABLE {_COPY} {sql[sql.index('(') :]}")
        elif kind == "index":
            # An index cannot be renamed, so each has two names, which take turns.
            other = name.removesuffix("_") if name.endswith("_") else f"{name}_"
            unique = "UNIQUE" if re.match(r"CREATE\s+UNIQUE", sql, re.IGNORECASE) else ""
            db.execute(f'CREATE {unique} INDEX "{other}" ON {_COPY} {sql[sql.index("(") :]}')


def _create_triggers(
    db: sqlite3.Connection, table: str, key: list[str], columns: list[str]
) -> None:
    new = ", ".join(f"new.{name}" for name in columns)
    old = " AND ".join(f"{name} = old.{name}" for name in key)
    add = f"INSERT INTO {_COPY} ({', '.join(columns)}) VALUES ({new});"
    remove = f"DELETE FROM {_COPY} WHERE {old};"
    actions = {"INSERT": add, "UPDATE": remove + add, "DELETE": remove}
    for name, (event, action) in zip(_TRIGGERS, actions.items(), strict=True):
        db.execute(f'CREATE TRIGGER {name} AFTER {event} ON "{table}" BEGIN {action} END')


def _swap(db: sqlite3.Connection, table: str) -> None:
    _drop_triggers(db)
    of_table = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ?"
    triggers = db.execute(of_table, [table]).fetchall()
    for name, _ in triggers:
        db.execute(f'DROP TRIGGER "{name}"')
    db.execute("PRAGMA legacy_alter_table = ON")  # so that a view goes on naming the table
    db.execute(f'ALTER TABLE "{table}" RENAME TO {_OLD}')
    db.execute(f'ALTER TABLE {_COPY} RENAME TO "{table}"')
    for _, sql in triggers:
        db.execute(sql)
    # The numbers of deleted rows must not be given out again.
    db.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])
    db.execute("UPDATE sqlite_sequence SET name = ? WHERE name = ?", [table, _OLD])


def _drop(table: str, db: sqlite3.Connection) -> Iterator[None]:
    _drop_triggers(db)
    key = _key_of(db, table)
    for values in _keys(db, table, key):
        db.execute(f"DELETE FROM {table} WHERE {_compare(key, '=')}", values)
        yield
    db.execute(f"DROP TABLE {table}")


def _drop_triggers(db: sqlite3.Connection) -> None:
    for name in _TRIGGERS:
        db.execute(f"DROP TRIGGER IF EXISTS {name}")


def _merge(table: str, db: sqlite3.Connection) -> Iterator[None]:
    pages = -PAGES_AT_ONCE  # a negative count starts a merge of all parts
    while True:
        before = db.total_changes
        db.execute(f'INSERT INTO "{table}" ("{table}", rank) VALUES (\'merge\', ?)', [pages])
        if db.total_changes - before < 2:
            return
        pages = PAGES_AT_ONCE
        yield


def _shrink(db: sqlite3.Connection) -> Iterator[None]:
    """Give the free pages back to the file system."""
    free = db.execute("PRAGMA freelist_count").fetchone()[0]
    for _ in range(free):
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
        yield


def _key_of(db: sqlite3.Connection, table: str) -> list[str]:
    """Name the columns by which a table's rows are stored."""
    [(sql,)] = db.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table]).fetchall()
    if not re.search(r"WITHOUT\s+ROWID\s*$", sql, re.IGNORECASE):
        return ["rowid"]
    primary = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
    return [f'"{name}"' for (name,) in db.execute(primary, [table])]


def _keys(db: sqlite3.Connection, table: str, key: list[str]) -> Iterator[tuple[object, ...]]:
    """Yield the keys of a table in order, with no statement left open between them."""
    listed = ", ".join(key)
    select = f'SELECT {listed} FROM "{table}" {{}} ORDER BY {listed} LIMIT {KEYS_AT_ONCE}'
    rows = db.execute(select.format("")).fetchall()
    while rows:
        yield from rows
        rows = db.execute(select.format(f"WHERE {_compare(key, '>')}"), rows[-1]).fetchall()


def _compare(key: list[str], operator: str) -> str:
    return f"({', '.join(key)}) {operator} ({', '.join('?' for _ in key)})"
