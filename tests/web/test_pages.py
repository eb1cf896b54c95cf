"""The pages, in a real Chromium."""

# ruff: noqa: F811  (the imported fixtures)

import asyncio
import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
from provider import Raw, Say, call, delta, sse
from served import TOKEN, command, serve, until  # noqa: F401

import plainloop.web
from plainloop import Agent, Flow, Memory, Node, tool
from plainloop.cli import main
from plainloop.evals.files import read_cases

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=30_000)

REFUND = call("refund", order_id="A", amount=149)
GATED = {"requires_approval": True}
QUIET = "background-networking component-update sync gpu quic"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{name}" for name in QUIET.split()]
        yield driver.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(serve, browser):  # after `serve`, so that pages close before their server
    contexts, problems = [], []

    def open_page(api, path="/", **options):
        contexts.append(context := browser.new_context(base_url=api.url, **options))
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Security" in said.text and problems.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(api.url) or problems.append(sent.url))
        page.goto(f"{path}{'&' if '?' in path else '?'}token={TOKEN}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def press(page, text):
    page.get_by_text(text, exact=True).first.click()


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
    assert page.locator(".pieces pre").all_text_contents() == [piece["text"] for piece in pieces]
    sizes = [int(text.split()[-1]) for text in page.locator(".legend span").all_text_contents()]
    assert sum(sizes) == sum(piece["tokens"] for piece in pieces) and sizes.count(0) == 1

    with page.expect_download() as download:
        press(page, "Save as an eval case")
    download.value.save_as(name := download.value.suggested_filename)
    [case] = read_cases(name)
    assert (case.goal, case.calls[-1].name) == ("How much was A?", "lookup")


def test_the_timeline_is_live_and_keeps_what_is_open(serve, visit, provider):
    go = threading.Event()
    provider.say(call("wait"), "All done.")
    wait = tool(lambda: go.wait(60), name="wait", read_only=True)
    api = serve(Agent(provider.model(), tools=[wait]))
    page = visit(api, f"/runs/{api.start(wait=False)['id']}")
    expect(page.locator(".tool.open")).to_be_visible()
    press(page, "Step 1")
    go.set()
    expect(page.locator("#answer")).to_contain_text("All done.")
    expect(page.locator(".pieces")).to_be_visible()


def test_plans_and_flows(serve, visit, provider):
    provider.say(
        call("write_plan", steps=["Look", "Pay"]), call("finish_step", found="x", succeeded=True)
    )
    planned = Agent(provider.model(), plan=True).run("Plan it.", max_steps=2)
    pay = Node("pay", lambda: 2, requires_approval=True, then="tell")
    flow = Flow(Node("look", lambda: 1, then="pay"), pay, Node("tell", lambda: "Paid."))
    page = visit(serve(flow), f"/runs/{flow.run('Pay.').id}")
    expect(page.locator(".steps .done code")).to_have_text(["look"])
    expect(page.locator(".steps .running code")).to_have_text(["pay"])
    press(page, "Approve")
    expect(page.locator(".steps .done code")).to_have_text(["look", "pay", "tell"])
    page.goto(f"/runs/{planned.id}")
    expect(page.locator(".steps .done")).to_contain_text("Look")
    assert not page.locator(".ask button").count()  # it is another agent's


def test_a_double_click_and_a_second_tab_are_harmless(serve, visit, shop, provider):
    provider.say(REFUND, call("refund", order_id="B", amount=5), "Done.")
    agent = shop.agent(refund=GATED)
    agent.run("Refund A.")
    agent.run("Refund B.")
    page, stale = visit(api := serve(agent), "/inbox"), visit(api, "/inbox")
    stale.route("**/inbox", lambda route: route.abort())
    box = page.get_by_text("Approve", exact=True).first.bounding_box()
    page.mouse.dblclick(box["x"] + 5, box["y"] + 5)
    page.wait_for_function("() => document.querySelectorAll('.ask').length == 1", polling="raf")
    page.mouse.click(box["x"] + 5, box["y"] + 5, click_count=2)  # B's button is now there
    with stale.expect_response("**/approve") as answered:
        press(stale, "Approve")
    assert answered.value.json()["changed"] is False
    assert until(lambda: shop.refunds) == [("A", 149)]
    assert [run.goal for run in agent.runs(outcome="pending")] == ["Refund B."]


def test_a_correction_changes_only_what_was_edited(serve, visit, provider):
    paid = []

    @tool(requires_approval=True)
    def pay(account: int, note: str, amount: int, code: str):
        """Pay an account."""
        paid.append((account, note, amount, code))

    note = '\n"a"\r\n</textarea>\u202e'
    provider.say(call("pay", account=2**62 + 1, note=note, amount=149, code="1"), "Paid.")
    (agent := Agent(provider.model(), tools=[pay])).run("Pay.")
    page = visit(serve(agent), "/inbox")
    expect(page.locator(".ask")).to_contain_text("Pay an account.")
    press(page, "Correct")
    expect(page.get_by_text("Approve", exact=True)).to_be_hidden()
    page.get_by_label("code").fill("007")
    page.get_by_label("amount").fill("a lot")
    press(page, "Approve as corrected")
    expect(page.locator("#toast")).to_contain_text("amount")
    page.get_by_label("amount").fill("100")
    press(page, "Approve as corrected")
    assert until(lambda: paid) == [(2**62 + 1, note, 100, "007")]


def test_doubts_denials_and_budgets(serve, visit, shop, provider):
    @tool(timeout=0.01)
    async def mail():
        """Send the mail."""
        await asyncio.sleep(60)

    provider.say(call("mail"), REFUND, call("lookup", order_id="A"), lambda _: "Fine.")
    agent = shop.agent(mail, refund=GATED)
    runs = [agent.run("Mail."), agent.run("Refund."), agent.run("Look.", max_steps=1)]
    page = visit(serve(agent), "/inbox")
    for opener, answer, left in (("It happened", "已发出", 2), ("Deny", "Too late", 1)):
        press(page, opener)
        page.locator("details[open] input").fill(answer)
        page.keyboard.press("Enter")
        expect(page.locator(".ask")).to_have_count(left)
    press(page, "Give more budget")
    expect(page.locator("#none")).to_be_visible()
    assert [agent.result(run.id, wait=30).outcome for run in runs] == ["done"] * 3
    told = str([provider.results(n) for n in (3, 4, 5)])
    assert "已发出" in told and "Too late" in told and not shop.refunds


def test_chat_streams_and_asks_in_line(serve, visit, shop, provider):
    go = threading.Event()

    def slowly():
        yield from sse(delta(content="已经")).chunks
        go.wait(60)
        yield from sse(delta("stop", content="退款。"), "[DONE]").chunks

    provider.say(REFUND, Raw(slowly(), headers={"Content-Type": "text/event-stream"}), "不客气。")
    page = visit(serve(shop.agent(refund=GATED)), "/chat?user=u1", locale="zh-CN")
    page.get_by_label("输入消息").fill("请退款")
    page.keyboard.press("Enter")
    press(page, "批准")
    expect(page.locator(".draft")).to_have_text("已经")
    go.set()
    expect(page.locator("[id^=answer]")).to_have_text("已经退款。")
    page.reload()
    page.get_by_label("输入消息").fill("谢谢")
    press(page, "发送")
    expect(page.locator(".answer")).to_have_text(["已经退款。", "不客气。"])
    assert "请退款" in str(provider.requests[-1]) and shop.refunds == [("A", 149)]


def test_memory(serve, visit):
    memory = Memory()
    memory.remember(["Allergic to peanuts.", "Lives in Hangzhou."], user="u1", source="run-1")
    memory.remember("Likes peanuts.", user="u2")
    page = visit(serve(Agent(memory=memory)), "/memory")
    press(page, "u1")
    page.get_by_placeholder("Search facts").fill("peanuts")
    press(page, "Search")
    expect(page.locator(".facts .text")).to_have_text(["Allergic to peanuts."])
    expect(page.locator(".facts a")).to_have_attribute("href", "/runs/run-1")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Forget")
    expect(page.locator("#none")).to_be_visible()
    assert [fact.text for fact in memory.facts(user="u1")] == ["Lives in Hangzhou."]


def test_text_is_never_markup_and_fits_a_phone(serve, visit, provider):
    text = (
        f"\"'></textarea></pre><img src=x class=bad><script class=bad></script>\u202e{'长w' * 99}"
    )
    echo = tool(lambda value: {text: text}, name="echo", read_only=True)
    gated = tool(lambda value: value, name="gated", requires_approval=True)
    provider.say(Say(text, [call("echo", value=text)]), call("gated", value={text: text}))
    agent = Agent(provider.model(), name=text[:60], tools=[echo, gated], memory=Memory())
    agent.memory.remember(text, user=(user := text[:50]), key=text, source=text)
    run = agent.run(text, user=user, thread="t")
    page = visit(serve(agent), viewport={"width": 360, "height": 700})
    for path in ("/", "/inbox", f"/runs/{run.id}", "/memory?user=", "/chat?thread=t&user="):
        page.goto(path + user * path.endswith("="))
        for row in page.locator(".group > details").all():
            row.locator("summary").click()
            expect(row.locator(".body > *").first).to_be_visible()
        shown = page.locator("main").text_content()
        assert "<img src=x" in shown and "\u202e" not in shown and not page.locator(".bad").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_language_and_theme_are_remembered(serve, visit):
    page = visit(serve(Agent()), color_scheme="light")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.get_by_label("Light or dark").click()
    press(page, "中文")
    expect(page.locator("nav")).to_contain_text("待办")
    assert page.evaluate(background) != light


def test_every_text_has_its_chinese():
    folder = Path(plainloop.web.__file__).parent
    chinese = json.loads((folder / "zh.json").read_text("utf-8"))
    source = "".join(file.read_text("utf-8") for file in folder.glob("templates/*"))
    used = {text for _, text in re.findall(r"""\b_\((["'])(.+?)\1\)""", source)}
    assert used <= chinese.keys()
    gate = re.sub(r'"\s+"', "", (folder.parent / "gate.py").read_text("utf-8"))
    assert [text for text in chinese.keys() - used if text not in gate] == []


def test_days_are_the_readers_own(serve, provider):
    provider.say("Fine.")
    agent = Agent(provider.model(price=None))
    agent.run("Hello.")
    api, now = serve(agent), time.time()
    for zone in (-780, 660):
        day = time.strftime("%m-%d", time.gmtime(now - zone * 60))
        chart = api.get("/chart", params={"zone": zone}).text
        assert f'"{day} · Done 1"' in chart and "no known price: 1" in chart


def test_ui_reads_and_changes_nothing(shop, provider):
    provider.say(REFUND)
    with command("ui") as (_, api):
        assert api.get("/memory").status_code == api.get("/").status_code == 200
        assert not Path(".plainloop").exists()
        run = {"id": shop.agent(refund=GATED).run("Refund A.").id}
        inbox = api.get("/inbox").text
        assert "Refund A." in inbox and "data-post" not in inbox
        assert api.act(run, "approve", call="call_0").status_code == 404
        assert api.act(run, "cancel").status_code == api.get("/chat").status_code == 404
