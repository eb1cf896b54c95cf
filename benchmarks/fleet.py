"""Measures workers: steps a second, takeovers, a chat's first text, and fifty behind a pooler.

    python benchmarks/fleet.py steps [--workers 1 2 4] [--runs 1000] [--pooler]
    python benchmarks/fleet.py takeover [--pooler]
    python benchmarks/fleet.py chat
    python benchmarks/fleet.py fifty

It starts a throwaway PostgreSQL (`initdb` must be on PATH) with fsync on, PgBouncer where it is
needed, and a scripted Chat Completions server. Linux only, since it reads CPU times from /proc.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from plainloop.events import Resumed, TextDelta

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from postgres import Pooler, PostgresServer, free_port

STORES = ("SQLite", "PostgreSQL", "PgBouncer")

APP = '''
import os, time
from datetime import UTC, datetime, timedelta
from plainloop import Agent, Context, Model, Wait, tool

@tool(read_only=True)
def read(step: int) -> str:
    """Look up an order."""
    return os.urandom(500).hex()

def write(step: int, context: Context) -> str:
    """Refund an order."""
    time.sleep(0.1)
    with open(os.path.join(os.path.dirname(__file__), "writes"), "a", encoding="utf-8") as ledger:
        ledger.write(f"{context.metadata.get('name')} {step}\\n")
    time.sleep(0.1)
    return "refunded"

@tool(read_only=True)
def sleep(step: int, context: Context) -> Wait:
    """Wait for a time."""
    return Wait(until=datetime.now(UTC) + timedelta(seconds=context.metadata.get("sleep", 1)))

@tool(read_only=True)
def wait(step: int, context: Context) -> Wait:
    """Wait for a delivery."""
    return Wait(context.run_id, timeout=timedelta(days=2))

tools = [read, write, sleep, wait, tool(write, name="ask", requires_approval=True)]
model = Model("scripted", base_url=os.environ["MODEL_URL"], price=(1, 4))
agent = Agent(model, tools=tools)
'''
COUNTERS = """
    SELECT pg_current_wal_lsn() - '0/0', pg_snapshot_xmax(pg_current_snapshot()),
    sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables
"""
SIZE = """
    SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables
    WHERE relname NOT LIKE '%pgqueuer%'
"""
CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def next_message(body):
    """Follow the goal, which names the tools to call. A call that did not run is made again."""
    names = body["messages"][0]["content"].partition("<<")[2].partition(">>")[0].split()
    results = [each["content"] for each in body["messages"] if each["role"] == "tool"]
    step = sum("did not run" not in result for result in results)
    if step >= len(names):
        return {"role": "assistant", "content": "Done."}
    arguments = {"step": step}
    if names[step] == "run_code":
        arguments = {"code": f"for n in (100, 200):\n    await write(step=n + {step})"}
    function = {"name": names[step], "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"c{len(results)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def serve_model(port, delay, writing_seconds):
    async def complete(request):
        body = await request.json()
        body["messages"] = [each for each in body["messages"] if each["role"] != "system"]
        message = next_message(body)
        finish = "stop" if message["content"] else "tool_calls"
        await asyncio.sleep(delay * (1 if writing_seconds else random.uniform(0.5, 1.5)))
        if not body.get("stream"):
            choice = {"message": message, "finish_reason": finish}
            return web.json_response({"choices": [choice], "usage": USAGE})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        last = {"choices": [{"delta": {}, "finish_reason": finish}], "usage": USAGE}
        with contextlib.suppress(ConnectionError):  # its worker was killed
            await response.prepare(request)
            await response.write(as_event({"choices": [{"delta": message}]}))
            await asyncio.sleep(writing_seconds)
            await response.write(as_event(last) + b"data: [DONE]\n\n")
        return response

    def as_event(payload):
        return f"data: {json.dumps(payload)}\n\n".encode()

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=1024)


class Fleet:
    """An app, its store and its workers. `server` is None on SQLite."""

    def __init__(self, folder, server, url, model_url):
        self.folder, self.server, self.url = folder, server, url
        self.log = folder / "workers.log"
        self.log.touch()
        os.environ |= {"PLAINLOOP_STORE": url, "MODEL_URL": model_url}
        self.agent = runpy.run_path(folder / "app.py")["agent"]
        self.workers = []

    def submit(self, script, **options):
        return self.agent.submit(f"<<{script}>>", **options)

    def start_worker(self, *options):
        command = [sys.executable, "-m", "plainloop", "worker", "app.py", *options]
        with self.log.open("ab") as log:
            self.workers.append(subprocess.Popen(command, cwd=self.folder, stderr=log))
        return self.workers[-1]

    def wait_until_ready(self):
        while self.log.read_text("utf-8").count("Ready") < len(self.workers):
            assert self.workers[-1].poll() is None, self.log.read_text("utf-8")
            time.sleep(0.1)

    def wait_until_idle(self):
        while self.agent.runs(outcome="running", limit=1):
            time.sleep(0.1)

    def sql(self, statement):
        return self.server.sql(statement, self.server.url(self.url.rpartition("/")[2]))

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.agent.close()


@contextlib.contextmanager
def new_fleet(store="PostgreSQL", *, app=APP, model_delay=0, writing_seconds=0):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "app.py").write_text(app, "utf-8")
        port = free_port()
        model = multiprocessing.get_context("spawn").Process(
            target=serve_model, args=[port, model_delay, writing_seconds]
        )
        model.start()
        stack.callback(model.kill)
        server, url = None, str(folder / "store.db")
        if store != "SQLite":
            server = start_postgres(stack)
            url = server.new_database()
        if store == "PgBouncer":
            url = stack.enter_context(contextlib.closing(Pooler(server))).url_for(url)
        fleet = Fleet(folder, server, url, f"http://127.0.0.1:{port}/v1")
        yield stack.enter_context(contextlib.closing(fleet))


def start_postgres(stack):
    if not (initdb := shutil.which("initdb")):
        sys.exit("PostgreSQL's initdb is not on PATH: see tests/support/postgres.py.")
    server = PostgresServer(Path(initdb).resolve().parent, max_connections=100)
    stack.callback(shutil.rmtree, server.folder)
    with (server.folder / "data" / "postgresql.conf").open("a", encoding="utf-8") as settings:
        settings.write("fsync = on\n")
    stack.callback(server.stop, "immediate")
    server.start()
    return server


def cpu_seconds(pid):
    """Add up the CPU time of a process and its children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            seconds += cpu_seconds(child)
    return seconds


