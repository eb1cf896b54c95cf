"""Open connections to providers. Each event loop has its own, which all agents share."""

import asyncio
import atexit
import os
import weakref
from collections.abc import AsyncGenerator
from contextvars import Context
from typing import Any

import aiohttp
from yarl import URL

# asyncio reads into a new 256 kB buffer each time, which glibc maps and unmaps anew until it has
# once freed a larger block. This one is that block, and saves a tenth of a step.
bytes(2**20)


def connector_for(proxy: URL | None) -> tuple[aiohttp.BaseConnector, URL | None]:
    """With no limit on connections; and the proxy, if each request has still to name it."""
    if proxy and proxy.scheme == "socks5":
        from aiohttp_socks import ProxyConnector

        return ProxyConnector.from_url(str(proxy), rdns=True, limit=0), None
    return aiohttp.TCPConnector(limit=0), proxy


class Pool:
    def __init__(self, proxy: URL | None) -> None:
        self.loop = asyncio.get_running_loop()
        self.connector, self.http_proxy = connector_for(proxy)
        self.keeper = self._keep(proxy)
        self.used: weakref.WeakSet[object] = weakref.WeakSet()  # connections that have a parser
        self.deadlines: dict[asyncio.Task[Any], float] = {}  # of the requests under way
        self._alarm: asyncio.TimerHandle | None = None

    def cancel_at(self, deadline: float, task: asyncio.Task[Any]) -> None:
        """Unless it has left `deadlines` by then. One timer for all costs less than one each."""
        self.deadlines[task] = deadline
        if not self._alarm or deadline < self._alarm.when():
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self.loop.call_at(deadline, self._ring, deadline, context=Context())

    def _ring(self, now: float) -> None:
        self._alarm, deadlines, self.deadlines = None, self.deadlines, {}
        for task, deadline in deadlines.items():
            if deadline <= now:
                task.cancel()
            else:
                self.cancel_at(deadline, task)

    async def _keep(self, proxy: URL | None) -> AsyncGenerator[None, None]:
        """An event loop closes its async generators as it ends, and so this closes the pool."""
        try:
            yield
        finally:
            _pools.pop((self.loop, proxy), None)
            await self.connector.close()


_pools: dict[tuple[asyncio.AbstractEventLoop, URL | None], Pool] = {}
_inherited: list[Pool] = []


async def pool_for(proxy: URL | None) -> Pool:
    key = asyncio.get_running_loop(), proxy
    if (pool := _pools.get(key)) is None:
        for stale in [pool for pool in list(_pools.values()) if pool.loop.is_closed()]:
            await stale.keeper.aclose()
        pool = _pools[key] = Pool(proxy)
        await anext(pool.keeper)
    return pool


async def close_idle() -> None:
    """Those of this event loop. Any other closes its own when it ends."""
    for pool in list(_pools.values()):
        if not pool.deadlines and pool.loop is asyncio.get_running_loop():
            await pool.keeper.aclose()


@atexit.register
def _close_the_rest() -> None:
    """Those of loops that were left, or closed, without shutting down their generators."""
    for pool in list(_pools.values()):
        if pool.loop.is_closed():
            asyncio.run(pool.keeper.aclose())
        elif not pool.loop.is_running():
            pool.loop.run_until_complete(pool.keeper.aclose())


def _disown() -> None:
    _inherited.extend(_pools.values())  # kept, since closing them would disturb the parent's
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
