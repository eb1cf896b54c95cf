"""The journal in a SQLite file. docs/journal.md describes the format."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

from plainloop.errors import RunBusy, StoreError
from plainloop.events import Event
from plainloop.journal import codec
from plainloop.journal.sql import (
    BY_RUN,
    CHANGING,
    COLUMNS,
    FIELDS,
    SQLJournal,
    as_row,
    statements_for,
)
from plainloop.journal.sqlite.database import Database, spelled, texts_are_indexed, transaction
from plainloop.journal.sqlite.locks import Presence
from plainloop.journal.sqlite.packing import EVENTS_PER_PACK, pack_before
from plainloop.journal.sqlite.schema import COMMITS
from plainloop.journal.sqlite.scrub import in_short_transactions, scrub
from plainloop.protocols import Changes, RunRecord

CLOCK_MARGIN_SECONDS = 2  # between the time of a run's last event and its commit

_NEEDS_SCRUB = "needs scrub"  # a shared value, while deleted rows may have left traces in the file
_INSERT_RUN = f"INSERT INTO runs ({COLUMNS}, holder) VALUES ({'?, ' * len(FIELDS)}?)"
_UPDATE_RUN = f"UPDATE runs SET {' = ?, '.join(CHANGING)} = ?, holder = ? WHERE number = ?"
_INSERT_COMMIT = "INSERT INTO commits VALUES (?, CAST(? AS TEXT), ?)"
_INSERT_SETUP = "INSERT OR IGNORE INTO setups VALUES (?, CAST(? AS TEXT))"
_MARK = "INSERT OR REPLACE INTO shared VALUES (?, ?)"
_UNUSED_SETUPS = """
    SELECT digest FROM setups EXCEPT SELECT setup FROM commits WHERE setup IS NOT NULL
"""
_SETUPS_OF_ACTIVE_RUNS = """
    SELECT setup FROM runs CROSS JOIN commits ON key >= number << 32 AND key < (number + 1) << 32
    WHERE holder IS NOT NULL OR outcome = 'running' OR updated >= ?
"""
_TREE = """
    WITH RECURSIVE tree(id) AS (SELECT ? UNION SELECT runs.id FROM runs, tree ON parent = tree.id)
    SELECT number, id, holder FROM runs WHERE id IN tree