def measure_steps(fleet, workers, runs):
    """Time runs of ten steps, nine of which call a tool that returns 1 kB."""

    def counters():
        cpu = sum(cpu_seconds(worker.pid) for worker in fleet.workers), cpu_seconds(postmaster)
        return [*cpu, *map(int, fleet.sql(COUNTERS).split("|")), int(fleet.sql(SIZE))]

    postmaster = (fleet.server.folder / "data" / "postmaster.pid").read_text().split()[0]
    for _ in range(workers):
        fleet.start_worker()
    fleet.wait_until_ready()
    for _ in range(50 * workers):
        fleet.submit("read")
    fleet.wait_until_idle()
    time.sleep(11)  # the server's counts of rows lag by up to ten seconds
    before = counters()
    load, began = os.getloadavg()[0], time.monotonic()
    with ThreadPoolExecutor(16) as submitters:
        ids = list(submitters.map(fleet.submit, ["read " * 9] * runs))
    fleet.wait_until_idle()
    seconds, steps = time.monotonic() - began, 10 * runs
    cpu = counters()[:2]
    time.sleep(11)
    each = [(a - b) / steps for a, b in zip([*cpu, *counters()[2:]], before, strict=True)]
    done = {record.id for record in fleet.agent.runs(outcome="done") if record.steps == 10}
    assert done == set(ids), fleet.log.read_text("utf-8")
    print(
        f"{workers:7} {steps / seconds:8.0f} {each[0] * 1e3:10.2f} {each[1] * 1e3:10.2f} "
        f"{each[3]:8.2f} {each[4]:6.2f} {each[2]:10.0f} {each[5]:12.0f} {load:5.1f}",
        flush=True,
    )


def measure_takeover(fleet, fault):
    victim, run_id = fleet.start_worker(), fleet.submit("")
    while len(fleet.agent.events(run_id)) == 1:
        time.sleep(0.05)
    fleet.start_worker()
    fleet.wait_until_ready()
    victim.send_signal(fault)
    began = time.monotonic()
    while not any(isinstance(e, Resumed) and e.crashes for e in fleet.agent.events(run_id)):
        time.sleep(0.05)
    print(f"takeover after {fault.name}: {time.monotonic() - began:.1f} s", flush=True)


def measure_chat(fleet, store, turns=20):
    """Time the first text of a thread's turns, done here and done by a worker."""

    def first_text(begin):
        time.sleep(random.uniform(0, 0.1))
        began = time.monotonic()
        times = [time.monotonic() for event in begin() if isinstance(event, TextDelta)]
        return (times[0] - began) * 1e3

    fleet.start_worker()
    fleet.wait_until_ready()
    agent, here, there = fleet.agent, [], []
    for _ in range(turns + 1):
        here.append(first_text(lambda: agent.stream("Hi", thread="here")))
        there.append(first_text(lambda: agent.follow(agent.submit("Hi", thread="there"))))
    here, there = statistics.median(here[1:]), statistics.median(there[1:])
    print(f"{store:10} {here:8.0f} {there:12.0f} {there - here:9.0f} {os.getloadavg()[0]:5.1f}")


def measure_fifty(fleet, runs):
    for _ in range(50):
        fleet.start_worker("--concurrency", "10")
        if len(fleet.workers) % 5 == 0:
            fleet.wait_until_ready()
    most = 0
    with ThreadPoolExecutor(16) as submitters:
        ids = submitters.map(fleet.submit, ["read write"] * runs)
        while len(fleet.agent.runs(outcome="done")) < runs:
            most = max(most, int(fleet.sql(CONNECTIONS)))
            assert not fleet.agent.runs(outcome="escalated"), fleet.log.read_text("utf-8")
            time.sleep(0.5)
    events = [event for run_id in ids for event in fleet.agent.events(run_id)]
    takeovers = sum(isinstance(event, Resumed) and event.crashes > 0 for event in events)
    print(f"50 workers did {runs} runs on at most {most} connections, with {takeovers} takeovers")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["steps", "takeover", "chat", "fifty"])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--pooler", action="store_true")
    args = parser.parse_args()
    store = "PgBouncer" if args.pooler else "PostgreSQL"
    if args.what == "steps":
        print("workers  steps/s  worker ms  server ms  commits   rows  WAL bytes  table bytes load")
        for workers in args.workers:
            with new_fleet(store) as fleet:
                measure_steps(fleet, workers, args.runs)
    elif args.what == "takeover":
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            with new_fleet(store, model_delay=60) as fleet:
                measure_takeover(fleet, fault)
    elif args.what == "chat":
        print("store       here ms  a worker ms  later by  load")
        for store in STORES:
            with new_fleet(store, model_delay=0.2, writing_seconds=0.2) as fleet:
                measure_chat(fleet, store)
    else:
        with new_fleet("PgBouncer", model_delay=1) as fleet:
            measure_fifty(fleet, args.runs)


if __name__ == "__main__":
    main()
