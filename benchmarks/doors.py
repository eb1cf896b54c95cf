"""The ways to reach an agent. Each gives a function that does one run, approving what waits."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys

PLAINLOOP = [sys.executable, "-m", "plainloop"]


def to_the_end(run, resume):
    def go(goal, **options):
        result = run(goal, **options)
        while result.pending:
            result = resume(result.id, approve=result.pending)
        assert result.outcome == "done", result.summary

    return go


@contextlib.contextmanager
def started(*command):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*PLAINLOOP, *command], **output) as process:
        try:
            yield process.stdout.readline()  # it says that it is ready
        finally:
            process.terminate()


@contextlib.contextmanager
def blocking(agent, app):
    yield to_the_end(agent.run, agent.resume)


@contextlib.contextmanager
def asynchronous(agent, app):
    def awaited(method):
        return lambda *args, **options: loop.run_until_complete(method(*args, **options))

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        yield to_the_end(awaited(agent.arun), awaited(agent.aresume))


@contextlib.contextmanager
def stream(agent, app):
    def read(method):
        return lambda *args, **options: list(method(*args, **options))[-1].result

    yield to_the_end(read(agent.stream), read(agent.stream_resume))


@contextlib.contextmanager
def worker(agent, app):
    def run(goal, **options):
        return agent.result(agent.submit(goal, **options), wait=600)

    with started("worker", app):
        yield to_the_end(run, agent.resume)


@contextlib.contextmanager
def served(app):
    def post(path, **body):
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {token}"})
        return connection.getresponse().read()

    token = os.environ["PLAINLOOP_TOKEN"] = os.urandom(16).hex()
    with started("serve", app, "--port", "0") as greeting:
        connection = http.client.HTTPConnection(re.search(r"//([^/]+)", greeting)[1])
        with contextlib.closing(connection):
            yield post


@contextlib.contextmanager
def over_http(agent, app):
    def go(goal, **options):
        result = json.loads(post("/api/runs", goal=goal, wait=True, **options))
        while result["pending"]:
            path, call = f"/api/runs/{result['id']}/approve", result["pending"][0]["id"]
            result = json.loads(post(path, call=call, wait=True))
        assert result["outcome"] == "done", result

    with served(app) as post:
        yield go


@contextlib.contextmanager
def openai_stream(agent, app):
    def go(goal, **options):
        body = {"model": agent.name, "messages": [{"role": "user", "content": goal}]}
        assert b'"outcome":"done"' in post("/v1/chat/completions", stream=True, **body | options)

    with served(app) as post:
        yield go


@contextlib.contextmanager
def command_line(agent, app):
    def go(goal, **options):
        flags = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([*PLAINLOOP, "run", app, goal, *flags], check=True, capture_output=True)

    yield go


def takes(door, job):
    """OpenAI's format has no threads or approvals, and a command is a process for each approval."""
    if door == "OpenAI stream" and "thread" in job.options:
        return False
    return not (job.agent.approve_writes and door in ("OpenAI stream", "command line"))


DOORS = {
    "blocking": blocking,
    "async": asynchronous,
    "stream": stream,
    "HTTP": over_http,
    "OpenAI stream": openai_stream,
    "worker": worker,
    "command line": command_line,
}
