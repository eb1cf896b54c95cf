"""HTTP for every wire format: pooled connections, proxies, a total deadline and a size limit."""

import asyncio
import atexit
import io
import os
from collections.abc import AsyncGenerator, Callable

import aiohttp
from yarl import URL

from plainloop.errors import ModelError
from plainloop.models.failures import classify
from plainloop.models.proxies import proxy_for
from plainloop.models.sse import EventParser
from plainloop.redaction import describe

MAX_RESPONSE_BYTES = 256_000_000

_UNREACHABLE = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError)


class Address:
    """A URL to post to. Its proxy is looked up once, since aiohttp would do so for each request."""

    def __init__(self, url: URL, headers: dict[str, str], timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.headers = {"Content-Type": "application/json", "User-Agent": "plainloop"} | headers
        self._proxy = proxy = proxy_for(url)
        self._shown = f"{url.origin()}{f' through the proxy {proxy.origin()}' if proxy else ''}"

    async def post(self, body: bytes, on_event: Callable[[bytes], None]) -> bytes | None:
        """The response's body; or None if it was a stream, whose events went to `on_event`."""
        pool = await _pool(self._proxy)
        pool.busy += 1
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                # A redirect would take the key to an address that the user did not choose.
                response = await pool.session.post(
                    self.url,
                    data=body if len(body) < 2**20 else io.BytesIO(body),
                    headers=self.headers,
                    allow_redirects=False,
                )
                try:
                    return await _read(response, on_event)
                finally:
                    response.release()
        except ModelError:
            raise
        except Exception as error:
            if deadline.expired():
                problem = f"{self._shown} did not finish its reply in {self.timeout:g} seconds."
            elif isinstance(error, _UNREACHABLE) or type(error).__name__.startswith("Proxy"):
                cause = describe(getattr(error, "os_error", error))
                problem = f"Cannot reach {self._shown} ({cause}): check the address and the server."
                raise ModelError(problem, "transient") from None
            elif isinstance(error, aiohttp.ClientError | OSError):
                problem = f"The connection to {self._shown} broke ({type(error).__name__})."
            else:
                raise
            raise ModelError(problem, "transient", billed=True) from None
        finally:
            pool.busy -= 1


async def _read(
    response: aiohttp.ClientResponse, on_event: Callable[[bytes], None]
) -> bytes | None:
    streamed = response.status == 200 and "event-stream" in response.headers.get("Content-Type", "")
    parser, chunks, size, content = EventParser(), [], 0, response.content
    while not content.at_eof():
        chunk = await content.readany()
        if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
            raise ModelError("The reply is longer than 256 MB.", billed=True)
        if not streamed:
            chunks.append(chunk)
            continue
        for data in parser.feed(chunk):
            on_event(data)
    if response.status != 200:
        raise classify(response.status, b"".join(chunks), response.headers)
    body = b"".join(chunks)
    if not (streamed or body.startswith((b"data:", b"event:"))):  # or a stream, mislabelled
        return body
    for data in parser.feed(body + b"\n\n"):  # some servers leave the last event open
        on_event(data)
    return None


def open_session(proxy: URL | None) -> aiohttp.ClientSession:
    """With no limit of its own on time or connections, and no cookies."""
    connector: aiohttp.BaseConnector
    if proxy and proxy.scheme == "socks5":
        from aiohttp_socks import ProxyConnector

        connector, proxy = ProxyConnector.from_url(str(proxy), rdns=True, limit=0), None
    else:
        connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(
        connector=connector,
        proxy=proxy,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class _Pool:
    """The connections of one event loop. All agents share them, so a new agent is cheap."""

    def __init__(self, proxy: URL | None) -> None:
        self.session = open_session(proxy)
        self.busy = 0
        self.key = asyncio.get_running_loop(), proxy
        self.keeper = self._keep()

    async def _keep(self) -> AsyncGenerator[None, None]:
        """An event loop closes its async generators as it ends, and so this closes the session."""
        try:
            yield
        finally:
            _pools.pop(self.key, None)
            await self.session.close()


_pools: dict[tuple[asyncio.AbstractEventLoop, URL | None], _Pool] = {}
_inherited: list[_Pool] = []


async def _pool(proxy: URL | None) -> _Pool:
    key = asyncio.get_running_loop(), proxy
    if (pool := _pools.get(key)) is None:
        for stale in [pool for (loop, _), pool in list(_pools.items()) if loop.is_closed()]:
            await stale.keeper.aclose()
        pool = _pools[key] = _Pool(proxy)
        await anext(pool.keeper)
    return pool


async def close_idle() -> None:
    """Those of this event loop. Any other closes its own when it ends."""
    here = asyncio.get_running_loop()
    for (loop, _), pool in list(_pools.items()):
        if not pool.busy and loop is here:
            await pool.keeper.aclose()


@atexit.register
def _close_the_rest() -> None:
    """Those of loops that were left, or closed, without shutting down their generators."""
    for (loop, _), pool in list(_pools.items()):
        if loop.is_closed():
            asyncio.run(pool.keeper.aclose())
        elif not loop.is_running():
            loop.run_until_complete(pool.keeper.aclose())


def _disown() -> None:
    _inherited.extend(_pools.values())  # kept, since closing them would disturb the parent's
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
