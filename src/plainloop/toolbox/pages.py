"""A web page as text, from public addresses only."""

import asyncio
import contextlib
import functools
import re
import socket
from collections.abc import Iterable
from html.parser import HTMLParser
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any

from plainloop._util.aio import in_thread
from plainloop.errors import SetupError, ToolError, Transient
from plainloop.tools.tool import Tool, tool

MAX_BYTES = 2_000_000
MAX_SECONDS = 30

# Some Pythons call these global: protocol assignments, Azure's host services, and 6to4 tunnels.
_ALSO_PRIVATE = [ip_network(n) for n in ("192.0.0.0/24", "168.63.129.16/32", "2002::/16")]
_HOLDS_IPV4 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]
_TEXT_TYPE = re.compile(r"text/.*|application/(.*\+)?(json|xml)|application/javascript")
_CHARSET = re.compile(rb"""(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I)
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "iso-8859-1": "cp1252", "utf-8": "utf-8-sig"}
_UNSEEN = ("script", "style", "template", "noscript", "svg")
_BLOCK = re.compile(r"p|div|br|hr|li|tr|h\d|d[dt]|pre|title|table|section|article|blockquote")


def fetch(*, allow: Iterable[str] = ()) -> Tool:
    """Make `fetch_page`. `allow` names private networks that it may reach, as "10.1.0.0/16"."""
    try:
        guard = functools.partial(_guarded_socket, [ip_network(each) for each in allow])
    except ValueError as error:
        raise SetupError(f'allow must be a list such as ["10.1.0.0/16"]: {error}.') from None

    async def fetch_page(url: str) -> str:
        """Read a web page as text. Use it when given a URL. Fails on private addresses.

        Args:
            url: The full URL, starting with https:// or http://.
        """
        import aiohttp

        if not re.match(r"https?://", url, re.I):
            raise ToolError("Give an address that starts with http:// or https://.")
        # No proxy is used, because the guard would then see only the proxy's address.
        connector = aiohttp.TCPConnector(socket_factory=guard, happy_eyeballs_delay=None)
        try:
            async with (
                asyncio.timeout(MAX_SECONDS),
                aiohttp.ClientSession(connector=connector) as session,
                session.get(url, headers={"User-Agent": "plainloop"}) as response,
            ):
                if not response.ok:
                    failure = Transient if response.status in (429, 503) else ToolError
                    raise failure(f"The site answered with HTTP {response.status}.")
                kind = response.content_type if "Content-Type" in response.headers else "text/html"
                if not _TEXT_TYPE.fullmatch(kind):
                    raise ToolError(f"That is not a text page but {kind}.")
                body = bytearray()
                while len(body) <= MAX_BYTES and (chunk := await response.content.read(2**16)):
                    body += chunk
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ToolError(
                f"The page cannot be fetched ({type(error).__name__}): the address may be wrong, "
                "or there may be no network."
            ) from None
        text = _decode(bytes(body[:MAX_BYTES]), response.charset)
        text = await in_thread(_visible_text, text) if "html" in kind else text
        cut = f"\n[Cut at {MAX_BYTES:,} bytes.]" if len(body) > MAX_BYTES else ""
        return (text.strip() or "The page has no text. It may need JavaScript.") + cut

    # Not read-only: a URL can carry what the model knows to a host that a page has named.
    return tool(fetch_page, repeatable=True, untrusted=True)


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if any(ip in network for network in _HOLDS_IPV4):
        ip = IPv4Address(int(ip) & 0xFFFFFFFF)
    unicast = not ip.is_multicast if ip.version == 4 else ip in ip_network("2000::/3")
    return unicast and ip.is_global and not any(ip in network for network in _ALSO_PRIVATE)


def _guarded_socket(allowed: list[IPv4Network | IPv6Network], target: Any) -> socket.socket:
    """Check the address of each connection, so that no redirect or DNS answer gets round it."""
    family, kind, protocol, _, (address, *_) = target
    if not (is_public(address) or any(ip_address(address) in network for network in allowed)):
        raise ToolError(f"That leads to the private address {address}, which is not allowed.")
    return socket.socket(family, kind, protocol)


def _decode(body: bytes, charset: str | None) -> str:
    """Decode a page in the encoding that its header or its markup declares."""
    declared = _CHARSET.search(body[:2048])
    charset = (charset or (declared[1].decode() if declared else "utf-8")).lower()
    with contextlib.suppress(LookupError, ValueError):
        if charset != "punycode":  # a codec of Python's that takes minutes on a page
            return body.decode(_SUPERSETS.get(charset, charset), "replace")
    return body.decode("utf-8-sig", "replace")


def _visible_text(html: str) -> str:
    reader = _Reader()
    # The parser raises on some "<![", and its close() is quadratic; a last tag flushes it as well.
    reader.feed(html.replace("<![", "<!-[") + "<p>")
    return "\n".join(filter(None, map(str.rstrip, "".join(reader.parts).splitlines())))


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts = ["\n"]
        self.open = dict.fromkeys(("pre", *_UNSEEN), 0)

    def handle_starttag(self, tag: str, attrs: object, step: int = 1) -> None:
        if tag in self.open:
            self.open[tag] = max(self.open[tag] + step, 0)
        if _BLOCK.fullmatch(tag):
            self.parts.append("\n")
        elif tag in ("td", "th") and step > 0:
            self.handle_data(" ")

    def handle_endtag(self, tag: str) -> None:
        self.handle_starttag(tag, (), -1)

    def handle_data(self, data: str) -> None:
        if not self.open["pre"]:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1].endswith((" ", "\n")) else data
        if data and not any(self.open[tag] for tag in _UNSEEN):
            self.parts.append(data)
