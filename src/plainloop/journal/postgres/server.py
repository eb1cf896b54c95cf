"""A process's connections to a PostgreSQL server, shared by all of its agents and event loops.

A pool belongs to one event loop, and an Agent to none. So the pools have a loop of their own.
"""

import abc
import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from plainloop._util.aio import BackgroundTask
from plainloop._util.redaction import conceal, describe
from plainloop.errors import SetupError, StoreError, missing_extra

try:
    import asyncpg
except ImportError as missing:
    raise missing_extra("postgres", "A store in PostgreSQL") from missing

T = TypeVar("T")
Work = Callable[[Any], Awaitable[T]]  # given a connection

Conflict = asyncpg.UniqueViolationError

PATIENCE_SECONDS = 30.0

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
# So that the server notices a machine that is gone, and a frozen process keeps no row locked.
_SESSION = """
    SET tcp_keepalives_idle = 1; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 2;
    SET idle_in_transaction_session_timeout = '5s'
"""
_BAD_URL = (
    "Write the store as postgresql://user:password@host:port/database, with any punctuation in "
    "the password percent-encoded."
)
_servers: dict[object, Any] = {}


def start(work: Awaitable[T]) -> "asyncio.Future[T]":
    """Do the work on the pools' loop, to its end: cancelling the future only stops the waiting."""
    return asyncio.wrap_future(BackgroundTask(work, "plainloop-store").outcome)


def check_url(url: str) -> str:
    """Refuse a URL in which part of the password could pass for a host or a database."""
    conceal(written := url.rpartition("@")[0].partition("://")[2].partition(":")[2])
    conceal(unquote(written))
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SetupError(_BAD_URL) from None
    for password in parse_qs(parts.query).get("password", ()):
        conceal(password)
    if parts.netloc.count("@") > 1 or "@" in parts.path or parts.fragment:
        raise SetupError(_BAD_URL)
    return url


class Server(abc.ABC):
    """Its methods run on the pools' loop: see `start`."""

    def __init__(self, url: str) -> None:
        self.name = f"plainloop {os.urandom(8).hex()}"  # as `pg_stat_activity` shows it
        self.patience = PATIENCE_SECONDS
        self._url = url
        self._pool: Any = None
        self._opening = asyncio.Lock()
        self._reached = False
        self.expected = False  # whether to wait for a server that we have yet to reach

    @classmethod
    def at(cls, url: str) -> Self:
        key = cls, os.getpid(), url  # a forked child must not use its parent's connections
        server: Self = _servers.get(key) or _servers.setdefault(key, cls(url))
        return server

    @abc.abstractmethod
    async def set_up(self, db: Any) -> None:
        """Make or migrate the tables. Each new connection calls this."""

    def new_pool(self, **options: Any) -> Any:
        settings = {"application_name": self.name}
        return asyncpg.create_pool(
            self._url, min_size=0, timeout=10, server_settings=settings, **options
        )

    async def run(self, work: Work[T]) -> T:
        """If a server that was there goes away, wait for it. So the work must be safe to repeat."""
        began = time.monotonic()
        while True:
            try:
                async with (self._pool or await self._open()).acquire() as db:
                    return await work(db)
            except (ValueError, OverflowError) as error:
                if self._reached:
                    raise SetupError(f"PostgreSQL cannot take that ({describe(error)}).") from None
                raise SetupError(_BAD_URL) from None  # the error may quote the password
            except (asyncpg.PostgresError, *_DROPPED) as error:
                expected = self._reached or self.expected
                in_time = time.monotonic() - began < self.patience
                if not (isinstance(error, _DROPPED) and expected and in_time):
                    raise StoreError(
                        f"The store in PostgreSQL cannot be used ({describe(error)}): check the "
                        "URL, and that the server is up and writable."
                    ) from None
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
            self._pool = self._pool or await self.new_pool(
                max_size=8,
                max_inactive_connection_lifetime=10,
                command_timeout=60,
                init=self._connected,
                reset=_keep_session,
            )
        return self._pool

    async def _connected(self, db: Any) -> None:
        self._reached = True
        await db.execute(_SESSION)
        await self.set_up(db)


async def _keep_session(db: Any) -> None:
    """In place of asyncpg's reset, which costs a round trip after every query."""
