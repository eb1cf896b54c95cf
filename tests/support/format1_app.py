"""The app behind format1_sqlite.sql and format1_postgres.sql, and the script that made them.

Run it with plainloop 0.1.0 first on the path, and with pg_dump on PATH:

    PYTHONPATH=RELEASE/src python format1_app.py EMPTY_POSTGRES_URL

It uses only what that release had, so the tests can go on with the same app.
"""

import asyncio
import contextlib
import functools
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plainloop import Agent, Flow, Instructions, Memory, Node, tool
from plainloop.testing import ScriptedModel, call

HERE = Path(__file__).resolve().parent
MADE_WITH = (3, 11)  # the Python that wrote the dumps
PAID = []  # by this process
TROUBLES = []  # what the next payments meet, once they have taken effect


class Payment:
    """Pay for an order."""

    # A class has no bytecode, so as a tool it has the same definition on every Python.
    def __new__(cls, order: str):
        PAID.append(order)
        if TROUBLES:
            TROUBLES.pop(0)()
        return f"paid {order}"


def send_receipt(order: str) -> str:
    """Send a receipt."""
    return f"sent {order}"


def read(page: int) -> str:
    """Read a page."""
    return f"page {page}: " + "word " * 150


def payment(name, **marks):
    return tool(Payment, name=name, **marks)


def shop(store, *script, window=None, **options):
    refund = payment("refund", requires_approval=True)
    brief = Instructions.only("Help.")
    clerk = Agent(name="clerk", instructions=brief, tools=[refund, payment("pay")])
    tools = [refund, payment("pay"), payment("wire", timeout=2), clerk]
    tools += [tool(send_receipt, requires_approval=True), tool(read, read_only=True)]
    model = ScriptedModel(script, context_window=window)
    return Agent(model, name="shop", instructions=brief, tools=tools, store=store, **options)


def flow(store, *script):
    refund = Node("refund", payment("refund", requires_approval=True), then="thank")
    thank = Node("thank", lambda refund: f"Thanks: {refund}", read_only=True)
    return Flow(refund, thank, name="flow", model=ScriptedModel(script), store=store)


def fill(store):
    """Make the runs. Each has a user who is named after what it shows."""

    def run(user, *script, goal="Go.", **options):
        with shop(store, *script, **options) as agent:
            return agent.run(goal, user=user, thread="t")

    hang = functools.partial(time.sleep, 5)
    run("talk", call("pay", order="A"), "Paid.", goal="我叫小明。")
    run("talk", call("clerk", task="Greet."), "Hello.", "The clerk says hello.")
    with Memory(store) as memory:
        memory.remember(["Likes tea.", "对花生过敏。"], user="talk")

    steps = call("write_plan", steps=["Refund B"])
    run("plan", steps, call("refund", order="B"), plan=True)
    pages = iter(range(14))

    def read_on(request):
        if not request.tools:
            return "Some pages were read."
        page = next(pages, None)
        return "Read." if page is None else call("read", page=page)

    run("compacted", *[read_on] * 30, window=1500, max_steps=30)

    run("approval", call("refund", order="C"))
    run("plain function", call("send_receipt", order="C"))
    run("sub-agent", call("clerk", task="Refund D."), call("refund", order="D"))
    run("withdrawn", call("refund", order="E"))
    run("withdrawn", "As you wish.", goal="Never mind.")
    with flow(store, '{"order": "F"}') as graph:
        graph.run("Refund F.", user="flow")

    TROUBLES[:] = [hang, hang]
    run("timed out", call("wire", order="G"))
    run("superseded", call("wire", order="H"))
    run("superseded", "Hello.", goal="Hello?")

    TROUBLES[:] = [hang]
    with shop(store, call("pay", order="I")) as agent, contextlib.suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(agent.arun("Go.", user="cancelled", thread="t"), 1))
    for user in ("crashed", "crashed in a sub-agent"):
        subprocess.run([sys.executable, __file__, store, user], check=False)

    with shop(store, call("read", page=1)) as agent:
        agent.run("Go.", user="escalated", thread="t", max_steps=1)
        agent.submit("Pay L.", user="submitted", thread="t")


def crash(store, user):
    TROUBLES.append(lambda: os._exit(9))
    script = [call("pay", order="J")]
    if user != "crashed":
        script = [call("clerk", task="Pay K."), call("pay", order="K")]
    shop(store, *script).run("Go.", user=user, thread="t")


def dump_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        fill(path := os.path.join(folder, "store.db"))
        with contextlib.closing(sqlite3.connect(path)) as db:
            lines = list(db.iterdump())
            for name in ("application_id", "user_version"):
                lines.append(f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};")
    return lines


def dump_postgres(url):
    fill(url)
    command = ["pg_dump", "--no-owner", "--no-privileges", "--no-comments", "--inserts", url]
    lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    # Without the comments and settings that tie it to one version of the server.
    return [line for line in lines if line and not line.startswith(("--", "SET ", "\\"))]


if __name__ == "__main__":
    if len(sys.argv) > 2:
        crash(*sys.argv[1:])
    for kind, dump in {"sqlite": dump_sqlite(), "postgres": dump_postgres(sys.argv[1])}.items():
        (HERE / f"format1_{kind}.sql").write_text("\n".join(dump) + "\n", encoding="utf-8")
