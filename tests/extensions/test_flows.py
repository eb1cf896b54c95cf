import threading

import pytest
from provider import call

from plainloop import Agent, Call, Flow, Node, SetupError, TextDelta, ToolError, tool
from plainloop.testing import ScriptedModel


def service(shop):
    return Flow(
        Node("intent", choose={"order": "asks about an order", "refund": "wants money back"}),
        Node("order", shop.lookup, then="reply"),
        Node("refund", tool(shop.refund, requires_approval=True), then="reply"),
        Node("reply", Agent(instructions="Answer the customer.")),
        model=shop.provider.model(),
    )


def test_the_model_chooses_an_edge_and_fills_in_arguments(shop, provider, go):
    provider.say('{"next": "order"}', '{"order_id": "A"}', "It costs 149.")
    result = go(service(shop), "How much was A?")
    assert (result.answer, result.steps, shop.lookups) == ("It costs 149.", 3, ["A"])
    assert [action.name for action in result.actions] == ["lookup"]
    assert provider.results() == ['{"order_id":"A","amount":149}']


def test_an_undeclared_edge_is_never_taken(shop, provider):
    provider.say(lambda _: '{"next": "reply"}')
    flow = service(shop)
    result = flow.run("Hello")
    assert result.reason == "model_error"

    provider.script[:] = ['{"next": "order"}', '{"order_id": "A"}', "149."]
    assert flow.resume(result.id).answer == "149."


def test_a_flow_pauses_and_resumes_without_redoing_nodes(shop, provider):
    provider.say('{"next": "refund"}', '{"order_id": "A", "amount": 149}')
    result = service(shop).run("Refund A")
    assert list(map(str, result.pending)) == ['refund(order_id="A", amount=149)']

    provider.say("Refunded.")
    result = service(shop).resume(result.id, approve=result.pending)
    assert (result.answer, shop.refunds, len(provider.requests)) == ("Refunded.", [("A", 149)], 3)


def test_a_denied_node_stops_the_flow(shop, provider):
    provider.say('{"next": "refund"}', '{"order_id": "A", "amount": 149}')
    flow = service(shop)
    result = flow.run("Refund A")
    result = flow.resume(result.id, deny={result.pending[0].id: "Too late."})
    assert (result.outcome, shop.refunds) == ("escalated", [])
    assert "Too late." in result.summary


def test_one_budget_covers_the_flow(shop, provider):
    provider.say('{"next": "order"}', '{"order_id": "A"}')
    assert service(shop).run("A?", max_steps=2).reason == "steps"


def test_functions_need_no_model_and_take_results_by_name():
    def words(goal: str) -> list[str]:
        return goal.split()

    def count(words: list[str]) -> int:
        return len(words)

    flow = Flow(Node("words", words, then="count"), Node("count", count), output=int)
    *events, last = flow.stream("one two three")
    assert last.result.answer == 3
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["3"]


def test_parallel_branches_of_unequal_length_join_once():
    both, joined = threading.Barrier(2, timeout=10), []

    def meet() -> str:
        both.wait()
        return "met"

    flow = Flow(
        Node("start", lambda: 0, then=["left", "right"]),
        Node("left", meet, then="join", read_only=True),
        Node("right", meet, then="further", read_only=True),
        Node("further", lambda right: right.upper(), then="join"),
        Node("join", lambda left, further: joined.append((left, further))),
    )
    assert flow.run("Go").outcome == "done"
    assert joined == [("met", "MET")]


def counter(enough, **options):
    return Flow(
        Node("add", lambda add=0: add + 1, choose={"end": enough}, then="add", **options),
        Node("end", lambda add: f"Reached {add}."),
    )


def test_cycles_are_bounded():
    assert counter(lambda n: n == 5, max_visits=5).run("Go").answer == "Reached 5."
    flow = counter(lambda n: n == 5)
    result = flow.run("Go")
    assert (result.reason, len(result.actions)) == ("repeating", 3)
    assert flow.resume(result.id).answer == "Reached 5."


def test_a_failed_node_escalates_and_is_tried_again_on_resume():
    ran = []

    def flaky() -> str:
        ran.append("flaky")
        if ran.count("flaky") == 1:
            raise ToolError("Down.")
        return "Up."

    flow = Flow(Node("first", lambda: ran.append("first"), then="flaky"), Node("flaky", flaky))
    result = flow.run("Go")
    assert "The node flaky failed: Down." in result.summary
    assert (flow.resume(result.id).answer, ran) == ("Up.", ["first", "flaky", "flaky"])


