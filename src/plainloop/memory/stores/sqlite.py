"""Facts in SQLite. Their vectors are searched in the process.

A fact's words and its vector are each in a slot, which is erased in place. Its row holds only the
slots' numbers and hashes. So forgetting a fact leaves no trace, and touches no other.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from plainloop._util.aio import in_thread
from plainloop.journal.sqlite import slots
from plainloop.journal.sqlite.database import Database, transaction
from plainloop.journal.sqlite.slots import hashed
from plainloop.memory.stores.base import Changes, Row
from plainloop.memory.stores.sql import ChangeLog

T = TypeVar("T")

_WORDS = "(SELECT value FROM slots WHERE number = words)"
_COLUMNS = f"id, created, embedder, {_WORDS}, (SELECT value FROM slots WHERE number = vector)"
_LOG = "INSERT INTO plainloop_fact_changes (owner, id) VALUES (?, ?)"


class SQLiteStore(ChangeLog):
    table = "facts"
    columns = _COLUMNS

    def __init__(self, path: str) -> None:
        self.database = Database(path)

    async def read(self, sql: str, *values: object) -> list[Any]:
        if not self.database.exists:  # looking creates nothing
            return []
        return await self._run(lambda db: db.execute(sql.replace("$", "?"), values).fetchall())

    def as_row(self, values: Sequence[Any]) -> Row:
        fact_id, created, embedder, words, vector = values
        if words is None:  # it is gone
            return Row(fact_id, digest="", text="", key=None, source=None, created=0)
        _, digest, text, key, source = slots.read_texts(words)
        return Row(fact_id, digest or "", text or "", key, source, created, embedder, vector)

    async def changes(self, owner: str, cursor: object) -> Changes:
        return await super().changes(hashed(owner), cursor)

    async def put(self, owner: str, rows: Sequence[Row]) -> list[Row]:
        def work(db: sqlite3.Connection) -> list[Row]:
            with transaction(db):
                return [self._put(db, owner, row) for row in rows]

        return await self._run(work)

    def _put(self, db: sqlite3.Connection, owner: str, row: Row) -> Row:
        digest = hashed(owner, row.digest)
        if row.key:
            _remove(db, "key = ? AND digest <> ?", hashed(owner, row.key), digest)
        select = f"SELECT words, vector, {_COLUMNS} FROM facts WHERE digest = ?"
        vector = None
        if repeat := db.execute(select, [digest]).fetchone():
            old_words, vector, *values = repeat
            old = self.as_row(values)
            slots.erase(db, old_words)
            key, source = row.key or old.key, row.source or old.source
            row = row.replace(id=old.id, key=key, source=source, embedder=old.embedder)
        else:
            row = row.replace(embedder="")
        words = slots.put_texts(db, owner, row.digest, row.text, row.key, row.source)
        names = hashed(owner), digest, row.key and hashed(owner, row.key)
        db.execute(
            "INSERT OR REPLACE INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (row.id, *names, row.created, row.embedder, words, vector),
        )
        db.execute(_LOG, (hashed(owner), row.id))
        return row.replace(vector=None)

    async def attach(self, owner: str, embedder: str, vectors: dict[str, bytes]) -> None:
        def work(db: sqlite3.Connection) -> None:
            with transaction(db):
                for fact_id, vector in vectors.items():
                    found = db.execute("SELECT vector FROM facts WHERE id = ?", [fact_id])
                    for (old,) in found.fetchall():
                        if old is not None:
                            slots.erase(db, old)
                        update = "UPDATE facts SET embedder = ?, vector = ? WHERE id = ?"
                        db.execute(update, (embedder, slots.put(db, vector), fact_id))
                        db.execute(_LOG, (hashed(owner), fact_id))

        await self._run(work)

    async def nearest(self, owner: str, embedder: str, vector: bytes, limit: int) -> None:
        return None

    async def remove(self, owner: str | None, fact_id: str | None) -> int:
        def work(db: sqlite3.Connection) -> int:
            with transaction(db):
                if owner is None:
                    return _remove(db, "id = ?", fact_id)
                if fact_id is not None:
                    return _remove(db, "id = ? AND owner = ?", fact_id, hashed(owner))
                count = _remove(db, "owner = ?", hashed(owner))
                db.execute("DELETE FROM plainloop_fact_changes WHERE owner = ?", [hashed(owner)])
                return count

        if not self.database.exists:
            return 0
        count = await self._run(work)
        # Also if nothing was found, since an earlier try may have failed at this point.
        await self.database.in_background(Database.empty_log)
        return count

    async def users(self, limit: int) -> list[str]:
        # One more than the limit, since the facts of no user are among them.
        sql = f"SELECT {_WORDS} FROM facts GROUP BY owner LIMIT $1"
        owners = (slots.read_texts(words)[0] for (words,) in await self.read(sql, limit + 1))
        return sorted(filter(None, owners))[:limit]

    async def aclose(self) -> None:
        await in_thread(self.database.close)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run work off the event loop, since one statement may read all of a user's facts."""
        try:
            return await in_thread(self.database.attempt, work)
        except BlockingIOError:
            return await in_thread(lambda: asyncio.run(self.database.run(work)))


def _remove(db: sqlite3.Connection, condition: str, *values: object) -> int:
    select = f"SELECT owner, id, words, vector FROM facts WHERE {condition}"
    found = db.execute(select, values).fetchall()
    for owner, fact_id, words, vector in found:
        slots.erase(db, words)
        if vector is not None:
            slots.erase(db, vector)
        db.execute("DELETE FROM facts WHERE id = ?", [fact_id])
        db.execute(_LOG, (owner, fact_id))
    return len(found)
