"""HTTP on aiohttp: proxies, a session for each event loop, and a POST with a deadline."""

import asyncio
import atexit
import contextlib
import functools
import io
import ipaddress
import os
import re
import ssl
import sys
import urllib.request
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping

import aiohttp
import truststore
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from plainloop._util.redaction import conceal, describe, redact
from plainloop._util.sse import EventParser
from plainloop._util.text import one_line
from plainloop.errors import ModelError, SetupError

# Takes the data of one server-sent event, and returns true if that event ends the stream.
OnEvent = Callable[[bytes], bool | None]

MAX_RESPONSE_BYTES = 256_000_000
MAX_HEADER_BYTES = 256_000

_LARGE_BODY = 2**20  # aiohttp sends a stream piece by piece, so others get their turn
_QUIET_SECONDS = 0.05
_LINGER_SECONDS = 0.1
_YEAR = 365 * 86400
_DEFAULT_HEADERS = {"Content-Type": "application/json", "User-Agent": "plainloop"}
_BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)  # a timeout is an OSError too
_OPENS_STREAM = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data|event|id|retry)?:")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class ErrorResponse(ModelError):
    """A server answered with an error: by its status, or inside a response with status 200."""

    def __init__(
        self,
        status: int,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        *,
        billed: bool = False,
    ) -> None:
        text = one_line(redact(body.decode(errors="replace")), 500)
        super().__init__(f"The server answered {status}: {text}", billed=billed)
        self.status = status
        self.body = body
        self.headers = headers or {}


class HttpClient:
    """A URL to post to, with its headers, its proxy and the seconds that one request may take."""

    def __init__(self, url: URL, headers: Mapping[str, str], timeout: float | None) -> None:
        self._url = url
        self._timeout = timeout
        self._headers = _merge(_DEFAULT_HEADERS, headers)
        self._last_merge: tuple[Mapping[str, str] | None, dict[str, str]] = None, self._headers
        self._proxy = proxy_for(url)
        self._shown = str(url.origin())
        if self._proxy:
            self._shown += f" through the proxy {self._proxy.origin()}"

    async def post(
        self, body: bytes, on_event: OnEvent, credentials: Mapping[str, str] | None = None
    ) -> bytes | None:
        """Return the response's body, or pass a stream's events to `on_event` and return None.

        `credentials` are headers for this request alone. Raises ModelError.
        """
        pool = await _pool_for(self._proxy)
        merged_for, headers = self._last_merge
        if credentials != merged_for:
            headers = _merge(credentials or {}, self._headers)
            self._last_merge = credentials, headers
        data = io.BytesIO(body) if len(body) > _LARGE_BODY else body
        try:
            async with pool as session, asyncio.timeout(self._timeout) as deadline:
                # A redirect would take the key to an address that the user did not choose.
                request = session.post(self._url, data=data, headers=headers, allow_redirects=False)
                async with request as response:
                    return await _read(response, on_event, deadline)
        except (aiohttp.ClientConnectorCertificateError, ssl.SSLCertVerificationError) as error:
            cause = describe(getattr(error, "certificate_error", error))
            raise ModelError(
                f"The certificate of {self._shown} is not trusted ({cause}): add its issuer to "
                "the system's trust store, or name the issuer's file in SSL_CERT_FILE.",
                blames_prompt=False,
            ) from None
        except pool.connection_errors as error:
            cause = describe(getattr(error, "os_error", error))
            problem = f"Cannot reach {self._shown} ({cause}): check the address and the server."
            raise ModelError(problem, "transient", blames_prompt=False) from None
        except _BROKEN as error:
            if deadline.expired():
                problem = f"{self._shown} did not finish its reply in {self._timeout:g} seconds."
            else:
                problem = f"The connection to {self._shown} broke ({type(error).__name__})."
            raise ModelError(problem, "transient", billed=True) from None


def _merge(*groups: Mapping[str, str]) -> dict[str, str]:
    """Validate and merge headers. Of two that differ only in letter case, the last stands."""
    merged = {}
    for headers in groups:
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isprintable()):
                shown = name.partition(":")[0]  # what follows may be a key
                raise SetupError(f"The header {shown!r} holds a stray character: remove it.")
            merged[name.lower()] = name, value
    return dict(merged.values())


async def _read(
    response: aiohttp.ClientResponse, on_event: OnEvent, deadline: asyncio.Timeout
) -> bytes | None:
    content_type = response.headers.get("Content-Type", "")
    is_stream = response.status == 200 and "event-stream" in content_type
    parser = EventParser() if is_stream else None
    chunks = []
    size = 0
    while chunk := await response.content.readany():
        if not size and chunk.startswith((b"{", b"[")):  # a whole reply or an error, mislabelled
            parser = None
        size += len(chunk)
        if size > MAX_RESPONSE_BYTES:
            raise ModelError("The reply is longer than 256 MB.", billed=True)
        if not parser:
            chunks.append(chunk)
        elif any(map(on_event, parser.feed(chunk))):
            deadline.reschedule(None)
            await _await_end(response)
            return None

    body = b"".join(chunks)
    if response.status != 200:
        raise ErrorResponse(response.status, body, response.headers)
    if not (parser or _OPENS_STREAM.match(body)):  # or a stream, mislabelled
        return body
    for data in (parser or EventParser()).feed(body + b"\n\n"):  # the last event may be left open
        on_event(data)
    return None


async def _await_end(response: aiohttp.ClientResponse) -> None:
    """Give a finished stream a moment to end, since only then can its connection be reused."""
    if not response.content.at_eof():
        with contextlib.suppress(*_BROKEN):
            async with asyncio.timeout(_LINGER_SECONDS):
                await response.content.readany()


