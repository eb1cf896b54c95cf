"""Blocking tools that never return hold only so many threads."""

import asyncio
import threading

import pytest

from plainloop import Agent, Memory, ToolError, tool
from plainloop._util.aio import MAX_ABANDONED, MAX_ABANDONED_PER_TOOL, BlockingCall
from plainloop.testing import ScriptedModel, call


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()

    async def recover():
        while True:
            try:
                return await BlockingCall(int).result()
            except ToolError:
                await asyncio.sleep(0.01)

    asyncio.run(recover())


def run_many(fn, count, **marks):
    model = ScriptedModel([lambda r: "Done." if len(r.messages) > 1 else call("work")] * count * 2)
    agent = Agent(model, tools=[tool(fn, name="work", **marks)], store=":memory:")

    async def together():
        return await asyncio.gather(*(agent.arun("Go.") for _ in range(count)))

    return asyncio.run(together())


def test_past_the_limit_a_write_is_refused_and_leaves_no_doubt(release):
    run_many(lambda: release.wait(), MAX_ABANDONED_PER_TOOL, read_only=True, timeout=0.01)
    ran = []
    [result] = run_many(lambda: ran.append(1), 1)
    assert (ran, result.outcome, list(result.pending)) == ([], "done", [])
    assert "did not start" in result.actions[0].result
    assert Memory(":memory:").remember("The runtime's own threads still work.")


def test_other_tools_run_until_the_shared_limit(release):
    async def hang(name, count):
        for _ in range(count):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(BlockingCall(release.wait, name=name).result(), 0.001)

    async def scenario():
        for number in range(MAX_ABANDONED // MAX_ABANDONED_PER_TOOL):
            assert await BlockingCall(int, name="healthy").result() == 0
            await hang(f"hung{number}", MAX_ABANDONED_PER_TOOL)
        with pytest.raises(ToolError, match=f"{MAX_ABANDONED} earlier calls"):
            BlockingCall(int, name="healthy")

    asyncio.run(scenario())


def test_healthy_calls_have_no_limit():
    everyone = threading.Barrier(500)
    results = run_many(lambda: everyone.wait(50), 500, read_only=True)
    assert sorted(result.actions[0].result for result in results) == list(range(500))
