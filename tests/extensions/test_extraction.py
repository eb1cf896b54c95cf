"""Memory with a hosted model, what it costs, and what it forgets."""

import json
import threading
from datetime import timedelta

import pytest
from brain import until
from provider import Raw, Say, call, error

from plainloop import Agent, Memory, Quota, Replied, testing, tool, toolbox
from plainloop._util.aio import block_on
from plainloop.evals import replay
from plainloop.events import Charged, Remembered
from plainloop.extensions.memory import extension, extraction
from plainloop.runs import cache
from plainloop.runs.config import Host
from plainloop.runs.start import start_run
from plainloop.testing import ScriptedModel

NOTHING = '{"facts": []}'


class Hosted:
    """A provider that tells turns from extractions, and learns each of the user's lines."""

    def __init__(self, provider):
        self.turns, self.extractions = [], []  # replies that are given before the usual ones
        self.read, self.prompts = [], []
        self.model = provider.model()
        provider.say(self.answer)

    def answer(self, request):
        if request["messages"][0]["content"].startswith(extraction.EXTRACT):
            self.read.append(text := request["messages"][-1]["content"])
            lines = [line[6:] for line in text.splitlines() if line.startswith("user: ")]
            usual = json.dumps({"facts": [{"text": line, "key": line} for line in lines]})
            reply = self.extractions.pop(0) if self.extractions else usual
        else:
            self.prompts.append(json.dumps(request["messages"]))
            reply = self.turns.pop(0) if self.turns else "Noted."
        return reply(request) if callable(reply) else reply


@pytest.fixture
def hosted(provider):
    return Hosted(provider)


def texts(memory, user="u"):
    return sorted(fact.text for fact in memory.facts(user=user))


def test_extraction_overlaps_the_answer_counts_and_replays(hosted, provider):
    both, usage = threading.Barrier(2), {"prompt_tokens": 1000, "completion_tokens": 100}

    def together(text):
        return lambda _: (both.wait(20), Say(text, usage=usage))[1]

    hosted.turns = [together("Noted.")]
    hosted.extractions = [together('{"facts": [{"text": "Likes tea."}]}')]
    agent = Agent(hosted.model, memory=Memory(), quota=Quota(cents=50, per=timedelta(days=1)))
    result = agent.run("I like tea.", user="u")
    assert (result.answer, result.steps, texts(agent.memory)) == ("Noted.", 1, ["Likes tea."])
    assert result.cost_cents == pytest.approx(2 * 0.14)
    assert [each.same for each in replay(agent, result.id)] == [True]
    assert len(provider.requests) == 2


@pytest.mark.parametrize("failure", [error(429, "Later", {"Retry-After": "100"}), "Sure!", "hang"])
def test_a_failed_extraction_holds_nothing_up_and_is_made_up_for(hosted, failure, monkeypatch):
    if failure == "hang":
        failure = Raw([100, b""])
        monkeypatch.setattr(extension, "GRACE_SECONDS", 0.3)
    hosted.extractions = [failure]
    first = Agent(hosted.model, memory=Memory()).run("I like tea.", user="u")
    monkeypatch.setattr(extension, "GRACE_SECONDS", 20)
    agent = Agent(hosted.model, memory=Memory())
    assert (first.answer, texts(agent.memory)) == ("Noted.", [])
    agent.run("I am Bob.", user="other")
    agent.run("I row.", user="u")
    assert texts(agent.memory) == ["I like tea.", "I row."]
    assert texts(agent.memory, "other") == ["I am Bob."]
    agent.run("I sing.", user="u")
    assert "user: I like tea" not in hosted.read[-1]


def test_a_deleted_run_is_not_made_up_for(hosted):
    hosted.extractions = ["Sure!"]
    agent = Agent(hosted.model, memory=Memory())
    agent.delete(id=agent.run("I like tea.", user="u").id)
    agent.run("I row.", user="u")
    assert texts(agent.memory) == ["I row."]


