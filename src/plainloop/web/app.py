"""The ASGI app: every request is identified, routed, and answered with the same safeguards."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from plainloop.agent import Agent
from plainloop.errors import SetupError
from plainloop.journal import has_queue
from plainloop.service import RunService
from plainloop.service.service import MAX_RUNS
from plainloop.web import api, completions, doors, openapi, pages, sign_in
from plainloop.web.access import Access, Login
from plainloop.web.context import Endpoint, RequestContext, Site
from plainloop.web.responses import as_http_error, error_body, json_response
from plainloop.web.views.indexer import Indexer

MAX_BODY = 4_000_000

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class App:
    """Serve it with any ASGI server, or mount it in a FastAPI or Starlette app.

    Args:
        token: Staff's secret. The default is PLAINLOOP_TOKEN; or else, with no `login`, a new one.
        chat_token: For an application that only chats. The default is PLAINLOOP_CHAT_TOKEN.
        login: Your own login: a function from the request to a `Caller`, or to None.
        hosts: The names, besides loopback's, under which `login` admits anyone. The default is any
            name, except at `/mcp` on a loopback address.
        read_only: Show the store, and change nothing.
        workers: Hand runs to `plainloop worker`. The default is to, with a PostgreSQL store.
        max_runs: More runs at once are refused with 429.
        max_body: More bytes in a request are refused with 413.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        token: str | None = None,
        chat_token: str | None = None,
        login: Login | None = None,
        hosts: Sequence[str] = (),
        read_only: bool = False,
        workers: bool | None = None,
        max_runs: int = MAX_RUNS,
        max_body: int = MAX_BODY,
    ) -> None:
        if min(max_runs, max_body) < 1:
            raise SetupError("The limits on runs and on bytes must be 1 or more.")
        self.access = Access(token, chat_token, login, hosts)
        self.service = RunService(
            agent,
            secret=None if self.access.generated else self.access.token,
            workers=has_queue(agent.journal) if workers is None else workers,
            sweeps=not read_only,
            max_runs=max_runs,
        )
        if read_only:
            described = [each for each in api.ENDPOINTS if each.method == "GET"]
        else:
            described = [*api.ENDPOINTS, *completions.ENDPOINTS]
        self._site = Site(
            self.service,
            read_only,
            max_body,
            described,
            indexer=Indexer(agent.journal),
            cookie_name=self.access.cookie[0],
        )
        routes = [self._route(each) for each in (*described, openapi.ENDPOINT, *pages.ENDPOINTS)]
        self._mcp = doors.McpRoute()
        if not read_only:
            routes += map(self._route, [doors.AG_UI, *self._mcp.endpoints])
        static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
        self._routed = Starlette(
            routes=[*routes, static],
            exception_handlers={HTTPException: _no_such_route},
            lifespan=self.lifespan,
        )

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Open and close the service. Give this to the app that you mount in."""
        self.service.open()
        try:
            yield
        finally:
            await self.service.close()
            await self._mcp.aclose()
            await self._site.indexer.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._routed(scope, receive, send)
        elif scope["type"] == "http":
            await self._answer(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.service.keep_sweeping()  # for an app that was mounted without `lifespan`
        request = Request(scope, receive)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self.access.came_by_link(request):
                    headers.append("set-cookie", self._cookie(request))
            await send(message)

        try:
            if response := await sign_in.sign_in_or_out(request, self.access):
                await response(scope, receive, send_safely)
                return
            caller = await self.access.identify(request)
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise SetupError("The address holds a NUL character: remove it.")
        except Exception as error:
            is_stranger = isinstance(error, HTTPException) and error.status_code == 401
            if is_stranger and _wants_a_page(request):
                response = sign_in.ask_to_sign_in(request, self.access)
            else:
                response = _refusal(request, error)
            await response(scope, receive, send_safely)
        else:  # a state of its own, since a server may share one between a connection's requests
            await self._routed({**scope, "state": {"caller": caller}}, receive, send_safely)

    def _route(self, endpoint: Endpoint) -> Route:
        async def answer(request: Request) -> Response:
            context = RequestContext(self._site, request, request.state.caller)
            try:
                return await endpoint.handle(context)
            except Exception as error:
                return _refusal(request, error)

        return Route(endpoint.path, answer, methods=[endpoint.method])

    def _cookie(self, request: Request) -> str:
        carrier = Response()
        sign_in.set_cookie(carrier, request, self.access)
        return carrier.headers["set-cookie"]


async def _no_such_route(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error = HTTPException(404, "There is no such route: /openapi.json lists them.")
    return _refusal(request, error)


def _wants_a_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _refusal(request: Request, error: Exception) -> Response:
    refusal = as_http_error(error)
    if _wants_a_page(request):
        response = pages.refusal(request, refusal)
    else:
        response = json_response(error_body(refusal), refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response