"""


class SQLiteJournal(SQLJournal):
    in_thread = "thread = $1 AND quote(user) = quote($2)"
    whole = "CAST({} AS INTEGER)"
    commits = COMMITS
    ordered_join = "CROSS JOIN"

    def __init__(self, path: str) -> None:
        self.database = Database(path)
        self._presence: Presence | None = None
        self._held: dict[str, int] = {}  # run id to number
        self._let_go: set[str] = set()  # those that the store already shows as free

    async def append(
        self,
        events: Sequence[Event],
        record: RunRecord | None,
        durable: bool,
        changes: Changes | None = None,
    ) -> None:
        run_id, seq = events[0].run_id, events[0].seq
        body, setup = codec.encode(events)
        packs = seq // EVENTS_PER_PACK != (seq + len(events)) // EVENTS_PER_PACK

        def write(db: sqlite3.Connection) -> None:
            # The usual step is one statement, which is atomic by itself.
            if not (record or setup or durable or changes or packs):
                db.execute(_INSERT_COMMIT, ((self._held[run_id] << 32) + seq, body, None))
                return
            if durable:
                self.database.check_log()
            with transaction(db, durable=durable):
                number = self._list(db, record, seq) if record else self._held[run_id]
                db.execute(_INSERT_COMMIT, ((number << 32) + seq, body, setup and setup[0]))
                if packs:
                    pack_before(db, (number << 32) + seq)
                if setup:
                    db.execute(_INSERT_SETUP, setup)
                for sql, values in statements_for(changes, None if seq else record):
                    db.execute(spelled(sql), values)
            self._held[run_id] = number
            if record and record.outcome != "running":
                self._let_go.add(run_id)
            elif record:
                self._let_go.discard(run_id)

        try:
            await self.database.run(write)
        except (sqlite3.IntegrityError, KeyError):
            raise RunBusy(f"Another process has taken over run {run_id}.") from None

    def _list(self, db: sqlite3.Connection, record: RunRecord, seq: int) -> int:
        holder = self._me().name if record.outcome == "running" else None
        if seq == 0:
            number = db.execute(_INSERT_RUN, (*as_row(record), holder)).lastrowid
            assert number
            return number
        changes = [getattr(record, name) for name in CHANGING]
        db.execute(_UPDATE_RUN, (*changes, holder, self._held[record.id]))
        return self._held[record.id]

    async def claim(self, run_id: str) -> bool:
        def take(db: sqlite3.Connection) -> bool:
            with transaction(db):
                found = db.execute("SELECT number, holder FROM runs WHERE id = ?", [run_id])
                number, holder = found.fetchone() or (None, None)
                if number is None or self._is_held(run_id, holder):
                    return False
                sql = "UPDATE runs SET holder = ?, closed = FALSE WHERE number = ?"
                db.execute(sql, [self._me().name, number])
                db.execute("DELETE FROM mail WHERE run_id = ? AND kind = 'cancel'", [run_id])
            self._held[run_id] = number
            return True

        return await self.database.run(take)

    async def release(self, run_id: str) -> None:
        try:
            if run_id in self._held and run_id not in self._let_go:
                # If the store has failed, the claim lapses when this process ends.
                with contextlib.suppress(StoreError):
                    sql = "UPDATE runs SET holder = NULL WHERE id = ? AND holder = ?"
                    await self._execute(sql, run_id, self._me().name)
        finally:
            self._held.pop(run_id, None)
            self._let_go.discard(run_id)

    async def is_held(self, run_id: str) -> bool:
        rows = await self._query("SELECT holder FROM runs WHERE id = $1", run_id)
        return any(self._is_held(run_id, holder) for (holder,) in rows)

    async def delete(self, run_ids: Sequence[str]) -> None:
        def remove_runs(db: sqlite3.Connection) -> Iterator[None]:
            for run_id in run_ids:
                self._remove_team(db, run_id)
                db.execute(_MARK, [_NEEDS_SCRUB, os.urandom(8).hex()])
                yield

        async def remove(database: Database) -> None:
            await database.run(lambda db: [self._idle_team(db, run_id) for run_id in run_ids])
            await in_short_transactions(database, remove_runs)

        async def clean_up(database: Database) -> None:
            await _remove_unused_setups(database)
            if database.file:
                await scrub(database)

        if run_ids:
            self._me()  # before another thread asks who we are
            await self.database.in_background(remove)
        if mark := await self.get(_NEEDS_SCRUB):  # also if an earlier delete failed at this point
            await self.database.in_background(clean_up)
            await self.swap(_NEEDS_SCRUB, mark, None)

    def _idle_team(self, db: sqlite3.Connection, run_id: str) -> list[tuple[int, str]]:
        """List the number and id of a run and of its sub-agents, or raise RunBusy."""
        team = db.execute(_TREE, [run_id]).fetchall()
        if any(self._is_held(member, holder) for _, member, holder in team):
            raise RunBusy(f"Run {run_id} is in progress: cancel it, then delete.")
        return [(number, member) for number, member, _ in team]

    def _remove_team(self, db: sqlite3.Connection, run_id: str) -> None:
        for number, member in self._idle_team(db, run_id):
            keys = number << 32, (number + 1) << 32
            db.execute("DELETE FROM commits WHERE key >= ? AND key < ?", keys)
            db.execute("DELETE FROM runs WHERE number = ?", [number])
            for table in BY_RUN:
                db.execute(f"DELETE FROM {table} WHERE run_id = ?", [member])
            for table in ("summaries", "tallies", "decisions"):
                db.execute(f"DELETE FROM {table} WHERE run = ?", [number])
            if texts_are_indexed(db) is not None:
                db.execute("DELETE FROM texts WHERE rowid = ?", [number])

    async def aclose(self) -> None:
        if not self._held and self._presence:
            self._presence.close()
            self._presence = None
        self.database.close()

    def _me(self) -> Presence:
        if self._presence and self._presence.pid != os.getpid():  # this is a forked child
            self._presence = None
            self._held.clear()
        self._presence = self._presence or Presence(self.database.file)
        return self._presence

    def _is_held(self, run_id: str, holder: str | None) -> bool:
        me = self._me()
        return run_id in self._held or (holder not in (None, me.name) and me.is_alive(str(holder)))

    async def _query(self, sql: str, *values: object) -> list[Any]:
        if not self.database.exists:  # looking creates nothing
            return []
        return await self.database.run(lambda db: db.execute(spelled(sql), values).fetchall())

    async def _execute(self, sql: str, *values: object) -> int:
        return await self.database.run(lambda db: db.execute(spelled(sql), values).rowcount)


async def _remove_unused_setups(database: Database) -> None:
    """Find them without the write lock, since that reads every commit. Then check what is new."""
    since = time.time() - CLOCK_MARGIN_SECONDS
    unused = set(await database.run(lambda db: db.execute(_UNUSED_SETUPS).fetchall()))

    def remove(db: sqlite3.Connection) -> None:
        with transaction(db):
            used_since = set(db.execute(_SETUPS_OF_ACTIVE_RUNS, [since]))
            db.executemany("DELETE FROM setups WHERE digest = ?", unused - used_since)

    if unused:
        await database.run(remove)
