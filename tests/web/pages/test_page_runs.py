"""The list of runs, the charts and a run's page, in a real Chromium."""

import base64
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from browsing import GATED, REFUND, expect, press, refresh
from formats import MODELS, Server
from provider import Say, call, error
from served import TOKEN, command, until

from plainloop import (
    Agent,
    CodeMode,
    Event,
    Extension,
    Flow,
    Handoff,
    Media,
    Memory,
    Node,
    ToolError,
    tool,
)
from plainloop.cli import main
from plainloop.evals.files import read_cases
from plainloop.runs.trace import lines_for
from plainloop.web.views import timeline

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def costing(cents, line):
    """Make a reply that costs this much, at the provider's dollar for a million tokens."""
    usage = {"prompt_tokens": cents * 10_000 - 4, "completion_tokens": 1}
    return Say(line, usage=usage) if isinstance(line, str) else Say(calls=[line], usage=usage)


def cells(page, selector):
    return [row.split() for row in page.locator(f"{selector} tbody tr").all_inner_texts()]


def test_search_filter_and_page(serve, visit, shop, provider):
    provider.say(REFUND, lambda _: "Fine.")
    agent = shop.agent(refund=GATED)
    first = agent.run("退款 A", user="u1")
    for n in range(3):
        agent.run(f"Question {n}")
    page = visit(serve(agent), "/?limit=3")
    goals = page.locator("td.goal")
    expect(page.locator(".chart")).to_contain_text(re.compile("4 runs.*Done 3.*Waiting 1", re.S))
    assert "token" not in page.url
    press(page, "Older")
    expect(goals).to_have_text(["退款 A"])
    for query, found in (("question 1", "Question 1"), (first.id, "退款 A")):
        page.goto("/")
        page.keyboard.press("/")
        page.keyboard.type(f"{query}\n")
        expect(goals).to_have_text([found])
    page.goto("/")
    page.get_by_label("Outcome").select_option("pending")
    expect(goals).to_have_text(["退款 A"])


def test_the_charts_say_what_the_journal_says(serve, visit, shop, provider):
    @tool(read_only=True)
    def broken():
        """Fail."""
        raise ToolError("No.")

    stop, answer = costing(1, call("broken")), costing(1, "Fine.")
    provider.say(stop, stop, stop, answer, costing(2, REFUND), error(503, "Busy."), answer)
    agent = shop.agent(broken, refund=GATED, name="desk")
    _, resumed, closed = (agent.run("Stop.", max_steps=1) for _ in range(3))
    page = visit(api := serve(agent))
    expect(page.locator("#chart-escalations b")).to_have_text("3")
    agent.resume(resumed.id, max_steps=2)
    api.act({"id": closed.id}, "cancel")
    agent.cancel(agent.run("Cancelled.").id)
    agent.run("Retried.")

    page.reload()
    expect(page.locator("figcaption")).to_have_text(["5 runs", "3 escalated", "$0.07 spent"])
    legend = ["Done 2", "Still escalated 1", "Cancelled or superseded 2"]
    expect(page.locator("#chart-runs .legend span")).to_have_text(legend)
    expect(page.locator("#chart-cost .scale span")).to_have_text(["$0.08", "$0.04", "$0"])
    press(page, "Totals by agent, model and tool")
    assert cells(page, "#by-agent") == [["desk", "5", "3", "$0.07"]]
    assert cells(page, "#by-model") == [["test", "7", "1", "$0.07"]]
    assert [row[:3] for row in cells(page, "#by-tool")] == [["broken", "3", "3"]]
    for outcome, count in (("ever_escalated", 3), ("escalated", 1), ("closed", 2)):
        page.goto(f"/?outcome={outcome}")
        expect(page.locator("td.goal")).to_have_count(count)

    page.goto("/")
    for name in ("First day", "Last day"):
        page.get_by_label(name).fill("2020-02-29")
    press(page, "Search")
    expect(page.locator("#none")).to_be_visible()
    expect(page.locator("#chart-runs")).to_contain_text(re.compile("0 runs.*2020-02-29", re.S))


