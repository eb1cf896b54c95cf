"""Replay of what reaches a run from outside: other runs, people, deliveries and messages."""

import asyncio
import contextlib
import itertools
import random
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from plainloop import (
    Agent,
    Approval,
    Call,
    CodeMode,
    Context,
    Event,
    Extension,
    Handoff,
    Memory,
    ModelError,
    Quota,
    SetupError,
    ToolError,
    Wait,
    tool,
    toolbox,
)
from plainloop.cli import main
from plainloop.evals import replay
from plainloop.events import Reminded
from plainloop.testing import ScriptedModel, call

RELEASED = Path(__file__).with_name("format1_runs.jsonl")


def differences(agent, *run_ids):
    run_ids = run_ids or [record.id for record in agent.runs()]
    before = agent.runs(), agent.pending()
    found = [each.difference for each in replay(agent, *run_ids) if not each.same]
    assert before == (agent.runs(), agent.pending())
    return "\n".join(found)


def pay(order_id: str) -> str:
    """Pay an order."""
    return "paid"


PAY = call("pay", order_id="A")


def paying(*script, marks=None, **options):
    return Agent(ScriptedModel(script), tools=[tool(pay, **marks or {})], **options)


@pytest.mark.parametrize("seed", [*range(20), 45, 146, 343])
def test_any_conversation_replays_as_the_same(seed):
    rng, keys, ran = random.Random(seed), [], []

    @tool(read_only=True)
    async def look(context: Context, number: int) -> str:
        ran.append(number)
        if number == 3:  # as if the user wrote meanwhile
            await agent.asend((await agent.aruns(outcome="running"))[0].id, "One more thing.")
        return f"{number} for {context.metadata}"

    @tool(
        once=["number"],
        requires_approval=lambda a, _: Approval("user", "staff") if a["number"] else None,
    )
    def refund(number: int) -> str:
        ran.append(number)
        return "refunded"

    @tool(timeout=0.005)
    async def ship(number: int) -> str:
        ran.append(number)
        if number == 1:
            await asyncio.sleep(9)
        if number == 2:
            raise rng.choice([ToolError("No."), KeyError("x"), ConnectionResetError()])
        return "shipped"

    @tool(repeatable=True)
    async def export(number: int) -> Wait:
        keys.append(f"job {len(keys)}")
        if number == 0:
            return Wait(until=datetime.now(UTC))
        if number == 1:  # the delivery comes early
            await agent.adeliver(keys[-1], "early")
        return Wait(keys[-1], timeout=0 if number == 2 else None)

    def refuse(made, context):
        if made.name == "refund" and made.arguments.get("number") == 3:
            raise ToolError("Never that one.")

    def speak(request):
        names = [
            spec.name for spec in request.tools if spec.name not in ("read_result", "escalate")
        ]

        def any_call():
            name = rng.choice(names)
            ids = [each.id for message in request.messages for each in message.calls] or ["none"]
            arguments = {
                "ask_user": {"question": "Which?"},
                "withdraw": {"call_id": rng.choice(ids[-3:])},
                "clerk": {"task": "Help"},
                "reader": {"task": "Read"},
            }.get(name, {} if name.startswith("transfer") else {"number": rng.randint(0, 3)})
            return Call(name, arguments)

        odd = [ModelError("refused"), ModelError("busy", "transient", retry_after=0)]
        calls = [any_call() for _ in range(rng.choice([1, 1, 2, 3]))]
        return rng.choices([calls, "Done", rng.choice(odd)], [12, 6, 1])[0]

    tools = [look, refund, ship, export, toolbox.ask_user]
    members = [Agent(name="clerk", tools=tools), Agent(name="reader", tools=[look])]
    agent = Agent(
        ScriptedModel(itertools.repeat(speak), price=(1, 4)),
        tools=[*tools, *members, Handoff(Agent(name="billing", tools=[refund, look]))],
        guard={Call: refuse} if seed % 2 else None,
        quota=Quota(cents=1000, per=timedelta(days=1)),
        store=":memory:",
        max_steps=8,
    )
    for number in range(14):
        items = agent.pending()
        item = rng.choice(items) if items and rng.random() < 0.7 else None
        with contextlib.suppress(SetupError):  # such as a decision that does not fit its item
            if not item:
                agent.run(f"Goal {number}", thread="t", user="li", metadata={"n": number})
            elif item.kind == "event" and rng.random() < 0.8:
                agent.deliver(rng.choice(keys[-2:]), {"rows": number})
            elif rng.random() < 0.1:
                agent.send(item.run_id, "Please hurry.")
            elif rng.random() < 0.1:
                agent.cancel(item.run_id)
            else:
                ways = [{"approve": item}, {"approve": {item: {"number": 2}}}, {"deny": item}]
                ways += [{"approve": item}, {"results": {item: "It went through."}}] * 2
                agent.resume(item.run_id, **rng.choice(ways), max_steps=8 + number)
    ran.clear()
    assert not differences(agent)
    assert not ran


