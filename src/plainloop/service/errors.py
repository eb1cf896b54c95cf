"""The service's refusals, beside SetupError, UnknownRun and RunBusy. Any caller may read them."""

from plainloop.errors import PlainloopError


class Forbidden(PlainloopError):
    """The caller has no right to do this."""


class Overloaded(PlainloopError):
    """The service has as many runs as it may. Nothing was started."""


class Stopping(PlainloopError):
    """The service is shutting down. Its runs go on when it is back."""


class VoidText(PlainloopError):
    """Text that was streamed has turned out to be no part of the answer."""
