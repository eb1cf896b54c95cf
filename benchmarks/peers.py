"""plainloop beside other frameworks: the CPU of one step, and the time to start.

    pip install agno openai "pydantic-ai-slim[openai]" openai-agents langchain langchain-openai
    python benchmarks/peers.py [NAME[=PYTHON] ...]

Each runs in a process of its own, against a scripted model on loopback, with one blocking tool that
returns 1 kB. plainloop has its journal on disk and a money ceiling; the others store nothing. Give
NAME=PYTHON for a framework that is installed in another environment.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time

from scripted import RECEIPT, goal, serve

REPEATS = 3
MAX_STEPS = 1000

calls = []


def read(task: str) -> dict:
    """Read a record."""
    calls.append(task)
    return {"receipt": RECEIPT + task, "lines": [f"line {n} of the record" for n in range(42)]}


# Each of these builds an agent, and returns an async function that does one run.


def plainloop(url):
    from plainloop import Agent, Model, tool

    model = Model("m", base_url=url, api_key="unused", price=(1, 4), context_window=10**6)
    limits = {"max_steps": MAX_STEPS, "max_tokens": 10**8, "max_cost_cents": 10**5}
    return Agent(model, tools=[tool(read, read_only=True)], **limits).arun


def agno(url):
    from agno.agent import Agent
    from agno.models.openai.like import OpenAILike

    model = OpenAILike(id="m", base_url=url, api_key="unused")
    return Agent(model=model, tools=[read], telemetry=False).arun


def pydantic_ai(url):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, tools=[read])
    return lambda text: agent.run(text, usage_limits=UsageLimits(request_limit=MAX_STEPS))


def openai_agents(url):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="unused"))
    agent = agents.Agent("agent", model=model, tools=[agents.function_tool(read)])
    return lambda text: agents.Runner.run(agent, text, max_turns=MAX_STEPS)


def langchain(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m", base_url=url, api_key="unused"), [read])
    return lambda text: agent.ainvoke({"messages": [text]}, {"recursion_limit": 2 * MAX_STEPS})


CONTENDERS = {
    each.__name__: each for each in (plainloop, agno, pydantic_ai, openai_agents, langchain)
}


async def cpu_per_step(run, steps, times):
    """Return the CPU milliseconds of a step, having checked that each call was made."""
    began = time.process_time()
    for _ in range(times):
        calls.clear()
        await run(goal("read", steps - 1))
        assert calls == [str(number) for number in range(steps - 1)], calls
    return (time.process_time() - began) / times / steps * 1e3


async def contend(name, url, workload):
    run = CONTENDERS[name](url)
    await cpu_per_step(run, 2, times=1)
    if workload == "steps":
        await cpu_per_step(run, 10, times=3)  # to warm up
        short = await cpu_per_step(run, 10, times=30)
        print(json.dumps([short, await cpu_per_step(run, 200, times=1)]))


def measure(name, python, url):
    def in_process(workload):
        command = [python, os.path.abspath(__file__), "--contend", name, url, workload]
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.check_output(command, cwd=folder)

    began = time.perf_counter()
    in_process("start")
    start = (time.perf_counter() - began) * 1e3
    return start, *json.loads(in_process("steps").splitlines()[-1])


def main(contenders):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    multiprocessing.Process(target=serve, args=[listener], daemon=True).start()
    print("| | start and two steps, ms | CPU a step of 10, ms | of 200 |\n|---|--:|--:|--:|")
    for contender in contenders:
        name, _, python = contender.partition("=")
        samples = [measure(name, python or sys.executable, url) for _ in range(REPEATS)]
        start, short, long = map(statistics.median, zip(*samples, strict=True))
        print(f"| {name} | {start:,.0f} | {short:.2f} | {long:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        asyncio.run(contend(*sys.argv[2:]))
    else:
        main(sys.argv[1:] or CONTENDERS)
