"""JSON, server-sent events, and the status that each error gets."""

import contextlib
import http
import logging
import traceback
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from plainloop._util.redaction import redact
from plainloop.errors import PlainloopError, RunBusy, SetupError, StoreError, UnknownRun
from plainloop.messages import Json
from plainloop.service import Forbidden, Overloaded, Stopping, VoidText

log = logging.getLogger("plainloop.web")

HEARTBEAT = b": \n\n"

_STATUS = {
    SetupError: 400,
    ClientDisconnect: 400,
    Forbidden: 403,
    UnknownRun: 404,
    RunBusy: 409,
    Overloaded: 429,
    VoidText: 502,
    Stopping: 503,
}


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def as_http_error(error: Exception) -> HTTPException:
    """Give an error its status, and words that the caller may read."""
    if isinstance(error, HTTPException):
        return error
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            headers = {"Retry-After": "1"} if status in (429, 503) else None
            return HTTPException(status, str(error), headers)
    # Its text may name paths and hosts, so it goes only to the log.
    log.error("A request failed. %s", redact("".join(traceback.format_exception(error))))
    part = "store" if isinstance(error, StoreError) else "server"
    problem = f"The {part} has failed: see the server's log."
    return HTTPException(500, problem, {"x-should-retry": "false"})


def error_body(error: HTTPException) -> Json:
    """Put an error into OpenAI's shape, so that one client reads the errors of every route."""
    code = http.HTTPStatus(error.status_code).name.lower()
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "code": code}}


def frame(value: object, event_id: str = "") -> bytes:
    """Encode one server-sent event."""
    data = b"data: %b\n\n" % msgspec.json.encode(value)
    return f"id: {event_id}\n".encode() + data if event_id else data


def event_stream(frames: AsyncGenerator[bytes, None]) -> Response:
    """Stream the frames. An error on the way becomes the last one."""

    async def to_the_end() -> AsyncIterator[bytes]:
        try:
            async with contextlib.aclosing(frames):
                async for chunk in frames:
                    yield chunk
        except PlainloopError as error:
            yield frame(error_body(as_http_error(error)))

    headers = {"X-Accel-Buffering": "no"}  # or nginx holds the stream back
    return StreamingResponse(to_the_end(), headers=headers, media_type="text/event-stream")
