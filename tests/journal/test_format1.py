"""Stores that plainloop 0.1.0 wrote open whole. support/format1_app.py says what is in them."""

import contextlib
import json
import sqlite3
import sys
from datetime import UTC, datetime, timedelta

import format1_app
import pytest
from brain import Bank, Gateway, Obedient, orders
from format1_app import HERE, PAID, flow, shop
from postgres import postgres_server, postgres_url  # noqa: F401
from provider import check_strictly
from served import TOKEN, on_a_port

from plainloop import Agent, Memory, Quota, SetupError, Wait, tool
from plainloop._util.aio import block_on
from plainloop.cli import main
from plainloop.events import Asked
from plainloop.messages import as_openai
from plainloop.runs import cache
from plainloop.runs.trace import requests_of
from plainloop.testing import call
from plainloop.web import App

APPROVALS = {
    "plan": 'refund(order="B")',
    "approval": 'refund(order="C")',
    "plain function": 'send_receipt(order="C")',
    "sub-agent": 'refund(order="D")',
    "flow": 'refund(order="F")',
}
DOUBTS = {
    "timed out": ("wire", "G"),
    "superseded": ("wire", "H"),
    "cancelled": ("pay", "I"),
    "crashed": ("pay", "J"),
    "crashed in a sub-agent": ("pay", "K"),
}


def old_file():
    with contextlib.closing(sqlite3.connect("old.db")) as db:
        db.executescript((HERE / "format1_sqlite.sql").read_text("utf-8"))
    return "old.db"


@pytest.fixture(params=["sqlite", "postgres", "copied"])
def store(request, isolated, monkeypatch):
    PAID.clear()
    cache.clear()  # every test has runs of the same ids
    if request.param == "sqlite":
        return old_file()
    url = request.getfixturevalue("postgres_url")
    monkeypatch.setattr("plainloop.journal.postgres.journal.ABSENT_SECONDS", 0)
    if request.param == "copied":
        assert main(["copy", old_file(), url]) == 0
    else:
        request.getfixturevalue("postgres_server").load(HERE / "format1_postgres.sql", url)
    return url


def decide(agent, user, verdict):
    [item] = agent.pending(user=user)
    return agent.resume(item.run_id, **{verdict: {item: None if verdict == "approve" else "Seen."}})


def prompt_of(agent):
    messages = agent.own_model.requests[-1].messages
    check_strictly({"messages": list(map(as_openai, messages))})
    return "\n".join(message.text for message in messages)


def test_every_run_fact_and_open_item_is_there(store):
    with shop(store) as agent:
        records = agent.runs()
        assert len(records) == 18
        for record in records:
            result = agent.result(record.id)
            assert (result.outcome, result.reason) == (record.outcome, record.reason)
            assert result.pending == agent.pending(run_id=record.id)
            prompts = [sent.request() for sent in block_on(requests_of(agent.journal, record.id))]
            assert all(prompt.messages for prompt in prompts)
        listed = {item.user: (item.kind, str(item)) for item in agent.pending()}
    expected = {user: ("approval", text) for user, text in APPROVALS.items()}
    for user, (name, order) in DOUBTS.items():
        expected[user] = "in_doubt", f'{name}(order="{order}")'
    assert listed == expected
    with Memory(store) as memory:
        assert {fact.text for fact in memory.facts(user="talk")} == {"Likes tea.", "对花生过敏。"}


def test_the_pages_show_total_and_search_it(store):
    with shop(store) as agent, on_a_port(App(agent, token=TOKEN, read_only=True)) as api:
        records = agent.runs()
        for record in records:
            assert api.get(f"/runs/{record.id}").is_success
        assert f"<b>{len(records)}</b>" in api.get("/chart", params={"first": "2020-01-01"}).text
        assert api.get("/inbox").text.count("Did this happen?") == len(DOUBTS)
        [item] = agent.pending(user="plain function")
        assert f'id="run-{item.run_id}"' in api.get("/", params={"search": item.name}).text


def test_threads_go_on(store):
    with shop(store, call("pay", order="A"), "Paid again.", "Yes.", "Yes.") as agent:
        assert agent.run("Pay A once more.", user="talk", thread="t").answer == "Paid again."
        assert "我叫小明。" in prompt_of(agent)
        assert "The clerk says hello." in prompt_of(agent)
        agent.run("Did you read it?", user="compacted", thread="t")
        assert "Some pages were read." in prompt_of(agent)
        assert "page 0:" not in prompt_of(agent)
        withdrawn = agent.runs(user="withdrawn", reason="superseded")[0]
        [asked] = [event for event in agent.events(withdrawn.id) if isinstance(event, Asked)]
        with pytest.raises(SetupError, match="withdrawn"):
            agent.resume(withdrawn.id, approve=asked.id)
    assert PAID == ["A"]


