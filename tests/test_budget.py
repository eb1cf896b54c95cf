import asyncio
import itertools
import re

import pytest
from provider import Say, call, delta, prompt_tokens, sse

from plainloop import Agent, Call, Model, ModelInfo, Rate, Reply, SetupError, TextDelta, Usage, tool
from plainloop.testing import ScriptedModel


def greedy(provider):
    """A model that never finishes, and uses all the output it may. Gives what it billed."""
    billed, numbers = [], itertools.count()

    def reply(request):
        usage = {
            "prompt_tokens": prompt_tokens(request),
            "completion_tokens": request["max_tokens"],
        }
        billed.append(usage)
        return Say(calls=[call("lookup", order_id=str(next(numbers)))], usage=usage)

    provider.say(reply)
    return billed


def test_steps(shop, provider):
    greedy(provider)
    agent = shop.agent(max_steps=9)
    result = agent.run("Go", max_steps=3)
    assert (result.reason, result.steps, len(provider.requests)) == ("steps", 3, 3)
    assert "max_steps" in result.summary

    assert agent.resume(result.id).steps == 3
    assert agent.resume(result.id, max_steps=5).steps == len(provider.requests) == 5
    assert shop.lookups == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize("ceiling", [0, 0.1, 1, 5, 11.7])
def test_money_is_a_ceiling(shop, provider, go, ceiling):
    billed = greedy(provider)
    result = go(shop.agent(), max_cost_cents=ceiling)
    cents = sum(u["prompt_tokens"] + 4 * u["completion_tokens"] for u in billed) / 1e4
    assert result.reason == "cost"
    assert result.cost_cents == pytest.approx(cents)
    assert ceiling - 1 <= cents <= ceiling


@pytest.mark.parametrize("ceiling", [100, 5000, 30_000])
def test_tokens_are_a_ceiling(shop, provider, ceiling):
    billed = greedy(provider)
    result = shop.agent().run("退款" * 200, max_tokens=ceiling)
    assert result.reason == "tokens"
    assert result.usage.total_tokens == sum(sum(usage.values()) for usage in billed) <= ceiling


def test_time_ends_a_slow_request(shop, provider):
    stalled = sse(delta(content="Hi"))
    stalled.chunks.append(5)
    provider.say(stalled)
    assert shop.agent().run("Go", max_seconds=1).reason == "time"


def test_time_lets_a_write_finish_and_starts_no_other(shop, provider):
    async def slow():
        await asyncio.sleep(1.5)
        return "paid"

    provider.say([call("slow"), call("refund", order_id="A", amount=1)])
    result = shop.agent(slow).run("Go", max_seconds=1)
    assert (result.reason, result.pending, shop.refunds) == ("time", [], [])
    assert [action.result for action in result.actions] == ["paid"]


def test_waiting_for_a_person_costs_no_time(shop, provider, monkeypatch):
    import time

    provider.say(call("refund", order_id="A", amount=1), "Done.")
    agent = shop.agent(approve_writes=True)
    result = agent.run("Go")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 7 * 86400)
    assert agent.resume(result.id, approve=result.pending).outcome == "done"


def test_a_dropped_stream_is_booked_at_its_estimate(shop, provider):
    provider.say(sse(delta(content="Half"), drop=True), "Whole.")
    result = list(shop.agent().stream("Go"))[-1].result
    assert (result.answer, result.steps, result.estimated) == ("Whole.", 1, True)
    assert result.cost_cents < 0.1


def test_a_ceiling_keeps_the_whole_reservation_of_a_dropped_stream(shop, provider):
    provider.say(sse(delta(content="Half"), drop=True))
    result = list(shop.agent().stream("Go", max_cost_cents=3))[-1].result
    assert (result.reason, len(provider.requests)) == ("cost", 1)
    assert result.cost_cents < 0.1


