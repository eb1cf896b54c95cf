"""The manual's extension outlasts a crash and a replay, and shows to a reader who lacks it."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from plainloop import Agent, Call, Event, Extension, Handoff, ManagedTool, SetupError, ToolError
from plainloop.evals import replay
from plainloop.events import CallStarted, Chosen, Opaque, Pinned, Reminded
from plainloop.testing import ScriptedModel, call
from plainloop.web import App

PAGE = (Path(__file__).parents[2] / "docs" / "extensions.md").read_text("utf-8")
APP = (
    re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    + """
from plainloop import Agent
from plainloop.testing import ScriptedModel, call

def send_refund(amount: int) -> str:
    return "Refunded."

def agent_with(rate, *replies):
    async def fetch_rate():
        return rate

    return Agent(ScriptedModel(replies), tools=[send_refund], extensions=[EuroLimit(fetch_rate)])
"""
)


def test_the_manuals_extension():
    crash = "import os; agent_with(7.25, lambda request: os._exit(9)).run('Refund me')"
    assert subprocess.run([sys.executable, "-c", APP + crash], check=False).returncode == 9
    exec(APP, app := {})
    refunds = (call("send_refund", amount=amount) for amount in (800, 700))
    agent = app["agent_with"](1000.0, *refunds, "Done.")
    result = agent.resume(agent.runs()[0].id)
    assert [action.arguments for action in result.actions] == [{"amount": 700}]
    assert agent.model.requests[0].messages[0].text == "1 euro is 7.25 yuan."
    [fixed] = [each for each in agent.events(result.id) if isinstance(each, app["RateFixed"])]

    assert [each.difference for each in replay(app["agent_with"](1.0), result.id)] == [""]

    opaque = Agent().events(result.id)[fixed.seq]
    assert (type(opaque), opaque.name, opaque.data) == (
        Opaque,
        "RateFixed",
        {"yuan_per_euro": 7.25},
    )
    with TestClient(App(Agent(), token="a-token", read_only=True)) as client:
        assert "RateFixed" in client.get(f"/runs/{result.id}?token=a-token").text


def test_a_managed_tool_gets_the_run():
    async def whose(run, call, greeting: str):
        return f"{greeting}, {run.context.user}"

    class Greeting(Extension):
        tools = (ManagedTool("whose", "Greet.", None, whose),)

    model = ScriptedModel([call("whose", greeting="Hello"), "Done."])
    result = Agent(model, extensions=[Greeting()]).run("Hi", user="ann")
    assert result.actions[0].result == "Hello, ann"
    assert list(model.requests[0].tools[0].schema["properties"]) == ["greeting"]


@pytest.mark.parametrize(("hook", "reason"), [("before", "error"), ("after", None)])
def test_a_failing_hook_ends_in_a_result(hook, reason):
    async def fail(self, run):
        raise TimeoutError

    broken = type("Broken", (Extension,), {hook: fail})
    assert Agent(ScriptedModel(["Done."]), extensions=[broken()]).run("Hi").reason == reason


def test_only_extensions_are_taken():
    with pytest.raises(SetupError, match="instances of Extension"):
        Agent(extensions=[Extension])


def test_an_event_that_derives_from_one_of_ours_is_refused_and_not_ignored():
    class MyPin(Pinned, frozen=True):
        pass

    class Pins(Extension):
        async def before(self, run):
            run.record(MyPin(source="mine", text="Be brief."))

    result = Agent(ScriptedModel(["Done."]), extensions=[Pins()]).run("Go")
    assert result.outcome == "escalated"
    assert "MyPin must derive from Event" in result.summary


def test_a_writes_intent_is_synced_when_a_task_beside_the_loop_stores_it():
    class Busy(Extension):
        async def before(self, run):
            async def keep_committing():
                while True:
                    run.record(Pinned(source="busy", text=""))
                    await run.commit()

            for name in "abc":
                run.start_task(name, keep_committing())

    def pay() -> str:
        return "Paid."

    agent = Agent(ScriptedModel([call("pay"), "Done."]), tools=[pay], extensions=[Busy()])
    append, synced = agent.journal.append, []

    async def slow_append(events, record, durable, changes=None):
        synced.extend(durable for event in events if isinstance(event, CallStarted))
        await asyncio.sleep(0.001)
        await append(events, record, durable, changes)

    agent.journal.append = slow_append
    assert agent.run("Pay").answer == "Done."
    assert synced == [True]


class Counted(Event, frozen=True):
    stock: dict[int, int]


class Counting(Extension):
    events = (Counted,)

    def __init__(self, stock):
        self.stock = stock

    def fold(self, folded, event):
        return event.stock if isinstance(event, Counted) else folded

    async def before(self, run):
        run.record(Counted(self.stock))
        assert run.folded(self) == self.stock


def test_an_event_may_have_numbers_for_keys():
    agent = Agent(ScriptedModel(["Done."]), extensions=[Counting({7: 2})])
    events = agent.events(agent.run("Go").id)
    assert [each.stock for each in events if isinstance(each, Counted)] == [{7: 2}]


def test_an_event_that_does_not_fit_its_class_stops_the_run_and_can_be_read():
    agent = Agent(ScriptedModel(["Done."]), extensions=[Counting({7: "two"})])
    result = agent.run("Go")
    assert "A stored Counted does not fit its class" in result.summary
    [stored] = [each for each in agent.events(result.id) if isinstance(each, Opaque)]
    assert stored.data == {"stock": {"7": "two"}}


def test_an_extension_gets_ready_when_its_agent_is_handed_the_run():
    exec(APP, app := {})
    billing = app["agent_with"](7.25, call("send_refund", amount=700), "Done.")
    handoff = Handoff(billing.replace(name="billing"))
    result = Agent(ScriptedModel([call("transfer_to_billing")]), tools=[handoff]).run("Refund me")
    assert [action.arguments for action in result.actions] == [{"amount": 700}]
    assert billing.model.requests[0].messages[-1].text == "1 euro is 7.25 yuan."


def test_a_reminder_on_a_resume_parts_no_call_from_its_result():
    class Reminding(Extension):
        async def before(self, run):
            run.record(Reminded(source="mine", text="Be brief."))

    model = ScriptedModel([call("missing"), "Done."])
    agent = Agent(model, extensions=[Reminding()])
    agent.resume(agent.run("Go", max_steps=1).id, max_steps=2)
    roles = [message.role for message in model.requests[-1].messages]
    assert roles == ["user", "user", "assistant", "tool", "user"]


@pytest.mark.parametrize("is_guarded", [False, True])
def test_calls_that_an_extension_chooses_need_no_ids(is_guarded):
    paid = []

    def pay(order: str) -> None:
        paid.append(order)

    def not_b(made, context):
        if made.arguments["order"] == "B":
            raise ToolError("No.")

    class Paying(Extension):
        async def take_turn(self, run):
            calls = tuple(call("pay", order=order) for order in "ABC")
            if run.state.calls:
                return False
            if is_guarded:
                await run.choose(*calls)
            else:
                run.record(Chosen(calls=calls))
            return True

    Agent(ScriptedModel("Done."), tools=[pay], extensions=[Paying()], guard={Call: not_b}).run("Go")
    assert paid == (["A", "C"] if is_guarded else ["A", "B", "C"])
