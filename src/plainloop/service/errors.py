"""The service's refusals, beside SetupError, UnknownRun and RunBusy. Any caller may read them."""

import logging
import traceback

from plainloop._util.redaction import redact
from plainloop.errors import PlainloopError, RunBusy, SetupError, UnknownRun

log = logging.getLogger("plainloop.service")


class Forbidden(PlainloopError):
    """The caller has no right to do this."""


class Overloaded(PlainloopError):
    """The service has as many runs as it may. Nothing was started."""


class Stopping(PlainloopError):
    """The service is shutting down. Its runs go on when it is back."""


class VoidText(PlainloopError):
    """Text that was streamed has turned out to be no part of the answer."""


def words_for_caller(error: Exception) -> str:
    """Give a refusal's own words. Any other error may name paths and hosts, so it is logged."""
    refusals = (SetupError, UnknownRun, RunBusy, Forbidden, Overloaded, Stopping, VoidText)
    if isinstance(error, refusals):
        return str(error)
    log.error("A request failed. %s", redact("".join(traceback.format_exception(error))))
    return "The server has failed: see the server's log."
