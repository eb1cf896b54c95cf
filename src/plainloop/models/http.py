"""HTTP for every wire format: one POST, with a total deadline and a size limit.

aiohttp connects and parses. Its ClientSession is left out, because it builds the same request anew
for each step, at a fifth of the step's cost. So no redirect is followed either, which would take
the key to an address that the user did not choose.
"""

import asyncio
import re
from collections.abc import Callable

import aiohttp
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from plainloop._util.redaction import describe
from plainloop.errors import ModelError, SetupError
from plainloop.models.connections import Pool, pool_for
from plainloop.models.failures import classify
from plainloop.models.proxies import proxy_for
from plainloop.models.sse import EventParser

OnEvent = Callable[[bytes], None]

MAX_RESPONSE_BYTES = 256_000_000

_UNREACHABLE = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NO_LIMITS = aiohttp.ClientTimeout()


class HttpClient:
    """A URL to post to, with its headers and its proxy."""

    def __init__(self, url: URL, headers: dict[str, str], timeout: float | None) -> None:
        self._url, self._timeout = url, timeout or 1e9
        given = {"Content-Type": "application/json", "User-Agent": "plainloop"} | headers
        for name, value in given.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isprintable()):
                shown = name.partition(":")[0]  # what follows may be a key
                raise SetupError(f"The header {shown!r} holds a stray character: remove it.")
        # Of two that differ only in letter case, the last stands.
        self._headers = dict(
            {name.lower(): (name, value) for name, value in given.items()}.values()
        )
        self._proxy = proxy = proxy_for(url)
        self._shown = f"{url.origin()}{f' through the proxy {proxy.origin()}' if proxy else ''}"
        self._request: aiohttp.ClientRequest | None = None
        self._head = b""

    async def post(self, body: bytes, on_event: OnEvent) -> bytes | None:
        """The response's body; or None if it was a stream, whose events went to `on_event`."""
        pool, task = await pool_for(self._proxy), asyncio.current_task()
        assert task
        pool.cancel_at(pool.loop.time() + self._timeout, task)
        cancelling = task.cancelling()
        try:
            return await self._exchange(pool, body, on_event)
        except asyncio.CancelledError:
            if task in pool.deadlines or task.uncancel() > cancelling:  # someone else has asked
                raise
            problem = f"{self._shown} did not finish its reply in {self._timeout:g} seconds."
            raise ModelError(problem, "transient", billed=True) from None
        except Exception as error:
            if isinstance(error, _UNREACHABLE) or type(error).__name__.startswith("Proxy"):
                cause = describe(getattr(error, "os_error", error))
                problem = f"Cannot reach {self._shown} ({cause}): check the address and the server."
                raise ModelError(problem, "transient") from None
            if isinstance(error, aiohttp.ClientError | HttpProcessingError | OSError):
                problem = f"The connection to {self._shown} broke ({type(error).__name__})."
                raise ModelError(problem, "transient", billed=True) from None
            raise
        finally:
            pool.deadlines.pop(task, None)

    async def _exchange(self, pool: Pool, body: bytes, on_event: OnEvent) -> bytes | None:
        request = self._request = self._request or aiohttp.ClientRequest(
            "POST", self._url, headers=self._headers, proxy=pool.http_proxy, loop=pool.loop
        )
        connection = await pool.connector.connect(request, [], _NO_LIMITS)
        protocol, reusable = connection.protocol, False
        assert protocol is not None
        try:
            if protocol not in pool.used:
                protocol.set_response_params(read_until_eof=True)
                pool.used.add(protocol)
            if not protocol.transport:
                raise aiohttp.ServerDisconnectedError
            self._head = self._head or _head_of(request)  # only now has it the proxy's password
            # We do not wait for it to be sent, since a server may refuse it before it has read all.
            protocol.transport.write(self._head + b"%d\r\n\r\n" % len(body) + body)
            head, content = await protocol.read()
            while 100 <= head.code < 200:  # "still working", from a gateway
                head, content = await protocol.read()
            reusable = not protocol.writing_paused
            return await _read(head, content, on_event)
        finally:
            if reusable:
                connection.release()  # it is kept only if the response was read to its end
            else:
                if protocol.transport:
                    protocol.transport.abort()  # closing alone would send the rest of the body
                connection.close()


def _head_of(request: aiohttp.ClientRequest) -> bytes:
    """Up to the value of Content-Length, which is all that changes."""
    relayed = request.proxy and not request.is_ssl()
    target = request.url.with_user(None) if relayed else request.url.raw_path_qs
    headers = (f"{k}: {v}" for k, v in request.headers.items() if k.lower() != "content-length")
    return "\r\n".join([f"POST {target} HTTP/1.1", *headers, "Content-Length: "]).encode()


async def _read(
    head: RawResponseMessage, content: aiohttp.StreamReader, on_event: OnEvent
) -> bytes | None:
    streamed = head.code == 200 and "event-stream" in head.headers.get("Content-Type", "")
    parser, chunks, size = EventParser(), [], 0
    while not content.at_eof():
        chunk = await content.readany()
        if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
            raise ModelError("The reply is longer than 256 MB.", billed=True)
        if not streamed:
            chunks.append(chunk)
            continue
        for data in parser.feed(chunk):
            on_event(data)
    body = b"".join(chunks)
    if head.code != 200:
        raise classify(head.code, body, head.headers)
    if not (streamed or body.startswith((b"data:", b"event:"))):  # or a stream, mislabelled
        return body
    for data in parser.feed(body + b"\n\n"):  # some servers leave the last event open
        on_event(data)
    return None
