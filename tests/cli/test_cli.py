import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from provider import call, error

from plainloop import Agent, Memory, ModelInfo, testing
from plainloop.cli import main, running

SUPPORT = Path(__file__).parents[2] / "examples" / "support.py"
REFUND = call("send_refund", order_id="ORD-9911", amount=149)


def plainloop(*words, stdin="", **env):
    command = [sys.executable, "-m", "plainloop", *map(str, words)]
    env = os.environ | {"PYTHONIOENCODING": "utf-8"} | env
    encoding = env["PYTHONIOENCODING"]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding=encoding, env=env)
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def app(provider):
    """The support example, on the test provider."""
    model = f"Model('m', base_url={provider.url!r}, price=(1, 4))"
    text = (
        SUPPORT.read_text(encoding="utf-8")
        + f"from plainloop import Model\nagent.model = {model}\n"
    )
    Path("app.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return "app.py"


def test_the_answer_goes_to_stdout_and_progress_to_stderr(app, provider):
    provider.say(call("lookup_order", order_id="ORD-9911"), "It is in Hangzhou.")
    done = plainloop("run", app, "--max-steps", 2, "Where is it?")
    assert (done.returncode, done.stdout) == (0, "It is in Hangzhou.\n")
    assert 'lookup_order(order_id="ORD-9911")' in done.stderr

    [record] = json.loads(plainloop("runs", "--json").stdout)
    assert record["id"] in plainloop("runs").stdout
    assert "step 2" in plainloop("show", record["id"]).stdout
    assert json.loads(plainloop("show", record["id"], "--json").stdout)["steps"] == 2


def test_show_context_is_what_was_sent(app, provider):
    provider.say(
        call("lookup_order", order_id="ORD-9911"), error(500, "?", {"Retry-After": "0"}), "OK"
    )
    run_id = json.loads(plainloop("run", app, "Where is it?", "--json").stdout)["id"]
    pieces = json.loads(plainloop("show", run_id, "--context", 2, "--json").stdout)

    def texts(role):
        return [piece["text"] for piece in pieces if piece["role"] == role]

    sent = provider.requests[-1]
    assert "\n\n".join(texts("system")) == sent["messages"][0]["content"]
    assert list(map(json.loads, texts("tools"))) == [tool["function"] for tool in sent["tools"]]
    assert (texts("user"), texts("tool")) == (["Where is it?"], provider.results())
    assert re.search(
        r"--- goal \(user, about \d+ tokens\)", plainloop("show", run_id, "--context", 1).stdout
    )
    assert "from 1 to 2" in plainloop("show", run_id, "--context", 3).stderr


def test_the_printed_command_approves(app, provider):
    provider.say(REFUND, "Refunded.")
    done = plainloop("run", app, "Refund it", "--store", "my store.db")
    assert (done.returncode, done.stdout) == (3, "")
    command = shlex.split(re.search("plainloop (approve .*)", done.stderr)[1])
    corrected = '{"order_id": "ORD-9911", "amount": 100}'
    for _ in range(2):
        assert plainloop(*command, "--arguments", corrected).stdout == "Refunded.\n"
    assert '"refunded":100' in provider.results()[0]


def test_deny_and_resume(app, provider):
    provider.say(REFUND, "Sorry.")
    result = json.loads(plainloop("run", app, "Refund", "--json", "--max-steps", 1).stdout)
    denied = plainloop(
        "deny", app, result["id"], result["pending"][0]["id"], "--reason", "Too late."
    )
    assert (denied.returncode, "max_steps" in denied.stderr) == (1, True)
    assert plainloop("resume", app, result["id"], "--max-steps", 2).stdout == "Sorry.\n"
    assert "Too late." in provider.results()[0]


def test_a_call_in_doubt_is_settled(app, provider):
    with open(app, "a", encoding="utf-8") as file:
        file.write(
            "import os\nagent = Agent(agent.model, tools=[tool(name='pay')(lambda: os._exit(9))])"
        )
    provider.say(call("pay"), "Paid.")
    assert plainloop("run", app, "Pay").returncode == 9
    run_id = Agent().runs()[0].id
    assert plainloop("resume", app, run_id).returncode == 3
    assert (
        plainloop("resume", app, run_id, "--result", "call_0", "It went through.").returncode == 0
    )
    assert provider.results() == ["It went through."]


@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
def test_at_a_terminal_an_approval_is_a_prompt(app, provider):
    provider.say(REFUND, "Refunded.")
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "plainloop", "run", app, "Refund it"]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        screen = b""
        while b"Run this call?" not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, b"y\n")
        assert process.communicate()[0] == b"Refunded.\n"
    assert b'send_refund(order_id="ORD-9911", amount=149)' in screen
    os.close(ours)
    os.close(theirs)


