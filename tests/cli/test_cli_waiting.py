"""The commands for what waits, and what a person at a terminal is asked."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from provider import call
from served import until

from plainloop import Agent
from plainloop._util.aio import block_on
from plainloop.cli import main

APP = '''
import pathlib, time
from plainloop import *

@tool(requires_approval=lambda *_: Approval("user", "staff", why="Over 100."))
def refund(amount: int):
    """Refund."""

def export() -> Wait:
    """Export."""
    return Wait("job")

@tool(read_only=True)
def slow():
    """Take a while."""
    print("working", flush=True)
    while not pathlib.Path("go").exists():
        time.sleep(0.02)

agent = Agent(Model("m", base_url={url!r}), tools=[refund, export, slow, toolbox.ask_user])
'''
needs_a_terminal = pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")


@pytest.fixture(autouse=True)
def app(provider):
    source = APP.format(url=provider.url)
    Path("waiting.py").write_text(f"from plainloop import toolbox\n{source}", "utf-8")
    yield
    sys.modules.pop("waiting", None)


@pytest.fixture
def plainloop(capsys):
    def run(*words, status=0):
        sys.modules.pop("waiting", None)
        assert main(words) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


@contextlib.contextmanager
def terminal(*words):
    ours, theirs = os.openpty()

    def after(expected, typed):
        screen = b""
        while expected.encode() not in screen:
            screen += os.read(ours, 1)
        os.write(ours, typed.encode())

    command = [sys.executable, "-m", "plainloop", *words]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        try:
            yield process, after
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_run_waits_hears_a_message_and_gets_its_delivery(plainloop, provider):
    provider.say(call("export"), "Exported.")
    start = "run", "waiting.py", "Export.", "--key", "evt_1", "--metadata", '{"ticket": 7}'
    run = plainloop(*start, "--json", status=3)
    assert plainloop(*start, "--json", status=3)["id"] == run["id"]
    assert plainloop("send", "waiting.py", run["id"], "As CSV.") == "Sent.\n"

    [item] = plainloop("pending", "--kind", "event", "--metadata", '{"ticket": 7}', "--json")
    assert item["run_id"] == run["id"]
    assert "export()\n  It waits for job.\n  Said since: As CSV." in plainloop("pending")
    assert plainloop("pending", "--approver", "user") == "Nothing is waiting.\n"
    assert plainloop("runs", "--metadata", '{"ticket": 8}', "--json") == []
    assert plainloop("delete", "--older-than", "0m", "--json") == {"deleted": 0, "kept": 1}
    assert "Kept 1 run still open" in plainloop("delete", "--older-than", "0m")

    plainloop("deliver", "waiting.py", "job", '{"rows": ', status=2)
    assert "kept" in plainloop("deliver", "waiting.py", "another", "1")
    assert plainloop("deliver", "waiting.py", "job", '{"rows": 2}') == "Exported.\n"
    assert provider.results() == ['{"rows":2}']
    assert provider.requests[-1]["messages"][-1]["content"] == "As CSV."
    assert plainloop("send", "waiting.py", run["id"], "x", "--json", status=1) == {
        "accepted": False
    }


@needs_a_terminal
def test_a_question_and_both_approvals_are_prompts(provider):
    provider.say(call("ask_user", question="How much?"), call("refund", amount=149), "Refunded.")
    with terminal("run", "waiting.py", "Refund.") as (process, after):
        after("Your answer", "149\n")
        after("Do you confirm", "y\n")
        after("Run this call?", "y\n")
        assert process.communicate()[0] == b"Refunded.\n"
    assert provider.results()[0] == "149"


@needs_a_terminal
def test_typing_in_a_chat_steers_the_run_and_answers_its_question(provider):
    provider.say(call("slow"), call("ask_user", question="Which?"), "Done.")
    with terminal("chat", "waiting.py") as (process, after), Agent() as reader:
        after("> ", "Work.\n")
        after("working", "Skip the tests.\n")
        until(lambda: block_on(reader.journal.mail(reader.runs()[0].id)))
        Path("go").touch()
        assert process.stdout.readline() == b"Which?\n"
        after("\n> ", "The red one.\n")
        assert process.stdout.readline() == b"Done.\n"
        after("Done.\r\n> ", "")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert provider.requests[1]["messages"][-1]["content"] == "Skip the tests."
    assert provider.results()[-1] == "The red one."