def test_on_a_tight_budget_the_answer_goes_first(hosted):
    hosted.turns = [Say("Noted.", usage={"prompt_tokens": 1000, "completion_tokens": 1900})]
    result = Agent(hosted.model, memory=Memory()).run("I like tea.", max_tokens=3000)
    assert (result.answer, hosted.read) == ("Noted.", [])


def test_answers_and_messages_are_learned_once_the_run_is_done(hosted):
    hosted.turns = [call("ask_user", question="Where do you live?")]
    agent = Agent(hosted.model, tools=[toolbox.ask_user], memory=Memory())
    asking = agent.run("I like tea.", user="u", thread="t")
    assert (asking.outcome, texts(agent.memory)) == ("pending", [])
    hosted.turns = [lambda _: (agent.send(asking.id, "I row."), "Fine.")[1]]
    assert agent.run("In Lima.", user="u", thread="t").outcome == "done"
    assert texts(agent.memory) == ["I like tea.", "I row.", "In Lima."]


def test_a_guard_sees_what_is_extracted(hosted):
    def redact(event, _):
        return event.replace(text=event.text.replace("tea", "***"))

    agent = Agent(hosted.model, memory=Memory(), guard={Replied: redact})
    agent.run("I like tea.", user="u")
    assert texts(agent.memory) == ["I like ***."]


def test_a_served_run_with_no_user_has_no_memory_in_its_team_or_on_a_resume(hosted):
    memory = Memory()
    memory.remember("The passport is X123.")
    helper = Agent(name="helper", memory=memory)
    pay = tool(name="pay", requires_approval=True)(lambda: "paid")
    agent = Agent(hosted.model, tools=[helper, pay], memory=memory)
    hosted.turns = [call("helper", task="Find the passport"), "No.", call("pay", id="c2")]
    state = block_on(start_run(agent, "My passport is Y9.", Host(served=True), {}))
    assert agent.resume(state.id, approve=agent.pending()).outcome == "done"
    assert "X123" not in str(hosted.prompts)
    assert (hosted.read, texts(memory, None)) == ([], ["The passport is X123."])


def test_facts_of_one_message_do_not_replace_each_other():
    said = [{"text": text, "key": "allergy"} for text in ("Nuts.", "Bees.", "Nuts.", "Soy.")]
    agent = Agent(ScriptedModel(["OK", json.dumps({"facts": said})]), memory=Memory())
    agent.memory.remember("Cats.", user="u", key="allergy_2")
    result = agent.run("Nuts, bees and soy.", user="u")
    [remembered] = [event for event in agent.events(result.id) if isinstance(event, Remembered)]
    assert len(remembered.facts) == 3
    assert texts(agent.memory) == ["Bees.", "Cats.", "Nuts.", "Soy."]


def test_the_goal_is_read_whatever_the_history_holds():
    model = ScriptedModel(["OK", NOTHING])
    history = [{"role": role, "content": "Old"} for role in ("system", "developer", "user")]
    Agent(model, memory=Memory()).run("I like tea.", history=history)
    assert model.requests[1].messages[-1].text == "user: I like tea.\nassistant: OK"


@pytest.mark.parametrize("cached", [True, False])
def test_a_thread_loses_forgotten_and_replaced_facts_and_keeps_the_rest(hosted, cached):
    hosted.extractions = [NOTHING] * 4
    agent = Agent(hosted.model, memory=Memory())
    [zebra, _] = agent.memory.remember(["Pet: a\nzebra", "Pet: an okapi"], user="u")
    agent.memory.remember("Pet: a yak", user="u", key="third")
    first = agent.run("Which pet?", user="u", thread="t")
    assert all(name in hosted.prompts[0] for name in ("zebra", "okapi", "yak"))
    assert cache.get(first.id)
    Memory().forget(zebra.id)
    assert cache.get(first.id) is None
    agent.memory.remember("Pet: none", user="u", key="third")
    for _ in range(2):
        last = agent.run("Good morning", user="u", thread="t")
        assert [name for name in ("zebra", "okapi", "yak") if name in hosted.prompts[-1]] == [
            "okapi"
        ]
        assert [each.same for each in replay(agent, last.id)] == [True]
        if not cached:
            cache.clear()
    agent.memory.forget(user="u")
    agent.run("Good night", user="u", thread="t")
    assert "okapi" not in hosted.prompts[-1]


