"""The server on Streamable HTTP, behind the app's own check of the caller."""

import asyncio
import contextvars
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from plainloop.mcp_server.calls import build_server
from plainloop.service import Caller, RunService


class HttpDoor:
    """Starts the SDK's manager on the first request, since an app may have no lifespan."""

    def __init__(self, service: RunService, max_body: int) -> None:
        self._server = build_server(service, _caller_of, max_body)
        self._max_body = max_body
        self._running: asyncio.Task[None] | None = None

    async def answer(self, caller: Caller, body: bytes) -> Response:
        task = self._running
        if not task or task.done() or task.get_loop() is not asyncio.get_running_loop():
            self._manager = StreamableHTTPSessionManager(
                self._server, max_request_body_size=self._max_body
            )
            self._ready = asyncio.Event()
            self._running = asyncio.create_task(self._run(), context=contextvars.Context())
        await self._ready.wait()
        return _Exchange(self._manager, caller, body)

    async def aclose(self) -> None:
        if self._running and self._running.get_loop() is asyncio.get_running_loop():
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        async with self._manager.run():
            self._ready.set()
            await asyncio.Future()


class _Exchange(Response):
    """Hands a request whose body has been read to the SDK, which writes the response."""

    def __init__(self, manager: StreamableHTTPSessionManager, caller: Caller, body: bytes) -> None:
        super().__init__()
        self._manager = manager
        self._caller = caller
        self._request_body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._request_body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        # By this the SDK keeps an older client's session to the caller who opened it.
        user = AuthenticatedUser(AccessToken(token="", client_id=repr(self._caller), scopes=[]))
        scope = {**scope, "user": user, "state": {"caller": self._caller}}
        await self._manager.handle_request(scope, receive_again, send)


def _caller_of(context: ServerRequestContext[Any]) -> Caller:
    assert context.request
    caller: Caller = context.request.state.caller
    return caller
