from provider import call

from plainloop import Agent, tool
from plainloop.events import Compacted, Planned
from plainloop.testing import ScriptedModel
from plainloop.testing import call as ask

PLAN = call("write_plan", steps=["Find the amount", "Refund it"])
LOOKUP, REFUND = call("lookup", order_id="A"), call("refund", order_id="A", amount=149)


def finish(found, succeeded=True):
    return call("finish_step", found=found, succeeded=succeeded)


def test_the_plan_comes_first_and_is_worked_through(shop, provider, go):
    provider.say(REFUND, PLAN, LOOKUP, finish("149"), "Done!", REFUND, finish("paid"), "Refunded.")
    agent = shop.agent(plan=True)
    result = go(agent)

    assert (result.answer, shop.refunds) == ("Refunded.", [("A", 149)])
    assert "Call write_plan first" in provider.results()[0]
    assert "The plan is not finished" in provider.requests[5]["messages"][-1]["content"]
    plans = [str(event) for event in agent.events(result.id) if isinstance(event, Planned)]
    assert plans[-1] == "1. [done] Find the amount (149)\n2. [done] Refund it (paid)"
    assert [action.name for action in result.actions] == ["lookup", "refund"]


def test_a_failed_step_needs_a_revision_and_revisions_are_bounded(shop, provider):
    provider.say(PLAN, finish("no such order", False), REFUND)
    for attempt in range(4):
        provider.say(call("write_plan", steps=[f"Try {attempt}"]), finish(f"no {attempt}", False))
    result = shop.agent(plan=True).run("Refund A")

    assert (result.reason, shop.refunds) == ("asked", [])
    assert "1. [failed] Find the amount (no such order)" in result.summary
    assert "revised 3 times" in result.summary


def test_the_plan_survives_compaction():
    reads = [ask("read", page=page) for page in range(40)]
    script = iter([ask("write_plan", steps=["Read every page of the zebra book"]), *reads])

    def reply(request):
        return next(script, ask("escalate", reason="enough")) if request.tools else "Read some."

    model = ScriptedModel([reply] * 99, context_window=2500)
    read = tool(name="read", read_only=True)(lambda page: f"{page} " + "word " * 150)
    agent = Agent(model, tools=[read], plan=True, max_steps=99)
    result = agent.run("Read it")

    assert any(isinstance(e, Compacted) and e.summary for e in agent.events(result.id))
    turns = [request for request in model.requests if request.tools][1:]
    assert all("zebra" in str(request.messages) for request in turns)
    assert result.reason == "asked"
