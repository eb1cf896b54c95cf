"""The chat, in a real Chromium."""

import threading

import pytest
from browsing import GATED, REFUND, expect, press
from provider import Raw, Say, call, delta, sse
from served import CHAT_TOKEN, until

from plainloop import Agent, Approval, tool, toolbox
from plainloop.web import Caller
from plainloop.web.views.markdown import render_markdown


def say(page, text):
    page.locator(".composer textarea").fill(text)
    page.keyboard.press("Enter")


def held(start, go, rest):
    """Stream the start of a reply, and its rest once `go` is set."""

    def chunks():
        yield from sse(delta(content=start)).chunks
        go.wait(60)
        yield from sse(delta("stop", content=rest), "[DONE]").chunks

    return Raw(chunks(), headers={"Content-Type": "text/event-stream"})


def by_header(request):
    name = request.headers.get("x-customer")
    return Caller(name) if name else None


def test_chat_streams_and_asks_in_line(serve, visit, shop, provider):
    go = threading.Event()
    provider.say(Say("我来办理。", [REFUND]), held("已经", go, "退款。"), "不客气。")
    page = visit(serve(shop.agent(refund=GATED)), "/chat?user=u1", locale="zh-CN")
    say(page, "请退款")
    press(page, "批准")
    expect(page.locator(".draft")).to_have_text("已经")
    go.set()
    expect(page.locator(".markdown")).to_have_text(["我来办理。", "已经退款。"])
    expect(page.locator(".draft")).to_have_count(0)
    page.reload()
    page.get_by_label("输入消息").fill("谢谢")
    press(page, "发送")
    expect(page.locator(".answer")).to_have_text(["我来办理。", "已经退款。", "不客气。"])
    assert "请退款" in str(provider.requests[-1]) and shop.refunds == [("A", 149)]


def test_a_customer_confirms_and_answers_and_sees_nothing_internal(serve, visit, shop, provider):
    both = {"requires_approval": lambda *_: Approval("user", "staff", why="To your card.")}
    asking = call("ask_user", question="Which order?")
    provider.say("Bob's own.", asking, call("lookup", order_id="INTERNAL"), REFUND, "Refunded.")
    agent = shop.agent(toolbox.ask_user, refund=both)
    agent.run("Hello.", user="bob", thread="t")
    api = serve(agent, login=by_header)
    page = visit(api, "/", token=None, extra_http_headers={"x-customer": "ann"})
    say(page, "Refund me.")
    expect(page.locator(".markdown")).to_have_text("Which order?")
    say(page, "Order A.")
    expect(page.locator(".ask")).to_contain_text("To your card.")
    press(page, "Confirm")
    expect(page.locator(".notice")).to_have_text("This is waiting for a person to confirm it.")
    html = page.content()
    assert not page.locator(".ask, nav, #user").count()
    assert "INTERNAL" not in html and "lookup" not in html and "/inbox" not in html

    [item] = agent.pending()
    refused = page.request.post(f"/api/runs/{item.run_id}/approve", data={"call": item.id})
    assert refused.status == 403 and not shop.refunds
    agent.resume(item.run_id, approve=item)
    said = ["Refund me.", "Which order?", "Order A.", "Refunded."]
    expect(page.locator(".said, .answer")).to_have_text(said)

    for path in ("/chat?user=bob&thread=t", "/chat/all?user=bob"):
        page.goto(path)
        assert "Hello." not in page.content() and "Bob's" not in page.content()
    assert page.goto("/inbox").status == api.using(CHAT_TOKEN).get("/chat").status_code == 403


def test_markdown_is_rendered_and_loads_nothing(serve, visit, provider):
    provider.say(
        "|a|b|\n|-|-|\n|1|2|\n\n- one\n- two\n\n```\n<b>code</b>\n```\n"
        "![chart](https://example.com/p.png) <img src=x> [your bank](https://example.com/a)"
    )
    page = visit(serve(Agent(provider.model())), "/chat")
    say(page, "Show me.")
    answer = page.locator(".markdown")
    expect(answer.locator("td, li, pre")).to_have_text(["1", "2", "one", "two", "<b>code</b>"])
    expect(answer).to_contain_text("[chart] <img src=x>")
    expect(answer.locator("a")).to_have_attribute("data-host", "example.com")
    assert not answer.locator("img, b").count()


@pytest.mark.parametrize(
    "url",
    ["javascript:x", "JaVa&#x53;cript:x", "data:image/png;base64,AA", "/sign-out", "//example.com",
     "file:///a", "https://bank.example@example.com", "https:///a"],
)  # fmt: skip
def test_only_safe_links_are_links(url):
    assert "<a" not in render_markdown(f"[a]({url}) <{url}> [b]\n\n[b]: {url}")


