"""One account's dealings with one server: its connection, its list of tools, and its requests."""

import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import httpx2
from mcp import Client, MCPError, SessionNotFoundError, types
from mcp.client.oauth import OAuthError

from plainloop._util.redaction import conceal
from plainloop.errors import SetupError, ToolError, Transient
from plainloop.mcp.accounts import Account, Auth, SignInError
from plainloop.mcp.config import Entry
from plainloop.mcp.connection import Connection, HttpRefusal, explain, on_mcp_loop
from plainloop.mcp.live import LiveCall
from plainloop.mcp.resources import resource_reader
from plainloop.mcp.results import ServerError

log = logging.getLogger("plainloop")

RELIST_SECONDS = 5  # after which a run goes on with the tools that were listed before

_RESOURCE_NOT_FOUND = -32002
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, _RESOURCE_NOT_FOUND)
_FIRST_WITHOUT_NOTIFICATIONS = "2026-07-28"  # from this version on, a client has to ask

# Makes a request, with the answers so far and the state that the server gave with its questions.
Send = Callable[[Client, dict[str, Any], str | None], Awaitable[Any]]


class Listing(NamedTuple):
    tools: list[types.Tool]
    instructions: str = ""
    reader: types.Tool | None = None  # of its resources, if it has any


class Session:
    def __init__(self, entry: Entry, auth: Auth, account: Account) -> None:
        self.entry = entry
        self._auth, self._account = auth, account
        self._connection: Connection | None = None
        self._listing: Listing | None = None
        conceal(account.token, owner=self)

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

    def start(self, request: Callable[[Client], Awaitable[Any]], user: str | None) -> LiveCall:
        """Start a request. Call this on the loop that holds the connections."""
        connection = self._connect()
        return connection.calls.start(self._request(connection, request), user)

    async def aclose(self) -> None:
        self._listing = None
        if self._connection:
            await on_mcp_loop(self._connection.aclose())

    def _connect(self) -> Connection:
        if not (self._connection and self._connection.alive):
            self._connection = Connection(self.entry, self._auth, self._account)
            weakref.finalize(self, self._connection.retire)  # for a session that is just dropped
        return self._connection

    async def _list(self, timeout: float) -> Listing:
        connection = self._connect()
        async with connection.use() as client:
            connection.tools_changed = _may_change_unannounced(client)
            reader = self._listing.reader if self._listing else None
            try:
                with connection.time_limit(timeout):
                    tools = await _all_pages(client)
                    if connection.resources_changed and not reader:
                        reader = await resource_reader(client)
                    connection.resources_changed = False
                return Listing(tools, client.instructions or "", reader)
            except Exception as error:
                connection.tools_changed = True
                if self._listing is None:  # else it may only be busy, with state worth keeping
                    connection.retire()
                raise connection.sign_in_error(error) or SetupError(
                    f"Check the MCP server {self.entry.name}, which does not list its tools "
                    f"({explain(error)})."
                ) from None

    async def _request(
        self, connection: Connection, request: Callable[[Client], Awaitable[Any]]
    ) -> Any:
        try:
            async with connection.use() as client:
                return await request(client)
        except OAuthError as error:
            failure: Exception = ServerError(str(connection.sign_in_error(error)))
        except Exception as error:
            failure = _classify(error, f"The MCP server {self.entry.name}")
        # A process that answers with an error is still there, and may hold state worth keeping.
        if self.entry.url and isinstance(failure, Transient | ConnectionError):
            connection.retire()
        raise failure


async def call_tool(client: Client, name: str, arguments: dict[str, Any], **options: Any) -> Any:
    """Make one round of a call. The SDK's own `Client.call_tool` cannot pause between rounds."""
    try:
        return await client.session.call_tool(name, arguments, allow_input_required=True, **options)
    except MCPError as error:
        is_modern = client.protocol_version >= _FIRST_WITHOUT_NOTIFICATIONS
        if not (is_modern and error.code == types.HEADER_MISMATCH):
            raise
    # It was refused unread: some arguments go in headers too, and only a listing says which.
    await _all_pages(client)
    return await client.session.call_tool(name, arguments, allow_input_required=True, **options)


def _classify(error: Exception, server: str) -> Exception:
    """Choose the error that tells the runtime whether a failed call may have taken effect."""
    cause = error.__cause__
    if isinstance(error, SignInError):
        return ToolError(f"The call was not sent. {error}")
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