def test_days_are_the_readers_own(serve, provider):
    provider.say("Fine.")
    agent = Agent(provider.model(price=None))
    agent.run("Hello.")
    api, started = serve(agent), agent.runs()[0].started
    for zone in (-780, 660):
        day = time.strftime("%Y-%m-%d", time.gmtime(started - zone * 60))
        chart = api.get("/chart", params={"zone": zone}).text
        assert f'"{day} · Done 1"' in chart and "no known price: 1" in chart
        assert "Hello." in api.get("/", params={"zone": zone, "first": day, "last": day}).text
    for days in ({"first": "0001-01-01", "last": "9999-12-31"}, {"last": "0001-01-01"}):
        assert api.get("/chart", params=days).is_success and api.get("/", params=days).is_success


def test_a_phone_shows_the_user_and_the_date(serve, visit, provider):
    provider.say("Fine.")
    (agent := Agent(provider.model())).run("Hello.", user="ann")
    row = visit(serve(agent), viewport={"width": 360, "height": 700}).locator("#runs tr")
    expect(row.get_by_text("ann")).to_be_visible()
    expect(row.locator("time")).to_be_visible()


def test_each_step_agent_and_model_has_its_cost(serve, visit, provider):
    lines = call("clerk", task="Find A."), "149.", call("transfer_to_billing"), "It is 149."
    provider.say(*map(costing, (1, 16, 1, 2), lines))
    clerk = Agent(provider.model("large"), name="clerk")
    billing = Agent(provider.model(), name="billing")
    agent = Agent(provider.model(), name="desk", tools=[clerk, Handoff(billing)])
    run = agent.run("How much?")
    assert run.cost_cents == pytest.approx(20)
    page = visit(serve(agent), f"/runs/{run.id}")
    costs = ["$0.01", "$0.16", "$0.16", "$0.01", "$0.02"]
    expect(page.locator(".timeline .cost")).to_have_text(costs)
    expect(page.locator(".handed_off .what")).to_have_text("billing")
    by_agent = {row[0]: row[-1] for row in cells(page, "#by-agent")}
    assert by_agent == {"desk": "$0.02", "billing": "$0.02", "clerk": "$0.16"}
    assert {row[0]: row[-1] for row in cells(page, "#by-model")} == {
        "test": "$0.04",
        "large": "$0.16",
    }


def test_a_run_shows_its_tree_and_the_context_that_was_sent(serve, visit, shop, provider, capsys):
    provider.say(call("clerk", task="Find A."), call("lookup", order_id="A"), "149.", "It is 149.")
    agent = Agent(provider.model(), tools=[shop.agent(name="clerk")])
    run = agent.run("How much was A?")
    page = visit(serve(agent), f"/runs/{run.id}")
    kinds = ["Step 1", "Agent", "Step 1", "Tool", "Step 2", "Step 2"]
    expect(page.locator(".timeline .kind")).to_have_text(kinds)
    assert page.locator('[style="--depth: 1"]').count() == 3
    page.locator("details.model > summary").last.press("Enter")
    expect(page.locator(".pieces summary:has(mark) .kind")).to_have_text(
        ["model", "result: call_0"]
    )
    main(["show", run.id, "--context", "2", "--json"])
    pieces = json.loads(capsys.readouterr().out)
    shown = page.locator(".pieces pre").all_text_contents()
    assert list(map(squeezed, shown)) == [squeezed(piece["text"]) for piece in pieces]
    sizes = [int(text.split()[-1]) for text in page.locator(".legend span").all_text_contents()]
    assert sum(sizes) == sum(piece["tokens"] for piece in pieces) and sizes.count(0) == 1

    with page.expect_download() as download:
        press(page, "Save as an eval case")
    download.value.save_as(name := download.value.suggested_filename)
    [case] = read_cases(name)
    assert (case.goal, case.calls[-1].name) == ("How much was A?", "lookup")


def squeezed(text):
    """Undo the indenting of JSON."""
    try:
        return json.dumps(json.loads(text))
    except ValueError:
        return text