def test_a_change_shows_in_a_run_that_was_resumed_after_later_turns():
    agent = paying(PAY, "Soon.", "Paid.", marks={"requires_approval": True})
    first = agent.run("Pay A", thread="t")
    agent.run("When?", thread="t")
    agent.resume(first.id, approve=first.pending)
    assert [each.requests for each in replay(agent, first.id)] == [2]
    brief = paying(marks={"requires_approval": True, "digest": str.upper})
    assert "-tool: paid\n+tool: PAID" in differences(brief, first.id)


def test_editing_a_tools_code_is_no_difference():
    def team(work, *script):
        clerk = Agent(name="clerk", tools=[tool(work, name="pay", requires_approval=True)])
        return Agent(ScriptedModel(script), tools=[clerk])

    agent = team(lambda: "paid", call("clerk", task="Pay"), call("pay"), "Paid.", "Paid.")
    result = agent.run("Pay")
    agent.resume(result.id, approve=result.pending)
    assert not differences(team(lambda: "paid".upper()))


@pytest.mark.parametrize(
    ("then", "today", "shown"),
    [
        (Approval("staff"), Approval("user"), "does not wait for staff"),
        (Approval("user"), Approval("user", "staff"), "waits for approval; it did not then"),
        (Approval("staff"), False, "today it would run pay("),
    ],
)
def test_a_change_of_approvers_shows(then, today, shown):
    agent = paying(PAY, "Paid.", marks={"requires_approval": then})
    result = agent.run("Pay A")
    agent.resume(result.id, approve=result.pending)
    assert not differences(agent)
    assert shown in differences(paying(marks={"requires_approval": today}))


def test_a_change_in_what_may_repeat_shows():
    once = paying(PAY, PAY, "Paid.").run("Pay A")
    twice = paying(PAY, PAY, "Paid.", marks={"once": False}).run("Pay A")
    assert not differences(paying(), once.id)
    assert "today it would run pay(" in differences(paying(marks={"once": False}), once.id)
    assert "a second time" in differences(paying(), twice.id)


def test_a_guard_that_no_longer_refuses_shows():
    def refuse(made, context):
        raise ToolError("Not today.")

    agent = paying(PAY, "Sorry.", guard={Call: refuse})
    agent.run("Pay A")
    assert not differences(agent)
    assert "today it would run pay(" in differences(paying())


def test_a_hand_off_that_is_gone_shows():
    billing = Agent(name="billing")
    agent = Agent(
        ScriptedModel([call("transfer_to_billing"), "Hi", "Hi"]), tools=[Handoff(billing)]
    )
    agent.run("Hello", thread="t")
    later = agent.run("Hello again", thread="t")
    assert "no longer has a Handoff" in differences(paying(), later.id)


def test_a_message_that_answered_a_question_replays_as_the_run_that_asked():
    agent = Agent(ScriptedModel([call("ask_user", question="?"), "Ok"]), tools=[toolbox.ask_user])
    asked = agent.run("Book it", thread="t")
    agent.run("Monday", thread="t")
    replayed = replay(agent, *(record.id for record in agent.runs()))
    assert [(each.id, each.same, each.requests) for each in replayed] == [(asked.id, True, 2)] * 2


def test_a_replay_neither_needs_nor_spends_a_quota():
    def limited(cents, *script):
        quota = Quota(cents=cents, per=timedelta(days=1))
        return Agent(ScriptedModel(script, price=(1, 1)), quota=quota)

    result = limited(50, "Hi").run("Hello", user="li")
    assert replay(limited(0), result.id)[0].requests == 1


def test_a_script_that_waited_for_approval_and_read_the_clock():
    gated = tool(pay, requires_approval=True)
    code = "import datetime\n[await pay('A'), str(datetime.datetime.now()), await pay('B')]"
    script = [call("run_code", code=code), "Paid."]
    with Agent(ScriptedModel(script), tools=[CodeMode([gated])]) as agent:
        result = agent.run("Pay both")
        while result.pending:
            result = agent.resume(result.id, approve=result.pending)
        assert len(result.actions) == 2
        assert [(each.difference, each.requests) for each in replay(agent, result.id)] == [("", 2)]


