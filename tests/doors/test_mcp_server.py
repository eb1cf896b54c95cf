"""The agent as an MCP tool, for the official client, our own, and the conformance suite."""

# ruff: noqa: F811  (the imported fixtures)

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import door_clients
import mcp
import pytest
from door_clients import call_over_mcp, desk, login, mcp_client, npm_program  # noqa: F401
from mcp import types
from pydantic import BaseModel
from served import CHAT_TOKEN, TOKEN, serve, until  # noqa: F401

from plainloop import MCP, Agent, tool
from plainloop.testing import ScriptedModel, call
from plainloop.web import Caller

COMMAND = ["-m", "plainloop", "mcp", str(Path(door_clients.__file__).with_name("desk_app.py"))]
either_era = pytest.mark.parametrize("mode", ["auto", "legacy"])


class Person:
    """Fills each form in, and notes what it said."""

    def __init__(self, action="accept", approved=True):
        self.asked = []
        self._result = types.ElicitResult(
            action=action, content={"answer": "订单 A", "approved": approved}
        )

    async def __call__(self, context, params):
        self.asked.append(params.message)
        return self._result


@either_era
def test_a_question_and_a_confirmation_are_elicitations(serve, desk, mode):
    person = Person()
    client = {"mode": mode, "elicitation_callback": person}
    url = serve(desk.agent(), login=login).url
    result = call_over_mcp(url, {"goal": "ask_user cancel"}, client=client)
    assert person.asked == ["Which order?", "Cancel it?\ncancel()"]
    assert result.content[0].text == "Finished. 订单 A cancel is done"
    assert desk.done == ["cancel"]


@either_era
@pytest.mark.parametrize(
    "action, approved, outcome",
    [("accept", False, "done"), ("decline", True, "done"), ("cancel", True, "pending")],
)
def test_only_an_accepted_yes_approves(serve, desk, mode, action, approved, outcome):
    client = {"mode": mode, "elicitation_callback": Person(action, approved)}
    result = call_over_mcp(serve(desk.agent(), login=login).url, {"goal": "cancel"}, client=client)
    assert result.structured_content["outcome"] == outcome
    assert not desk.done


def test_without_elicitation_a_model_can_answer_but_not_confirm(serve, desk):
    url = serve(desk.agent()).url
    asked = call_over_mcp(url, {"goal": "ask_user cancel"}, CHAT_TOKEN)
    assert asked.content[0].text.startswith("Which order?")
    again = {"goal": "ask_user cancel", "run_id": asked.structured_content["run_id"]}
    for answer in ("A", "yes"):
        result = call_over_mcp(url, again | {"answer": answer}, CHAT_TOKEN)
        assert result.content[0].text.startswith("This is waiting for you to confirm it.")
    assert not desk.done


def test_a_run_that_waits_for_staff_is_asked_about_on_another_server(serve, desk):
    first, second = serve(desk.agent(), login=login), serve(desk.agent(), login=login)
    notice = call_over_mcp(first.url, {"goal": "refund"})
    run_id = notice.structured_content["run_id"]
    assert not notice.is_error
    assert f'run_id="{run_id}"' in notice.content[0].text
    [item] = first.get("/api/pending").json()
    first.act({"id": run_id}, "approve", call=item["id"], wait=True)
    result = call_over_mcp(second.url, {"goal": "refund", "run_id": run_id})
    assert result.structured_content["answer"] == "Finished. refund is done"
    assert desk.done == ["refund"]


def test_output_is_typed(serve):
    class Owner(BaseModel):
        name: str

    class Ticket(BaseModel):
        owners: list[Owner]

    model = ScriptedModel(['{"owners": [{"name": "Li"}]}', call("escalate", reason="A secret.")])
    url = serve(Agent(model, name="desk", output=Ticket, description="Files tickets.")).url

    async def use():
        async with mcp_client(url, TOKEN) as client:  # it checks each result against the schema
            [listed] = (await client.list_tools()).tools
            return listed, [await client.call_tool("desk", {"goal": "Go"}) for _ in range(2)]

    listed, [done, escalated] = asyncio.run(use())
    assert (listed.description, listed.input_schema["required"]) == ("Files tickets.", ["goal"])
    assert "owners" in json.dumps(listed.output_schema)
    assert done.structured_content["answer"] == {"owners": [{"name": "Li"}]}
    assert escalated.is_error and "secret" not in escalated.model_dump_json()


@either_era
def test_progress_rises_and_only_staff_get_a_tools_words(serve, desk, mode):
    url = serve(desk.agent(), login=login).url
    for token, expected in [(TOKEN, "Reading the ledger (1/2)"), ("user-ann", "Working. (1/2)")]:
        reports = {}

        async def note(progress, total, message, reports=reports):
            reports[progress] = message

        arguments = {"goal": "lookup"}
        call_over_mcp(url, arguments, token, client={"mode": mode}, progress_callback=note)
        assert expected in reports.values()
        assert list(reports) == list(range(1, len(reports) + 1))
        assert ("lookup" in str(reports)) == (token == TOKEN)


