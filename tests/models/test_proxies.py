"""Proxies from the environment. Every connection here ends at a test server on loopback."""

import asyncio
import base64
import contextlib
import os
import select
import socket
import socketserver
import threading

import pytest
from provider import error
from yarl import URL

from plainloop import MCP, Agent, SetupError, Transient, toolbox
from plainloop._util.http import proxy_for


class Relay(socketserver.StreamRequestHandler):
    """Speaks SOCKS5 and HTTP, notes what it was asked for, and relays to the one test server."""

    rbufsize = 0

    def handle(self):
        first = self.rfile.read(1)
        if first == b"\x05":
            self.rfile.read(self.rfile.read(1)[0])
            self.wfile.write(b"\x05\x00")
            length = self.rfile.read(5)[4]
            self.server.asked.append(b"SOCKS " + self.rfile.read(length + 2)[:-2])
            self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
            head = b""
        else:
            head = first + b"".join(iter(self.rfile.readline, b"\r\n")) + b"\r\n"
            self.server.asked.append(head)
            if head.startswith(b"CONNECT"):
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                return
        with socket.create_connection(self.server.target) as server, contextlib.suppress(OSError):
            server.sendall(head)
            peers = {server: self.connection, self.connection: server}
            while True:
                source = select.select(peers, [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                peers[source].sendall(data)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))


@pytest.fixture
def proxy(provider):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads, server.asked, server.target = True, [], provider.server_address
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def agent_at(provider, host, scheme="http", **options):
    provider.say("Hi")
    return Agent(provider.model(base_url=f"{scheme}://{host}:{provider.server_port}/v1", **options))


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
def test_socks_resolves_the_name_at_the_proxy(provider, proxy, monkeypatch, go, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{proxy.address}")
    with agent_at(provider, "model.test") as agent:
        assert go(agent).answer == "Hi"
    assert proxy.asked == [b"SOCKS model.test"]


@pytest.mark.parametrize("start", ["http://me:proxy-password@", "me:proxy-password@"])
def test_an_http_proxy_with_a_password(provider, proxy, monkeypatch, start):
    monkeypatch.setenv("http_proxy", start + proxy.address)
    with agent_at(provider, "model.test") as agent:
        assert agent.run("Go").answer == "Hi"
    [head] = proxy.asked
    assert b"POST http://model.test" in head and base64.b64encode(b"me:proxy-password") in head


def test_a_refused_tunnel_names_the_proxy_and_shows_no_secret(provider, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:proxy-password@{proxy.address}")
    result = agent_at(provider, "model.test", "https", retries=0, api_key="sk-the-key").run("Go")
    assert f"through the proxy http://{proxy.address}" in result.summary
    assert "proxy-password" not in result.summary and result.cost_cents == 0
    [head] = proxy.asked
    assert head.startswith(b"CONNECT model.test:") and b"sk-the-key" not in head


@pytest.mark.parametrize(
    ("host", "no_proxy"),
    [
        ("127.0.0.1", ""),
        ("localhost", ""),
        ("model.test", "other.test, model.test"),
        ("a.model.test", ".model.test"),
        ("model.test", "*"),
    ],
)
def test_loopback_and_no_proxy_go_direct(provider, proxy, monkeypatch, host, no_proxy):
    monkeypatch.setenv("ALL_PROXY", f"socks://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert agent_at(provider, host).run("Go").answer == "Hi" and not proxy.asked


def test_no_proxy_takes_address_ranges(monkeypatch):
    """Asked directly, so that nothing connects."""
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "corp.test, 192.0.2.0/25")
    assert proxy_for(URL("http://192.0.2.7")) is None
    assert proxy_for(URL("http://192.0.2.200")) == URL("socks5://127.0.0.1:1080")


@pytest.mark.parametrize("value", ["ftp://127.0.0.1:1", "socks5://", "http://[broken"])
def test_an_unusable_proxy_is_named(provider, monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(SetupError, match="ALL_PROXY"):
        agent_at(provider, "model.test").run("Go")


def test_the_weather_goes_through_socks(provider, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks://{proxy.address}")
    get_weather = toolbox.weather(geocoding_url=f"http://weather.test:{provider.server_port}")
    with pytest.raises(Transient, match="501"):  # the server behind the proxy takes no GET
        asyncio.run(get_weather("Bath"))
    assert proxy.asked == [b"SOCKS weather.test"]


def test_an_mcp_server_is_reached_through_socks(provider, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks://{proxy.address}")
    provider.check = lambda request: None
    provider.say(error(401, "No."), error(401, "No."))
    with pytest.raises(SetupError, match="HTTP 401"):
        asyncio.run(MCP(f"http://mcp.test:{provider.server_port}/mcp").list_tools())
    assert set(proxy.asked) == {b"SOCKS mcp.test"}
