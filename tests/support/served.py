"""The web app on a loopback port, in a thread or as the command, and a client for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time

import httpx
import pytest
import uvicorn

from plainloop.web import App
from plainloop.web.server import listen

TOKEN, CHAT_TOKEN = "the-staff-token", "the-chat-token"


class Client(httpx.Client):
    def __init__(self, url, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)
        self.url = url

    def using(self, token):
        return Client(self.url, token)

    def start(self, goal="Refund order A.", **body):
        response = self.post("/api/runs", json={"goal": goal, "wait": True} | body)
        assert response.is_success, response.text
        return response.json()

    def act(self, run, action, **body):
        return self.post(f"/api/runs/{run['id']}/{action}", json=body)

    def follow(self, run, **headers):
        with self.stream("GET", f"/api/runs/{run['id']}/events", headers=headers) as response:
            yield from events_of(response)


def events_of(response):
    """Each server-sent event's data, with its id as "sse_id"."""
    event_id = None
    for line in response.iter_lines():
        if line.startswith("id: "):
            event_id = line[4:]
        elif line.startswith("data: "):
            yield json.loads(line[6:]) | {"sse_id": event_id}


def until(condition):
    give_up = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def on_a_port(app):
    with listen("127.0.0.1", 0) as listener:
        config = uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=1)
        server, port = uvicorn.Server(config), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        until(lambda: server.started)
        try:
            with Client(f"http://127.0.0.1:{port}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(agent, **options):
            options = {"token": TOKEN, "chat_token": CHAT_TOKEN} | options
            return stack.enter_context(on_a_port(App(stack.enter_context(agent), **options)))

        yield start


@contextlib.contextmanager
def command(*arguments, **environment):
    """The process, and a client with the token from its link or from PLAINLOOP_TOKEN."""
    with subprocess.Popen(
        [sys.executable, "-m", "plainloop", *arguments, "--port", "0"],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            url, token = re.search(
                r"(http://\S+)/\?token=(\S+)", process.stdout.readline()
            ).groups()
            with Client(url, environment.get("PLAINLOOP_TOKEN", token)) as client:
                yield process, client
        finally:
            process.kill()