@either_era
@pytest.mark.parametrize("goal", ["note slow", "ask_user note slow"])
def test_a_call_that_timed_out_is_joined_by_its_retry(serve, desk, mode, goal):
    may_end = threading.Event()
    server = serve(desk.agent(tool(lambda: may_end.wait(60), name="slow")), login=login)

    async def use():
        async with mcp_client(server.url, mode=mode, elicitation_callback=Person()) as client:
            first = asyncio.create_task(client.call_tool("desk", {"goal": goal}))
            await asyncio.to_thread(until, lambda: desk.done)
            first.cancel()
            await asyncio.sleep(0.3)
            may_end.set()
            return await client.call_tool("desk", {"goal": goal})

    assert asyncio.run(use()).structured_content["outcome"] == "done"
    assert desk.done == ["note"]
    client = {"elicitation_callback": Person()}
    call_over_mcp(server.url, {"goal": goal}, client=client)  # once answered, a call is a new one
    assert desk.done == ["note", "note"]


def test_an_older_clients_session_serves_only_its_caller(serve, desk):
    server = serve(desk.agent(), login=login)
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    headers = {"Accept": "application/json, text/event-stream"}

    def post(token, method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return server.using(token).post("/mcp", json=message, headers=headers)

    headers["Mcp-Session-Id"] = post("user-ann", "initialize", **hello).headers["mcp-session-id"]
    assert post("user-bob", "ping").status_code == 404
    assert post("user-ann", "ping").status_code == 200


def test_one_agent_calls_another(serve, desk):
    url = serve(desk.agent(), login=login).url
    source = MCP(f"{url}/mcp", headers={"Authorization": "Bearer user-ann"})
    model = ScriptedModel([call("desk", goal="note"), "Passed on."])
    with Agent(model, tools=[source]) as agent:
        assert "note is done" in str(agent.run("Go").actions[0].result)


@either_era
def test_the_command_serves_on_stdio(mode):
    async def use():
        arguments = [*COMMAND, "--max-body", "1000"]
        process = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=os.environ)
        async with mcp.Client(process, mode=mode, elicitation_callback=Person()) as client:
            goals = ["cancel", "refund", "x" * 1001]
            return [await client.call_tool("desk", {"goal": goal}) for goal in goals]

    confirmed, held, large = asyncio.run(use())
    assert confirmed.content[0].text == "Finished. cancel is done"
    assert held.structured_content["outcome"] == "pending"
    assert large.is_error and "at most 1,000 bytes" in large.content[0].text


@pytest.mark.skipif(sys.platform == "win32", reason="terminate() is no signal there")
@pytest.mark.parametrize("closes_input", [True, False])
def test_the_command_lets_a_write_finish_before_it_ends(closes_input):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    slow = {"name": "desk", "arguments": {"goal": "slow"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": slow},
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *COMMAND], text=True, **pipes) as process:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin, flush=True)
        until(Path("begun").exists)
        if closes_input:
            process.stdin.close()
        process.terminate()
        assert all(json.loads(line)["jsonrpc"] for line in process.stdout)
    with Agent(name="desk") as agent:
        assert agent.result(agent.runs()[0].id).actions[0].result == "written"
        assert not agent.pending()


# The other scenarios call tools, prompts and resources of their own, by name.
SCENARIOS = [
    "server-initialize",
    "server-session-lifecycle",
    "server-sse-multiple-streams",
    "http-header-validation",
    "dns-rebinding-protection",
    "ping",
    "tools-list",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_conformance(serve, desk, scenario):
    url = serve(desk.agent(), login=lambda _: Caller("ann")).url  # the suite sends no token
    command = [npm_program("conformance"), "server", "--url", f"{url}/mcp", "--scenario", scenario]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0 and " 0 failed" in done.stdout, done.stdout + done.stderr


def test_a_login_admits_callers_only_under_the_servers_own_names(serve, desk):
    def status(api, host, path="/mcp"):
        headers = {"Host": host, "Accept": "application/json, text/event-stream"}
        client = {"name": "test", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
        method = "POST" if path == "/mcp" else "GET"
        return api.request(method, path, headers=headers, json=body).status_code

    with_token = serve(desk.agent(), login=login)
    with with_token.using("user-ann") as ann:
        for host in ("localhost:80", "[::1]:80", "[::1]", "127.0.0.1", "desk.localhost"):
            assert status(ann, host) == 200, host
        for host in ("shop.example", "localhost.shop.example", "127.0.0.1.shop.example:80"):
            assert status(ann, host) == 421, host
        assert status(ann, "shop.example", "/api/runs") == status(with_token, "shop.example") == 200

    with serve(desk.agent(), login=login, hosts=["https://Shop.example/"]).using("user-ann") as ann:
        assert status(ann, "shop.example:8443") == status(ann, "localhost") == 200
        assert status(ann, "other.example") == status(ann, "other.example", "/api/runs") == 421
