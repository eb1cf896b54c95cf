"""Cases with several turns, scripted people, simulated users and state checks."""

import asyncio
import itertools
import json
from datetime import timedelta
from pathlib import Path

import pytest

from plainloop import (
    Agent,
    Approval,
    Context,
    Handoff,
    Quota,
    Reply,
    SetupError,
    ToolSearch,
    Usage,
    Wait,
    tool,
    toolbox,
)
from plainloop._util.aio import block_on
from plainloop.cli import main
from plainloop.evals import StateCheck, as_html, compare, evaluate
from plainloop.evals.report import sign_test
from plainloop.evals.saving import case_of_thread
from plainloop.testing import ScriptedModel, call

REAL = []  # what has happened outside any throwaway deps
REFUND = call("refund", order_id="A", amount=149)
ASK = call("ask_user", question="Which order?")


@tool(requires_approval=Approval("user", "staff"))
async def refund(context: Context, order_id: str, amount: int) -> str:
    """Refund an order."""
    await asyncio.sleep(0)
    (REAL if context.deps is None else context.deps).append((order_id, amount))
    return f"refunded {amount}"


@tool
def email(text: str) -> str:
    """Send an email."""
    REAL.append(text)
    return "sent"


@tool(repeatable=True)
def export(context: Context, month: str) -> Wait:
    """Start an export."""
    (REAL if context.deps is None else context.deps).append(month)
    return Wait(f"export {month}", timeout=timedelta(days=2))


@pytest.fixture(autouse=True)
def nothing_real_happens():
    REAL.clear()
    yield
    assert not REAL


def agent_with(*script, tools=(refund, email, export, toolbox.ask_user), **options):
    return Agent(ScriptedModel(script), tools=tools, **options)


def attempt_of(agent, case, **options):
    [attempt] = evaluate(agent, [case], **options).cases[0].attempts
    return attempt


def failures(agent, **case):
    return " ".join(attempt_of(agent, case).failures)


def last_prompt(agent):
    return "\n".join(message.text for message in agent.model.requests[-1].messages)


# Turns.


@pytest.mark.parametrize("history", [[], [{"role": "user", "content": "Earlier"}]])
def test_each_turn_has_its_own_checks_and_sees_those_before(history):
    turns = [
        {"goal": "Hello", "never_calls": "refund", "answer_contains": "Hi"},
        "I want a refund",
        {"goal": "A", "calls": [{"name": "refund", "result": "R-7"}], "answer_contains": "done"},
    ]
    agent = agent_with("Hi", ASK, REFUND, "Done")
    attempt = attempt_of(agent, {"turns": turns, "history": history})
    assert (attempt.failures, attempt.turns, attempt.steps) == ([], 3, 4)
    assert last_prompt(agent).endswith("Hello\nHi\nI want a refund\n\nA\n\nR-7")

    assert failures(agent_with(REFUND, "Hi", "Ok", "Done"), turns=turns, history=history) == (
        'Turn 1: It called refund(order_id="A", amount=149), which it never should. '
        "Turn 3: It did not call refund()."
    )


def test_the_checks_of_a_case_hold_over_all_of_its_turns():
    case = {"turns": ["One", "Two"], "calls": {"name": "refund"}, "answer_contains": ["a", "b"]}
    assert not failures(agent_with(REFUND, "a", "b"), **case)
    assert failures(agent_with("a", "a"), **case) == (
        "It did not call refund(). The answer lacks 'b'."
    )
    assert "Turn 2: It ended as done" in failures(agent_with("a", "b"), **case, outcome="escalated")


def test_a_turn_that_ends_wrongly_is_the_last():
    agent = agent_with(call("escalate", reason="No"), "Hi")
    assert "Turn 1: It ended as escalated" in failures(agent, turns=["One", "Two"])
    assert len(agent.model.requests) == 1


def test_questions_take_the_scripted_answers_in_order():
    agent = agent_with(ASK, call("ask_user", question="How much?"), "Ok")
    assert not failures(agent, goal="Refund", answers=["A", 149])
    assert last_prompt(agent).endswith("A\n\n149")
    assert "pending, not done. Which order?" in failures(agent_with(ASK), goal="Refund")
    assert not failures(agent_with(ASK), goal="Refund", outcome="pending", answer_contains="which")


