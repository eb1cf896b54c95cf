"""The overview in SQLite, whose text is indexed by FTS5."""

import sqlite3
from typing import Any

from plainloop.journal.overview import Overview, Summary, Where, statements_to_save, trigrams
from plainloop.journal.sqlite.database import Database, spelled, texts_are_indexed, transaction
from plainloop.journal.sqlite.journal import SQLiteJournal


class SQLiteOverview(Overview):
    def __init__(self, journal: SQLiteJournal) -> None:
        super().__init__(journal)
        self._shared = journal.database
        # A connection of its own, since a query keeps every other off the one that it uses.
        self._own = Database(str(self._shared.file)) if self._shared.file else self._shared

    async def _read(self, sql: str, *values: object) -> list[Any]:
        if not self._own.exists:  # looking creates nothing
            return []
        return await self._own.run(lambda db: db.execute(spelled(sql), values).fetchall())

    async def save(self, summaries: list[Summary]) -> None:
        def write(db: sqlite3.Connection) -> None:
            with transaction(db):
                _create_texts(db)
                exists = "SELECT 1 FROM runs WHERE number = ?"
                kept = [each for each in summaries if db.execute(exists, [each.number]).fetchall()]
                for sql, rows in statements_to_save(kept):
                    db.executemany(spelled(sql), rows)
                texts = sorted((each.number, each.text) for each in kept)  # FTS5 is fastest so
                db.executemany("DELETE FROM texts WHERE rowid = ?", [row[:1] for row in texts])
                db.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", texts)

        await self._own.run(write)

    async def _mentioning(self, text: str, where: Where, limit: int) -> list[Any]:
        is_indexed = await self._own.run(texts_are_indexed) if self._own.exists else None
        if is_indexed is None:
            return []
        if is_indexed and (triples := trigrams(text)):
            terms = " ".join('"{}"'.format(each.replace('"', '""')) for each in triples)
            where.conditions.append(f"texts MATCH {where.value(terms)}")
        where.conditions.append(f"instr(text, {where.value(text)})")
        sql = f"""
            SELECT run.number FROM texts CROSS JOIN runs AS run ON run.number = texts.rowid
            WHERE {where} ORDER BY texts.rowid DESC LIMIT {limit:d}
        """
        return await self._read(sql, *where.values)

    def close(self) -> None:
        self._own.close()


def _create_texts(db: sqlite3.Connection) -> None:
    """Make the table that is searched. It is no part of a migration, since runs must work with a
    SQLite that has no trigram index. There, search reads the whole table."""
    if texts_are_indexed(db) is not None:
        return
    has_fts5 = ("ENABLE_FTS5",) in db.execute("PRAGMA compile_options").fetchall()
    if has_fts5 and sqlite3.sqlite_version_info >= (3, 34):
        options = "tokenize = 'trigram case_sensitive 1', detail = none, columnsize = 0"
        db.execute(f"CREATE VIRTUAL TABLE texts USING fts5(text, {options})")
    else:
        db.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, text TEXT NOT NULL)")
