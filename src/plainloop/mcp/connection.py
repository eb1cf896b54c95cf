"""The life of one connection, and of the child process behind it.

The SDK binds a connection to the task that opened it, while callers come from any event loop and
may outlive theirs. So each connection has a task of its own, on one loop kept for them all.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Coroutine
from typing import IO, Any, TypeVar

import anyio
import httpx2
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types.methods import validate_server_result
from yarl import URL

from plainloop._util.aio import loop_named
from plainloop._util.redaction import describe, redact
from plainloop._util.text import one_line
from plainloop.errors import SetupError
from plainloop.mcp.config import Entry
from plainloop.mcp.process import stdio
from plainloop.models.proxies import proxy_for

T = TypeVar("T")
log = logging.getLogger("plainloop")
# Without a handler, the SDK prints a traceback for each banner that a server writes.
logging.getLogger("mcp").addHandler(logging.NullHandler())

MAX_EVENT_BYTES = 64_000_000  # the SDK's 1 MB is less than a screenshot

_open: set["Connection"] = set()


def at_home(work: Coroutine[Any, Any, T]) -> "asyncio.Future[T]":
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop_named("plainloop-mcp")))


class Connection:
    def __init__(self, entry: Entry) -> None:
        self._entry, self._pid, self._loop = entry, os.getpid(), asyncio.get_running_loop()
        self._client: Client | None = None
        self._failure = self._http_status = ""
        self._users, self._retired = 0, False
        self._pipe: Any = None
        self._settled = asyncio.Event()
        # The SDK finishes stopping a process under this kind of cancellation, but not asyncio's.
        self._scope = anyio.CancelScope(deadline=self._loop.time() + entry.connect_timeout)
        stderr = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._task = asyncio.create_task(self._live(stderr))
        _open.add(self)

    @property
    def alive(self) -> bool:
        if self._pipe and not self._pipe.statistics().open_send_streams:
            self.retire()  # the process has gone since the last call
        return not self._retired and self._pid == os.getpid()

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        self._users += 1
        try:
            await self._settled.wait()
            if not self._client:
                raise SetupError(self._failure)
            yield self._client
        finally:
            self._users -= 1
            self._end_if_idle()

    def retire(self) -> None:
        """Take no more calls, and end after those that are running. Any thread may call this."""
        self._retired = True
        self._loop.call_soon_threadsafe(self._end_if_idle)

    async def aclose(self, *, at_once: bool = False) -> None:
        if self._pid == os.getpid():
            self.retire()
            if at_once:
                self._scope.cancel()
            await asyncio.wait([self._task])

    def _end_if_idle(self) -> None:
        if self._retired and not self._users:
            self._scope.cancel()

    async def _live(self, stderr: IO[str]) -> None:
        cause = f"no answer within connect_timeout={self._entry.connect_timeout:g}"
        with stderr:
            try:
                with self._scope:
                    await self._negotiate(stderr)
            except Exception as error:
                cause = self._http_status or explain(error)
            stderr.seek(max(os.fstat(stderr.fileno()).st_size - 10_000, 0))
            last_words = one_line(redact(stderr.read()).strip()[-300:], 300)
        cause += f"; it last wrote: {last_words}" if last_words else ""
        what, done = ("URL and headers", "reached") if self._entry.url else ("command", "started")
        self._failure = (
            f"Check the {what} of the MCP server {self._entry.name}, "
            f"which cannot be {done} ({cause})."
        )
        self._client, self._retired = None, True
        self._settled.set()
        _open.discard(self)

    async def _negotiate(self, stderr: IO[str]) -> None:
        """Older processes crash on the SDK's probe for newer ones, so we greet them as of old."""
        try:
            await self._serve(stderr, "auto" if self._entry.type == "http" else "legacy")
        except Exception as error:
            if self._client or self._entry.type == "http" or type(_first(error)) is not MCPError:
                raise
            await self._serve(stderr, "auto")

    async def _serve(self, stderr: IO[str], mode: str) -> None:
        async with (
            self._transport(stderr) as streams,
            # A result that strays from its schema must not make a finished write look failed.
            Client(
                contextlib.nullcontext(streams),
                mode=mode,
                middleware=[_sift],
                validate_tool_results=False,
            ) as self._client,
        ):
            self._scope.deadline = float("inf")
            self._pipe = streams[0] if self._entry.type == "stdio" else None
            self._settled.set()
            await anyio.sleep_forever()

    @contextlib.asynccontextmanager
    async def _transport(self, stderr: Any) -> AsyncIterator[Any]:
        entry = self._entry
        if entry.type == "stdio":
            async with stdio(entry, stderr) as streams:
                yield streams
        elif entry.type == "sse":
            async with sse_client(
                entry.url, httpx_client_factory=self._http, max_sse_event_size=MAX_EVENT_BYTES
            ) as streams:
                yield streams
        else:
            async with (
                self._http() as http,
                streamable_http_client(
                    entry.url,
                    http_client=http,
                    max_sse_event_size=MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,  # or a broken call takes the others with it
                ) as streams,
            ):
                yield streams

    def _http(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        async def note(response: httpx2.Response) -> None:  # the SDK's errors leave the status out
            self._http_status = f"HTTP {response.status_code}" if response.is_error else ""

        proxy = proxy_for(URL(self._entry.url))
        return httpx2.AsyncClient(
            headers={name: value.strip() for name, value in self._entry.headers.items()},
            timeout=None,  # each call has its tool's timeout
            transport=httpx2.AsyncHTTPTransport(proxy=str(proxy) if proxy else None),
            event_hooks={"response": [note]},
        )


async def _sift(message: Any, send: Any) -> Any:
    """Leave out each malformed tool, for which the SDK would reject the whole list."""
    result = await send(message)
    if message.method != "tools/list":
        return result
    kept = []
    for tool in result["tools"]:
        try:
            # Many servers leave the type out, and we have no use for the output's schema.
            tool = tool | {"inputSchema": {"type": "object"} | tool["inputSchema"]}
            tool.pop("outputSchema", None)
            version = message.context.protocol_version
            validate_server_result("tools/list", version, result | {"tools": [tool]})
            if tool["name"]:
                kept.append(tool)
        except (KeyError, TypeError, ValueError):
            log.warning("Left out a malformed MCP tool: %s", one_line(redact(str(tool)), 100))
    return result | {"tools": kept}


def explain(error: BaseException) -> str:
    return one_line(describe(_first(error)), 300)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@atexit.register
def _close_all() -> None:
    mine = [connection for connection in list(_open) if connection._pid == os.getpid()]
    closing = [asyncio.run_coroutine_threadsafe(c.aclose(at_once=True), c._loop) for c in mine]
    concurrent.futures.wait(closing, 10)
