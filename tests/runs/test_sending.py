"""Messages to a run at work, and to a busy thread."""

import threading

import pytest
from brain import Bank, in_background, orders, until
from stores import *  # noqa: F403

from plainloop import Agent, Goal, Handoff, SetupError, Stop, UnknownRun, tool, toolbox
from plainloop.testing import ScriptedModel, call

A, B = call("refund", order="A"), call("refund", order="B")


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("nested", [False, True])
def test_no_write_that_was_chosen_before_a_message_starts(nested):
    bank = Bank(lambda: sent.append(Agent().send(agent.runs()[0].id, "Stop there.")))
    agent, goal, sent = bank.agent(name="clerk" if nested else None), orders([A, B]), []
    if nested:
        agent, goal = Agent(bank.model, tools=[agent]), orders(call("clerk", task=goal))
    result = agent.run(goal)
    assert (sent, bank.paid, bank.model.prompt.count("Stop there.")) == ([True], ["A"], 1)
    assert agent.send(result.id, "Too late.") is False


def test_a_run_does_not_end_without_having_seen_a_message():
    def answer_and_get_a_message(request):
        assert Agent().send(Agent().runs()[0].id, "In French, please.")
        return "Hello."

    model = ScriptedModel([answer_and_get_a_message, "Bonjour."])
    assert Agent(model).run("Greet me").answer == "Bonjour."
    assert model.requests[-1].messages[-1].text == "In French, please."


def test_an_approval_after_a_message_lets_the_call_run():
    bank = Bank()
    result = (agent := bank.agent(approve_writes=True)).run(orders(A))
    assert agent.send(result.id, "Hurry.")
    assert agent.pending()[0].later_messages == ["Hurry."]
    agent.resume(result.id, approve=result.pending)
    assert (bank.paid, bank.model.prompt.endswith("Hurry.")) == (["A"], True)


def test_an_unread_message_passes_to_the_next_turn():
    bank = Bank()
    stopped = (agent := bank.agent()).run(orders(A), thread="t", max_steps=1)
    assert agent.send(stopped.id, "PS: thanks.")
    agent.run("Hello?", thread="t")
    assert bank.model.prompt.endswith("PS: thanks.\nHello?")
    assert agent.send(stopped.id, "Too late.") is False


@pytest.mark.parametrize("sender_has_guard", [True, False])
def test_a_message_passes_the_guard_once(sender_has_guard):
    bank = Bank()
    guard = {Goal: lambda goal, _: goal.replace(text=goal.text.replace("4111", "[4111]"))}
    result = (agent := bank.agent(approve_writes=True, guard=guard)).run(orders(A))
    (agent if sender_has_guard else Agent()).send(result.id, "Card 4111")
    agent.resume(result.id, deny=result.pending)
    assert bank.model.prompt.endswith("Card [4111]")


def hide_cards(goal, context):
    if "stolen" in goal.text:
        raise Stop
    return goal.replace(text=goal.text.replace("4111", "[4111]"))


@pytest.mark.parametrize("is_handed_over", [True, False])
def test_a_message_passes_the_guard_of_each_agent_that_it_reaches(is_handed_over):
    bank = Bank()
    clerk = bank.agent(name="clerk", approve_writes=True, guard={Goal: hide_cards})
    tools = [Handoff(clerk) if is_handed_over else clerk]
    agent = Agent(Bank().model, tools=tools, guard={Goal: lambda goal, _: goal})
    calls = [call("transfer_to_clerk"), A] if is_handed_over else [call("clerk", task=orders(A))]
    result = agent.run(orders(*calls))
    for message in ("A stolen card", "Card 4111"):
        agent.send(result.id, message)
    assert agent.resume(result.id, deny=result.pending).reason == "guard"
    assert agent.resume(result.id, deny=result.pending).outcome == "done"
    assert (bank.model.prompt.endswith("Card [4111]"), "stolen" in bank.model.prompt) == (
        True,
        False,
    )


def test_an_answer_passes_the_guard_of_the_agent_that_was_handed_the_thread():
    model = Bank().model
    clerk = Agent(name="clerk", tools=[toolbox.ask_user], guard={Goal: hide_cards})
    agent = Agent(model, tools=[Handoff(clerk)])
    asked = agent.run(orders(call("transfer_to_clerk"), call("ask_user", question="?")), thread="t")
    assert agent.run("A stolen card", thread="t").reason == "guard"
    assert agent.run("Card 4111", thread="t").id == asked.id
    assert (model.prompt.endswith("Card [4111]"), "stolen" in model.prompt) == (True, False)


def test_a_bad_message_is_refused():
    result = (agent := Bank().agent(approve_writes=True)).run(orders(A), user="ann")
    for message, words in [(" ", "empty"), ("x" * 100_001, "at most"), (7, "text")]:
        with pytest.raises(SetupError, match=words):
            agent.send(result.id, message)
    for run_id, user in [("nope", None), (result.id, "bob")]:
        with pytest.raises(UnknownRun):
            agent.send(run_id, "Hi", user=user)
    assert agent.pending()[0].later_messages == []


def busy_agent(bank, **options):
    go_on = threading.Event()
    return bank.agent(tool(lambda: go_on.wait(), name="hold", read_only=True), **options), go_on


@pytest.mark.usefixtures("either_store")
def test_messages_to_a_busy_thread_are_recorded_at_once_and_taken_in_order():
    agent, go_on = busy_agent(bank := Bank())
    callers = []
    for goal in (orders(call("hold")), "one", "two", "three"):
        callers.append(in_background(lambda goal=goal: agent.run(goal, thread="t")))
        until(lambda: len(agent.runs()) == len(callers))
    go_on.set()
    assert [caller().outcome for caller in callers] == ["done"] * 4
    assert bank.model.prompt.endswith("one\nDone.\ntwo\nDone.\nthree")


def test_a_decision_waits_its_turn_behind_earlier_messages():
    agent, go_on = busy_agent(bank := Bank(), approve_writes=True)
    first = agent.run(orders(A), thread="t")
    withdraw = call("withdraw", call_id=first.pending[0].id)
    callers = []
    for goal in (orders(call("hold")), orders(withdraw)):
        callers.append(in_background(lambda goal=goal: agent.run(goal, thread="t")))
        until(lambda: len(agent.runs()) == 1 + len(callers))
    threading.Timer(0.2, go_on.set).start()
    with pytest.raises(SetupError, match="withdrawn"):
        agent.resume(first.id, approve=first.pending)
    assert ([caller().outcome for caller in callers], bank.paid) == (["done"] * 2, [])
