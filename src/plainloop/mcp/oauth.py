"""Signing in with the SDK's OAuth flow, and keeping the tokens where only their owner reads."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import httpx2
from mcp.client.oauth import (
    Challenge,
    FileOAuthStore,
    OAuthApp,
    StoredTokens,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)
from yarl import URL

from plainloop._util.http import proxy_for
from plainloop._util.redaction import conceal
from plainloop.mcp.accounts import Account

SIGN_IN_SECONDS = 300


class ProxyTransport(httpx2.AsyncBaseTransport):
    """Chooses the proxy for each host, since an authorization server has a host of its own."""

    def __init__(self) -> None:
        self._by_proxy: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        found = proxy_for(URL(str(request.url)))
        proxy = str(found) if found else None
        if proxy not in self._by_proxy:
            self._by_proxy[proxy] = httpx2.AsyncHTTPTransport(proxy=proxy)
        return await self._by_proxy[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._by_proxy.values():
            await transport.aclose()


def token_folder() -> Path:
    folder = os.environ.get("PLAINLOOP_OAUTH_FOLDER") or Path.home() / ".plainloop" / "oauth"
    return Path(folder).expanduser().absolute()


class _TokenStore:
    """The SDK's file of tokens. Each secret that passes through is concealed from then on."""

    def __init__(self) -> None:
        self._file = FileOAuthStore(token_folder(), encryption_key=None)

    async def get(self, key: StoreKey, /) -> str | None:
        value = await self._file.get(key)
        self._conceal(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._conceal(key, value)
        return await self._file.compare_and_set(key, expected, value, ttl)

    def _conceal(self, key: StoreKey, value: str | None) -> None:
        if key.kind != "tokens" or value is None:
            return
        if tokens := StoredTokens.model_validate_json(value).tokens:
            client_secret = tokens.client.client_secret if tokens.client else None
            for secret in (tokens.access_token, tokens.refresh_token, client_secret):
                conceal(secret or "", owner=self)


def oauth_for(
    url: str, account: Account, stop_clock: Callable[[], AbstractContextManager[None]]
) -> UserAuth:
    """Make what signs one user's requests. No time limit of ours runs while they sign in."""

    async def sign_in(auth: UserAuth, challenge: Challenge | None) -> None:
        with stop_clock():
            await authorize_in_browser(auth, challenge, timeout=SIGN_IN_SECONDS)

    app = OAuthApp(
        "plainloop",
        store=_TokenStore(),
        authorization_handler=sign_in if account.may_open_browser else None,
        http_client_factory=lambda: httpx2.AsyncClient(transport=ProxyTransport(), timeout=30),
    )
    return app.auth(url, user_id="nobody" if account.user is None else f"user {account.user}")
