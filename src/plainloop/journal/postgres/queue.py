"""The queue in PostgreSQL, which is PgQueuer's. A job only names a run: the journal has the truth.

So a job that comes twice does no harm, and one that is lost is added again.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from plainloop._util.redaction import describe
from plainloop.errors import StoreError, missing_extra
from plainloop.journal.postgres.journal import HELD, Holder
from plainloop.journal.postgres.server import PATIENCE_SECONDS, start

try:
    from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager
    from pgqueuer.adapters.persistence import qb
    from pgqueuer.domain.settings import DBSettings
except ImportError as missing:
    raise missing_extra("postgres", "The queue in PostgreSQL") from missing

if TYPE_CHECKING:
    from plainloop.worker.worker import Worker

SILENT_SECONDS = 4
START_SECONDS = 10  # a worker may start during a restart of the server
BATCH = 20

log = logging.getLogger("plainloop.worker")

# Built without the environment, so that a PgQueuer of the user's own stays apart from this one.
_SETTINGS = DBSettings.model_construct(prefix="plainloop_")

# A live worker asks for jobs every second. Ending a frozen one's sessions frees its runs.
_END_FROZEN = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name IN (
        SELECT application_name FROM pg_stat_activity
        WHERE application_name LIKE 'plainloop % worker' AND application_name <> $1
            AND datname = current_database() AND usename = current_user
        GROUP BY 1 HAVING max(state_change) < now() - interval '{SILENT_SECONDS} seconds'
    )
"""
_WITHOUT_JOB = f"""
    SELECT agent, id FROM plainloop_runs AS run
    WHERE outcome = 'running' AND submitted AND agent = ANY ($1) AND NOT {HELD}
    AND (thread IS NULL OR NOT EXISTS (
        SELECT FROM plainloop_runs WHERE outcome = 'running' AND submitted AND turn < run.turn
        AND thread = run.thread AND quote_nullable("user") = quote_nullable(run."user")
    )) EXCEPT SELECT entrypoint, convert_from(payload, 'UTF8') FROM {_SETTINGS.queue_table}
    ORDER BY id
"""


class _Queries(Queries):
    def __init__(self, driver: Any, worker: "Worker | None" = None) -> None:
        builders = qb.QueryBuilderEnvironment(_SETTINGS), qb.QueryQueueBuilder(_SETTINGS)
        super().__init__(driver, *builders, qb.QuerySchedulerBuilder(_SETTINGS))
        self.worker = worker

    async def dequeue(self, batch_size: int, *args: Any, **kwargs: Any) -> list[Job]:
        """PgQueuer's own limit cannot be 1, and misses the runs that have lost their jobs."""
        assert self.worker
        await asyncio.sleep(0)  # for the last batch to begin
        room = min(batch_size, await self.worker.room())
        return await super().dequeue(room, *args, **kwargs) if room else []


async def install(server: Holder, db: Any) -> None:
    if not server.has_queue:
        await _Queries(AsyncpgDriver(db)).upgrade()
        server.has_queue = True


async def add(db: Any, runs: Sequence[Sequence[str]], mark: str = "again") -> None:
    """Each run is its agent's name and its id. One that was queued before goes to the front."""
    await _Queries(AsyncpgDriver(db)).enqueue(
        [agent for agent, _ in runs],
        [run_id.encode() for _, run_id in runs],
        [int(mark != "0")] * len(runs),
        dedupe_key=[f"{run_id}:{mark}" for _, run_id in runs],
        on_conflict="skip",
    )


async def join(server: Holder) -> None:
    """Make this process a worker, which other workers watch, and which waits out any outage."""
    await start(server.close())  # the app may have opened connections under the old name
    server.name += " worker"
    server.expected, server.patience = True, START_SECONDS
    await start(server.run(functools.partial(install, server)))
    server.patience = math.inf


async def feed(worker: "Worker", server: Holder, names: list[str]) -> None:
    """Give the worker the jobs of these agents until it leaves."""
    # On the pools' loop, so that a tool that blocks the worker's does not make it look frozen.
    start(_keep_mending(worker, server, names))
    quiet_until = 0.0
    while not worker.leaving.is_set():
        try:
            await _listen(worker, server, names)
        except Exception as error:
            if time.monotonic() > quiet_until:
                log.warning("The queue is out of reach, and we keep trying: %s", describe(error))
                quiet_until = time.monotonic() + 10
            await worker.pause(1)
    server.patience = PATIENCE_SECONDS


async def _listen(worker: "Worker", server: Holder, names: list[str]) -> None:
    """Until the worker leaves or a connection breaks. Runs go on after that, without their jobs."""

    async def watch(db: Any) -> None:
        db.add_termination_listener(lambda _: manager.shutdown.set())

    async def handle(job: Job) -> None:
        work = worker.begin(job.entrypoint, (job.payload or b"").decode())
        await asyncio.wait([work, over], return_when=asyncio.FIRST_COMPLETED)
        if work.done() and (following := work.result()):
            await start(server.run(functools.partial(add, runs=[(following.agent, following.id)])))

    pool = await server.new_pool(
        max_size=3, max_inactive_connection_lifetime=0, command_timeout=10, init=watch
    )
    manager = QueueManager(_Queries(AsyncpgPoolDriver(pool), worker), _SETTINGS.channel)
    for name in names:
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


async def _keep_mending(worker: "Worker", server: Holder, names: list[str]) -> None:
    next_search = next_clearing = 0.0

    async def mend(db: Any) -> None:
        nonlocal next_search, next_clearing
        await db.execute(_END_FROZEN, server.name)
        if (began := time.monotonic()) > next_search:
            if runs := await db.fetch(_WITHOUT_JOB, names):
                await add(db, runs)
            # A long backlog makes the search slow, and so it is made less often.
            next_search = began + min(20 * (time.monotonic() - began), 60)
        if began > next_clearing:  # PgQueuer would keep its log for ever
            await _Queries(AsyncpgDriver(db)).clear_queue_log(names)
            next_clearing = began + 60

    while worker.running or not worker.leaving.is_set():
        with contextlib.suppress(StoreError):  # `feed` reports it
            await server.run(mend)
        await asyncio.sleep(1)
