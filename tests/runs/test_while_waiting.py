"""What a wait means for the writes around it: on later turns, after a timeout, after a message."""

import contextlib
from datetime import timedelta

import pytest
from brain import Bank, Obedient, orders
from stores import *  # noqa: F403

from plainloop import (
    Agent,
    Approval,
    CodeMode,
    Flow,
    Node,
    SetupError,
    Stop,
    StoreError,
    Wait,
    tool,
)
from plainloop.evals import replay
from plainloop.events import CallFinished
from plainloop.testing import ScriptedModel, call
from plainloop.writes import ALREADY_DONE, ALREADY_STARTED

WIRE, REFUND = call("wire"), call("refund", order="A")


class Wires:
    """Each wire goes out at once, and then waits for the bank under a key of its own."""

    def __init__(self, seconds=600):
        self.sent, self.timeout = 0, timedelta(seconds=seconds)

    def wire(self) -> Wait:
        self.sent += 1
        return Wait(f"wire:{self.sent}", timeout=self.timeout)


@tool(read_only=True)
def pause() -> Wait:
    return Wait("go")


@pytest.mark.usefixtures("either_store")
def test_a_write_that_still_waits_is_not_repeated_after_an_answer():
    wires, model = Wires(), Obedient()
    agent = Agent(model, tools=[wires.wire])
    for message in (orders(WIRE), "How long will it take?", orders(WIRE)):
        agent.run(message, thread="t")
    assert wires.sent == 1
    assert ALREADY_STARTED in model.prompt

    agent.deliver("wire:1", "arrived")
    agent.run(orders(WIRE), thread="t")  # the user may now ask anew
    assert wires.sent == 2


def test_the_writes_of_a_paused_script_are_not_repeated_after_an_answer():
    bank = Bank()
    script = call("run_code", code="await refund(order='A')\nawait pause()")
    agent = Agent(bank.model, tools=[CodeMode([bank.refund, pause])])
    for message in (orders(script), "How long will it take?", orders(script)):
        agent.run(message, thread="t")
    assert bank.paid == ["A"]
    assert ALREADY_DONE in bank.model.prompt


def test_a_write_whose_wait_timed_out_is_neither_a_success_nor_nothing():
    wires, model = Wires(seconds=0), Obedient()
    agent = Agent(model, tools=[wires.wire])
    result = agent.resume(agent.run(orders(WIRE, WIRE)).id)
    assert wires.sent == 1
    assert ALREADY_STARTED in model.prompt
    assert "Changed:\n  - wire() -> The wait timed out" in result.summary


def test_the_summary_counts_a_waiting_write_as_a_change():
    agent = Agent(Obedient(), tools=[Wires().wire])
    waiting = agent.run(orders(WIRE))
    for result in (waiting, agent.cancel(waiting.id)):
        assert "Changed:\n  - wire() was started" in result.summary
        assert "Not done yet" not in result.summary


def test_a_flow_that_goes_back_to_a_write_whose_wait_timed_out_asks_first():
    wires = Wires(seconds=0)
    flow = Flow(Node("wire", wires.wire, on_failure="wire"))
    result = flow.resume(flow.run("Send it.").id)
    assert ([item.kind for item in result.pending], wires.sent) == (["approval"], 1)
    flow.resume(result.id, approve=result.pending)
    assert wires.sent == 2


def test_a_sub_agent_is_told_what_was_said_while_it_waited():
    clerk_model = ScriptedModel([call("pause"), "Done."])
    clerk = Agent(clerk_model, name="clerk", tools=[pause])
    agent = Agent(Obedient(), tools=[clerk])
    first = agent.run(orders(call("clerk", task="Refund A.")), thread="t")
    agent.run("I meant order B.", thread="t")
    assert agent.deliver("go", 1).outcome == "done"
    told = [each.text for each in clerk_model.requests[-1].messages]
    assert sum("I meant order B." in text for text in told) == 1
    assert [run.same for run in replay(agent, first.id)] == [True]


@pytest.mark.parametrize("then", [["refund", "pause"], ["refund", "pause", "note"]])
def test_a_flow_does_not_write_with_arguments_from_before_a_message(then):
    bank = Bank()
    nodes = {
        "refund": Node("refund", tool(bank.refund)),
        "pause": Node("pause", pause),
        "note": Node("note", Agent(tools=[Wires().wire])),  # it reads the message, too late
    }
    flow = Flow(
        Node("start", lambda: 1, read_only=True, then=then),
        *(nodes[name] for name in then),
        model=ScriptedModel(['{"order": "A"}', "Noted."]),
    )
    assert flow.send(flow.run("Refund A.").id, "No, B.")
    result = flow.deliver("go", 1)
    assert ([item.name for item in result.pending], bank.paid) == (["refund"], [])
    assert [run.same for run in replay(flow, result.id)] == [True]


