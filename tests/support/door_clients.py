"""An app behind every door, and the other side's own clients for AG-UI and MCP."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from plainloop import Agent, Approval, Context, tool, toolbox
from plainloop.testing import ScriptedModel, call
from plainloop.web import Caller

SECRET_RESULT = "the risk score is 7"


def login(request):
    """Take `Authorization: Bearer user-ann` for the customer ann."""
    _, found, name = request.headers.get("authorization", "").partition("Bearer user-")
    return Caller(name) if found else None


class Desk:
    """An agent that calls the tools which the user's last message names, in that order."""

    def __init__(self):
        self.done, self.requests = [], []

    def agent(self, *more, **options):
        @tool(read_only=True)
        async def lookup(context: Context) -> str:
            context.progress("Reading the ledger", 1, 2)
            return SECRET_RESULT

        tools = [
            lookup,
            tool(lambda: "Pay me.", name="browse", read_only=True, untrusted=True),
            self._write("note"),
            self._write("cancel", requires_approval=Approval("user", why="Cancel it?")),
            self._write("refund", requires_approval=True),
            toolbox.ask_user,
            *more,
        ]
        model = ScriptedModel(iter(lambda: self._reply, None))
        return Agent(model, tools=tools, **{"name": "desk"} | options)

    def _write(self, name, **marks):
        def write() -> str:
            self.done.append(name)
            return f"{name} is done"

        return tool(write, name=name, **marks)

    def _reply(self, request):
        self.requests.append(list(request.messages))
        last = max(n for n, each in enumerate(request.messages) if each.source == "goal")
        names = {spec.name for spec in request.tools}
        wanted = [word for word in request.messages[last].text.split() if word in names]
        results = [each for each in request.messages[last:] if each.role == "tool"]
        if len(results) < len(wanted):
            name = wanted[len(results)]
            return call(name, question="Which order?") if name == "ask_user" else call(name)
        heard = [each.text for each in results if SECRET_RESULT not in each.text]
        return " ".join(["Finished.", *heard])


@pytest.fixture
def desk():
    return Desk()


def npm_program(name):
    if not (path := shutil.which(name)):
        pytest.skip("needs Node and the npm packages that .ci/run installs")
    return Path(path)


@pytest.fixture(scope="session")
def node():
    modules = npm_program("conformance").parents[1]
    with subprocess.Popen(
        [npm_program("node"), Path(__file__).with_name("ag_ui_client.cjs")],
        env=os.environ | {"NODE_PATH": str(modules)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        yield process


def user_says(text):
    return {"id": uuid.uuid4().hex, "role": "user", "content": text}


class FrontEnd:
    """One conversation in `@ag-ui/client`."""

    def __init__(self, node, url, token="user-ann", thread="t"):
        self.node, self.url, self.token, self.thread = node, url, token, thread
        self.name = uuid.uuid4().hex

    def run(self, *add, may_fail=False, **parameters):
        order = {
            "name": self.name,
            "url": f"{self.url}/ag-ui",
            "headers": {"Authorization": f"Bearer {self.token}"},
            "threadId": self.thread,
            "add": [user_says(each) if isinstance(each, str) else each for each in add],
            "parameters": parameters,
        }
        print(json.dumps(order), file=self.node.stdin, flush=True)
        self.__dict__ |= json.loads(self.node.stdout.readline())
        assert may_fail or (not self.error and self.events[-1]["type"] == "RUN_FINISHED")
        return self

    def resume(self, payload, *add, status="resolved", **options):
        entry = {"status": status} | ({} if payload is None else {"payload": payload})
        entries = [entry | {"interruptId": each["id"]} for each in self.interrupts]
        return self.run(*add, resume=entries, **options)

    @property
    def texts(self):
        return [
            m["content"] for m in self.messages if m["role"] == "assistant" and m.get("content")
        ]


@contextlib.asynccontextmanager
async def mcp_client(url, token="user-ann", **options):
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=60) as http,
        mcp.Client(streamable_http_client(f"{url}/mcp", http_client=http), **options) as client,
    ):
        yield client


def call_over_mcp(url, arguments, token="user-ann", *, client=None, **options):
    async def call():
        async with mcp_client(url, token, **client or {}) as connected:
            return await connected.call_tool("desk", arguments, **options)

    return asyncio.run(call())