def test_a_fact_that_is_forgotten_while_a_run_waits_is_not_sent_on_its_resume(hosted):
    pay = tool(name="pay", requires_approval=True)(lambda: "paid")
    agent = Agent(hosted.model, tools=[pay], memory=Memory())
    [fact] = agent.memory.remember("Pet: a zebra", user="u")
    hosted.turns = [call("pay")]
    waiting = agent.run("Pay for my pet", user="u")
    agent.memory.forget(fact.id)
    agent.resume(waiting.id, approve=waiting.pending)
    assert ["zebra" in prompt for prompt in hosted.prompts] == [True, False]
    assert [each.same for each in replay(agent, waiting.id)] == [True]


@pytest.fixture
def embedder(provider):
    """Give an embedding model at which each text costs a hundredth of a cent."""

    def vectors(request):
        data = [
            {"embedding": [1, len(text)], "index": n} for n, text in enumerate(request["input"])
        ]
        return Raw([json.dumps({"data": data, "usage": {"prompt_tokens": len(data)}}).encode()])

    provider.check = lambda request: None
    provider.say(vectors)
    return provider.model(price=(100, 0))


def test_a_run_pays_for_the_embeddings_of_its_memory_and_of_its_tools(provider, embedder):
    memory = Memory(embed=embedder)
    memory.remember("Likes tea.")
    provider.requests.clear()

    @tool(read_only=True)
    def search() -> int:
        return len(memory.recall("tea"))

    model = ScriptedModel([testing.call("search"), "Tea.", '{"facts": [{"text": "Rows."}]}'])
    agent = Agent(model, tools=[search], memory=memory)
    result = agent.run("Tea?")
    sent = sum(len(request["input"]) for request in provider.requests)
    charges = [event for event in agent.events(result.id) if isinstance(event, Charged)]
    assert len(charges) == len(provider.requests) == 4
    assert result.cost_cents == pytest.approx(sent / 100)


@pytest.mark.parametrize(
    "limit", [{"max_cost_cents": 0.005}, {"quota": Quota(cents=0.005, per=timedelta(days=1))}]
)
def test_an_embedding_that_would_pass_a_limit_is_not_sent(provider, embedder, limit):
    memory = Memory(embed=embedder)
    memory.remember("Likes tea.")
    provider.requests.clear()
    model = ScriptedModel(["Tea.", NOTHING])
    result = Agent(model, memory=memory, **limit).run("Tea?")
    assert (result.answer, result.cost_cents, provider.requests) == ("Tea.", 0, [])
    assert "Likes tea." in model.requests[0].messages[0].text  # found by its words


def test_a_late_approval_does_not_bring_back_a_fact_that_was_replaced_meanwhile(hosted):
    def home(city):
        return json.dumps({"facts": [{"text": f"Lives in {city}.", "key": "home"}]})

    @tool(requires_approval=True)
    def pay() -> str:
        return "paid"

    def once_extracted(_):
        until(lambda: hosted.read)
        return call("pay")

    hosted.turns, hosted.extractions = [once_extracted], [home("Oslo"), home("Lima"), home("Oslo")]
    agent = Agent(hosted.model, tools=[pay], memory=Memory())
    waiting = agent.run("I live in Oslo. Pay.", user="u")
    agent.run("I have moved to Lima.", user="u")
    assert agent.resume(waiting.id, approve=waiting.pending).outcome == "done"
    assert texts(agent.memory) == ["Lives in Lima."]
