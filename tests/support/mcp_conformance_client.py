"""What the conformance suite runs: an agent that calls each tool of the server at a URL."""

import asyncio
import json
import os
import sys
import urllib.request
import webbrowser

from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings

from plainloop import MCP, Agent
from plainloop.testing import ScriptedModel, call

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def visit(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()


def stay_on_loopback(event, arguments):
    """Refuse the made-up hosts that some scenarios name."""
    if event == "socket.getaddrinfo" and os.fsdecode(arguments[0]) not in LOOPBACK:
        raise OSError(f"{arguments[0]} is not on loopback")


def auth_for(scenario, url):
    if scenario == "auth/pre-registration":
        given = json.loads(os.environ["MCP_CONFORMANCE_CONTEXT"])
        issuer = asyncio.run(
            BrowserAuth("test").for_server(url).discover()
        ).authorization_server.issuer
        client = RegisteredClient(
            issuer=issuer, client_id=given["client_id"], client_secret=given["client_secret"]
        )
        return BrowserAuth("test", server_settings={url: ServerSettings(client=client)})
    return "oauth" if scenario.startswith("auth/") else None


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    webbrowser.open = visit
    url = sys.argv[-1]
    source = MCP(url, auth=auth_for(os.environ["MCP_CONFORMANCE_SCENARIO"], url))
    tools = asyncio.run(source.list_tools())
    calls = [call(each.name, **dict.fromkeys(each.schema.get("required", ()), 1)) for each in tools]
    agent = Agent(ScriptedModel([*calls, "Done."]), tools=[source.marked(untrusted=False)])
    result = agent.run("Go.")
    while questions := [item for item in result.pending if item.kind == "question"]:
        answer = "yes" if "yes or no)" in questions[0].why else {}
        result = agent.resume(result.id, results={questions[0]: answer})
    print(json.dumps(result.outcome))
    agent.close()
