"""Feeding a worker from the queue in PostgreSQL, and repairing that queue."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from plainloop.errors import StoreError
from plainloop.journal.postgres import queue
from plainloop.journal.postgres.journal import Holder
from plainloop.journal.postgres.lease import HELD
from plainloop.journal.postgres.server import CONNECTION_ERRORS, PATIENCE_SECONDS, start
from plainloop.protocols import RunRecord
from plainloop.runs.config import Definition
from plainloop.worker.worker import Worker

START_SECONDS = 10  # a worker may start during a restart of the server
BATCH = 20
UPKEEP_SECONDS = 1
# Behind a pooler no notification arrives. So a worker asks, and more often if it has had work.
BUSY_POLL_SECONDS = 0.03  # for all such workers together
IDLE_POLL_SECONDS = 0.25
BUSY_FOR_SECONDS = 60

log = logging.getLogger("plainloop.worker")

_ANY_UNHELD = """
    SELECT FROM plainloop_runs
    WHERE outcome = 'running' AND turn >= 0 AND submitted AND holder IS NULL LIMIT 1
"""
_BUSY_WORKERS = f"""
    SELECT count(*) FROM plainloop_leases
    WHERE is_worker AND expires > now() - interval '{BUSY_FOR_SECONDS} seconds'
"""
# The oldest submitted runs whose turn it is, and that no live process holds.
_UNATTENDED = f"""
    SELECT agent, origin, id FROM plainloop_runs AS run
    WHERE outcome = 'running' AND turn >= 0 AND submitted AND NOT {HELD}
    AND (agent, origin) IN (SELECT * FROM unnest($1::text[], $2::text[]))
    AND (thread IS NULL OR NOT EXISTS (
        SELECT FROM plainloop_runs WHERE outcome = 'running' AND submitted
        AND turn >= 0 AND turn < run.turn
        AND thread = run.thread AND quote_nullable("user") = quote_nullable(run."user")
    )) ORDER BY number LIMIT 200
