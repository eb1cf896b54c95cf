"""From "provider:model" to an address and a key."""

import os
from typing import NamedTuple

from yarl import URL

from plainloop.errors import SetupError
from plainloop.models.providers import COMPATIBLE, PROVIDERS, Provider, split_name
from plainloop.redaction import conceal


class Endpoint(NamedTuple):
    provider: Provider
    url: URL  # the base, without a format's path
    model: str  # without the provider's prefix
    key: str | None

    def __repr__(self) -> str:
        return f"Endpoint({self.model!r} at {self.url.origin()})"

    @property
    def headers(self) -> dict[str, str]:
        """Those that carry the key."""
        name = self.provider.key_header
        prefix = "Bearer " if name == "Authorization" else ""
        return {name: prefix + self.key} if self.key else {}


def resolve(name: str, base_url: str | None = None, api_key: str | None = None) -> Endpoint:
    """Where a model is, or SetupError. A key in the environment goes only to its own provider."""
    provider, model = split_name(name, base_url)
    home = os.environ.get(provider.url_variable, "").strip() or provider.base_url
    if not (base_url or home):
        raise SetupError(
            f"{name} needs an address: set {provider.url_variable}, or pass base_url=."
        )
    url = _parse(base_url or home, name)
    if provider is COMPATIBLE:
        provider = _recognise(url)
    elif url.path.rstrip("/") in ("", provider.root.rpartition("/")[0]):
        url = url.with_path(provider.root, keep_query=True)

    if provider.url_variable and home:  # each customer has an address, and a key, of their own
        at_home = url.origin() == _parse(home, name).origin()
    else:
        at_home = _is_at(provider, url)
    variables = provider.key_variables if at_home else ()
    key = (api_key or next(filter(None, map(os.environ.get, variables)), "")).strip()
    if variables and not key:
        raise SetupError(f"{name} needs a key: set {variables[0]}, or pass api_key=.")
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"The key for {name} holds a stray character: copy it again.")
    if key and url.user:
        raise SetupError(f"{name} has both a key and a user name in base_url: remove one.")
    conceal(key)
    conceal(url.password or "")
    return Endpoint(provider, url, model, key or None)


def _parse(address: str, name: str) -> URL:
    try:
        url = URL(address.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"The base_url of {name} must start with http:// or https://.")
    return url


def _is_at(provider: Provider, url: URL) -> bool:
    host, own = url.host or "", (URL(provider.base_url).host or "", *provider.other_hosts)
    known = any(host.endswith(name) if name.startswith(".") else host == name for name in own)
    return known and url.scheme == "https" and url.is_default_port()


def _recognise(url: URL) -> Provider:
    """A bare name at a known host has that provider's quirks and prices, but not its key."""
    found = next((row for row in PROVIDERS.values() if _is_at(row, url)), COMPATIBLE)
    return found._replace(wire="chat", key_variables=(), url_variable="")
