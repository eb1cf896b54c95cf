import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from provider import Raw, call, error

from plainloop import Agent, Flow, Memory, Node, otel, tool

REFUND = call("refund", order_id="secret", amount=149)


class Collector(InMemorySpanExporter):
    def __init__(self):
        super().__init__()
        self.provider = TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self))

    def watch(self, agent, **options):
        return otel.instrument(agent, tracer_provider=self.provider, **options)

    def tree(self, parent=None):
        spans = [s for s in self.get_finished_spans() if (s.parent and s.parent.span_id) == parent]
        return [(s.name, c) if (c := self.tree(s.context.span_id)) else s.name for s in spans]

    def attributes(self, name):
        return [span.attributes for span in self.get_finished_spans() if span.name == name]


@pytest.fixture
def spans(caplog):
    yield Collector()
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def test_a_team_is_one_tree_under_the_callers_span(spans, shop, provider, go):
    provider.say(call("clerk", task="Look."), call("lookup", order_id="A"), "149.", "It is 149.")
    seen, clerk = [], spans.watch(shop.agent(name="clerk"))
    agent = spans.watch(Agent(provider.model(), tools=[clerk], on_event=seen.append))
    with spans.provider.get_tracer("app").start_as_current_span("request"):
        result = go(agent, thread="t")
    inner = ("invoke_agent clerk", ["chat test", "execute_tool lookup", "chat test"])
    outer = ("invoke_agent agent", ["chat test", ("execute_tool clerk", [inner]), "chat test"])
    assert spans.tree() == [("request", [outer])] and seen
    chats = spans.attributes("chat test")
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == result.usage.input_tokens
    for count in ("cache_write.input_tokens", "reasoning.output_tokens"):
        assert {chat[f"gen_ai.usage.{count}"] for chat in chats} == {0}
    assert sum(chat["plainloop.cost_cents"] for chat in chats) == pytest.approx(result.cost_cents)
    assert spans.attributes("invoke_agent agent")[0]["gen_ai.conversation.id"] == "t"


@pytest.mark.parametrize("content", [False, True])
def test_content_is_left_out_unless_asked_for(spans, shop, provider, content):
    @tool(read_only=True)
    def fail():
        """Fail."""
        raise ValueError("secret")

    provider.say(REFUND, call("fail"), error(400, "secret"))
    spans.watch(shop.agent(fail, instructions="secret"), content=content).run(
        "secret", user="secret"
    )
    assert ["secret" in span.to_json() for span in spans.get_finished_spans()].count(True) == (
        5 if content else 0
    )
    errors = [span.attributes.get("error.type") for span in spans.get_finished_spans()]
    assert list(filter(None, errors)) == ["failed", "fatal", "model_error"]


def test_a_sub_agent_resumed_by_another_process(spans, shop, provider):
    def team():
        clerk = shop.agent(name="clerk", refund={"requires_approval": True})
        return spans.watch(Agent(provider.model(), tools=[clerk]), content=True)

    provider.say(call("clerk", task="Refund."), REFUND, "Done.", "Done.")
    result = team().run("Refund.")
    assert spans.attributes("invoke_agent agent")[0]["plainloop.outcome"] == "pending"
    spans.clear()
    team().resume(result.id, approve={result.pending[0]: {"order_id": "A", "amount": 1}})
    inner = ("invoke_agent clerk", ["execute_tool refund", "chat test"])
    assert spans.tree() == [("invoke_agent agent", [("execute_tool clerk", [inner]), "chat test"])]
    [refund] = spans.attributes("execute_tool refund")
    assert json.loads(refund["gen_ai.tool.call.arguments"]) == {"order_id": "A", "amount": 1}


def test_a_flow_and_a_cancelled_question(spans):
    flow = Flow(Node("look", lambda: 1, then="pay"), Node("pay", lambda: 2, requires_approval=True))
    flow.cancel(spans.watch(flow).run("Pay.").id)
    assert spans.tree() == [("invoke_agent flow", ["execute_tool look"]), "invoke_agent flow"]


def test_a_later_turn_of_a_thread_names_its_model(spans, provider):
    provider.say("Hello.", "Again.")
    agent = spans.watch(Agent(provider.model()))
    for goal in ("Hi.", "Hi again."):
        agent.run(goal, thread="t")
    assert spans.tree() == [("invoke_agent agent", ["chat test"])] * 2
    named = [span.attributes["gen_ai.request.model"] for span in spans.get_finished_spans()]
    assert named == ["test"] * 4


@pytest.mark.parametrize("fails", [False, True])
def test_requests_beside_the_loop_have_spans(spans, provider, fails):
    def answer(request):
        if "input" in request:
            data = [{"index": n, "embedding": [1, n]} for n in range(len(request["input"]))]
            return Raw([json.dumps({"data": data, "usage": {"prompt_tokens": 7}}).encode()])
        if "You keep notes" not in json.dumps(request):
            return "Noted."
        return error(401, "No.") if fails else '{"facts": [{"text": "Likes tea.", "key": "tea"}]}'

    provider.check = lambda request: None
    provider.say(answer)
    memory = Memory(embed=provider.model("vectors"))
    result = spans.watch(Agent(provider.model(), memory=memory)).run("I like tea.", user="u1")
    chats, embeddings = spans.attributes("chat test"), spans.attributes("embeddings vectors")
    assert sorted(chat.get("error.type", "") for chat in chats) == ["", "failed" if fails else ""]
    assert len(chats + embeddings) == len(provider.requests) and bool(embeddings) != fails
    cents = sum(each.get("plainloop.cost_cents", 0) for each in chats + embeddings)
    assert cents == pytest.approx(result.cost_cents)


def test_instrumenting_again_counts_nothing_twice_and_follows_a_new_store(spans, shop, provider):
    provider.say(REFUND, "Done.")
    seen = []
    agent = spans.watch(shop.agent(refund={"requires_approval": True}, on_event=seen.append))
    copy = spans.watch(agent.replace(store=":memory:"))
    result = copy.run("Refund.")
    copy.resume(result.id, approve=result.pending)
    assert [inner for _, inner in spans.tree()] == [
        ["chat test"],
        ["execute_tool refund", "chat test"],
    ]
    assert [event.seq for event in seen] == [event.seq for event in copy.events(result.id)]
