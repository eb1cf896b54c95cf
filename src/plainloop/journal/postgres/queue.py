"""The queue in PostgreSQL, which is PgQueuer's. A job only names a run: the journal has the truth.

So a job that comes twice does no harm, and one that is lost is added again. The tables may also
serve a PgQueuer of the user's own, so only entrypoints that start with "plainloop:" are touched.
"""

import uuid
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from plainloop.errors import missing_extra

try:
    from pgqueuer import Job, Queries
    from pgqueuer.queries import EntrypointExecutionParameter
    from pgqueuer.types import QueueEntrypoint, QueueManagerId
except ImportError as missing:
    raise missing_extra("postgres", "The queue in PostgreSQL") from missing

__all__ = ["Job"]

CHANNEL = "plainloop_jobs"  # it only saves a worker from waiting for its next look
ABANDONED_AFTER = timedelta(seconds=3)  # with no heartbeat


class NewJob(NamedTuple):
    agent: str
    origin: str
    run_id: str
    cause: str = ""  # a run has one job at a time for each cause
    goes_first: bool = True  # only a run that is new waits behind the others


def entrypoint(agent: str, origin: str) -> str:
    """Name the jobs of an agent, apart from those of other apps that kept the default name."""
    return f"plainloop:{agent} of {origin}" if origin else f"plainloop:{agent}"


def run_id_of(job: Job) -> str:
    return (job.payload or b"").decode()


async def install(db: Any) -> None:
    """Create PgQueuer's tables, unless they are there. `pgq upgrade` upgrades them."""
    queries = Queries.from_asyncpg_connection(db)
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(hashtext('plainloop_queue'))")
        if not await queries.schema_is_installed():
            await queries.install()


async def add(db: Any, jobs: Sequence[NewJob]) -> None:
    """Add those of the jobs that the queue lacks, and tell the workers that listen."""
    added = await Queries.from_asyncpg_connection(db).enqueue(
        [entrypoint(job.agent, job.origin) for job in jobs],
        [job.run_id.encode() for job in jobs],
        [int(job.goes_first) for job in jobs],
        dedupe_key=[f"plainloop:{job.run_id}:{job.cause}" for job in jobs],
        on_conflict="skip",
    )
    if any(added):
        await db.execute(f"NOTIFY {CHANNEL}")


class Consumer:
    """One worker's side of the queue."""

    def __init__(self, entrypoints: Iterable[str]) -> None:
        unlimited = EntrypointExecutionParameter(concurrency_limit=0)
        self._entrypoints = {QueueEntrypoint(name): unlimited for name in entrypoints}
        self._id = QueueManagerId(uuid.uuid4())

    async def take(self, db: Any, count: int) -> list[Job]:
        """Take jobs that are new, or that their worker has abandoned."""
        return await Queries.from_asyncpg_connection(db).dequeue(
            batch_size=count,
            entrypoints=self._entrypoints,
            queue_manager_id=self._id,
            global_concurrency_limit=None,
            heartbeat_timeout=ABANDONED_AFTER,
        )

    async def keep(self, db: Any, jobs: Sequence[Job]) -> None:
        """Send the heartbeat of jobs in progress."""
        await Queries.from_asyncpg_connection(db).update_heartbeat([job.id for job in jobs])

    async def finish(self, db: Any, jobs: Sequence[Job]) -> None:
        """Remove jobs from the queue. How their runs have ended is in the journal."""
        queries = Queries.from_asyncpg_connection(db)
        await queries.log_jobs([(job, "successful", None) for job in jobs])

    async def clear_log(self, db: Any) -> None:
        """Delete PgQueuer's log of these entrypoints, which it would keep for ever."""
        await Queries.from_asyncpg_connection(db).clear_queue_log(list(self._entrypoints))
