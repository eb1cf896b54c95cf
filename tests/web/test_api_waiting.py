"""Open items, messages, deliveries and schedules over HTTP, for staff and for customers."""

# ruff: noqa: F811  (the imported fixtures)

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest
from postgres import postgres_server, postgres_url  # noqa: F401
from served import CHAT_TOKEN, events_of, serve, until  # noqa: F401

from plainloop import Agent, Approval, Context, Stop, Wait, tool, toolbox
from plainloop._util.aio import block_on
from plainloop.runs.config import Host
from plainloop.runs.resume import Occasion, continue_run
from plainloop.testing import ScriptedModel, call
from plainloop.web import Caller


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


def login(request):
    name = request.headers.get("x-name")
    return Caller(name) if name else None


def signed_in(staff, name):
    client = staff.using(None)
    client.headers["x-name"] = name
    return client


def refunds(paid, *approvers):
    @tool(requires_approval=lambda *_: Approval(*approvers, why="Check the amount."))
    def refund(amount: int):
        """Refund."""
        paid.append(amount)

    return refund


def export(month: str) -> Wait:
    """Export."""
    return Wait(f"export:{month}")


def test_a_customer_confirms_and_never_decides_for_staff(serve, store):
    paid = []
    model = ScriptedModel([call("refund", amount=149), "Done."])
    agent = Agent(model, tools=[refunds(paid, "user")], approve_writes=True, store=store)
    staff = serve(agent, login=login, workers=False)
    lin, omar = signed_in(staff, "lin"), signed_in(staff, "omar")
    run = lin.start()
    [own] = run["pending"]
    assert (own["arguments"], own["why"]) == ({"amount": 149}, "Check the amount.")
    assert lin.get("/api/pending").json() == [own]
    assert omar.get("/api/pending", params={"user": "lin"}).json() == []
    assert omar.act(run, "approve", call=own["id"]).status_code == 404
    assert lin.act(run, "approve", call=own["id"], arguments={"amount": 9}).status_code == 403

    confirmed = lin.act(run, "approve", call=own["id"], by="desk", wait=True).json()
    assert (confirmed["changed"], confirmed["pending"]) == (True, [])
    assert lin.act(run, "approve", call=own["id"]).json()["changed"] is False
    [theirs] = staff.get("/api/pending", params={"approver": "staff"}).json()
    refusals = [lin.act(run, verb, call=theirs["id"]) for verb in ("approve", "deny")]
    refusals += [lin.act(run, "answer", call=theirs["id"], text="yes")]
    assert [each.status_code for each in refusals] == [403] * 3
    shown = [lin.get(path).text for path in ("/api/pending", f"/api/runs/{run['id']}")]
    assert theirs["why"] not in str([confirmed, shown, *lin.follow(run)])
    assert not paid

    assert staff.act(run, "approve", call=theirs["id"], wait=True).json()["answer"] == "Done."
    assert paid == [149]
    assert [e["by"] for e in staff.follow(run) if e["type"] == "Decided"] == ["lin", "web"]


def test_a_customer_lists_only_their_own_runs_of_this_app(serve):
    staff = serve(Agent(ScriptedModel(["Hi."] * 2)), login=login)
    lin = signed_in(staff, "lin")
    own = lin.start("Mine.")
    signed_in(staff, "omar").start("Theirs.")
    with Agent(ScriptedModel("Hi."), name="payroll") as other:
        elsewhere = other.run("Another app's lin.", user="lin")
    [listed] = lin.get("/api/runs", params={"user": "omar", "agent": "payroll"}).json()
    assert listed.keys() == {"id", "thread", "goal", "outcome", "started", "updated"}
    assert listed["id"] == own["id"]
    assert lin.get(f"/api/runs/{elsewhere.id}").status_code == 404
    for query in ({"parent": own["id"]}, {"metadata": '{"risk": "high"}'}):
        assert lin.get("/api/runs", params=query).status_code == 403
    for more in ({"metadata": {"vip": True}}, {"at": "2099-01-01T00:00:00Z"}):
        assert lin.post("/api/runs", json={"goal": "x"} | more).status_code == 403
    assert lin.post("/api/deliveries", json={"key": "k"}).status_code == 403
    assert staff.using(CHAT_TOKEN).get("/api/pending").status_code == 403


def test_talking_keeps_staffs_item_and_withdraws_the_users(serve):
    for approver, status, expected in (("staff", 200, [5]), ("user", 400, [])):
        paid = []
        model = ScriptedModel([call("refund", amount=5), "Soon.", "Done."])
        staff = serve(Agent(model, tools=[refunds(paid, approver)]))
        run = staff.start(thread=approver)
        staff.start("How long will it take?", thread=approver)
        items = staff.get("/api/pending", params={"thread": approver}).json()
        assert [item["later_messages"] for item in items] == [["How long will it take?"]] * len(
            expected
        )
        decided = staff.act(run, "approve", call=run["pending"][0]["id"], wait=True)
        assert (decided.status_code, paid) == (status, expected)
    assert "withdrawn" in decided.json()["error"]["message"]


