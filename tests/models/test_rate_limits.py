"""Runs that meet a provider's rate limit slow down together, and only time ends them."""

import asyncio
import collections
import selectors
import time
from types import SimpleNamespace

import pytest
from provider import error

from plainloop import Agent
from plainloop.models import pacing
from plainloop.testing import ScriptedModel

TOO_MANY = error(429, "Slow down", {"Retry-After": "0"})


def test_a_rate_limit_uses_up_no_retry(provider):
    provider.say(*[TOO_MANY] * 3, error(500, "Oops", {"Retry-After": "0"}), "Done.")
    result = Agent(provider.model(retries=1)).run("Hello")
    assert (result.answer, result.steps, len(provider.requests)) == ("Done.", 1, 5)


def test_a_rate_limit_that_never_lifts_ends_the_run_at_its_time_ceiling(provider):
    provider.say(lambda _: TOO_MANY)
    result = Agent(provider.model(retries=0), max_seconds=1).run("Hello")
    assert (result.reason, result.cost_cents) == ("time", 0)


def test_a_rate_limit_moves_the_run_to_its_fallback(provider):
    provider.say(lambda _: TOO_MANY)
    model = provider.model(retries=1, fallback=ScriptedModel(["From the other."]))
    assert (Agent(model).run("Hello").answer, len(provider.requests)) == ("From the other.", 2)


def test_a_run_with_a_fallback_does_not_stay_in_a_long_queue(provider, monkeypatch):
    monkeypatch.setattr("plainloop.loop.MAX_WAIT_WITH_FALLBACK", 0.05)
    monkeypatch.setattr(pacing, "FIRST_RATE", 0.01)
    provider.say(TOO_MANY, "Done.")
    assert Agent(provider.model()).run("Hello").answer == "Done."
    model = provider.model(fallback=ScriptedModel(["From the other."]))
    assert (Agent(model).run("Hello").answer, len(provider.requests)) == ("From the other.", 2)


def test_only_the_same_model_and_key_share_a_queue(provider):
    provider.say(TOO_MANY, lambda _: "Done.")
    models = [provider.model(), provider.model(), provider.model("b"), provider.model(api_key="k")]
    for model in models:
        assert Agent(model).run("Hello").answer == "Done."
    first, *others = (model.pacer for model in models)
    assert first and others == [first, None, None]


def test_a_message_sent_during_the_wait_is_in_the_next_request(provider, monkeypatch):
    async def send_meanwhile(_):
        [record] = await agent.aruns()
        assert await agent.asend(record.id, "In French.")

    monkeypatch.setattr(pacing.Pacer, "wait_for_turn", send_meanwhile)
    provider.say(TOO_MANY, "Bonjour.")
    agent = Agent(provider.model())
    assert agent.run("Hello").answer == "Bonjour."
    assert b"In French." in provider.bodies[1]


def test_a_burst_of_runs_all_finish(provider):
    accepted = collections.Counter()

    def twenty_a_second(_):
        second = int(time.monotonic())
        accepted[second] += 1
        return "Done." if accepted[second] <= 20 else TOO_MANY

    async def burst():
        async with Agent(provider.model(retries=0)) as agent:
            return await asyncio.gather(*(agent.arun(f"Hello {n}") for n in range(60)))

    provider.say(twenty_a_second)
    assert {result.answer for result in asyncio.run(burst())} == {"Done."}
    assert len(provider.requests) <= 2.5 * 60


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps ahead where another would sleep."""

    now = 0.0

    def __init__(self):
        selector = selectors.SelectSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, seconds):
        self.now += seconds or 0
        return []

    def time(self):
        return self.now


@pytest.mark.parametrize("rate", [10, 25, 60])
@pytest.mark.parametrize("window", ["fixed", "sliding"])
def test_the_pacer_finds_a_limit_that_it_was_not_told(monkeypatch, rate, window):
    loop, accepted, sent = SimulatedLoop(), [], []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=loop.time))
    pacer, runs = pacing.Pacer(), 16 * rate

    async def run():
        while True:
            sent.append(now := loop.time())
            since = now // 1 if window == "fixed" else now - 1
            if len(accepted) < rate or accepted[-rate] < since:
                return accepted.append(now)
            await asyncio.sleep(0.1)
            pacer.slow_down(now)
            await asyncio.sleep(0.5)
            await pacer.wait_for_turn()

    async def burst():
        await asyncio.gather(*(run() for _ in range(runs)))

    loop.run_until_complete(burst())
    loop.close()
    assert loop.time() <= 1.3 * 15
    assert len(sent) <= 2.5 * runs
