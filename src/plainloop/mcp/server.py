"""One server: a session for each account, and the functions that stand for its tools."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client

from plainloop._util.redaction import redact
from plainloop.errors import ToolError
from plainloop.mcp.accounts import Account, Auth, SignInError, account_for
from plainloop.mcp.config import Entry
from plainloop.mcp.resources import read_resource
from plainloop.mcp.results import ServerError
from plainloop.mcp.rounds import make_call
from plainloop.mcp.session import Listing, Send, Session, call_tool
from plainloop.tools.context import NO_RUN, Context

MAX_SESSIONS = 100  # past this, the one that was used longest ago ends after its calls


class Server:
    def __init__(self, entry: Entry, auth: Auth) -> None:
        self.entry = entry
        self._auth = auth if entry.url else None
        self._sessions: dict[Account, Session] = {}  # the one used last is last
        self._lock = threading.Lock()

    async def list_tools(self, context: Context) -> Listing | None:
        """List what the server offers to a run's user. Return None if they have no account."""
        session = await self._session(context)
        return await session.list_tools() if session else None

    def caller(self, name: str, *, read_only: bool) -> Callable[..., Awaitable[Any]]:
        """Make the function that calls one of the server's tools."""

        # Under a name that no server's parameter is likely to have.
        async def call(_plainloop_context: Context = NO_RUN, **arguments: Any) -> Any:
            context = _plainloop_context

            async def report(progress: float, total: float | None, message: str | None) -> None:
                context.progress(redact(message or ""), progress, total)

            def send(client: Client, responses: dict[str, Any], state: str | None) -> Any:
                return call_tool(
                    client,
                    name,
                    arguments,
                    progress_callback=report if context.on_progress else None,
                    input_responses=responses or None,
                    request_state=state,
                )

            return await self._call(send, context, read_only=read_only)

        return call

    async def read_resource(self, uri: str = "", context: Context = NO_RUN) -> Any:
        def send(client: Client, responses: dict[str, Any], state: str | None) -> Any:
            return read_resource(client, uri, responses, state)

        return await self._call(send, context, read_only=True)

    async def aclose(self) -> None:
        with self._lock:
            sessions = list(self._sessions.values())
        await asyncio.gather(*(session.aclose() for session in sessions))

    async def _call(self, send: Send, context: Context, *, read_only: bool) -> Any:
        refusal = ServerError if context.answer and not read_only else ToolError
        try:
            session = await self._session(context)
        except SignInError as error:
            raise refusal(f"The call was not sent. {error}") from None
        if session is None:
            raise refusal(f"The user is not signed in to the MCP server {self.entry.name}.")
        return await make_call(session, send, context, read_only=read_only)

    async def _session(self, context: Context) -> Session | None:
        account = await account_for(self._auth, context, self.entry.name)
        if account is None:
            return None
        with self._lock:
            session = self._sessions.pop(account, None) or Session(self.entry, self._auth, account)
            self._sessions[account] = session
            if len(self._sessions) > MAX_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
        return session
