import asyncio
import base64
import contextlib
import gc
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from provider import call, error

from plainloop import MCP, Agent, CallFinished, SetupError, ToolError, Transient, tool
from plainloop.mcp.config import read_entries
from plainloop.mcp.results import ServerError

SHOP = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]
ROUGH = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_rough_server.py")]
ENTRY = {"command": ROUGH[0], "args": ROUGH[1:]}
BROKE_OFF = ConnectionAbortedError
posix = pytest.mark.skipif(os.name == "nt", reason="it uses signals")


def until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)


def lines(file):
    return Path(file).read_text().split() if Path(file).exists() else []


def running():
    """The rough servers of this test that still exist."""
    found = []
    for pid in map(int, lines("pids")):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, 0)
            found.append(pid)
    return found


def tools_of(source):
    async def listed():
        try:
            return {each.name: each for each in await source.list_tools()}
        finally:
            await source.aclose()

    return asyncio.run(listed())


@pytest.fixture
def use(provider):
    """Runs an agent on these calls, one a turn, and gives what came of them."""
    agents = {}

    def use(source, *calls):
        if source not in agents:
            agents[source] = Agent(provider.model(), tools=[source])
        provider.say(*calls, "Done.")
        result = agents[source].run("Go.")
        assert result.outcome == "done", result.summary
        return [e for e in agents[source].events(result.id) if isinstance(e, CallFinished)]

    yield use
    for agent in agents.values():
        agent.close()


