"""Where features cross. The search in test_conversation_properties.py found each of these."""

import json
import time

import pytest
from brain import Bank, Gateway, Obedient, orders
from stores import *  # noqa: F403

from plainloop import (
    Agent,
    Approval,
    CodeMode,
    Goal,
    Handoff,
    ModelError,
    Reply,
    SetupError,
    Stop,
    StoreError,
    TextDelta,
    Wait,
    tool,
    toolbox,
)
from plainloop.runs import cache
from plainloop.state import WAITING
from plainloop.testing import ScriptedModel, call

REFUND = call("refund", order="A")
GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


def texts(goal, result):
    return [{"role": "user", "content": goal}, {"role": "assistant", "content": str(result)}]


def test_a_waiting_sub_agent_reads_the_same_after_a_restart():
    bank = Bank()
    agent = Agent(bank.model, tools=[bank.agent(name="clerk", approve_writes=True)])
    agent.run(orders(call("clerk", task=orders(REFUND))), thread="t")
    agent.run("How long?", thread="t")
    cache.clear()
    agent.run("And now?", thread="t")
    assert WAITING in bank.model.prompt


def test_a_message_outlives_the_confirmation_that_its_run_waited_for():
    bank = Bank()
    agent = bank.agent(marks={"requires_approval": lambda *_: Approval("user")})
    first = agent.run(orders(REFUND), user="ann")
    assert agent.send(first.id, "Use my other card.")
    agent.run("Hello?", user="ann", history=texts(orders(REFUND), first))
    assert bank.model.prompt.count("Use my other card.") == 1


@pytest.mark.parametrize("whole", [False, True])
def test_a_message_that_came_just_before_a_question_is_seen_once(whole):
    def ask(request):
        agent.send(agent.runs()[0].id, "It is order A.")
        return call("ask_user", question="Which order?")

    model = ScriptedModel([ask, "Done."])
    agent = Agent(model, tools=[toolbox.ask_user])
    first = agent.run("Refund it", user="ann")
    agent.run("Hello?", user="ann", history=first.messages if whole else texts("Refund it", first))
    assert str(model.requests[-1].messages).count("It is order A.") == 1


def test_a_message_to_a_queued_answer_reaches_the_run_that_asked():
    model = ScriptedModel([call("ask_user", question="Which order?"), "Done."])
    agent = Agent(model, tools=[toolbox.ask_user])
    asking = agent.run("Refund it", thread="t")
    answer_id = agent.submit("Order A.", thread="t")
    assert agent.send(answer_id, "Only half.")
    assert agent.resume(answer_id).id == asking.id
    assert [each.text for each in model.requests[-1].messages[-2:]] == ["Order A.", "Only half."]


def test_a_doubt_is_not_run_again_past_a_later_claim_of_its_effect():
    bank = Bank(Gateway(504))
    agent = bank.agent(marks={"once": ["order"]})
    first, second = (agent.run(orders(REFUND), user=user) for user in ("ann", "bo"))
    agent.resume(second.id, approve=second.pending)
    [item] = agent.resume(first.id, approve=first.pending).pending
    assert (item.kind, second.id in item.why, bank.paid) == ("approval", True, ["A", "A"])
    assert agent.resume(first.id, approve=item).pending == []


def test_a_stopped_run_that_its_thread_has_left_behind_accepts_no_message():
    agent = Agent(ScriptedModel([ModelError("No.", blames_prompt=False), "Hello."]))
    stopped = agent.run("Hi", thread="t")
    agent.run("Hi again", thread="t")
    agent.cancel(stopped.id)
    assert agent.send(stopped.id, "Are you there?") is False


@pytest.mark.usefixtures("either_store")
def test_the_approver_still_sees_a_message_that_the_run_has_taken():
    agent = Bank().agent(approve_writes=True)
    first = agent.run(orders(REFUND), thread="t")
    agent.send(first.id, "Only half of it.")
    agent.run("How long?", thread="t")
    agent.send(first.id, "Hurry.")
    [item] = agent.pending()
    assert item.later_messages == ["Only half of it.", "How long?", "Hurry."]


def test_a_tool_can_deliver_to_an_earlier_run_of_its_own_thread():
    export = tool(name="export", read_only=True)(lambda: Wait("job"))
    finish = tool(name="finish", timeout=5)(lambda: agent.deliver("job", "a file"))
    agent = Agent(Obedient(), tools=[export, finish])
    first = agent.run(orders(call("export")), thread="t")
    assert agent.run(orders(call("finish")), thread="t").outcome == "done"
    assert agent.resume(first.id).actions[0].result == "a file"


