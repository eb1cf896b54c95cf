"""Facts in SQL.

Each write logs the ids that it touched, so that any process catches up by reading only those.
"""

import abc
from collections.abc import Sequence
from typing import Any

from plainloop._util.aio import in_thread
from plainloop.memory.stores.base import Changes, Row

Step = tuple[str, Sequence[Sequence[object]]]  # a statement, and the values for each time it runs

_LOG = "INSERT INTO plainloop_fact_changes (owner, id) SELECT owner, id FROM plainloop_facts WHERE "
_DELETE = "DELETE FROM plainloop_facts WHERE "
_UPSERT = """
    INSERT INTO plainloop_facts AS old (owner, id, digest, text, key, source, created)
    VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (owner, digest) DO UPDATE SET
    text = excluded.text, created = excluded.created, key = coalesce(excluded.key, old.key),
    source = coalesce(excluded.source, old.source)
"""
COLUMNS = "id, digest, text, key, source, created, embedder"


class ChangeLog(abc.ABC):
    """Reading a table of facts, and the log of its changes."""

    table = "plainloop_facts"
    columns = COLUMNS

    @abc.abstractmethod
    async def read(self, sql: str, *values: object) -> list[Any]: ...

    def as_row(self, values: Sequence[Any]) -> Row:
        return Row(*values)

    async def changes(self, owner: str, cursor: object) -> Changes:
        sql = f"""
            SELECT seq, {self.columns} FROM (
                SELECT seq, id FROM plainloop_fact_changes WHERE owner = $1 AND seq >= $2
            ) AS log LEFT JOIN {self.table} USING (id) ORDER BY seq
        """
        log = await self.read(sql, owner, cursor) if cursor else []
        if log and log[0][0] == cursor:  # else the owner was forgotten, log and all
            touched = {entry[1]: self.as_row(entry[1:]) for entry in log[1:]}.values()
            gone = [row.id for row in touched if not row.text]
            return Changes(log[-1][0], [row for row in touched if row.text], gone)
        last = await self.read(
            "SELECT max(seq) FROM plainloop_fact_changes WHERE owner = $1", owner
        )
        rows = await self.read(f"SELECT {self.columns} FROM {self.table} WHERE owner = $1", owner)
        everything = await in_thread(lambda: list(map(self.as_row, rows)))
        return Changes(last[0][0] if last else None, everything, None)


class SQLStore(ChangeLog):
    """Facts whose rows hold their own text."""

    vector_value = "$3"

    @abc.abstractmethod
    async def write(self, owner: str, *steps: Step) -> None:
        """Run the steps in one transaction, one at a time for an owner, to order its log."""

    async def put(self, owner: str, rows: Sequence[Row]) -> list[Row]:
        replaced = "owner = $1 AND key = $2 AND digest <> $3"
        keyed = [(owner, row.key, row.digest) for row in rows if row.key]
        await self.write(
            owner,
            (_LOG + replaced, keyed),
            (_DELETE + replaced, keyed),
            (_UPSERT, [(owner, r.id, r.digest, r.text, r.key, r.source, r.created) for r in rows]),
            (_LOG + "owner = $1 AND digest = $2", [(owner, row.digest) for row in rows]),
        )
        places = ", ".join(f"${number + 2}" for number in range(len(rows)))
        sql = f"SELECT {COLUMNS} FROM plainloop_facts WHERE owner = $1 AND digest IN ({places})"
        return [Row(*row) for row in await self.read(sql, owner, *(row.digest for row in rows))]

    async def attach(self, owner: str, embedder: str, vectors: dict[str, Any]) -> None:
        sql = (
            f"UPDATE plainloop_facts SET embedder = $2, vector = {self.vector_value} WHERE id = $1"
        )
        await self.write(
            owner,
            (sql, [(fact_id, embedder, vector) for fact_id, vector in vectors.items()]),
            (_LOG + "id = $1", [(fact_id,) for fact_id in vectors]),
        )

    async def remove(self, owner: str | None, fact_id: str | None) -> int:
        match, value = ("owner = $1", owner) if fact_id is None else ("id = $1", fact_id)
        sql = f"SELECT owner, count(*) FROM plainloop_facts WHERE {match} GROUP BY owner"
        holder, count = next(iter(await self.read(sql, value)), (owner, 0))
        if fact_id is not None and not (count and owner in (None, holder)):
            return 0
        log = _LOG if fact_id else "DELETE FROM plainloop_fact_changes WHERE "
        await self.write(holder or "", (log + match, [(value,)]), (_DELETE + match, [(value,)]))
        return int(count)

    async def users(self, limit: int) -> list[str]:
        sql = "SELECT DISTINCT owner FROM plainloop_facts WHERE owner > '' ORDER BY owner LIMIT $1"
        return [row[0] for row in await self.read(sql, limit)]
