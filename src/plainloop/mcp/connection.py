"""The life of one connection, and of the child process behind it.

The SDK binds a connection to the task that opened it, while callers come from any event loop and
may outlive theirs. So each connection has a task of its own, on one loop kept for them all.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import logging
import math
import os
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterator
from typing import IO, Any, TypeVar

import anyio
import httpx2
from anyio.abc import ObjectSendStream
from mcp import Client, MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, Challenge, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types.methods import validate_server_result
from yarl import URL

from plainloop._util.aio import loop_named
from plainloop._util.http import proxy_for
from plainloop._util.redaction import conceal, describe, redact
from plainloop._util.text import one_line
from plainloop.errors import SetupError
from plainloop.mcp.accounts import Account, Auth, SignInError
from plainloop.mcp.config import Entry
from plainloop.mcp.live import LiveCalls
from plainloop.mcp.oauth import oauth_for, token_folder
from plainloop.mcp.process import MAX_MESSAGE_BYTES, stdio

T = TypeVar("T")
log = logging.getLogger("plainloop")
# Without a handler, the SDK prints a traceback for each banner that a server writes.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_open: set["Connection"] = set()


def on_mcp_loop(work: Coroutine[Any, Any, T]) -> "asyncio.Future[T]":
    """Run work on the loop that holds the connections, and wait for it from any other."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop_named("plainloop-mcp")))


class HttpRefusal(httpx2.RequestError):
    """A 4xx status. Left to the SDK, it could not be told from a 5xx."""


