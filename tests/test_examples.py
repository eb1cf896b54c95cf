"""Every example, with its real tools and a scripted provider."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from provider import call, prompt_tokens

from plainloop import toolbox

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(provider, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def load(file, name="agent", **model):
        return runpy.run_path(str(EXAMPLES / file))[name].replace(model=provider.model(**model))

    return load


def test_support(example, provider):
    agent, refund = example("support.py"), call("send_refund", order_id="ORD-9911", amount=149)
    for expected in ('"refunded":149', "cannot be refunded"):
        provider.say(call("lookup_order", order_id="ORD-9911"), refund, "Done.")
        result = agent.run("Refund ORD-9911")
        agent.resume(result.id, approve=result.pending)
        assert '"paid":true' in provider.results()[0]
        assert expected in provider.results()[1]


@pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")
def test_the_analyst_follows_its_skill_to_a_figure_and_a_chart(example, provider):
    skill = (EXAMPLES / "analyst/skills/sales-report/SKILL.md").read_text(encoding="utf-8")
    add_up = next(part for part in skill.split("`") if part.startswith("awk"))
    provider.say(
        call("load_skill", name="sales-report"),
        call("inspect", command=add_up),
        call("shell", command=f"{add_up} | python3 chart.py chart.png"),
        call("read_file", path="chart.png"),
        "East sold most.",
    )
    agent = example("analyst.py")
    waiting = agent.run("Which region sold most? Chart it.")
    assert "East 3110\nNorth 2110\nSouth 1170" in provider.results()[1]
    assert agent.resume(waiting.id, approve=waiting.pending).answer == "East sold most."
    assert "data:image/png;base64," in json.dumps(provider.requests[-1])


def test_weather_writes_its_memo_once_and_keeps_the_city(example, provider):
    memo = call("add_memo", text="北京今天适合跑步")
    provider.say(
        [call("save_city", city="北京"), call("get_weather", city="北京")], memo, memo, "好"
    )
    example("weather_memo.py", "sample").run("北京今天适合跑步吗？如果适合，帮我记到备忘录里。")
    assert Path("memo.md").read_text(encoding="utf-8").count("适合跑步") == 1

    provider.say(call("preferred_city"), "北京")
    example("weather_memo.py").run("今天天气怎么样？")
    assert provider.results() == ["Preferred city: 北京"]


def test_weather_says_when_there_is_no_network(example, provider):
    build = runpy.run_path(str(EXAMPLES / "weather_memo.py"))["build"]
    agent = build(toolbox.weather(geocoding_url="http://127.0.0.1:9")).replace(
        model=provider.model()
    )
    provider.say(call("get_weather", city="北京"), "连不上天气服务。")
    agent.run("北京天气")
    assert "no network" in provider.results()[0]


def test_parcel(example, provider):
    provider.say([call("track_parcel", number=n) for n in ("sf1234567890", "YT0")], "好")
    example("parcel.py").run("查快递")
    assert "Hangzhou" in provider.results()[0]
    assert provider.results()[1] == "The tracking number YT0 is unknown."


def test_five_thousand_commits_fit_a_small_window(example, provider):
    commit = "commit refs/heads/main\ncommitter Dev{} <d@example.com> now\ndata <<E\n修复 {}\nE\n"
    history = "".join(commit.format(n % 9, n) for n in range(5000))
    subprocess.run(["git", "init", "-q", "-b", "main"], check=True)
    subprocess.run(
        ["git", "fast-import", "--quiet", "--date-format=now"], input=history.encode(), check=True
    )

    provider.say(call("git_log"), "A busy week.")
    result = example("weekly_report.py", context_window=2000).run("Report")
    assert len(result.actions[0].result) == json.loads(provider.results()[0])["commits"] == 5000
    assert prompt_tokens(provider.requests[1]) < 1000


def test_customer_service(example, provider):
    flow, start = (
        example("customer_service.py", "flow"),
        ['{"next":"order"}', '{"order_id":"ORD-9911"}'],
    )
    provider.say(*start, '{"next":"logistics"}', "It is in Hangzhou.")
    assert flow.run("Where is ORD-9911?").outcome == "done"
    assert provider.results()[-1] == "ORD-9911 is shipped: Hangzhou sorting centre."

    provider.say(*start, '{"next":"after_sales"}', '{"order_id":"ORD-9911","amount":149}', "Done.")
    result = flow.run("Refund ORD-9911")
    result = flow.resume(result.id, approve=result.pending)
    assert [action.name for action in result.actions] == [
        "lookup_order",
        "after_sales",
        "send_refund",
    ]

    provider.say(*start, '{"next":"after_sales"}', "It was refunded already.")
    assert flow.run("Refund ORD-9911").answer == "It was refunded already."


def test_hiring(example, provider):
    provider.say(call("parse_resume", task="lin"), call("read_resume", candidate="lin"), "Python.")
    provider.say(
        call("match_job", task="Python; backend"), call("read_job", job="backend"), "No k8s."
    )
    provider.say(call("write_questions", task="No k8s."), "1. Why?", "Ask why.")
    result = example("hiring.py").run("Prepare")
    assert (result.steps, [action.ok for action in result.actions]) == (9, [True, True])


def test_the_operator_needs_approval_after_the_researcher(example, provider):
    Path("inbox").mkdir()
    Path("inbox/mail.txt").write_text("Due on Friday.")
    provider.say(
        call("researcher", task="Deadline?"), call("read_file", path="mail.txt"), "Friday."
    )
    provider.say(call("add_memo", text="Friday"))
    assert example("researcher_operator.py").run("Go").pending[0].name == "add_memo"
    assert "write_file" not in str(provider.requests[1]["tools"])


def test_from_scratch(provider):
    provider.say(call("remember", fact="用户对花生过敏"), call("nope"), call("lookup_order", "{"))
    provider.say(call("send_refund", order_id="ORD-9911", amount=149), "Refunded.")
    provider.say(*(call("lookup_order", order_id="ORD-9911") for _ in range(6)))
    provider.check = lambda request: None  # it sends repeated ids and broken JSON back
    command = [
        sys.executable,
        "-I",
        "-X",
        "utf8",
        EXAMPLES / "from_scratch.py",
        "Refund",
        "花生过敏吗",
    ]
    env = os.environ | {"BASE_URL": provider.url, "NO_PROXY": "127.0.0.1"}
    output = subprocess.check_output(command, input="y\n", encoding="utf-8", env=env)

    assert "Refunded.\nA person must take over: it used all 6 steps." in output
    assert "用户对花生过敏" in provider.requests[5]["messages"][1]["content"]
    assert '"refunded": 149' in provider.results()[0]


def test_a_new_project_works_as_it_is():
    new = [sys.executable, "-m", "plainloop", "new", "todo"]
    subprocess.run(new, check=True)
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="todo", check=True)
    subprocess.run(
        [*new[:3], "check", "app.py", "--model", "qwen:qwen3.7-plus"], cwd="todo", check=True
    )
    Path("todo/app.py").write_text("mine")
    assert subprocess.run(new).returncode == 2
    assert Path("todo/app.py").read_text() == "mine"


@pytest.mark.parametrize("cases", sorted(EXAMPLES.glob("*.cases.*")), ids=lambda path: path.name)
def test_each_example_passes_the_shipping_check(cases):
    app = EXAMPLES / f"{cases.name.partition('.')[0]}.py"
    command = [sys.executable, "-m", "plainloop", "check", app, "--model", "qwen:qwen3.7-plus"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