@pytest.mark.parametrize(
    ("listed", "deciders", "told"),
    [
        ({}, 2, "Accepted."),
        ({"denied": "No."}, 1, "A person denied it. No."),
        ({"denied": "No.", "denied_by": "staff"}, 2, "A person denied it. No."),
        ({"corrected": {"order_id": "A", "amount": 9}, "result": "ok"}, 2, "amount=9)]\nok"),
    ],
)
def test_the_user_and_then_staff_decide_as_scripted(listed, deciders, told):
    agent = agent_with(REFUND, "Ok")
    calls = [{"name": "refund", "arguments": {"amount": 149}} | listed]
    attempt = attempt_of(agent, {"goal": "Refund A", "calls": calls})
    assert not attempt.failures and told in last_prompt(agent)
    assert sum("by evaluation" in line for line in attempt.trace) == deciders


WAITS = {"goal": "Refund A", "calls": {"name": "refund", "waits_for": "staff"}}


def test_staff_may_decide_after_later_turns():
    resumed = {"resume": True, "calls": {"name": "refund", "result": "R-7"}}
    turns = [WAITS, "How long?", resumed | {"answer_contains": "paid"}]
    agent = agent_with(REFUND, "A day.", "Paid.")
    assert not failures(agent, turns=turns)
    assert "How long?" in last_prompt(agent) and "R-7" in last_prompt(agent)

    withdrawing = agent_with(REFUND, call("withdraw", call_id="call_1"), "Withdrawn.")
    assert "Turn 3: There was nothing to resume." in failures(withdrawing, turns=turns)
    ungated = agent_with(REFUND, "Ok", tools=[tool(refund, requires_approval=False)])
    assert "refund() did not wait for staff." in failures(ungated, **WAITS)


def test_a_wait_gets_its_delivery_or_times_out_at_once():
    agent = agent_with(*[call("export", month="May"), "Ok"] * 3)
    assert not failures(agent, goal="Go", calls={"name": "export", "delivered": {"rows": 7}})
    assert '{"rows":7}' in last_prompt(agent)

    state = StateCheck(lambda case: [], writes=[export], check=lambda deps, case: deps == ["May"])
    assert not attempt_of(agent, {"goal": "Go"}, state=state).failures
    assert "timed out" in last_prompt(agent)

    turns = [{"goal": "Go", "calls": {"name": "export", "waits_for": "event"}}]
    turns += [{"resume": True, "calls": {"name": "export", "delivered": "late"}}]
    assert not attempt_of(agent, {"turns": turns}, state=state).failures
    assert last_prompt(agent).endswith("late")


def test_a_message_that_is_sent_meanwhile_overtakes_a_write():
    agent = agent_with(call("email", text="Hi"), "Not sent.")
    assert not failures(agent, goal="Write to Li", sends="No, wait")
    assert last_prompt(agent).endswith("The user sent a new message first.\nNo, wait")


def test_a_hand_off_keeps_the_conversation_and_nobody_hears_of_it():
    heard = []
    hooks = {"on_event": heard.append, "notify": heard.append}
    quota = Quota(cents=0, per=timedelta(days=1))
    billing = Agent(
        name="billing",
        tools=[refund],
        instructions=lambda c: f"On {c.metadata}",
        quota=quota,
        **hooks,
    )
    model = ScriptedModel([call("transfer_to_billing"), "Hi", REFUND, "Ok"], price=(1, 1))
    agent = Agent(model, tools=[Handoff(billing)], quota=quota, **hooks)
    turns = ["Hello", {"goal": "Refund A", "calls": {"name": "refund"}}]
    assert not failures(agent, turns=turns, metadata={"ticket": "T-7"})
    assert "T-7" in model.requests[-1].instructions
    assert not heard and not Path(".plainloop").exists()


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ({"goal": "a", "turns": ["b"]}, "field turns: give turns, or else"),
        ({"turns": [{"resume": True}]}, r"turns\[0\]: give a goal"),
        ({"turns": ["a", {"calls": []}]}, r"turns\[1\]: give a goal"),
        ({"turns": [{"goal": "a", "never_calls": "refnd_"}, {"gaol": "b"}]}, r"turns\[1\].gaol"),
        ({"turns": [{"goal": "a", "never_calls": "Refund"}]}, r"turns\[0\].never_calls\[0\]"),
        ({"turns": ["a"] * 201}, "length <= 200"),
        ({"goal": "a", "calls": {"name": "refund", "denied_by": "user"}}, "needs denied"),
        ({"goal": "a", "state": {"paid": 1}}, "nothing checks it"),
    ],
)
def test_a_malformed_conversation_costs_nothing(case, problem):
    agent = agent_with("Hi")
    with pytest.raises(SetupError, match=problem):
        evaluate(agent, [{"goal": "Hi"}, case])
    assert not agent.model.requests