def test_a_notice_stays_in_its_turn_and_an_answer_is_no_decision(serve, visit, shop, provider):
    provider.say(call("ask_user", question="Which?"), REFUND, "Soon.")
    agent = shop.agent(toolbox.ask_user, refund=GATED)
    for goal in ("Refund me.", "A.", "When?"):
        agent.run(goal, user="ann", thread="t")
    api = serve(agent, login=by_header)
    page = visit(api, "/chat?thread=t", token=None, extra_http_headers={"x-customer": "ann"})
    said = ["Refund me.", "Which?", "A.", "This is waiting", "When?", "Soon."]
    expect(page.locator(".said, .markdown, .notice")).to_contain_text(said)
    assert "ask_user" not in api.get("/inbox/decided").text


def test_a_sub_agents_question_stays_once_it_is_answered(serve, visit, provider):
    asking = call("ask_user", question="Which order?")
    provider.say(call("clerk", task="Find it."), asking, "INTERNAL", "It has shipped.")
    clerk = Agent(provider.model(), name="clerk", tools=[toolbox.ask_user])
    page = visit(serve(Agent(provider.model(), tools=[clerk])), "/chat")
    say(page, "Where is it?")
    expect(page.locator(".markdown")).to_have_text("Which order?")
    say(page, "Order A.")
    said = ["Where is it?", "Which order?", "Order A.", "It has shipped."]
    expect(page.locator(".said, .markdown")).to_have_text(said)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**注意：**请先付款", "<strong>注意：</strong>请先付款"),
        (
            "请看**“订单”**一栏，**共50%**的",
            "请看<strong>“订单”</strong>一栏，<strong>共50%</strong>的",
        ),
        ("**金额：**149", "<strong>金额：</strong>149"),
        ("`求**幂`，2**(3)**4", "<code>求**幂</code>，2**(3)**4"),
        ("手机138****5678，张**，李**", "手机138****5678，张**，李**"),
    ],
)
def test_bold_works_in_chinese_which_has_no_spaces(text, html):
    assert render_markdown(text) == f"<p>{html}</p>\n"


def test_text_typed_meanwhile_steers_the_run(serve, visit, provider):
    go = threading.Event()
    provider.say(held("To Paris", go, ", then."), "To Lyon, then.")
    agent = Agent(provider.model())
    page = visit(serve(agent), "/chat")
    say(page, "Book a train.")
    expect(page.locator(".draft")).to_have_text("To Paris")
    say(page, "No, Lyon.")
    expect(page.locator(".said")).to_have_text(["Book a train.", "No, Lyon."])
    page.keyboard.type("And a hot")
    go.set()
    said = ["Book a train.", "To Paris, then.", "No, Lyon.", "To Lyon, then."]
    expect(page.locator(".said, .markdown")).to_have_text(said)
    expect(page.get_by_label("Message")).to_have_value("And a hot")
    assert len(agent.runs()) == 1


def test_stop_keeps_what_had_streamed_and_a_failure_what_was_typed(serve, visit, provider):
    go = threading.Event()
    provider.say(held("Once upon", go, " a time."))
    agent = Agent(provider.model(price=(1000, 1000)), max_cost_cents=10_000)
    page = visit(api := serve(agent), "/chat")
    say(page, "Tell a story.")
    expect(page.locator(".draft")).to_have_text("Once upon")
    press(page, "■ Stop")
    expect(page.get_by_text("Stopped.")).to_be_visible()
    go.set()
    page.reload()
    expect(page.locator(".answer")).to_have_text("Once upon")

    # It is listed at what it is thought to have used, and not at what was reserved for it.
    cents = agent.result(agent.runs()[0].id).cost_cents
    assert 0 < cents < 100 and f">${cents / 100:.2f}"[:-1] in api.get("/").text

    page.route("**/api/runs", lambda route: route.abort())
    say(page, "Another.")
    expect(page.locator("#toast")).to_have_text("The server cannot be reached.")
    expect(page.get_by_label("Message")).to_have_value("Another.")


def test_earlier_chats_and_turns_are_reached(serve, visit, provider):
    provider.say(lambda _: "Fine.")
    agent = Agent(provider.model())
    for n in range(27):
        agent.run(f"Turn {n}", user="ann", thread="long")
    agent.run("Later", user="ann", thread="short")
    agent.run("Not hers", user="bob", thread="long")
    page = visit(serve(agent), "/chat?user=ann")
    press(page, "Earlier chats")
    expect(page.locator("li a")).to_have_text(["Later", "Turn 0"])
    press(page, "Turn 0")
    expect(page.locator(".said")).to_have_text([f"Turn {n}" for n in range(2, 27)])
    press(page, "Earlier messages")
    expect(page.locator(".said")).to_have_text(["Turn 0", "Turn 1"])


def test_the_user_that_is_shown_is_the_one_that_is_used(serve, visit, provider):
    provider.say(lambda _: "Fine.")
    agent = Agent(provider.model(), tools=[tool(lambda: 1, name="one")])
    agent.run("I am Ann.", user="ann", thread="t")
    page = visit(serve(agent), "/chat?user=ann&thread=t")
    page.get_by_label("User").fill("bob")
    expect(page.get_by_text("I am Ann.")).to_be_hidden()
    say(page, "Who am I?")
    expect(page.locator(".said, .answer")).to_have_text(["Who am I?", "Fine."])
    assert until(agent.runs)[0].user == "bob" and "Ann" not in str(provider.requests[-1])