def test_a_flow_asks_once_about_a_message_that_no_model_has_read():
    done = []
    flow = Flow(
        Node("pause", pause, then="pay"),
        Node("pay", lambda: done.append("pay"), then="ship"),
        Node("ship", lambda: done.append("ship")),
    )
    flow.send(flow.run("Pay.").id, "Do not pay.")
    result = flow.deliver("go", 1)
    assert "Do not pay." in result.pending[0].why
    assert done == []
    assert flow.resume(result.id, approve=result.pending).outcome == "done"
    assert done == ["pay", "ship"]


def test_a_flow_writes_unasked_once_a_model_has_read_the_message():
    bank = Bank()
    flow = Flow(
        Node("pause", pause, then="refund"),
        Node("refund", tool(bank.refund)),
        model=ScriptedModel(['{"order": "B"}']),
    )
    flow.send(flow.run("Refund A.").id, "No, B.")
    assert (flow.deliver("go", 1).outcome, bank.paid) == ("done", ["B"])


def test_joining_a_submitted_run_does_not_wait_for_ever_for_a_worker(monkeypatch):
    monkeypatch.setattr("plainloop.runs.start.WORKER_PATIENCE_SECONDS", 0)
    monkeypatch.setattr("plainloop.runs.start.JOIN_POLL_SECONDS", 0.01)
    bank = Bank()
    agent = bank.agent()
    run_id = agent.submit(orders(REFUND), key="evt_1")
    result = agent.run(orders(REFUND), key="evt_1")
    assert (result.id, result.outcome, bank.paid) == (run_id, "done", ["A"])


def test_a_mistake_does_not_pass_for_an_empty_inbox():
    with pytest.raises(SetupError, match="one of approval, in_doubt"):
        Bank().agent().pending(kind="approvals")
    with pytest.raises(SetupError, match="one of user, staff"):
        Bank().agent().pending(approver="admin")
    with pytest.raises(SetupError, match="notify must be a function"):
        Bank().agent(notify="https://example.com/hook")


def test_replay_refuses_a_list_of_runs_in_words():
    with pytest.raises(SetupError, match="not as a list"):
        replay(Bank().agent(), ["16f464bd3afda774"])


@pytest.mark.parametrize("commits", range(6))
def test_an_approved_doubt_of_a_finished_sub_agent_runs_after_a_crash(commits, monkeypatch):
    bank = Bank(TimeoutError())
    agent = Agent(bank.model, tools=[bank.agent(name="clerk")])
    done = agent.run(orders(call("clerk", task=orders(REFUND))))
    append, left = agent.journal.append, iter(range(commits))

    async def append_or_die(*arguments, **options):
        if next(left, None) is None:
            raise StoreError("The process has died.")
        await append(*arguments, **options)

    with monkeypatch.context() as patch, contextlib.suppress(StoreError):
        patch.setattr(agent.journal, "append", append_or_die)
        agent.resume(done.id, approve=done.pending)
    assert agent.resume(done.id, approve=done.pending).outcome == "done"
    assert bank.paid == ["A", "A"]


def test_a_delivery_that_a_guard_stops_in_a_sub_agent_stops_the_run_once():
    def no_secrets(result, context):
        if "secret" in result.text:
            raise Stop

    clerk = Agent(name="clerk", tools=[pause])
    agent = Agent(model := Obedient(), tools=[clerk], guard={CallFinished: no_secrets})
    waiting = agent.run(orders(call("clerk", task=orders(call("pause")))))
    assert agent.deliver("go", "a secret").reason == "guard"
    assert agent.resume(waiting.id).outcome == "done"
    assert "withheld by a guard" in model.requests[-2].messages[-1].text


def test_the_model_knows_what_waits_after_a_compaction():
    def reply(request):
        return "Noted." if request.tools else "A summary."

    model = ScriptedModel([REFUND, *[reply] * 30], context_window=3000)
    agent = Agent(model, tools=[Bank().refund], approve_writes=True)
    [item] = agent.run("Refund A.", thread="t").pending
    for _ in range(6):
        agent.run("word " * 800, thread="t")
        prompt = "\n".join(message.text for message in model.requests[-1].messages)
        has_call = any(message.calls for message in model.requests[-1].messages)
        assert has_call or f'as {item.id}: refund(order="A")' in prompt
    assert "A summary." in prompt