# Simulated users.


def test_a_simulated_user_talks_until_it_is_done():
    user = ScriptedModel(["I want a refund", "A", "Thanks, send a receipt. [DONE]"], price=(1, 1))
    agent = agent_with(ASK, REFUND, "Refunded.", "Sent.")
    case = {"simulated_user": "You own order A.", "calls": {"name": "refund"}}
    report = evaluate(agent, [case | {"answer_contains": "refunded"}], user_model=user)
    assert report.passed and report.cases[0].attempts[0].turns == 3
    assert "You own order A." in user.requests[0].instructions
    assert "You own order A." not in str(agent.model.requests)
    assert [each.text for each in user.requests[-1].messages][2:] == [
        "Which order?",
        "A",
        "Refunded.",
    ]
    assert report.total_cost_cents > report.scores["cost_cents"] == 0
    assert "(simulated user)" in str(report) and "A model played the user." in as_html(report)


@pytest.mark.parametrize(
    ("user", "problem"),
    [
        (itertools.repeat("And?"), "The simulated user was not done after 3 turns."),
        (["And?", "And?", "[DONE]."], ""),
        *((["And?", "And?", mark], "") for mark in ("【DONE】", "[done]", "DONE")),
        (itertools.repeat("Done."), "The simulated user was not done after 3 turns."),
        ([], "The simulated user gave no reply (model_error)."),
    ],
)
def test_a_simulated_user_has_only_so_many_turns(user, problem):
    case = {"goal": "Hi", "simulated_user": "Chat.", "max_turns": 3}
    found = "".join(attempt_of(agent_with(*"abc"), case, user_model=ScriptedModel(user)).failures)
    assert found.startswith(problem) and bool(found) == bool(problem)


def test_a_simulated_user_pays_from_the_same_ceiling():
    def talk(request):
        return Reply("And?", usage=Usage(100, request.max_output))

    user = ScriptedModel(itertools.repeat(talk), price=(1, 1))
    agent = Agent(ScriptedModel(itertools.repeat("Yes?")))
    report = evaluate(agent, [{"simulated_user": "Chat."}], user_model=user, max_cost_cents=2)
    assert 1.5 < sum(100 + each.max_output for each in user.requests) / 1e4 <= 2
    assert not report.passed and "money ceiling" in report.verdict()


# State checks.


def refunds_as_listed(deps, case):
    assert deps == [tuple(each) for each in case.state], f"it refunded {deps}"


def test_only_the_named_writes_run_and_each_run_has_its_own_state():
    def speak(request):
        order_id = request.messages[0].text
        calls = [call("refund", order_id=order_id, amount=1), call("email", text="Hi")]
        return "Ok" if len(request.messages) > 1 else calls

    closed = []
    state = StateCheck(
        lambda case: [], writes=["refund"], check=refunds_as_listed, close=closed.append
    )
    cases = [{"goal": name, "state": [[name, 1 + (name == "C")]]} for name in "ABC"]
    agent = Agent(ScriptedModel(itertools.repeat(speak)), tools=[ToolSearch([refund]), email])
    report = evaluate(agent, cases, state=state, repeat=4)
    assert [case.passed for case in report.cases] == [True, True, False]
    assert "The state is wrong: it refunded [('C', 1)]" in report.cases[2].attempts[0].failures[0]
    assert report.scores["state_accuracy"] == pytest.approx(2 / 3)
    assert sum(map(len, closed)) == 12


