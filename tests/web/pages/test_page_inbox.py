"""The inbox, in a real Chromium."""

import asyncio
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from browsing import GATED, REFUND, expect, press, refresh
from provider import call
from served import TOKEN, command, until

from plainloop import Agent, Approval, ToolError, ToolSearch, Wait, tool, toolbox
from plainloop.web import Caller

APP = """
import os, pathlib
from plainloop import Agent, Model, tool

@tool(read_only=True)
def lookup(order_id: str):
    "Look up an order."
    return dict(refunded=0)

@tool
def refund(order_id: str, amount: int):
    "Refund."
    with open("refunds", "a") as file:
        file.write(f"{{amount}} ")
    if pathlib.Path("crash").exists():
        os.remove("crash")
        os._exit(9)

agent = Agent(Model("test", base_url={url!r}, price=(1, 4)), tools=[lookup, refund])
"""


@tool(timeout=0.01)
async def mail():
    """Send the mail."""
    await asyncio.sleep(60)


def test_a_doubt_dates_its_evidence_and_runs_again_only_if_confirmed(visit, provider):
    Path("app.py").write_text(APP.format(url=provider.url), "utf-8")
    Path("crash").touch()
    provider.say(call("lookup", order_id="A"), call("refund", order_id="A", amount=30), "Done.")
    subprocess.run([sys.executable, "-m", "plainloop", "run", "app.py", "Refund A."])
    with command("serve", "app.py", PLAINLOOP_TOKEN=TOKEN) as (_, api):
        page = visit(api, "/inbox")
        stale = page.locator(".in_doubt .stale")
        expect(stale).to_contain_text(re.compile("refunded 0.*From before the call", re.S))
        expect(stale.locator("time")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
        press(page, "It did not happen")
        press(page, "Run it again")
        expect(page.locator(".problem")).to_have_text("Tick this box to go on.")
        assert Path("refunds").read_text("utf-8") == "30 "
        page.get_by_role("checkbox").check()
        press(page, "Run it again")
        until(lambda: Path("refunds").read_text("utf-8") == "30 30 ")
        page.close()


def test_a_doubt_stays_whatever_becomes_of_its_run(serve, provider):
    provider.say(call("mail"), "Hello!", call("mail"))
    agent = Agent(provider.model(), tools=[mail])
    first = agent.run("Mail it.", thread="a")
    agent.run("Are you there?", thread="a")
    second = agent.cancel(agent.run("Mail it.").id)
    inbox = serve(agent).get("/inbox").text
    assert re.findall(r'id="ask-(\w+)/', inbox) == [first.id, second.id]


def test_a_decision_shows_its_outcome_and_is_listed(serve, visit, provider):
    @tool(requires_approval=True)
    def refund(order_id: str, amount: int):
        """Refund an order."""
        if amount > 149:
            raise ToolError("That is more than the order.")

    provider.say(REFUND, REFUND, lambda _: "Sorry.")
    agent = Agent(provider.model(), tools=[refund])
    agent.run("Refund A.")
    other = agent.run("Refund A too.")
    api = serve(agent, token=None, login=lambda _: Caller("mei", staff=True))
    page = visit(api, "/inbox", token=None)
    press(page, "Correct")
    page.get_by_label("amount").first.fill("500")
    press(page, "Approve as corrected")
    failed = re.compile("Approved by mei.*amount=149.*amount=500.*failed: .*more than the", re.S)
    expect(page.locator(".outcome")).to_contain_text(failed)

    agent.resume(other.id, deny={other.pending[0]: "Too late."}, by="lee")
    refresh(page)
    denied = re.compile("Denied by lee.*Too late.*It did not run", re.S)
    expect(page.locator(".outcome")).to_contain_text([failed, denied])
    press(page, "Decided")
    expect(page.locator(".outcome")).to_contain_text([denied, failed])


def test_an_earlier_approval_shows_what_came_of_the_call(serve, visit, shop, provider):
    provider.say(REFUND, "Refunded.", REFUND, "Sorry.", REFUND)
    agent = shop.agent(refund={"requires_approval": Approval("user", "staff")})
    for last_word in ("approve", "deny", None):
        run = agent.run("Refund A.", user="ann")
        run = agent.resume(run.id, approve=[run.pending[0].id], by="ann")
        if last_word:
            agent.resume(run.id, by="lee", **{last_word: [run.pending[0].id]})
    page = visit(serve(agent), "/inbox/decided")
    listed = ["ann.*still waiting", "lee.*not run", "ann.*not run", "lee.*It ran", "ann.*It ran"]
    expect(page.locator(".outcome")).to_have_text([re.compile(each, re.S) for each in listed])


def test_what_was_done_about_an_escalation_is_listed_too(serve, visit, shop, provider):
    provider.say(*(call("lookup", order_id=order) for order in "ABCD"), "Found it.")
    agent = shop.agent()
    _, again, answered = (agent.run(goal, max_steps=1) for goal in ("One.", "Two.", "Three."))
    agent.resume(again.id, max_steps=2, by="lee")
    agent.resume(answered.id, max_steps=2, by="lee")
    api = serve(agent, token=None, login=lambda _: Caller("mei", staff=True))
    page = visit(api, "/inbox", token=None)
    press(page, "Close")
    expect(page.locator(".outcome h3")).to_have_text("Closed by mei")
    press(page, "Decided")
    listed = [
        "Closed by mei.*One",
        "Resumed by lee.*Three.*answered: Found it",
        "Resumed by lee.*Two.*stopped: It used all of its steps",
    ]
    expect(page.locator(".outcome")).to_have_text([re.compile(each, re.S) for each in listed])


def test_doubts_come_first_all_are_reached_and_nothing_moves(serve, visit, shop, provider):
    provider.say(*[REFUND] * 30, call("mail"), lambda _: "Fine.")
    agent = shop.agent(mail, refund=GATED)
    runs = [agent.run(f"Refund {n}.", thread=str(n)) for n in range(30)]
    page = visit(serve(agent), "/inbox")
    expect(page).to_have_title(re.compile(r"^\(30\) Inbox"))
    last = page.locator(".ask", has_text="Refund 24.")
    press(last, "Deny")
    page.keyboard.type("Too la")
    place = last.get_by_label("Reason").bounding_box()

    agent.run("Mail it.")  # which pushes that card off the page
    agent.run("It was a gift.", thread="24")
    refresh(page)
    expect(page.locator(".ask").first).to_contain_text("Did this happen?")
    expect(page.locator("nav .count")).to_have_text("31")
    expect(last.locator(".later")).to_contain_text("It was a gift.")
    agent.resume(runs[0].id, deny=runs[0].pending)
    refresh(page)
    expect(page.locator(".outcome")).to_have_count(1)
    page.keyboard.type("te")
    expect(last.get_by_label("Reason")).to_have_value("Too late")
    assert abs(last.get_by_label("Reason").bounding_box()["y"] - place["y"]) < 2

    press(page, "Next")
    expect(page.locator(".user-said .text")).to_have_text([f"Refund {n}." for n in range(25, 30)])


def test_a_card_has_the_conversation_and_checks_each_field(serve, visit, provider):
    paid = []

    @tool(requires_approval=True)
    def pay(amount: Annotated[int, msgspec.Meta(gt=0), "In cents."], way: Literal["card", "cash"]):
        """Pay."""
        paid.append((amount, way))

    calls = [call("pay", amount=amount, way="card") for amount in (9000, 4500)]
    provider.say("Which order?", *calls, "Paid.")
    agent = Agent(provider.model(), tools=[pay])
    for message in ("It broke.", "Order A.", "Only half, please."):
        agent.run(message, thread="t")
    card = visit(serve(agent), "/inbox").locator(".ask").first
    said = ["It broke.", "Which order?", "Order A.", "Only half, please."]
    expect(card.locator(".message .text")).to_have_text(said)
    expect(card.locator("dd small")).to_have_text("In cents.")
    expect(card).to_contain_text(re.compile(r"Also waiting\s*pay\(amount=4500"))

    press(card, "Correct")
    for name, wrong, problem, right in [
        ("amount", "40.50", "Write a whole number, with no decimals.", "4050"),
        ("amount", "0", "Write more than 0.", "４０５０"),
        ("way", "cheque", "Choose one of: card, cash", "cash"),
    ]:
        card.get_by_label(name).fill(wrong)
        press(card, "Approve as corrected")
        expect(card.locator(f'label:has-text("{name}") + .problem')).to_have_text(problem)
        card.get_by_label(name).fill(right)
    press(card, "Approve as corrected")
    assert until(lambda: paid) == [(4050, "cash")]


def test_a_tool_that_the_prompt_does_not_list_is_described_too(serve, provider):
    @tool(requires_approval=True)
    def pay(amount: Annotated[int, "In cents."]):
        """Pay the customer."""

    provider.say(call("call_tool", name="pay", arguments={"amount": 5}))
    (agent := Agent(provider.model(), tools=[ToolSearch([pay])])).run("Pay.")
    inbox = serve(agent).get("/inbox").text
    assert "Pay the customer." in inbox and "<small>In cents.</small>" in inbox


def test_questions_waits_and_timers_come_last_and_are_not_counted(serve, visit, shop, provider):
    export = tool(lambda: Wait("export:1"), name="export", repeatable=True)
    later = datetime.now(UTC) + timedelta(days=1)
    sleep = tool(lambda: Wait(until=later), name="sleep", read_only=True)
    asking = call("ask_user", question="Which address?")
    provider.say(asking, call("export"), call("sleep"), REFUND, "Thanks.")
    agent = shop.agent(toolbox.ask_user, export, sleep, refund=GATED)
    runs = [agent.run(goal) for goal in "abcd"]
    page = visit(serve(agent), "/inbox")
    headings = ["Allow this?", "the user's answer", "an event export", "a time sleep"]
    expect(page.locator(".ask h3")).to_contain_text(headings)
    expect(page.locator("nav .count")).to_have_text("1")
    expect(page.locator(".question")).to_contain_text("Which address?")
    expect(page.locator(".timer [data-exact]")).to_have_attribute("datetime", f"{later:%FT%TZ}")
    press(page, "Give its result")
    page.locator("details[open] input").fill("ledger.csv")
    page.keyboard.press("Enter")
    until(lambda: agent.result(runs[1].id).outcome == "done")
    assert provider.results() == ["ledger.csv"]


def test_a_double_click_and_a_second_tab_are_harmless(serve, visit, shop, provider):
    provider.say(REFUND, call("refund", order_id="B", amount=5), "Done.")
    agent = shop.agent(refund=GATED)
    agent.run("Refund A.")
    agent.run("Refund B.")
    page, stale = visit(api := serve(agent), "/inbox"), visit(api, "/inbox")
    stale.route("**/inbox", lambda route: route.abort())
    box = page.get_by_text("Approve", exact=True).first.bounding_box()
    page.mouse.dblclick(box["x"] + 5, box["y"] + 5)
    page.wait_for_function("() => document.querySelectorAll('.ask').length == 1", polling="raf")
    page.mouse.click(box["x"] + 5, box["y"] + 5, click_count=2)  # B's button is now there
    with stale.expect_response("**/approve") as answered:
        press(stale, "Approve")
    assert answered.value.json()["changed"] is False
    assert until(lambda: shop.refunds) == [("A", 149)]
    assert [run.goal for run in agent.runs(outcome="pending")] == ["Refund B."]


def test_a_correction_changes_only_what_was_edited(serve, visit, provider):
    paid = []

    @tool(requires_approval=True)
    def pay(account: int, note: str, amount: int, code: str):
        """Pay an account."""
        paid.append((account, note, amount, code))

    note = '\n"a"\r\n</textarea>\u202e'
    provider.say(call("pay", account=2**62 + 1, note=note, amount=149, code="1"), "Paid.")
    (agent := Agent(provider.model(), tools=[pay])).run("Pay.")
    page = visit(serve(agent), "/inbox")
    expect(page.locator(".ask")).to_contain_text("Pay an account.")
    press(page, "Correct")
    expect(page.get_by_text("Approve", exact=True)).to_be_hidden()
    page.get_by_label("code").fill("007")
    page.get_by_label("amount").fill("a lot")
    press(page, "Approve as corrected")
    expect(page.locator(".problem")).to_contain_text("whole number")
    page.get_by_label("amount").fill("100")
    press(page, "Approve as corrected")
    assert until(lambda: paid) == [(2**62 + 1, note, 100, "007")]


def test_doubts_denials_and_budgets(serve, visit, shop, provider):
    provider.say(call("mail"), REFUND, call("lookup", order_id="A"), lambda _: "Fine.")
    agent = shop.agent(mail, refund=GATED)
    runs = [agent.run("Mail."), agent.run("Refund."), agent.run("Look.", max_steps=1)]
    page = visit(serve(agent), "/inbox")
    for opener, answer, left in (("It happened", "已发出", 2), ("Deny", "Too late", 1)):
        press(page, opener)
        page.locator("details[open] input").fill(answer)
        page.keyboard.press("Enter")
        expect(page.locator(".ask")).to_have_count(left)
    for limit in ("1", "2"):
        page.get_by_label("Steps in all").fill(limit)
        press(page, "Give more budget")
        expect(page.locator(".problem")).to_have_text(["Write more than 1."] * (limit == "1"))
    expect(page.locator(".outcome")).to_have_count(3)
    until(lambda: len(agent.runs(outcome="done")) == 3)
    refresh(page)
    expect(page.locator(".outcome h3")).to_contain_text(["Settled", "Denied", "Resumed by web"])
    assert [agent.result(run.id, wait=30).outcome for run in runs] == ["done"] * 3
    told = str([provider.results(n) for n in (3, 4, 5)])
    assert "已发出" in told and "Too late" in told and not shop.refunds
