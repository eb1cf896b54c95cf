"""The ASGI app: every request is identified, routed, and answered with the same safeguards."""

import contextlib
import logging
import traceback
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from plainloop._util.redaction import redact
from plainloop.agent import Agent
from plainloop.errors import RunBusy, SetupError, StoreError, UnknownRun
from plainloop.web import api, completions, openapi, pages
from plainloop.web.access import Access, Login
from plainloop.web.runner import Runner
from plainloop.web.visit import RequestContext, as_json, failure

log = logging.getLogger("plainloop.web")

MAX_RUNS = 1000
MAX_BODY = 4_000_000

_STATUS = {SetupError: 400, ClientDisconnect: 400, UnknownRun: 404, RunBusy: 409}
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        b"img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        b"frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class App:
    """Serve it with any ASGI server, or mount it in a FastAPI or Starlette app.

    Args:
        token: Staff's secret. The default is PLAINLOOP_TOKEN; or else, with no `login`, a new one.
        chat_token: For an application that only chats. The default is PLAINLOOP_CHAT_TOKEN.
        login: Your own login: a function from the request to a `Caller`, or to None.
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
        read_only: bool = False,
        workers: bool | None = None,
        max_runs: int = MAX_RUNS,
        max_body: int = MAX_BODY,
    ) -> None:
        if min(max_runs, max_body) < 1:
            raise SetupError("The limits on runs and on bytes must be 1 or more.")
        if workers is None:
            workers = type(agent.journal).__name__ == "PostgresJournal"
        self.access = Access(token, chat_token, login)
        self.runner = Runner(agent, max_runs, workers=workers, sweeps=not (workers or read_only))
        self.read_only, self.max_body = read_only, max_body
        served = [*api.ENDPOINTS, *([] if read_only else completions.ENDPOINTS)]
        self.endpoints = [each for each in served if each.method == "GET" or not read_only]
        routes = [
            Route(each.path, each.handle, methods=[each.method])
            for each in (*self.endpoints, openapi.ENDPOINT, *pages.ENDPOINTS)
        ]
        static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
        self._router = Router([*routes, static], default=_not_found, lifespan=self.lifespan)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Give this to the app that you mount in. Without it, the first request does as well."""
        self.runner.open()
        try:
            yield
        finally:
            await self.runner.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._router(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request, headers, begun = Request(scope, receive), _HEADERS[:], False

        async def send_safely(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                message["headers"], begun = [*message["headers"], *headers], True
            await send(message)

        try:
            self.runner.open()
            caller = await self.access.identify(request)
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise SetupError("The address holds a NUL character: remove it.")
            if self.access.came_by_link(request):
                headers.append(self._cookie(request))
            inner = {**scope, "app": self, "plainloop": RequestContext(self, request, caller)}
            inner.pop("starlette.exception_handlers", None)  # those of an app around this one
            await self._router(inner, receive, send_safely)
        except Exception as error:
            if begun:
                raise
            await _refusal(request, error)(scope, receive, send_safely)

    def _cookie(self, request: Request) -> tuple[bytes, bytes]:
        carrier, secure = Response(), request.url.scheme == "https"
        path = request.scope.get("root_path") or "/"
        carrier.set_cookie(*self.access.cookie, path=path, secure=secure, httponly=True)
        return carrier.raw_headers[-1]


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "There is no such route: /openapi.json lists them.")


def _refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
        if status == 500:  # its text may name paths and hosts, so it goes only to the log
            log.error("A request failed. %s", redact("".join(traceback.format_exception(error))))
            part = "store" if isinstance(error, StoreError) else "server"
            error = HTTPException(500, f"The {part} has failed: see the server's log.")
        else:
            error = HTTPException(status, str(error))
    if "text/html" in request.headers.get("accept", ""):
        response = pages.refusal(request, error)
    else:
        response = as_json(failure(error), error.status_code)
    response.headers.update(error.headers or {})
    if error.status_code >= 500:  # OpenAI's clients would start the run again
        response.headers["x-should-retry"] = "false"
    return response
