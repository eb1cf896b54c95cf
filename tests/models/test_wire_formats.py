"""What must hold in each of the three formats, streamed and not."""

import base64
import itertools
import json
import re
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import pydantic
import pytest
from formats import MODELS, RESPOND, USAGE, Server, Turn, fits, named_events, whole
from provider import Raw, call, error

from plainloop import Agent, Media, tool
from plainloop.events import Replied, RequestFailed, TextDelta

IMAGE = Media(b"\x89PNG not really", "image/png")
PDF = Media(b"%PDF /Type /Page ", "application/pdf", "发票.pdf")


@pytest.fixture(params=MODELS)
def provider(request):
    with Server(request.param) as server:
        yield server


def history(request):
    return request.get("input") or request["messages"]


def test_the_judge_refuses_what_the_vendors_types_do_not_allow():
    from anthropic.types import MessageCreateParams

    good = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "hi"}]}
    assert fits(good, MessageCreateParams)
    assert not fits(good | {"store": False}, MessageCreateParams)
    assert not fits({"model": "m", "messages": []}, MessageCreateParams)
    assert not fits(good | {"messages": [{"role": "user", "content": [{}]}]}, MessageCreateParams)


def test_a_run_with_parallel_calls(provider, shop, go):
    lookups = [call("lookup", order_id="甲", id="a"), call("lookup", order_id="B", id="b")]
    provider.say(Turn("我查一下。", lookups, "先查订单"), call("refund", order_id="甲", amount=149))
    provider.say("已退款。")
    result = go(shop.agent())
    assert (result.outcome, result.answer) == ("done", "已退款。")
    assert sorted(shop.lookups) == ["B", "甲"] and shop.refunds == [("甲", 149)]
    paths = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
    assert set(provider.paths) == {f"/v1/{paths[provider.format]}"}
    for before, after in itertools.pairwise(map(history, provider.requests)):
        assert after[: len(before)] == before


def test_only_the_answer_streams(provider, shop):
    provider.say(Turn("<think>嗯</think>\n\n你好，世界。再见。", thought="secret"))
    *events, last = shop.agent().stream("Hello")
    pieces = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(pieces) > 1 and "".join(pieces) == last.result.answer == "你好，世界。再见。"


