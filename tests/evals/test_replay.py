import asyncio
import dataclasses
import itertools
import json
import logging
import random
from pathlib import Path

import pytest
from provider import call as wire_call

from plainloop import (
    Agent,
    CallFinished,
    Flow,
    Goal,
    Media,
    Memory,
    ModelError,
    Node,
    Reply,
    SetupError,
    Stop,
    Transient,
    tool,
)
from plainloop.cli import main
from plainloop.evals import replay
from plainloop.testing import ScriptedModel, call

RAN = []


@tool(read_only=True)
def lookup(order_id: str) -> dict:
    """Look up an order."""
    RAN.append(order_id)
    if order_id == "bad":
        raise KeyError(order_id)
    return {"order_id": order_id, "amount": 149, "notes": "订单 " * 300 * (order_id == "big")}


@tool(requires_approval=True)
def refund(order_id: str, amount: int) -> str:
    """Refund an order."""
    RAN.append(amount)
    return f"refunded {amount}"


LOOK, REFUND = call("lookup", order_id="A"), call("refund", order_id="A", amount=149)


def agent_with(*script, tools=(lookup, refund), window=None, **options):
    return Agent(ScriptedModel(script, context_window=window), tools=tools, **options)


def difference(agent, *results):
    """Of a replay, which must leave the tools and the store alone."""
    before = RAN[:], agent.runs(), len(getattr(agent.model, "requests", ()))
    replayed = replay(agent, *(result.id for result in results))
    assert before == (RAN, agent.runs(), len(getattr(agent.model, "requests", ())))
    assert all(each.same != bool(each.difference) for each in replayed)
    return "".join(each.difference for each in replayed)


def test_unchanged_code_makes_the_same_requests_and_sends_none(shop, provider):
    provider.say(
        wire_call("lookup", order_id="A"), wire_call("refund", order_id="A", amount=9), "Ok"
    )
    result = shop.agent().run("Refund A")
    [replayed] = replay(shop.agent(), result.id)
    assert (replayed.same, replayed.requests) == (True, 3)
    assert (len(provider.requests), shop.lookups, shop.refunds) == (3, ["A"], [("A", 9)])


def test_changed_instructions_show_as_a_diff():
    result = agent_with("Hi", instructions="Be polite.").run("Hello")
    found = difference(agent_with(instructions="Be brief."), result)
    assert "At step 1" in found and "@@ instructions @@" in found
    assert "\n-Be polite.\n+Be brief.\n" in found


def test_a_changed_tool_shows():
    result = agent_with(LOOK, "149").run("A?")
    assert "@@ tool refund @@\n-Refund an order." in difference(agent_with(tools=[lookup]), result)


def test_the_order_of_tools_counts():
    result = agent_with("Hi", tools=[lookup, refund]).run("A?")
    assert "@@ tools @@" in difference(agent_with(tools=[refund, lookup]), result)


def test_a_lost_message_is_all_that_the_diff_marks():
    (memory := Memory(":memory:")).remember("Likes tea")
    result = agent_with("Hi", '{"facts": []}', memory=memory).run("tea?")
    assert difference(agent_with(), result).endswith("\n-- Likes tea\n user: tea?")


def test_a_changed_model_shows_and_no_key_is_needed(shop, provider):
    provider.say("Hi")
    result = shop.agent(model=provider.model("deepseek:deepseek-flash")).run("Hello")
    assert not difference(shop.agent(model="deepseek:deepseek-flash"), result)
    assert "+model: local:none.gguf" in difference(shop.agent(model="local:none.gguf"), result)
    assert not difference(shop.agent().replace(model=None), result)


@dataclasses.dataclass
class Order:
    amount: int


def test_todays_digest_reads_the_recorded_result_as_the_tools_own_type():
    def find() -> Order:
        return Order(149)

    def digesting(words, *script):
        return agent_with(*script, tools=[tool(find, digest=lambda o: f"{o.amount} {words}")])

    result = digesting("yuan", call("find"), "Ok").run("A?")
    assert not difference(digesting("yuan"), result)
    assert "-tool: 149 yuan\n+tool: 149 cents" in difference(digesting("cents"), result)
    assert '+tool: {"amount":149}' in difference(agent_with(tools=[find]), result)


