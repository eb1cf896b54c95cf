"""The routes of AG-UI and MCP. Each imports its package on its first request."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.errors import SetupError
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.responses import event_stream

if TYPE_CHECKING:
    from plainloop.mcp_server.http import HttpDoor


async def _ag_ui(context: RequestContext) -> Response:
    with _installed():
        from plainloop.ag_ui import answer
    frames = await answer(context.service, context.caller, await context.raw_body())
    return event_stream(frames)


AG_UI = Endpoint("POST", "/ag-ui", _ag_ui, staff_only=False)


class McpRoute:
    """`/mcp`. It has no GET, since the server has nothing to say outside a call."""

    def __init__(self) -> None:
        self._door: HttpDoor | None = None
        self.endpoints = [
            Endpoint(method, "/mcp", self._answer, staff_only=False)
            for method in ("POST", "DELETE")
        ]

    async def aclose(self) -> None:
        if self._door:
            await self._door.aclose()

    async def _answer(self, context: RequestContext) -> Response:
        if not self._door:
            with _installed():
                from plainloop.mcp_server.http import HttpDoor
            self._door = HttpDoor(context.service, context.app.max_body)
        return await self._door.answer(context.caller, await context.raw_body())


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    try:
        yield
    except SetupError as missing_extra:
        raise HTTPException(501, str(missing_extra)) from None