def test_cached_and_reasoning_tokens_are_counted_and_priced(provider, shop, go):
    provider.say("Hi")
    result = go(shop.agent(model=provider.model(price=(3, 15, 0.3, 3.75))))
    usage = result.usage
    counts = (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    assert (*counts, usage.output_tokens, usage.reasoning_tokens) == tuple(USAGE.values())
    assert result.cost_cents == pytest.approx((100 * 3 + 600 * 0.3 + 300 * 3.75 + 50 * 15) / 1e4)


def test_the_cap_is_what_the_budget_can_pay_for(provider, shop):
    provider.say("Hi")
    shop.agent(model=provider.model(price=(0, 100))).run("Hello", max_cost_cents=5)
    [request] = provider.requests
    assert (request.get("max_tokens") or request["max_output_tokens"]) == 500


def test_reasoning_goes_back_after_a_resume(provider, shop, go):
    provider.say(Turn("Refunding.", [call("refund", order_id="A", amount=1)], "先查天气"), "Done.")
    result = go(shop.agent(refund={"requires_approval": True}))
    other_process = shop.agent(refund={"requires_approval": True})
    assert other_process.resume(result.id, approve=result.pending).answer == "Done."
    sent = history(provider.requests[1])
    if provider.format == "chat":
        assert sent[2]["reasoning_content"] == "先查天气"
    elif provider.format == "messages":
        thought = {"type": "thinking", "thinking": "先查天气", "signature": "c2ln"}
        assert sent[1]["content"][0] == thought
    else:
        assert (sent[1]["encrypted_content"], sent[2]["phase"]) == ("先查天气", "commentary")


@pytest.mark.parametrize("second", MODELS)
def test_a_fallback_takes_over_mid_run_and_sees_no_reasoning(provider, shop, go, second):
    lookup = call("lookup", order_id="A", id="functions.lookup:0")
    provider.say(Turn("Looking.", [lookup], "private"), error(429, "", type="insufficient_quota"))
    with Server(second) as other:
        other.say(call("refund", order_id="A", amount=149), "Done.")
        result = go(shop.agent(model=provider.model(fallback=other.model())))
    assert result.answer == "Done." and (shop.lookups, len(shop.refunds)) == (["A"], 1)
    assert len(provider.requests) == 2
    assert b"Looking." in other.bodies[0] and b"private" not in b"".join(other.bodies)


def test_reasoning_does_not_go_to_another_model_of_the_endpoint(provider, shop):
    provider.say(Turn("One.", thought="private"), "Two.")
    shop.agent().run("Hi", thread="t")
    shop.agent(model=provider.model(MODELS[provider.format] + "-2")).run("Again", thread="t")
    assert b"One." in provider.bodies[1] and b"private" not in provider.bodies[1]


def test_refused_reasoning_is_left_out_from_then_on(provider, shop):
    refusal = error(400, "The block is bound to a different conversation.")
    provider.say(Turn("", [call("lookup", order_id="A")], "stale"), refusal)
    provider.say(Turn("", [call("lookup", order_id="B")], "fresh"), "Done.")
    assert shop.agent().run("Go").answer == "Done."
    assert b"stale" not in provider.bodies[3] and b"fresh" in provider.bodies[3]


def test_what_a_guard_redacted_is_not_replayed(provider, shop):
    def guard(event, context):
        return event.replace(text="[card]") if isinstance(event, Replied) and event.calls else event

    provider.say(Turn("Card 4111 1111", [call("lookup", order_id="A")], "hmm"), "Done.")
    agent = shop.agent(guard=guard)
    result = agent.run("Go")
    assert b"[card]" in provider.bodies[1] and b"4111 1111" not in provider.bodies[1]
    assert "4111 1111" not in repr(agent.events(result.id))


def test_a_cut_off_call_does_not_run_and_a_refusal_is_no_answer(provider, shop, go):
    provider.say(Turn("", [call("refund", order_id="A", amount=14)], finish="length"))
    provider.say(Turn("I will n", finish="refused"))
    assert go(shop.agent()).reason == "model_error" and not shop.refunds


def test_calls_that_share_an_id_both_run(provider, shop, go):
    provider.say(Turn("", [call("lookup", order_id=x, id="same") for x in "AB"]), "Done.")
    assert go(shop.agent()).answer == "Done." and sorted(shop.lookups) == ["A", "B"]


def test_a_repeating_model_gets_a_turn_without_calls(provider, shop):
    provider.say(lambda request: call("lookup", order_id="A"))
    assert shop.agent(parallel=False).run("Go").reason == "repeating"
    first, last = provider.requests[0], provider.requests[-1]
    assert last["tool_choice"] in ("none", {"type": "none"}) and last["tools"] == first["tools"]
    assert first.get("parallel_tool_calls") is False or first["tool_choice"] == {
        "type": "auto",
        "disable_parallel_tool_use": True,
    }


def test_media_in_a_goal_and_in_a_result(provider, shop):
    chart = Media(b"GIF89a chart", "image/gif")

    @tool(read_only=True)
    def plot() -> Media:
        """Draw a chart."""
        return chart

    provider.say(Turn("", [call("plot", id="a"), call("lookup", order_id="A", id="b")]), "Seen.")
    assert shop.agent(plot).run(["What are these?", IMAGE, PDF]).answer == "Seen."
    for media in (IMAGE, PDF, chart):
        assert provider.bodies[1].count(base64.b64encode(media.data)) == 1


def test_a_stream_that_stops_early_is_asked_for_again(provider, shop):
    turn = Turn("", [call("refund", order_id="A", amount=149)])
    full = RESPOND[provider.format](turn, {"stream": True, "model": "m"})
    provider.say(Raw(full.chunks[:-3], headers=full.headers), "Nothing done.")
    *events, last = shop.agent().stream("Go")
    assert last.result.answer == "Nothing done." and not shop.refunds
    assert [event.billed for event in events if isinstance(event, RequestFailed)] == [True]


@pytest.mark.parametrize(("kind", "requests"), [("rate_limit_error", 2), ("insufficient_quota", 1)])
def test_an_error_with_status_200(provider, shop, go, kind, requests):
    problem = {"type": kind, "code": kind, "message": "Try again in 0s"}
    event = {"type": "error", "error": problem}
    if provider.format == "responses":
        failed = {"error": problem, "output": [], "instructions": "prompt is too long"}
        event = {"type": "response.failed", "response": failed}
    provider.say(lambda r: named_events(event) if r.get("stream") else whole({"error": problem}))
    provider.say("Done.")
    assert go(shop.agent()).outcome == ("done" if requests == 2 else "escalated")
    assert len(provider.requests) == requests


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"output":[1],"content":[{}]}'])
def test_a_reply_in_no_known_format_ends_in_a_result(provider, shop, body):
    provider.say(Raw([body]))
    result = shop.agent(model=provider.model(retries=0)).run("Go")
    assert result.reason == "model_error" and "raised" not in result.summary