@pytest.mark.parametrize(
    "decide",
    [
        lambda pending: {},
        lambda pending: {"approve": pending},
        lambda pending: {"approve": {pending: {"order_id": "A", "amount": 100}}},
        lambda pending: {"deny": {pending: "Too late."}},
    ],
)
@pytest.mark.parametrize("in_a_team", [False, True])
def test_decisions_are_played_back(decide, in_a_team):
    agent = agent_with([LOOK, REFUND], "Done", name="clerk")
    if in_a_team:
        agent = agent_with(call("clerk", task="Refund A"), "All done", tools=[agent])
    result = agent.run("Refund A")
    result = agent.resume(result.id, **decide(result.pending[0]))
    assert not difference(agent, result)


def test_a_new_gate_and_a_lost_gate_show():
    ungated = [lookup, tool(refund, requires_approval=False)]
    result = agent_with(REFUND, "Done", tools=ungated).run("Refund A")
    assert "waits for approval" in difference(agent_with(), result)
    result = agent_with(REFUND).run("Refund A")
    assert "today it would run refund(" in difference(agent_with(tools=ungated), result)


@pytest.mark.parametrize("how", [None, "approve", "deny", "results"])
def test_a_call_in_doubt(how):
    waits = iter([60, 0])

    @tool(timeout=0.01)
    async def pay() -> str:
        await asyncio.sleep(next(waits))
        return "paid"

    agent = agent_with(call("pay"), "Done", tools=[pay])
    result = agent.run("Pay")
    decision = {result.pending[0]: None if how == "approve" else "It went through."}
    result = agent.resume(result.id, **{how: decision}) if how else result
    assert not difference(agent, result)


def test_retries_and_a_fallback_are_replayed():
    failures = iter([Transient()])

    @tool(read_only=True)
    def flaky() -> str:
        for failure in failures:
            raise failure
        return "ok"

    busy = ModelError("busy", "transient", retry_after=0.01)
    agent = agent_with(busy, call("flaky"), ModelError("gone"), tools=[flaky])
    agent.model.fallback = ScriptedModel(["Done"], context_window=9000)
    result = agent.run("Go")
    assert result.answer == "Done"
    assert replay(agent, result.id)[0].requests == 4
    assert not difference(agent, result)


@pytest.mark.timeout(30)
def test_a_replay_does_not_wait_as_a_provider_once_asked():
    agent = agent_with(ModelError("busy", "transient", retry_after=86400), "Done")
    result = agent.run("Go")
    assert result.reason == "model_error" and agent.resume(result.id).answer == "Done"
    assert replay(agent, result.id)[0].requests == 2


def test_a_thread_with_a_withdrawn_approval():
    agent = agent_with(LOOK, "149", REFUND, "Then I will not.")
    results = [agent.run(goal, thread="t", user="li") for goal in ("A?", "Refund it", "No, wait")]
    assert not difference(agent, *results)
    assert difference(agent_with(instructions="New"), results[2])


def test_attachments_and_history():
    image = Media(b"\x89PNG", "image/png")
    agent = agent_with(call("shot"), "A cat", tools=[tool(lambda: image, name="shot")])
    history = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    assert not difference(agent, agent.run(["What is it?", image], history=history))


def test_memory_is_neither_read_nor_written():
    memory = Memory("facts.db")
    memory.remember("The user likes green tea.", key="drink")
    learnt = '{"facts": [{"key": "city", "text": "The user lives in Xi\'an."}]}'
    agent = agent_with("Green tea.", learnt, "Again.", memory=memory)
    results = [agent.run("Which tea do I like?"), agent.run("Which tea?", max_tokens=4000)]
    for fact in memory.facts():
        memory.forget(fact.id)
    memory.remember("Ann likes black tea.", user="ann")
    assert not difference(agent, *results)
    assert memory.facts() == []
    assert "green tea" in difference(agent_with(), results[0])


def test_a_guard_does_not_rewrite_recorded_text_again_and_watchers_hear_nothing(caplog):
    heard = []

    def guard(event, context):
        if isinstance(event, Goal | CallFinished):
            return event.replace(text=f"{event.text} [checked]")
        return event

    hooks = {"guard": guard, "on_event": heard.append}
    tools = [tool(lookup, digest=str)]
    clerk = agent_with(LOOK, call("nope"), "149", name="clerk", tools=tools, **hooks)
    agent = agent_with(call("clerk", task="A?"), call("escalate"), tools=[clerk], **hooks)
    result = agent.run("A?")
    heard.clear(), caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert not difference(agent, result)
    assert not heard and not caplog.records


