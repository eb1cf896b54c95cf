"""CPU time of each feature, through each door and wire format, at a usual size and ten times it.

    python benchmarks/features.py [WORD ...]    # only the rows whose name has one of the words

The journal is on disk. The model is a scripted server in another process, whose time is left out.
A row's last figure is the cost of a unit at the large size over that at the usual: 1 is linear.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

from aiohttp import web

from plainloop import Agent, Flow, Model, Node, Tool, tool

SCRIPT = re.compile(rb"<<(\w+) (\d+) (\d+)>>")  # in the goal: a tool, how often, how long a note
RECEIPT = "rcpt#"


def chat(name, arguments, stream):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    if not stream:
        calls = [{"id": "c", "function": {"name": name, "arguments": arguments}}] if name else None
        message = {"content": None if name else "Done.", "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
    pieces = [{"name": name}, *({"arguments": p} for p in re.findall(".{1,8}", arguments))]
    deltas = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
    chunks = [{"choices": [{"delta": d}]} for d in (deltas if name else [{"content": "Done."}])]
    return [*chunks, {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}]


def responses(name, arguments, stream):
    made = {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments}
    said = {"type": "message", "content": [{"type": "output_text", "text": "Done."}]}
    usage = {"input_tokens": 100, "output_tokens": 10}
    return {"status": "completed", "output": [made if name else said], "usage": usage}


def messages(name, arguments, stream):
    made = {"type": "tool_use", "id": "c", "name": name, "input": json.loads(arguments)}
    content = [made if name else {"type": "text", "text": "Done."}]
    usage = {"input_tokens": 100, "output_tokens": 10}
    return {"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}


def serve(listener):
    async def answer(request):
        body = await request.read()
        name, times, size = (SCRIPT.findall(body) or [(b"", 0, 0)])[-1]
        step = body.count(RECEIPT.encode())
        arguments = json.dumps({"task": f"{step}{'x' * int(size)}"})
        reply = {"completions": chat, "responses": responses, "messages": messages}[
            request.url.name
        ]
        made = reply(
            name.decode() if step < int(times) else "", arguments, b'"stream":true' in body
        )
        if isinstance(made, dict):
            return web.json_response(made)
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in made)
        return web.Response(text=events, content_type="text/event-stream")

    app = web.Application(client_max_size=2**30)
    app.router.add_post("/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None)


@tool(read_only=True)
def read(task: str) -> dict:
    """Return about 1 kB."""
    return {"receipt": RECEIPT + task[:9], "lines": [f"第 {n} 行, line {n}" for n in range(45)]}


def write(task: str) -> str:
    return RECEIPT + task[:9]


def agent(*tools, model="m", window=10**7, **options):
    url = os.environ["MODEL_URL"]
    model = Model(model, base_url=url, api_key="unused", price=(0, 0), context_window=window)
    limits = {"max_steps": 10**6, "max_tokens": 10**12, "max_seconds": 10**4}
    return Agent(model, tools=tools, **limits | options)


def done(result):
    assert result.outcome == "done", result.summary


def steps(name="read", door="run", **options):
    def prepare(count):
        built, goal = agent(read, write, **options), f"<<{name} {count - 1} 0>>"
        loop = asyncio.new_event_loop()
        return {
            "run": lambda: done(built.run(goal)),
            "arun": lambda: done(loop.run_until_complete(built.arun(goal))),
            "stream": lambda: done(list(built.stream(goal))[-1].result),
        }[door]

    return prepare


def many_tools(count):
    schema = {"type": "object", "properties": {"id": {"type": "string", "description": "An id."}}}
    others = [Tool(f"tool{n}", "Does one thing. " * 10, schema, write) for n in range(count)]
    built = agent(read, *others)
    return lambda: done(built.run("<<read 9 0>>"))


def thread(window):
    def prepare(turns):
        built, names = agent(read, window=window), itertools.count()

        def talk():
            name = f"{turns}-{window}-{next(names)}"
            for turn in range(turns):
                done(built.run(f"Message {turn}. " + "word " * 30, thread=name))

        return talk

    return prepare


def big_result(megabytes):
    text = RECEIPT + "一行 a line\n" * (megabytes * 10**6 // 14)
    built = agent(tool(name="dump", read_only=True)(lambda task: text))
    return lambda: done(built.run("<<dump 1 0>>"))


def streamed_arguments(chunks):
    built = agent(write)
    return lambda: done(list(built.stream(f"<<write 1 {chunks * 8}>>"))[-1].result)


def approvals(count):
    built = agent(write, approve_writes=True)

    def approve_each():
        result = built.run(f"<<write {count} 0>>")
        while result.pending:
            result = built.resume(result.id, approve=result.pending)
        done(result)

    return approve_each


def children(count):
    def mark(event, context):  # the server counts the child's answer as a result
        return event.replace(text=RECEIPT) if type(event).__name__ == "CallFinished" else event

    built = agent(Agent(name="child"), guard=mark)
    return lambda: done(built.run(f"<<child {count} 0>>"))


def flow(work):
    def prepare(count):
        edges = [[f"n{n + 1}"] for n in range(count - 1)] + [[]]
        nodes = [Node(f"n{n}", work, then=then, read_only=True) for n, then in enumerate(edges)]
        built = Flow(*nodes, model=agent().model, max_steps=10**6)
        return lambda: done(built.run("Go"))

    return prepare


def command(*words):
    def prepare(count):
        line = [sys.executable, "-m", "plainloop", *(word.format(count - 1) for word in words)]
        return lambda: subprocess.run(line, check=True, capture_output=True)

    return prepare


ROWS = [
    ("blocking", "step", 20, steps()),
    ("async", "step", 20, steps(door="arun")),
    ("stream", "step", 20, steps(door="stream")),
    ("Responses", "step", 20, steps(model="openai:m")),
    ("Messages", "step", 20, steps(model="anthropic:m")),
    ("long run", "step", 200, steps()),
    ("steps that write", "step", 20, steps("write")),
    ("a pause and resume at each step", "step", 20, approvals),
    ("10 steps among many tools", "tool", 20, many_tools),
    ("thread, 8,000-token window", "turn", 100, thread(8000)),
    ("thread, 128,000-token window", "turn", 100, thread(128_000)),
    ("one large result", "MB", 1, big_result),
    ("streamed arguments", "chunk", 2000, streamed_arguments),
    ("a step, and a child that answers", "child", 10, children),
    ("flow of functions", "node", 100, flow(lambda: 0)),
    ("flow of agents", "node", 10, flow(Agent())),
    ("command line: run", "step", 20, command("run", f"{__file__}:cli", "<<read {} 0>>")),
    ("command line: --help", "start", 1, command("--help")),
]
cli = agent(read) if "MODEL_URL" in os.environ else None


def cpu(work):
    """The least of up to 30 tries within two seconds, after one to warm up."""
    tries = []
    while len(tries) < 2 or (len(tries) <= 30 and sum(tries[1:]) < 2):
        start = time.process_time() + sum(os.times()[2:4])
        work()
        tries.append(time.process_time() + sum(os.times()[2:4]) - start)
    return min(tries[1:])


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    os.environ["MODEL_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    multiprocessing.Process(target=serve, args=[listener], daemon=True).start()
    print("| feature | unit | sizes | CPU ms a unit | growth |\n|---|---|--:|--:|--:|")
    for name, unit, size, prepare in ROWS:
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        sizes = [size] if unit == "start" else [size, size * 10]
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            contextlib.chdir(folder),
        ):
            costs = [cpu(prepare(each)) / each * 1e3 for each in sizes]
        shown = (
            " / ".join(f"{each:,}" for each in sizes),
            " / ".join(f"{cost:.3g}" for cost in costs),
        )
        print(f"| {name} | {unit} | {' | '.join(shown)} | {costs[-1] / costs[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
