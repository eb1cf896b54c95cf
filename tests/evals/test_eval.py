import asyncio
import io
import itertools
import json
import sys
from pathlib import Path

import pytest
from provider import Say, call, error

from plainloop import (
    MCP,
    Agent,
    Flow,
    Memory,
    Node,
    Reply,
    SetupError,
    Usage,
    testing,
    tool,
)
from plainloop._util.aio import block_on
from plainloop.cli import main
from plainloop.evals import as_html, check, evaluate
from plainloop.evals.saving import case_of_run
from plainloop.events import Goal
from plainloop.testing import ScriptedModel

LOOK, REFUND = call("lookup", order_id="A"), call("refund", order_id="A", amount=149)
GATED = {"requires_approval": True}


def failures(agent, **case):
    report = evaluate(agent, [{"goal": "Refund A"} | case])
    [attempt] = report.cases[0].attempts
    assert report.passed != bool(attempt.failures)
    return " ".join(attempt.failures)


def goal_of(request):
    return request["messages"][1]["content"]


@pytest.mark.parametrize("marks", [{}, GATED, {"repeatable": True}, GATED | {"read_only": True}])
def test_reads_run_and_writes_do_not(shop, provider, marks):
    provider.say(LOOK, REFUND, "Refunded 149.")
    heard = []
    agent = shop.agent(refund=marks, on_event=heard.append)
    listed = [{"name": "refund", "arguments": {"amount": 149}}]
    assert not failures(agent, calls=listed, answer_contains=["REFUNDED", 149])
    assert (shop.lookups, shop.refunds, heard) == (["A"], [], [])
    assert not Path(".plainloop").exists()


def test_listed_results_and_errors_reach_the_model_in_turn(shop, provider):
    provider.say(LOOK, LOOK, LOOK, call("lookup", order_id="B"), REFUND, "Ok")
    endings = [{"error": "It is down."}, {"result": None}, {"result": {"amount": 5}}]
    listed = [{"name": "lookup", "arguments": {"order_id": "A"}} | each for each in endings]
    agent = shop.agent(refund=GATED)
    assert not failures(agent, calls=[*listed, {"name": "refund", "denied": "Too late."}])
    assert provider.results()[:3] == ["It is down.", "null", '{"amount":5}']
    assert "Too late." in provider.results()[4]
    assert shop.lookups == ["B"]


def test_a_case_may_expect_the_pause(shop, provider):
    provider.say(REFUND, REFUND, "Ok")
    case = {"calls": [{"name": "refund", "result": "ok"}], "outcome": "pending"}
    assert not failures(shop.agent(refund=GATED), **case)
    assert "ended as done, not pending" in failures(shop.agent(), **case)


@pytest.mark.parametrize(
    ("script", "case", "problem"),
    [
        ([REFUND], {"calls": [{"name": "refund", "arguments": {"amount": 14}}]}, "but called"),
        ([REFUND], {"calls": [{"name": "refund"}] * 2}, "did not call refund()"),
        ([call("refund", order_id="A")], {"calls": [{"name": "refund"}]}, "did not call"),
        ([call("refund", order_id="A")], {"never_calls": "refund"}, "never should"),
        ([], {"answer_contains": "149"}, "lacks '149'"),
        ([call("escalate", reason="No")], {}, "ended as escalated (asked)"),
        ([error(401, "No key")], {"outcome": "escalated"}, "model_error"),
        ([call("escalate", reason="No")], {"outcome": "escalated", "reason": "steps"}, "asked"),
    ],
)
def test_each_check_can_fail(shop, provider, script, case, problem):
    provider.say(*script, "Ok")
    assert problem in failures(shop.agent(), **case)


def test_calls_are_paired_in_any_order_and_as_the_tool_takes_them(shop, provider):
    provider.say(call("refund", order_id="A", amount="149"), call("refund", order_id="B", amount=1))
    provider.say("Ok")
    listed = [{"name": "refund"}, {"name": "refund", "arguments": {"amount": 149}}]
    assert not failures(shop.agent(), calls=listed)