class Line(pydantic.BaseModel):
    title: str = pydantic.Field(min_length=2)
    kind: Literal["a", "b"] = "a"


class Order(pydantic.BaseModel):
    lines: list[Line]
    note: str | None = None


@dataclass
class Tree:
    children: "list[Tree]"


class Sparse(TypedDict):
    age: NotRequired[int]


def enforced(request):
    formats = (request.get(name, {}).get("format") for name in ("text", "output_config"))
    return next(filter(None, formats), None) or request.get("response_format", {}).get(
        "json_schema"
    )


def test_output_is_enforced_by_the_provider_and_still_validated(provider, shop, go):
    provider.say('{"lines":[{"title":"x"}]}', '{"lines":[{"title":"书本"}]}')
    assert go(shop.agent(output=Order)).answer == Order(lines=[Line(title="书本")])
    first, second = provider.requests
    if provider.format == "chat":  # an unknown server may not be able to call while constrained
        assert first["tools"] and not enforced(first) and "tools" not in second
    else:
        assert second["tools"] and enforced(first) == enforced(second)
    assert enforced(second)["schema"]["properties"]["lines"]["items"] == {
        "type": "object",
        "properties": {"title": {"type": "string"}, "kind": {"type": "string", "enum": ["a", "b"]}},
        "required": ["title", "kind"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("kind", "text", "answer", "is_object"),
    [
        (list[int], "[1]", [1], False),
        (bool, "true", True, False),
        (dict[str, int], '{"a":1}', {"a": 1}, True),
        (Sparse, "{}", {}, True),
        (Tree, '{"children":[{"children":[]}]}', Tree([Tree([])]), True),
    ],
)
def test_output_outside_the_strict_subset(provider, kind, text, answer, is_object):
    provider.say(text)
    assert Agent(provider.model(), output=kind).run("Go").answer == answer
    sent = enforced(provider.requests[0])
    if is_object and provider.format == "responses":
        assert (sent["strict"], sent["schema"]["type"]) == (False, "object")
    else:
        assert sent is None


def test_a_finish_reason_that_is_not_known_is_no_answer(provider, go):
    reply = RESPOND[provider.format]
    reasons = {"chat": b'"stop"', "responses": b'"completed"', "messages": b'"end_turn"'}

    def answer(request):
        made = reply(Turn("Half of the"), request)
        chunks = [chunk.replace(reasons[provider.format], b'"evicted"') for chunk in made.chunks]
        return Raw(chunks, headers=made.headers)

    provider.say(answer)
    assert go(Agent(provider.model(retries=0))).reason == "model_error"


@pytest.mark.parametrize("count", [b"1" + b"0" * 30, b"1e999", b"NaN", b"-50", b'"many"'])
def test_an_impossible_count_of_tokens_is_replaced_by_an_estimate(provider, go, count):
    def answer(request):
        made = RESPOND[provider.format](Turn("Hi"), request)
        chunks = [re.sub(rb'(_tokens": ?)50\b', rb"\g<1>" + count, chunk) for chunk in made.chunks]
        assert chunks != made.chunks
        return Raw(chunks, headers=made.headers)

    provider.say(answer)
    result = go(Agent(provider.model()))
    assert result.answer == "Hi" and 0 < result.usage.output_tokens < 1000


def test_half_a_character_does_not_fail_the_reply(provider, go):
    def answer(request):
        made = RESPOND[provider.format](Turn("a~b"), request)
        chunks = [chunk.replace(b"~", rb"\ud83d") for chunk in made.chunks]
        return Raw(chunks, headers=made.headers)

    provider.say(answer)
    assert go(Agent(provider.model())).answer == "a\ufffdb"


@pytest.mark.parametrize("ending", [{"drop": True}, {"pause": 30}], ids=["breaks", "lingers"])
def test_a_whole_stream_counts_whatever_its_connection_does(provider, ending):
    made = RESPOND[provider.format](Turn("Shipped."), {"stream": True, "model": "m"})
    chunks = [*made.chunks, ending.get("pause", 0)]
    provider.say(Raw(chunks, headers=made.headers, drop="drop" in ending))
    result = list(Agent(provider.model()).stream("Go", max_seconds=20))[-1].result
    assert (result.answer, result.usage.output_tokens) == ("Shipped.", 50)


@pytest.mark.parametrize("provider", ["responses", "messages"], indirect=True)
def test_a_refused_schema_is_not_sent_again(provider):
    provider.say(error(400, "Invalid schema for response_format 'answer'"), '{"lines":[]}')
    assert Agent(provider.model(), output=Order).run("Go").answer == Order(lines=[])
    assert [bool(enforced(request)) for request in provider.requests] == [True, False]


def test_reasoning_effort_has_one_name(provider):
    provider.say("Hi")
    Agent(provider.model(reasoning_effort="low")).run("Go")
    [request] = provider.requests
    nested = request.get("reasoning") or request.get("output_config")
    assert nested == {"effort": "low"} or request["reasoning_effort"] == "low"


@pytest.mark.parametrize("provider", ["messages"], indirect=True)
class TestMessages:
    @pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/messages"])
    def test_the_address_the_key_and_the_cache(self, provider, path):
        provider.say("Hi")
        base_url = provider.url.removesuffix("/v1") + path
        result = Agent(provider.model(base_url=base_url, api_key="sk-ant")).run("Go")
        [request], [headers] = provider.requests, provider.headers
        assert provider.paths == ["/v1/messages"] and headers["anthropic-version"]
        assert (headers["x-api-key"], headers["Authorization"]) == ("sk-ant", None)
        marks = [request["cache_control"], request["system"][0]["cache_control"]]
        assert marks == [{"type": "ephemeral"}] * 2
        assert result.cost_cents == pytest.approx((700 + 300 * 1.25 + 50 * 4) / 1e4)

    def test_caching_can_be_turned_off(self, provider):
        provider.say("Hi")
        Agent(provider.model(cache_control=None)).run("Go")
        assert b"cache_control" not in provider.bodies[0]

    @pytest.mark.parametrize(("cents", "budget"), [(999, 10_000), (40, 2000), (10, None)])
    def test_thinking_fits_inside_the_cap(self, provider, cents, budget):
        provider.say("Hi")
        thinking = {"type": "enabled", "budget_tokens": 10_000}
        Agent(provider.model(price=(0, 100), thinking=thinking)).run("Go", max_cost_cents=cents)
        assert provider.requests[0]["thinking"].get("budget_tokens") == budget

    def test_interleaved_blocks_go_back_in_their_order(self, provider, shop):
        blocks = [
            {"type": "thinking", "thinking": "", "signature": "a"},
            {"type": "text", "text": "First. "},
            {"type": "tool_use", "id": "a", "name": "lookup", "input": {"order_id": "A"}},
            {"type": "redacted_thinking", "data": "b"},
            {"type": "text", "text": "Second."},
            {"type": "tool_use", "id": "b", "name": "lookup", "input": {"order_id": "B"}},
        ]
        provider.say(whole({"content": blocks, "stop_reason": "tool_use"}), "Done.")
        shop.agent().run("Go")
        assert provider.requests[1]["messages"][1]["content"] == blocks

    def test_calls_do_not_run_when_schema_enforcement_failed(self, provider, shop, go):
        refund = call("refund", order_id="A", amount=1)
        provider.say(Turn("x", [refund], finish="schema_enforcement_failed"), "Done.")
        assert go(shop.agent()).answer == "Done." and not shop.refunds


@pytest.mark.parametrize("provider", ["responses"], indirect=True)
class TestResponses:
    def test_reasoning_without_its_content_is_not_replayed(self, provider, shop):
        made = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "lookup"}
        items = [{"type": "reasoning", "id": "rs_1", "summary": []}]
        provider.say(whole({"output": [*items, made | {"arguments": '{"order_id":"A"}'}]}), "Done.")
        assert shop.agent().run("Go").answer == "Done."
        assert b"rs_1" not in provider.bodies[1] and b"fc_1" not in provider.bodies[1]

    def test_commentary_is_not_part_of_the_answer(self, provider):
        body = json.loads(RESPOND["responses"](Turn("[1]"), {"model": "m"}).chunks[0])
        [answer] = body["output"]
        aside = answer | {"phase": "commentary", "content": [answer["content"][0] | {"text": "Hm"}]}
        provider.say(whole(body | {"output": [aside, answer]}))
        assert Agent(provider.model(), output=list[int]).run("Go").answer == [1]
