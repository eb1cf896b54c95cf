"""Ordinary faults of models, providers and tools, under default settings, streamed and not."""

import json
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import pytest
from provider import Raw, Say, call, delta, error, sse

from plainloop import Agent, Model, TextDelta, tool
from plainloop.events import CallFinished
from plainloop.run import Effects

GOOD = call("refund", order_id="A", amount=149)


@pytest.fixture
def waits(monkeypatch):
    """Note the pauses before retries, instead of taking them."""
    noted = []

    async def note(effects, seconds):
        noted.append(seconds)

    monkeypatch.setattr(Effects, "sleep", note)
    return noted


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (call("refund", '{"order_id":"A","amount": 14'), "cut off"),
        (call("refund", '{"amount":149,"order_id":"A'), "cut off"),
        (call("refund", '```json\n{"order_id":"A","amount": 14\n```'), "cut off"),
        (call("refund", '{"order_id":"A","amount":1}{"order_id":"A","amount":2}'), "not a valid"),
        (call("refund", "[" * 100_000), "not a valid"),
        (call("refund", '{"order_id":"\\ud83d","amount":1}'), "not a valid"),
        (Say(calls=[call("refund", order_id="A", amount=14)], finish="length"), "output limit"),
        ('<tool_call>{"name":"refund","arguments":{"order_id":"A","amount":14', "cut off"),
        (call("refund", order_id="A", amount="a lot"), "amount"),
        (call("refund", order_id="A"), "amount: required"),
        (call("refund", order_id="A", amount=149, dry_run=True), "dry_run"),
        (call("pay back!", order_id="A"), "lookup, refund"),
        (call("", order_id="A"), "lookup, refund"),
    ],
)
def test_a_bad_call_does_not_run_and_the_model_is_told(shop, provider, go, bad, told):
    provider.say(bad, GOOD, "Done.")
    result = go(shop.agent())
    assert (result.answer, shop.refunds, len(result.actions)) == ("Done.", [("A", 149)], 1)
    assert told in provider.results()[0]


@pytest.mark.parametrize(
    "odd",
    [
        call("refund", '```json\n{"order_id":"A","amount":149}\n```'),
        call("refund", '{"order_id":"A","amount":149,\n}'),
        call("refund", "{'order_id': 'A', 'amount': 149}"),
        call("refund", {"order_id": "A", "amount": 149}),
        call("refund", json.dumps(GOOD["arguments"])),
        Say(calls=[GOOD], finish="stop"),
        '<tool_call>{"name":"refund","arguments":{"order_id":"A","amount":149}}</tool_call>',
    ],
)
def test_an_oddly_written_call_runs_once(shop, provider, go, odd):
    provider.say(odd, "Done.")
    assert (go(shop.agent()).answer, shop.refunds) == ("Done.", [("A", 149)])


def test_call_markup_is_never_streamed(shop, provider):
    provider.say('<tool_call>{"name":"lookup","arguments":{"order_id":"A"}}</tool_call>', "Done.")
    assert "".join(e.text for e in shop.agent().stream("Go") if isinstance(e, TextDelta)) == "Done."


def test_empty_arguments_run_only_a_tool_that_takes_none(provider, go):
    tools = [tool(name="ping")(lambda: "pong"), tool(name="purge")(lambda days=0: "purged")]
    provider.say([call("ping", ""), call("purge", "")], "Done.")
    assert [action.name for action in go(Agent(provider.model(), tools=tools)).actions] == ["ping"]


@pytest.mark.parametrize("shared", ["c1", "", None, "$(rm -rf)"])
def test_calls_that_share_an_id_both_run(shop, provider, go, shared):
    provider.say([call("refund", id=shared, order_id=o, amount=1) for o in "AB"], "Done.")
    go(shop.agent())
    assert shop.refunds == [("A", 1), ("B", 1)]
    assert "rm -rf" not in str(provider.requests[1])


@pytest.mark.parametrize(
    ("value", "readable"),
    [
        ({date(2025, 1, 2): datetime(2025, 1, 2, 3, 4)}, '{"2025-01-02":"2025-01-02T03:04:00"}'),
        ([Decimal("1.10"), b"hello", {1}], '["1.10","hello",[1]]'),
        ({"城市": "北京"}, '{"城市":"北京"}'),
    ],
)
def test_any_result_is_readable(provider, go, value, readable):
    provider.say(call("get"), "Done.")
    result = go(Agent(provider.model(), tools=[tool(name="get")(lambda: value)]))
    assert (result.actions[0].ok, provider.results()) == (True, [readable])
    assert b"\\u" not in provider.bodies[1]


def test_a_huge_result_is_shortened_kept_whole_and_can_be_paged(provider, go):
    whole = "".join(f"line {n}\n" for n in range(450_000))
    provider.say(call("dump"), call("read_result", call_id="call_0", offset=2_000_000), "Done.")
    agent = Agent(provider.model(), tools=[tool(name="dump")(lambda: whole)])
    result = go(agent)

    assert len(provider.bodies[1]) < 50_000 < 5_000_000 < len(whole)
    assert 'read_result(call_id="call_0"' in provider.results()[0]
    assert provider.results()[1].startswith(whole[2_000_000:2_010_000])
    assert next(e for e in agent.events(result.id) if isinstance(e, CallFinished)).text == whole


