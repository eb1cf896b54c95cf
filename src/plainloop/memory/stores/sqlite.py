"""Facts in SQLite. Their vectors are searched in the process."""

import asyncio
import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar

from plainloop._util.aio import in_thread
from plainloop.journal.sqlite.database import Database, transaction
from plainloop.memory.stores.sql import COLUMNS, SQLStore, Step

T = TypeVar("T")


class SQLiteStore(SQLStore):
    columns = f"{COLUMNS}, vector"

    def __init__(self, path: str) -> None:
        self.database = Database(path)

    async def read(self, sql: str, *values: object) -> list[Any]:
        if not self.database.exists:  # looking creates nothing
            return []
        return await self._run(lambda db: db.execute(sql.replace("$", "?"), values).fetchall())

    async def write(self, owner: str, *steps: Step) -> None:
        def work(db: sqlite3.Connection) -> None:
            with transaction(db):
                for sql, values in steps:
                    db.executemany(sql.replace("$", "?"), values)

        await self._run(work)

    async def nearest(self, owner: str, embedder: str, vector: bytes, limit: int) -> None:
        return None

    async def remove(self, owner: str | None, fact_id: str | None) -> int:
        if not self.database.exists:
            return 0
        count = await super().remove(owner, fact_id)
        if count or fact_id is None:
            await self.database.scrub()
        return count

    async def aclose(self) -> None:
        await in_thread(self.database.close)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run work off the event loop, since one statement may read all of a user's facts."""
        try:
            return await in_thread(self.database.attempt, work)
        except BlockingIOError:
            return await in_thread(lambda: asyncio.run(self.database.run(work)))