def as_sent(request):
    """List a request's system text, tools, texts and calls, whichever format it is in."""
    system, tools, items = [request.get("instructions", "")], [], []

    def read(part, into):
        if isinstance(part, str):
            into.append(part)
        elif isinstance(part, list):
            for each in part:
                read(each, into)
        elif part and "name" in part.get("function", part):
            made = part.get("function", part)
            arguments = made["input"] if "input" in made else json.loads(made["arguments"])
            into.append(
                f"{made['name']}({', '.join(f'{k}={json.dumps(v)}' for k, v in arguments.items())})"
            )
        elif part:
            into = system if part.get("role") in ("system", "developer") else into
            for key in ("text", "content", "output", "tool_calls"):
                read(part.get(key), into)

    read(request.get("system"), system)
    read(request.get("messages") or request["input"], items)
    for spec in request.get("tools", ()):
        spec = spec.get("function", spec)
        tools.append((spec["name"], spec["description"]))
    return "".join(system), tools, list(filter(None, items))


@pytest.mark.parametrize("format", [*MODELS, "prompted"])
def test_the_context_view_equals_the_request_sent(serve, visit, shop, format):
    is_prompted = format == "prompted"
    with Server("chat" if is_prompted else format) as server:
        written = '<tool_call>{"name": "lookup", "arguments": {"order_id": "A"}}</tool_call>'
        server.say("Hello.", written if is_prompted else call("lookup", order_id="A"), "149.")
        agent = shop.agent(model=server.model(tool_mode="prompted" if is_prompted else "native"))
        agent.run("你好", thread="t")
        run = agent.run("How much was A?", thread="t")
    assert shop.lookups == ["A"]
    page = visit(serve(agent), f"/runs/{run.id}")
    press(page, "Step 2")
    press(page, "Link to this step")
    expect(page.get_by_text("The whole run")).to_be_visible()

    def texts(selector):
        return page.locator(f".pieces {selector} pre").all_text_contents()

    system, tools, items = as_sent(server.requests[-1])
    assert "\n\n".join(texts(".instructions")) == system
    assert [(t["name"], t["description"]) for t in map(json.loads, texts(".tools"))] == tools
    shown = [
        re.sub(r"^\(reasoning\) .*\n|^\(\w+\) ", "", text)
        for text in texts(":is(.history, .results)")
    ]
    assert list(map(squeezed, shown)) == list(map(squeezed, items)) and len(items) == 5


def test_a_row_shows_what_was_asked_what_ran_and_what_the_model_saw(serve, visit, shop, provider):
    log = "line of the log\n" * 10_000
    dump = tool(lambda: log, name="dump", read_only=True)
    provider.say(call("dump"), REFUND, "Done.")
    agent = shop.agent(dump, refund=GATED)
    run = agent.run("Refund A.")
    agent.resume(run.id, approve={run.pending[0]: {"order_id": "A", "amount": 70}}, by="mei")
    page = visit(serve(agent), f"/runs/{run.id}")
    expect(page.locator(".approval .what")).to_have_text('refund(order_id="A", amount=149)')
    press(page, "corrected")
    body = page.locator("details[open] .body")
    expect(body).to_contain_text(re.compile("asked for.*149.*What ran.*by mei.*70", re.S))
    press(page, "shortened")
    expect(page.locator(".seen")).to_have_count(2)
    assert page.locator(".seen").all_text_contents() == provider.results()
    press(page, "Read all 160,000 characters")
    assert page.locator("body").text_content() == log


def test_json_images_and_a_long_goal_are_shown_whole(serve, visit, shop, provider):
    goal = "Look at this. " * 50 + "THE END"
    photo = tool(lambda: Media(PNG, "image/png"), name="photo", read_only=True)
    provider.say([call("lookup", order_id="A"), call("photo", id="call_1")], "A dot.")
    agent = shop.agent(photo)
    run = agent.run([goal, Media(PNG, "image/png", "dot.png")])
    page = visit(serve(agent), f"/runs/{run.id}")
    expect(page.locator("#goal")).to_contain_text(goal)
    expect(page.locator("#heading")).to_contain_text("attachments cannot be saved")
    assert not page.get_by_text("Save as an eval case").count()
    for row in page.locator("details.tool > summary").all():
        row.click()
    expect(page.locator(".result")).to_have_count(2)
    assert (
        page.locator(".result").first.text_content() == '{\n  "order_id": "A",\n  "amount": 149\n}'
    )
    assert "Media(" not in page.locator("main").text_content()
    press(page, "Step 2")
    expect(page.locator("main img")).to_have_count(4)
    for image in page.locator("main img").all():
        assert page.request.get(image.get_attribute("src")).body() == PNG

    page.locator("details.tool").first.get_by_text("Link to this step").click()
    press(page, "← The whole run")
    expect(page.locator("details[open] .result")).to_contain_text("149")


