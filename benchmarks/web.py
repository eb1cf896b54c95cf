"""How fast the viewer and the API are: python benchmarks/web.py

It fills a store, starts `plainloop serve` on this file's agent, and measures from outside.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp

from plainloop import Agent, Reply, Usage, tool
from plainloop.testing import ScriptedModel, call

WORDS = [f"词{n} " for n in range(50)]
PAINTED = "new Promise(r => requestAnimationFrame(() => setTimeout(() => r(performance.now()))))"


class Talker(ScriptedModel):
    """A goal of "steps N" takes N steps. Any other is answered in 50 pieces over 2.5 seconds."""

    async def complete(self, request, on_text):
        goal, usage = request.messages[0].text, Usage(100, 10)
        if goal.startswith("steps"):
            step = len(request.messages) // 2 + 1
            calls = (call("lookup", order=step),) if step < int(goal.split()[1]) else ()
            return Reply("" if calls else "Done.", calls=calls, usage=usage)
        for word in [*WORDS, goal]:
            on_text(word)
            await asyncio.sleep(0.05)
        return Reply("".join(WORDS) + goal, usage=usage)


@tool(read_only=True)
async def lookup(order: int) -> dict:
    """Look up an order."""
    return {"order": order, "status": "shipped", "note": "Left at the front desk. " * 5}


agent = Agent(Talker([], price=(1, 4)), tools=[lookup])


def fill(store, runs, steps):
    """Every run is real. Their dates are then spread over the chart's 30 days, its worst case."""

    async def record():
        async with Agent(agent.model, tools=[lookup], store=store) as filler:
            for n in range(runs):
                goal = f"steps 2 Where is order {n}? It was due on Monday, and has not come."
                short = await filler.arun(goal, user=f"user-{n % 1000}")
            long = await filler.arun(
                f"steps {steps}", max_steps=steps, max_cost_cents=10**9, max_tokens=10**9
            )
            assert long.steps == steps
            return short.id, long.id, (await filler.aevents(long.id))[-3].seq

    found = asyncio.run(record())
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE runs SET started = started - (?1 - number) * 2500000.0 / ?1", [runs + 1])
    return found


async def measure(url, token, paths, streams):
    async def stream(n):
        messages = [{"role": "user", "content": str(n)}]
        body = {"model": "agent", "messages": messages, "stream": True}
        async with session.post("/v1/chat/completions", json=body) as response:
            chunks = map(json.loads, re.findall(r"^data: ({.*)", await response.text(), re.M))
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        return text == "".join(WORDS) + str(n)

    async def read(path):
        async with session.get(path) as response:
            return await response.text()

    async def delays_during(path):
        rendering, delays = asyncio.ensure_future(read(path)), []
        while not rendering.done():
            start = time.perf_counter()
            await read("/api/runs?limit=1")
            delays.append(time.perf_counter() - start)
        return delays

    headers, connector = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        url, headers=headers, connector=connector, raise_for_status=True
    ) as session:
        start = time.perf_counter()
        while 'id="incomplete"' in await read("/?search=nothing"):
            pass  # each search waits for the index
        print(f"indexed in {time.perf_counter() - start:.1f} s")
        for name, path in paths.items():
            times = []
            for _ in range(11):
                start = time.perf_counter()
                await read(path)
                times.append(time.perf_counter() - start)
            report(name, times)
        report("the API, during the long run", await delays_during(paths["long run"]))
        start = time.perf_counter()
        whole = sum(await asyncio.gather(*map(stream, range(streams))))
        print(f"{whole} of {streams} streams whole, in {time.perf_counter() - start:.1f} s")


def open_in_chromium(link):
    from playwright.sync_api import sync_playwright

    flags = [f"--disable-{name}" for name in ("background-networking", "component-update", "gpu")]
    with sync_playwright() as driver:
        page = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page()
        times = []
        for _ in range(5):
            page.goto("about:blank")
            page.goto(link)
            times.append(page.evaluate(PAINTED) / 1000)
        report("long run, loaded and painted", times)


def report(name, times):
    print(
        f"{name:32} median {statistics.median(times) * 1e3:6.1f} ms, worst {max(times) * 1e3:6.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("runs", 100_000), ("steps", 1000), ("streams", 500)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store.db")
        short, long, seq = fill(store, args.runs, args.steps)
        paths = {
            "list": "/",
            "search that finds nothing": "/?search=nothing",
            "search that finds one run": "/?search=order+7?",
            "search that finds every run": "/?search=front+desk",
            "search for two letters": "/?search=zq",
            "filter that finds nothing": "/?agent=other&outcome=done",
            "one user's runs": "/?user=user-7",
            "chart": "/chart",
            "inbox": "/inbox",
            "a run": f"/runs/{short}",
            "long run": f"/runs/{long}",
            "context of its last step": f"/runs/{long}/{seq}",
        }
        serve = [sys.executable, "-m", "plainloop", "serve", __file__, "--store", store]
        serve += ["--port", "0", "--max-runs", str(args.streams)]
        token = os.environ["PLAINLOOP_TOKEN"] = os.urandom(16).hex()
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http://[^/]+", server.stdout.readline())[0]
                asyncio.run(measure(url, token, paths, args.streams))
                if shutil.which("chromium"):
                    open_in_chromium(f"{url}/runs/{long}?token={token}")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
