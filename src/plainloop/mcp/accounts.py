"""Whose connection a run uses, and with which token."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal, TypeAlias

import msgspec

from plainloop._util.aio import call_either
from plainloop.errors import SetupError, ToolError
from plainloop.tools.context import Context

if TYPE_CHECKING:
    import httpx2

TokenFunction = Callable[[Context], Awaitable[str | None] | str | None]
Auth: TypeAlias = 'Literal["oauth"] | TokenFunction | httpx2.Auth | None'


class SignInError(SetupError):
    """There is no token that the server accepts, and trying again at once will not bring one."""


class Account(msgspec.Struct, frozen=True):
    """Runs share a connection only if all of this is equal."""

    user: str | None = None
    token: str = ""
    may_open_browser: bool = False

    def __repr__(self) -> str:  # without the token
        return f"Account(user={self.user!r})"


def check_auth(auth: object) -> None:
    if not (auth in (None, "oauth") or callable(auth) or hasattr(auth, "async_auth_flow")):
        # The value stays out of the message, since it is likely to be a token.
        raise SetupError(
            'auth must be "oauth", or a function from the Context to a token. '
            "For a fixed token, use headers=."
        )


async def account_for(auth: Auth, context: Context, server: str) -> Account | None:
    """Find a run's account at a server. Return None if its user has none."""
    if auth == "oauth":
        return Account(context.user, may_open_browser=not context.served)
    if not callable(auth):
        return Account()
    function = f"The auth function of the MCP server {server}"
    try:
        token = await call_either(auth, context)
    except (SetupError, ToolError) as error:
        raise SignInError(str(error)) from None
    except Exception as error:  # its message may quote a token
        raise SignInError(f"{function} failed with {type(error).__name__}.") from None
    if token is None:
        return None
    found = isinstance(token, str) and re.fullmatch(r"(?i:bearer +)?([!-~]+)", token.strip())
    if not found:
        raise SignInError(f"{function} must return None, or a token in ASCII with no spaces.")
    return Account(context.user, found[1])