def test_an_approval_after_a_cancel_is_refused(serve):
    paid = []
    staff = serve(Agent(ScriptedModel([call("refund", amount=5)]), tools=[refunds(paid)]))
    run = staff.start()
    staff.act(run, "cancel")
    late = staff.act(run, "approve", call=run["pending"][0]["id"])
    assert (late.status_code, "cancelled" in late.text, paid) == (400, True, [])


@pytest.mark.parametrize("token", ["the-staff-token", CHAT_TOKEN])
def test_a_message_that_answers_a_question_leads_to_the_run_that_asked(serve, token):
    paid = []
    script = [call("ask_user", question="How much?"), call("refund", amount=5), "Refunded 5."]
    agent = Agent(ScriptedModel(script), tools=[toolbox.ask_user, refunds(paid, "user")])
    api = serve(agent).using(token)
    asking = api.start(thread="t")
    assert asking["text"] == "How much?"
    body = {"goal": "Five.", "thread": "t", "stream": True}
    with api.stream("POST", "/api/runs", json=body) as response:
        events = list(events_of(response))
    message, result = {"id": events[0]["run_id"]}, events[-1]
    assert message["id"] != asking["id"] == result["id"]
    assert "Asked" in [event["type"] for event in events]
    assert list(api.follow(message)) == events
    for index, event in enumerate(events[:-1], 1):
        rest = api.follow(message, **{"Last-Event-ID": event["sse_id"]})
        assert [each["type"] for each in rest] == [each["type"] for each in events[index:]]
    done = api.act(message, "approve", call=result["pending"][0]["id"], wait=True).json()
    assert (done["id"], done["text"], paid) == (asking["id"], "Refunded 5.", [5])


def test_a_question_is_answered_by_its_id(serve):
    model = ScriptedModel([call("ask_user", question="Which?"), lambda r: r.messages[-1].text])
    lin = signed_in(serve(Agent(model, tools=[toolbox.ask_user]), login=login), "lin")
    run = lin.start()
    question = run["pending"][0]["id"]
    assert lin.act(run, "answer", call=question, text=" ").status_code == 400
    assert lin.act(run, "approve", call=question).status_code == 400
    assert lin.act(run, "answer", call=question, text="红的", wait=True).json()["text"] == "红的"


def test_a_busy_thread_takes_messages_at_once_and_in_order(serve):
    go = threading.Event()

    @tool(read_only=True)
    async def slow():
        """Take a while."""
        await asyncio.to_thread(go.wait, 30)

    def said(request):
        return " ".join(each.text for each in request.messages if each.role == "user")

    api = serve(Agent(model := ScriptedModel([call("slow"), said, said, said]), tools=[slow]))
    runs = [api.start(goal, thread="t", wait=False) for goal in "abc"]
    until(lambda: model.requests)
    assert api.act(runs[0], "send", message="steer").json() == {"accepted": True}
    assert api.act(runs[0], "send", message=" ").status_code == 400
    go.set()
    assert list(api.follow(runs[2]))[-1]["answer"] == "a steer b c"
    assert api.act(runs[0], "send", message="late").json() == {"accepted": False}


def test_a_delivery_counts_once_whether_early_or_repeated(serve, store):
    script = [call("export", month="1"), call("export", month="2"), "Done."]
    api = serve(Agent(ScriptedModel(script), tools=[export], store=store), workers=False)

    def deliver(month, value):
        body = {"key": f"export:{month}", "value": value, "wait": True}
        return api.post("/api/deliveries", json=body)

    assert deliver(1, "early").status_code == 202
    assert [item["kind"] for item in api.start()["pending"]] == ["event"]
    for value in ({"rows": 2}, "again"):
        actions = deliver(2, value).json()["run"]["actions"]
        assert [action["result"] for action in actions] == ["early", {"rows": 2}]
    assert api.post("/api/deliveries", json={"key": ""}).status_code == 400


def test_the_server_fires_schedules_timers_and_failed_notifications(serve, store):
    told = []

    def notify(event):
        told.append(event.kind)
        if len(told) <= 3:
            raise ConnectionError

    @tool(read_only=True)
    def nap(context: Context) -> Wait:
        """Sleep."""
        return Wait(timeout=context.metadata["seconds"])

    agent = Agent(ScriptedModel([call("nap"), "Awake."]), tools=[nap], notify=notify, store=store)
    api = serve(agent, workers=False)
    naive = api.post("/api/runs", json={"goal": "x", "at": "2030-01-01T00:00:00"})
    assert (naive.status_code, agent.runs()) == (400, [])
    at = datetime.now(UTC) + timedelta(seconds=0.3)
    run = api.start(at=at.isoformat(), metadata={"seconds": 0.1}, wait=False)
    until(lambda: agent.result(run["id"]).answer == "Awake." and len(told) > 3)
    [listed] = api.get("/api/runs", params={"metadata": '{"seconds": 0.1}'}).json()
    assert listed["started"] >= at.timestamp()
    assert api.get("/api/runs", params={"metadata": '{"seconds": 1}'}).json() == []
    assert api.get("/api/runs", params={"metadata": "["}).status_code == 400
    distant = {"goal": "x", "at": "2099-01-01T00:00:00Z", "wait": True}
    assert api.post("/api/runs", json=distant).status_code == 202


