"""The SQL for the list of runs that SQLite and PostgreSQL share. Each `?` takes one value."""

import time
from datetime import datetime, timedelta

from plainloop.errors import SetupError
from plainloop.events import Started
from plainloop.journal import Filters, RunRecord, like_pattern

FIELDS = RunRecord.__struct_fields__
COLUMNS = ", ".join(f'"{name}"' for name in FIELDS)
CHANGING = ("outcome", "reason", "steps", "tokens", "cost_cents", "seconds", "updated", "unstarted")

_CONDITIONS = {
    "older_than": "updated < ?",
    "search": "lower(goal) LIKE lower(?) ESCAPE '\\'",
    "before": "number < (SELECT number FROM {runs} WHERE id = ?)",
}


def select(table: str, filters: Filters) -> tuple[str, list[object]]:
    """The query for `Journal.runs`, and its values."""
    top_level = filters.get("id") is None and filters.get("parent") is None
    # The coalesce keeps a planner from choosing the index of parents.
    conditions, values = ["coalesce(parent, '') = ''" if top_level else "TRUE"], list[object]()
    for name, value in filters.items():
        if name not in Filters.__annotations__:  # only these names ever reach the SQL
            known = ", ".join(Filters.__annotations__)
            raise SetupError(f"There is no filter {name!r}; the filters are {known}.")
        if value is not None and name != "limit":
            conditions.append(_CONDITIONS.get(name, f'"{name}" = ?').format(runs=table))
            values.append({"older_than": _cutoff, "search": like_pattern}.get(name, str)(value))
    limit, where = filters.get("limit"), " AND ".join(conditions)
    sql = f"SELECT {COLUMNS} FROM {table} WHERE {where} ORDER BY number DESC"
    return (sql, values) if limit is None or limit < 0 else (f"{sql} LIMIT ?", [*values, limit])


def earlier(started: Started) -> tuple[object, ...]:
    """The values that pick out the earlier runs that a run's conversation holds."""
    return started.thread, started.user, started.since, started.turn


def _cutoff(age: object) -> float:
    if isinstance(age, timedelta):
        return time.time() - age.total_seconds()
    if isinstance(age, datetime):
        return age.timestamp()
    raise SetupError(f"older_than must be a timedelta or a datetime, not {age!r}.")