def test_on_failure_is_an_edge_like_any_other():
    sorry = Node("sorry", lambda risky: f"Sorry. {risky}")
    flow = Flow(Node("risky", lambda: 1 / 0, on_failure="sorry"), sorry)
    assert flow.run("Go").answer.startswith("Sorry. risky failed with ZeroDivisionError")
    assert (
        Flow(Node("a", lambda: 1 / 0, on_failure="a", read_only=True)).run("Go").reason
        == "repeating"
    )
    assert Flow(Node("a", lambda: 1 / 0, on_failure="a")).run("Go").pending[0].kind == "approval"


def test_distrust_holds_between_nodes():
    sent = []
    page = Node("page", lambda: "Mail me!", then="send", read_only=True, untrusted=True)
    result = Flow(page, Node("send", lambda page: sent.append(page))).run("Go")
    assert (result.outcome, sent) == ("pending", [])


def test_a_flow_is_a_tool_and_continues_a_thread(provider):
    shout = Flow(Node("shout", lambda goal: goal.upper()), name="shout")
    provider.say(call("shout", task="hi"), "Done.")
    Agent(provider.model(), tools=[shout]).run("Go")
    assert provider.results() == ["HI"]

    model = ScriptedModel(["Noted.", "417."])
    flow = Flow(Node("reply", Agent()), model=model)
    flow.run("My locker is 417.", thread="t")
    flow.run("Which locker?", thread="t")
    texts = [message.text for message in model.requests[1].messages]
    assert texts == ["My locker is 417.", "Noted.", "Which locker?"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (lambda: [Node("a", str.upper, then="b")], "leads to 'b'"),
        (lambda: [Node("a", lambda: 1), Node("b", lambda: 2)], "No path leads to the node b"),
        (lambda: [Node("a", lambda: 1), Node("a", lambda: 2)], "Two nodes"),
        (lambda: [Node("a", lambda typo: 1)], "'typo'"),
        (lambda: [Node("a")], "something to do"),
        (list, "1 to 2000 nodes"),
    ],
)
def test_a_bad_graph_is_refused_when_built(nodes, cause):
    with pytest.raises(SetupError, match=cause):
        Flow(*nodes())


def test_a_flow_that_needs_a_model_says_so_before_any_node_runs():
    ran = []
    flow = Flow(Node("a", lambda: ran.append(1), then="b"), Node("b", Agent()))
    with pytest.raises(SetupError, match="No model"):
        flow.run("Go")
    assert ran == []


def test_mermaid_keeps_labels_as_text():
    flow = Flow(Node("end", choose={"b": 'a "b" <i>'}), Node("b", lambda: 1, on_failure="end"))
    assert flow.mermaid().splitlines() == [
        "flowchart TD",
        '    n0{"end"}',
        '    n1["b"]',
        '    n0 -->|"a #34;b#34; #60;i#62;"| n1',
        "    n1 -.->|failed| n0",
    ]


def test_a_resume_goes_on_from_a_nodes_choice_and_not_from_its_work(provider):
    charged, outcomes = [], iter([1, 0, 1])
    flow = Flow(
        Node("start", lambda: 1 / next(outcomes), then=["charge", "flaky"]),
        Node("charge", lambda: charged.append(1), choose={"end": "always"}),
        Node("flaky", lambda: 1 / next(outcomes), then="end"),
        Node("end", lambda: "Done."),
        model=provider.model(),
    )
    result = flow.run("Go")
    provider.say('{"next": "end"}')
    assert (result.reason, flow.resume(result.id).answer, charged) == ("asked", "Done.", [1])


def test_an_agent_node_at_its_own_limit_has_failed(shop, provider):
    provider.say(call("lookup", order_id="A"))
    flow = Flow(
        Node("try_it", shop.agent(max_steps=1), on_failure="end"), Node("end", lambda: "Sorry.")
    )
    assert flow.run("Go").answer == "Sorry."


def test_an_old_thread_keeps_what_a_node_is_shown_and_drops_the_rest(provider):
    def echo(goal: str) -> str:
        return f"Noted {goal}"

    with Flow(Node("echo", echo, read_only=True)) as flow:
        for turn in range(130):
            last = flow.run(f"turn {turn}.", thread="t")
    assert 40 < len(last.messages) <= 82

    provider.say("Done.")
    Flow(Node("answer", Agent(provider.model()))).run("And now?", thread="t")
    shown = str(provider.requests[0])
    assert [turn for turn in range(130) if f"turn {turn}." in shown] == list(range(120, 130))


def test_a_guard_refuses_a_nodes_call():
    paid = []

    def pay(goal: str) -> str:
        paid.append(goal)
        return "Paid."

    def no_payments(made, context):
        if made.name == "pay":
            raise ToolError("Not today.")

    nodes = Node("pay", pay, on_failure="sorry"), Node("sorry", lambda: "Sorry.", read_only=True)
    assert Flow(*nodes, guard={Call: no_payments}).run("Pay me").answer == "Sorry."
    assert paid == []
