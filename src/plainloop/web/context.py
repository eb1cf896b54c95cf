"""One request with its caller known, and what every handler needs to read and to answer it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from plainloop._util.json_repair import parse_json
from plainloop.errors import SetupError
from plainloop.protocols import RunRecord
from plainloop.service import Caller, RunHandle, RunService
from plainloop.service.rights import require_staff
from plainloop.web.responses import json_response
from plainloop.web.views.indexer import Indexer

T = TypeVar("T")


class Site(NamedTuple):
    """What all requests to one app share."""

    service: RunService
    read_only: bool
    max_body: int
    endpoints: "Sequence[Endpoint]"  # those that OpenAPI describes
    indexer: Indexer
    cookie_name: str  # of the cookie that the token gives


class RequestContext:
    run: RunRecord  # the one in the path, which the caller may see

    def __init__(self, app: Site, request: Request, caller: Caller) -> None:
        self.app = app
        self.request = request
        self.caller = caller
        self.service = app.service
        self.agent = app.service.agent
        self._body: bytes | None = None

    @property
    def handle(self) -> RunHandle:
        """Return the run in the path, as the service takes it."""
        return RunHandle(self.run.id)

    @property
    def idempotency_key(self) -> str | None:
        return self.request.headers.get("idempotency-key")

    def query(self, shape: type[T]) -> T:
        given = {name: value for name, value in self.request.query_params.items() if value}
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"Correct the query: {error}.") from None

    async def body(self, shape: type[T]) -> T:
        body = await self.raw_body()
        try:
            text = body.decode("utf-8-sig") or "{}"
            decoded = msgspec.json.decode(text, type=shape)
            parse_json(text)  # it refuses what is nested too deeply to be copied
            return decoded
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise SetupError(f"Correct the request's JSON: {error}.") from None

    async def raw_body(self) -> bytes:
        """Read the body, or refuse it as soon as it passes the limit."""
        if self._body is not None:
            return self._body
        limit, body = self.app.max_body, bytearray()
        too_large = HTTPException(413, f"The request is too large: send at most {limit:,} bytes.")
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        self._body = bytes(body)
        return self._body


class Endpoint(NamedTuple):
    """A route. The OpenAPI description is made from these, and from the handlers' docstrings."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    takes: Any = None  # the query of a GET, or else the body: the handler's second argument
    gives: Any = None
    streams: bool = False
    staff_only: bool = True  # if not, the handler must leave the caller's rights to the service

    async def handle(self, context: RequestContext) -> Response:
        if self.staff_only:
            require_staff(context.caller)
        if given_id := context.request.path_params.get("run"):
            context.run = await context.service.record(context.caller, given_id)
        if not self.takes:
            answer = await self.handler(context)
        elif self.method == "GET":
            answer = await self.handler(context, context.query(self.takes))
        else:
            answer = await self.handler(context, await context.body(self.takes))
        return answer if isinstance(answer, Response) else json_response(answer)
