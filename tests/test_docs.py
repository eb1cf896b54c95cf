"""The manual is true: its code runs, its quotations are exact, and its links lead somewhere."""

import ast
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from provider import call
from starlette.testclient import TestClient

from plainloop import Model
from plainloop.cli import main
from plainloop.models.providers import PROVIDERS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def blocks(path, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read(path), re.DOTALL)


def clerk(request):
    """Does what a sensible model would, for the goals in the manual."""
    if "tools" not in request:
        return json.dumps({"facts": [{"text": "No delivery on Mondays.", "key": "delivery"}]})
    goal = [m["content"] for m in request["messages"] if m["role"] == "user"][-1]
    last = request["messages"][-1]["content"]
    if goal == "I want my money back.":
        refund = call("send_refund", order_id="ORD-2040", amount=60)
        return {goal: call("ask_user", question="Which order is it?"), "ORD-2040": refund}.get(
            last, "Refunded."
        )
    if "I want my money back." in str(request):
        return "Soon."
    steps = [call("lookup_order", order_id="ORD-9911")] if "ORD-9911" in goal else []
    if re.search("Refund|退款", goal):
        steps.append(call("send_refund", order_id="ORD-9911", amount=149))
    return [*steps, "All done."][sum(m["role"] == "tool" for m in request["messages"])]


@pytest.fixture
def stand_in(provider, monkeypatch):
    """The manual's models keep their names, quirks and prices, and answer from loopback."""
    provider.say(clerk)
    for name in ("deepseek", "qwen"):
        monkeypatch.setitem(PROVIDERS, name, PROVIDERS[name]._replace(base_url=provider.url))
    hosted = {"local": "deepseek:deepseek-flash"}
    monkeypatch.setattr("plainloop.agent.Model", lambda name: Model(hosted.get(name, name)))
    monkeypatch.setenv("PLAINLOOP_TOKEN", "a-token-that-is-long-enough")


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("plainloop")]


@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md", "docs/tutorial.md"])
def test_the_code_runs(page, stand_in, capsys):
    scope = {}
    for block in blocks(page):
        exec(block, scope)
    printed = capsys.readouterr().out
    assert 'send_refund(order_id="ORD-9911", amount=149)' in printed
    assert "All done." in printed


def test_the_tutorials_commands_run(stand_in, monkeypatch):
    def belongs_in_app(node):
        names = [ast.unparse(target) for target in getattr(node, "targets", ())]
        is_definition = isinstance(node, ast.ImportFrom | ast.FunctionDef)
        return is_definition or names in (["ORDERS"], ["memory"], ["agent"])

    def visit(app, listener):
        with TestClient(app) as client:
            pages.append(client.get("/inbox?token=a-token-that-is-long-enough").text)

    page, pages = "docs/tutorial.md", []
    kept = filter(belongs_in_app, ast.parse("".join(blocks(page))).body)
    Path("app.py").write_text("\n".join(map(ast.unparse, kept)), "utf-8")
    Path("app.cases.yaml").write_text("".join(blocks(page, "yaml")), "utf-8")
    monkeypatch.setattr("plainloop.web.server.serve", visit)
    free_port = {"serve": ["--port", "0"]}
    statuses = {words[0]: main(words + free_port.get(words[0], [])) for words in commands(page)}
    assert statuses == {"eval": 0, "check": 0, "run": 3, "serve": 0}  # nobody is at the terminal
    assert "send_refund" in pages[0]


@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md"])
def test_the_readmes_command_runs(page, stand_in, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setenv("PLAINLOOP_MODEL", "qwen:qwen3.7-plus")
    assert list(map(main, commands(page))) == [0]
    assert capsys.readouterr().out == "All done.\n"


@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md"])
def test_the_shell_lines_are_those_that_ci_runs_through_make(page):
    text, makefile = "".join(blocks(page, "sh")), read("Makefile")
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert [f"\n{target}:" in makefile for target in re.findall(r"make (\w+)", text)] == [True] * 2
    assert set(re.findall(r'"\.\[(\w+)\]"', text)) == {"local", "dev"} <= extras.keys()
    assert re.search("plainloop run .*", text)[0] in makefile.replace(" --model local", "")
    assert len(blocks(page)[0].splitlines()) <= 20


def test_the_walk_through_quotes_the_real_loop():
    source = read("src/plainloop/loop.py")
    assert [block for block in blocks("docs/loop.md") if block not in source] == []


def test_each_guarantee_names_a_real_test():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", read("docs/guarantees.md"))
    assert len(named) > 20
    assert [name for file, name in named if name not in read(f"tests/{file}")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
