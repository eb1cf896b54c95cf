"""An older MCP server by hand, with the faults that the SDK would not let through."""

import json
import os
import subprocess
import sys
import time

ANY = {"type": "object"}
PAGES = [
    [
        {"name": "echo", "inputSchema": ANY | {"properties": {"text": {"type": "string"}}}},
        {"name": "bad_type", "inputSchema": ANY | {"properties": {"n": {"type": "whole"}}}},
        {"name": "no_schema"},
        {"name": "not_an_object", "inputSchema": {"type": "string"}},
    ],
    [
        {"name": "pid", "inputSchema": {}, "outputSchema": ANY | {"required": ["absent"]}},
        {"name": "env.get", "inputSchema": ANY},
        {"name": "reply", "inputSchema": ANY},
        {"name": "die", "inputSchema": ANY},
        {"name": "hang", "inputSchema": ANY},
    ],
]


def note(file, line):
    with open(file, "a", encoding="utf-8") as opened:
        print(line, file=opened)


def call(name, arguments):
    note("calls", name)
    if name == "die":
        sys.exit(1)
    if name == "hang":
        time.sleep(100)
    if name == "reply":
        return arguments
    values = {"pid": os.getpid(), "env.get": os.environ.get(arguments.get("name", ""))}
    text = str(values.get(name, arguments.get("text")))
    return {"result": {"content": [{"type": "text", "text": text}]}}


def answer_as_newest(method):
    kept = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    if method == "server/discover":
        return {"result": kept | {"supportedVersions": ["2026-07-28"], "capabilities": {}}}
    if method == "tools/list":
        return {"result": kept | {"tools": PAGES[0]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


def answer(method, params):
    if "--newest-only" in sys.argv:
        return answer_as_newest(method)
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rough", "version": "1"}}
        return {"result": about | {"protocolVersion": "2025-06-18"}}
    if method == "tools/list":
        # The last page points at itself.
        return {"result": {"tools": PAGES[int(params.get("cursor", 0))], "nextCursor": "1"}}
    if method == "tools/call":
        return call(params["name"], params.get("arguments", {}))
    sys.exit(f"Unknown method {method}.")  # as servers on early versions of the SDK do


note("pids", os.getpid())
print("A banner, which is not JSON.", flush=True)
if (
    "--with-child" in sys.argv
):  # it shares our output, and holds a connection for as long as it lives
    port = int(sys.argv[-1])
    code = f"import socket; socket.create_connection(('127.0.0.1', {port})).recv(1)"
    subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.DEVNULL)
if "--silent" in sys.argv:
    time.sleep(100)
for line in sys.stdin.buffer:
    if "id" in (request := json.loads(line)):
        reply = answer(request["method"], request.get("params") or {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
