"""Facts in PostgreSQL, where pgvector searches the vectors."""

from typing import Any

from plainloop.journal.postgres.server import Server, start, transaction
from plainloop.journal.postgres.url import check_url
from plainloop.memory.stores.sql import SQLStore, Step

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


class _FactServer(Server):
    async def set_up(self, db: Any) -> None:
        if not await db.fetchval("SELECT to_regclass('plainloop_fact_changes')"):
            async with db.transaction():
                await db.execute(_LOCK, "")
                await db.execute(SCHEMA)


class PostgresStore(SQLStore):
    vector_value = "$3::real[]::vector"

    def __init__(self, url: str) -> None:
        self._url = check_url(url)

    @property
    def _server(self) -> Server:
        return _FactServer.at(self._url)

    async def read(self, sql: str, *values: object) -> list[Any]:
        return await start(self._server.fetch(sql, *values))

    async def write(self, owner: str, *steps: Step) -> None:
        async def work(db: Any) -> None:
            async with transaction(db):
                await db.execute(_LOCK, owner)
                for sql, values in steps:
                    await db.executemany(sql, values)

        await start(self._server.run(work))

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
        await start(self._server.close())


def _floats(vector: bytes) -> list[float]:
    return list(memoryview(vector).cast("f"))
