"""What a tool's exception says about its effect."""

import itertools
import sys
from collections.abc import Iterator

from plainloop.errors import ToolError, Transient
from plainloop.tools.tool import TimedOut

# Each is a module and a class in it. A module that nobody has imported cannot have raised.
_BROKE_OFF = (
    "builtins TimeoutError", "builtins ConnectionResetError", "builtins ConnectionAbortedError",
    "builtins BrokenPipeError", "builtins EOFError", "asyncio CancelledError",
    "subprocess TimeoutExpired",
)  # fmt: skip
_NEVER_CONNECTED = (
    "builtins ConnectionRefusedError", "socket gaierror", "ssl SSLCertVerificationError",
    "http.client InvalidURL", "httpx ConnectError", "httpx UnsupportedProtocol",
    "httpx2 ConnectError", "httpx2 UnsupportedProtocol", "aiohttp ClientConnectorError",
)  # fmt: skip
_LOST_OR_UNREADABLE = (
    "builtins ConnectionError", "ssl SSLError", "http.client HTTPException",
    "json JSONDecodeError", "simplejson JSONDecodeError", "msgspec DecodeError",
    "builtins UnicodeDecodeError", "xml.etree.ElementTree ParseError", "zlib error",
    "pydantic_core ValidationError",
    "httpx RequestError", "httpx2 RequestError", "urllib3.exceptions HTTPError",
    "requests.exceptions ConnectionError", "requests.exceptions Timeout",
    "aiohttp ClientConnectionError", "aiohttp ClientPayloadError", "aiohttp ContentTypeError",
    "botocore.exceptions HTTPClientError", "grpc RpcError", "smtplib SMTPServerDisconnected",
    "asyncpg PostgresConnectionError", "psycopg OperationalError", "psycopg2 OperationalError",
    "pymysql OperationalError", "pymongo.errors ConnectionFailure",
    "redis ConnectionError", "redis TimeoutError", "websockets.exceptions ConnectionClosed",
)  # fmt: skip
_MAX_CAUSES = 50


def is_declined(error: BaseException) -> bool:
    """Tell whether the tool itself says that nothing happened."""
    return isinstance(error, ToolError | Transient)


def is_doubt(error: BaseException) -> bool:
    """Tell whether the call timed out, broke off, or got a 5xx or an unreadable reply."""
    if is_declined(error):
        return False
    causes = list(_causes(error))
    statuses = [status for cause in causes for status in _statuses(cause)]
    if isinstance(error, TimedOut) or _any_is(causes, _BROKE_OFF):
        return True
    if any(status >= 500 or status == 408 for status in statuses):
        return True
    # A 4xx is no doubt, but the request that a tool makes while it handles one can be.
    latest = list(itertools.takewhile(lambda cause: not _is_refusal(cause), causes))
    return _any_is(latest, _LOST_OR_UNREADABLE) and not _any_is(latest, _NEVER_CONNECTED)


def is_overload(error: BaseException) -> bool:
    """Tell whether a service has answered "try later"."""
    return any(status in (429, 503) for status in _statuses(error))


def _is_refusal(error: BaseException) -> bool:
    return any(status >= 400 for status in _statuses(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and those behind it, since libraries wrap the errors of those beneath."""
    found = [error]
    for cause in found:
        yield cause
        members = cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        for inner in (cause.__cause__ or cause.__context__, *members):
            if inner is not None and len(found) < _MAX_CAUSES:
                found.append(inner)


def _statuses(error: BaseException) -> Iterator[int]:
    """Yield the HTTP status, for which each library has its own name."""
    response = getattr(error, "response", None)
    values = [
        getattr(holder, name, None)
        for holder in (error, response)
        for name in ("status", "status_code", "http_status", "code")
    ]
    if isinstance(response, dict):  # botocore
        values.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return (value for value in values if isinstance(value, int) and 100 <= value < 600)


def _any_is(errors: list[BaseException], kinds: tuple[str, ...]) -> bool:
    for kind in kinds:
        module, name = kind.split()
        error_type = getattr(sys.modules.get(module), name, None)
        if isinstance(error_type, type) and any(isinstance(e, error_type) for e in errors):
            return True
    return False