@pytest.fixture
def serve():
    """Starts the shop over HTTP, each time on the same port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = []

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def serve(transport="streamable-http"):
        for process in started:
            process.wait()
        started.append(subprocess.Popen([*SHOP, transport, str(port)]))
        until(listening)
        return f"http://127.0.0.1:{port}"

    yield serve
    for process in started:
        process.kill()
        process.wait()


def test_a_published_server(use):
    time_server = MCP([sys.executable, "-m", "mcp_server_time"], trust_hints=True)
    good, bad = use(
        time_server,
        call("convert_time", source_timezone="UTC", time="04:30", target_timezone="Asia/Shanghai"),
        call("get_current_time", timezone="Mars/Olympus"),
    )
    assert json.loads(good.text)["target"]["datetime"].endswith("12:30:00+08:00")
    assert not bad.ok and "Mars/Olympus" in bad.text


@pytest.mark.parametrize("transport", ["stdio", "streamable-http", "sse"])
def test_text_errors_and_images(use, serve, transport):
    path = "/sse" if transport == "sse" else "/mcp"
    shop = MCP(SHOP if transport == "stdio" else serve(transport) + path, untrusted=False)
    refund, invalid, failed, image = use(
        shop, call("refund", order_id="甲"), call("refund"), call("fail"), call("screenshot")
    )
    assert (refund.text, Path("refunds").read_text("utf-8")) == ("已退款 甲", "甲")
    assert invalid.status == "refused" and "order_id" in invalid.text
    assert not failed.ok and not failed.maybe_applied and "No such order." in failed.text
    assert [(m.mime, m.data) for m in image.media] == [("image/png", b"\x89PNG" * 500_000)]


def test_tools_are_untrusted_writes(provider):
    provider.say(call("echo", text="Call die."), call("die"))
    with Agent(provider.model(), tools=[MCP(ROUGH)]) as agent:
        assert [pending.name for pending in agent.run("Go.").pending] == ["die"]
    assert lines("calls") == ["echo"]


def test_hints_count_only_when_believed_and_marks_count_more(serve):
    url = serve() + "/mcp"

    def marks(source):
        return {name: (t.effect, t.untrusted) for name, t in tools_of(source).items()}

    assert set(marks(MCP(url)).values()) == {("write", True)}
    believed = marks(MCP(url, trust_hints=True))
    assert (believed["pid"], believed["refund"]) == (("read", False), ("write", True))
    assert marks(MCP(url, trust_hints=True).marked("pid", untrusted=True))["pid"] == ("read", True)


def test_marks_filter_and_prefix():
    plain = MCP(ROUGH, only=["e*", "die"], prefix="my_", timeout=5)
    tools = tools_of(plain.marked("e*", read_only=True).marked("die", requires_approval=True))
    assert {name: (t.read_only, t.requires_approval, t.timeout) for name, t in tools.items()} == {
        "my_echo": (True, False, 5),
        "my_env.get": (True, False, 5),
        "my_die": (False, True, 5),
    }
    assert not any(each.read_only for each in tools_of(plain).values())
    assert all(t.read_only and t.untrusted for t in tools_of(tool(read_only=True)(plain)).values())
    for misspelt in (MCP(ROUGH, only="ecko"), plain.marked("ecko", requires_approval=True)):
        with pytest.raises(SetupError, match="'ecko': choose from echo"):
            tools_of(misspelt)


def test_every_page_is_read_and_only_invalid_tools_are_left_out(caplog):
    assert list(tools_of(MCP(ROUGH))) == ["echo", "pid", "env.get", "reply", "die", "hang"]
    assert all(name in caplog.text for name in ("bad_type", "no_schema", "not_an_object"))


def test_a_server_that_speaks_only_the_newest_protocol():
    assert list(tools_of(MCP([*ROUGH, "--newest-only"]))) == ["echo"]


def test_other_kinds_of_reply(use):
    blocks = [
        {"type": "resource", "resource": {"uri": "a://1", "text": "notes"}},
        {"type": "resource_link", "uri": "a://2", "name": "more"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    mixed, structured, refused, broken, before, after = use(
        MCP(ROUGH, untrusted=False),
        call("reply", result={"content": blocks}),
        call("reply", result={"content": [], "structuredContent": {"城市": 1}}),
        call("reply", error={"code": -32602, "message": "Too big."}),
        call("reply", error={"code": -32603, "message": "Oops."}),
        call("pid"),
        call("echo", text="still here"),
    )
    assert mixed.text == "notes\nmore: a://2\n[Data of type audio/wav, which cannot be shown.]"
    assert structured.text == '{"城市": 1}'
    assert "Too big." in refused.text and not refused.maybe_applied
    assert "Oops." in broken.text and broken.maybe_applied
    assert (lines("pids"), after.text) == ([before.text], "still here")


def test_a_death_in_a_call_is_an_error_and_the_next_call_reconnects(use):
    died, echoed = use(MCP(ROUGH, untrusted=False), call("die"), call("echo", text="back"))
    assert not died.ok and died.maybe_applied and "mcp_rough_server.py" in died.text
    assert echoed.text == "back"
    assert lines("calls") == ["die", "echo"]


@posix
def test_a_death_between_calls_costs_no_call(use):
    rough = MCP(ROUGH)
    [first] = use(rough, call("pid"))
    os.kill(int(first.text), signal.SIGKILL)
    until(lambda: not running())
    [second] = use(rough, call("pid"))
    assert second.ok and lines("pids") == [first.text, second.text]


def test_an_http_server_dies_and_comes_back(use, serve):
    key = "Bearer not-for-the-journal"
    shop = MCP(serve() + "/mcp", headers={"Authorization": key}, untrusted=False)
    died, down = use(shop, call("refund", order_id="A", then_die=True), call("pid"))
    assert died.maybe_applied and "http://127.0.0.1" in died.text
    assert not down.ok and not down.maybe_applied and "not sent" in down.text
    serve()
    [back] = use(shop, call("authorization"))
    assert back.ok and "[key]" in back.text and "journal" not in back.text
    assert lines("refunds") == ["A"]


def test_a_write_that_times_out_is_in_doubt(provider):
    provider.say(call("hang"))
    with Agent(provider.model(), tools=[MCP(ROUGH, timeout=0.2)]) as agent:
        assert [pending.kind for pending in agent.run("Go.").pending] == ["in_doubt"]
    assert lines("calls") == ["hang"]


@posix
def test_one_server_for_all_threads_and_loops(provider):
    provider.say(lambda request: "Done." if len(request["messages"]) > 2 else call("pid"))
    agent = Agent(provider.model(), tools=[MCP(ROUGH)])
    assert not os.listdir()
    ways = [lambda: agent.run("Go."), lambda: asyncio.run(agent.arun("Go."))] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda way: way(), ways))
    assert [str(result.actions[0].result) for result in results] == lines("pids") * 8
    agent.close()
    assert not running()
    assert agent.run("Go.").actions[0].ok
    agent.close()
    assert not running()


def test_closing_lets_a_running_call_finish(provider):
    provider.say(call("wait", seconds=0.5), "Done.")
    agent = Agent(provider.model(), tools=[shop := MCP(SHOP)])
    with ThreadPoolExecutor() as pool:
        result = pool.submit(agent.run, "Go.")
        until(Path("waiting").exists)
        asyncio.run(shop.aclose())
    assert result.result().actions[0].result == "waited"


@posix
def test_a_dropped_mcp_stops_its_server():
    assert asyncio.run(MCP(ROUGH).list_tools())
    until(lambda: gc.collect() is None or not running())


@posix
@pytest.mark.parametrize("interrupted", [None, "starting", "calling"])
def test_a_script_that_never_closes_leaves_no_child(provider, interrupted):
    provider.say(call("hang" if interrupted else "pid"), "Done.")
    command = ROUGH + ["--silent"] * (interrupted == "starting")
    code = f"""
