"""The overview in PostgreSQL. Its text is indexed by hashed triples of characters, since pg_trgm
may not be installed, and skips Chinese in some locales."""

import zlib
from typing import Any

from plainloop.journal.overview import Overview, Summary, Where, statements_to_save, trigrams
from plainloop.journal.postgres.journal import PostgresJournal
from plainloop.journal.postgres.schema import spelled
from plainloop.journal.postgres.server import start

_SAVE_TEXT = """
    INSERT INTO plainloop_texts VALUES ($1, $2, $3)
    ON CONFLICT (run) DO UPDATE SET text = excluded.text, trigrams = excluded.trigrams
"""


class PostgresOverview(Overview):
    journal: PostgresJournal

    async def _read(self, sql: str, *values: object) -> list[Any]:
        async def read(db: Any) -> list[Any]:
            async with db.transaction():
                # The best plan for a rare word is the worst for a common one.
                await db.execute("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = 0")
                rows: list[Any] = await db.fetch(spelled(sql), *values)
                return rows

        return await start(self.journal.server.run(read))

    async def save(self, summaries: list[Summary]) -> None:
        texts = {each.number: (each.number, each.text, _hashes(each.text)) for each in summaries}

        async def write(db: Any) -> None:
            async with db.transaction():
                await db.execute("SELECT pg_advisory_xact_lock(hashtext('plainloop_summaries'))")
                sql = "SELECT number FROM plainloop_runs WHERE number = ANY ($1)"
                found = await db.fetch(f"{sql} FOR KEY SHARE SKIP LOCKED", list(texts))
                numbers = {number for (number,) in found}
                kept = [each for each in summaries if each.number in numbers]
                for sql, rows in statements_to_save(kept):
                    await db.executemany(spelled(sql), rows)
                await db.executemany(_SAVE_TEXT, [texts[number] for number in numbers])

        await start(self.journal.server.run(write))

    async def _mentioning(self, text: str, where: Where, limit: int) -> list[Any]:
        if hashes := _hashes(text):
            where.conditions.append(f"trigrams @> {where.value(hashes)}")
        where.conditions.append(f"strpos(text, {where.value(text)}) > 0")
        sql = f"""
            SELECT run.number FROM plainloop_texts AS texts
            JOIN plainloop_runs AS run ON run.number = texts.run
            WHERE {where} ORDER BY texts.run DESC LIMIT {limit:d}
        """
        return await self._read(sql, *where.values)


def _hashes(text: str) -> list[int]:
    return [zlib.crc32(each.encode()) >> 1 for each in trigrams(text)]
