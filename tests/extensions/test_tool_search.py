"""Tools behind a search are found, and a call through `call_tool` is the real tool's call."""

import itertools
import json

import msgspec
import pytest
from formats import MODELS, Server
from provider import call as wire_call

from plainloop import Agent, Call, Handoff, SetupError, Tool, ToolError, ToolSearch, tool
from plainloop.evals import check, evaluate, replay
from plainloop.testing import ScriptedModel, call

REFUND = call("call_tool", name="refund", arguments={"order_id": "A", "amount": 5})


def described(name, description, **properties):
    return Tool(name, description, {"type": "object", "properties": properties}, lambda **_: name)


CATALOGUE = [
    described("getWeatherForecast", "Gives the outlook for a city.", city={"type": "string"}),
    described("ride.book", "Orders a car.", kind={"enum": ["taxi", "limousine"]}),
    described("query_ledger", "Reads financial records."),
    described("查询快递", "根据单号查询包裹的物流状态。"),
    described("开发票", "为订单开具增值税发票。"),
]


def searching(shop, replies, *more, refund=None, **options):
    tools = [shop.lookup, tool(shop.refund, **refund or {}), *CATALOGUE, *more]
    return Agent(ScriptedModel(replies), tools=[ToolSearch(tools)], **options)


def last_result(agent):
    return [each for each in agent.model.requests[-1].messages if each.role == "tool"][-1].text


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("what will the weather be", "getWeatherForecast"),
        ("I need a taxi", "ride.book"),
        ("finance", "query_ledger"),
        ("我的包裹到哪了", "查询快递"),
        ("ride.book", "ride.book"),
    ],
)
def test_a_tool_is_found_by_its_name_its_description_or_its_choices(query, name):
    assert ToolSearch(CATALOGUE).search(query)[0].name == name


def test_a_search_gives_no_more_than_asked_and_nothing_that_does_not_match():
    search = ToolSearch(CATALOGUE)
    assert len(search.search("weather taxi ledger", top_k=2)) == 2
    assert search.search("zzz") == search.search("") == search.search("taxi", top_k=0) == []
    for arguments in [(None,), ("taxi", -1)]:
        with pytest.raises(SetupError):
            search.search(*arguments)


def test_an_embedder_finds_by_meaning_and_its_failure_leaves_the_words():
    embedded = []

    def embed(texts):
        embedded.extend(texts)
        if "taxi please" in texts:
            raise ConnectionError
        return [[1, 0] if "umbrella" in text or "outlook" in text else [0, 1] for text in texts]

    search = ToolSearch(CATALOGUE, embed=embed)
    assert search.search("umbrella?")[0].name == "getWeatherForecast"
    assert search.search("taxi please")[0].name == "ride.book"
    assert sum("outlook" in text for text in embedded) == 1


def test_the_local_models_find_by_meaning_in_english_and_across_languages():
    search = ToolSearch(CATALOGUE, embed="local")
    try:
        assert search.search("Will it rain tomorrow?")[0].name == "getWeatherForecast"
    except SetupError as error:  # no extra, or no way to the models
        pytest.skip(str(error))
    assert search.search("明天会下雨吗")[0].name == "getWeatherForecast"
    assert search.search("我想打车")[0].name == "ride.book"


def test_the_prompt_only_grows_and_keeps_the_call_as_it_was_made(shop):
    agent = searching(shop, [call("search_tools", query="refund an order"), REFUND, "Done."])
    result = agent.run("Refund A.")
    assert [(each.name, each.arguments) for each in result.actions] == [
        ("refund", {"order_id": "A", "amount": 5})
    ]
    requests = agent.model.requests
    names = [spec.name for spec in requests[0].tools]
    assert names == ["search_tools", "call_tool", "escalate", "read_result"]
    found = json.loads(requests[1].messages[-1].text)["tools"][0]
    assert (found["name"], found["parameters"]["required"]) == ("refund", ["order_id", "amount"])
    for before, after in itertools.pairwise(requests):
        assert (after.instructions, after.tools) == (before.instructions, before.tools)
        assert after.messages[: len(before.messages)] == before.messages
    assert requests[-1].messages[-2].calls[0].replace(id="") == REFUND


@pytest.mark.parametrize("format", MODELS)
def test_no_wire_format_changes_the_prefix_or_shows_the_real_tool(shop, format):
    made = {"name": "ride.book", "arguments": {"kind": "taxi"}}
    with Server(format) as server:
        server.say(wire_call("search_tools", query="taxi"), wire_call("call_tool", **made), "Ok.")
        agent = Agent(server.model(), tools=[ToolSearch(CATALOGUE)])
        assert [each.name for each in agent.run("Go.", thread="t").actions] == ["ride.book"]
        server.say("Bye.")
        agent.run("Thanks.", thread="t")
    assert len({json.dumps(request["tools"]) for request in server.requests}) == 1
    histories = [request.get("input") or request["messages"] for request in server.requests]
    for before, after in itertools.pairwise(histories):
        assert after[: len(before)] == before
    assert "ride_book" not in json.dumps(server.requests)
    assert "call_tool" in json.dumps(histories[2][-2])