def test_a_sub_agent_with_a_memory_whose_request_was_retried():
    (memory := Memory(":memory:")).remember("Orders are paid in euros.")
    clerk = Agent(name="clerk", memory=memory)
    busy = ModelError("busy", "transient", retry_after=0)
    script = [call("clerk", task="How are orders paid?"), busy, "In euros.", "In euros."]
    agent = Agent(ScriptedModel(script), tools=[clerk])
    agent.run("Hello")
    assert "euros" in str(agent.model.requests[1].messages)
    assert not differences(agent)


class Weather(Event, frozen=True):
    sky: str


class Forecast(Extension):
    events = (Weather,)

    def __init__(self, skies, wording="It is {}."):
        self.skies, self.wording = iter(skies), wording

    async def before(self, run):
        async def look():
            return Weather(next(self.skies))

        seen = [await run.observe(Weather, look) for _ in range(2)]
        run.record(Reminded(text=self.wording.format(f"{seen[0].sky}, then {seen[1].sky}")))


def test_an_extension_observes_what_it_did_then():
    busy = ModelError("busy", "transient", retry_after=0)
    plain = paying("Hi").run("Hello")
    result = paying(busy, "Hi", extensions=[Forecast(["wet", "dry"])]).run("Hello")
    assert not differences(paying(extensions=[Forecast([])]), result.id)
    reworded = paying(extensions=[Forecast([], "Sky: {}")])
    assert "-user: It is wet, then dry.\n+user: Sky: wet, then dry" in differences(
        reworded, result.id
    )
    assert "has no Weather here" in differences(reworded, plain.id)


NOW, THEN = datetime.now(UTC), datetime(2026, 3, 9, 8, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    "spell",
    [
        lambda moment: f"Be brief. {moment.date()}",
        lambda moment: f"Clock {moment.isoformat()}, in Berlin.",
        lambda moment: f"We write {moment:%A, %B %d, %Y}.\nBe brief.",
        lambda moment: f"On {moment:%d %b %Y at %I:%M %p}",
        lambda moment: f"({moment:%d/%m/%Y})",
        lambda moment: f"Stamp {moment.ctime()}",
        lambda moment: f"Today is {moment:%A}. The time is {moment:%H:%M}.",
        lambda moment: f"你在{moment.year}年{moment.month}月{moment.day}日（周六）值班。",
        lambda moment: f"今天是{moment.month}月{moment.day}日。",
        lambda moment: f"日期：{moment:%m/%d/%y}",
        lambda moment: f"**Today:** {moment:%B %d}",
        lambda moment: f"<date>{moment:%Y-%m}</date>",
        lambda moment: f"Current date (UTC): {moment:%I:%M %p on %A, %B %d}",
    ],
)
def test_the_current_date_in_instructions_is_no_difference(spell):
    result = paying("Hi", instructions=spell(THEN)).run("Hello")
    assert not differences(paying(instructions=spell(NOW)), result.id)
    assert "Be rude." in differences(paying(instructions=f"{spell(NOW)} Be rude."), result.id)


@pytest.mark.parametrize(
    ("then", "today"),
    [
        (
            "Today is 2026-03-09. The sale ends 2026-04-01.",
            "Today is {}. The sale ends 2026-05-01.",
        ),
        ("We close on Sunday at 18:00.", "We close on Saturday at 18:00."),
        ("Due date: 2026-04-01", "Due date: 2026-05-01"),
        ("截止日期：4月1日", "截止日期：5月1日"),
        ("Today is 2026-03-09. Refund up to 100.", "Today is {}. Refund up to 900."),
    ],
)
def test_any_other_date_is_a_difference(then, today):
    result = paying("Hi", instructions=then).run("Hello")
    assert differences(paying(instructions=today.format(date.today())), result.id)


def test_an_export_names_no_file_of_the_users():
    agent = paying("Hi")
    run_id = agent.submit("Hello")
    agent.resume(run_id)
    assert Path(__file__).name in str(agent.events(run_id))
    assert main(["export", run_id, "--to", "runs.jsonl"]) == 0
    assert Path(__file__).stem not in Path("runs.jsonl").read_text(encoding="utf-8")


def test_recordings_of_format_1_replay_as_the_same():
    """They hold a withdrawn approval, a repeat, a sub-agent, a correction and a refused reply."""

    def team(**options):
        gated = tool(pay, requires_approval=True)
        return Agent(tools=[gated, Agent(name="clerk", tools=[gated])], **options)

    replayed = replay(team(), RELEASED)
    assert [each.difference for each in replayed] == [""] * 4
    assert [each.requests for each in replayed] == [1, 3, 4, 2]
    assert not any(each.same for each in replay(team(instructions="New"), RELEASED))
