"""A process's sign of life: a row that it renews while it holds runs. Times are the server's.

A lease only decides when a run may be taken over. It keeps nobody from writing: appends do that.
"""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any

from plainloop.journal.postgres.server import CONNECTION_ERRORS, Server

LEASE_SECONDS = 3
RENEW_SECONDS = 0.5

# Whether the holder of a row of plainloop_runs is alive.
HELD = "EXISTS (SELECT FROM plainloop_leases WHERE name = holder AND expires > now())"

_RENEW = f"""
    INSERT INTO plainloop_leases
    VALUES ('{{name}}', {{is_worker}}, now() + interval '{LEASE_SECONDS} seconds')
    ON CONFLICT (name) DO UPDATE SET expires = excluded.expires
"""
_DROP_OLD = "DELETE FROM plainloop_leases WHERE expires < now() - interval '1 hour'"


class Lease:
    """Its methods run on the pools' loop, so a tool that blocks its own loop costs no lease."""

    def __init__(self, server: Server, is_needed: Callable[[], bool]) -> None:
        self.name = os.urandom(8).hex()
        self.is_worker = False
        self._server = server
        self._is_needed = is_needed
        self._renewed = -math.inf
        self._taking: asyncio.Task[None] | None = None
        self._renewing: asyncio.Task[None] | None = None

    async def take(self) -> None:
        """Make sure that the lease stands, before this process becomes the holder of a run."""
        if not self._renewing or self._renewing.done():
            self._renewing = asyncio.create_task(self._keep())
        if time.monotonic() - self._renewed > LEASE_SECONDS / 2:
            if not self._taking or self._taking.done():  # runs that start together share one
                self._taking = asyncio.create_task(self._server.run(self._renew))
            await self._taking

    async def stop(self) -> None:
        """Stop renewing, and close the connection for that."""
        if renewing := self._renewing:
            self._renewing = None
            renewing.cancel()
            await asyncio.wait([renewing])

    async def _keep(self) -> None:
        """Renew on a connection of its own, which never waits for a place in a busy pool."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            if not self._is_needed():
                return
            with contextlib.suppress(*CONNECTION_ERRORS):  # the server is away, so try again
                db = await self._server.connect()
                try:
                    await self._renew_while_needed(db)
                finally:
                    db.terminate()

    async def _renew_while_needed(self, db: Any) -> None:
        await db.execute(_DROP_OLD)
        while self._is_needed():
            await self._renew(db)
            await asyncio.sleep(RENEW_SECONDS)
        await db.close()

    async def _renew(self, db: Any) -> None:
        began = time.monotonic()
        # With no parameter, it is one round trip through a pooler too.
        await db.execute(_RENEW.format(name=self.name, is_worker=self.is_worker))
        self._renewed = began
