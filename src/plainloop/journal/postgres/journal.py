"""The journal in PostgreSQL. docs/deployment.md describes it.

A run's `holder` is the name of its process's lease. The lease only decides when a run may be taken
over. What keeps two holders from both going on is that each append checks the holder, and takes
the next `seq`.
"""

import asyncio
import contextlib
import functools
import itertools
import re
import time
from collections.abc import Sequence
from typing import Any

from plainloop.errors import PlainloopError, RunBusy
from plainloop.events import Event, Queued
from plainloop.journal import codec
from plainloop.journal.postgres.lease import HELD, Lease
from plainloop.journal.postgres.schema import COMMITS, migrate, spelled
from plainloop.journal.postgres.server import Conflict, MissingValue, Server, start, transaction
from plainloop.journal.postgres.url import check_url
from plainloop.journal.sql import (
    BY_RUN,
    CHANGING,
    COLUMNS,
    FIELDS,
    MAIL,
    SQLJournal,
    Statement,
    as_row,
    statements_for,
)
from plainloop.protocols import Changes, Mail, RunRecord

ABSENT_SECONDS = 1.5  # after a restart of the server, a live holder is back well within this
SLOW_SECONDS = 1
MAX_JOINED = 8  # statements that go to the server as one

# An append is one statement. If the run is not ours, `run` is empty and the missing number fails
# the whole of it, also what is joined to it at {others}.
_APPEND = """
    WITH run AS ({run}) {setup} {{others}}
    INSERT INTO plainloop_commits VALUES ((SELECT number FROM run), $3, $4, {digest})
"""
_ADD_SETUP = """, setup AS (
    INSERT INTO plainloop_setups SELECT $5, $6 WHERE $5::text IS NOT NULL ON CONFLICT DO NOTHING
)"""


def _append_with(change_to_run: str) -> str:
    return _APPEND.format(run=f"{change_to_run} RETURNING number", setup=_ADD_SETUP, digest="$5")


_STILL_MINE = "id = $1 AND holder IS NOT DISTINCT FROM $2"
_STEP = _APPEND.format(
    run=f"SELECT number FROM plainloop_runs WHERE {_STILL_MINE}", setup="", digest="NULL"
)
_PLACE = {name: f"${number}" for number, name in enumerate(FIELDS, 9)}
_CREATE = _append_with(f"""
    INSERT INTO plainloop_runs (holder, submitted, {COLUMNS})
    SELECT $7, $8, {", ".join(_PLACE.values())} WHERE $1::text IS NOT NULL
    AND NOT EXISTS (SELECT FROM plainloop_runs WHERE id = {_PLACE["parent"]} AND holder <> $2)
""")
_CHANGES = "".join(f", {name} = ${number}" for number, name in enumerate(CHANGING, 9))
_UPDATE = "UPDATE plainloop_runs SET holder = $7, submitted = submitted OR $8"
_RELIST = _append_with(f"{_UPDATE}{_CHANGES} WHERE {_STILL_MINE}")
_RECONFIGURE = _append_with(f"{_UPDATE} WHERE {_STILL_MINE}")
_UNREAD_MAIL = f"""
    SELECT {MAIL} FROM plainloop_mail AS mail WHERE run_id = ANY ($1) AND NOT taken ORDER BY number
"""
_IS_STORED = """
    SELECT true FROM plainloop_runs JOIN plainloop_commits ON run = number
    WHERE id = $1 AND seq = $2 AND events = $3
"""
_CLAIM = f"""
    WITH won AS (
        UPDATE plainloop_runs SET holder = $2, closed = false
        WHERE id = $1 AND (holder IS NULL OR holder = $2 OR (holder = $3 AND NOT {HELD}))
        RETURNING id
    ), dropped AS (DELETE FROM plainloop_mail WHERE run_id IN (TABLE won) AND kind = 'cancel')
    SELECT true FROM won
"""
_DELETE_RUNS = f"""
    WITH RECURSIVE tree(id) AS (
        SELECT unnest($1::text[])
        UNION SELECT plainloop_runs.id FROM plainloop_runs JOIN tree ON parent = tree.id
    ) DELETE FROM plainloop_runs WHERE id IN (TABLE tree) RETURNING number, id, {HELD}
"""
_DELETE_COMMITS = """
    WITH gone AS (DELETE FROM plainloop_commits WHERE run = ANY ($1) RETURNING setup)
    SELECT array_agg(DISTINCT setup) FROM gone
"""
_DELETE_SETUPS = """
    DELETE FROM plainloop_setups
    WHERE digest = ANY ($1) AND NOT EXISTS (SELECT FROM plainloop_commits WHERE setup = digest)
"""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class _Hold:
    """A run that this process holds, or is trying to."""

    def __init__(self, journal: "PostgresJournal") -> None:
        self.journal = journal
        self.holder: str | None = None  # as the store shows it
        self.busy = asyncio.Lock()
        self.unheard: list[Event] = []  # stored for a caller who may have been cancelled
        self.unheard_changes = Changes()


