"""Who is asking: a token, a cookie or the app's own login. The service knows their rights."""

import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request

from plainloop._util.aio import resolved
from plainloop._util.redaction import conceal
from plainloop.errors import SetupError
from plainloop.service import Caller

Login = Callable[[Request], Awaitable[Caller | None] | Caller | None]


class Access:
    def __init__(
        self, token: str | None, chat_token: str | None, login: Login | None, hosts: Sequence[str]
    ) -> None:
        self.token = _given(token, "PLAINLOOP_TOKEN")
        self.chat_token = _given(chat_token, "PLAINLOOP_CHAT_TOKEN")
        self.generated = not (self.token or login)
        if self.generated:
            self.token = secrets.token_urlsafe(24)
        if self.token and self.token == self.chat_token:
            raise SetupError("The chat token is the same as the token: choose two secrets.")
        self._login = login
        self._hosts = set(map(_host_name, [hosts] if isinstance(hosts, str) else hosts))
        self._secret = self.token or secrets.token_hex()
        # Browsers share cookies between ports, so each token has a cookie of its own name.
        self.cookie = f"plainloop_{self._sign('name')[:8]}", self._sign("session")
        conceal(self.token)
        conceal(self.chat_token)

    async def identify(self, request: Request) -> Caller:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        refuse_other_sites(request, has_bearer=bool(bearer))
        name, session = self.cookie
        has_cookie = not bearer and _same(request.cookies.get(name, ""), session)
        if _same(bearer, self.token) or has_cookie or self.came_by_link(request):
            return Caller(staff=True)
        if _same(bearer, self.chat_token):
            return Caller()
        caller = await resolved(self._login(request)) if self._login else None
        if not caller:
            problem = "The token is missing or wrong: send it as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        if not (isinstance(caller, Caller) and (caller.staff or caller.name)):
            raise TypeError("login must return None, Caller(name) or Caller(name, staff=True).")
        self._refuse_other_hosts(request)
        return caller

    def _refuse_other_hosts(self, request: Request) -> None:
        """Stop DNS rebinding, by which a page of another site reaches this server under its name.

        Such a page has no token, but a login may admit it. With no `hosts` this checks only what
        MCP requires, since a proxy on the same machine passes on a name that is not known here.
        """
        name = _host_name(request.headers.get("host", ""))
        address, _ = request.scope.get("server") or ("", None)
        is_local_mcp = request.scope["path"].endswith("/mcp") and _is_loopback(address)
        if (self._hosts or is_local_mcp) and not (name in self._hosts or _is_loopback(name)):
            problem = f"This server does not go by the name {name!r}: add it to App(hosts=[…])."
            raise HTTPException(421, problem)

    def came_by_link(self, request: Request) -> bool:
        return request.method == "GET" and _same(request.query_params.get("token", ""), self.token)

    def is_token(self, given: str) -> bool:
        return _same(given, self.token)

    def _sign(self, text: str) -> str:
        return hmac.new(self._secret.encode(), text.encode(), "sha256").hexdigest()[:32]


def _given(token: str | None, variable: str) -> str:
    token = (token or os.environ.get(variable, "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise SetupError(f"{variable} goes into a header, so use only printable ASCII in it.")
    return token


def _host_name(host: str) -> str:
    """Take the scheme, the port and the brackets off a host."""
    return re.sub(r"^\w+://|(:\d+)?/?$", "", host.lower()).strip("[]")


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _same(given: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def refuse_other_sites(request: Request, *, has_bearer: bool = False) -> None:
    if request.method not in ("GET", "HEAD") and _is_foreign(request, has_bearer):
        raise HTTPException(403, "Pages of other sites may not use this server.")


def _is_foreign(request: Request, has_bearer: bool) -> bool:
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    if has_bearer and not origin.startswith("http"):  # a desktop client that is built on a browser
        return False
    if site:
        return site not in ("same-origin", "none")
    return bool(origin) and origin.partition("://")[2] != request.headers.get("host")
