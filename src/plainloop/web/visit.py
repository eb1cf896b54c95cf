"""One request, with its caller known; and what every handler needs to read and answer it."""

import codecs
import http
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from plainloop.budget import with_limits
from plainloop.errors import PlainloopError, SetupError
from plainloop.messages import Content, Json
from plainloop.protocols import RunRecord
from plainloop.runs.load import unknown_run
from plainloop.web.access import Caller
from plainloop.web.runner import Live

if TYPE_CHECKING:
    from plainloop.web.app import App

T = TypeVar("T")

HEARTBEAT = b": \n\n"


class RequestContext:
    run: RunRecord  # the one in the path, which the caller may see

    def __init__(self, app: "App", request: Request, caller: Caller) -> None:
        self.app, self.request, self.caller = app, request, caller
        self.runner, self.agent = app.runner, app.runner.agent

    def query(self, shape: type[T]) -> T:
        given = {name: value for name, value in self.request.query_params.items() if value}
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"Correct the query: {error}.") from None

    async def body(self, shape: type[T]) -> T:
        limit, body = self.app.max_body, bytearray()
        too_large = HTTPException(413, f"The request is too large: send at most {limit:,} bytes.")
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        try:
            return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}", type=shape)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise SetupError(f"Correct the request's JSON: {error}.") from None

    async def find_run(self, given: str) -> RunRecord:
        """One that is not the caller's looks like one that does not exist."""
        for found in await self.agent.aruns(id=given.partition(".")[0]):
            if self.app.access.may_see(self.caller, given, found):
                return found
        raise unknown_run(given)

    async def start(
        self, goal: Content, history: list[Json], user: str | None, thread: str | None, limits: Any
    ) -> Live:
        if not self.caller.staff:
            asked, own = with_limits(self.agent.budget, limits), self.agent.budget
            if raised := [name for name in limits if getattr(asked, name) > getattr(own, name)]:
                raise HTTPException(403, f"Only staff may raise {raised[0]}: leave it out.")
            if self.caller.name:
                user = self.caller.name
                if any(message.get("role") not in ("user", "assistant") for message in history):
                    raise HTTPException(403, "Send only the user's and the assistant's messages.")
            elif thread is not None:  # so that it cannot read, or disturb, anyone else's thread
                thread = f"chat:{thread}"
        if max(len(user or ""), len(thread or "")) > 200:
            raise SetupError("Name the user and the thread in at most 200 characters.")
        options = {"history": history, "user": user, "thread": thread}
        return await self.runner.start(goal, **options, **limits)


class Endpoint(NamedTuple):
    """A route. The OpenAPI description is made from these, and from the handlers' docstrings."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    takes: Any = None  # the query of a GET, or else the body: the handler's second argument
    gives: Any = None
    streams: bool = False
    staff_only: bool = True

    async def handle(self, request: Request) -> Response:
        visit: RequestContext = request.scope["plainloop"]
        visit.request = request
        if self.staff_only and not visit.caller.staff:
            raise HTTPException(403, "This is for staff: use the approver's token.")
        if "run" in request.path_params:
            visit.run = await visit.find_run(request.path_params["run"])
        if not self.takes:
            answer = await self.handler(visit)
        elif self.method == "GET":
            answer = await self.handler(visit, visit.query(self.takes))
        else:
            answer = await self.handler(visit, await visit.body(self.takes))
        return answer if isinstance(answer, Response) else as_json(answer)


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def failure(error: HTTPException) -> Json:
    """In OpenAI's shape, so that one client reads the errors of every route."""
    code = http.HTTPStatus(error.status_code).name.lower()
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "code": code}}


def frame(value: object, event_id: str = "") -> bytes:
    data = b"data: %b\n\n" % msgspec.json.encode(value)
    return f"id: {event_id}\n".encode() + data if event_id else data


def event_stream(frames: AsyncIterator[bytes]) -> Response:
    async def to_the_end() -> AsyncIterator[bytes]:
        try:
            async for chunk in frames:
                yield chunk
        except HTTPException as error:
            yield frame(failure(error))
        except PlainloopError:
            yield frame(failure(HTTPException(500, "The run can no longer be read.")))

    headers = {"X-Accel-Buffering": "no"}  # or nginx holds the stream back
    return StreamingResponse(to_the_end(), headers=headers, media_type="text/event-stream")