@pytest.mark.parametrize(
    ("check", "found"),
    [
        (lambda deps, case: True, []),
        (lambda deps, case: [], []),
        (lambda deps, case: False, ["The state is wrong."]),
        (lambda deps, case: ["a", "b"], ["The state is wrong: a", "The state is wrong: b"]),
        (lambda deps, case: 0, ["The state check returned 0: return True, False or messages."]),
        (lambda deps, case: {}["paid"], ["The state check failed with KeyError: 'paid'"]),
    ],
)
def test_the_verdicts_of_a_state_check(check, found):
    state = StateCheck(lambda case: [], writes=[], check=check)
    assert attempt_of(agent_with("Hi"), {"goal": "Hi"}, state=state).failures == found


@pytest.mark.parametrize(
    ("make_deps", "writes", "problem"),
    [
        (lambda case: [], ["refnd"], "none of the agent's tools"),
        (lambda case: [], ["email"], "takes no Context"),
        (lambda case: [], ["export"], "the deps of clerk"),
        (lambda case: None, ["refund"], "returned None"),
        (lambda case: REAL, ["refund"], "the same deps twice"),
    ],
)
def test_a_write_that_could_reach_something_real_is_refused(make_deps, writes, problem):
    clerk = Agent(name="clerk", tools=[export], deps=REAL)
    agent = agent_with(REFUND, "Ok", tools=[refund, email, clerk])
    with pytest.raises(SetupError, match=problem):
        evaluate(agent, [{"goal": "Go"}], state=StateCheck(make_deps, writes=writes, check=print))
    assert not agent.model.requests


def test_a_write_under_an_agent_with_its_own_deps_is_refused():
    clerk = Agent(name="clerk", tools=[Agent(name="junior", tools=[export])], deps=REAL)
    state = StateCheck(lambda case: [], writes=["export"], check=print)
    with pytest.raises(SetupError, match="the deps of clerk"):
        evaluate(agent_with("Ok", tools=[clerk]), [{"goal": "Go"}], state=state)


APP = """
from plainloop import Agent, Context
from plainloop.evals import StateCheck
from plainloop.testing import ScriptedModel, call

def pay(context: Context, cents: int) -> None:
    context.deps["paid"] += cents

agent = Agent(ScriptedModel([call("pay", cents=5), "Ok"]), tools=[pay])
state = StateCheck(lambda case: {"paid": 0}, writes=[pay], check=lambda d, case: d == case.state)
"""


@pytest.mark.parametrize(("paid", "status"), [(5, 0), (6, 1)])
def test_a_state_check_from_the_command_line(paid, status):
    Path("app.py").write_text(APP)
    Path("cases.yaml").write_text(f"- {{goal: Pay, state: {{paid: {paid}}}}}")
    assert main(["eval", "app.py", "cases.yaml", "--state", "app.py"]) == status


# Saving a thread.


def test_a_whole_thread_makes_a_case_that_it_passes(capsys):
    script = [ASK, REFUND, "A day.", call("export", month="May"), "Paid.", "Exported.", "Bye."]
    agent = agent_with(*script, deps=[])
    talk = {"thread": "t", "user": "li", "metadata": {"ticket": "T-7"}}
    agent.run("I want a refund", **talk)
    first = agent.run("A", **talk)
    first = agent.resume(first.id, approve=first.pending)
    agent.run("How long?", **talk)
    agent.run("Export May", **talk)
    agent.resume(first.id, approve=first.pending)
    agent.deliver("export May", "7 rows")
    agent.run("Thanks", **talk)
    agent_with("Hello").run("A stranger's", thread="t")

    assert main(["export", "--whole-thread", first.id]) == 0
    case = json.loads(capsys.readouterr().out)
    goals = ["I want a refund", "How long?", "Export May", None, None, "Thanks"]
    assert [turn.get("goal") for turn in case["turns"]] == goals
    assert (case["user"], case["metadata"]) == ("li", {"ticket": "T-7"})
    again = agent_with(*script)
    assert not failures(again, **case)
    assert [each.messages for each in again.model.requests] == [
        each.messages for each in agent.model.requests
    ]
    careless = agent_with(ASK, call("refund", order_id="A", amount=1), "Paid.")
    assert "Turn 1: It did not call refund(" in failures(careless, **case)