# Proxies and TLS


def proxy_for(url: URL) -> URL | None:
    """Return the proxy that the environment names for an address."""
    host = url.host or ""
    if host == "localhost" or _is_within(host, "127.0.0.0/8,::1,0.0.0.0"):
        return None
    proxies = urllib.request.getproxies()
    if _is_within(host, proxies.get("no", "")):  # urllib knows NO_PROXY's names, not its ranges
        return None
    kind = url.scheme if url.scheme in proxies else "all"
    if kind not in proxies or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    try:
        proxy = URL(proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}")
    except ValueError:
        proxy = URL()
    if proxy.password:
        conceal(proxy.password)
    if proxy.scheme in ("socks", "socks5", "socks5h") and proxy.host:
        return proxy.with_scheme("socks5").with_port(proxy.port or 1080)
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise SetupError(
            f"Set {kind.upper()}_PROXY to an http:// or socks5:// address, or unset it."
        )
    return proxy


def _is_within(host: str, networks: str) -> bool:
    for network in networks.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return False


def connector_for(proxy: URL | None) -> tuple[aiohttp.BaseConnector, URL | None]:
    """Return a connector with no limit on connections, and the proxy that its session must name."""
    tls = _tls_context(os.environ.get("SSL_CERT_FILE", ""))
    if proxy and proxy.scheme == "socks5":
        from aiohttp_socks import ProxyConnector

        return ProxyConnector.from_url(str(proxy), rdns=True, limit=0, ssl=tls), None
    return aiohttp.TCPConnector(limit=0, ssl=tls), proxy


@functools.cache
def _tls_context(extra_issuers: str) -> ssl.SSLContext:
    """Trust what the operating system trusts, and the issuers in this file."""
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # On Linux, OpenSSL reads the file by itself, and only once a connection needs it.
    if sys.platform != "linux" and os.path.isfile(extra_issuers):
        context.load_verify_locations(extra_issuers)
    return context


# Sessions


class _Pool:
    """One event loop's session for one proxy, which all agents share.

    The loop owns its pool. Nothing else keeps the pool alive, or a loop that a program drops
    without closing could never be collected.
    """

    def __init__(self, proxy: URL | None) -> None:
        self.loop = asyncio.get_running_loop()
        connector, http_proxy = connector_for(proxy)
        self._session = aiohttp.ClientSession(
            connector=connector,
            proxy=http_proxy,
            timeout=aiohttp.ClientTimeout(),  # each request has a deadline of its own
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.connection_errors = _connection_errors(proxy)
        self.requests = 0  # under way
        self.last_used = self.loop.time()
        anchor = self.loop.call_later(_YEAR, id, self)  # the loop's reference to its pool
        self.lifetime = _close_with_loop(self._session, weakref.ref(anchor))

    async def __aenter__(self) -> aiohttp.ClientSession:
        self.requests += 1
        return self._session

    async def __aexit__(self, *_: object) -> None:
        self.requests -= 1
        self.last_used = self.loop.time()

    @property
    def closed(self) -> bool:
        return self._session.closed

    def __del__(self) -> None:
        """Close the session of a loop that was dropped, or closed with no shutdown.

        If Python finalizes the session first, which is rare, aiohttp logs that it was unclosed.
        """
        if self.closed or self.loop.is_running():
            return
        self.loop.close()
        with contextlib.suppress(StopIteration):  # with the loop closed, it waits for nothing
            self._session.close().send(None)


async def _close_with_loop(
    session: aiohttp.ClientSession, anchor: weakref.ref[asyncio.TimerHandle]
) -> AsyncGenerator[None, None]:
    """Close a session when its loop ends, which is when the loop closes its async generators."""
    try:
        yield
    finally:
        if timer := anchor():
            timer.cancel()
        await session.close()


def _connection_errors(proxy: URL | None) -> tuple[type[Exception], ...]:
    """Return the errors which show that a request was never sent."""
    errors = aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError
    if proxy and proxy.scheme == "socks5":
        from aiohttp_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError

        return *errors, ProxyConnectionError, ProxyError, ProxyTimeoutError
    return errors


_pools: weakref.WeakValueDictionary[tuple[int, URL | None], _Pool] = weakref.WeakValueDictionary()
_inherited: list[_Pool] = []


async def _pool_for(proxy: URL | None) -> _Pool:
    key = id(asyncio.get_running_loop()), proxy
    pool = _pools.get(key)
    if pool and pool.loop.time() - pool.last_used > _QUIET_SECONDS:
        # The loop may have been held up. Let it see which connections a server has closed.
        await asyncio.sleep(0.001)
        pool = _pools.get(key)
    if pool is None or pool.closed:
        pool = _pools[key] = _Pool(proxy)
        await anext(pool.lifetime)
    return pool


async def close_idle() -> None:
    """Close this event loop's sessions that have no request under way."""
    for pool in list(_pools.values()):
        if not (pool.requests or pool.closed) and pool.loop is asyncio.get_running_loop():
            await pool.lifetime.aclose()


@atexit.register
def _close_the_rest() -> None:
    """Close the sessions of loops that were left open."""
    for pool in list(_pools.values()):
        if not (pool.closed or pool.loop.is_running() or pool.loop.is_closed()):
            pool.loop.run_until_complete(pool.lifetime.aclose())


def _disown() -> None:
    _inherited.extend(_pools.values())  # kept, since closing them would disturb the parent's
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
