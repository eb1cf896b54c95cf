"""A server stops between effects, and its next start takes up its own app's runs alone."""

import asyncio

import pytest

from plainloop import Agent, tool
from plainloop.service import Caller, RunService, Stopping
from plainloop.testing import ScriptedModel, call

STAFF = Caller(staff=True)


def test_a_write_finishes_and_the_rest_goes_on_in_the_same_app_only():
    ledger = []

    async def scenario():
        writing = asyncio.Event()

        @tool
        async def pay(n: int):
            """Pay."""
            writing.set()
            await asyncio.sleep(0.1)
            ledger.append(n)

        script = [call("pay", n=1), call("pay", n=2), "Paid.", "Hello."]
        async with Agent(ScriptedModel(script), tools=[pay]) as agent:
            service = RunService(agent)
            service.open()
            first = await service.start(STAFF, "Pay.", thread="t")
            queued = await service.start(STAFF, "Hello?", thread="t")
            await writing.wait()
            await service.close()
            assert (ledger, await agent.apending()) == ([1], [])
            with pytest.raises(Stopping):
                await service.start(STAFF, "Too late.")

            other_app = agent.replace(model=ScriptedModel([]))
            other_app.origin = "other.py"
            stranger = RunService(other_app)
            stranger.open()
            await asyncio.sleep(0.3)
            await stranger.close()
            assert other_app.model.requests == []

            service.open()
            answers = [(await service.result(run, wait=True)).answer for run in (first, queued)]
            await service.close()
            assert (answers, ledger) == (["Paid.", "Hello."], [1, 2])

    asyncio.run(scenario())