def test_a_tool_that_never_returns_times_out_and_the_process_exits(provider):
    provider.say(call("hang"), "It hung.")
    script = (
        "import sys, threading; from plainloop import *\n"
        "hang = tool(name='hang', read_only=True, timeout=0.1)(lambda: threading.Event().wait())\n"
        "print(Agent(Model('m', base_url=sys.argv[1]), tools=[hang]).run('Go'))"
    ).replace("*", "Agent, Model, tool", 1)
    output = subprocess.check_output([sys.executable, "-c", script, provider.url], timeout=120)
    assert (output.strip(), "timed out" in provider.results()[0]) == (b"It hung.", True)


@pytest.mark.parametrize("empty", [Say(None), Say(" \n"), Say("<think>Hmm.</think>")])
def test_an_empty_reply_is_asked_again_but_not_for_ever(shop, provider, go, empty):
    provider.say(empty, "Here.", lambda _: empty)
    assert go(shop.agent()).answer == "Here."
    result = go(shop.agent())
    assert (result.reason, result.steps) == ("model_error", 4)


def test_half_an_answer_is_continued_or_escalated(shop, provider, go):
    half = Say("The total is 1", finish="length")
    provider.say(half, "49.", half, "The total is 149.", lambda _: half)
    assert go(shop.agent()).answer == go(shop.agent()).answer == "The total is 149."
    assert go(shop.agent()).reason == "model_error"


def test_a_filtered_reply_is_no_answer(shop, provider, go):
    provider.say(Say("Well", [GOOD], finish="content_filter"))
    assert (go(shop.agent()).reason, shop.refunds) == ("model_error", [])


def test_retry_after_is_obeyed(shop, provider, go, waits):
    provider.say(error(429, "Slow down", {"Retry-After": "7"}), "Done.")
    assert (go(shop.agent()).answer, waits) == ("Done.", [7])


@pytest.mark.parametrize(
    "failure",
    [
        error(500, "Oops"),
        error(200, "Overloaded", type="overloaded_error"),
        error(200, "Provider returned error", code=502),
        Raw([b"<html>Bad gateway</html>"], 502),
        Raw([b'{"choices": [{"mess'], drop=True),
        sse(delta(tool_calls=[{"index": 0, "function": GOOD}])),  # it never says that it is done
    ],
)
def test_passing_failures_are_retried_and_cost_no_step(shop, provider, go, waits, failure):
    provider.say(failure, failure, "Done.")
    result = go(shop.agent())
    assert (result.answer, result.steps, shop.refunds) == ("Done.", 1, [])
    assert 0 < waits[0] < waits[1]


@pytest.mark.parametrize(
    ("failure", "requests"),
    [
        (error(503, "Down"), 4),
        (error(401, "Bad key sk-0123456789"), 1),
        (error(429, "No money", type="insufficient_quota"), 1),
        (error(429, "Come back tomorrow", {"Retry-After": "86400"}), 1),
    ],
)
def test_lasting_failures_escalate_and_resume(shop, provider, go, waits, failure, requests):
    provider.say(*[failure] * requests, "Done.")
    agent = shop.agent(model=provider.model(api_key="sk-0123456789"))
    result = go(agent)
    assert (result.reason, len(provider.requests), result.cost_cents) == (
        "model_error",
        requests,
        0,
    )
    assert "sk-0123456789" not in result.summary + str(agent.events(result.id))
    assert agent.resume(result.id).answer == "Done."


def test_keep_alives_do_not_extend_the_deadline(provider, go):
    provider.say(Raw([b": ping\n\n", 0.05] * 10_000, headers={"Content-Type": "text/event-stream"}))
    result = go(Agent(provider.model(timeout=0.5, retries=0)))
    assert (result.reason, result.estimated) == ("model_error", True)


def test_an_unreachable_endpoint_names_the_remedy(provider, go, waits):
    provider.close()
    result = go(Agent(Model("m", base_url=provider.url, price=(1, 1))))
    assert (result.reason, result.cost_cents) == ("model_error", 0)
    assert f"Cannot reach http://127.0.0.1:{provider.server_port}" in result.summary


def test_reasoning_goes_back_unchanged_after_a_reload(shop, provider, go):
    provider.say(Say(calls=[GOOD], extra={"reasoning_content": "先查天气"}), "Done.")
    result = go(shop.agent(approve_writes=True))
    shop.agent().resume(result.id, approve=result.pending)
    assert provider.requests[1]["messages"][2]["reasoning_content"] == "先查天气"


def test_half_an_answer_is_void_once_the_model_makes_a_call(shop, provider, go):
    provider.say(Say("It is ", finish="length"), call("lookup", order_id="A"), "149.")
    assert go(shop.agent()).answer == "149."


def test_call_markup_after_some_words_is_neither_run_nor_the_answer(shop, provider, go):
    provider.say('I will.\n<tool_call>{"name":"refund","arguments":{}}</tool_call>', GOOD, "Done.")
    assert (go(shop.agent()).answer, shop.refunds) == ("Done.", [("A", 149)])
    assert "Make it as a tool call" in provider.results()[0]


def test_a_fallback_gets_its_own_retries_and_no_more(shop, provider):
    down = error(500, "Down", {"Retry-After": "0"})
    provider.say(down, down, call("lookup", order_id="A"), lambda _: down)
    model = provider.model(retries=1, fallback=provider.model("spare", retries=1))
    assert shop.agent(model=model).run("Look up A").reason == "model_error"
    assert [request["model"] for request in provider.requests] == ["test"] * 2 + ["spare"] * 3
