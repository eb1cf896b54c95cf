"""From "provider:model" to an address and a key."""

import os
from typing import NamedTuple

from yarl import URL

from plainloop._util.redaction import conceal
from plainloop.errors import SetupError
from plainloop.models.providers import COMPATIBLE, PROVIDERS, Provider, split_name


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
        scheme = "Bearer " if name == "Authorization" else ""
        return {name: scheme + self.key} if self.key else {}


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
        # A bare name at a known host has that provider's quirks and prices, but not its key.
        rows = (row for row in PROVIDERS.values() if row.wire != "messages" and _host(row, url))
        row = next(rows, COMPATIBLE).for_model(model)
        provider = row._replace(wire="chat", key_variables=())
    else:
        provider = provider.for_model(model)
        if url.path.rstrip("/") in ("", provider.root.rpartition("/")[0]):
            url = url.with_path(provider.root, keep_query=True)
    host = _host(provider, url)
    if host in (others := provider.other_hosts or {}):
        provider = provider._replace(price_list=others[host])

    at_home = bool(host)
    if provider.url_variable and home:  # another customer's address is not the key's own
        at_home = url.origin() == _parse(home, name).origin()
    variables = provider.key_variables if at_home else ()
    key = (api_key or next(filter(None, map(os.environ.get, variables)), "")).strip()
    if provider.key_variables and (host or at_home) and not key:
        remedy = f"set {variables[0]}, or pass api_key=" if variables else "pass api_key="
        raise SetupError(f"{name} needs a key for {url.host}: {remedy}.")
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"The key for {name} holds a stray character: copy it again.")
    if key and url.user and provider.key_header == "Authorization":
        raise SetupError(f"{name} has both a key and a user name in base_url: remove one.")
    if not api_key:  # a Model conceals the one that it is given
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


def _host(provider: Provider, url: URL) -> str:
    """The one of the provider's own hosts that the URL safely reaches, if any."""
    if url.scheme == "https" and url.is_default_port() and url.host:
        for own in (provider.base_url.removeprefix("https://"), *(provider.other_hosts or ())):
            host = own.partition("/")[0]
            if url.host == host or (host.startswith(".") and url.host.endswith(host)):
                return host
    return ""