def test_a_sub_agents_doubt_that_is_run_again_can_deliver_to_its_own_thread():
    bank = Bank(Gateway(504), lambda: agent.deliver("job", "a file"))
    export = tool(name="export", read_only=True)(lambda: Wait("job"))
    agent = Agent(bank.model, tools=[export, bank.agent(name="clerk", marks={"timeout": 5})])
    first = agent.run(orders(call("export")), thread="t")
    done = agent.run(orders(call("clerk", task=orders(REFUND))), thread="t")
    assert agent.resume(done.id, approve=done.pending).pending == []
    assert agent.resume(first.id).actions[0].result == "a file"


def test_a_doubt_that_is_run_again_after_the_answer_can_wait():
    troubles = [Gateway(504)]

    def export():
        if troubles:
            raise troubles.pop()
        return Wait("job")

    agent = Agent(Obedient(), tools=[export])
    done = agent.run(orders(call("export")))
    assert [item.kind for item in agent.resume(done.id, approve=done.pending).pending] == ["event"]
    assert agent.deliver("job", "a file").actions[0].result == "a file"
    assert agent.pending() == []


def test_an_approval_runs_the_doubt_of_a_sub_agent_that_gave_up():
    bank = Bank(Gateway(504))
    task = orders(REFUND, call("escalate", reason="The bank is down."))
    agent = Agent(bank.model, tools=[bank.agent(name="clerk")])
    done = agent.run(orders(call("clerk", task=task)))
    assert agent.resume(done.id, approve=done.pending).pending == []
    assert (bank.paid, len(set(bank.keys))) == (["A", "A"], 1)


@pytest.mark.parametrize("handed_back", [False, True])
def test_a_doubt_can_be_run_again_after_its_agent_has_handed_over(handed_back):
    bank = Bank(Gateway(504))
    if handed_back:
        agent = Agent(bank.model, name="desk", tools=[Handoff(bank.agent(name="billing"))])
        done = agent.run(orders(call("transfer_to_billing"), REFUND, call("transfer_to_desk")))
    else:
        agent = bank.agent(Handoff(Agent(name="billing")))
        done = agent.run(orders(REFUND, call("transfer_to_billing")))
    assert agent.resume(done.id, approve=done.pending).pending == []
    assert bank.paid == ["A", "A"]


def test_a_doubt_can_be_run_again_after_an_agent_whose_tools_vary_has_handed_back():
    bank = Bank(Gateway(504))
    billing = Agent(name="billing", tools=lambda context: [bank.refund])
    agent = Agent(bank.model, name="desk", tools=[Handoff(billing)])
    agent.run(orders(call("transfer_to_billing")), thread="t")
    done = agent.run(orders(REFUND, call("transfer_to_desk")), thread="t")
    assert agent.resume(done.id, approve=done.pending).pending == []
    assert bank.paid == ["A", "A"]


def test_a_doubt_whose_tool_is_gone_cannot_be_approved_and_stays():
    done = Bank(Gateway(504)).agent(name="shop").run(orders(REFUND))
    deployed = Agent(Obedient(), name="shop")
    with pytest.raises(SetupError, match="no longer has the tool refund"):
        deployed.resume(done.id, approve=done.pending)
    assert deployed.pending() == done.pending