def test_a_turn_without_usage_is_estimated_from_above(shop, provider, go):
    first = {"prompt_tokens": 100, "completion_tokens": 10}
    provider.say(Say(calls=[call("lookup", order_id="A")], usage=first), Say("OK.", usage=None))
    result = go(shop.agent())
    assert result.estimated
    assert 200 < result.usage.input_tokens < 1000


def test_an_unknown_price_is_never_zero(provider):
    provider.say("Hi.")
    agent = Agent(Model("mystery", base_url=provider.url))
    with pytest.raises(SetupError, match="price="):
        agent.run("Go", max_cost_cents=10)
    with pytest.raises(SetupError, match="price="):
        Agent(provider.model(fallback=agent.model), max_cost_cents=10).run("Go")
    assert provider.requests == []
    assert agent.run("Go").cost_cents is None


def test_tiers_and_the_cache_are_priced():
    model = ModelInfo("m", (Rate(1, 4, 0.1, 2), Rate(10, 40, above=1000)))
    assert ModelInfo.cost_cents(model, Usage(1000, 10, 500, 100)) == pytest.approx(
        (400 + 50 + 200 + 40) / 1e4
    )
    assert ModelInfo.cost_cents(model, Usage(1001, 10, 500)) == pytest.approx((10010 + 400) / 1e4)


def test_the_budget_that_an_escalation_names_is_enough(provider):
    pages = itertools.count()
    provider.check = lambda request: None
    provider.say(lambda _: call("page", n=n) if (n := next(pages)) < 59 else "Done.")
    page = tool(lambda n: f"{n} " + "words " * 300, name="page", read_only=True)
    agent = Agent(provider.model(price=(3, 15)), tools=[page], max_steps=60, max_tokens=500_000)
    result = agent.run("Read")
    limits = {name: float(value) for name, value in re.findall(r"(max_\w+)=(\S+),", result.summary)}
    assert (result.reason, limits.keys()) == ("cost", {"max_cost_cents", "max_tokens"})
    finished = agent.resume(result.id, **limits)
    assert finished.answer == "Done."
    assert limits["max_cost_cents"] < 2 * finished.cost_cents


def test_a_reader_who_leaves_is_booked_what_had_come(provider):
    provider.say(sse(delta(content="word " * 70)))
    provider.script[0].chunks.append(5)
    agent = Agent(provider.model(price=(0, 1000)))
    stream = agent.stream("Hi")
    next(event for event in stream if isinstance(event, TextDelta))
    stream.close()
    assert agent.runs()[0].cost_cents == 10


class Described(ScriptedModel):
    def __init__(self, replies, **info):
        super().__init__(replies)
        self.info = ModelInfo("m", **info)

    async def prepare(self):
        return self.info


def test_an_unlisted_model_is_held_at_its_assumed_price():
    reply = Reply(calls=(Call("none"),), usage=Usage(10, 8000))
    result = Agent(Described([reply] * 9, assumed_rates=(Rate(0, 62.5),))).run("Go")
    assert (result.reason, result.steps, result.cost_cents) == ("cost", 2, None)


def test_a_model_that_obeys_no_cap_reserves_its_maximum_or_is_refused():
    def run(cents, **info):
        model = Described(["Hi."], rates=(Rate(0, 10),), obeys_cap=False, **info)
        return Agent(model).run("Go", max_cost_cents=cents)

    assert [run(cents, output_limit=100_000).reason for cents in (99, 101)] == ["cost", None]
    with pytest.raises(SetupError, match="obeys no cap"):
        run(500)


@pytest.mark.parametrize("usage", [Usage(10**30, 1), Usage(9, 10**30), Usage(9, -5)], ids=str)
def test_a_report_that_cannot_be_true_is_estimated(usage):
    result = Agent(ScriptedModel([Reply("Hi.", usage=usage)])).run("Go")
    assert (result.answer, result.estimated) == ("Hi.", True)
    assert 0 < result.usage.total_tokens < 1000