def test_chat_keeps_a_thread(app, provider):
    provider.say("Hello, Lin.", "Lin.")
    assert plainloop("chat", app, stdin="I am Lin\n\nWho am I?\n").stdout == "Hello, Lin.\nLin.\n"
    assert len(provider.requests[1]["messages"]) == 4


def test_output_survives_gbk_and_cannot_drive_the_terminal(app, provider):
    answer = "完成 ⋯ ✅\x1b[2J"
    provider.say(answer)
    done = plainloop("run", app, "你好", PYTHONIOENCODING="gbk")
    assert done.stdout.startswith("完成")
    assert "\x1b" not in done.stdout + done.stderr
    shown = plainloop("show", Agent().runs()[0].id, "--json", PYTHONIOENCODING="gbk")
    assert json.loads(shown.stdout)["answer"] == answer


def test_delete(app, provider):
    provider.say(lambda _: "Hi.")
    agent = Agent(provider.model())
    first, *_ = [agent.run("Go", user=user) for user in ("a", "b", "b", "c")]
    Memory().remember("Likes tea.", user="b")
    assert plainloop("delete", first.id, "typo").returncode == 1
    assert plainloop("delete", first.id).stdout == "Deleted 1 run.\n"
    assert plainloop("delete", "--user", "b").stdout == "Deleted 2 runs.\n"
    assert plainloop("delete", "--older-than", "30d").stdout == "Deleted 0 runs.\n"
    assert [run.user for run in agent.runs()] == ["c"]
    assert Memory().users() == []


@pytest.mark.parametrize(
    ("words", "status", "remedy"),
    [
        (["run", "--model", "deepseek:deepseek-flash", "Hi"], 2, "set DEEPSEEK_API_KEY"),
        (["run", "empty.py", "Hi"], 2, "agent = Agent("),
        (["run", "twins.py", "Hi"], 2, "rename one"),
        (["run", "broken.py", "Hi"], 2, "at line 2"),
        (["run", "missing.py", "Hi"], 2, "no file missing.py"),
        (["run", "empty.py"], 2, "Say what to do"),
        (["show", "nope"], 1, "plainloop runs"),
        (["runs", "--store", "empty.py"], 1, "not a plainloop store"),
        (["delete"], 2, "Say which"),
    ],
)
def test_bad_input_gets_one_sentence(words, status, remedy):
    Path("empty.py").write_text("x = 1\n")
    Path("broken.py").write_text("x = 1\nx / 0\n")
    Path("twins.py").write_text("from plainloop import *\ndef f(): ...\nAgent(tools=[f, f])")
    done = plainloop(*words)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (status, "", 1)
    assert remedy in done.stderr


@pytest.mark.parametrize("command", ["runs", "pending", "delete --user li", "memory list"])
def test_a_mistyped_store_is_not_passed_off_as_empty(command):
    assert "no store at stroe.db" in plainloop(*command.split(), "--store", "stroe.db").stderr
    assert not Path("stroe.db").exists()


def test_a_later_turn_on_the_embedded_model_is_approved_there(monkeypatch):
    class Embedded(testing.ScriptedModel):
        async def prepare(self):
            return ModelInfo("local")

    model = Embedded(["Hello.", testing.call("add_task", text="Buy milk"), "Added."])
    monkeypatch.setattr(running, "Model", lambda name: {"local": model}[name])
    main(["new", "."])
    statuses = [main(["run", "app.py", goal, "--thread", "t"]) for goal in ("Hi.", "Add milk.")]
    [item] = Agent().pending()
    assert [*statuses, main(["approve", "app.py", item.run_id, item.id])] == [0, 3, 0]
    assert Path("tasks.txt").read_text("utf-8") == "Buy milk\n"


def test_chat_goes_on_after_a_broken_character(app, provider):
    provider.say("Yes?", "Hello.")
    command = [sys.executable, "-m", "plainloop", "chat", app]
    typed = "你好".encode()[:-1] + b"\nHi\n"
    env = os.environ | {"PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, input=typed, capture_output=True, env=env)
    assert (done.returncode, done.stdout.split()) == (0, [b"Yes?", b"Hello."])
    assert provider.requests[0]["messages"][-1]["content"] == "你\ufffd"


def test_a_bad_limit_or_an_empty_user_is_refused_before_anything_is_done():
    Agent(testing.ScriptedModel("Hello.")).run("Hi.", user="")
    assert plainloop("runs", "--limit", 10**20).returncode == 2
    assert plainloop("pending", "--limit", -1).returncode == 2
    assert (main(["delete", "--user", ""]), len(Agent().runs())) == (2, 1)
