"""A doubt stays until someone settles it."""

import asyncio
from datetime import timedelta

import pytest
from brain import Bank, Gateway, orders
from stores import *  # noqa: F403

from plainloop import Agent, SetupError
from plainloop.testing import ScriptedModel, call

A, B = call("refund", order="A"), call("refund", order="B")


@pytest.mark.usefixtures("either_store")
def test_it_outlasts_new_messages_cancelling_and_deletion():
    agent = Bank(Gateway(504)).agent()
    first = agent.run(orders(A), thread="t", user="ann", metadata={"ticket": 7})
    agent.run("Hello? " * 50, thread="t", user="ann")
    agent.cancel(first.id)
    assert agent.delete(older_than=timedelta(0)) == 1
    with pytest.raises(SetupError, match="outcome is unknown"):
        agent.delete(user="ann")

    agent.run("Anyone? " * 50, thread="t", user="ann")
    [doubt] = agent.pending(user="ann", kind="in_doubt", name="refund", metadata={"ticket": 7})
    assert (doubt.run_id, doubt.thread, doubt.approver) == (first.id, "t", "staff")
    assert doubt.later_messages == ["Anyone? " * 50]
    assert agent.pending(user="bob") == agent.pending(limit=0) == []
    agent.resume(first.id, deny=doubt)
    assert (agent.pending(), agent.delete(user="ann")) == ([], 2)


def test_settling_asks_no_model_and_the_next_turn_is_told():
    bank = Bank(Gateway(504))
    first = bank.agent().run(orders(A), thread="t", deps=object())
    settled = Agent().resume(first.id, results={first.pending[0]: "12345"})
    assert (settled.outcome, settled.actions[0].result, settled.pending) == ("done", "12345", [])
    for _ in range(2):
        bank.agent().run("Well?", thread="t")
        assert bank.model.prompt.count("12345") == 1


@pytest.mark.parametrize("later", [False, True])
def test_approving_runs_it_again_under_its_key(later):
    bank = Bank(Gateway(504))
    first = (agent := bank.agent()).run(orders(A), thread="t")
    if later:
        agent.run("Hello?", thread="t")
    for _ in range(2):
        assert agent.resume(first.id, approve=first.pending).outcome == "done"
    assert (bank.paid, len(set(bank.keys)), agent.pending()) == (["A", "A"], 1, [])


@pytest.mark.parametrize(("held", "paid"), [(A, ["A"]), (B, ["A", "B"])], ids=str)
@pytest.mark.parametrize("same_run", [True, False])
def test_a_held_call_goes_on_once_the_doubt_is_settled(same_run, held, paid):
    bank = Bank(Gateway(504))
    last = (agent := bank.agent()).run(orders(A, *[held] * same_run), thread="t")
    if not same_run:
        last = agent.run(orders(held), thread="t")
    [doubt] = agent.pending(kind="in_doubt")
    agent.resume(doubt.run_id, results={doubt: "refunded"})
    assert (agent.result(last.id).outcome, bank.paid, agent.pending()) == ("done", paid, [])


def test_approving_a_doubt_and_its_retry_together_pays_once_more():
    bank = Bank(Gateway(504))
    result = (agent := bank.agent()).run(orders(A, A))
    assert agent.resume(result.id, approve=result.pending).outcome == "done"
    assert bank.paid == ["A", "A"]


def test_a_doubt_that_is_left_unknown_still_holds_the_same_call():
    bank = Bank(Gateway(504))
    result = (agent := bank.agent()).run(orders(A, A))
    result = agent.resume(result.id, deny=result.pending[0])
    assert ([item.kind for item in result.pending], bank.paid) == (["approval"], ["A"])


@pytest.mark.parametrize(("verb", "paid"), [("approve", ["A", "A"]), ("deny", ["A"])])
def test_a_finished_sub_agents_doubt_is_decided_at_the_top(verb, paid):
    bank = Bank(Gateway(504))
    director = Agent(bank.model, tools=[bank.agent(name="clerk")])
    result = director.run(orders(call("clerk", task=orders(A))))
    assert (result.outcome, director.pending()) == ("done", result.pending)
    assert director.resume(result.id, **{verb: result.pending}).pending == []
    assert (director.pending(), bank.paid) == ([], paid)


def test_a_write_under_way_is_no_item_until_its_task_is_cancelled():
    async def main():
        began = asyncio.Event()

        async def pay():
            began.set()
            await asyncio.sleep(60)

        agent = Bank().agent(pay)
        task = asyncio.create_task(agent.arun(orders(call("pay"))))
        await began.wait()
        during = await agent.apending()
        task.cancel()
        await asyncio.wait([task])
        return during, [item.kind for item in await agent.apending()]

    assert asyncio.run(main()) == ([], ["in_doubt"])


def test_the_summary_of_a_denied_doubt_still_warns_of_it():
    def pay() -> None:
        raise TimeoutError

    agent = Agent(ScriptedModel([call("pay"), "I cannot tell."]), tools=[pay])
    result = agent.run("Pay.")
    summary = agent.resume(result.id, deny=result.pending).summary
    assert "nothing for certain" in summary
