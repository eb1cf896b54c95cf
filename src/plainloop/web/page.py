"""What every page's handler needs: a thread to work on, and a way to render its template."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from plainloop._util.aio import in_thread
from plainloop.web.context import RequestContext
from plainloop.web.views.rendering import render

P = ParamSpec("P")
Handler = Callable[P, Coroutine[Any, Any, Response]]


def off_the_loop(handler: Handler[P]) -> Handler[P]:
    """Give a handler a thread, so that reading and rendering a long run holds up no other work."""

    @functools.wraps(handler)
    async def handle(*args: P.args, **kwargs: P.kwargs) -> Response:
        response: Response = await in_thread(lambda: asyncio.run(handler(*args, **kwargs)))
        return response

    return handle


def own_agent(context: RequestContext) -> str | None:
    """Name the agent whose items this server can decide. A viewer shows every agent's."""
    return None if context.app.read_only else context.agent.name


async def page(context: RequestContext, name: str, **values: Any) -> Response:
    """Render a whole page. Staff's have the inbox's count in their header."""
    overview = context.app.indexer.overview
    if overview and context.caller.staff and "waiting" not in values:
        values["waiting"] = await overview.count_for_staff(own_agent(context))
    request = context.request
    has_session = context.app.cookie_name in request.cookies or "token" in request.query_params
    return fragment(context, name, can_sign_out=has_session, **values)


def fragment(context: RequestContext, name: str, **values: Any) -> Response:
    shared = {"agent": context.agent, "read_only": context.app.read_only, "viewer": context.caller}
    return html(context.request, name, 200, **shared, **values)


def html(request: Request, name: str, status: int, **values: Any) -> Response:
    wanted = request.cookies.get("plainloop_language") or request.headers.get("accept-language", "")
    values["page"] = name
    values["root"] = request.scope.get("root_path", "")
    values["theme"] = request.cookies.get("plainloop_theme", "")
    return HTMLResponse(render(name, values, chinese=wanted.lower().startswith("zh")), status)
