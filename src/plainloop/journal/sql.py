"""Reading a journal that is in SQL. SQLite and PostgreSQL share all of it but a few spellings."""

import abc
import re
import time
from datetime import datetime, timedelta
from typing import Any, ClassVar, Unpack

from plainloop.errors import SetupError
from plainloop.events import Event, Started
from plainloop.journal import Day, Filters, RunRecord, codec

FIELDS = RunRecord.__struct_fields__
COLUMNS = ", ".join(f'"{name}"' for name in FIELDS)
CHANGING = ("outcome", "reason", "steps", "tokens", "cost_cents", "seconds", "updated", "unstarted")

_TOP_LEVEL = "coalesce(parent, '') = ''"  # spelt so that no planner takes the index of parents
_CONDITIONS = {
    "older_than": "updated < {value}",
    "search": "lower(goal) LIKE lower({value}) ESCAPE '\\'",
    "before": "number < (SELECT number FROM {table} WHERE id = {value})",
}


class Queries(abc.ABC):
    table: ClassVar[str]  # of runs
    in_thread: ClassVar[str]  # the runs of the thread $1 and the user $2
    commits: ClassVar[str]  # from the seq {start} on, of the runs that meet {condition}
    whole: ClassVar[str]  # a number, rounded down

    @abc.abstractmethod
    async def _query(self, sql: str, *values: object) -> list[Any]: ...

    async def read(self, run_id: str, start: int = 0) -> list[Event]:
        sql = self.commits.format(condition="id = $1", start="$2")
        return codec.decode(await self._query(sql, run_id, start))

    async def read_earlier(self, started: Started) -> list[Event]:
        condition, values = self._earlier(started)
        sql = self.commits.format(condition=condition, start=0)
        return codec.decode(await self._query(sql, *values))

    async def count_earlier(self, started: Started) -> int:
        condition, values = self._earlier(started)
        rows = await self._query(f"SELECT count(*) FROM {self.table} WHERE {condition}", *values)
        return sum(count for (count,) in rows)

    async def end_of_thread(self, user: str | None, thread: str) -> list[RunRecord]:
        begun = f"SELECT turn FROM {self.table} WHERE {self.in_thread} AND NOT unstarted"
        last = f"coalesce(({begun} ORDER BY turn DESC LIMIT 1), 0)"
        return await self._records(
            f"{self.in_thread} AND turn >= {last} ORDER BY turn", thread, user
        )

    async def runs(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        top_level = filters.get("id") is None and filters.get("parent") is None
        conditions, values = [_TOP_LEVEL if top_level else "TRUE"], list[object]()
        for name, value in filters.items():
            if name not in Filters.__annotations__:  # only these names ever reach the SQL
                known = ", ".join(Filters.__annotations__)
                raise SetupError(f"There is no filter {name!r}; the filters are {known}.")
            if value is not None and name != "limit":
                values.append({"older_than": _cutoff, "search": _pattern}.get(name, str)(value))
                condition = _CONDITIONS.get(name, f'"{name}" = {{value}}')
                conditions.append(condition.format(table=self.table, value=f"${len(values)}"))
        sql = f"{' AND '.join(conditions)} ORDER BY number DESC"
        if (limit := filters.get("limit")) is None or limit < 0:
            return await self._records(sql, *values)
        return await self._records(f"{sql} LIMIT ${len(values) + 1}", *values, limit)

    async def days(self, since: float, agent: str | None, user: str | None) -> list[Day]:
        sql = f"""
            SELECT {self.whole.format("(started - $1) / 86400")}, outcome, count(*),
                coalesce(sum(cost_cents), 0.0), count(*) - count(cost_cents)
            FROM {self.table} WHERE started >= $1 AND {_TOP_LEVEL}
                AND (CAST($2 AS text) IS NULL OR agent = $2)
                AND (CAST($3 AS text) IS NULL OR "user" = $3) GROUP BY 1, 2
        """
        return [Day(*row) for row in await self._query(sql, since, agent, user)]

    async def ask_to_cancel(self, run_id: str) -> None:
        sql = f"UPDATE {self.table} SET cancel = TRUE WHERE id = $1 AND NOT cancel"
        await self._query(sql, run_id)

    def _earlier(self, started: Started) -> tuple[str, tuple[object, ...]]:
        values = started.thread, started.user, started.since, started.turn
        return f"{self.in_thread} AND turn >= $3 AND turn < $4", values

    async def _records(self, condition: str, *values: object) -> list[RunRecord]:
        rows = await self._query(f"SELECT {COLUMNS} FROM {self.table} WHERE {condition}", *values)
        return [RunRecord(*row[:-1], bool(row[-1])) for row in rows]  # type: ignore[call-arg]


def _pattern(search: object) -> str:
    if not (isinstance(search, str) and search):  # it would match, and delete, every run
        raise SetupError("search must be some text, or None.")
    return "%" + re.sub(r"[\\%_]", r"\\\g<0>", search.replace("\0", " ")) + "%"


def _cutoff(age: object) -> float:
    if isinstance(age, timedelta):
        return time.time() - age.total_seconds()
    if isinstance(age, datetime):
        return age.timestamp()
    raise SetupError(f"older_than must be a timedelta or a datetime, not {age!r}.")
