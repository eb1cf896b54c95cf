"""A journal in SQL. SQLite and PostgreSQL share all of this but a few spellings.

`{p}` in a statement stands for the prefix of the tables' names.
"""

import abc
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, ClassVar, Unpack, get_args

import msgspec

from plainloop._util.text import encodable, short_hash
from plainloop.errors import SetupError
from plainloop.events import Approver, Event, Goal, ItemKind, Queued, Received, Started
from plainloop.items import with_related
from plainloop.journal import codec
from plainloop.messages import Json, as_json
from plainloop.protocols import (
    CallRecord,
    Changes,
    Filters,
    Mail,
    Pending,
    PendingFilters,
    ReplyRecord,
    RunRecord,
)

Statement = tuple[str, tuple[object, ...]]

UNCLAIMED_SECONDS = 30 * 86400  # a delivery that nothing waits for is kept this long
MAX_LATER_MESSAGES = 50
_PIECES_AT_ONCE = 100


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _places(count: int, after: int = 0) -> str:
    return ", ".join(f"${after + number}" for number in range(1, count + 1))


FIELDS = RunRecord.__struct_fields__
COLUMNS = _quoted(FIELDS)
CHANGING = (
    "turn", "outcome", "reason", "steps", "tokens", "cost_cents", "seconds", "started", "updated",
    "unstarted", "conversation", "origin",
)  # fmt: skip
# The tables whose rows go when their run does.
BY_RUN = ("calls", "replies", "mail", "labels", "pieces")

_CALL_FIELDS = (*CallRecord.__struct_fields__, "kind", "approver")
_CHOICES = {"kind": get_args(ItemKind), "approver": get_args(Approver)}
_CALLS = _quoted(CallRecord.__struct_fields__)
_REPLIES = _quoted(ReplyRecord.__struct_fields__)
MAIL = ", ".join(f'mail."{name}"' for name in Mail.__struct_fields__)
_PUT_CALL = f"""
    INSERT INTO {{p}}calls ({_quoted(_CALL_FIELDS)}) VALUES ({_places(len(_CALL_FIELDS))})
    ON CONFLICT (run_id, call_id) DO UPDATE
    SET {", ".join(f'"{name}" = excluded."{name}"' for name in _CALL_FIELDS[2:])}
"""
_ADD_REPLY = (
    f"INSERT INTO {{p}}replies ({_REPLIES}) VALUES ({_places(len(ReplyRecord.__struct_fields__))})"
)
_ADD_MAIL = "INSERT INTO {p}mail (run_id, kind, body, due, created) VALUES ($1, $2, $3, $4, $5)"
_UNREAD_MAIL = (
    f"SELECT {MAIL} FROM {{p}}mail AS mail WHERE run_id = $1 AND NOT taken ORDER BY number"
)
_TAKE_MAIL = "UPDATE {p}mail SET taken = TRUE, body = '', due = NULL WHERE number = $1"

TOP_LEVEL = "coalesce(parent, '') = ''"  # spelt so that no planner takes the index of parents
_HAS_LABEL = "run.id IN (SELECT run_id FROM {p}labels WHERE label = {value})"
_RUN_CONDITIONS = {
    "origin": "origin IN ('', {value})",
    "older_than": "updated < {value}",
    "search": "lower(goal) LIKE lower({value}) ESCAPE '\\'",
    "before": "number < (SELECT number FROM {p}runs WHERE id = {value})",
}
_ITEM_CONDITIONS = {
    "run_id": "item.top_run_id = {value}",
    "conversation": "item.conversation = {value}",
    "older_than": "item.at < {value}",
    "after": "item.at > {value}",
    "origin": "origin IN ('', {value})",
}