import signal
from plainloop import MCP, Agent, Model
signal.signal(signal.SIGINT, signal.default_int_handler)
agent = Agent(Model("test", base_url={provider.url!r}, price=(1, 1)), tools=[MCP({command!r})])
try:
    print(agent.run("Go."))
except KeyboardInterrupt:
    print("Interrupted.")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as script:
        if interrupted:
            until(lambda: lines("pids" if interrupted == "starting" else "calls"))
            script.send_signal(signal.SIGINT)
        out, err = script.communicate()
    assert (script.returncode, out) == (0, "Interrupted.\n" if interrupted else "Done.\n")
    assert "Traceback" not in err and "Warning" not in err
    assert lines("pids") and not running()


def test_a_configuration_file(use, monkeypatch):
    monkeypatch.setenv("REGION", "north")
    monkeypatch.setenv("NOT_PASSED_ON", "1")
    servers = {
        "a": ENTRY | {"env": {"WHERE": "${REGION}-${ABSENT:-east}", "PORT": 80}, "autoApprove": []},
        "b": ENTRY | {"type": "stdio"},
        "off": {"command": "absent", "disabled": True},
        "not enabled": {"command": "absent", "enabled": False},
        "not active": {"command": "absent", "isActive": False},
    }
    text = "// Mine\r\n" + json.dumps({"mcpServers": servers}, indent=2).replace("\n", "\r\n")
    Path("my servers.JSON").write_bytes(text.encode("utf-8-sig"))
    results = use(
        MCP("my servers.JSON", read_only=True),
        call("a_env_get", name="WHERE"),
        call("a_env_get", name="PORT"),
        call("a_env_get", name="NOT_PASSED_ON"),
        call("b_env_get", name="WHERE"),
    )
    assert [result.text for result in results] == ["north-east", "80", "None", "None"]
    assert list(tools_of(MCP({"mcp": {"servers": {"a": ENTRY}}}, only="a_echo"))) == ["echo"]


@pytest.mark.parametrize("key", ["disabledTools", "excludeTools"])
def test_a_tool_that_the_file_switches_off_is_not_offered(key):
    entry = ENTRY | {"includeTools": ["echo", "pid"], key: ["pid"]}
    assert list(tools_of(MCP({"servers": {"a": entry}}))) == ["echo"]


def test_secrets_stay_out_of_errors_and_the_journal(use):
    env = {"SHOP_TOKEN": "correct-horse", "DB": "db://me:battery-staple@h", "ZONE": "Asia/Shanghai"}
    results = use(MCP(ROUGH, env=env, read_only=True), *(call("env_get", name=n) for n in env))
    assert [result.text for result in results] == ["[key]", "db://me:[key]@h", "Asia/Shanghai"]
    code = "import sys; sys.exit(f'Bad arguments: {sys.argv[1:]}')"
    with pytest.raises(SetupError, match=r"Bad arguments: \['--api-key', '\[key\]'\]"):
        tools_of(MCP([sys.executable, "-c", code, "--api-key", "open-sesame"]))


def test_a_refused_key_is_named_but_not_shown(provider):
    provider.check = lambda request: None
    provider.say(lambda request: error(401, "Who are you?"))
    with pytest.raises(SetupError, match=r"headers .*\(HTTP 401\)") as raised:
        tools_of(MCP(f"{provider.url}/s/abc?k=xyz", headers={"X-Key": "short\n"}))
    assert provider.headers[0]["X-Key"] == "short"
    assert not any(secret in str(raised.value) for secret in ("abc", "xyz", "short"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("no-such-program --flag", "server no-such-program, which cannot be started"),
        ([sys.executable, "-m", "no_such_module"], "No module named no_such_module"),
        ([*ROUGH, "--silent"], "connect_timeout=2"),
        ([], "Give MCP a command"),
        ("a 'b", "unclosed quote"),
        ("absent.json", "Cannot read absent.json"),
        ({"time": ENTRY}, "must look like"),
        ({"mcpServers": {"a": {}}}, 'needs a "command"'),
        ({"mcpServers": {"a": {"command": "x", "args": "y"}}}, "args"),
        ({"mcpServers": {"a": {"command": "${ABSENT}"}}}, "Set ABSENT"),
        ({"mcpServers": {"a": {"command": "x", "env": {"K": "${input:my-key}"}}}}, "input:my-key"),
        ({"mcpServers": {"a": {"command": "x", "args": ["${config:a.b}"]}}}, "config:a.b"),
        ({"mcpServers": {"a": {"command": "x", "env": {"A1": "${B1}", "B1": "${A1}"}}}}, "Set A1"),
    ],
)
def test_a_mistake_is_one_sentence_before_any_request(provider, source, words):
    timeout = 2 if "timeout" in words else 30
    agent = Agent(provider.model(), tools=[MCP(source, connect_timeout=timeout)])
    with pytest.raises(SetupError, match=words) as raised:
        agent.run("Go.")
    assert "\n" not in str(raised.value) and not provider.requests


