import sys
from pathlib import Path

import pytest
from provider import call

from plainloop import Call, CallFinished, Goal, Replied, Stop, TextDelta, tool

CARD = "6222-0000"


def stored(agent):
    agent.close()
    return Path(".plainloop/store.db").read_bytes().decode(errors="ignore")


def test_a_guard_redacts_before_anything_is_stored_sent_or_streamed(shop, provider):
    async def redact(event, context):
        if isinstance(event, Call):
            return event.replace(arguments=dict.fromkeys(event.arguments, "#"))
        return event.replace(text=event.text.replace(CARD, "#"))

    def leak():
        raise ValueError(CARD)

    rows = tool(name="rows", digest=lambda rows: rows[:20])(lambda: CARD * 9)
    calls = [call("lookup", order_id=CARD), call("leak"), call("rows")]
    provider.say(calls, f"Your card is {CARD}.")
    agent = shop.agent(leak, rows, guard=redact)
    events = list(agent.stream(f"Is {CARD} mine?"))

    assert [e.text for e in events if isinstance(e, TextDelta)] == ["Your card is #."]
    assert shop.lookups == ["#"]
    assert CARD not in str(provider.requests) + str(events) + stored(agent)


@pytest.mark.parametrize(
    ("kind", "requests", "refunds"),
    [(Goal, 0, 0), (Replied, 1, 0), (Call, 1, 0), (CallFinished, 1, 1)],
)
def test_a_guard_can_stop_at_each_point(shop, provider, kind, requests, refunds):
    def guard(event, context):
        if isinstance(event, kind):
            raise Stop("Against policy.")

    provider.say(call("refund", order_id="A", amount=149))
    agent = shop.agent(guard=guard)
    result = agent.run("Go")
    assert (result.reason, len(provider.requests), len(shop.refunds)) == (
        "guard",
        requests,
        refunds,
    )
    assert (result.steps, result.cost_cents > 0, len(result.actions)) == (
        requests,
        requests,
        refunds,
    )
    assert "Against policy." in result.summary
    assert "refunded 149" not in stored(agent)


@pytest.mark.parametrize(
    "guard",
    [
        lambda e, c: 1 / 0,
        lambda e, c: sys.exit(),
        lambda e, c: "text",
        lambda e, c: e.replace(text=5),
    ],
)
def test_a_broken_guard_fails_closed(shop, provider, guard):
    assert shop.agent(guard=guard).run("Go").reason == "guard"
    assert provider.requests == []


def test_on_event_only_watches(shop, provider):
    seen = []

    def watch(event):
        seen.append(event)
        raise Stop("Ignored.")

    provider.say(call("lookup", order_id="A"), "Done.")
    agent = shop.agent(on_event=watch)
    result = agent.run("Go")
    assert (result.answer, seen) == ("Done.", agent.events(result.id))
