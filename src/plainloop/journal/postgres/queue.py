"""The queue in PostgreSQL, which is PgQueuer's. A job only names a run: the journal has the truth.

So a job that comes twice does no harm, and one that is lost is added again.
"""

from collections.abc import Sequence
from typing import Any

from plainloop.errors import missing_extra

try:
    from pgqueuer import AsyncpgDriver, Queries
    from pgqueuer.adapters.persistence import qb
    from pgqueuer.domain.settings import DBSettings
except ImportError as missing:
    raise missing_extra("postgres", "The queue in PostgreSQL") from missing

# Built without the environment, so that a PgQueuer of the user's own stays apart from this one.
SETTINGS = DBSettings.model_construct(prefix="plainloop_")


class OwnQueries(Queries):
    def __init__(self, driver: Any) -> None:
        builders = qb.QueryBuilderEnvironment(SETTINGS), qb.QueryQueueBuilder(SETTINGS)
        super().__init__(driver, *builders, qb.QuerySchedulerBuilder(SETTINGS))


def entrypoint(agent: str, origin: str) -> str:
    """Name the jobs of an agent, apart from those of other apps that kept the default name."""
    return f"{agent} of {origin}" if origin else agent


async def install(db: Any) -> None:
    await OwnQueries(AsyncpgDriver(db)).upgrade()


async def add(db: Any, runs: Sequence[Sequence[str]], mark: str = "again") -> None:
    """Add a job for each entrypoint and run id. One that was queued before goes first."""
    await OwnQueries(AsyncpgDriver(db)).enqueue(
        [agent for agent, _ in runs],
        [run_id.encode() for _, run_id in runs],
        [int(mark != "0")] * len(runs),
        dedupe_key=[f"{run_id}:{mark}" for _, run_id in runs],
        on_conflict="skip",
    )