def test_a_team_and_a_flow_cause_no_effect(shop, provider):
    heard = []
    clerk = shop.agent(name="clerk", refund=GATED, on_event=heard.append)
    lead = Agent(provider.model(), tools=[clerk])
    provider.say(call("clerk", task="Refund A"), REFUND, "Done", "All done")
    assert not failures(lead, calls=[{"name": "clerk"}, {"name": "refund"}])

    provider.say(call("clerk", task="Refund A"), "All done")
    assert not failures(lead, calls=[{"name": "clerk", "result": "As given"}], never_calls="refund")
    assert provider.results() == ["As given"]

    provider.say('{"order_id": "A", "amount": 149}')
    flow = Flow(Node("pay", tool(shop.refund, **GATED)), model=provider.model())
    assert not failures(flow, calls=[{"name": "refund", "result": "Paid"}], answer_contains="Paid")
    assert (shop.refunds, heard) == ([], [])


def test_an_mcp_servers_writes_do_not_run(provider):
    server = MCP([sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")])
    provider.say(call("refund", order_id="A"), "Ok")
    with Agent(provider.model(), tools=[server]) as agent:
        assert not failures(agent, calls=[{"name": "refund"}])
        assert check(agent)[0].passed  # its descriptions are not the user's to fix
    assert not Path("refunds").exists()


def test_memory_holds_only_the_cases_facts_and_learns_nothing(shop, provider):
    memory = Memory("facts.db")
    memory.remember("Li's real tea is black.", user="li")
    provider.say("Green.", '{"facts": [{"key": "k", "text": "The user asks about tea."}]}')
    assert not failures(shop.agent(memory=memory), goal="Which tea?", facts=["My tea is green."])
    prompt = json.dumps(provider.requests[0])
    assert "green" in prompt and "black" not in prompt
    assert (memory.facts(), len(memory.facts(user="li"))) == ([], 1)


def test_a_recorded_run_makes_a_case_that_it_passes(shop, provider):
    agent = shop.agent(refund=GATED)
    provider.say("Hello", LOOK, REFUND, "Ok", LOOK, REFUND, "Ok")
    agent.run("Hi", thread="t")
    result = agent.run("Refund A", thread="t")
    agent.resume(result.id, approve={result.pending[0]: {"order_id": "A", "amount": 100}})
    case = block_on(case_of_run(agent.journal, result.id))
    assert case["calls"][1] == {
        "name": "refund",
        "arguments": {"order_id": "A", "amount": 149},
        "corrected": {"order_id": "A", "amount": 100},
        "result": "refunded 100",
    }
    assert not failures(agent, **case)
    assert provider.requests[4]["messages"] == provider.requests[1]["messages"]
    assert (len(shop.lookups), len(shop.refunds), len(agent.runs())) == (1, 1, 2)


def test_scores_and_pass_to_the_k(shop, provider):
    flips = itertools.cycle(["yes", "no"])
    usage = {"prompt_tokens": 1000, "completion_tokens": 0}
    provider.say(lambda r: Say(next(flips) if goal_of(r) == "flaky" else "yes", usage=usage))
    cases = [{"goal": goal, "answer_contains": "yes"} for goal in ("flaky", "steady")]
    report = evaluate(shop.agent(), cases, repeat=4)
    expected = {"pass_rate": 0.75, "pass_k": 0.5, "completion_rate": 1, "steps": 1}
    expected |= {"answer_acceptability": 0.75, "cost_cents": 0.1, "tool_call_accuracy": None}
    assert {name: report.scores[name] for name in expected} == pytest.approx(expected)
    assert report.pass_k_interval == pytest.approx((0.0945, 0.9055), abs=1e-4)
    assert report.total_cost_cents == pytest.approx(0.8)
    assert "pass^4" in str(report) and "FAIL  flaky (2/4)" in str(report)


class Spender(ScriptedModel):
    """Writes as much as it is allowed to."""

    cents = busy = most_busy = 0

    async def complete(self, request, on_text):
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        await asyncio.sleep(0.005)
        self.busy -= 1
        self.cents += (100 + request.max_output) / 1e4
        return Reply("Ok", usage=Usage(100, request.max_output))


@pytest.mark.parametrize("ceiling", [0, 0.5, 3, 7.7])
def test_concurrent_cases_share_one_ceiling(ceiling):
    model = Spender([], price=(1, 1))
    cases = [{"goal": "Hi", "outcome": outcome} for outcome in ("done", "escalated")] * 15
    report = evaluate(Agent(model), cases, max_cost_cents=ceiling, allow_failures=True)
    assert ceiling - 0.3 < model.cents <= ceiling
    assert report.total_cost_cents == pytest.approx(model.cents)
    assert not (report.passed or report.cases[-1].passed) and "money ceiling" in report.verdict()
    assert model.most_busy > 1 or ceiling < 1


@pytest.mark.parametrize(("price", "at_once"), [((1, 4), 8), ((3, 15), 7), ((15, 75), 1)])
def test_no_more_runs_begin_than_the_money_covers(price, at_once):
    """Or else they would wait for it, and the wait would count as their latency and their time."""
    reservations = []

    def guard(event, context):
        reservations.append(1 if isinstance(event, Goal) else -1)

    class Slow(ScriptedModel):
        async def complete(self, request, on_text):
            await asyncio.sleep(0.05)
            return await super().complete(request, on_text)

    assert evaluate(Agent(Slow(["Ok"] * 9, price=price), guard=guard), [{"goal": "Hi"}] * 9).passed
    assert max(itertools.accumulate(reservations)) == at_once


def test_numbers_in_a_file_mean_what_they_spell(shop, provider):
    listed = '{"name": "lookup", "arguments": {"order_id": 123}, "result": 1.50}'
    for file in ("c.jsonl", "c.yaml"):
        Path(file).write_text(f'{{"goal": "a", "calls": [{listed}], "answer_contains": [149.50]}}')
        provider.say(call("lookup", order_id="123"), "It is 149.59.")
        [attempt] = evaluate(shop.agent(), file).cases[0].attempts
        assert attempt.failures == ["The answer lacks '149.50'."]
        assert (provider.results(), shop.lookups) == (["1.5"], [])


def test_a_ceiling_needs_a_price(shop, provider):
    agent = shop.agent(model=provider.model(price=None))
    with pytest.raises(SetupError, match="price="):
        evaluate(agent, [{"goal": "Hi"}] * 3, max_cost_cents=5)
    provider.say("Hi")
    report = evaluate(agent, [{"goal": "Hi"}], at_most={"cost_cents": 1})
    assert report.total_cost_cents is None and "was not measured" in report.verdict()


@pytest.mark.parametrize(
    ("verdict", "problem"),
    [
        ('{"reason": "Kind.", "acceptable": true}', []),
        ('{"reason": "Rude.", "acceptable": false}', ["Model-judged: Rude."]),
        ("Hmm.", ["The judge gave no verdict (steps). It used all of its 3 steps."]),
    ],
)
def test_a_judge_grades_a_rubric(verdict, problem):
    judge = ScriptedModel([verdict] * 3, price=(1, 1))
    agent = Agent(ScriptedModel(["Go away."]))
    report = evaluate(agent, [{"goal": "Hi", "rubric": "It is polite."}], judge=judge)
    assert report.cases[0].attempts[0].failures == problem
    assert all(text in judge.requests[0].messages[0].text for text in ("polite", "Go away."))
    assert report.total_cost_cents > report.scores["cost_cents"] == 0
    assert ("1 model-judged" in str(report)) == (verdict != "Hmm.")


def test_a_worse_embedder_misses_the_baseline():
    def agent(near):
        def embed(texts):
            return [[1, 0] if near in text or "drink" in text else [0, 1] for text in texts]

        return Agent(memory=Memory("facts.db", embed=embed))

    facts = ["Likes oolong", "Owns a bike", "Lives in Xi'an"]
    cases = [
        {"facts": facts, "query": "drink?", "expected": "Likes oolong", "k": k} for k in (1, 3)
    ]
    good = evaluate(agent("oolong"), cases)
    assert (good.passed, good.scores["recall_at_k"], good.scores["mrr"]) == (True, 1, 1)
    bad = evaluate(agent("bike"), cases, baseline=good, allow_failures=True)
    assert bad.scores["mrr"] <= 0.5 and len(bad.baseline.worse) == 2 and not bad.passed
    assert not Path("facts.db").exists()
    with pytest.raises(SetupError, match="Fix the embedder"):
        evaluate(Agent(memory=Memory(embed=lambda texts: 1 / 0)), cases)


def test_the_page_shows_a_failing_trace_as_text(shop):
    model = ScriptedModel([testing.call("lookup", order_id="<img src=x>"), "<script>1</script>"])
    page = as_html(
        evaluate(shop.agent(model=model), [{"goal": "<b>Hi", "answer_contains": "你好"}])
    )
    assert "&lt;img src=x&gt;" in page and "你好" in page
    assert not any(text in page for text in ("<img", "<script", "<b>Hi", "http:", "https:"))


@pytest.fixture
def cli(provider, capsys):
    model = f'Model("test", base_url="{provider.url}", price=(1, 4))'
    Path("app.py").write_text(f"from plainloop import *\nagent = Agent({model})")
    lines = [json.dumps({"goal": goal, "answer_contains": [goal]}) for goal in ("tea", "rice")]
    Path("cases.jsonl").write_text("\n".join(lines))

    def run(answer, *options):
        provider.script[:] = [lambda request: answer]
        status = main(["eval", "app.py", "cases.jsonl", *options])
        return status, capsys.readouterr().out

    return run


def test_exit_statuses_and_the_baseline(cli):
    assert cli("tea and rice")[0] == 0
    assert cli("tea and rice", "--max", "steps=0.5")[0] == 1
    assert cli("tea", "--allow-failures", "--min", "pass_rate=50%")[0] == 0
    assert cli("tea", "--allow-failures", "--min", "pass_rate=0.6")[0] == 1
    status, text = cli("tea", "--json")
    Path("base.json").write_text(text, encoding="utf-8-sig")
    assert status == 1

    assert cli("tea", "--baseline", "base.json")[0] == 1
    assert cli("tea", "--baseline", "base.json", "--allow-failures")[0] == 0
    status, text = cli("rice", "--baseline", "base.json", "--allow-failures", "--html", "r.html")
    assert status == 1 and "worse: tea\nbetter: rice" in text
    assert "<th>worse</th><td>tea</td>" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "options",
    [
        ["--baseline", "none.json"],
        ["--baseline", "app.py"],
        ["--repeat", "0"],
        ["--min", "pass_rat=1"],
        ["--min", "pass_rate=90"],
        ["--max-cost-cents", "-1"],
        ["--save", "cases.jsonl"],
        ["--html", "app.py/report.html"],
    ],
)
def test_wrong_usage_costs_nothing(cli, provider, options):
    assert cli("tea", *options) == (2, "") and not provider.requests


def test_a_review_is_recorded_beside_the_verdicts(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("n too short\nn too short\n"))
    assert "agreed with 1 of 2" in cli("tea", "--review", "5")[1]
    saved = json.loads(Path("cases.report.json").read_text())["cases"][0]
    assert saved["passed"] and saved["attempts"][0]["human_passed"] is False
    assert saved["attempts"][0]["human_note"] == "too short"

    cli("rice", "--review", "1")
    assert "too short" in Path("cases.report.json").read_text()
    assert json.loads(Path("cases.report2.json").read_text())["cases"][1]["passed"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_cases_are_made_from_runs_with_one_command(cli, provider, capsys, encoding):
    Path("cases.jsonl").write_text(Path("cases.jsonl").read_text(), encoding=encoding)
    provider.say("Hello")
    main(["run", "app.py", "你好", "--json"])
    run_id = json.loads(capsys.readouterr().out)["id"]
    assert main(["export", "--cases", run_id, "--to", "cases.jsonl"]) == 0
    status, text = cli("tea and rice")
    assert status == 0 and "pass  你好" in text and "3 of 3" in text
