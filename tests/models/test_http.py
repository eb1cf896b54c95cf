"""One POST, against servers that frame, compress, refuse and hang up in many ways."""

import asyncio
import contextlib
import gc
import gzip
import json
import os
import queue
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
import weakref

import pytest
import trustme

from plainloop import Agent, Model, SetupError
from plainloop.messages import Message, Request

REPLY = json.dumps({"choices": [{"message": {"content": "你好"}}]}).encode()


def response(body=REPLY, status="200 OK", headers=""):
    return f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Handler(socketserver.StreamRequestHandler):
    """A line of the script is bytes to send, or a function of the handler that ends the talk."""

    def handle(self):
        self.server.connections += 1
        while self.rfile.peek(1):
            self.head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
            self.server.heads.append(self.head)
            if callable(line := self.server.script.pop(0)):
                line(self)
                return
            self.read_body()
            self.wfile.write(line)

    def read_body(self):
        self.rfile.read(int(self.head.partition("Content-Length: ")[2].split()[0]))


def then_hang_up(data):
    return lambda handler: (handler.read_body(), handler.wfile.write(data))


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as made:
        made.daemon_threads, made.script, made.heads, made.connections = True, [], [], 0
        made.address = f"127.0.0.1:{made.server_address[1]}"
        made.handle_error = lambda *_: None
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def agent_for(server, *script, url="http://{}/v1", **options):
    server.script += script
    return Agent(Model("m", base_url=url.format(server.address), **{"retries": 0} | options))


@pytest.mark.parametrize(
    "line",
    [
        response(gzip.compress(REPLY), headers="Content-Encoding: gzip\r\n"),
        b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + response(),
        then_hang_up(b"HTTP/1.0 200 OK\r\n\r\n" + REPLY),
        then_hang_up(response(headers="Connection: close\r\n")),
        response(headers=f"Set-Cookie: a={'x' * 90_000}\r\n"),
    ],
    ids=["gzip", "interim", "until the end", "closing", "a long header"],
)
def test_each_framing_is_read_and_the_next_request_works(server, line):
    with agent_for(server, line, line) as agent:
        assert [agent.run("Hi").answer for _ in range(2)] == ["你好", "你好"]


@pytest.mark.parametrize("name", ["m", "openai:m", "anthropic:m"])
@pytest.mark.parametrize(
    "body", [[{"error": {"message": "No credit."}}], {"error": "Denied", "message": "No credit."}]
)
def test_an_error_with_status_200_keeps_its_cause(server, name, body):
    server.script.append(response(json.dumps(body).encode()))
    model = Model(name, base_url=f"http://{server.address}/v1", api_key="unused", retries=0)
    assert "No credit." in Agent(model).run("Hi").summary


def test_a_connection_is_kept_through_a_refusal(server):
    busy = response(b"{}", "429 Too Many Requests", "Retry-After: 0\r\n")
    with agent_for(server, response(), busy, response(), retries=1) as agent:
        assert [agent.run("Hi").answer for _ in range(2)] == ["你好", "你好"]
    assert (server.connections, len(server.heads)) == (1, 3)


