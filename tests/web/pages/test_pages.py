"""What holds for every page: text stays text, both languages, signing in, and read-only mode."""

import json
import re
import typing
from pathlib import Path

from browsing import GATED, REFUND, expect, press
from provider import Say, call
from served import TOKEN, command

import plainloop.web
from plainloop import Agent, Memory, tool
from plainloop.cli import main
from plainloop.errors import Reason
from plainloop.events import Cause
from plainloop.runs.trace import TERMINAL

WEB = Path(plainloop.web.__file__).parent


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
    agent = Agent(provider.model(), name=text[:60], tools=[echo, gated])
    memory = Memory()
    memory.remember(text, user=(user := text[:50]), key=text, source=text)
    run = agent.run(text, user=user, thread="t")
    agent = Agent(name=agent.name, tools=[echo, gated], memory=memory)
    page = visit(serve(agent), viewport={"width": 360, "height": 700})
    paths = "/ /inbox /memory?user= /chat?thread=t&user= /chat/all?user="
    for path in (*paths.split(), f"/runs/{run.id}"):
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
    chinese = json.loads((WEB / "zh.json").read_text("utf-8"))
    source = "".join(file.read_text("utf-8") for file in WEB.glob("templates/*"))
    used = {text for _, text in re.findall(r"""\b_\((["'])(.+?)\1\)""", source)}
    assert used == chinese.keys()
    for english, translated in chinese.items():
        blanks = [sorted(re.findall(r"%[sd]|{\d}", each)) for each in (english, translated)]
        assert blanks[0] == blanks[1], english


def test_every_code_has_its_words():
    words = (WEB / "templates" / "words.html").read_text("utf-8")
    causes = typing.get_args(typing.get_type_hints(Cause)["kind"])
    codes = [*causes, *typing.get_args(Reason), *TERMINAL]
    assert [code for code in codes if f'"{code}": ' not in words] == []


def test_reasons_labels_and_errors_are_in_chinese(serve, visit, shop, provider):
    provider.say(call("lookup", order_id="A"), REFUND)
    agent = shop.agent(approve_writes=True)
    run = agent.run("退款")
    page = visit(serve(agent), f"/runs/{run.id}", locale="zh-CN")
    expect(page.locator(".ask")).to_contain_text("所有会造成更改的操作都需要批准。")
    press(page, "修改")
    page.get_by_label("amount").fill("40.5")
    press(page, "按修改后的内容批准")
    expect(page.locator(".problem")).to_have_text("请填写整数，不要带小数。")
    press(page, "第 2 步")
    labels = ["指令: 角色", "工具: lookup", "任务", "模型", "结果: call_0"]
    expect(page.locator(".pieces .kind")).to_contain_text(labels)
    page.goto("/runs/none")
    expect(page.locator("h1")).to_have_text("找不到该页面、运行或事项。")


def test_signing_in_leads_back_to_the_address_and_out_again(serve, visit, provider):
    provider.say("Hello, Ann.")
    (agent := Agent(provider.model())).run("Hello.", user="ann", thread="t")
    page = visit(api := serve(agent), "/chat?user=ann&thread=t", token="mistyped")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    assert "mistyped" not in page.url
    for token in ("again-wrong", TOKEN):
        expect(page.get_by_role("alert")).to_be_visible()
        page.get_by_label("Token").fill(token)
        press(page, "Open")
        assert token not in page.url
    expect(page.locator(".answer")).to_have_text("Hello, Ann.")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.goto("/inbox").status == 401

    stranger = api.using(None)
    for elsewhere in ("//example.com", "/\\example.com", "https://example.com"):
        signed_in = stranger.post("/sign-in", params={"next": elsewhere}, data={"token": TOKEN})
        assert signed_in.headers["location"] == "/"
    assert stranger.post("/sign-out", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_ui_refuses_a_mistyped_store(capsys):
    assert main(["ui", "--store", "stroe.db", "--port", "0"]) == 2
    assert "no store at stroe.db" in capsys.readouterr().err and not Path("stroe.db").exists()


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
