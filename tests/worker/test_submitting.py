"""What `submit` records, and how a submitted run is taken up. test_worker.py has real workers."""

import pytest
from provider import call

from plainloop import Agent, RunBusy, SetupError, Stop
from plainloop.events import Queued


def test_a_submitted_run_waits_and_can_be_done_by_anyone(shop, provider):
    run_id = Agent().submit("Hello", max_steps=3)
    agent = shop.agent()
    assert agent.result(run_id, wait=0.05).outcome == "running"
    assert (agent.runs()[0].goal, provider.requests) == ("Hello", [])

    provider.say("Hi.")
    assert agent.resume(run_id).answer == "Hi."
    *events, last = agent.follow(run_id)
    assert isinstance(events[0], Queued)
    assert [event.seq for event in [*events, last]] == list(range(len(events) + 1))
    assert last.result.answer == "Hi."


def test_submitted_runs_of_a_thread_keep_their_order(shop, provider):
    agent = shop.agent()
    first, dropped, third = (agent.submit(goal, thread="t") for goal in ("One", "Two", "Three"))
    with pytest.raises(RunBusy):
        agent.resume(third)

    provider.say("1", "3")
    assert agent.cancel(dropped).reason == "cancelled"
    agent.resume(first)
    agent.resume(third)
    assert [m["content"] for m in provider.requests[-1]["messages"][1:]] == ["One", "1", "Three"]
    assert agent.resume(dropped).reason == "superseded"
    assert agent.result(third).messages[0]["content"] == "One"


def test_an_approval_is_carried_out_here_if_no_worker_takes_it(shop, provider, monkeypatch):
    monkeypatch.setattr("plainloop.runs.resume.WORKER_PATIENCE_SECONDS", 0.05)
    provider.say(call("refund", order_id="A", amount=1), "Done.")
    agent = shop.agent(approve_writes=True)
    result = agent.resume(agent.submit("Refund"))
    assert agent.resume(result.id, approve=result.pending).answer == "Done."
    assert shop.refunds == [("A", 1)]


def test_what_cannot_travel_is_refused():
    with pytest.raises(SetupError, match="cannot travel"):
        Agent().submit("Hello", deps=object())


def test_the_guard_sees_a_goal_before_it_is_queued():
    def guard(event, context):
        raise Stop("No.")

    agent = Agent(guard=guard)
    run_id = agent.submit("A secret")
    assert agent.resume(run_id).reason == "guard"
    assert "secret" not in str(agent.events(run_id))
