"""Waits, questions, and approvals with an audience."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

import pytest
from brain import Bank, in_background, orders, until
from stores import *  # noqa: F403

from plainloop import (
    Agent,
    Approval,
    Call,
    Flow,
    Node,
    SetupError,
    TextDelta,
    ToolError,
    Wait,
    tool,
    toolbox,
)
from plainloop.testing import ScriptedModel, call
from plainloop.worker.feeding import work
from plainloop.worker.worker import Worker

A = call("refund", order="A")
EXPORT, ASK = call("export", job="J1"), call("ask_user", question="Which order?")


@tool(repeatable=True)
def export(job: str, seconds: float = 600) -> Wait:
    return Wait(f"export:{job}", timeout=timedelta(seconds=seconds))


@tool(read_only=True)
def sleep(seconds: float) -> Wait:
    return Wait(until=datetime.now(UTC) + timedelta(seconds=seconds))


@contextlib.contextmanager
def worker_for(agent):
    worker, loop = Worker([agent], 10), asyncio.new_event_loop()
    finished = in_background(lambda: loop.run_until_complete(work(worker)))
    yield
    loop.call_soon_threadsafe(worker.leaving.set)
    finished()
    loop.close()


@pytest.mark.usefixtures("either_store")
def test_a_delivery_is_applied_once_whenever_it_comes():
    agent = Bank().agent(export)
    waiting = agent.run(orders(EXPORT))
    assert [item.kind for item in agent.pending()] == ["event"]
    assert agent.resume(waiting.id).outcome == "pending"
    for value in ({"rows": 1}, {"rows": 2}):  # to an agent that no longer has the tool
        assert Bank().agent().deliver("export:J1", value).actions[0].result == {"rows": 1}

    assert [agent.deliver("export:J2", value) for value in (1, 2)] == [None, None]
    assert agent.run(orders(call("export", job="J2"))).actions[0].result == 1
    assert "a key serves one wait" in agent.run(orders(EXPORT)).actions[0].result


def test_the_model_is_told_of_a_timeout_and_a_late_delivery_is_dropped():
    bank = Bank()
    result = (agent := bank.agent(export)).run(orders(call("export", job="J1", seconds=0.2)))
    until(lambda: agent.resume(result.id).outcome == "done")
    assert "timed out" in bank.model.prompt
    assert not agent.deliver("export:J1", "late").actions[0].ok


def test_an_unclaimed_delivery_expires(monkeypatch):
    (agent := Bank().agent(export)).deliver("export:J1", 1)
    monkeypatch.setattr("plainloop.journal.sql.UNCLAIMED_SECONDS", -1)
    assert agent.run(orders(EXPORT)).outcome == "pending"


@pytest.mark.usefixtures("either_store")
def test_a_worker_fires_timers_and_starts_scheduled_runs():
    agent = Bank().agent(sleep)
    soon = datetime.now(UTC) + timedelta(seconds=0.3)
    scheduled = agent.submit("Later", at=soon, thread="t")
    never = agent.submit("Next year", at=soon + timedelta(days=365), thread="t")
    sleeping = agent.run(orders(call("sleep", seconds=0.3)), thread="t")
    with worker_for(agent):
        assert agent.result(scheduled, wait=60).answer == "Done."
        until(lambda: agent.result(sleeping.id).outcome == "done")
    assert agent.runs(id=scheduled)[0].started >= soon.timestamp()
    assert agent.cancel(never).reason == "cancelled"


def test_waits_work_in_a_sub_agent_and_in_a_flow():
    bank = Bank()
    director = Agent(bank.model, tools=[bank.agent(export, name="clerk")])
    director.run(orders(call("clerk", task=orders(EXPORT))))
    assert director.deliver("export:J1", "x").outcome == "done"

    flow = Flow(Node("job", lambda: Wait("k"), then="end"), Node("end", lambda job: f"Got {job}"))
    assert flow.run("Go").outcome == "pending"
    assert flow.deliver("k", 7).answer == "Got 7"


def test_cancelling_withdraws_a_wait():
    result = (agent := Bank().agent(export)).run(orders(EXPORT))
    agent.cancel(result.id)
    assert (agent.pending(), agent.deliver("export:J1", 1).reason) == ([], "cancelled")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda agent: agent.deliver("k", object()), "JSON"),
        (lambda agent: agent.deliver("k", float("nan")), "JSON"),
        (lambda agent: agent.deliver("k", {"ids": {1, 2}}), "JSON.*set"),
        (lambda agent: agent.deliver("k", b"x"), "JSON.*bytes"),
        (lambda agent: agent.deliver("", 1), "key"),
        (lambda agent: agent.submit("Hi", at=datetime.now()), "time zone"),
        (lambda agent: Wait(until=datetime.now()), "time zone"),
        (lambda agent: Wait(), "needs a key"),
        (lambda agent: Approval("boss"), "staff"),
    ],
)
def test_bad_input_is_refused(mistake, words):
    with pytest.raises(SetupError, match=words):
        mistake(agent := Bank().agent())
    assert agent.runs() == []


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("nested", [False, True])
def test_the_next_message_answers_a_question(nested):
    bank = Bank()
    agent, goal = bank.agent(toolbox.ask_user, name="clerk"), orders(ASK, A)
    if nested:
        agent, goal = Agent(bank.model, tools=[agent]), orders(call("clerk", task=goal))
    asked = agent.run(goal, thread="t")
    assert (str(asked), asked.pending[0].approver) == ("Which order?", "user")
    for _ in range(2):
        result = agent.run("007", thread="t", key="reply")
        assert (result.id, result.actions[0].result, bank.paid) == (asked.id, "007", ["A"])
    assert agent.run("Thanks", thread="t").id != asked.id


def test_a_question_is_answered_by_results_and_not_by_approval():
    asked = (agent := Bank().agent(toolbox.ask_user)).run(orders(ASK))
    with pytest.raises(SetupError, match="needs no approval"):
        agent.resume(asked.id, approve=asked.pending)
    assert agent.resume(asked.id, results={asked.pending[0]: "A"}).outcome == "done"


BOTH = {"requires_approval": lambda arguments, context: Approval("user", "staff", why="Big.")}


def test_the_user_and_then_staff_agree_and_a_correction_goes_back():
    bank, asked = Bank(), []
    result = (agent := bank.agent(marks=BOTH)).run(orders(A))
    for correction in (None, {"order": "B"}, None):
        [item] = result.pending
        asked.append((item.approver, item.why, item.arguments["order"]))
        result = agent.resume(result.id, approve={item: correction})
    assert asked == [("user", "Big.", "A"), ("staff", "Big.", "A"), ("user", "Big.", "B")]
    assert bank.paid == ["B"]


def test_the_users_own_correction_is_put_to_the_rule_again():
    def rule(arguments, context):
        return Approval("user") if arguments["order"] == "A" else Approval("user", "staff")

    result = (agent := Bank().agent(marks={"requires_approval": rule})).run(orders(A))
    result = agent.resume(result.id, approve={result.pending[0]: {"order": "B"}})
    assert [item.approver for item in result.pending] == ["staff"]


def refuse(*_):
    raise ToolError("Past 30 days.")


@pytest.mark.parametrize(
    "options", [{"marks": {"requires_approval": refuse}}, {"guard": {Call: refuse}}]
)
def test_a_rule_or_a_guard_refuses_one_call_and_text_still_streams(options):
    bank = Bank()
    *events, last = bank.agent(**options).stream(orders(A))
    assert (last.result.outcome, bank.paid) == ("done", [])
    assert "Past 30 days." in bank.model.prompt
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Done."]


def test_a_new_message_withdraws_a_confirmation():
    result = (agent := Bank().agent(marks=BOTH)).run(orders(A), thread="t")
    agent.run("Wait", thread="t")
    assert agent.pending() == []
    with pytest.raises(SetupError, match="new message"):
        agent.resume(result.id, approve=result.pending)


@pytest.mark.usefixtures("either_store")
def test_each_side_of_a_thread_hears_what_the_other_did():
    bank = Bank()
    agent = bank.agent(export, approve_writes=False)
    first = agent.run(orders(EXPORT, A), thread="t")
    agent.run("Use my new card.", thread="t")
    assert agent.deliver("export:J1", "ZEBRA").id == first.id
    assert (bank.paid, "my new card" in bank.model.prompt) == (["A"], True)
    for _ in range(2):
        agent.run("Well?", thread="t")
        assert bank.model.prompt.count("ZEBRA") == bank.model.prompt.count("refunded A") == 1
    before, after = (request.messages for request in bank.model.requests[-2:])
    assert after[: len(before)] == before


def test_the_model_can_withdraw_an_approval():
    bank = Bank()
    first = (agent := bank.agent(approve_writes=True)).run(orders(A), thread="t")
    agent.run(orders(call("withdraw", call_id=first.pending[0].id)), thread="t")
    with pytest.raises(SetupError, match="withdrawn by the assistant"):
        agent.resume(first.id, approve=first.pending)
    assert (agent.pending(), bank.paid) == ([], [])


def test_polling_with_a_sleep_between_is_not_going_in_circles():
    states = iter(["running"] * 6 + ["ready"])

    @tool(read_only=True)
    def status() -> str:
        return next(states)

    replies = [*[call("status"), call("sleep", seconds=0)] * 6, call("status"), "It is ready."]
    agent = Agent(ScriptedModel(replies), tools=[status, sleep])
    result = agent.run("Wait for the export.")
    while result.outcome == "pending":
        result = agent.resume(result.id)
    assert result.answer == "It is ready."


def test_a_user_may_give_the_same_answer_many_times():
    agent = Agent(ScriptedModel([*[ASK] * 5, "Done."]), tools=[toolbox.ask_user])
    results = [agent.run(text, thread="t") for text in ["Go", *["I do not know"] * 5]]
    assert results[-1].answer == "Done."


@pytest.mark.parametrize("asking", [ASK, call("desk", task="Ask.")], ids=["itself", "sub-agent"])
@pytest.mark.parametrize("by_message", [True, False])
def test_a_write_queued_behind_a_question_does_not_outrun_the_answer(asking, by_message):
    bank = Bank()
    desk = Agent(ScriptedModel([ASK, "They said no."]), name="desk", tools=[toolbox.ask_user])
    model = ScriptedModel([[asking, A], call("refund", order="B"), "Done."])
    agent = Agent(model, tools=[toolbox.ask_user, desk, bank.refund])
    asked = agent.run("Refund my order.", thread="t")
    if by_message:
        agent.run("Not A, but B.", thread="t")
    else:
        agent.resume(asked.id, results={asked.pending[0].id: "Not A, but B."})
    assert bank.paid == ["B"]
    assert "chosen before the user's answer" in model.requests[1].messages[-1].text