@pytest.mark.parametrize("is_clock_coarse", [False, True])
def test_paging_gives_each_item_once(serve, store, monkeypatch, is_clock_coarse):
    script = [[call("refund", amount=10 * run + n) for n in range(5)] for run in range(3)]
    agent = Agent(ScriptedModel(script), tools=[refunds([])], store=store)
    for _ in script:
        with monkeypatch.context() as patch:
            if is_clock_coarse:
                now = datetime.now(UTC).timestamp()
                clock = type("Clock", (), {"time": lambda now=now: now, "monotonic": lambda: 0})
                patch.setattr("plainloop.run.time", clock)
            agent.run("Refund.")
    api, seen, query = serve(agent), [], {"limit": 2}
    while page := api.get("/api/pending", params=query).json():
        assert len(page) == 5 if is_clock_coarse else len(page) <= 5
        seen += [item["arguments"]["amount"] for item in page]
        query["after"] = page[-1]["since"]
    assert sorted(seen) == [10 * run + n for run in range(3) for n in range(5)]


def test_the_answer_to_a_decision_does_not_grow_with_the_run(serve):
    paid = []
    script = [[call("refund", amount=n) for n in range(25)], "Done."]
    api = serve(Agent(ScriptedModel(script), tools=[refunds(paid)]))
    run, answers = api.start(), []
    while run["pending"]:
        run = api.act(run, "approve", call=run["pending"][0]["id"], wait=True).json()
        answers.append(run)
    assert (len(answers[0]["pending"]), answers[0]["more_pending"]) == (20, True)
    assert ["actions" in answer for answer in answers] == [False] * 24 + [True]
    assert paid == list(range(25))


@pytest.mark.parametrize("verb", ["settle", "deny"])
def test_a_doubt_stays_through_stop_and_settling_it_restarts_nothing(serve, verb):
    @tool(timeout=0.05)
    async def pay():
        """Pay."""
        await asyncio.sleep(30)

    staff = serve(Agent(model := ScriptedModel([call("pay"), "Unwanted."]), tools=[pay]))
    chat = staff.using(CHAT_TOKEN)
    run = chat.start()
    assert chat.act(run, "cancel").json()["changed"]
    staff.act(run, "cancel")
    [doubt] = staff.get("/api/pending", params={"kind": "in_doubt"}).json()
    assert chat.act(run, "deny", call=doubt["id"]).status_code == 403
    more = {"result": "Paid."} if verb == "settle" else {}
    settled = staff.act(run, verb, call=doubt["id"], wait=True, **more).json()
    assert (settled["changed"], settled["reason"], len(model.requests)) == (True, "cancelled", 1)
    assert staff.get("/api/pending").json() == []


def test_a_correction_goes_back_to_the_customer_without_staffs_reason(serve):
    @tool(requires_approval=lambda arguments, _: arguments["amount"] > 100 and Approval("user"))
    def refund(amount: int):
        """Refund."""

    agent = Agent(ScriptedModel([call("refund", amount=149)]), tools=[refund], approve_writes=True)
    staff = serve(agent, login=login)
    lin = signed_in(staff, "lin")
    run = lin.start()
    lin.act(run, "approve", call=run["pending"][0]["id"], wait=True)
    [theirs] = staff.get("/api/pending").json()
    staff.act(run, "approve", call=theirs["id"], arguments={"amount": 50}, wait=True)
    [own] = lin.get("/api/pending").json()
    assert own["arguments"] == {"amount": 50}
    assert own["why"] == "refund needs approval." != theirs["why"]


def test_a_customers_decision_does_not_restart_an_escalated_run(serve):
    paid = []

    def check():
        """Check."""
        raise Stop("It looks like fraud.")

    script = [[call("check"), call("refund", amount=5)], "Done."]
    tools = [tool(requires_approval=True)(check), refunds(paid, "user")]
    staff = serve(Agent(ScriptedModel(script), tools=tools), login=login)
    lin = signed_in(staff, "lin")
    run = lin.start()
    [theirs] = staff.get("/api/pending", params={"approver": "staff"}).json()
    assert staff.act(run, "approve", call=theirs["id"], wait=True).json()["reason"] == "guard"
    refused = lin.act(run, "approve", call=run["pending"][0]["id"], wait=True)
    assert (refused.status_code, paid) == (403, [])


def test_a_repeat_changes_nothing_while_the_run_waits_for_a_worker(serve):
    agent = Agent(ScriptedModel([call("refund", amount=1)]), tools=[refunds([], "staff")])
    api = serve(agent, workers=True)
    run = api.start(wait=False)
    block_on(continue_run(agent, run["id"], Host(), Occasion()))  # as a worker would
    [item] = agent.pending()
    changes = [api.act(run, "approve", call=item.id).json()["changed"] for _ in range(2)]
    assert [*changes, api.act(run, "resume").json()["changed"]] == [True, False, False]
