"""A process's connections to a PostgreSQL server, shared by all of its agents and event loops.

A pool belongs to one event loop, and an Agent to none. So the pools have a loop of their own.
Nothing here outlasts a transaction, since a pooler may give the next one another session.
"""

import abc
import asyncio
import contextlib
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self, TypeVar

from plainloop._util.aio import BackgroundTask
from plainloop._util.redaction import describe
from plainloop.errors import SetupError, StoreError, missing_extra
from plainloop.journal.postgres.url import connect_arguments, explain

try:
    import asyncpg
except ImportError as missing:
    raise missing_extra("postgres", "A store in PostgreSQL") from missing

T = TypeVar("T")
Work = Callable[[Any], Awaitable[T]]  # given a connection

Conflict = asyncpg.UniqueViolationError
MissingValue = asyncpg.NotNullViolationError

PATIENCE_SECONDS = 30.0
POOL_SIZE = 8
WARN_SECONDS = 10  # of an outage, and between warnings about it

_DROPPED = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.DeadlockDetectedError,
    asyncpg.IdleInTransactionSessionTimeoutError,
)
CONNECTION_ERRORS = (asyncpg.PostgresError, *_DROPPED)

log = logging.getLogger("plainloop")
_servers: dict[object, Any] = {}


def start(work: Awaitable[T]) -> "asyncio.Future[T]":
    """Do the work on the pools' loop, to its end: cancelling the future only stops the waiting."""
    return asyncio.wrap_future(BackgroundTask(work, "plainloop-store").outcome)


@contextlib.asynccontextmanager
async def transaction(db: Any) -> AsyncIterator[None]:
    """Open a transaction that the server ends if this process freezes, so no row stays locked."""
    await db.execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'")
    try:
        yield
    except BaseException:
        with contextlib.suppress(*CONNECTION_ERRORS):
            await db.execute("ROLLBACK")
        raise
    await db.execute("COMMIT")


class Server(abc.ABC):
    """A pool of connections. Its methods run on the pools' loop: see `start`."""

    def __init__(self, url: str) -> None:
        self.patience = PATIENCE_SECONDS
        self.expected = False  # whether to wait for a server that we have yet to reach
        self.is_direct = False  # whether we know that no pooler stands in between
        self._url = url
        self._pool: Any = None
        self._opening = asyncio.Lock()
        self._reached = False
        self._warned = 0.0

    @classmethod
    def at(cls, url: str) -> Self:
        """Return this process's pool for a URL."""
        key = cls, os.getpid(), url  # a forked child must not use its parent's connections
        server: Self = _servers.get(key) or _servers.setdefault(key, cls(url))
        return server

    @abc.abstractmethod
    async def set_up(self, db: Any) -> None:
        """Make or migrate the tables. Each new connection of the pool calls this."""

    async def connect(self) -> Any:
        """Open a connection outside the pool."""
        arguments = connect_arguments(self._url)
        return await asyncpg.connect(**arguments, statement_cache_size=0, command_timeout=10)

    async def run(self, work: Work[T]) -> T:
        """Do the work, and repeat it if a server that was there goes away and comes back."""
        began = time.monotonic()
        while True:
            try:
                async with (self._pool or await self._open()).acquire() as db:
                    return await work(db)
            except SetupError:
                raise
            except ssl.SSLCertVerificationError as error:
                raise StoreError(
                    f"The certificate of the store in PostgreSQL is not trusted "
                    f"({error.verify_message}). sslmode=verify-full and channel_binding=require "
                    "check it: add sslrootcert=FILE to the URL, with your provider's certificate."
                ) from None
            except (ValueError, OverflowError) as error:
                if self._reached:
                    raise SetupError(f"PostgreSQL cannot take that ({describe(error)}).") from None
                raise explain(error) from None
            except CONNECTION_ERRORS as error:
                expected = self._reached or self.expected
                in_time = time.monotonic() - began < self.patience
                if not (isinstance(error, _DROPPED) and expected and in_time):
                    raise StoreError(
                        f"The store in PostgreSQL cannot be used ({describe(error)}): check the "
                        "URL, and that the server is up and writable."
                    ) from None
                if time.monotonic() - max(began, self._warned) > WARN_SECONDS:
                    log.warning("Still waiting for PostgreSQL: %s", describe(error))
                    self._warned = time.monotonic()
            await asyncio.sleep(min(time.monotonic() - began, 0.2))

    async def fetch(self, sql: str, *values: object) -> list[Any]:
        rows: list[Any] = await self.run(lambda db: db.fetch(sql, *values))
        return rows

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.close()

    async def _open(self) -> Any:
        async with self._opening:
            if not self._pool:
                self.is_direct = await self._has_own_session()
                self._pool = await asyncpg.create_pool(
                    **connect_arguments(self._url),
                    min_size=0,
                    max_size=POOL_SIZE,
                    max_inactive_connection_lifetime=10,
                    command_timeout=60,
                    # Prepared statements halve the round trips, but they belong to a session.
                    statement_cache_size=200 if self.is_direct else 0,
                    init=self.set_up,
                    reset=_keep_session,
                )
        return self._pool

    async def _has_own_session(self) -> bool:
        """Tell a server from a pooler, which greets each client with a process id of its own."""
        db = await self.connect()
        try:
            process_id = await db.fetchval("SELECT pg_backend_pid()")
            self._reached = True
            return bool(process_id == db.get_server_pid())
        finally:
            await db.close()


async def _keep_session(db: Any) -> None:
    """Take the place of asyncpg's reset, which costs a round trip after every query."""
