"""Copying a SQLite store into PostgreSQL. The source is only read, and a repeat adds nothing."""

import contextlib
import sqlite3
from typing import Any

from plainloop.errors import RunBusy, SetupError, StoreError
from plainloop.events import Queued
from plainloop.journal import codec
from plainloop.journal.postgres.journal import PostgresJournal
from plainloop.journal.postgres.server import Conflict, start
from plainloop.journal.sql import BY_RUN, COLUMNS, FIELDS
from plainloop.journal.sqlite import packing
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.memory.stores import FactStore, open_store
from plainloop.writes import SECRET

BATCH = 250

_COMMITS = f"""
    SELECT key & 4294967295, CAST({packing.EVENTS} AS TEXT), setup FROM commits
    WHERE key >= ?1 << 32 AND key < (?1 + 1) << 32 AND events != '' ORDER BY key
"""
_ADD_RUN = f"""
    WITH run AS (
        INSERT INTO plainloop_runs (submitted, {COLUMNS})
        VALUES ($4, {", ".join(f"${5 + n}" for n in range(len(FIELDS)))}) RETURNING number
    ) INSERT INTO plainloop_commits
    SELECT * FROM run, unnest($1::integer[], $2::text[], $3::text[])
"""


async def copy_store(path: str, url: str) -> dict[str, int]:
    """Copy a store, and count the runs and facts that were added. Runs go in one transaction."""
    source, target = SQLiteJournal(path), PostgresJournal(url)
    if not source.database.exists:
        raise SetupError("There is no SQLite store at SOURCE: check its path.")
    async with contextlib.AsyncExitStack() as stack:
        stores = open_store(path), open_store(url)
        for part in (source, target, *stores):
            stack.push_async_callback(part.aclose)
        for record in await source.runs(outcome="running"):
            stack.push_async_callback(source.release, record.id)
            if not await source.claim(record.id):
                raise RunBusy(f"Run {record.id} is in progress: stop its program, then copy.")
        runs = await start(target.server.run(lambda db: _copy_runs(source, db)))
        return {"runs": runs, "facts": await _copy_facts(*stores)}


async def _copy_runs(source: SQLiteJournal, db: Any) -> int:
    added = 0
    with contextlib.closing(sqlite3.connect(str(source.database.file))) as file:
        file.create_function("unpacked", 1, packing.unpacked)
        file.execute("BEGIN")  # one snapshot
        runs = file.execute(f"SELECT number, updated, {COLUMNS} FROM runs ORDER BY number")
        async with db.transaction():
            await db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            sql = "INSERT INTO plainloop_setups VALUES ($1, $2) ON CONFLICT DO NOTHING"
            await db.executemany(sql, file.execute("SELECT * FROM setups"), timeout=3600)
            while batch := runs.fetchmany(BATCH):
                sql = "SELECT id, updated FROM plainloop_runs WHERE id = ANY ($1)"
                there = dict(await db.fetch(sql, [row[2] for row in batch]))
                for _, updated, run_id, *_ in batch:
                    if there.get(run_id, updated) < updated:
                        raise StoreError(
                            f"Run {run_id} has gone on since it was copied: delete it in "
                            "PostgreSQL, then copy again."
                        )
                new = [row for row in batch if row[2] not in there]
                try:
                    await db.executemany(_ADD_RUN, (_values(file, row) for row in new))
                except Conflict:
                    raise StoreError(
                        "Both stores have a thread of the same name and user, so nothing was "
                        "copied: delete one of the two, or copy into an empty database."
                    ) from None
                for table in BY_RUN:
                    await _copy_rows(file, db, table, [row[2] for row in new])
                added += len(new)
            await _copy_rows(file, db, "mail", [None])  # deliveries that nothing waits for yet
            await _copy_shared(file, db)
    return added


async def _copy_rows(file: sqlite3.Connection, db: Any, table: str, run_ids: list[Any]) -> None:
    """Copy the rows of these runs in one of the tables that go with a run."""
    columns = [row[1] for row in file.execute(f"PRAGMA table_info({table})") if row[1] != "number"]
    names = ", ".join(f'"{name}"' for name in columns)
    places = ", ".join(
        f"${number}::integer <> 0" if name in ("taken", "trusted") else f"${number}"
        for number, name in enumerate(columns, 1)
    )
    select = f"SELECT {names} FROM {table} WHERE run_id IS ?"
    order = " ORDER BY number" if table == "mail" else ""
    rows = [row for run_id in run_ids for row in file.execute(select + order, [run_id])]
    insert = f"INSERT INTO plainloop_{table} ({names}) VALUES ({places}) ON CONFLICT DO NOTHING"
    await db.executemany(insert, rows, timeout=3600)


async def _copy_shared(file: sqlite3.Connection, db: Any) -> None:
    own = file.execute("SELECT value FROM shared WHERE name = ?", [SECRET]).fetchone()
    there = await db.fetchval("SELECT value FROM plainloop_shared WHERE name = $1", SECRET)
    if own and there and own[0] != there:
        raise StoreError(
            "Both stores have recorded effects of tools with once=[...], which cannot be merged, "
            "so nothing was copied: copy into an empty database."
        )
    sql = "INSERT INTO plainloop_shared VALUES ($1, $2) ON CONFLICT DO NOTHING"
    await db.executemany(sql, file.execute("SELECT * FROM shared"), timeout=3600)


def _values(file: sqlite3.Connection, row: Any) -> tuple[object, ...]:
    number, _, *fields = row
    fields[FIELDS.index("unstarted")] = bool(fields[FIELDS.index("unstarted")])
    seqs, bodies, setups = zip(*file.execute(_COMMITS, [number]), strict=True)
    first = codec.decode([(bodies[0], None)])[0]
    submitted = isinstance(first, Queued) and not first.held
    return seqs, bodies, setups, submitted, *fields


async def _copy_facts(source: FactStore, target: FactStore) -> int:
    added = 0
    for owner in ["", *await source.users(2**62)]:
        rows = (await source.changes(owner, None)).rows
        # A store with no facts needs no pgvector. A newer fact in the target stands.
        there = (await target.changes(owner, None)).rows if rows else []
        newest = {row.key: row.created for row in there if row.key}
        rows = [row for row in rows if newest.get(row.key or "", 0) <= row.created]
        added += len({row.digest for row in rows} - {row.digest for row in there})
        for first in range(0, len(rows), BATCH):
            batch = rows[first : first + BATCH]
            ids = {row.digest: row.id for row in await target.put(owner, batch)}
            for embedder in {row.embedder for row in batch if row.vector}:
                same = [row for row in batch if row.embedder == embedder]
                await target.attach(
                    owner, embedder, {ids[row.digest]: row.vector for row in same if row.vector}
                )
    return added