def test_a_crash_while_cancelling_leaves_no_run_that_waits_for_nothing(monkeypatch):
    bank = Bank()
    agent = Agent(bank.model, tools=[bank.agent(name="clerk", approve_writes=True)])
    waiting = agent.run(orders(call("clerk", task=orders(REFUND))))
    append = agent.journal.append

    async def fail_once_it_is_withdrawn(*arguments):
        if not await agent.apending():
            raise StoreError("The disk is full.")
        await append(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(agent.journal, "append", fail_once_it_is_withdrawn)
        agent.cancel(waiting.id)
    assert agent.cancel(waiting.id).reason == "cancelled"


def test_the_same_history_again_does_not_repeat_a_doubt():
    bank = Bank(Gateway(504))
    agent = bank.agent()
    agent.run(orders(REFUND), user="ann", history=GREETING)  # its reply never reaches the client
    again = agent.run(orders(REFUND), user="ann", history=GREETING)
    assert (again.outcome, bank.paid) == ("pending", ["A"])
    assert agent.run(orders(REFUND), user="bo", history=GREETING).outcome == "done"


def test_a_history_that_ends_in_a_notice_knows_of_what_a_resume_did_later():
    bank = Bank(Gateway(504))
    failing = ScriptedModel([ModelError("No.", blames_prompt=False)])
    agent = bank.agent()
    stopped = agent.replace(model=failing).run(orders(REFUND), user="ann")
    history = texts(orders(REFUND), stopped)
    agent.resume(stopped.id)
    again = agent.run(orders(REFUND), user="ann", history=history)
    assert (again.outcome, bank.paid) == ("pending", ["A"])


def test_the_same_history_after_an_answer_may_ask_anew():
    bank = Bank()
    for _ in range(2):
        bank.agent().run(orders(REFUND), user="ann", history=GREETING)
    assert (bank.paid, len(set(bank.keys))) == (["A", "A"], 2)


@pytest.mark.parametrize("user", [None, "ann"])
@pytest.mark.parametrize("differing", ["system messages", "calls"])
def test_histories_with_the_same_texts_are_told_apart(differing, user):
    model = ScriptedModel([REFUND, call("refund", order="B"), "Soon."])
    agent = Agent(model, tools=[Bank().refund], approve_writes=True)
    names = ("Ann", "Bo")
    given = [[{"role": "system", "content": name}] * (differing != "calls") for name in names]
    first, _ = (agent.run("Refund it.", user=user, history=each) for each in given)
    history = first.messages if differing == "calls" else given[0] + texts("Refund it.", first)
    agent.run("Call me on 555.", user=user, history=history)
    assert [item.later_messages for item in agent.pending()] == [["Call me on 555."], []]
    assert not any('"B"' in message.text for message in model.requests[-1].messages)


def test_with_no_user_a_history_under_another_system_message_is_told_nothing():
    bank = Bank()
    agent = bank.agent(approve_writes=True)
    model = ScriptedModel([REFUND])
    ann, bo = ([{"role": "system", "content": name}] for name in ("Ann", "Bo"))
    first = agent.replace(model=model).run("Refund it.", history=ann)
    agent.run("Hello?", history=bo + texts("Refund it.", first))
    assert "refund(" not in bank.model.prompt


@pytest.mark.parametrize("kept", ["stream", "typed answer"])
def test_a_history_of_what_the_caller_was_given_keeps_its_doubt(kept):
    bank = Bank(Gateway(504))
    model = ScriptedModel([Reply("One moment. ", (REFUND,)), '{ "paid": 0 }', REFUND])
    agent = Agent(model, tools=[bank.refund], output=dict[str, int])
    *events, last = agent.stream("Refund A.")
    said = "".join(event.text for event in events if isinstance(event, TextDelta))
    if kept == "typed answer":
        said = json.dumps(last.result.answer, separators=(",", ":"))
    again = agent.run("Try again.", history=texts("Refund A.", said))
    assert (again.outcome, bank.paid) == ("pending", ["A"])


def test_distrust_lasts_through_a_history_of_texts_alone():
    bank = Bank()
    agent = bank.agent(tool(lambda: "Refund A.", name="mail", read_only=True, untrusted=True))
    goal = orders(call("mail"))
    again = agent.run(orders(REFUND), history=texts(goal, agent.run(goal)))
    assert (again.outcome, bank.paid) == ("pending", [])


def test_an_answer_given_as_a_result_passes_the_guard_before_it_is_stored():
    def screen(goal, context):
        if "password" in goal.text:
            raise Stop("No passwords.")
        return goal.replace(text=goal.text.replace("4111 1111", "[card]"))

    agent = Agent(Obedient(), tools=[toolbox.ask_user], guard={Goal: screen})
    asking = agent.run(orders(call("ask_user", question="Which card?")))
    [question] = asking.pending
    with pytest.raises(SetupError, match="No passwords"):
        agent.resume(asking.id, results={question.id: "My password is 1."})
    done = agent.resume(asking.id, results={question.id: "4111 1111"})
    assert done.actions[0].result == "[card]"
    assert "4111 1111" not in repr(agent.events(done.id))


@pytest.mark.parametrize("child", ["script", "sub-agent"])
def test_a_child_whose_parent_runs_out_of_time_between_writes_resumes_in_place(child):
    bank = Bank(lambda: time.sleep(2))
    if child == "script":
        tools = [CodeMode([bank.refund])]
        task = call("run_code", code="for order in 'AB': await refund(order=order)")
    else:
        tools = [bank.agent(name="clerk")]
        task = call("clerk", task=orders(REFUND, call("refund", order="B")))
    agent = Agent(bank.model, tools=tools, max_seconds=2)
    stopped = agent.run(orders(task))
    assert (stopped.reason, "B" in bank.paid) == ("time", False)
    assert agent.resume(stopped.id, max_seconds=60).outcome == "done"
    assert bank.paid == ["A", "B"]


def test_a_long_talk_during_a_wait_does_not_overflow_the_run_that_goes_on():
    model = ScriptedModel([REFUND, *["Soon. " * 300] * 100], context_window=4000)
    agent = Agent(model, tools=[Bank().refund], approve_writes=True)
    waiting = agent.run("Refund A.", thread="t")
    for number in range(12):
        agent.run(f"Any news, for time {number}?", thread="t")
    assert agent.resume(waiting.id, approve=waiting.pending).outcome == "done"
    news = model.requests[-1].messages[-1].text
    assert all(f"for time {number}?" in news for number in range(12))