"""


class QueueFeeder:
    """Gives a worker the jobs of the agents that share one database."""

    def __init__(self, worker: Worker, server: Holder, agents: list[Definition]) -> None:
        self._worker = worker
        self._server = server
        # A run has no origin if it is of format 1, or was submitted by name alone.
        named = {(each.name, origin): each for each in agents for origin in (each.origin, "")}
        self._names = list(named)
        self._agents = {queue.entrypoint(*name): agent for name, agent in named.items()}
        self._consumer = queue.Consumer(self._agents)
        self._look_now = asyncio.Event()
        self._last_job = -math.inf
        self._busy_workers = 1
        self._has_left = False
        # These belong to the pools' loop.
        self._jobs: dict[int, queue.Job] = {}  # in progress
        self._finished: list[queue.Job] = []

    async def prepare(self) -> None:
        """Check the database, and from then on wait out any outage."""
        server = self._server
        server.lease.is_worker = True
        server.expected = True
        server.patience = START_SECONDS
        await start(server.run(server.install_queue))
        server.patience = math.inf

    async def feed(self) -> None:
        """Take jobs until the worker leaves, and keep them until their runs are handed over."""
        worker = self._worker
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake)
        # On the pools' loop, so that a tool that blocks the worker's does not make it look dead.
        upkeep = start(self._keep_up(wake))
        taking = asyncio.create_task(self._take_jobs())
        leaving = asyncio.create_task(worker.leaving.wait())
        try:
            await asyncio.wait([taking, leaving], return_when=asyncio.FIRST_COMPLETED)
            if taking.done():
                taking.result()
        finally:
            taking.cancel()
            leaving.cancel()
            self._server.patience = PATIENCE_SECONDS
            self._has_left = True
        await upkeep

    def _wake(self) -> None:
        self._look_now.set()

    async def _take_jobs(self) -> None:
        while not self._worker.leaving.is_set():
            self._look_now.clear()
            if not (room := min(await self._worker.room(), BATCH)):
                continue
            try:
                jobs = await start(self._take(room))
            except StoreError as error:
                log.warning("The queue cannot be read, and we keep trying. %s", error)
                await self._worker.pause(10)
                continue
            for job in jobs:
                while not await self._worker.room():  # due mail may have taken it meanwhile
                    if self._worker.leaving.is_set():
                        return
                work = self._worker.begin(self._agents[job.entrypoint], queue.run_id_of(job))
                work.add_done_callback(functools.partial(self._on_done, job))
                self._last_job = time.monotonic()
            if len(jobs) < room:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(UPKEEP_SECONDS):  # an abandoned job wakes nobody
                        await self._look_now.wait()

    def _poll_seconds(self) -> float:
        if not self._is_busy():
            return IDLE_POLL_SECONDS
        return min(BUSY_POLL_SECONDS * max(self._busy_workers, 1), IDLE_POLL_SECONDS)

    def _is_busy(self) -> bool:
        return time.monotonic() - self._last_job < BUSY_FOR_SECONDS

    def _on_done(self, job: queue.Job, work: "asyncio.Task[RunRecord | None]") -> None:
        following = None if work.cancelled() or work.exception() else work.result()
        start(self._finish(job, following))

    # The rest runs on the pools' loop.

    async def _take(self, count: int) -> list[queue.Job]:
        jobs = await self._server.run(lambda db: self._consumer.take(db, count))
        new = [job for job in jobs if job.id not in self._jobs]  # an outage ages our own too
        self._jobs.update((job.id, job) for job in new)
        return new

    async def _finish(self, job: queue.Job, following: RunRecord | None) -> None:
        """Note that a job is done, and add one for the next run of its thread."""
        self._finished.append(job)
        if following:
            new = queue.NewJob(following.agent, following.origin, following.id, f"after {job.id}")
            with contextlib.suppress(StoreError):  # then the repair adds it
                await self._server.run(lambda db: queue.add(db, [new]))

    async def _keep_up(self, wake: Callable[[], object]) -> None:
        watching = asyncio.create_task(self._watch(wake))
        next_repair = next_clearing = 0.0
        while self._worker.running or not self._has_left:
            began = time.monotonic()
            with contextlib.suppress(StoreError):  # taking jobs reports it
                await self._server.run(self._report_jobs)
                if self._is_busy() and not self._server.is_direct:
                    [(self._busy_workers,)] = await self._server.fetch(_BUSY_WORKERS)
                if began >= next_repair and not self._has_left:
                    await self._server.run(self._repair)
                    # A long backlog makes the search slow, and so it is made less often.
                    next_repair = began + min(20 * (time.monotonic() - began), 10)
                if began >= next_clearing:
                    await self._server.run(self._consumer.clear_log)
                    next_clearing = began + 60
            await asyncio.sleep(UPKEEP_SECONDS)
        watching.cancel()
        with contextlib.suppress(StoreError):
            await self._server.run(self._report_jobs)

    async def _report_jobs(self, db: Any) -> None:
        if self._has_left:  # the repair gives another worker the jobs that we did not begin
            running = self._worker.running
            self._finished += [j for j in self._jobs.values() if queue.run_id_of(j) not in running]
        if finished := self._finished[:]:
            await self._consumer.finish(db, finished)
            del self._finished[: len(finished)]
            for job in finished:
                self._jobs.pop(job.id, None)
        if self._jobs:
            await self._consumer.keep(db, list(self._jobs.values()))

    async def _watch(self, wake: Callable[[], object]) -> None:
        """Wake the worker when there may be a new job, from a connection kept for that."""
        while True:
            with contextlib.suppress(*CONNECTION_ERRORS):
                db = await self._server.connect()
                try:
                    await (self._listen if self._server.is_direct else self._poll)(db, wake)
                finally:
                    db.terminate()
            await asyncio.sleep(UPKEEP_SECONDS)

    async def _listen(self, db: Any, wake: Callable[[], object]) -> None:
        await db.add_listener(queue.CHANNEL, lambda *_: wake())
        wake()  # for what came before
        while not db.is_closed():
            await asyncio.sleep(UPKEEP_SECONDS)

    async def _poll(self, db: Any, wake: Callable[[], object]) -> None:
        """Ask a question that costs far less than an attempt to take a job."""
        while True:
            if await db.execute(_ANY_UNHELD) != "SELECT 0":
                wake()
            await asyncio.sleep(self._poll_seconds())

    async def _repair(self, db: Any) -> None:
        """Add a job for each run that needs a worker. The queue skips those that it has."""
        agents, origins = zip(*self._names, strict=True)
        if runs := await db.fetch(_UNATTENDED, agents, origins):
            await queue.add(db, [queue.NewJob(*run) for run in runs])