@pytest.mark.parametrize("kind", ["Goal", "Replied", "Call", "CallFinished"])
def test_a_run_that_a_guard_stopped(kind):
    def guard(event, context):
        if type(event).__name__ == kind:
            raise Stop("No.")

    agent = agent_with(LOOK, "149", guard=guard)
    assert not difference(agent, agent.run("A?"))


def test_a_plan():
    finish = call("finish_step", found="149", succeeded=True)
    agent = agent_with(LOOK, call("write_plan", steps=["Look"]), LOOK, finish, "149", plan=True)
    result = agent.run("A?")
    assert result.answer == "149" and not difference(agent, result)
    assert difference(agent_with(), result)


def test_a_change_in_a_sub_agent_is_named():
    def team(role):
        clerk = agent_with(LOOK, "149", name="clerk", instructions=role)
        return agent_with(call("clerk", task="A?"), "149", tools=[clerk])

    result = team("Old").run("A?")
    assert "At step 1 of clerk" in difference(team("New"), result)
    with pytest.raises(SetupError, match=f"replay {result.id}"):
        replay(team("Old"), team("Old").runs(parent=result.id)[0].id)


def test_a_flow_whose_branches_finished_out_of_order():
    async def slow() -> str:
        await asyncio.sleep(0.02)
        return "slow " * 9000

    def flow(*script, task=""):
        return Flow(
            Node("intent", choose={"pay": "wants money", "reply": "chats"}),
            Node("pay", refund, then=["slow", "quick"]),
            Node("slow", slow, read_only=True, then="reply"),
            Node("quick", lambda: "quick", read_only=True, then="reply"),
            Node("reply", Agent(), task=task),
            model=ScriptedModel(script),
        )

    first = flow('{"next": "pay"}', '{"order_id": "A", "amount": 9}', "Done")
    result = first.run("Refund A", max_steps=1)
    result = first.resume(result.id, max_steps=9)
    result = first.resume(result.id, approve=result.pending)
    assert result.answer == "Done" and not difference(flow(), result)
    assert "+Be brief." in difference(flow(task="Be brief."), result)


def test_a_flow_that_takes_another_edge_today():
    def flow(limit):
        return Flow(
            Node("size", lambda: 5, choose={"big": lambda n: n > limit}),
            Node("big", lambda: "big"),
        )

    big, small = flow(1).run("Go"), flow(9).run("Go")
    assert not difference(flow(1), big)
    assert "without running big()" in difference(flow(9), big)
    assert "would run big()" in difference(flow(1), small)


def test_a_run_that_was_abandoned_midway():
    agent = agent_with(LOOK, call("lookup", order_id="B"), "Done")

    async def hold(event):
        """Between two calls, or an abandoned tool's thread could finish during the replay."""
        if isinstance(event, CallFinished):
            await asyncio.Event().wait()

    events = agent.replace(on_event=hold).stream("A?")
    run_id = next(event for event in events if isinstance(event, CallFinished)).run_id
    events.close()
    assert not difference(agent, agent.result(run_id))
    assert not difference(agent, agent.resume(run_id))


def test_a_run_that_crashed_at_any_point():
    clerk = agent_with([LOOK, REFUND], "Done", name="clerk")
    agent = agent_with(LOOK, call("clerk", task="Refund A"), "All done", tools=[lookup, clerk])
    result = agent.run("Refund A")
    agent.resume(result.id, approve=result.pending)
    main(["export", result.id, "--to", "whole.jsonl"])
    whole = json.loads(Path("whole.jsonl").read_text())
    [(member, events)] = whole["members"].items()

    def until(moment):
        own, members = (
            [e for e in each if e["at"] <= moment] for each in (whole["events"], events)
        )
        return json.dumps(whole | {"events": own, "members": {member: members}})

    Path("cut.jsonl").write_text("\n".join(until(e["at"]) for e in whole["events"] + events))
    replayed = replay(agent, "cut.jsonl")
    assert [each.difference for each in replayed if not each.same] == []
    assert {each.requests for each in replayed} == set(range(6))


