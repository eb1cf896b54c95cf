"""A conversation outlives content that cannot be sent, and its own cost."""

import json

import pytest
from provider import Say, call, error

from plainloop import Agent, Media, tool

PICTURE = Media(b"\x89PNG damaged", "image/png")


def fussy(request):
    sent = json.dumps(request["messages"])
    if "FILTERED" in sent or "data:image" in sent:
        return error(400, "We will not read this.")
    return Say("", finish="content_filter") if "CENSORED" in sent else "Hello."


@pytest.mark.parametrize(
    "goal", ["FILTERED", "CENSORED", ["Look", PICTURE], "log " * 100_000], ids=len
)
@pytest.mark.parametrize("way", ["thread", "history"])
def test_the_turns_after_a_bad_message_are_answered(provider, goal, way):
    provider.say(fussy)
    agent, history, outcomes = Agent(provider.model(price=(3, 15))), [], []
    for each in ("My name is Lin.", goal, "Hi", "Hi again"):
        result = agent.run(each, **{"thread": "t"} if way == "thread" else {"history": history})
        history = result.messages
        outcomes.append(result.outcome)
    assert outcomes == ["done", "escalated", "done", "done"]
    sent = json.dumps(provider.requests[-1])
    assert ("My name is Lin." in sent, "set aside" in sent) == (True, True)


def test_a_tools_picture_that_is_refused_becomes_a_note(provider):
    provider.say(call("look"), fussy)
    look = tool(lambda: PICTURE, name="look", read_only=True)
    assert Agent(provider.model(), tools=[look]).run("Look").answer == "Hello."


def test_what_was_set_aside_in_vain_comes_back(provider):
    provider.say(*[error(400, "A bad parameter.")] * 3, "Hello.")
    agent = Agent(provider.model())
    assert [agent.run(goal, thread="t").reason for goal in ("one", "two")] == ["model_error"] * 2
    agent.run("three", thread="t")
    assert [each["content"] for each in provider.requests[-1]["messages"][1:]] == [
        "one",
        "two",
        "three",
    ]


def test_a_wrong_key_sets_nothing_aside(provider):
    provider.say(lambda _: error(401, "Who are you?"))
    for goal in ("one", "two"):
        Agent(provider.model()).run(goal, thread="t")
    assert len(provider.requests) == 2


def test_a_thread_is_summarised_when_it_gets_too_dear(provider):
    provider.say(lambda _: "Noted.")
    agent = Agent(provider.model(price=(5, 25)), max_cost_cents=20)
    results = [agent.run("some words " * 700, thread="t") for _ in range(30)]
    assert {result.outcome for result in results} == {"done"}
    assert "summary of the earlier conversation" in json.dumps(provider.requests[-1])