class Holder(Server):
    """This process, as the holder of runs in one database."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.holds: dict[str, _Hold] = {}
        self.has_queue = False
        self.lease = Lease(self, is_needed=lambda: bool(self.holds))
        self.name = self.lease.name
        self._asking_for_mail: set[str] = set()
        self._next_mail: asyncio.Task[list[Mail]] | None = None
        self._reading_mail = asyncio.Lock()

    async def set_up(self, db: Any) -> None:
        await migrate(db)

    async def install_queue(self, db: Any) -> None:
        from plainloop.journal.postgres import queue  # with PgQueuer, so late

        if not self.has_queue:
            await queue.install(db)
            self.has_queue = True

    def hold(self, run_id: str, journal: "PostgresJournal") -> _Hold:
        return self.holds.setdefault(run_id, _Hold(journal))

    async def mail(self, run_id: str) -> list[Mail]:
        """Read a run's mail. The runs that ask while a query is under way share the next one."""
        self._asking_for_mail.add(run_id)
        self._next_mail = self._next_mail or asyncio.create_task(self._read_mail())
        return [mail for mail in await self._next_mail if mail.run_id == run_id]

    async def _read_mail(self) -> list[Mail]:
        async with self._reading_mail:
            run_ids = list(self._asking_for_mail)
            self._asking_for_mail.clear()
            self._next_mail = None
            return [Mail(*row) for row in await self.fetch(_UNREAD_MAIL, run_ids)]

    async def close(self) -> None:
        await self.lease.stop()
        await super().close()


