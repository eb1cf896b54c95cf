"""A hand-off keeps the thread with the new agent, under the first one's rules."""

import pytest
from brain import Bank, Obedient, orders

from plainloop import Agent, Call, Handoff, Memory, SetupError, TextDelta, ToolError
from plainloop.testing import ScriptedModel, call

A, TRANSFER = call("refund", order="A"), call("transfer_to_billing")


def team(**options):
    bank = Bank()
    billing = bank.agent(name="billing", instructions="You do billing.")
    return bank, Agent(
        Obedient(answer="Triage."), name="triage", tools=[Handoff(billing)], **options
    )


def test_the_new_agent_sees_the_conversation_streams_and_keeps_the_thread():
    bank, triage = team()
    triage.run("My order is A.", thread="t")
    *events, last = triage.stream(orders(TRANSFER, A), thread="t")
    assert (last.result.agent, bank.paid) == ("billing", ["A"])
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Done."]
    assert "My order is A." in bank.model.prompt
    assert bank.model.requests[-1].instructions.startswith("You do billing.")

    assert team()[1].run("Thanks", thread="t").agent == "billing"
    assert triage.run(orders(call("transfer_to_triage")), thread="t").answer == "Triage."
    assert triage.run("Hi", thread="t").agent == "triage"


def test_the_gate_and_the_budget_carry_over_to_later_turns_and_resumes():
    bank, triage = team(approve_writes=True, max_steps=2)
    triage.run(orders(TRANSFER), thread="t")
    waiting = triage.run(orders(A), thread="t")
    assert triage.resume(waiting.id, approve=waiting.pending).agent == "billing"
    assert bank.paid == ["A"]
    assert team(max_steps=2)[1].run(orders(TRANSFER, A)).reason == "steps"


def test_a_guard_carries_over():
    def no_refunds(call, context):
        if call.name == "refund":
            raise ToolError("No.")

    bank, triage = team(guard={Call: no_refunds})
    triage.run(orders(TRANSFER, A), thread="t")
    triage.run(orders(A), thread="t")
    assert bank.paid == []


def test_only_an_agent_that_was_handed_a_thread_may_read_it():
    bank, triage = team()
    triage.run("A secret", thread="t")
    with pytest.raises(SetupError, match="belongs to the agent named 'triage'"):
        bank.agent(name="billing").run("Hi", thread="t")
    triage.run(orders(TRANSFER), thread="t")
    assert bank.agent(name="billing").run("Hi", thread="t").outcome == "done"
    assert triage.run("Hi", thread="t").agent == "billing"


def test_a_ring_of_hand_offs_leaves_the_first_agent_as_it_was():
    model = Obedient()
    desk = Agent(model, name="desk", tools=lambda context: [Handoff(sales)])
    legal = Agent(name="legal", tools=[Handoff(desk)])
    sales = Agent(name="sales", tools=[Handoff(legal)])
    ring = [call(f"transfer_to_{name}") for name in ("sales", "legal", "desk", "legal")]
    assert desk.run(orders(*ring), thread="t").agent == "desk"
    assert model.requests[-1].tools == model.requests[0].tools
    assert desk.run("Hi", thread="t").outcome == "done"


@pytest.mark.parametrize("is_listed", [True, False])
def test_the_answer_has_the_new_agents_type_though_the_first_one_varies(is_listed):
    handoff = Handoff(Agent(Obedient(answer="[1]"), name="billing", output=list[int]))
    tools = [handoff] if is_listed else lambda context: [handoff]
    triage = Agent(Obedient(), name="triage", instructions=lambda context: "Hi.", tools=tools)
    assert triage.run(orders(TRANSFER)).answer == [1]


def test_the_new_agent_recalls_from_its_memory_at_once():
    memory, model = Memory(), Obedient()
    memory.remember("The user's transfer_to_billing code is 77.", user="ann")
    handoff = Handoff(Agent(name="billing", memory=memory))
    Agent(model, tools=[handoff]).run(orders(TRANSFER), user="ann")
    assert model.prompt.count("code is 77") == 1


def test_a_run_that_goes_on_late_moves_the_thread_once():
    billing = Agent(ScriptedModel(["Hi.", "Hi.", call("transfer_to_triage")]), name="billing")
    model = ScriptedModel([A, "Soon.", TRANSFER, "Back.", "Still here."])
    triage = Agent(
        model, name="triage", tools=[Bank().refund, Handoff(billing)], approve_writes=True
    )
    waiting = triage.run("Refund A.", thread="t")
    triage.run("How long?", thread="t")
    assert triage.resume(waiting.id, approve=waiting.pending).agent == "billing"
    answering = [triage.run("Hello", thread="t").agent for _ in range(3)]
    assert answering == ["billing", "triage", "triage"]