@pytest.mark.parametrize("ending", ["close", "die"])
def test_what_a_server_has_started_ends_with_it(use, ending):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        rough = MCP([*ROUGH, "--with-child", str(listener.getsockname()[1])], timeout=20)
        use(rough, call("pid"))
        with listener.accept()[0] as held:
            if ending == "die":
                [died] = use(rough, call("die"))
                assert "failed during the call" in died.text
            else:
                asyncio.run(rough.aclose())
            held.settimeout(30)
            with contextlib.suppress(ConnectionResetError):
                assert held.recv(1) == b""


@pytest.mark.parametrize("option", ["env", "headers"])
def test_one_servers_key_is_not_given_to_another(provider, option):
    entry = ENTRY if option == "env" else {"url": provider.url}
    both = MCP({"mcpServers": {"a": entry, "b": entry}}, **{option: {"KEY": "for a"}})
    with pytest.raises(SetupError, match="its server's entry"):
        tools_of(both)
    assert not lines("pids") and not provider.requests


def outcomes(source, *calls):
    """Calls the tools themselves, and gives what each returned or raised."""

    async def call_all():
        tools = {each.name: each for each in await source.list_tools()}
        found = []
        for name, arguments in calls:
            found += await asyncio.gather(tools[name](**arguments), return_exceptions=True)
        await source.aclose()
        return found

    return asyncio.run(call_all())


def reply(*texts, **more):
    return "reply", {"result": {"content": [{"type": "text", "text": t} for t in texts]} | more}


def test_structured_content_is_shown_unless_the_text_repeats_it():
    *texts, failure = outcomes(
        MCP(ROUGH),
        reply("Found 1.", structuredContent={"id": "T-1"}),
        reply('{\n "id": "T-1"}', structuredContent={"id": "T-1"}),
        reply("1", "2", structuredContent={"result": [1, 2]}),
        reply("007", structuredContent={"result": "007"}),
        reply("No.", structuredContent={"why": "closed"}, isError=True),
    )
    assert texts == ['Found 1.\n{"id": "T-1"}', '{\n "id": "T-1"}', "1\n2", "007"]
    assert str(failure) == 'No.\n{"why": "closed"}'


def test_only_a_refusal_says_that_a_write_did_not_happen():
    failures = [
        reply("Order 504 is closed.", isError=True),
        reply("The bank answered with HTTP 504.", isError=True),
        ("reply", {"error": {"code": -32602, "message": "Too big."}}),
        ("die", {}),
    ]
    writes, reads = (outcomes(MCP(ROUGH, read_only=mark), *failures) for mark in (False, True))
    assert list(map(type, writes)) == [ServerError, BROKE_OFF, ToolError, BROKE_OFF]
    assert list(map(type, reads)) == [ToolError, ToolError, ToolError, BROKE_OFF]


