"""Feeding a worker from the queue in PostgreSQL, and mending that queue."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from datetime import timedelta
from typing import Any

from plainloop._util.redaction import describe
from plainloop.errors import StoreError
from plainloop.journal.postgres.journal import HELD, Holder
from plainloop.journal.postgres.queue import SETTINGS, OwnQueries, add, entrypoint
from plainloop.journal.postgres.server import PATIENCE_SECONDS, start
from plainloop.runs.config import Definition
from plainloop.worker.worker import Worker

from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, QueueManager  # isort: skip

SILENT_SECONDS = 4
START_SECONDS = 10  # a worker may start during a restart of the server
BATCH = 20

log = logging.getLogger("plainloop.worker")

# A live worker asks for jobs every second. Ending a frozen one's sessions frees its runs.
_END_FROZEN = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name IN (
        SELECT application_name FROM pg_stat_activity
        WHERE application_name LIKE 'plainloop % worker' AND application_name <> $1
            AND datname = current_database() AND usename = current_user
        GROUP BY 1 HAVING max(state_change) < now() - interval '{SILENT_SECONDS} seconds'
    )
"""
_ENTRYPOINT = "concat_ws(' of ', agent, nullif(origin, ''))"
_WITHOUT_JOB = f"""
    SELECT {_ENTRYPOINT}, id FROM plainloop_runs AS run
    WHERE outcome = 'running' AND turn >= 0 AND submitted AND {_ENTRYPOINT} = ANY ($1)
    AND NOT {HELD}
    AND (thread IS NULL OR NOT EXISTS (
        SELECT FROM plainloop_runs WHERE outcome = 'running' AND submitted
        AND turn >= 0 AND turn < run.turn
        AND thread = run.thread AND quote_nullable("user") = quote_nullable(run."user")
    )) EXCEPT SELECT entrypoint, convert_from(payload, 'UTF8') FROM {SETTINGS.queue_table}
    ORDER BY id
"""


class _Queries(OwnQueries):
    def __init__(self, driver: Any, worker: Worker) -> None:
        super().__init__(driver)
        self.worker = worker

    async def dequeue(self, batch_size: int, *args: Any, **kwargs: Any) -> list[Job]:
        """Take only what fits. PgQueuer's own limit cannot be 1, and misses jobless runs."""
        await asyncio.sleep(0)  # for the last batch to begin
        room = min(batch_size, await self.worker.room())
        return await super().dequeue(room, *args, **kwargs) if room else []


async def join(server: Holder) -> None:
    """Make this process a worker, which other workers watch, and which waits out any outage."""
    await start(server.close())  # the app may have opened connections under the old name
    server.name += " worker"
    server.expected, server.patience = True, START_SECONDS
    await start(server.run(server.install_queue))
    server.patience = math.inf


async def feed(worker: Worker, server: Holder, served: list[Definition]) -> None:
    """Give the worker the jobs of these agents until it leaves."""
    # A run of format 1 has no origin.
    agents = {
        entrypoint(each.name, origin): each for each in served for origin in (each.origin, "")
    }
    # On the pools' loop, so that a tool that blocks the worker's does not make it look frozen.
    start(_keep_mending(worker, server, agents))
    quiet_until = 0.0
    while not worker.leaving.is_set():
        try:
            await _listen(worker, server, agents)
        except Exception as error:
            if time.monotonic() > quiet_until:
                log.warning("The queue is out of reach, and we keep trying: %s", describe(error))
                quiet_until = time.monotonic() + 10
            await worker.pause(1)
    server.patience = PATIENCE_SECONDS


async def _listen(worker: Worker, server: Holder, agents: dict[str, Definition]) -> None:
    """Take jobs until the worker leaves or a connection breaks. Runs outlive their jobs."""

    async def watch(db: Any) -> None:
        db.add_termination_listener(lambda _: manager.shutdown.set())

    async def handle(job: Job) -> None:
        work = worker.begin(agents[job.entrypoint], (job.payload or b"").decode())
        await asyncio.wait([work, over], return_when=asyncio.FIRST_COMPLETED)
        if work.done() and (following := work.result()):
            await start(
                server.run(
                    functools.partial(
                        add, runs=[(entrypoint(following.agent, following.origin), following.id)]
                    )
                )
            )

    pool = await server.new_pool(
        max_size=3, max_inactive_connection_lifetime=0, command_timeout=10, init=watch
    )
    manager = QueueManager(_Queries(AsyncpgPoolDriver(pool), worker), SETTINGS.channel)
    for name in agents:
        manager.entrypoint(name)(handle)
    over = asyncio.create_task(manager.shutdown.wait())
    leaving = asyncio.create_task(worker.leaving.wait())
    leaving.add_done_callback(lambda _: manager.shutdown.set())
    try:
        await manager.run(
            dequeue_timeout=timedelta(seconds=1),
            batch_size=BATCH,
            shutdown_on_listener_failure=True,
            heartbeat_timeout=timedelta(seconds=SILENT_SECONDS),
            log_aggregation_interval=timedelta(0),
        )
    finally:
        leaving.cancel()
        pool.terminate()


async def _keep_mending(worker: Worker, server: Holder, agents: dict[str, Definition]) -> None:
    next_search = next_clearing = 0.0

    async def mend(db: Any) -> None:
        nonlocal next_search, next_clearing
        await db.execute(_END_FROZEN, server.name)
        if (began := time.monotonic()) > next_search:
            if runs := await db.fetch(_WITHOUT_JOB, list(agents)):
                await add(db, runs)
            # A long backlog makes the search slow, and so it is made less often.
            next_search = began + min(20 * (time.monotonic() - began), 60)
        if began > next_clearing:  # PgQueuer would keep its log for ever
            await OwnQueries(AsyncpgDriver(db)).clear_queue_log(list(agents))
            next_clearing = began + 60

    while worker.running or not worker.leaving.is_set():
        with contextlib.suppress(StoreError):  # `feed` reports it
            await server.run(mend)
        await asyncio.sleep(1)
