"""Measures workers on PostgreSQL: steps a second, a step's cost, and the time to take over.

    python benchmarks/fleet.py [--workers 1 2 4] [--runs 1000]

It starts a throwaway server (`initdb` must be on PATH) with fsync on, and a
scripted Chat Completions server. A run has ten steps, nine of which call a tool that returns 1 kB.
Linux only, since it reads CPU times from /proc.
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
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from plainloop.events import Resumed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from postgres import PostgresServer, free_port

APP = '''
import os, time
from plainloop import Agent, Context, Model, tool

@tool(read_only=True)
def read(step: int) -> str:
    """Look up an order."""
    return os.urandom(500).hex()

def write(step: int, context: Context) -> str:
    """Refund an order."""
    time.sleep(0.1)
    with open(os.path.join(os.path.dirname(__file__), "writes"), "a", encoding="utf-8") as ledger:
        ledger.write(f"{context.run_id} {step}\\n")
    time.sleep(0.1)
    return "refunded"

model = Model("scripted", base_url=os.environ["MODEL_URL"], price=(1, 4))
agent = Agent(model, tools=[read, write])
'''
COUNTERS = """
    SELECT pg_current_wal_lsn() - '0/0', pg_snapshot_xmax(pg_current_snapshot()),
    sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables
"""
SIZE = """
    SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables
    WHERE relname NOT LIKE '%pgqueuer%'
"""


def serve_model(port, delay):
    """The goal is the script: the names of the tools to call, in order."""

    async def complete(request):
        body = await request.read()
        step = body.count(b'"tool_call_id"')
        names = body.partition(b"<<")[2].partition(b">>")[0].decode().split()[step:]
        message = {"role": "assistant", "content": None if names else "Done."}
        if names:
            function = {"name": names[0], "arguments": json.dumps({"step": step})}
            message["tool_calls"] = [{"id": f"c{step}", "type": "function", "function": function}]
        choice = {"message": message, "finish_reason": "tool_calls" if names else "stop"}
        await asyncio.sleep(delay * random.uniform(0.5, 1.5))
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return web.json_response({"choices": [choice], "usage": usage})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=1024)


class Fleet:
    def __init__(self, server, model_url):
        self.server, self.url = server, server.new_database()
        os.environ |= {"PLAINLOOP_STORE": self.url, "MODEL_URL": model_url}
        self.agent, self.workers = runpy.run_path(server.folder / "app.py")["agent"], []

    def submit(self, count, script, thread=lambda number: None):
        return [self.agent.submit(f"<<{script}>>", thread=thread(n)) for n in range(count)]

    def start_worker(self):
        command = [sys.executable, "-m", "plainloop", "worker", "app.py"]
        with (self.server.folder / "workers.log").open("ab") as log:
            worker = subprocess.Popen(command, cwd=self.server.folder, stderr=log)
        self.workers.append(worker)
        return worker

    def sql(self, statement):
        return self.server.sql(statement, self.url)


@contextlib.contextmanager
def new_fleet(model_delay=0):
    if not (initdb := shutil.which("initdb")):
        sys.exit("PostgreSQL's initdb is not on PATH: see tests/support/postgres.py.")
    with contextlib.ExitStack() as stack:
        server, port = PostgresServer(Path(initdb).resolve().parent), free_port()
        stack.callback(shutil.rmtree, server.folder)
        with (server.folder / "data" / "postgresql.conf").open("a", encoding="utf-8") as settings:
            settings.write("fsync = on\n")
        (server.folder / "app.py").write_text(APP, "utf-8")
        model = multiprocessing.get_context("spawn").Process(
            target=serve_model, args=[port, model_delay]
        )
        model.start()
        stack.callback(model.kill)
        stack.callback(server.stop, "immediate")
        server.start()
        fleet = Fleet(server, f"http://127.0.0.1:{port}/v1")
        stack.callback(lambda: [(worker.kill(), worker.wait()) for worker in fleet.workers])
        yield fleet


def cpu_seconds(pid):
    """Of a process and its children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            seconds += cpu_seconds(child)
    return seconds


def measure(fleet, workers, runs):
    def wait():
        while fleet.agent.runs(outcome="running", limit=1):
            time.sleep(0.1)

    def counters():
        cpu = sum(cpu_seconds(worker.pid) for worker in fleet.workers), cpu_seconds(postmaster)
        return [*cpu, *map(int, fleet.sql(COUNTERS).split("|")), int(fleet.sql(SIZE))]

    postmaster = (fleet.server.folder / "data" / "postmaster.pid").read_text().split()[0]
    for _ in range(workers):
        fleet.start_worker()
    while (log := fleet.server.folder / "workers.log").read_text().count("Ready") < workers:
        time.sleep(0.1)
    fleet.submit(50 * workers, "read")
    wait()
    time.sleep(11)  # the server's counts of rows lag by up to ten seconds
    before = counters()
    load, began = os.getloadavg()[0], time.monotonic()
    with ThreadPoolExecutor(16) as submitters:
        ids = list(submitters.map(lambda _: fleet.submit(1, "read " * 9)[0], range(runs)))
    wait()
    seconds, steps = time.monotonic() - began, 10 * runs
    cpu = counters()[:2]
    time.sleep(11)
    each = [(a - b) / steps for a, b in zip([*cpu, *counters()[2:]], before, strict=True)]
    done = {record.id for record in fleet.agent.runs(outcome="done") if record.steps == 10}
    assert done == set(ids), log.read_text()
    print(
        f"{workers:7} {steps / seconds:8.0f} {each[0] * 1e3:10.2f} {each[1] * 1e3:10.2f} "
        f"{each[3]:8.2f} {each[4]:6.2f} {each[2]:10.0f} {each[5]:12.0f} {load:5.1f}",
        flush=True,
    )


def measure_takeover(fleet, fault):
    victim, [run_id] = fleet.start_worker(), fleet.submit(1, "")
    while len(fleet.agent.events(run_id)) == 1:
        time.sleep(0.05)
    fleet.start_worker()
    time.sleep(5)
    victim.send_signal(fault)
    began = time.monotonic()
    while not any(isinstance(event, Resumed) for event in fleet.agent.events(run_id)):
        time.sleep(0.05)
    print(f"takeover after {fault.name}: {time.monotonic() - began:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--runs", type=int, default=1000)
    args = parser.parse_args()
    print("workers  steps/s  worker ms  server ms  commits   rows  WAL bytes  table bytes  load")
    for workers in args.workers:
        with new_fleet() as fleet:
            measure(fleet, workers, args.runs)
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        with new_fleet(model_delay=60) as fleet:
            measure_takeover(fleet, fault)


if __name__ == "__main__":
    main()