class Connection:
    def __init__(self, entry: Entry, auth: Auth, account: Account) -> None:
        self._entry, self._pid, self._loop = entry, os.getpid(), asyncio.get_running_loop()
        self._client: Client | None = None
        self._auth, self._account = auth, account
        self._failure = self._http_status = ""
        self._failure_kind = SetupError
        self._users, self._retired = 0, False
        self.tools_changed = True  # since they were last listed on this connection
        self.resources_changed = True
        self.calls = LiveCalls()
        self._ready_or_failed = asyncio.Event()
        # The SDK finishes stopping a process under this kind of cancellation, but not asyncio's.
        self._scope = anyio.CancelScope(deadline=self._loop.time() + entry.connect_timeout)
        self._time_limits = {self._scope}
        stderr = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._task = asyncio.create_task(self._run(stderr))
        _open.add(self)

    @property
    def alive(self) -> bool:
        return not self._retired and self._pid == os.getpid()

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Client]:
        """Lend the client, once it is connected. Raises SetupError if it cannot be."""
        self._users += 1
        try:
            await self._ready_or_failed.wait()
            if not self._client:
                raise self._failure_kind(self._failure)
            yield self._client
        finally:
            self._users -= 1
            self._end_if_idle()

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Raise TimeoutError after this long, not counting the time that a sign-in takes."""
        with anyio.fail_after(seconds) as scope:
            self._time_limits.add(scope)
            try:
                yield
            finally:
                self._time_limits.discard(scope)

    def sign_in_error(self, error: BaseException) -> SignInError | None:
        """Say how to sign in, if that is what an error is about."""
        if not isinstance(cause := _first_error(error), OAuthError):
            return None
        problem = f"Sign in to the MCP server {self._entry.name} ({explain(cause)})."
        has_no_browser = self._auth == "oauth" and not self._account.may_open_browser
        if has_no_browser and isinstance(cause, AuthorizationRequiredError):
            problem += (
                " A served run opens no browser: sign in by a run of your own as that user, "
                "or give auth= a function that returns their token."
            )
        elif self._auth == "oauth" and "OAuth store" in str(cause):
            problem += f" Check the folder of tokens, {token_folder()}, or delete it."
        return SignInError(problem)

    def retire(self) -> None:
        """Take no more calls, and end after those that are running. Any thread may call this."""
        self._retired = True
        self._loop.call_soon_threadsafe(self._end_if_idle)

    async def aclose(self, *, at_once: bool = False) -> None:
        if self._pid == os.getpid():
            self.retire()
            self.calls.close()
            if at_once:
                self._scope.cancel()
            await asyncio.wait([self._task])

    @contextlib.contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        left = {scope: scope.deadline - self._loop.time() for scope in self._time_limits}
        for scope in left:
            scope.deadline = math.inf
        try:
            yield
        finally:
            for scope, seconds in left.items():
                scope.deadline = self._loop.time() + seconds

    def _end_if_idle(self) -> None:
        if self._retired and not self._users:
            self._scope.cancel()

    async def _run(self, stderr: IO[str]) -> None:
        """Hold the connection to its end, then record why it ended."""
        cause = f"no answer within connect_timeout={self._entry.connect_timeout:g}"
        not_signed_in = None
        with stderr:
            try:
                with self._scope:
                    await self._negotiate(stderr)
            except Exception as error:
                cause = self._http_status or explain(error)
                not_signed_in = self.sign_in_error(error)
            stderr.seek(max(os.fstat(stderr.fileno()).st_size - 10_000, 0))
            last_words = one_line(redact(stderr.read()).strip()[-300:], 300)
        cause += f"; it last wrote: {last_words}" if last_words else ""
        what, done = ("URL and headers", "reached") if self._entry.url else ("command", "started")
        self._failure = (
            f"Check the {what} of the MCP server {self._entry.name}, "
            f"which cannot be {done} ({cause})."
        )
        if not_signed_in:
            self._failure, self._failure_kind = str(not_signed_in), SignInError
        self._client, self._retired = None, True
        self._ready_or_failed.set()
        _open.discard(self)

    async def _negotiate(self, stderr: IO[str]) -> None:
        """Agree on a protocol. The older goes first for a process, which a probe may crash."""
        usual = "modern" if self._entry.type == "http" else "legacy"
        if (self._entry.protocol or usual) == "legacy":
            try:
                await self._serve(stderr, "legacy")
            except Exception as error:
                if self._client or type(_first_error(error)) is not MCPError:
                    raise
        await self._serve(stderr, "auto")

    async def _serve(self, stderr: IO[str], mode: str) -> None:
        """Connect, and stay connected until the scope is cancelled."""
        checked, to_client = anyio.create_memory_object_stream[Any]()
        async with checked, to_client, self._transport(stderr) as (incoming, outgoing):
            client = Client(
                contextlib.nullcontext((to_client, outgoing)),
                mode=mode,
                cache=None,
                elicitation_callback=self.calls.on_elicitation,
                elicitation_capabilities=types.ElicitationCapability(
                    form=types.FormElicitationCapability()
                ),
                # A result that strays from its schema must not make a finished write look failed.
                validate_tool_results=False,
            )
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._relay, incoming, checked)
                async with client as self._client:
                    self._scope.deadline = math.inf
                    self._ready_or_failed.set()
                    await anyio.sleep_forever()

    async def _relay(self, incoming: AsyncIterable[Any], to_client: ObjectSendStream[Any]) -> None:
        """Pass the server's messages to the SDK's client, and note what concerns the connection."""
        async with to_client:
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for item in incoming:
                    self._inspect(getattr(item, "message", None))  # an item may be an error
                    await to_client.send(item)
            if self._client:  # the server has gone
                self.retire()

    def _inspect(self, message: object) -> None:
        if isinstance(message, types.JSONRPCNotification):
            if message.method == "notifications/resources/list_changed":
                self.resources_changed = self.tools_changed = True  # they may bring a tool
            self.tools_changed |= message.method == "notifications/tools/list_changed"
        elif self._client and isinstance(message, types.JSONRPCResponse):
            _drop_malformed_tools(message.result, self._client.protocol_version)

    @contextlib.asynccontextmanager
    async def _transport(self, stderr: Any) -> AsyncIterator[Any]:
        entry = self._entry
        if entry.type == "stdio":
            async with stdio(entry, stderr) as streams:
                yield streams
        elif entry.type == "sse":
            async with sse_client(
                entry.url,
                httpx_client_factory=self._http_client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as streams:
                yield streams
        else:
            async with (
                self._http_client() as http,
                streamable_http_client(
                    entry.url,
                    http_client=http,
                    max_sse_event_size=MAX_MESSAGE_BYTES,
                    keep_open_on_network_error=True,  # or a broken call takes the others with it
                ) as streams,
            ):
                yield streams

    def _http_client(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        entry = self._entry
        headers = httpx2.Headers({name: value.strip() for name, value in entry.headers.items()})
        if self._account.token:
            headers["Authorization"] = f"Bearer {self._account.token}"
        auth = self._auth if isinstance(self._auth, httpx2.Auth) else None
        if self._auth == "oauth":
            auth = oauth_for(entry.url, self._account, self._clock_stopped)

        async def conceal_token(request: httpx2.Request) -> None:
            conceal(request.headers.get("Authorization", "").rpartition(" ")[2], owner=self)

        async def note(response: httpx2.Response) -> None:  # the SDK's errors leave the status out
            self._http_status = f"HTTP {response.status_code}" if response.is_error else ""
            if auth and Challenge.from_response(response, entry.url):
                return  # the SDK gets a new token, and tries again
            is_call = self._client and entry.type == "http" and response.request.method == "POST"
            # The SDK reads a 400 or a 404 itself, and a 408 may come after the effect.
            if is_call and response.is_client_error and response.status_code not in (400, 404, 408):
                raise HttpRefusal(self._http_status, request=response.request)

        proxy = proxy_for(URL(self._entry.url))
        return httpx2.AsyncClient(
            headers=headers,
            auth=auth,
            timeout=None,  # each call has its tool's timeout
            transport=httpx2.AsyncHTTPTransport(proxy=str(proxy) if proxy else None),
            event_hooks={"request": [conceal_token] if auth else [], "response": [note]},
        )


def _drop_malformed_tools(result: dict[str, Any], version: str) -> None:
    """Take each malformed tool out of a listing, since the SDK would reject all of it."""
    if not isinstance(result.get("tools"), list):
        return
    kept = []
    for tool in result["tools"]:
        try:
            # Many servers leave the type out, and we have no use for the output's schema.
            tool = tool | {"inputSchema": {"type": "object"} | tool["inputSchema"]}
            tool.pop("outputSchema", None)
            validate_server_result("tools/list", version, result | {"tools": [tool]})
            if tool["name"]:
                kept.append(tool)
        except (KeyError, TypeError, ValueError):
            log.warning("Left out a malformed MCP tool: %s", one_line(redact(str(tool)), 100))
    result["tools"] = kept


def explain(error: BaseException) -> str:
    """Describe an error on one line, without secrets."""
    return one_line(describe(_first_error(error)), 300)


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@atexit.register
def _close_all() -> None:
    mine = [connection for connection in list(_open) if connection._pid == os.getpid()]
    closing = [asyncio.run_coroutine_threadsafe(c.aclose(at_once=True), c._loop) for c in mine]
    concurrent.futures.wait(closing, 10)
