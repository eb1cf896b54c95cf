"""What a tool's exception says about its effect."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TypeGuard

from plainloop.errors import ToolError, Transient
from plainloop.tools.tool import TimedOut

# Each is a module and a class in it. A module that nobody has imported cannot have raised.
_BROKE_OFF = (
    "builtins TimeoutError", "builtins ConnectionResetError", "builtins ConnectionAbortedError",
    "builtins BrokenPipeError", "builtins EOFError", "asyncio CancelledError",
    "subprocess TimeoutExpired",
    "aiohttp.http HttpProcessingError",  # a reply that is not HTTP, which it reports as a 400
)  # fmt: skip
_NEVER_CONNECTED = (
    "builtins ConnectionRefusedError", "socket gaierror", "ssl SSLCertVerificationError",
    "http.client InvalidURL", "httpx ConnectError", "httpx UnsupportedProtocol",
    "httpx2 ConnectError", "httpx2 UnsupportedProtocol", "aiohttp ClientConnectorError",
)  # fmt: skip
_UNREADABLE = (
    "json JSONDecodeError", "simplejson JSONDecodeError", "msgspec DecodeError",
    "builtins UnicodeDecodeError", "xml.etree.ElementTree ParseError", "zlib error",
    "pydantic_core ValidationError", "aiohttp ContentTypeError",
)  # fmt: skip
_LOST = (
    "builtins ConnectionError", "ssl SSLError", "http.client HTTPException",
    "httpx RequestError", "httpx2 RequestError", "urllib3.exceptions HTTPError",
    "requests.exceptions ConnectionError", "requests.exceptions Timeout",
    "aiohttp ClientConnectionError", "aiohttp ClientPayloadError",
    "botocore.exceptions HTTPClientError", "grpc RpcError", "smtplib SMTPServerDisconnected",
    "asyncpg PostgresConnectionError", "psycopg OperationalError", "psycopg2 OperationalError",
    "pymysql OperationalError", "pymongo.errors ConnectionFailure",
    "redis ConnectionError", "redis TimeoutError", "websockets.exceptions ConnectionClosed",
)  # fmt: skip
_STATUS_NAMES = ("status", "status_code", "http_status", "code")
_MAX_CAUSES = 50


def is_declined(error: BaseException) -> bool:
    """Tell whether the tool itself says that nothing happened."""
    return isinstance(error, ToolError | Transient)


def is_doubt(error: BaseException) -> bool:
    """Tell whether the call timed out, broke off, or got a 5xx or an unreadable reply."""
    if is_declined(error):
        return False
    if isinstance(error, TimedOut):
        return True
    # A tool may have made several requests, and one in doubt is enough.
    return any(map(_is_lost, _attempts(error))) or _is_unreadable(error)


def is_overload(error: BaseException) -> bool:
    """Tell whether a service has answered "try later"."""
    return any(status in (429, 503) for status in _statuses(error))


def _is_lost(attempt: list[BaseException]) -> bool:
    statuses = [status for error in attempt for status in _statuses(error)]
    if _any_is(attempt, _BROKE_OFF) or any(status >= 500 or status == 408 for status in statuses):
        return True
    unanswered = [error for error in attempt if not _is_refusal(error)]
    return _any_is(unanswered, _LOST) and not _any_is(attempt, _NEVER_CONNECTED)


def _is_unreadable(error: BaseException) -> bool:
    """Tell whether a reply could not be read, other than the body of a 4xx."""
    return _any_is(list(_causes(error, until=_is_refusal)), _UNREADABLE)


def _is_refusal(error: BaseException) -> bool:
    return any(status >= 400 for status in _statuses(error))


def _attempts(error: BaseException) -> list[list[BaseException]]:
    """Group the error and those behind it by request. A library wraps the errors of another."""
    attempts: list[list[BaseException]] = []
    for cause in _causes(error):
        if wrapper := next((each for each in attempts if _wraps(each[-1], cause)), None):
            wrapper.append(cause)
        else:
            attempts.append([cause])
    return attempts


def _wraps(outer: BaseException, inner: BaseException) -> bool:
    """Tell whether one error stands for another, and is not from a call made to recover from it."""
    if outer.__cause__ or outer.__context__ is not inner:
        return outer.__cause__ is inner
    frames = [frame for frame, _ in traceback.walk_tb(outer.__traceback__)]
    caught_in = inner.__traceback__.tb_frame if inner.__traceback__ else None
    return frames[-1:] == [caught_in]


def _causes(
    error: BaseException, until: Callable[[BaseException], bool] | None = None
) -> Iterator[BaseException]:
    """Yield the error and those behind it, but none from where `until` holds."""
    found = [error]
    for cause in found:
        if until and until(cause):
            continue
        yield cause
        members = cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        for inner in (cause.__cause__ or cause.__context__, *members):
            if inner is not None and len(found) < _MAX_CAUSES:
                found.append(inner)


def _statuses(error: BaseException) -> Iterator[int]:
    """Yield the HTTP status of the error and of its response. Each library has its own name."""
    response = getattr(error, "response", None)
    for holder in (error, response):
        values = (getattr(holder, name, None) for name in _STATUS_NAMES)
        yield from itertools.islice(filter(_is_status, values), 1)  # the rest may be deprecated
    if isinstance(response, dict):  # botocore
        yield from filter(_is_status, [response.get("ResponseMetadata", {}).get("HTTPStatusCode")])


def _is_status(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 100 <= value < 600


def _any_is(errors: list[BaseException], kinds: tuple[str, ...]) -> bool:
    for kind in kinds:
        module, name = kind.split()
        error_type = getattr(sys.modules.get(module), name, None)
        if isinstance(error_type, type) and any(isinstance(e, error_type) for e in errors):
            return True
    return False
