import itertools

import pytest
from provider import call, count_tokens, error, prompt_tokens

from plainloop import Agent, tool
from plainloop._util.aio import block_on
from plainloop._util.text import measure
from plainloop.events import Compacted
from plainloop.runs.load import read_with_thread

TOO_LONG = error(400, "The prompt does not fit.", code="context_length_exceeded")


def reader(provider, steps, text, window=None, limit=None):
    """An agent whose model reads that many pages. The provider refuses prompts over `limit`."""
    pages = itertools.count(1)

    def reply(request):
        if limit and prompt_tokens(request) > limit:
            return TOO_LONG
        if "tools" not in request:
            return "So far, pages were read."
        page = next(pages)
        return call("read", page=page) if page < steps else "Done."

    provider.say(reply)
    read = tool(name="read", read_only=True)(lambda page: f"page {page}: {text}")
    return Agent(
        provider.model(context_window=window), tools=[read], max_steps=999, max_tokens=10**8
    )


@pytest.mark.parametrize(
    "text", ["word " * 140, "今天天气很好。" * 100], ids=["English", "Chinese"]
)
def test_a_long_run_stays_in_a_small_window_and_mostly_keeps_its_prefix(provider, text):
    result = reader(provider, 150, text, window=8000).run("Read the zebra book.")
    assert (result.answer, result.steps) == ("Done.", 150)
    assert all(prompt_tokens(r) + r["max_tokens"] <= 8000 for r in provider.requests)

    turns = [request["messages"] for request in provider.requests if "tools" in request]
    assert all(messages[1]["content"] == "Read the zebra book." for messages in turns)
    assert all(messages[-1]["content"].endswith(text) for messages in turns[1:])
    grown = [now[: len(before)] == before for before, now in itertools.pairwise(turns)]
    assert sum(grown) / len(grown) >= 0.85
    assert "So far, pages were read." in str(turns[-1])
    assert result.usage.input_tokens == sum(map(prompt_tokens, provider.requests))


def test_a_refused_prompt_is_compacted_and_sent_again(provider, go):
    result = go(reader(provider, 12, "word " * 400, limit=3000), "Read the zebra book.")
    assert result.answer == "Done."
    assert "zebra" in str(provider.requests[-1])


def test_the_newest_result_shrinks_if_it_is_the_cause(provider, go):
    assert go(reader(provider, 2, "word " * 5000, limit=1000)).answer == "Done."
    sizes = list(map(len, provider.bodies[1:]))
    assert all(now < before * 0.75 for before, now in itertools.pairwise(sizes))


def test_a_prompt_that_never_fits_stops_soon(provider, go):
    agent = reader(provider, 9, "word " * 5000)
    provider.script[:] = [call("read", page=1), lambda _: TOO_LONG]
    assert go(agent).reason == "context"
    assert len(provider.requests) <= 7
    assert len(set(provider.bodies)) == len(provider.bodies)


def test_a_window_stated_in_a_refusal_caps_the_output(provider):
    provider.say(error(400, "This model's maximum context length is 4096 tokens."), "Done.")
    assert Agent(provider.model()).run("Go").answer == "Done."
    assert prompt_tokens(provider.requests[1]) + provider.requests[1]["max_tokens"] <= 4096


def test_a_goal_that_cannot_fit_is_refused_before_any_request(provider):
    result = Agent(provider.model(context_window=6000)).run("今天天气很好" * 2000)
    assert (result.reason, provider.requests) == ("context", [])
    assert "window of 6,000" in result.summary


def test_a_long_chinese_history_is_compacted_in_time(provider):
    text = "今天天气很好" * 2000
    assert measure(text).tokens == pytest.approx(count_tokens(text), rel=0.01)
    history = [{"role": "user", "content": text}, {"role": "assistant", "content": "是的"}]
    result = reader(provider, 1, "", window=6000).run("然后呢？", history=history)
    assert result.answer == "Done."
    assert max(map(prompt_tokens, provider.requests)) < 6000


def test_a_long_thread_is_read_only_from_its_last_summary(provider):
    agent = reader(provider, 0, "", window=2000)
    results = [agent.run(f"Message {n}. " + "word " * 80, thread="t") for n in range(80)]
    assert {result.answer for result in results} == {"Done."}

    events = block_on(read_with_thread(agent.journal, results[-1].id))
    assert len({event.run_id for event in events}) < 16
    assert any(isinstance(event, Compacted) for event in events)
    assert all(agent.result(result.id).messages == result.messages for result in results)


def test_distrust_outlives_a_summary(shop, provider):
    agent = reader(provider, 40, "word " * 140, window=2500)
    agent = Agent(agent.model, tools=[tool(agent.tools[0], untrusted=True)], max_steps=99)
    summary = [m for m in agent.run("Read").messages if "So far" in (m["content"] or "")]
    provider.script[:] = [call("refund", order_id="A", amount=1)]
    assert shop.agent().run("Go", history=summary).outcome == "pending"


def test_a_short_prompt_that_is_refused_is_sent_again_with_a_lower_cap(provider):
    provider.say(TOO_LONG, "Done.", lambda _: TOO_LONG)
    agent = Agent(provider.model())
    assert (agent.run("Go").answer, agent.run("Go").reason) == ("Done.", "context")
    assert [request["max_tokens"] for request in provider.requests] == [8192, 2048] * 2 + [512]


def test_a_persons_correction_outlasts_the_result_that_it_came_with(provider):
    @tool(requires_approval=True)
    def refund(amount: int) -> str:
        return "receipt " * 300

    @tool(read_only=True)
    def read(page: int) -> str:
        return f"{page} " + "word " * 500

    provider.say(call("refund", amount=149), *(call("read", page=n) for n in range(5)), "Done.")
    agent = Agent(provider.model(context_window=4000), tools=[refund, read])
    paused = agent.run("Refund")
    assert agent.resume(paused.id, approve={paused.pending[0]: {"amount": 50}}).answer == "Done."
    shown = provider.results()[0]
    assert shown.startswith("[A person changed the call to refund(amount=50)]")
    assert "receipt" not in shown


def test_a_small_window_that_is_never_stated_gets_a_cap_that_fits(provider):
    provider.say(lambda r: TOO_LONG if prompt_tokens(r) + r["max_tokens"] > 2048 else "Done.")
    assert Agent(provider.model()).run("Hi").answer == "Done."
    assert [request["max_tokens"] for request in provider.requests] == [8192, 2048, 512]