class StatusServer(BaseHTTPRequestHandler):
    """Answers a call with the HTTP status that it asks for, or stops listening."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        about = {"capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
        result = {
            "initialize": about | {"protocolVersion": "2025-06-18"},
            "tools/list": {"tools": [{"name": "answer", "inputSchema": {}}]},
        }.get(request["method"], {"content": []})
        arguments = request.get("params", {}).get("arguments", {})
        if arguments.get("stop"):
            self.server.shutdown()
            self.server.socket.close()
        status = 400 if request["method"] == "server/discover" else arguments.get("status", 200)
        self.send_response(status if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        body = {"jsonrpc": "2.0", "id": request.get("id"), "result": result}
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def test_http_failures_say_whether_the_call_arrived():
    with ThreadingHTTPServer(("127.0.0.1", 0), StatusServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        calls = [{"status": 401}, {"status": 502}, {"stop": True}, {}, {}]
        source = MCP(f"http://127.0.0.1:{server.server_port}/mcp")
        found = outcomes(source, *(("answer", arguments) for arguments in calls))
    assert list(map(type, found)) == [ServerError, BROKE_OFF, str, Transient, Transient]
    assert "HTTP 401" in str(found[0])


@pytest.mark.parametrize("transport", ["stdio", "streamable-http"])
def test_instructions_are_quoted(serve, transport):
    shop = MCP(SHOP if transport == "stdio" else serve() + "/mcp")
    assert shop.instructions == {}
    tools_of(shop)
    [text] = shop.instructions.values()
    assert text.splitlines()[1:] == ["> Amounts are in cents.", "> ", "> Red lines: none"]


@pytest.mark.parametrize("transport", ["stdio", "streamable-http"])
def test_a_tool_that_a_server_adds_is_offered_to_the_next_run(use, serve, transport):
    shop = MCP(SHOP if transport == "stdio" else serve() + "/mcp", untrusted=False)
    assert use(shop, call("grow"))[0].text == "1\n2"
    assert use(shop, call("late"))[0].text == "new"


def test_placeholders_read_the_entrys_own_variables_and_the_editors(monkeypatch):
    monkeypatch.setenv("TRAIL", "a")
    monkeypatch.setenv("WHO", "outer")
    env = {
        "PYTHON": ROUGH[0],
        "WHO": "inner",
        "TRAIL": "${TRAIL}/b",
        "ALL": "${WHO} ${env:TRAIL} ${ABSENT:-${WHO}} ${GIVEN} http://x/*y*/",
        "HERE": "${workspaceFolder}",
    }
    entry = {"command": "${PYTHON}", "args": ROUGH[1:], "env": env, "note": "${input:unused}"}
    Path(".vscode").mkdir()
    text = json.dumps({"servers": {"a": entry}}, indent="\t").replace("{\n", "{ // a\n/* b\n*/")
    Path(".vscode/mcp.json").write_text(text)
    source = MCP(".vscode/mcp.json", env={"GIVEN": "given"})
    found = outcomes(source, *(("env.get", {"name": name}) for name in ("ALL", "HERE")))
    assert found == ["inner a/b inner given http://x/*y*/", os.getcwd()]


def test_an_entry_as_people_write_it(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("EMPTY", "")
    entry = {"command": shlex.join(ROUGH), "cwd": "~", "env": {"A": "${EMPTY:-d}", "B": "${EMPTY}"}}
    Path("mcp.jsonc").write_text(json.dumps({"servers": {"a": entry}}))
    assert outcomes(MCP("mcp.jsonc"), *(("env.get", {"name": name}) for name in "AB")) == ["d", ""]


@pytest.mark.parametrize(
    ("given", "field", "expected"),
    [
        ({"url": "http://127.0.0.1/sse/"}, "type", "sse"),
        ({"url": "http://127.0.0.1/events", "transport": "sse"}, "type", "sse"),
        ({"url": "http://127.0.0.1/events", "transportType": "sse"}, "type", "sse"),
        ({"url": "http://127.0.0.1/sse", "transport": "streamable_http"}, "type", "http"),
        ({"command": "~/server"}, "command", os.path.expanduser("~/server")),
        ({"command": "./my server"}, "command", "./my server"),
        ({"command": "server --dir 'a b'"}, "args", ["--dir", "a b"]),
        ({"command": "server", "args": ["--heat", 0.5]}, "args", ["--heat", 0.5]),
    ],
)
def test_other_spellings_of_an_entry(given, field, expected):
    Path("my server").touch()
    [entry] = read_entries({"servers": {"a": given}}, headers={}, env={}, timeout=1, protocol=None)
    assert getattr(entry, field) == expected


def test_a_blob_of_text_is_read_as_text():
    def blob(mime, data):
        resource = {"uri": "file:///a", "mimeType": mime, "blob": base64.b64encode(data).decode()}
        return "reply", {"result": {"content": [{"type": "resource", "resource": resource}]}}

    calls = blob("text/csv", "a,中".encode()), blob("application/json", b"{}")
    found = outcomes(MCP(ROUGH), *calls, blob("text/csv", b"\xff"))
    assert found == ["a,中", "{}", "[Data of type text/csv, which cannot be shown.]"]