def test_a_live_run_has_its_figures_and_keeps_what_is_open(serve, visit, provider):
    go = threading.Event()
    provider.say(costing(2, call("wait")), "All done.")
    wait = tool(lambda: go.wait(60), name="wait", read_only=True)
    api = serve(Agent(provider.model(), tools=[wait]))
    run = api.start(wait=False)
    page = visit(api, f"/runs/{run['id']}")
    expect(page.locator(".tool.open")).to_be_visible()
    expect(visit(api).locator("#runs :is(.steps-taken, .cost)")).to_have_text(["1", "$0.02"])
    press(page, "Step 1")
    api.act(run, "send", message="Hurry up.")
    go.set()
    expect(page.locator("#answer")).to_contain_text("All done.")
    expect(page.locator(".received .what")).to_have_text("Hurry up.")
    expect(page.locator(".pieces")).to_be_visible()


class RateFixed(Event, frozen=True):
    rate: float


class FixRate(Extension):
    events = (RateFixed,)

    async def before(self, run):
        run.record(RateFixed(7.8))


def test_an_extensions_event_is_in_the_viewer_and_the_terminal(serve, visit, provider):
    provider.say("Fine.")
    agent = Agent(provider.model(), extensions=[FixRate()])
    *streamed, last = agent.stream("Hello.")
    for events in (streamed, agent.events(last.run_id)):
        [line] = [line for event in events for line in lines_for(event)]
        assert "RateFixed" in line and "7.8" in line
    page = visit(serve(Agent()), f"/runs/{last.run_id}")  # which does not know the extension
    page.locator(".extension > summary").click()
    expect(page.locator(".extension .fields")).to_have_text(re.compile(r"rate\s*7.8"))


def test_a_script_shows_its_code_and_its_calls(serve, visit, shop, provider):
    pytest.importorskip("pydantic_monty", reason='the "code" extra is not installed')
    code = 'order = await lookup(order_id="A")\nawait refund(order_id="A", amount=order["amount"])'
    provider.say(call("run_code", code=code), "Done.")
    agent = Agent(provider.model(), tools=[CodeMode([shop.lookup, tool(shop.refund, **GATED)])])
    page = visit(serve(agent), f"/runs/{agent.run('Refund A.').id}")
    expect(page.locator(".ask")).to_contain_text("Refund an order.")
    assert page.locator(".ask .code").text_content() == code
    press(page, "Approve")
    calls = ['lookup(order_id="A")', 'refund(order_id="A", amount=149)']
    expect(page.locator('.tool[style="--depth: 1"] .what')).to_have_text(calls)
    page.locator(".script > summary").click()
    assert page.locator(".script .code").text_content() == code
    assert [row[0] for row in cells(page, "#by-agent")] == [agent.name]


def test_money_spent_outside_the_steps_is_in_the_totals(serve, visit, provider):
    def reply(request):
        is_extraction = "tools" not in request
        return costing(3, '{"facts": []}') if is_extraction else costing(1, "Fine.")

    provider.say(reply)
    agent = Agent(provider.model(), tools=[tool(lambda: 1, name="one")], memory=Memory())
    run = agent.run("I am allergic to peanuts.", user="ann")
    assert run.cost_cents == pytest.approx(4)
    page = visit(serve(agent), f"/runs/{run.id}")
    assert sorted(page.locator(".timeline .cost").all_text_contents()) == ["$0.01", "$0.03"]
    assert cells(page, "#by-model") == [["test", "2", "0", "$0.04"]]


def test_a_plan_is_shown(serve, visit, provider):
    provider.say(
        call("write_plan", steps=["Look", "Pay"]), call("finish_step", found="x", succeeded=True)
    )
    planned = Agent(provider.model(), plan=True).run("Plan it.", max_steps=2)
    page = visit(serve(Agent(name="other")), f"/runs/{planned.id}")
    expect(page.locator(".steps .done")).to_contain_text("Look")
    assert not page.locator(".ask button").count()  # it is another agent's