def test_a_saved_thread_keeps_a_withdrawn_confirmation_and_a_sent_message():
    def interrupt(event):
        if getattr(event, "text", "") == "Cancelled.":
            return agent.asend(event.run_id, "And thanks")
        return None

    script = [REFUND, Reply("Cancelled.", (call("email", text="Hi"),)), "Welcome."]
    agent = agent_with(*script, on_event=interrupt)
    agent.run("Refund A", thread="t")
    last = agent.run("No, wait", thread="t")
    case = block_on(case_of_thread(agent.journal, last.id))
    assert case["turns"][0]["calls"][0]["waits_for"] == "user"
    again = agent_with(*script)
    assert not failures(again, **case)
    assert again.model.requests[-1].messages == agent.model.requests[-1].messages


@pytest.mark.parametrize("when", ["working", "approve", "deny"])
def test_a_saved_message_stops_no_call_that_it_came_too_late_for(when):
    @tool(requires_approval=when != "working")
    def post(context: Context) -> str:
        """Post a letter."""
        if when == "working":
            agent.send(context.run_id, "Be brief.")
        return "posted"

    script = [[call("email", text="a"), call("post")], "Sent."]
    agent, again = (Agent(ScriptedModel(script), tools=[email, post]) for _ in range(2))
    run = agent.run("Write")
    if run.pending:
        agent.send(run.id, "Be brief.")
        agent.resume(run.id, **{when: [run.pending[0].id]})
    REAL.clear()
    case = block_on(case_of_thread(agent.journal, run.id))
    assert case["sends"] == [{"text": "Be brief.", "step": 1, "after_calls": True}]
    assert not failures(again, **case)
    said = [[m.text for m in each.model.requests[-1].messages] for each in (again, agent)]
    assert said[0] == said[1]


def test_a_saved_doubt_holds_the_same_call_back_again():
    @tool
    def pay() -> str:
        """Pay."""
        raise TimeoutError

    script = [call("pay"), "It may have failed.", call("pay")]
    agent, again = (Agent(ScriptedModel(script), tools=[pay]) for _ in range(2))
    agent.run("Pay", thread="t")
    case = block_on(case_of_thread(agent.journal, agent.run("Again", thread="t").id))
    assert case["turns"][1]["calls"][0]["waits_for"] == "staff"
    assert not failures(again, **case)


# Comparing.


@pytest.mark.parametrize(
    ("better", "worse", "p"),
    [(0, 0, 1), (3, 3, 1), (5, 0, 0.0625), (1, 9, 0.021484), (60, 40, 0.056888)],
)
def test_the_sign_test(better, worse, p):
    assert sign_test(better, worse) == pytest.approx(p, abs=1e-6)


def test_a_comparison_tells_a_real_difference_from_chance(capsys):
    def report_of(known, price):
        def speak(request):
            return Reply(
                "yes" if int(request.messages[0].text) in known else "no", usage=Usage(10_000, 0)
            )

        model = ScriptedModel(itertools.repeat(speak), price=(price, 0))
        return evaluate(
            Agent(model), [{"goal": str(n), "answer_contains": "yes"} for n in range(12)]
        )

    before = report_of(range(4), 1)
    assert "2 better and 1 worse of 12 cases, p = 1: the difference may be chance" in str(
        compare(before, report_of(range(1, 6), 1))
    )
    before.save("a.json")
    report_of(range(11), 2).save("b.json")
    assert main(["compare", "a.json", "b.json"]) == 0
    text = capsys.readouterr().out
    assert "better: 10\n" in text and "cost: 1.000 cents a run, now 2.000" in text
    assert "p = 0.016: it is better by more than chance" in text
    assert main(["compare", "b.json", "a.json"]) == 1
