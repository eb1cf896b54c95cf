"""Trying a recorded run again from one of its steps."""

import json
from pathlib import Path

import pytest

from plainloop import Agent, Flow, Memory, Node, SetupError, tool, toolbox
from plainloop.cli import main
from plainloop.evals import replay_from
from plainloop.testing import ScriptedModel, call

RAN = []


@tool(read_only=True)
def lookup(order_id: str) -> str:
    """Look up an order."""
    RAN.append(order_id)
    return f"订单 {order_id} costs {148 + len(RAN)}"


@tool(requires_approval=True, once=["order_id"])
def refund(order_id: str, amount: int) -> str:
    """Refund an order."""
    RAN.append(amount)
    return f"refunded {amount}"


LOOK = call("lookup", order_id="A")
WRONG, RIGHT = (call("refund", order_id="A", amount=amount) for amount in (1490, 149))


def agent_with(*script, tools=(lookup, refund, toolbox.ask_user), **options):
    return Agent(ScriptedModel(script, price=(100, 100)), tools=tools, **options)


def finished(agent, goal="Refund A", **options):
    RAN.clear()
    result = agent.run(goal, **options)
    while result.pending:
        result = agent.resume(result.id, approve=result.pending)
    return result


def prompt_of(agent, number=-1):
    return [message.text for message in agent.model.requests[number].messages if message.text]


def test_only_the_steps_after_the_mistake_are_asked_and_nothing_happens():
    bad = finished(agent_with(LOOK, WRONG, "Refunded 1490."))
    heard = []
    fixed = agent_with(RIGHT, "Refunded 149.", instructions="Mind amounts.", on_event=heard.append)
    before = RAN[:], fixed.runs(), fixed.events(bad.id)
    fork = replay_from(fixed, bad.id, 2)
    assert before == (RAN, fixed.runs(), fixed.events(bad.id)) and not heard
    assert len(fixed.model.requests) == fork.live.steps == fork.recorded.steps == 2
    assert fixed.model.requests[0].instructions.startswith("Mind amounts.")
    assert prompt_of(fixed, 0) == ["Refund A", "订单 A costs 149"]
    assert 0 < fork.live.cost_cents < bad.cost_cents
    [row] = [line for line in str(fork).splitlines() if "-> refund" in line]
    assert [half.strip()[-8:] for half in row.split("|")] == ["nt=1490)", "unt=149)"]
    assert fixed.result(bad.id) == bad


def test_a_call_that_was_recorded_gets_its_result_and_another_read_runs():
    agent = agent_with(call("ask_user", question="Which?"), LOOK, WRONG, "Sorry.")
    RAN.clear()
    agent.run("Refund", thread="t")
    bad = agent.run("A", thread="t")
    agent.resume(bad.id, deny={bad.pending[0]: "Too much."})
    asking = call("ask_user", question="Which order?")
    today = agent_with(asking, LOOK, call("lookup", order_id="B"), WRONG, "Sorry.")
    replay_from(today, bad.id, 1)
    assert prompt_of(today)[1:4] == ["A", "订单 A costs 149", "订单 B costs 150"]
    assert "Too much." in prompt_of(today)[4] and RAN == ["A", "B"]


def test_a_write_before_the_step_is_still_not_repeated():
    bad = finished(agent_with(RIGHT, "Hm."))
    today = agent_with(RIGHT, "Done.")
    replay_from(today, bad.id, 2)
    assert "already succeeded" in prompt_of(today)[-1]


def test_a_later_turn_keeps_its_thread_and_its_facts():
    (memory := Memory(":memory:")).remember("The user wants each refund in euros.")
    learned = '{"facts": []}'
    agent = agent_with("Hello.", learned, LOOK, "No.", learned, memory=memory)
    agent.run("Hi", thread="t")
    bad = finished(agent, thread="t")
    today = agent_with(RIGHT, "Done.", '{"facts": [{"text": "New.", "key": "k"}]}', memory=memory)
    assert replay_from(today, bad.id, 2).live.answer == "Done."
    assert prompt_of(today, 1)[:-1] == prompt_of(agent, 3) and "euros" in str(prompt_of(today, 1))
    assert len(memory.facts()) == 1


def test_a_step_of_a_sub_agent_or_of_a_flow():
    def team(*script):
        clerk = Agent(name="clerk", tools=[lookup, refund])
        return agent_with(*script, tools=[clerk])

    bad = finished(team(call("clerk", task="Refund A"), LOOK, WRONG, "1490.", "It was 1490."))
    today = team(RIGHT, "149.", "It was 149.")
    fork = replay_from(today, today.runs(parent=bad.id)[0].id, 2)
    assert (fork.recorded.answer, fork.live.answer) == ("It was 1490.", "It was 149.")
    assert prompt_of(today, 0) == ["Refund A", "订单 A costs 149"]

    def flow(*script):
        nodes = Node("look", lookup, then="reply"), Node("reply", Agent())
        return Flow(*nodes, model=ScriptedModel(script))

    bad = finished(flow('{"order_id": "A"}', "No idea."))
    assert replay_from(flow("149."), bad.id, 2).live.answer == "149."


def test_a_higher_ceiling_can_be_the_fix_and_the_live_steps_have_their_own():
    bad = finished(agent_with(LOOK, max_steps=1))
    fork = replay_from(agent_with(LOOK, "149."), bad.id, 1)
    assert (fork.recorded.reason, fork.live.outcome) == ("steps", "done")
    poor = agent_with("149.")
    assert "money ceiling" in replay_from(poor, bad.id, 1, max_cost_cents=0.01).live.answer
    assert not poor.model.requests


@pytest.mark.parametrize("step", [0, 3, -1])
def test_a_step_that_the_run_lacks_is_refused(step):
    bad = finished(agent_with(LOOK, "149."))
    with pytest.raises(SetupError, match="choose one from 1 to 2"):
        replay_from(agent_with(), bad.id, step)


def test_one_command_tries_another_model_on_an_exported_run(provider, capsys):
    bad = finished(agent_with(LOOK, "No idea."))
    main(["export", bad.id, "--to", "bad.jsonl"])
    model = f'Model("test", base_url="{provider.url}", price=(1, 4))'
    Path("app.py").write_text(f"from plainloop import *\nagent = Agent({model}, store='other.db')")
    provider.say("It costs 149.")
    assert main(["replay", "app.py", "bad.jsonl", "--live-from", "2", "--json"]) == 0
    fork = json.loads(capsys.readouterr().out)
    assert (fork["recorded"]["answer"], fork["live"]["answer"]) == ("No idea.", "It costs 149.")
    assert provider.results() == ["订单 A costs 149"]
