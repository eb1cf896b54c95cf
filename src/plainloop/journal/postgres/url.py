"""From a libpq URL to the arguments of asyncpg, which knows only some of libpq's parameters."""

import os
import ssl
from typing import Any
from urllib.parse import parse_qs, parse_qsl, unquote, urlencode, urlsplit

from plainloop._util.redaction import conceal
from plainloop.errors import SetupError, StoreError

CONNECT_SECONDS = 10

BAD_URL = (
    "Write the store as postgresql://user:password@host:port/database, with any punctuation in "
    "the password percent-encoded."
)
# These only tune libpq, or are a host's hints to other drivers. asyncpg would send them to the
# server as settings, and be refused.
_TUNING = {
    "keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout",
    "sslcompression", "sslsni", "load_balance_hosts", "fallback_application_name",
    "pgbouncer", "supa",
}  # fmt: skip


class BadUrl(SetupError, StoreError):
    """A mistake that shows only on connecting. A run must take it for a failure of its store."""


def check_url(url: str) -> str:
    """Refuse a URL in which part of the password could pass for a host or a database."""
    written = url.rpartition("@")[0].partition("://")[2].partition(":")[2]
    conceal(written)
    conceal(unquote(written))
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SetupError(BAD_URL) from None
    for password in parse_qs(parts.query).get("password", ()):
        conceal(password)
    if parts.netloc.count("@") > 1 or "@" in parts.path or parts.fragment:
        raise SetupError(BAD_URL)
    return url


def connect_arguments(url: str) -> dict[str, Any]:
    """Translate a URL into keywords for `asyncpg.connect`. This may read certificates."""
    address, _, query = url.partition("?")
    options = {name: value for name, value in parse_qsl(query) if name not in _TUNING}
    options.setdefault("application_name", "plainloop")
    if options.get("gssencmode") in ("disable", "prefer"):
        del options["gssencmode"]
    arguments: dict[str, Any] = {"timeout": _connect_timeout(options.pop("connect_timeout", ""))}

    binding = options.pop("channel_binding", None) or os.environ.get("PGCHANNELBINDING", "prefer")
    if binding not in ("disable", "prefer", "require"):
        raise BadUrl("channel_binding in the store's URL must be disable, prefer or require.")
    authority = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    # asyncpg cannot bind the channel. A verified certificate keeps out the same impostor.
    if binding == "require" or authority == "system":
        arguments["ssl"] = _verifying_context(options, authority)
    return {"dsn": f"{address}?{urlencode(options)}", **arguments}


def explain(error: Exception) -> BadUrl:
    """Say what asyncpg found wrong with a URL. Its own words may quote the password."""
    if "root certificate" in str(error):
        return BadUrl(
            "sslmode=verify-full and verify-ca need a root certificate: add sslrootcert=system to "
            "the store's URL, or sslrootcert=FILE with your provider's certificate."
        )
    if "sslmode" in str(error):
        return BadUrl(
            "sslmode in the store's URL must be disable, allow, prefer, require, verify-ca or "
            "verify-full; and one of the last three with sslnegotiation=direct."
        )
    return BadUrl(BAD_URL)


def _connect_timeout(given: str) -> int | None:
    try:
        seconds = int(given or os.environ.get("PGCONNECT_TIMEOUT") or CONNECT_SECONDS)
    except ValueError:
        raise BadUrl("connect_timeout in the store's URL must be whole seconds.") from None
    return seconds if seconds > 0 else None


def _verifying_context(options: dict[str, str], authority: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=None if authority == "system" else authority)
    is_own_authority = authority not in (None, "system")
    # As in libpq, an authority of one's own vouches for the server under any name.
    context.check_hostname = not is_own_authority or options.get("sslmode") == "verify-full"
    if certificate := options.get("sslcert"):
        context.load_cert_chain(certificate, options.get("sslkey"), options.get("sslpassword"))
    return context