@pytest.mark.parametrize("data", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", response()[:-5]])
def test_a_broken_response_is_retried_and_may_have_been_billed(server, data):
    with agent_for(server, then_hang_up(data), response(), retries=1) as agent:
        result = agent.run("Hi")
        [failed] = [e for e in agent.events(result.id) if type(e).__name__ == "RequestFailed"]
    assert (result.answer, failed.kind, failed.billed) == ("你好", "transient", True)
    assert server.address in failed.error


def test_a_connection_that_closed_while_the_loop_stood_still_is_not_used(server):
    may_close, closed = threading.Event(), threading.Event()

    def answer_then_close(handler):
        then_hang_up(response())(handler)
        may_close.wait()
        handler.connection.shutdown(socket.SHUT_RDWR)
        closed.set()

    async def work():
        model = agent_for(server, answer_then_close, response()).model
        request = Request("", [Message("user", "Hi")])
        await model.complete(request, None)
        may_close.set()
        closed.wait()
        time.sleep(0.1)  # as a blocking call in an async tool does
        return await model.complete(request, None)

    assert asyncio.run(work()).text == "你好"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("closed", [False, True])
def test_a_dropped_event_loop_is_collected_without_complaint(server, caplog, closed, request):
    agent = agent_for(server, response())
    gc.collect()
    caplog.clear()
    gc.disable()  # a collection during the run would change the order of the finalizers
    request.addfinalizer(gc.enable)
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(agent.arun("Hi")).answer == "你好"
    if closed:
        loop.close()
    reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert reference() is None and not caplog.records


def test_a_late_reply_never_answers_the_next_request(server):
    def answer_late(handler):
        handler.read_body()
        handler.rfile.peek(1)  # until the client has given up
        with contextlib.suppress(OSError):
            handler.wfile.write(response(REPLY.replace(rb"\u597d", b"late")))

    with agent_for(server, response(), answer_late, response(), timeout=1) as agent:
        assert [agent.run("Hi").answer for _ in range(3)] == ["你好", None, "你好"]


def test_a_refusal_is_heard_before_a_large_body_has_gone(server):
    heard = threading.Event()

    def refuse(handler):
        handler.wfile.write(response(b"No such key.", "401 Unauthorized"))
        heard.wait()

    with agent_for(server, refuse, response(), timeout=20) as agent:
        assert "No such key" in agent.run("x" * 30_000_000, max_tokens=10**9).summary
        assert agent.run("Hi").answer == "你好"
    heard.set()


def test_a_redirect_is_not_followed(server):
    moved = response(b"", "307 Temporary Redirect", f"Location: http://{server.address}/other\r\n")
    with agent_for(server, moved, response()) as agent:
        assert agent.run("Hi").reason == "model_error"
    assert len(server.heads) == 1


def test_the_address_gives_the_path_the_query_and_the_login(server):
    with agent_for(server, response(), url="http://ann:pw@{}/模型/v1?version=1") as agent:
        agent.run("Hi")
    line, *headers = server.heads[0].splitlines()
    assert line == "POST /%E6%A8%A1%E5%9E%8B/v1/chat/completions?version=1 HTTP/1.1"
    assert {f"Host: {server.address}", "Authorization: Basic YW5uOnB3"} <= set(headers)


@pytest.mark.parametrize(("trusted", "status"), [(True, 0), (False, 1)])
def test_tls_is_verified(server, tmp_path, trusted, status):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], True), "")
    server.script += [response()] * 2
    program = f"""if True:
        from plainloop import Agent, Model
        agent = Agent(Model("m", base_url="https://{server.address}", retries=0))
        raise SystemExit(any(agent.run("Hi" * size).answer is None for size in (200_000, 1)))
    """
    env = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (ran.returncode, server.connections) == (status, int(trusted)), ran.stderr
    assert ("SSL_CERT_FILE" in ran.stderr) is not trusted


def test_a_header_replaces_ours_in_any_letter_case(server):
    mine = {"authorization": "Token mine", "USER-AGENT": "mine"}
    with agent_for(server, response(), api_key="sk-not-this-one", extra_headers=mine) as agent:
        agent.run("Hi")
    lines = server.heads[0].splitlines()
    sent = [line for line in lines if line.lower().startswith(("authorization", "user-agent"))]
    assert sorted(sent) == ["USER-AGENT: mine", "authorization: Token mine"]


def test_a_request_that_has_timed_out_is_not_sent_to_its_end(server):
    gave_up, received = threading.Event(), queue.Queue()

    def read_late(handler):
        gave_up.wait()
        received.put(len(handler.rfile.read()))

    with agent_for(server, read_late, timeout=0.5) as agent:
        assert agent.run("x" * 30_000_000, max_tokens=10**9).reason == "model_error"
        gave_up.set()
        assert received.get(timeout=60) < 30_000_000


@pytest.mark.parametrize(
    "header", [{"X-A": "1\r\nX-B: 2"}, {"X-A: 1": "2"}, {"X-A": "\0"}, {"": "1"}]
)
def test_a_header_cannot_become_two(server, header):
    with pytest.raises(SetupError, match=r"header '(X-A)?' holds a stray"):
        agent_for(server, extra_headers=header).run("Hi")
    assert server.heads == []


def test_one_connection_takes_any_mix_of_framings(server):
    padded = REPLY + b" " * 3_000_000
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    zipped = response(gzip.compress(padded), headers="Content-Encoding: gzip\r\n")
    script = [zipped, response(), chunked % (len(padded), padded), response(padded)] * 10
    with agent_for(server, *script) as agent:
        assert {agent.run("Hi").answer for _ in script} == {"你好"}
    assert server.connections == 1


def test_each_request_has_its_own_deadline(server):
    def stall(handler):
        handler.read_body()
        handler.rfile.peek(1)

    async def work():
        long, short, middle = (agent_for(server, stall, timeout=t) for t in (600, 0.2, 0.6))
        waiting = asyncio.ensure_future(long.arun("Hi"))
        results = await asyncio.gather(middle.arun("Hi"), short.arun("Hi"))
        assert ["0.6 seconds" in each.summary for each in results] == [True, False]
        assert "0.2 seconds" in results[1].summary
        assert waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting

    asyncio.run(work())
