"""Facts in PostgreSQL, where pgvector searches the vectors."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import asyncpg

from plainloop.errors import SetupError, StoreError
from plainloop.memory.sql import SQLStore, Step
from plainloop.redaction import conceal, describe

SCHEMA = """
    CREATE EXTENSION IF NOT EXISTS vector;
    CREATE TABLE IF NOT EXISTS plainloop_facts (
        id text PRIMARY KEY, owner text COLLATE "C" NOT NULL, digest text NOT NULL,
        text text NOT NULL, key text, source text, created float8 NOT NULL,
        embedder text NOT NULL DEFAULT '', vector vector,
        UNIQUE (owner, digest), UNIQUE (owner, key)
    );
    CREATE TABLE IF NOT EXISTS plainloop_fact_changes (
        seq bigint GENERATED ALWAYS AS IDENTITY, owner text NOT NULL, id text NOT NULL,
        PRIMARY KEY (owner, seq)
    )
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('plainloop_facts'), hashtext($1))"
_DROPPED = (
    ConnectionError,
    asyncpg.InterfaceError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
)

Work = Callable[[Any], Awaitable[Any]]

# A pool belongs to one event loop, and a Memory to none. So each process has a loop for the pools.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_pools: dict[tuple[int, str], Any] = {}  # by process too, since a forked child must not use ours
_starting = threading.Lock()


async def _on_own_loop(work: Any) -> Any:
    with _starting:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="plainloop-memory", daemon=True).start()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class PostgresStore(SQLStore):
    vector_value = "$3::real[]::vector"

    def __init__(self, url: str) -> None:
        self._url = url
        conceal(unquote(url.rpartition("@")[0].partition("://")[2].partition(":")[2]))

    async def read(self, sql: str, *values: object) -> list[Any]:
        return list(await _on_own_loop(self._run(lambda db: db.fetch(sql, *values))))

    async def write(self, owner: str, *steps: Step) -> None:
        async def work(db: Any) -> None:
            async with db.transaction():
                await db.execute(_LOCK, owner)
                for sql, values in steps:
                    await db.executemany(sql, values)

        await _on_own_loop(self._run(work))

    async def attach(self, owner: str, embedder: str, vectors: dict[str, Any]) -> None:
        await super().attach(owner, embedder, {i: _floats(v) for i, v in vectors.items()})

    async def nearest(
        self, owner: str, embedder: str, vector: bytes, limit: int
    ) -> dict[str, float]:
        sql = """
            SELECT id, -(vector <#> (SELECT $3::real[]::vector)) FROM plainloop_facts
            WHERE owner = $1 AND embedder = $2 ORDER BY 2 DESC LIMIT $4
        """
        return dict(await self.read(sql, owner, embedder, _floats(vector), limit))

    async def aclose(self) -> None:
        if (pool := _pools.pop((os.getpid(), self._url), None)) is not None:
            await _on_own_loop(pool.close())

    async def _run(self, work: Work, *, again: bool = True) -> Any:
        try:
            async with (await self._pool()).acquire() as db:
                return await work(db)
        except (OSError, asyncpg.PostgresError, *_DROPPED) as error:
            if again and isinstance(error, _DROPPED):  # every write here is safe to repeat
                return await self._run(work, again=False)
            raise StoreError(
                f"The memory in PostgreSQL cannot be used ({describe(error)}): check the URL, "
                "that the server is up, and that it has the pgvector extension."
            ) from None

    async def _pool(self) -> Any:
        key = os.getpid(), self._url
        if (pool := _pools.get(key)) is not None:
            return pool
        try:
            pool = await asyncpg.create_pool(
                self._url, min_size=1, max_size=5, timeout=10, command_timeout=60, init=_set_up
            )
        except ValueError:  # its message may quote the password
            raise SetupError(
                "Write the store as postgresql://user:password@host:port/database, with any "
                "punctuation in the password percent-encoded."
            ) from None
        if (first := _pools.setdefault(key, pool)) is not pool:
            await pool.close()
        return first


async def _set_up(db: Any) -> None:
    if not await db.fetchval("SELECT to_regclass('plainloop_fact_changes')"):
        async with db.transaction():
            await db.execute(_LOCK, "")
            await db.execute(SCHEMA)


def _floats(vector: bytes) -> list[float]:
    return list(memoryview(vector).cast("f"))
