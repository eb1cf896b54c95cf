"""Finding runs for a worker: in PostgreSQL's queue, or by polling any other store."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from plainloop.errors import UnknownRun
from plainloop.protocols import Journal, RunRecord
from plainloop.runs.config import Definition, check_models
from plainloop.runs.load import load_state
from plainloop.worker.worker import Worker

POLL_SECONDS = 0.05

log = logging.getLogger("plainloop.worker")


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
            *(feed() for feed in feeders), *map(worker.watch_due_mail, worker.agents)
        )
    finally:
        worker.leaving.set()
        await left


async def _feeders(worker: Worker) -> list[Callable[[], Awaitable[None]]]:
    stores: dict[Any, list[Definition]] = {}
    for agent in worker.agents:
        # The agents of one PostgreSQL database share its queue.
        stores.setdefault(getattr(agent.journal, "server", agent.journal), []).append(agent)
    feeders: list[Callable[[], Awaitable[None]]] = []
    for store, agents in stores.items():
        if isinstance(store, Journal):
            await store.runs(limit=0)
            feeders.append(_Poller(worker, store, agents).poll)
        else:
            from plainloop.worker import postgres

            await postgres.join(store)
            feeders.append(functools.partial(postgres.feed, worker, store, agents))
    return feeders


class _Poller:
    """Feeds a worker from a store with no queue, such as SQLite."""

    def __init__(self, worker: Worker, journal: Journal, agents: list[Definition]) -> None:
        self._worker = worker
        self._journal = journal
        # A run of format 1 has no origin.
        self._agents = {
            (each.name, origin): each for each in agents for origin in (each.origin, "")
        }
        self._not_before: dict[str, tuple[float, float]] = {}  # by run: as of when, and the time

    async def poll(self) -> None:
        while not self._worker.leaving.is_set():
            began = time.monotonic()
            records = await self._journal.running()
            took = time.monotonic() - began
            await self._begin_those_in_turn(records)
            await self._worker.pause(max(POLL_SECONDS, 10 * took))

    async def _begin_those_in_turn(self, records: list[RunRecord]) -> None:
        known, now = self._not_before, time.monotonic()
        self._not_before = {each.id: known[each.id] for each in records if each.id in known}
        threads = set[object]()
        for record in sorted(records, key=lambda each: each.started):
            agent = self._agents.get((record.agent, record.origin))
            if not agent:
                continue
            as_of, not_before = self._not_before.get(record.id, (0, math.inf))
            if not_before == math.inf and as_of != record.updated:
                not_before = 0 if await self._was_submitted(record) else math.inf
                self._not_before[record.id] = record.updated, not_before
            thread = record.id if record.thread is None else (record.user, record.thread)
            if not_before == math.inf or thread in threads:
                continue
            threads.add(thread)
            if record.id not in self._worker.running and not_before < now:
                if not await self._worker.room():
                    break
                self._worker.begin(agent, record.id).add_done_callback(self._begin_the_next)
                self._not_before[record.id] = record.updated, time.monotonic() + 0.5

    def _begin_the_next(self, done: "asyncio.Task[RunRecord | None]") -> None:
        """Begin a thread's next turn without waiting for a poll."""
        worker = self._worker
        following = None if done.cancelled() or done.exception() else done.result()
        agent = self._agents.get((following.agent, following.origin)) if following else None
        has_room = len(worker.running) < worker.concurrency and not worker.leaving.is_set()
        if following and agent and has_room:
            worker.begin(agent, following.id).add_done_callback(self._begin_the_next)

    async def _was_submitted(self, record: RunRecord) -> bool:
        with contextlib.suppress(UnknownRun):  # it has just been deleted
            return (await load_state(self._journal, record.id)).submitted
        return False
