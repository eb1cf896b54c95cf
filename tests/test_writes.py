"""A write counts as not having happened only if the tool says so."""

import asyncio
import json
import socket
import urllib.request
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import aiohttp
import httpx
import msgspec
import pydantic
import pytest
from brain import Bank, Gateway, Obedient, orders
from provider import Raw
from stores import *  # noqa: F403

from plainloop import Agent, SetupError, ToolError, Transient, tool
from plainloop.testing import call

A, B = call("refund", order="A"), call("refund", order="B")
REWORDED = call("refund", order="A", note="again")
DOUBTS = [
    Gateway(502),
    TimeoutError(),
    ConnectionResetError(),
    json.JSONDecodeError("", "", 0),
    ExceptionGroup("", [httpx.ReadTimeout("")]),
    ExceptionGroup("", [Gateway(404), httpx.ConnectError(""), httpx.ReadError("")]),
]
FAILURES = [Gateway(404), ConnectionRefusedError(), KeyError("id"), GeneratorExit()]


def kinds(items):
    return [item.kind for item in items]


@pytest.mark.parametrize("calls", [[A, A], [[A, A]], [A, B, A], [[A, B], A]], ids=str)
def test_a_write_that_returned_does_not_run_again(calls):
    bank = Bank()
    assert bank.agent().run(orders(*calls)).outcome == "done"
    assert bank.paid.count("A") == 1
    assert "already succeeded" in bank.model.prompt


def test_a_model_that_insists_needs_staff():
    bank = Bank()
    result = (agent := bank.agent()).run(orders(A, A, A))
    assert ([item.approver for item in result.pending], bank.paid) == (["staff"], ["A"])
    assert agent.resume(result.id, approve=result.pending).outcome == "done"
    assert bank.paid == ["A", "A"]


@pytest.mark.parametrize("again", [A, REWORDED, B], ids=str)
@pytest.mark.parametrize("trouble", DOUBTS, ids=repr)
def test_a_doubt_holds_every_call_of_its_tool(trouble, again):
    bank = Bank(trouble)
    assert kinds(bank.agent().run(orders(A, again)).pending) == ["in_doubt", "approval"]
    assert bank.paid == ["A"]


@pytest.mark.parametrize("trouble", [*FAILURES, BaseExceptionGroup("", [SystemExit()])], ids=repr)
def test_another_failure_holds_only_the_same_call(trouble):
    bank = Bank(trouble)
    assert kinds(bank.agent().run(orders(A, B, A)).pending) == ["approval"]
    assert bank.paid == ["A", "B"]


@pytest.mark.parametrize("trouble", [ToolError("No funds."), Transient()], ids=repr)
def test_a_write_that_the_tool_declined_runs_again_under_its_key(trouble):
    bank = Bank(trouble)
    assert bank.agent(marks={"retries": 0}).run(orders(A, A)).pending == []
    assert (len(bank.paid), len(set(bank.keys))) == (2, 1)


@pytest.mark.parametrize(
    ("second", "items"),
    [(httpx.RemoteProtocolError(""), ["in_doubt"]), (ConnectionRefusedError(), [])],
    ids=repr,
)
def test_a_request_made_while_handling_a_4xx_is_judged_on_its_own(second, items):
    def sign_in_and_try_again():
        try:
            raise Gateway(401)
        except Gateway:
            raise second  # noqa: B904

    assert kinds(Bank(sign_in_and_try_again).agent().run(orders(A)).pending) == items


def post_with_httpx(url):
    return httpx.post(url, json={}, trust_env=False).raise_for_status().json()


def post_with_urllib(url):
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"{}"))


def post_with_aiohttp(url):
    async def post():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return await (await session.post(url, json={})).json()

    return asyncio.run(post())


CLIENTS = pytest.mark.parametrize("post", [post_with_httpx, post_with_urllib, post_with_aiohttp])


@CLIENTS
@pytest.mark.parametrize(
    ("first", "second", "is_doubt"),
    [
        ("refused", "dropped", True),
        ("refused", "unreadable", True),
        ("refused", "malformed", True),
        ("dropped", "refused", True),
        ("dropped", "404", True),
        ("refused", "404", False),
        ("404", "refused", False),
        ("unreadable", "404", False),  # as when the body of a 4xx is read before its status
    ],
)
def test_each_of_a_tools_requests_is_judged_on_its_own(post, first, second, is_doubt, provider):
    replies = {
        "dropped": Raw([b"{"], headers={"Content-Type": "application/json"}, drop=True),
        "unreadable": Raw([b"<html>"]),
        "malformed": Raw([b"{}"], headers={"X-Long": "a" * 200_000}),
        "404": Raw([b"x"], 404),
    }
    provider.check = lambda request: None
    provider.say(*(replies[way] for way in (first, second) if way in replies))

    def send(way):
        return post(provider.url if way in replies else f"http://127.0.0.1:{closed_port}")

    def try_twice():
        try:
            send(first)
        except Exception:
            send(second)

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed_port = unheard.getsockname()[1]
        assert bool(Bank(try_twice).agent().run(orders(A)).pending) == is_doubt


