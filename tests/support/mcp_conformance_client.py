"""What the conformance suite runs: an agent that calls each tool of the server at a URL."""

import asyncio
import json
import os
import sys
import urllib.request
import webbrowser

from plainloop import MCP, Agent
from plainloop.testing import ScriptedModel, call

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def visit(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()


def stay_on_loopback(event, arguments):
    """Refuse the made-up hosts that some scenarios name."""
    if event == "socket.getaddrinfo" and os.fsdecode(arguments[0]) not in LOOPBACK:
        raise OSError(f"{arguments[0]} is not on loopback")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    webbrowser.open = visit
    signs_in = os.environ["MCP_CONFORMANCE_SCENARIO"].startswith("auth/")
    source = MCP(sys.argv[-1], auth="oauth" if signs_in else None)
    calls = [call(each.name) for each in asyncio.run(source.list_tools())]
    agent = Agent(ScriptedModel([*calls, "Done."]), tools=[source.marked(untrusted=False)])
    result = agent.run("Go.")
    while questions := [item for item in result.pending if item.kind == "question"]:
        answer = "yes" if "yes or no)" in questions[0].why else {}
        result = agent.resume(result.id, results={questions[0]: answer})
    print(json.dumps(result.outcome))
    agent.close()
