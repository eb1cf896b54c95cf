"""A flow does not repeat a write that failed in doubt, and that a person then decides about."""

import pytest
from brain import Bank

from plainloop import Context, Flow, Node, Wait, tool
from plainloop.evals import replay
from plainloop.testing import ScriptedModel


def paying(bank, **options):
    def pay(context: Context) -> str:
        return bank.refund("A", context)

    return Node("pay", pay, then="receipt", **options)


def receipt(pay: str) -> str:
    return f"Receipt: {pay}"


RECEIPT = Node("receipt", receipt, read_only=True)


def pausing(**options):
    return Node("pause", lambda: Wait("go"), read_only=True, **options)


@pytest.mark.parametrize("retried_first", [False, True])
def test_a_recorded_result_becomes_the_nodes(retried_first):
    bank = Bank(TimeoutError())
    flow = Flow(paying(bank), RECEIPT)
    stopped = flow.run("Pay.")
    if retried_first:
        assert flow.resume(stopped.id).outcome == "pending"
    result = flow.resume(stopped.id, results={stopped.pending[0]: "it went through"})
    assert (result.answer, bank.paid) == ("Receipt: it went through", ["A"])
    assert [action.name for action in result.actions] == ["pay", "receipt"]
    assert flow.pending() == []
    assert [run.same for run in replay(flow, result.id)] == [True]


@pytest.mark.parametrize("retried_first", [False, True])
def test_an_approval_runs_it_once_more(retried_first):
    bank = Bank(TimeoutError())
    flow = Flow(paying(bank), RECEIPT)
    stopped = flow.run("Pay.")
    if retried_first:
        flow.resume(stopped.id)
    result = flow.resume(stopped.id, approve=stopped.pending)
    assert (result.answer, bank.paid) == ("Receipt: refunded A", ["A", "A"])


def test_the_model_does_not_fill_in_a_settled_write_anew():
    bank = Bank(TimeoutError())
    model = ScriptedModel(['{"order": "A"}', '{"order": "A", "note": "again"}'])
    flow = Flow(Node("pay", tool(bank.refund), then="receipt"), RECEIPT, model=model)
    stopped = flow.run("Pay.")
    result = flow.resume(stopped.id, results={stopped.pending[0]: "paid"})
    assert (result.answer, bank.paid) == ("Receipt: paid", ["A"])


def test_a_doubt_is_settled_while_another_branch_waits():
    bank = Bank(TimeoutError())
    start = Node("start", lambda: 1, read_only=True, then=["pay", "pause"])
    flow = Flow(start, paying(bank), pausing(then="receipt"), RECEIPT)
    run_id = flow.run("Pay.").id
    flow.resume(run_id, results={flow.pending(kind="in_doubt")[0]: "paid"})
    assert (flow.deliver("go", 1).answer, bank.paid) == ("Receipt: paid", ["A"])


def test_a_later_retry_of_a_settled_write_needs_approval():
    bank = Bank(TimeoutError())
    flow = Flow(paying(bank, on_failure="pause"), pausing(then="pay"), RECEIPT)
    run_id = flow.run("Pay.").id
    flow.resume(run_id, results={flow.pending(kind="in_doubt")[0]: "paid"})
    result = flow.deliver("go", 1)
    assert ([item.kind for item in result.pending], bank.paid) == (["approval"], ["A"])


def test_a_later_retry_of_a_repeatable_write_keeps_its_key():
    bank = Bank(TimeoutError())
    pay = paying(bank, on_failure="pause", repeatable=True)
    flow = Flow(pay, pausing(then="pay"), RECEIPT)
    run_id = flow.run("Pay.").id
    flow.resume(run_id, results={flow.pending(kind="in_doubt")[0]: "paid"})
    assert flow.deliver("go", 1).outcome == "done"
    first, second = bank.keys
    assert first == second
