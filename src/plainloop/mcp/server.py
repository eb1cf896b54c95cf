"""One server: its tools, and calls to them from any thread or event loop."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import httpx2
from mcp import Client, MCPError, SessionNotFoundError, types

from plainloop.errors import SetupError, ToolError, Transient
from plainloop.mcp.config import Entry
from plainloop.mcp.connection import Connection, HttpRefusal, explain, on_mcp_loop
from plainloop.mcp.results import ServerError, read_result
from plainloop.tools.context import Context

log = logging.getLogger("plainloop")

RELIST_SECONDS = 5  # after which a run goes on with the tools that were listed before

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_FIRST_WITHOUT_NOTIFICATIONS = "2026-07-28"  # from this version on, a client has to ask


class Listing(NamedTuple):
    tools: list[types.Tool]
    instructions: str


class Server:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._connection: Connection | None = None
        self._listing: Listing | None = None

    async def list_tools(self) -> Listing:
        """List the tools if they may have changed. Only a first listing that fails is an error."""
        listing, connection = self._listing, self._connection
        if listing is None:
            listing = self._listing = await on_mcp_loop(self._list(self.entry.connect_timeout))
        elif connection and connection.alive and connection.tools_changed:
            try:
                listing = self._listing = await on_mcp_loop(self._list(RELIST_SECONDS))
            except SetupError as error:
                log.warning("The earlier list of tools stands. %s", error)
        return listing

    def caller(self, name: str, *, read_only: bool) -> Callable[..., Awaitable[Any]]:
        """Make the function that calls one of the server's tools."""

        # Under a name that no server's parameter is likely to have.
        async def call(_plainloop_context: Context, **arguments: Any) -> Any:
            result = await on_mcp_loop(self._call(name, arguments, _plainloop_context))
            return read_result(result, read_only=read_only)

        return call

    async def aclose(self) -> None:
        self._listing = None
        if self._connection:
            await on_mcp_loop(self._connection.aclose())

    def _connect(self) -> Connection:
        if not (self._connection and self._connection.alive):
            self._connection = Connection(self.entry)
            weakref.finalize(self, self._connection.retire)  # for an MCP that is just dropped
        return self._connection

    async def _list(self, timeout: float) -> Listing:
        connection = self._connect()
        async with connection.use() as client:
            connection.tools_changed = _may_change_unannounced(client)
            try:
                async with asyncio.timeout(timeout):
                    return Listing(await _all_pages(client), client.instructions or "")
            except Exception as error:
                connection.tools_changed = True
                if self._listing is None:  # else it may only be busy, with state worth keeping
                    connection.retire()
                raise SetupError(
                    f"Check the MCP server {self.entry.name}, which does not list its tools "
                    f"({explain(error)})."
                ) from None

    async def _call(
        self, name: str, arguments: dict[str, Any], context: Context
    ) -> types.CallToolResult:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            context.progress(message or "", progress, total)

        listener = on_progress if context.on_progress else None
        connection = self._connect()
        try:
            async with connection.use() as client:
                return await client.call_tool(name, arguments, progress_callback=listener)
        except Exception as error:
            failure = _classify(error, f"The MCP server {self.entry.name}")
        # A process that answers with an error is still there, and may hold state worth keeping.
        if self.entry.url and isinstance(failure, Transient | ConnectionError):
            connection.retire()
        raise failure


def _classify(error: Exception, server: str) -> Exception:
    """Choose the error that tells the runtime whether a failed call may have taken effect."""
    cause = error.__cause__
    if isinstance(error, SetupError):
        return Transient(f"The call was not sent. {error}")
    if isinstance(error, SessionNotFoundError):
        return Transient(f"{server} had ended the session, so the call did not run.")
    # A GET that cannot connect was to fetch the rest of the reply to a call that did arrive.
    if isinstance(cause, httpx2.ConnectError) and cause.request.method == "POST":
        return Transient(f"The call was not sent. {server} cannot be reached ({explain(cause)}).")
    if isinstance(cause, HttpRefusal):
        return ServerError(f"{server} refused the call ({cause}).")
    if type(error) is MCPError and error.code in _REFUSALS:
        return ToolError(f"{server} refused the call: {error}")
    return ConnectionAbortedError(f"{server} failed during the call ({explain(error)}).")


def _may_change_unannounced(client: Client) -> bool:
    tools = client.server_capabilities.tools
    may_change = bool(tools and tools.list_changed)
    return may_change and client.protocol_version >= _FIRST_WITHOUT_NOTIFICATIONS


async def _all_pages(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor, seen = None, set[str | None]()
    try:
        while cursor not in seen:
            seen.add(cursor)
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor or None
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:  # it offers only resources or prompts
            raise
    return list(tools.values())