class PostgresJournal(SQLJournal):
    has_queue = True
    in_thread = """thread = $1 AND quote_nullable("user") = quote_nullable($2::text)"""
    whole = "floor({})::integer"
    commits = COMMITS
    share_lock = "FOR SHARE"

    def __init__(self, url: str) -> None:
        self._url = check_url(url)

    @property
    def server(self) -> Holder:
        return Holder.at(self._url)

    async def append(
        self,
        events: Sequence[Event],
        record: RunRecord | None,
        durable: bool,
        changes: Changes | None = None,
    ) -> None:
        """Store the events durably in any case: a server can crash while its workers go on."""
        began = time.monotonic()
        hold = await start(self._append(list(events), record, changes or Changes()))
        hold.unheard = []
        # A process that was frozen just after this commit must not act on it.
        if hold.holder and time.monotonic() - began > SLOW_SECONDS:
            sql = f"SELECT true FROM plainloop_runs WHERE {_STILL_MINE}"
            if not await self._query(sql, events[0].run_id, hold.holder):
                raise _taken_over(events[0].run_id)

    async def _append(
        self, events: list[Event], record: RunRecord | None, changes: Changes
    ) -> _Hold:
        run_id, server = events[0].run_id, self.server
        creates = events[0].seq == 0 and run_id not in server.holds
        if creates:
            server.hold(run_id, self).holder = server.name
        if not (hold := self._hold(run_id)):
            raise _taken_over(run_id)
        async with hold.busy:
            if creates and not _lets_go(events[-1]):
                await server.lease.take()
            repeated = len(hold.unheard) if events[: len(hold.unheard)] == hold.unheard else 0
            posted = [
                m for m in changes.posted if not repeated or m not in hold.unheard_changes.posted
            ]
            news = events[repeated:], record, changes.replace(posted=posted)
            if events[repeated:] and not await self._store(hold, *news):
                if creates:
                    del server.holds[run_id]
                raise _taken_over(run_id)
            hold.unheard = events
            hold.unheard_changes = changes
        return hold

    async def _store(
        self, hold: _Hold, events: list[Event], record: RunRecord | None, changes: Changes
    ) -> bool:
        server, first, last = self.server, events[0], events[-1]
        is_let_go = _lets_go(last)
        encoded, setup = codec.encode(events)
        body, holder = encoded.decode(), hold.holder
        if record:  # a run that stops or waits for a worker is let go in the same commit
            holder = server.name if record.outcome == "running" and not is_let_go else None
        sql, values = _STEP, list[object]([first.run_id, hold.holder, first.seq, body])
        if record or setup:
            sql = _RECONFIGURE
            is_submitted = any(map(_lets_go, events))
            values += [setup and setup[0], setup and setup[1].decode(), holder, is_submitted]
        if record and first.seq == 0:
            sql, values = _CREATE, [*values, *as_row(record)]
        elif record:
            sql, values = _RELIST, [*values, *(getattr(record, name) for name in CHANGING)]
        others = list(statements_for(changes, None if first.seq else record))
        job = record if isinstance(last, Queued) and last.is_for_workers else None
        attempts = itertools.count()

        async def write(db: Any) -> bool:
            is_retry = next(attempts) > 0
            with contextlib.suppress(Conflict, MissingValue):
                # The parts of one statement have no order, and mail must keep its own.
                if job or len(others) > MAX_JOINED or len(changes.posted) > 1:
                    await write_in_transaction(db)
                else:
                    await db.execute(*_joined(sql, values, others))
                return True
            # An attempt whose connection broke may have got through all the same.
            return bool(is_retry and await db.fetchval(_IS_STORED, first.run_id, first.seq, body))

        async def write_in_transaction(db: Any) -> None:
            if job:
                await server.install_queue(db)
            async with transaction(db):
                await db.execute(*_joined(sql, values, []))
                for statement, arguments in others:
                    await db.execute(spelled(statement), *arguments)
                if job:
                    await _add_job(db, job, last.seq)

        if stored := await server.run(write):
            hold.holder = holder
        return stored

    async def claim(self, run_id: str) -> bool:
        if not isinstance(run_id, str) or _NOT_TEXT.search(run_id):
            return False
        claiming = start(self._claim(run_id))
        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            if await claiming:  # nobody else is left to release it
                await self.release(run_id)
            raise

    async def _claim(self, run_id: str) -> bool:
        server = self.server
        if run_id in server.holds:
            return False
        hold = server.hold(run_id, self)
        try:
            await server.lease.take()
            won = await server.fetch(_CLAIM, run_id, server.name, None)
            if not won and (absent := await self._absent_holder(run_id)):
                await asyncio.sleep(ABSENT_SECONDS)
                if absent == await self._absent_holder(run_id):
                    won = await server.fetch(_CLAIM, run_id, server.name, absent)
            hold.holder = server.name if won else None
            return bool(won)
        finally:
            if not hold.holder:
                del server.holds[run_id]

    async def _absent_holder(self, run_id: str) -> object:
        sql = f"SELECT holder FROM plainloop_runs WHERE id = $1 AND NOT {HELD}"
        return await self.server.run(lambda db: db.fetchval(sql, run_id))

    async def release(self, run_id: str) -> None:
        with contextlib.suppress(TimeoutError):  # the server is away, and hears of it when back
            async with asyncio.timeout(2):
                await start(self._release(run_id))

    async def _release(self, run_id: str) -> None:
        if not (hold := self._hold(run_id)):
            return
        sql = "UPDATE plainloop_runs SET holder = NULL WHERE id = $1 AND holder = $2"
        async with hold.busy:
            # If this fails, the claim lapses with our lease.
            with contextlib.suppress(PlainloopError):
                if hold.holder:
                    await self.server.fetch(sql, run_id, hold.holder)
            if self._hold(run_id) is hold:
                del self.server.holds[run_id]

    async def is_held(self, run_id: str) -> bool:
        sql = f"SELECT true FROM plainloop_runs WHERE id = $1 AND {HELD}"
        return bool(await self._query(sql, run_id))

    async def mail(self, run_id: str) -> list[Mail]:
        return [] if _NOT_TEXT.search(run_id) else await start(self.server.mail(run_id))

    async def close_mailbox(self, run_id: str, closed: bool = True) -> list[Mail]:
        sql = f"SELECT {MAIL} FROM plainloop_close_mailbox($1, $2) AS mail ORDER BY number"
        return [Mail(*row) for row in await self._query(sql, run_id, closed)]

    async def delete(self, run_ids: Sequence[str]) -> None:
        async def remove(db: Any) -> None:
            async with transaction(db):
                gone = await db.fetch(_DELETE_RUNS, run_ids, timeout=3600)
                for _, run_id, held in gone:
                    if held or run_id in self.server.holds:
                        raise RunBusy(f"Run {run_id} is in progress: cancel it, then delete.")
                for table in BY_RUN:
                    sql = f"DELETE FROM plainloop_{table} WHERE run_id = ANY ($1)"
                    await db.execute(sql, [row[1] for row in gone], timeout=3600)
                setups = await db.fetchval(_DELETE_COMMITS, [row[0] for row in gone], timeout=3600)
                # So that no run takes up a setup between our look and our delete.
                await db.execute("LOCK plainloop_setups IN SHARE ROW EXCLUSIVE MODE")
                await db.execute(_DELETE_SETUPS, setups)

        if run_ids:
            await start(self.server.run(remove))

    async def aclose(self) -> None:
        async def close() -> None:
            if not self.server.holds:
                await self.server.close()

        await start(close())

    def _hold(self, run_id: str) -> _Hold | None:
        hold = self.server.holds.get(run_id)
        return hold if hold and hold.journal is self else None

    async def _query(self, sql: str, *values: object) -> list[Any]:
        if any(isinstance(value, str) and _NOT_TEXT.search(value) for value in values):
            return []  # PostgreSQL would refuse it, so no row holds it
        return await start(self.server.fetch(spelled(sql), *values))

    async def _execute(self, sql: str, *values: object) -> int:
        status: str = await start(self.server.run(lambda db: db.execute(spelled(sql), *values)))
        return int(status.rpartition(" ")[2])


def _lets_go(event: Event) -> bool:
    return isinstance(event, Queued) and not event.held


def _joined(sql: str, values: list[object], others: list[Statement]) -> list[Any]:
    """Make one statement of an append and its other changes. Return its text, then its values."""
    parts = []
    values = list(values)
    for index, (statement, arguments) in enumerate(others):
        parts.append(f", change_{index} AS ({_renumbered(statement, len(values))})")
        values += arguments
    return [sql.replace("{others}", "".join(parts)), *values]


@functools.lru_cache(256)
def _renumbered(statement: str, offset: int) -> str:
    return re.sub(r"\$(\d+)", lambda found: f"${int(found[1]) + offset}", spelled(statement))


async def _add_job(db: Any, run: RunRecord, seq: int) -> None:
    from plainloop.journal.postgres import queue  # with PgQueuer, so late

    is_new = seq == 0
    cause = "" if is_new else str(seq)
    await queue.add(db, [queue.NewJob(run.agent, run.origin, run.id, cause, goes_first=not is_new)])


def _taken_over(run_id: str) -> RunBusy:
    return RunBusy(f"Another process has taken over run {run_id}.")
