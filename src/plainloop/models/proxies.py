"""Which proxy the environment names for an address: for models, MCP servers and the weather."""

import contextlib
import ipaddress
import urllib.request

from yarl import URL

from plainloop._util.redaction import conceal
from plainloop.errors import SetupError


def proxy_for(url: URL) -> URL | None:
    host = url.host or ""
    if host == "localhost" or _is_within(host, "127.0.0.0/8,::1,0.0.0.0"):
        return None
    proxies = urllib.request.getproxies()
    if _is_within(host, proxies.get("no", "")):  # urllib knows NO_PROXY's names, not its ranges
        return None
    kind = url.scheme if url.scheme in proxies else "all"
    if kind not in proxies or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    try:
        proxy = URL(proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}")
    except ValueError:
        proxy = URL()
    conceal(proxy.password or "")
    if proxy.scheme in ("socks", "socks5", "socks5h") and proxy.host:
        return proxy.with_scheme("socks5").with_port(proxy.port or 1080)
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise SetupError(
            f"Set {kind.upper()}_PROXY to an http:// or socks5:// address, or unset it."
        )
    return proxy


def _is_within(host: str, networks: str) -> bool:
    for network in networks.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return False
