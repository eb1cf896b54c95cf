import itertools

import pytest
from provider import call
from pydantic import BaseModel

from plainloop import Agent, tool


@pytest.mark.parametrize(("cycle", "steps"), [("A", 5), ("AB", 7), ("ABC", 9)])
def test_circles_get_a_nudge_then_an_answer_only_turn_then_stop(shop, provider, cycle, steps):
    orders = itertools.cycle(cycle)
    provider.say(lambda _: call("lookup", order_id=next(orders)))
    result = shop.agent().run("Go")

    assert (result.reason, result.steps, len(shop.lookups)) == ("repeating", steps, steps - 1)
    nudged, last = provider.requests[-2:]
    assert "repeating" in nudged["messages"][-1]["content"]
    assert (nudged.get("tool_choice"), last["tool_choice"]) == (None, "none")
    assert last["tools"] == provider.requests[0]["tools"]


def test_the_answer_only_turn_can_end_the_run(shop, provider):
    provider.say(lambda r: "It is 149." if r.get("tool_choice") else call("lookup", order_id="A"))
    assert shop.agent().run("Go").answer == "It is 149."


def test_honest_polling_goes_on(provider):
    states = iter(["1%", "1%", "50%", "60%", "50%", "60%", "70%", "70%", "80%", "done"])
    poll = tool(name="poll", read_only=True)(lambda: next(states))
    provider.say(*[call("poll")] * 10, "Finished.")
    assert Agent(provider.model(), tools=[poll]).run("Go").answer == "Finished."
    assert "repeating" not in str(provider.requests[-1])


def test_checking_after_each_new_step_is_not_a_circle(shop, provider):
    for amount in range(6):
        provider.say(call("refund", order_id="A", amount=amount), call("lookup", order_id="A"))
    provider.say("Done.")
    shop.agent().run("Go")
    assert "repeating" not in str(provider.requests[-1])


def test_a_write_asked_for_again_runs_only_with_approval(shop, provider):
    spellings = [149, "149", 149.0]
    provider.say(*(call("refund", amount=amount, order_id="A") for amount in spellings), "Done.")
    agent = shop.agent()
    result = agent.run("Go")
    assert "already succeeded" in provider.results()[1]
    assert (result.outcome, shop.refunds) == ("pending", [("A", 149)])
    assert "repeatable=True" in result.summary
    agent.resume(result.id, approve=result.pending)
    assert len(shop.refunds) == 2


def test_the_model_is_told_of_the_writes_in_between(shop, provider):
    provider.say(*(call("refund", order_id=order, amount=1) for order in "ABA"), "Done.")
    assert shop.agent().run("Go").outcome == "done"
    assert shop.refunds == [("A", 1), ("B", 1)]
    assert 'since: refund(order_id="B", amount=1)' in provider.results()[-1]


def test_a_turn_of_writes_asked_for_again_does_not_run(shop, provider):
    provider.say(lambda _: [call("refund", order_id=order, amount=1) for order in "AB"])
    assert len(shop.agent().run("Go").pending) == len(shop.refunds) == 2


def test_the_same_nested_arguments_in_another_spelling_are_a_repeat(provider):
    class Payment(BaseModel):
        amount: int
        currency: str = "CNY"

    paid = []

    def pay(payment: Payment):
        paid.append(payment.amount)

    spellings = [{"amount": 149}, {"amount": "149"}, {"currency": "CNY", "amount": 149}]
    provider.say(*(call("pay", payment=payment) for payment in spellings))
    assert (Agent(provider.model(), tools=[pay]).run("Go").outcome, paid) == ("pending", [149])
