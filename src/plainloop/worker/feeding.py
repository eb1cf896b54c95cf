"""Finding runs for a worker: in PostgreSQL's queue, or by polling any other store."""

import asyncio
import contextlib
import logging
import time
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from plainloop.errors import UnknownRun
from plainloop.protocols import Journal, RunRecord
from plainloop.runs.config import Definition, check_models
from plainloop.runs.load import load_state
from plainloop.worker.worker import Worker

if TYPE_CHECKING:
    from plainloop.journal.postgres.journal import Holder

POLL_SECONDS = 0.04
RETRY_SECONDS = 0.5

log = logging.getLogger("plainloop.worker")


@runtime_checkable
class HasQueue(Protocol):
    """A journal on a server that keeps a queue of jobs."""

    @property
    def server(self) -> "Holder": ...


class Feeder(Protocol):
    async def prepare(self) -> None:
        """Check the store, or raise StoreError."""

    async def feed(self) -> None:
        """Give the worker runs until it leaves."""


async def work(worker: Worker) -> None:
    """Work until `worker.leaving` is set, and every run has been handed over."""
    # A worker with no key must not start, since it would escalate the whole queue.
    for agent in worker.agents:
        await check_models(agent)
    feeders = await _feeders(worker)
    names = ", ".join(agent.name for agent in worker.agents)
    log.info("Ready for runs of %s, %d at once.", names, worker.concurrency)
    left = asyncio.create_task(worker.leave())
    try:
        await asyncio.gather(
            *(feeder.feed() for feeder in feeders), *map(worker.watch_due_mail, worker.agents)
        )
    finally:
        worker.leaving.set()
        await left


async def _feeders(worker: Worker) -> list[Feeder]:
    polled: dict[Journal, list[Definition]] = {}
    queued: dict[Holder, list[Definition]] = {}  # the agents of one database share its queue
    for agent in worker.agents:
        if isinstance(agent.journal, HasQueue):
            queued.setdefault(agent.journal.server, []).append(agent)
        else:
            polled.setdefault(agent.journal, []).append(agent)

    feeders: list[Feeder] = [_Poller(worker, *each) for each in polled.items()]
    if queued:
        from plainloop.worker.postgres import QueueFeeder  # it needs the "postgres" extra

        feeders += [QueueFeeder(worker, *each) for each in queued.items()]
    for feeder in feeders:
        await feeder.prepare()
    return feeders


class _Seen(NamedTuple):
    """What a poller has found out about a run that has not ended."""

    updated: float  # as its record was then
    is_submitted: bool
    not_before: float = 0  # when to try it again, since another process may hold it


class _Poller:
    """Feeds a worker from a store with no queue, such as SQLite."""

    def __init__(self, worker: Worker, journal: Journal, agents: list[Definition]) -> None:
        self._worker = worker
        self._journal = journal
        # A run has no origin if it is of format 1, or was submitted by name alone.
        self._agents = {
            (each.name, origin): each for each in agents for origin in (each.origin, "")
        }
        self._seen: dict[str, _Seen] = {}

    async def prepare(self) -> None:
        await self._journal.runs(limit=0)

    async def feed(self) -> None:
        while not self._worker.leaving.is_set():
            began = time.thread_time()
            records = await self._journal.running()
            took = time.thread_time() - began
            if records or self._seen:
                await self._begin_those_in_turn(records)
            await asyncio.sleep(min(max(POLL_SECONDS, 10 * took), 1))

    async def _begin_those_in_turn(self, records: list[RunRecord]) -> None:
        now = time.monotonic()
        self._seen = {each.id: self._seen[each.id] for each in records if each.id in self._seen}
        threads = set[object]()
        # A run that has begun goes first, since its `started` was set again then.
        for record in sorted(records, key=lambda each: (each.unstarted, each.started)):
            agent = self._agents.get((record.agent, record.origin))
            if not agent:
                continue
            seen = await self._look_at(record)
            thread = record.id if record.thread is None else (record.user, record.thread)
            if not seen.is_submitted or thread in threads:
                continue
            threads.add(thread)
            if record.id not in self._worker.running and seen.not_before < now:
                if not await self._worker.room():
                    break
                self._worker.begin(agent, record.id).add_done_callback(self._begin_the_next)
                self._seen[record.id] = seen._replace(not_before=time.monotonic() + RETRY_SECONDS)

    async def _look_at(self, record: RunRecord) -> _Seen:
        seen = self._seen.get(record.id)
        if not seen or seen.updated != record.updated:
            is_submitted = (seen and seen.is_submitted) or await self._was_submitted(record)
            seen = self._seen[record.id] = _Seen(record.updated, is_submitted)
        return seen

    def _begin_the_next(self, done: "asyncio.Task[RunRecord | None]") -> None:
        """Begin a thread's next turn without waiting for a poll."""
        worker = self._worker
        following = None if done.cancelled() or done.exception() else done.result()
        agent = self._agents.get((following.agent, following.origin)) if following else None
        if following and agent and worker.has_room:
            worker.begin(agent, following.id).add_done_callback(self._begin_the_next)

    async def _was_submitted(self, record: RunRecord) -> bool:
        with contextlib.suppress(UnknownRun):  # it has just been deleted
            return (await load_state(self._journal, record.id)).submitted
        return False