class SQLJournal(abc.ABC):
    in_thread: ClassVar[str]  # the runs of the thread $1 and the user $2
    commits: ClassVar[str]  # from the seq {start} on, of the runs that meet {condition}
    whole: ClassVar[str]  # a number, rounded down
    share_lock: ClassVar[str] = ""  # keeps the selected row as it is until the statement ends
    ordered_join: ClassVar[str] = "JOIN"  # one that starts from the table on its left
    has_queue: ClassVar[bool] = False  # of jobs for workers

    @abc.abstractmethod
    async def _query(self, sql: str, *values: object) -> list[Any]: ...

    @abc.abstractmethod
    async def _execute(self, sql: str, *values: object) -> int:
        """Run one statement, and count the rows that it changed."""

    @abc.abstractmethod
    async def is_held(self, run_id: str) -> bool: ...

    # Events and runs.

    async def read(self, run_id: str, start: int = 0) -> list[Event]:
        sql = self.commits.format(condition="id = $1", start="$2")
        events = codec.decode(await self._query(sql, run_id, start))
        return [event for event in events if event.seq >= start]  # a pack may begin earlier

    async def read_earlier(self, started: Started) -> list[Event]:
        condition, values = self._earlier(started)
        sql = self.commits.format(condition=condition, start=0)
        return codec.decode(await self._query(sql, *values))

    async def count_earlier(self, started: Started) -> int:
        condition, values = self._earlier(started)
        rows = await self._query(f"SELECT count(*) FROM {{p}}runs WHERE {condition}", *values)
        return sum(count for (count,) in rows)

    async def end_of_thread(self, user: str | None, thread: str) -> list[RunRecord]:
        begun = f"SELECT turn FROM {{p}}runs WHERE {self.in_thread} AND NOT unstarted"
        last = f"coalesce(({begun} ORDER BY turn DESC LIMIT 1), 0)"
        condition = f"{self.in_thread} AND turn >= {last} ORDER BY turn"
        return await self._records(condition, thread, user)

    async def runs(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        conditions, values = _conditions(filters, Filters, _RUN_CONDITIONS)
        if filters.get("id") is None and filters.get("parent") is None:
            conditions.append(TOP_LEVEL)
        sql = f"{' AND '.join(conditions)} ORDER BY number DESC"
        if (limit := filters.get("limit")) is None or limit < 0:
            return await self._records(sql, *values)
        return await self._records(f"{sql} LIMIT ${len(values) + 1}", *values, limit)

    async def running(self) -> list[RunRecord]:
        # "+ 0" keeps a planner from walking all runs just to have them in order.
        condition = f"outcome = 'running' AND turn >= 0 AND {TOP_LEVEL} ORDER BY number + 0"
        return await self._records(condition)

    def _earlier(self, started: Started) -> tuple[str, tuple[object, ...]]:
        values = started.thread, started.user, started.since, started.turn
        return f"{self.in_thread} AND turn >= $3 AND turn < $4", values

    async def _records(self, condition: str, *values: object) -> list[RunRecord]:
        sql = f"SELECT {COLUMNS} FROM {{p}}runs AS run WHERE {condition}"
        return list(map(as_record, await self._query(sql, *values)))

    # Open items and writes.

    async def pending(self, **filters: Unpack[PendingFilters]) -> list[Pending]:
        conditions, values = _conditions(filters, PendingFilters, _ITEM_CONDITIONS)
        limit = filters.get("limit")
        limit = 2**62 if limit is None or limit < 0 else limit
        selection = f"""
            SELECT item.conversation, item.top_run_id, item.run_id, item.status, item.item
            FROM {{p}}calls AS item {self.ordered_join} {{p}}runs AS run ON run.id = item.top_run_id
            WHERE item.item IS NOT NULL AND {" AND ".join(conditions)}
            ORDER BY item.at LIMIT ${len(values) + 1}
        """
        asked_for = limit
        while True:  # writes under way take up places, and are not items
            rows = await self._query(selection, *values, asked_for)
            found = await self._open_items(rows)
            if len(found) >= limit or len(rows) < asked_for:
                break
            asked_for += limit
        if not found:
            return []

        chosen = f"WITH chosen AS ({selection})"
        same_conversation = "conversation IN (SELECT conversation FROM chosen)"
        sql = f"""
            {chosen} SELECT conversation, top_run_id, run_id, status, item FROM {{p}}calls
            WHERE item IS NOT NULL AND {same_conversation} ORDER BY at
        """
        all_open = await self._open_items(await self._query(sql, *values, asked_for))
        said = await self._later_messages(chosen, *values, asked_for)
        shown = []
        for conversation, item in found[:limit]:
            texts = said.get(conversation, []) + said.get(f"mail {item.run_id}", [])
            texts.sort(key=lambda pair: pair[0])
            later = [text for at, text in texts if at > item.since]
            shown.append((conversation, item.replace(later_messages=later[-MAX_LATER_MESSAGES:])))
        return with_related(shown, all_open)

    async def _open_items(self, rows: list[Any]) -> list[tuple[str, Pending]]:
        return [
            (conversation, msgspec.json.decode(item, type=Pending))
            for conversation, _, run_id, status, item in rows
            if status != "running" or not await self.is_held(run_id)
        ]

    async def _later_messages(
        self, chosen: str, *values: object
    ) -> dict[str, list[tuple[float, str]]]:
        """Gather what users have said, by conversation; and what was sent, by "mail <run>"."""
        said: dict[str, list[tuple[float, str]]] = {}
        sql = f"""
            {chosen}, opened AS (
                SELECT conversation, min(at) AS at FROM {{p}}calls WHERE item IS NOT NULL
                AND conversation IN (SELECT conversation FROM chosen) GROUP BY 1
            ) SELECT run.conversation, run.started, run.goal, run.id
            FROM opened {self.ordered_join} {{p}}runs AS run
                ON run.conversation = opened.conversation
            WHERE run.started > opened.at AND run.turn >= 0 AND run.goal <> '' ORDER BY run.started
        """
        for conversation, at, goal, run_id in await self._query(sql, *values):
            text = await self._whole_goal(run_id) if goal.endswith("…") else goal
            said.setdefault(conversation, []).append((at, text))
        sql = f"""
            {chosen} SELECT run_id, created, body FROM {{p}}mail WHERE kind = 'message'
            AND run_id IN (SELECT top_run_id FROM chosen) ORDER BY number
        """
        taken_at: dict[str, list[float]] = {}
        for run_id, at, body in await self._query(sql, *values):
            if body:
                text = msgspec.json.decode(body)["goal"]["text"]
                said.setdefault(f"mail {run_id}", []).append((at, text))
            else:  # the run has taken it, and has the text among its events
                taken_at.setdefault(run_id, []).append(at)
        for run_id, times in taken_at.items():
            texts = [each.text for each in await self.read(run_id) if isinstance(each, Received)]
            newest_first = zip(reversed(times), reversed(texts), strict=False)
            said.setdefault(f"mail {run_id}", []).extend(newest_first)
        return said

    async def _whole_goal(self, run_id: str) -> str:
        for event in await self.read(run_id):
            goal = event.goal if isinstance(event, Queued) else event
            if isinstance(goal, Goal):
                return goal.text
        return ""

    async def similar_writes(
        self, conversation: str, name: str, signature: str
    ) -> list[CallRecord]:
        same = "{p}calls WHERE conversation = $1 AND signature = $3"
        last_return = f"SELECT at FROM {same} AND status = 'returned' ORDER BY at DESC LIMIT 1"
        sql = f"""
            SELECT {_CALLS} FROM {same} AND status IS NOT NULL
            AND at >= coalesce(({last_return}), 0)
            UNION SELECT {_CALLS} FROM {{p}}calls WHERE conversation = $1 AND name = $2
            AND item IS NOT NULL AND (status IN ('running', 'doubt') OR signature = $3)
            ORDER BY at DESC
        """
        return list(map(_as_write, await self._query(sql, conversation, name, signature)))

    async def writes_since(self, conversation: str, at: float) -> list[CallRecord]:
        sql = f"""
            SELECT {_CALLS} FROM {{p}}calls
            WHERE conversation = $1 AND at > $2 AND status = 'returned' ORDER BY at
        """
        return list(map(_as_write, await self._query(sql, conversation, at)))

    # Replies.

    async def find_reply(self, reply: str, goal: str, transcript: str) -> ReplyRecord | None:
        sql = f"SELECT {_REPLIES} FROM {{p}}replies WHERE reply = $1 AND goal = $2"
        newest = "ORDER BY at DESC LIMIT 1"
        rows = await self._query(f"{sql} AND transcript = $3 {newest}", reply, goal, transcript)
        rows = rows or await self._query(f"{sql} {newest}", reply, goal)
        return ReplyRecord(*rows[0]) if rows else None

    async def add_reply(self, record: ReplyRecord) -> None:
        await self._execute(_ADD_REPLY, *msgspec.structs.astuple(record))

    async def is_trusted_reply(self, reply: str) -> bool:
        sql = "SELECT 1 FROM {p}replies WHERE reply = $1 AND trusted LIMIT 1"
        return bool(await self._query(sql, reply))

    # The mailbox.

    async def post(self, mail: Mail) -> bool:
        is_open = "NOT closed AND outcome <> 'done' AND coalesce(reason, '') <> 'superseded'"
        sql = f"""
            INSERT INTO {{p}}mail (run_id, kind, body, key, created)
            SELECT id, $2, $3, $4, $5 FROM {{p}}runs
            WHERE id = $1 AND {is_open if mail.kind == "message" else "TRUE"} {self.share_lock}
            ON CONFLICT DO NOTHING
        """
        key = os.urandom(16).hex()  # so that a statement which is sent twice adds one row
        await self._execute(sql, mail.run_id, mail.kind, mail.body, key, time.time())
        return bool(await self._mail("key = $1", key))

    async def mail(self, run_id: str) -> list[Mail]:
        return [Mail(*row) for row in await self._query(_UNREAD_MAIL, run_id)]

    async def close_mailbox(self, run_id: str, closed: bool = True) -> list[Mail]:
        await self._execute("UPDATE {p}runs SET closed = $2 WHERE id = $1", run_id, closed)
        return await self.mail(run_id)

    async def deliver(self, key: str, body: str) -> Mail:
        await self._drop_unclaimed()
        sql = """
            INSERT INTO {p}mail AS mail (kind, key, body, created) VALUES ('delivery', $1, $2, $3)
            ON CONFLICT (key) DO UPDATE SET body = $2, due = $3 WHERE mail.body IS NULL
        """
        await self._execute(sql, key, body, time.time())
        return (await self._mail("key = $1", key))[0]

    async def expect(self, mail: Mail) -> Mail:
        await self._drop_unclaimed()
        sql = """
            INSERT INTO {p}mail AS mail (kind, key, run_id, waiter, due, created)
            VALUES ('delivery', $1, $2, $3, $4, $5) ON CONFLICT (key) DO UPDATE
            SET run_id = $2, waiter = $3, due = CASE WHEN mail.body IS NULL THEN $4 ELSE $5 END
            WHERE mail.run_id IS NULL OR (mail.run_id = $2 AND mail.waiter = $3 AND NOT mail.taken)
        """
        await self._execute(sql, mail.key, mail.run_id, mail.waiter, mail.due, time.time())
        return (await self._mail("key = $1", mail.key))[0]

    async def due(self, agent: str, origin: str, limit: int, kind: str = "") -> list[Mail]:
        sql = f"""
            SELECT {MAIL} FROM {{p}}mail AS mail
            {self.ordered_join} {{p}}runs AS run ON run.id = mail.run_id
            WHERE mail.due <= $1 AND agent = $2 AND origin IN ('', $3) AND $5 IN ('', mail.kind)
            ORDER BY mail.due LIMIT $4
        """
        rows = await self._query(sql, time.time(), agent, origin, limit, kind)
        return [Mail(*row) for row in rows]

    async def postpone(self, mail: Mail, due: float | None) -> bool:
        sql = "UPDATE {p}mail SET due = $3 WHERE number = $1 AND due = $2"
        return bool(await self._execute(sql, mail.number, mail.due, due))

    async def discard(self, mail: Mail) -> None:
        await self._execute("DELETE FROM {p}mail WHERE number = $1", mail.number)

    async def _mail(self, condition: str, *values: object) -> list[Mail]:
        sql = f"SELECT {MAIL} FROM {{p}}mail AS mail WHERE {condition}"
        return [Mail(*row) for row in await self._query(sql, *values)]

    async def _drop_unclaimed(self) -> None:
        sql = "DELETE FROM {p}mail WHERE run_id IS NULL AND created < $1"
        await self._execute(sql, time.time() - UNCLAIMED_SECONDS)

    # Text on its way to followers. It is kept as JSON, since PostgreSQL refuses some characters.

    async def add_pieces(self, pieces: Sequence[tuple[str, int, int, str]]) -> None:
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            rows, values = [], list[object]()
            for *place, text in pieces[first : first + _PIECES_AT_ONCE]:
                rows.append(f"({_places(4, after=len(values))})")
                values += [*place, json.dumps(text)]
            sql = f"INSERT INTO {{p}}pieces VALUES {', '.join(rows)} ON CONFLICT DO NOTHING"
            await self._execute(sql, *values)

    async def read_pieces(self, run_id: str, seq: int, position: int) -> list[tuple[int, str]]:
        sql = """
            SELECT start, text FROM {p}pieces
            WHERE run_id = $1 AND seq = $2 AND start >= $3 ORDER BY start
        """
        rows = await self._query(sql, run_id, seq, position)
        return [(start, json.loads(text)) for start, text in rows]

    async def drop_pieces(self, run_ids: Sequence[str]) -> None:
        for first in range(0, len(run_ids), _PIECES_AT_ONCE):
            some = run_ids[first : first + _PIECES_AT_ONCE]
            sql = f"DELETE FROM {{p}}pieces WHERE run_id IN ({_places(len(some))})"
            await self._execute(sql, *some)

    # Shared values.

    async def get(self, name: str) -> str | None:
        rows = await self._query("SELECT value FROM {p}shared WHERE name = $1", name)
        return str(rows[0][0]) if rows else None

    async def swap(self, name: str, old: str | None, new: str | None) -> bool:
        if old is None:
            sql = "INSERT INTO {p}shared VALUES ($1, $2) ON CONFLICT DO NOTHING"
            return bool(await self._execute(sql, name, new))
        if new is None:
            sql = "DELETE FROM {p}shared WHERE name = $1 AND value = $2"
            return bool(await self._execute(sql, name, old))
        sql = "UPDATE {p}shared SET value = $3 WHERE name = $1 AND value = $2"
        return bool(await self._execute(sql, name, old, new))


def statements_for(
    changes: Changes | None, new_run: RunRecord | None = None
) -> Iterator[Statement]:
    """Yield what an append runs in the same transaction as its events."""
    for label in _labels(new_run.metadata) if new_run else ():
        assert new_run
        yield "INSERT INTO {p}labels VALUES ($1, $2)", (label, new_run.id)
    if not changes:
        return
    for call in changes.calls:
        *fields, item = msgspec.structs.astuple(call)
        shown = (
            (msgspec.json.encode(item).decode(), item.kind, item.approver) if item else (None,) * 3
        )
        yield _PUT_CALL, (*fields, *shown)
    for reply in changes.replies:
        yield _ADD_REPLY, msgspec.structs.astuple(reply)
    for mail in changes.posted:
        yield _ADD_MAIL, (mail.run_id, mail.kind, mail.body, mail.due, time.time())
    for number in changes.taken:
        yield _TAKE_MAIL, (number,)


def as_row(record: RunRecord) -> tuple[object, ...]:
    *fields, metadata = msgspec.structs.astuple(record)
    return (*fields, msgspec.json.encode(metadata).decode() if metadata else None)


def as_record(row: Any) -> RunRecord:
    *fields, metadata = row
    record = RunRecord(*fields)
    decoded = msgspec.json.decode(metadata) if metadata else {}
    return record.replace(unstarted=bool(record.unstarted), metadata=decoded)


def _as_write(row: Any) -> CallRecord:
    return CallRecord(*row[:-1])


def _conditions(
    filters: Mapping[str, Any], known: type, special: Mapping[str, str]
) -> tuple[list[str], list[object]]:
    """Turn filters into SQL conditions and their values."""
    conditions, values = ["TRUE"], list[object]()
    for name, given in filters.items():
        if name not in known.__annotations__:  # only these names ever reach the SQL
            names = ", ".join(known.__annotations__)
            raise SetupError(f"There is no filter {name!r}; the filters are {names}.")
        if given is None or name == "limit":
            continue
        condition = _HAS_LABEL if name == "metadata" else special.get(name, f'"{name}" = {{value}}')
        for value in _filter_values(name, given):
            values.append(value)
            conditions.append(condition.replace("{value}", f"${len(values)}"))
    return conditions, values


def _filter_values(name: str, given: Any) -> list[Any]:
    if name == "metadata":
        if not isinstance(given, dict):
            raise SetupError('The filter metadata takes a dict, such as {"ticket": "T-7"}.')
        return _labels(msgspec.json.decode(as_json(given, "metadata", 100_000)))
    # A misspelt choice would look like an empty inbox.
    if name in _CHOICES and given not in _CHOICES[name]:
        choices = ", ".join(_CHOICES[name])
        raise SetupError(f"The filter {name} takes one of {choices}, not {given!r}.")
    if name == "older_than":
        return [_cutoff(given)]
    if name == "after":
        if not isinstance(given, int | float):
            raise SetupError(f"after must be the `since` of an item, not {given!r}.")
        return [float(given)]
    return [encodable(like_pattern(given) if name == "search" else str(given))]


def _labels(metadata: Json) -> list[str]:
    return [
        short_hash(msgspec.json.encode(pair, order="sorted").decode()) for pair in metadata.items()
    ]


def like_pattern(search: object) -> str:
    if not (isinstance(search, str) and search):  # it would match, and delete, every run
        raise SetupError("search must be some text, or None.")
    return "%" + re.sub(r"[\\%_]", r"\\\g<0>", search.replace("\0", " ")) + "%"


def _cutoff(age: object) -> float:
    if isinstance(age, timedelta):
        return time.time() - age.total_seconds()
    if isinstance(age, datetime):
        return age.timestamp()
    raise SetupError(f"older_than must be a timedelta or a datetime, not {age!r}.")