def test_a_flow_is_drawn_with_the_path_taken(serve, visit):
    drafts = itertools.count()
    flow = Flow(
        Node("draft", lambda: next(drafts), then="review", read_only=True),
        Node("review", lambda draft: draft, choose={"draft": lambda n: n < 1}, then="pay"),
        Node("pay", lambda: 2, requires_approval=True, then="tell", on_failure="sorry"),
        Node("tell", lambda: "Paid."),
        Node("sorry", lambda: "Sorry."),
    )
    stopped, run = flow.cancel(flow.run("Pay.").id), flow.run("Pay.")
    page = visit(serve(flow), f"/runs/{stopped.id}")
    expect(page.locator(".node.done .name")).to_have_text(["draft ×2", "review ×2"])
    expect(page.locator(".node.stopped .name")).to_have_text(["pay"])
    taken = ["draft → review ×2", "review → draft", "review → pay"]
    assert sorted(page.locator(".edge.taken title").all_text_contents()) == taken
    assert page.locator(".node").count() == page.locator(".edge").count() == 5

    page.goto(f"/runs/{run.id}")
    expect(page.locator(".node.pending .name")).to_have_text(["pay"])
    press(page, "Approve")
    expect(page.locator(".node.done .name")).to_have_text(["draft", "review", "pay", "tell"])
    without_the_app = visit(serve(Agent(), read_only=True), f"/runs/{stopped.id}")
    assert sorted(without_the_app.locator(".edge title").all_text_contents()) == taken


def test_rendering_a_run_does_not_hold_up_the_server(serve, provider, monkeypatch):
    rendering, go, rows = threading.Event(), threading.Event(), timeline.rows

    def slow_rows(team):
        rendering.set()
        go.wait(30)
        return rows(team)

    provider.say("First.", "Second.")
    api = serve(Agent(provider.model()))
    monkeypatch.setattr(timeline, "rows", slow_rows)
    reader = threading.Thread(target=api.using(TOKEN).get, args=[f"/runs/{api.start()['id']}"])
    reader.start()
    assert rendering.wait(30)
    assert api.start()["answer"] == "Second." and reader.is_alive()
    go.set()
    reader.join()


APP = """
from plainloop import CodeMode, Memory
from plainloop import Agent, Model, tool

@tool(requires_approval=True)
def refund(order_id: str, amount: int):
    "Refund."
    return "退款单 R-77"

agent = Agent(Model("test", base_url={url!r}, price=(1, 4)), tools=[refund])
"""


def test_the_pages_work_on_postgres_with_workers(visit, provider, postgres_url):
    Path("app.py").write_text(APP.format(url=provider.url), "utf-8")
    provider.say(costing(1, REFUND), costing(1, "**Done.**"))
    work = [sys.executable, "-m", "plainloop", "worker", "app.py", "--store", postgres_url]
    with (
        subprocess.Popen(work) as worker,
        command("serve", "app.py", "--store", postgres_url, PLAINLOOP_TOKEN=TOKEN) as (_, api),
    ):
        try:
            chat = visit(api, "/chat?user=ann")
            chat.get_by_label("Message").fill("Refund A.")
            press(chat, "Send")
            expect(chat.locator(".ask")).to_be_visible()
            page = visit(api, "/inbox")
            expect(page.locator("nav .count")).to_have_text("1")
            press(page, "Approve")
            expect(chat.locator(".answer strong")).to_have_text("Done.")
            until(lambda: api.get("/api/runs?outcome=done").json())
        finally:
            worker.kill()
        refresh(page)
        expect(page.locator(".outcome")).to_contain_text("returned: 退款单 R-77")
        press(page, "Decided")
        expect(page.locator(".outcome")).to_contain_text("Approved by web")
        page.goto("/")
        expect(page.locator("figcaption")).to_have_text(["1 runs", "0 escalated", "$0.02 spent"])
        page.goto("/?search=退款单")
        press(page, "Refund A.")
        expect(page.locator(".timeline .cost")).to_have_text(["$0.01", "$0.01"])
        page.goto("/chat/all?user=ann")
        expect(page.locator("li a")).to_have_text("Refund A.")
        chat.close()
