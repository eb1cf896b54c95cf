"""People are told of each open item and escalation, at least once."""

import time
from datetime import UTC, datetime

import pytest
from brain import Bank, orders, until
from stores import *  # noqa: F403

from plainloop import Agent
from plainloop.testing import call

A = call("refund", order="A")


@pytest.mark.usefixtures("either_store")
def test_the_event_holds_all_that_is_needed_to_decide():
    bank, told = Bank(), []
    clerk = bank.agent(name="clerk", approve_writes=True)
    agent = Agent(bank.model, tools=[clerk], notify=told.append)
    agent.run(orders(call("clerk", task=orders(A))), user="ann")
    [event] = told
    assert (event.name, event.arguments) == ("refund", {"order": "A"})
    assert (event.user, event.approver, bool(event.why)) == ("ann", "staff", True)
    assert agent.resume(event.top_run_id, approve=event.pending_id).outcome == "done"
    assert len(told) == 1


def test_an_escalation_comes_with_its_result():
    told = []
    result = Bank().agent(notify=told.append).run("Hi", max_steps=0)
    assert [event.result.summary for event in told] == [result.summary]


def test_a_notification_that_keeps_failing_is_sent_by_a_later_process(monkeypatch):
    monkeypatch.setattr("plainloop.runs.notifying.PAUSES", (0, 0))
    attempts, told = [], []

    def broken(event):
        attempts.append(event)
        raise ConnectionError

    result = Bank().agent(approve_writes=True, notify=broken).run(orders(A))
    assert (result.outcome, len(attempts)) == ("pending", 2)
    later = Bank().agent(notify=told.append)
    until(lambda: later.run("Hi") and told)
    later.run("Hi")
    assert told == attempts[:1]


@pytest.mark.usefixtures("either_store")
def test_other_mail_that_is_due_keeps_no_notification_back(monkeypatch):
    monkeypatch.setattr("plainloop.runs.notifying.BATCH", 1)
    told = []
    agent = Bank().agent(approve_writes=True, notify=told.append)
    agent.submit("Hi", at=datetime.now(UTC))  # no worker takes it
    agent.run(orders(A))
    assert [event.name for event in told] == ["refund"]


def test_an_old_notification_that_always_fails_keeps_no_new_one_back(monkeypatch):
    monkeypatch.setattr("plainloop.runs.notifying.PAUSES", (0,))
    told = []
    agent = Bank().agent(approve_writes=True, notify=lambda event: told.append(event.user.upper()))
    agent.run(orders(A))
    time.sleep(0.2)  # until it is due again
    agent.run(orders(A), user="ann")
    assert told == ["ANN"]