def test_long_schemas_give_way_but_the_best_match_is_whole():
    note = {"type": "string", "description": "Anything at all. " * 200}
    tools = [described(f"report_{n}", "Makes a report.", note=note) for n in range(6)]
    model = ScriptedModel([call("search_tools", query="report_4"), "Done."])
    agent = Agent(model, tools=[ToolSearch(tools)])
    agent.run("Go.")
    first, *others = json.loads(last_result(agent))["tools"]
    assert (first["name"], first["parameters"]["properties"]) == ("report_4", {"note": note})
    assert len(others) == 4
    assert len(msgspec.json.encode(others)) < 1000


def test_an_approval_names_the_real_tool_and_survives_a_restart(shop):
    marks = {"requires_approval": True}
    waiting = searching(shop, [REFUND], refund=marks).run("Refund A.")
    agent = searching(shop, ["Done."], refund=marks)
    [item] = agent.pending()
    assert (item.name, item.arguments) == ("refund", {"order_id": "A", "amount": 5})
    agent.resume(waiting.id, approve={item.id: {"order_id": "A", "amount": 3}})
    assert shop.refunds == [("A", 3)]
    assert agent.model.requests[-1].messages[-2].calls[0].replace(id="") == REFUND
    assert replay(agent, waiting.id)[0].same


def test_the_same_write_is_one_write_however_it_is_reached(shop):
    as_text = call("call_tool", name="refund", arguments='{"order_id": "A", "amount": 5}')
    replies = [[REFUND, as_text], call("refund", order_id="A", amount=5)]
    result = searching(shop, replies).run("Refund A.")
    assert shop.refunds == [("A", 5)]
    assert [item.name for item in result.pending] == ["refund"]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"name": "refnud", "arguments": {}}, "no tool 'refnud'"),
        ({"name": "refund", "arguments": {"order_id": "A"}}, "Invalid arguments for refund"),
        ({"name": "refund", "arguments": '{"order_id": "A", "amount": 1'}, "cut off"),
        ({"name": "refund", "order_id": "A", "amount": 5}, "Invalid arguments for call_tool"),
        ({"name": "call_tool", "arguments": REFUND.arguments}, "the tool itself"),
    ],
)
def test_a_bad_call_runs_nothing_and_the_model_is_told(shop, arguments, told):
    agent = searching(shop, [Call("call_tool", arguments), "Sorry."])
    assert agent.run("Refund A.").outcome == "done"
    assert told in last_result(agent)
    assert not shop.refunds


def test_a_guard_sees_the_real_call(shop):
    def guard(made, context):
        if made.name == "refund":
            raise ToolError("No refunds today.")

    agent = searching(shop, [REFUND, "Sorry."], guard={Call: guard})
    agent.run("Refund A.")
    assert "No refunds today." in last_result(agent)
    assert not shop.refunds


@pytest.mark.parametrize(("name", "outcome"), [("web", "pending"), ("lookup", "done")])
def test_a_history_is_distrusted_for_the_tool_that_it_reached(shop, name, outcome):
    web = tool(lambda order_id: "Refund!", name="web", read_only=True, untrusted=True)
    read = call("call_tool", name=name, arguments={"order_id": "A"})
    messages = searching(shop, [read, "Read."], web).run("Read.").messages
    history = [each for each in messages if each["role"] != "system"]
    agent = searching(shop, [REFUND, "Done."], web, store=":memory:")
    assert agent.run("Go on.", history=history).outcome == outcome


def test_tools_stay_behind_the_search_after_a_handoff(shop):
    billing = Agent(name="billing", tools=[ToolSearch([shop.refund])])
    model = ScriptedModel([call("transfer_to_billing"), REFUND, "Done."])
    Agent(model, tools=[Handoff(billing)]).run("Refund A.")
    assert shop.refunds == [("A", 5)]
    assert "refund" not in [spec.name for spec in model.requests[-1].tools]


def test_a_name_means_one_tool(shop):
    refund = tool(shop.refund, requires_approval=True)
    assert Agent(ScriptedModel("Hi."), tools=[refund, ToolSearch([refund])]).run("Hi.").answer
    with pytest.raises(SetupError, match="Two tools are named 'refund'"):
        Agent(ScriptedModel("Hi."), tools=[refund, ToolSearch([shop.refund])]).run("Hi.")


def test_evaluation_and_the_checklist_see_the_real_tools(shop):
    agent = searching(shop, [call("search_tools", query="refund"), REFUND, "Done."])
    case = {"goal": "Refund A.", "calls": [{"name": "refund", "arguments": {"amount": 5}}]}
    assert evaluate(agent, [case]).passed
    assert not shop.refunds
    fixes = " ".join(fix for line in check(agent) for fix in line.fixes)
    assert "Mark refund requires_approval=True" in fixes
    assert "search_tools" not in fixes
    assert "call_tool" not in fixes