def test_what_waited_for_approval_runs_without_being_asked_again(store):
    with shop(store, "Soon.", "Refunded.", "Refunded.", "Done.", "Sent.") as agent:
        assert agent.run("How long?", user="approval", thread="t").answer == "Soon."
        assert agent.pending(user="approval")[0].later_messages == ["How long?"]
        assert decide(agent, "approval", "approve").answer == "Refunded."
        assert decide(agent, "sub-agent", "approve").answer == "Done."
        # An approval is for a function's bytecode too, which another Python compiles anew.
        receipt = decide(agent, "plain function", "approve")
        is_same_python = sys.version_info[:2] == format1_app.MADE_WITH
        assert receipt.outcome == ("done" if is_same_python else "pending")
    finish = call("finish_step", found="paid", succeeded=True)
    with shop(store, finish, "Planned.", plan=True) as agent:
        assert decide(agent, "plan", "approve").answer == "Planned."
    with flow(store) as graph:
        assert decide(graph, "flow", "approve").answer == "Thanks: paid F"
    assert PAID == ["C", "D", "B", "F"]


@pytest.mark.parametrize("verdict", ["approve", "results"])
def test_each_doubt_can_be_settled(store, verdict):
    with shop(store, *["Done."] * 9) as agent:
        for user in DOUBTS:
            assert decide(agent, user, verdict).pending == []
        assert agent.pending(kind="in_doubt") == []
    assert (list("GHIJK") if verdict == "approve" else []) == PAID


def test_each_doubt_holds_a_repeat_on_its_thread(store):
    for user, (name, order) in DOUBTS.items():
        with shop(store, call(name, order=order)) as agent:
            assert agent.run("Try again.", user=user, thread="t").outcome == "pending"
            assert [item.kind for item in agent.pending(user=user)] == ["in_doubt", "approval"]
            prompt_of(agent)
    assert PAID == []


def test_an_escalated_and_a_submitted_run_go_on(store):
    with shop(store, "Read.", call("pay", order="L"), "Paid.") as agent:
        assert agent.resume(agent.runs(user="escalated")[0].id, max_steps=5).answer == "Read."
        assert agent.resume(agent.runs(user="submitted")[0].id).answer == "Paid."
    assert PAID == ["L"]


def test_a_copy_keeps_what_format_2_added(postgres_url, capsys):  # noqa: F811
    bank = Bank(None, Gateway(504))
    export = tool(name="export", read_only=True)(lambda job: Wait(job))
    quota = Quota(cents=0.1, per=timedelta(days=1))

    def app(store, **options):
        return bank.agent(export, marks={"once": ["order"]}, name="shop", store=store, **options)

    def metered(store):
        return Agent(Obedient(price=(0, 10)), store=store, quota=quota)

    refund_a, refund_b = (orders(call("refund", order=order)) for order in "AB")
    with app("old.db") as old, metered("old.db") as paid:
        keyed = old.run(refund_a, key="evt_1", metadata={"ticket": "T-7"})
        doubt = old.run(refund_b, user="ann")
        waiting = old.run(orders(call("export", job="late")))
        old.send(waiting.id, "Hurry.")
        old.deliver("early", "an early file")
        later = old.submit("Later.", at=datetime.now(UTC) + timedelta(days=1))
        assert paid.run("Hi", user="bo").outcome == "done"
        items = old.pending()
    for added in (5, 0):
        assert main(["copy", "old.db", postgres_url, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["runs"] == added

    with app(postgres_url) as new, metered(postgres_url) as paid:
        assert new.pending() == items
        assert new.run(refund_a, key="evt_1").id == new.runs(metadata={"ticket": "T-7"})[0].id
        assert new.runs(metadata={"ticket": "T-7"})[0].id == keyed.id
        assert new.run(refund_a, user="another").outcome == "pending"
        other = orders(call("refund", order="C"))
        assert new.run(other, user="ann", history=doubt.messages).outcome == "pending"
        assert new.deliver("late", "a file").outcome == "done"
        assert bank.model.prompt.count("Hurry.") == 1
        assert new.run(orders(call("export", job="early"))).actions[0].result == "an early file"
        assert [mail.kind for mail in block_on(new.journal.mail(later))] == ["start"]
        assert paid.run("Hi", user="bo").reason == "quota"
    assert bank.paid == ["A", "B"]
