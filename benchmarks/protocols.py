"""The CPU time that AG-UI and MCP add to a run, beyond their SDKs' own.

    python benchmarks/protocols.py

Each request goes straight to the ASGI app, so no client or socket counts. A run is one tool call
and an answer from a scripted model, on SQLite. An SDK's own cost is that of the least server that
it allows, giving the same response. The cases take turns, and each figure is a median of rounds.
"""

import asyncio
import itertools
import json
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from mcp import types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from plainloop import Agent, tool
from plainloop.testing import ScriptedModel, call
from plainloop.web import App

ROUNDS, RUNS = 15, 40
HEADERS = {
    "host": "127.0.0.1",
    "authorization": "Bearer chat",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
    "mcp-protocol-version": "2026-07-28",
    "mcp-method": "tools/call",
    "mcp-name": "agent",
}


@tool(read_only=True)
async def lookup(order_id: str) -> str:
    return "shipped"


def new_id():
    return uuid.uuid4().hex


async def post(app, path, body):
    unread, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        return unread.pop() if unread else await asyncio.Future()

    async def send(message):
        sent.append(message.get("body", b""))

    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": headers}, receive, send)
    assert b"Shipped." in b"".join(sent), sent


def ag_ui_body():
    message = {"id": "m", "role": "user", "content": "Where is A?"}
    return {"threadId": new_id(), "runId": "r", "messages": [message]}


def mcp_body():
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "agent", "arguments": {"goal": "Where is A?"}, "_meta": meta}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


async def bare_ag_ui(request):
    given = ag.RunAgentInput.model_validate_json(await request.body())
    ids = {"thread_id": given.thread_id, "run_id": given.run_id}

    async def frames():
        for event in (
            ag.RunStartedEvent(**ids),
            ag.TextMessageStartEvent(message_id="a"),
            ag.TextMessageContentEvent(message_id="a", delta="Shipped."),
            ag.TextMessageEndEvent(message_id="a"),
            ag.RunFinishedEvent(**ids),
        ):
            yield EventEncoder().encode(event)

    return StreamingResponse(frames(), media_type="text/event-stream")


async def bare_call(context, params):
    return types.CallToolResult(content=[types.TextContent(text="Shipped.")])


async def milliseconds(cases):
    rounds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, once in cases.items():
            began = time.process_time()
            for _ in range(RUNS):
                await once()
            rounds[name].append((time.process_time() - began) * 1000 / RUNS)
    return {name: statistics.median(each) for name, each in rounds.items()}


async def main(store):
    model = ScriptedModel(itertools.cycle([call("lookup", order_id="A"), "Shipped."]))
    agent = Agent(model, tools=[lookup], name="agent", store=store)
    app = App(agent, token="staff", chat_token="chat")
    ag_ui_sdk = Starlette(routes=[Route("/", bare_ag_ui, methods=["POST"])])
    server = Server(
        "bare", on_call_tool=bare_call, get_tool_input_schema=lambda _: {"type": "object"}
    )
    mcp_sdk = StreamableHTTPSessionManager(server)
    cases = {
        "plain run": lambda: agent.arun("Where is A?"),
        "AG-UI run": lambda: agent.arun("Where is A?", thread=new_id(), key=new_id()),
        "AG-UI SDK": lambda: post(ag_ui_sdk, "/", ag_ui_body()),
        "AG-UI": lambda: post(app, "/ag-ui", ag_ui_body()),
        "MCP SDK": lambda: post(mcp_sdk.handle_request, "/", mcp_body()),
        "MCP": lambda: post(app, "/mcp", mcp_body()),
        "API": lambda: post(app, "/api/runs", {"goal": "Where is A?", "wait": True}),
    }
    async with agent, app.lifespan(), mcp_sdk.run():
        took = await milliseconds(cases)
    print("door    in all  the run  the SDK  the door (ms of CPU)")
    for door, run, sdk in (
        ("AG-UI", took["AG-UI run"], took["AG-UI SDK"]),
        ("MCP", took["plain run"], took["MCP SDK"]),
        ("API", took["plain run"], 0),
    ):
        print(f"{door:7}{took[door]:7.2f}{run:9.2f}{sdk:9.2f}{took[door] - run - sdk:10.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "store.db")))