def test_a_submitted_run():
    agent = agent_with(LOOK, "149")
    run_id = agent.submit("A?")
    assert replay(agent, run_id)[0].requests == 0
    assert not difference(agent, agent.resume(run_id))
    assert replay(agent, run_id)[0].requests == 2


@pytest.mark.parametrize("seed", [*range(40), 141, 732, 773, 1075])
def test_any_run_replays_as_the_same(seed):
    rng = random.Random(seed)

    def speak(request):
        if not request.tools:
            return '{"facts": []}'
        names = [spec.name for spec in request.tools]
        calls = [LOOK, LOOK, REFUND, call("nope"), call("lookup"), call("lookup", order_id="bad")]
        calls += [call("lookup", order_id="big")] * 3 + [call("escalate", reason="Stuck")]
        calls += [call(name, task="Help") for name in ("clerk", "reader") if name in names] * 2
        odd = [
            "",
            Reply("Half", finish="length"),
            Reply(calls=(LOOK,), finish="length"),
            Reply("No", finish="refused"),
            ModelError("busy", "transient", retry_after=0, billed=True),
            ModelError("too long", "overflow", window=3000),
            ModelError("bad key"),
        ]
        pool = rng.choices([[rng.sample(calls, rng.randint(1, 3))], odd, ["Done"]], [6, 2, 1])[0]
        return rng.choice(pool)

    model = ScriptedModel(itertools.repeat(speak), context_window=4000, price=(1, 4))
    clerk = Agent(name="clerk", tools=[lookup, refund], max_steps=4)
    reader = Agent(name="reader", tools=[lookup])
    memory = Memory(":memory:") if seed % 2 else None
    tools = [lookup, refund, clerk, reader]
    agent = Agent(model, tools=tools, memory=memory, store=":memory:", max_steps=8)
    results = []
    for _ in range(3):
        result = agent.run("Help", thread="t")
        for turn in range(rng.randint(0, 6)):
            if result.pending:
                pending, corrected = result.pending[0], {"order_id": "A", "amount": turn}
                ways = [{"approve": pending}, {"approve": {pending: corrected}}, {"deny": pending}]
                result = agent.resume(result.id, **rng.choice(ways))
            else:
                result = agent.resume(result.id, max_steps=12 + 4 * turn)
        results.append(result)
    assert not difference(agent, *results)


APP = """
from plainloop import Agent
from plainloop.testing import ScriptedModel, call

def crash() -> str:
    raise KeyError("订单")

model = ScriptedModel([call("crash"), "你好"])
agent = Agent(model, instructions="{role}", tools=[crash])
"""


def test_an_exported_run_replays_without_its_store(capsys, tmp_path):
    Path("old.py").write_text(APP.format(role="Old role"), encoding="utf-8")
    Path("new.py").write_text(APP.format(role="New role"), encoding="utf-8")
    main(["run", "old.py", "Hi", "--json", "--store", "s.db"])
    run_id = json.loads(capsys.readouterr().out)["id"]
    assert main(["replay", "old.py", run_id, "--store", "s.db"]) == 0
    for _ in range(2):
        assert main(["export", run_id, "--store", "s.db", "--to", "runs.jsonl"]) == 0
    text = Path("runs.jsonl").read_text(encoding="utf-8")
    assert "old.py" not in text
    Path("runs.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    capsys.readouterr()

    assert main(["replay", "old.py", "runs.jsonl", "--json"]) == 0
    assert [each["same"] for each in json.loads(capsys.readouterr().out)] == [True, True]
    assert main(["replay", "new.py", "runs.jsonl"]) == 1
    assert "-Old role\n+New role" in capsys.readouterr().out
    assert main(["replay", "old.py", "0" * 16, "--store", "s.db"]) == 2
    assert not Path(".plainloop").exists()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "holds no runs"),
        ('\n{"goal": "Hi"}', "line 2: not an exported run"),
        ('{"run": "a", "events": [], "members": {}}', "lacks events"),
    ],
)
def test_a_file_that_is_no_export_is_refused(text, problem):
    Path("runs.jsonl").write_text(text)
    with pytest.raises(SetupError, match=problem):
        replay(agent_with(), "runs.jsonl")
