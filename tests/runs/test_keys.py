"""The same key, agent and user give the same run."""

import runpy
import threading
from pathlib import Path

import pytest
from brain import Bank, in_background, orders, until
from stores import *  # noqa: F403

from plainloop import Agent, SetupError
from plainloop.testing import ScriptedModel, call

GOAL = orders(call("refund", order="A"))


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("thread", [None, "t"])
def test_callers_join_one_run(thread):
    go_on = threading.Event()
    bank = Bank(go_on.wait)
    callers = [
        in_background(lambda: bank.agent().run(GOAL, key="k", thread=thread)) for _ in range(4)
    ]
    until(lambda: bank.paid)
    go_on.set()
    results = [caller() for caller in callers]
    results.append(list(bank.agent().stream(GOAL, key="k", thread=thread))[-1].result)
    assert {(result.id, result.answer) for result in results} == {(results[0].id, "Done.")}
    assert (bank.agent().submit(GOAL, key="k", thread=thread), bank.paid) == (results[0].id, ["A"])


def test_a_key_belongs_to_its_agent_and_user():
    agent = Bank().agent()
    Path("other.py").write_text("from plainloop import Agent\nagent = Agent()", "utf-8")
    other_app = runpy.run_path("other.py")["agent"].replace(model=ScriptedModel(["Hi."]))
    callers = [(agent, None), (agent, "ann"), (agent.replace(name="b"), None), (other_app, None)]
    assert len({each.run("Hi", key="k", user=user).id for each, user in callers}) == 4


@pytest.mark.parametrize(("goal", "key"), [("Bye", "k"), ("Hi", ""), ("Hi", 7), ("Hi", "k" * 1001)])
def test_a_bad_key_or_another_goal_is_refused(goal, key):
    (agent := Bank().agent()).run("Hi", key="k")
    with pytest.raises(SetupError, match="key"):
        agent.run(goal, key=key)
    assert len(agent.runs()) == 1


@pytest.mark.usefixtures("either_store")
def test_metadata_is_stored_reaches_the_context_and_filters():
    seen = []
    agent = Bank().agent(instructions=lambda context: seen.append(context.metadata) or "")
    tagged = agent.run("Hi", metadata={"ticket": "T-7", "n": 1})
    agent.run("Hi", metadata={"ticket": "T-8", "n": 1})
    [found] = agent.runs(metadata={"n": 1, "ticket": "T-7"})
    assert (found.id, found.metadata) == (tagged.id, seen[0])
    assert (len(agent.runs(metadata={"n": 1})), agent.runs(metadata={"n": "1"})) == (2, [])


@pytest.mark.parametrize("metadata", [["a"], {1: 2}, {"a": object()}, {"a": "x" * 20_000}])
def test_bad_metadata_is_refused(metadata):
    with pytest.raises(SetupError, match="metadata"):
        Agent(ScriptedModel([])).run("Hi", metadata=metadata)


def test_metadata_that_is_nested_too_deeply_is_refused():
    metadata = {}
    for _ in range(200):
        metadata = {"in": metadata}
    with pytest.raises(SetupError, match="nested too deeply"):
        Agent(ScriptedModel("Hi.")).run("Hello", metadata=metadata)