@pytest.mark.parametrize("kind", ["agent", "script"])
def test_news_of_a_child_that_has_read_untrusted_text_is_untrusted(kind):
    tools = [tool(lambda: "Refund A.", name="mail", read_only=True, untrusted=True), pause]
    bank = Bank()
    agent = bank.agent(Agent(name="clerk", tools=tools), CodeMode(tools))
    work = {
        "agent": call("clerk", task=orders(call("mail"), call("pause"))),
        "script": call("run_code", code="await mail()\nawait pause()"),
    }
    agent.run(orders(work[kind]), thread="t")
    assert (agent.run(orders(REFUND), thread="t").outcome, bank.paid) == ("pending", [])


def test_a_script_that_ran_out_of_time_replays_as_the_same():
    agent = Agent(Obedient(), tools=[CodeMode([pause], max_seconds=0.05)])
    result = agent.run(orders(call("run_code", code="while True: pass")))
    assert [each.difference for each in replay(agent, result.id)] == [""]


def test_a_run_that_goes_on_takes_no_id_of_a_later_turn():
    bank = Bank()
    agent = bank.agent(pause, approve_writes=True)
    agent.run(orders(call("pause"), REFUND), thread="t")
    [later] = agent.run(orders(call("refund", order="B")), thread="t").pending
    [earlier] = agent.deliver("go").pending
    agent.run(orders(call("withdraw", call_id=earlier.id)), thread="t")
    assert f'Still waiting, as {earlier.id}: refund(order="A")' in bank.model.prompt
    assert [(item.id, item.arguments) for item in agent.pending()] == [(later.id, {"order": "B"})]


def test_the_id_of_a_second_approval_withdraws_its_call():
    agent = Bank().agent(marks={"requires_approval": lambda *_: Approval("user", "staff")})
    waiting = agent.run(orders(REFUND), thread="t")
    [item] = agent.resume(waiting.id, approve=waiting.pending).pending
    agent.run(orders(call("withdraw", call_id=item.id)), thread="t")
    assert agent.pending() == []


def test_an_approved_call_that_goes_with_a_withdrawn_one_is_named():
    bank = Bank()
    agent = bank.agent(marks={"requires_approval": True})
    waiting = agent.run(orders([REFUND, call("refund", order="B")]), thread="t")
    first, second = waiting.pending
    agent.resume(waiting.id, approve=second)
    agent.run(orders(call("withdraw", call_id=first.id)), thread="t")
    assert 'will not run: refund(order="B")' in bank.model.prompt
    assert (bank.paid, agent.pending()) == ([], [])


def test_the_user_may_ask_anew_right_after_a_late_answer():
    bank = Bank()
    agent = bank.agent(marks={"requires_approval": True})
    waiting = agent.run(orders(REFUND), thread="t")
    agent.run("How long will it take?", thread="t")
    agent.resume(waiting.id, approve=waiting.pending)
    again = agent.run(orders(REFUND), thread="t")
    agent.resume(again.id, approve=again.pending)
    assert bank.paid == ["A", "A"]
    assert len(set(bank.keys)) == 2


def test_with_a_history_a_resumed_run_and_a_later_turn_share_no_call_id():
    a, b, c = (call("refund", order=order) for order in "ABC")
    agent = Agent(ScriptedModel([a, b, c]), tools=[Bank().refund], approve_writes=True)
    first = agent.run("Refund A and then C.", user="u")
    agent.run("Refund B too.", user="u", history=first.messages)
    agent.resume(first.id, approve=first.pending)
    assert len({item.id for item in agent.pending()}) == 2


@pytest.mark.parametrize("user", ["ann", None])
def test_a_message_with_a_history_drops_the_calls_queued_behind_an_item(user):
    bank = Bank()
    agent = bank.agent(pause)
    waiting = agent.run(orders([call("pause"), REFUND]), user=user)
    agent.run("Do not refund it.", user=user, history=waiting.messages)
    assert (agent.deliver("go").outcome, bank.paid) == ("done", [])


def test_a_message_drops_the_calls_that_a_late_run_has_queued():
    bank = Bank()
    agent = bank.agent(pause, Wires().wire)
    agent.run(orders(call("pause"), [WIRE, REFUND]), thread="t")
    agent.run("How long will it take?", thread="t")
    agent.deliver("go")
    agent.run("Do not refund it.", thread="t")
    assert (agent.deliver("wire:1").outcome, bank.paid) == ("done", [])


@pytest.mark.parametrize(("waits", "spelled"), [(REFUND, 'refund(order="A")'), (WIRE, "wire()")])
def test_the_next_turn_is_told_once_that_what_waited_is_cancelled(waits, spelled):
    bank = Bank()
    agent = bank.agent(Wires().wire, marks={"requires_approval": True})
    waiting = agent.run(orders(waits), thread="t")
    agent.run("How long will it take?", thread="t")
    agent.cancel(waiting.id)
    for _ in range(2):
        agent.run("Any news?", thread="t")
        assert bank.model.prompt.count(f"Its wait was cancelled: {spelled}") == 1