@CLIENTS
def test_real_clients_errors_are_told_apart(post, provider):
    def is_doubt(url):
        return bool(Bank(lambda: post(url)).agent().run(orders(A)).pending)

    provider.check = lambda request: None
    provider.say(Raw([b"x"], 504), Raw([b"<html>"]), Raw([b"{"], drop=True), Raw([b"x"], 409))
    assert [is_doubt(provider.url) for _ in range(4)] == [True, True, True, False]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert not is_doubt(f"http://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_call_that_waits_opens_no_second_item():
    bank = Bank()
    agent = bank.agent(approve_writes=True)
    first = agent.run(orders([A, A]), thread="t")
    assert agent.run(orders(A), thread="t").outcome == "done"
    assert agent.pending() == first.pending

    agent.run(orders(REWORDED), thread="t")
    one, other = agent.pending()
    assert (one.related, other.related) == ([str(other)], [str(one)])
    agent.resume(first.id, approve=one)
    assert bank.paid == ["A"]


def continued(way, agent, first, goal):
    if way == "thread":
        return agent.run(goal, thread="t")
    texts = [{"role": "user", "content": orders(A)}, {"role": "assistant", "content": str(first)}]
    return agent.run(goal, history=first.messages if way == "messages" else texts)


WAYS = pytest.mark.parametrize("way", ["thread", "messages", "texts"])


@WAYS
def test_after_an_answer_the_user_may_ask_anew(way):
    bank = Bank()
    first = (agent := bank.agent()).run(orders(A), thread="t" if way == "thread" else None)
    assert continued(way, agent, first, orders(A)).pending == []
    assert (bank.paid, len(set(bank.keys))) == (["A", "A"], 2)


@WAYS
@pytest.mark.parametrize("trouble", [Gateway(504), KeyError()], ids=repr)
def test_all_else_holds_for_the_whole_conversation(way, trouble):
    bank = Bank(trouble)
    first = (agent := bank.agent()).run(orders(A), thread="t" if way == "thread" else None)
    second = continued(way, agent, first, orders(A))
    assert (kinds(second.pending), bank.paid) == (["approval"], ["A"])
    agent.resume(second.id, approve=second.pending)
    assert (bank.paid, len(set(bank.keys))) == (["A", "A"], 1)


@WAYS
def test_a_waiting_approval_is_paid_once_however_the_conversation_goes_on(way):
    bank = Bank()
    agent = bank.agent(approve_writes=True)
    first = agent.run(orders(A), thread="t" if way == "thread" else None)
    continued(way, agent, first, orders(A))
    for item in agent.pending():
        agent.resume(item.run_id, approve=item)
    assert bank.paid == ["A"]


def test_a_history_from_another_store_keeps_its_doubt():
    bank = Bank(Gateway(504))
    first = bank.agent(store=":memory:").run(orders(A))
    assert bank.agent().run(orders(REWORDED), history=first.messages).outcome == "pending"


def test_other_conversations_are_not_held():
    bank = Bank(Gateway(504))
    (agent := bank.agent()).run(orders(A), thread="t", user="ann")
    assert agent.run(orders(A), thread="t", user="bob").pending == []
    assert len(set(bank.keys)) == 2


def test_a_repeatable_tool_keeps_its_key_until_something_new_is_meant():
    bank = Bank(Gateway(504))
    result = bank.agent(marks={"repeatable": True}).run(orders(A, A, A, B, A))
    first, retry, repeat, other, anew = bank.keys
    assert (first == retry == repeat, len({first, other, anew})) == (True, 3)
    assert result.pending == []  # the retry has settled the doubt


@pytest.mark.parametrize("turns", [[[A, A], [A]], [[A], [A], [A]], [[A, A, B, A]]], ids=str)
def test_a_key_that_has_returned_after_a_doubt_is_not_used_for_something_new(turns):
    bank = Bank(Gateway(504))
    agent = bank.agent(marks={"repeatable": True})
    for calls in turns:
        agent.run(orders(*calls), thread="t")
    first, retry, *_, anew = bank.keys
    assert (retry == first, anew == first) == (True, False)


def test_a_repeatable_tools_doubt_holds_other_arguments():
    bank = Bank(Gateway(504))
    assert bank.agent(marks={"repeatable": True}).run(orders(A, B)).outcome == "pending"
    assert bank.paid == ["A"]


def test_once_false_holds_nothing_back_and_still_leaves_a_doubt():
    bank = Bank(None, None, Gateway(504))
    result = bank.agent(marks={"once": False}).run(orders(A, A, A, B))
    assert (bank.paid, kinds(result.pending)) == (["A", "A", "A", "B"], ["in_doubt"])
    assert len(set(bank.keys)) == 4


ONCE = {"once": ["order"]}


@pytest.mark.usefixtures("either_store")
def test_once_holds_across_users_and_outlives_the_run():
    bank = Bank()
    agent = bank.agent(marks=ONCE)
    agent.delete(id=agent.run(orders(A), user="ann").id)
    second = agent.run(orders(REWORDED), user="bob")
    third = agent.run(orders(A), user="cy")
    assert agent.run(orders(B), user="bob").outcome == "done"

    agent.resume(second.id, approve=second.pending)
    assert (bank.paid, len(set(bank.keys))) == (["A", "B", "A"], 3)
    # That approval was given without knowing of the second refund.
    assert agent.resume(third.id, approve=third.pending).outcome == "pending"


def test_once_leaves_no_value_in_the_store():
    agent = Bank().agent(marks=ONCE)
    agent.delete(id=agent.run(orders(call("refund", order="ZEBRA-1"))).id)
    agent.close()
    assert b"ZEBRA" not in Path(".plainloop/store.db").read_bytes()


def test_once_is_free_again_if_the_tool_declined():
    bank = Bank(ToolError("Later."))
    agent = bank.agent(marks=ONCE)
    assert [agent.run(orders(A)).outcome for _ in range(3)] == ["done", "done", "pending"]
    assert len(set(bank.keys)) == 1


def test_two_approvals_of_one_effect_pay_once():
    bank = Bank()
    agent = bank.agent(marks=ONCE, approve_writes=True)
    results = [agent.run(orders(A), user=user) for user in ("ann", "bob")]
    outcomes = [agent.resume(each.id, approve=each.pending).outcome for each in results]
    assert (outcomes, bank.paid) == (["done", "pending"], ["A"])


@pytest.mark.parametrize("once", ["order", [], ["id"], [1]], ids=str)
def test_once_must_name_parameters(once):
    with pytest.raises(SetupError, match="once of refund"):
        tool(Bank().refund, once=once)


def test_an_approval_covers_what_a_closure_holds():
    paid = []

    def payer(account):
        calls = 0

        def pay():
            nonlocal calls
            calls += 1
            paid.append(account)

        return Agent(Bank().model, tools=[pay], approve_writes=True)

    sandbox = payer("sandbox")
    first, second = (sandbox.run(orders(call("pay"))) for _ in range(2))
    assert payer("live").resume(first.id, approve=first.pending).outcome == "pending"
    assert payer("sandbox").resume(second.id, approve=second.pending).outcome == "done"
    assert paid == ["sandbox"]


class Line(pydantic.BaseModel):
    amount: Decimal
    id: UUID = pydantic.Field(default_factory=uuid4)


class Basket(msgspec.Struct):
    total: Decimal


@dataclass
class Seats:
    numbers: frozenset[int]


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ({"lines": [{"amount": "149.00"}]}, {"lines": [{"amount": 149}]}),
        ({"ids": [0, 8, 16]}, {"ids": [16, 8, 0]}),  # they collide, so a set keeps their order
        ({"seats": {"numbers": [0, 8]}}, {"seats": {"numbers": [8, 0]}}),
        ({}, {"fee": "0.50"}),
        ({"fee": "12345678901234567891"}, {"fee": "12345678901234567891.0"}),
        ({"basket": {"total": "149.00"}}, {"basket": {"total": 149}}),
        ({"at": "2026-01-01T10:00:00+01:00"}, {"at": "2026-01-01T09:00:00Z"}),
    ],
    ids=str,
)
def test_equal_values_of_any_type_make_the_same_call(first, again):
    paid = []

    def pay(
        lines: list[Line] | None = None,
        ids: set[int] | None = None,
        seats: Seats | None = None,
        fee: Decimal = Decimal("0.5"),
        basket: Basket | None = None,
        at: datetime | None = None,
    ):
        paid.append(fee)

    Agent(Obedient(), tools=[pay]).run(orders(call("pay", **first), call("pay", **again)))
    assert len(paid) == 1


def test_decimals_that_one_float_stands_for_make_different_calls():
    paid = []

    def pay(wei: Decimal):
        paid.append(wei)

    amounts = [10**20, 10**20 + 1]
    Agent(Obedient(), tools=[pay]).run(orders(*(call("pay", wei=str(each)) for each in amounts)))
    assert paid == amounts
