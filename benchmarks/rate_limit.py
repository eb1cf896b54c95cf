"""Starts many runs at once on a provider that allows only so many requests a second.

    python benchmarks/rate_limit.py [--runs 400] [--rate 25]

A run makes one request. The provider is a stand-in on loopback, which counts in each of three usual
ways. The least possible time is that of a client that knows the limit.
"""

import argparse
import asyncio
import os
import time

from aiohttp import web

from plainloop import Agent, Model

REPLY_SECONDS = 0.2
REPLY = {
    "choices": [{"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 100, "completion_tokens": 10},
}


def token_bucket(accepted, rate, now):
    tokens, last = rate, 0
    for at in accepted:
        tokens, last = min(rate, tokens + (at - last) * rate) - 1, at
    return tokens + (now - last) * rate >= 1


def fixed_window(accepted, rate, now):
    return len(accepted) < rate or accepted[-rate] < now // 1


def sliding_window(accepted, rate, now):
    return len(accepted) < rate or accepted[-rate] <= now - 1


async def measure(allows, headers, runs, rate):
    arrivals, accepted = [], []

    async def complete(request):
        arrivals.append(time.monotonic())
        if not allows(accepted, rate, now := arrivals[-1] - arrivals[0]):
            refusal = {"error": {"message": "Rate limit reached."}}
            return web.json_response(refusal, status=429, headers=headers)
        accepted.append(now)
        await asyncio.sleep(REPLY_SECONDS)
        return web.json_response(REPLY)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    server = web.AppRunner(app, access_log=None)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0, backlog=4096).start()
    model = Model("m", base_url=f"http://127.0.0.1:{server.addresses[0][1]}/v1", price=(1, 4))
    async with Agent(model, store=":memory:") as agent:
        began = time.monotonic()
        results = await asyncio.gather(*(agent.arun(f"Hello {n}") for n in range(runs)))
        seconds = time.monotonic() - began
    await server.cleanup()

    done = sum(result.outcome == "done" for result in results)
    least = (runs - rate) / rate + REPLY_SECONDS
    print(
        f"{allows.__name__:15} {headers.get('Retry-After', 'none'):>11} {done:5} {seconds:8.1f} "
        f"{seconds / least:12.2f} {len(arrivals) / runs:15.2f} {os.getloadavg()[0]:5.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--rate", type=int, default=25)
    args = parser.parse_args()
    print("limit           Retry-After  done  seconds  times least  requests a run  load")
    for allows in (token_bucket, fixed_window, sliding_window):
        for headers in ({}, {"Retry-After": "1"}):
            asyncio.run(measure(allows, headers, args.runs, args.rate))


if __name__ == "__main__":
    main()
