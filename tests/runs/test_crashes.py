"""Real processes, killed at every point and racing one another."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import crashing_app
import crashing_talk
import processes
import pytest
from brain import until
from provider import call

from plainloop import Agent, RunBusy, StoreError, tool
from plainloop.events import Asked, CallFinished

posix = pytest.mark.skipif(os.name == "nt", reason="it uses POSIX signals, limits or fork")
PRELUDE = "import os, sys, time; from plainloop import Agent, Model, StoreError, tool\n"


def start(script, provider, **options):
    model = f"model = Model('m', base_url={provider.url!r}, price=(1, 4))\n"
    command = [sys.executable, "-c", PRELUDE + model + script]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def effects():
    file = Path("effects.txt")
    return file.read_text(encoding="utf-8").splitlines() if file.exists() else []


def script(request):
    results = sum(message["role"] == "tool" for message in request["messages"])
    if request["tools"][0]["function"]["name"] == "notify":
        return "Notified." if results else call("notify")
    return {
        0: [call("look", at="a"), call("look", at="b")],
        2: [call("reserve"), call("refund")],
        4: call("clerk", task="Tell the customer"),
        5: "All done.",
    }[results]


@pytest.mark.parametrize("lane", range(4))
def test_a_kill_at_any_point_loses_nothing_and_repeats_nothing(
    provider, tmp_path, monkeypatch, lane
):
    provider.say(script)
    doubts = 0
    for point in itertools.count(lane + 1, 4):
        (tmp_path / str(point)).mkdir()
        monkeypatch.chdir(tmp_path / str(point))
        command = [sys.executable, crashing_app.__file__, provider.url]
        done = subprocess.run(
            command, env=os.environ | {"KILL_AT": str(point)}, capture_output=True
        )
        assert not done.stderr
        if done.returncode == 0:
            break
        with crashing_app.build(provider.url) as agent:
            if not (runs := agent.runs()):
                assert effects() == []
                continue
            recorded, before = agent.events(runs[0].id), Counter(effects())
            result = agent.resume(runs[0].id)
            while result.outcome == "pending":
                [pending] = result.pending
                happened = pending.name in effects()  # as a person would check
                assert pending.kind == "in_doubt" or not happened
                doubts += pending.kind == "in_doubt"
                decision = (
                    {"results": {pending: pending.name}} if happened else {"approve": pending}
                )
                result = agent.resume(result.id, **decision)
            assert agent.events(result.id)[: len(recorded)] == recorded

        assert (result.answer, result.steps) == ("All done.", 6)
        assert [a.result for a in result.actions] == [
            "look a",
            "look b",
            "reserved",
            "refund",
            "notify",
        ]
        counts = Counter(effects())
        assert (counts["refund"], counts["notify"], len(counts)) == (1, 1, 5)  # one key for reserve
        for event in recorded:
            assert not isinstance(event, CallFinished) or counts[event.text] == before[event.text]
    assert point > 40
    assert doubts


def test_a_kill_at_any_point_of_a_conversation_loses_no_message_delivery_or_notification(
    tmp_path, monkeypatch
):
    for module, name, value in crashing_talk.HASTE:
        monkeypatch.setattr(module, name, value)
    for point in itertools.count(1):
        (tmp_path / str(point)).mkdir()
        monkeypatch.chdir(tmp_path / str(point))
        process = processes.start(crashing_talk.talk_until_killed, point)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode != 1, "it failed by itself"

        with crashing_talk.build() as agent:
            result = crashing_talk.talk(agent)  # every client simply tries again
            events = agent.events(result.id)
            assert (result.answer, agent.pending()) == ("All done.", [])
            assert [run.goal for run in agent.runs()] == ["Order A.", "How long?", "Go."]
            assert [action.result for action in result.actions] == ["a file", "Order A.", "refund"]

            def is_everyone_told(events=events, run_id=result.id):
                agent.resume(run_id)
                items = [event for event in events if isinstance(event, Asked)]
                return {f"told of {item.id}" for item in items} <= set(effects())

            until(is_everyone_told)
        counts = Counter(effects())
        heard = [message["content"] for message in result.messages].count("Thanks.")
        assert counts["accepted"] <= heard <= counts["sending"]
        assert counts["refund"] == 1
        assert len([line for line in counts if line.startswith("export")]) == 1  # under one key
    assert point > 60


def test_a_live_process_keeps_its_run_and_a_dead_one_does_not(provider):
    provider.say(call("pay"))
    pay = "pay = tool(name='pay')(lambda: (print(flush=True), time.sleep(600)))\n"
    with start(pay + "Agent(model, tools=[pay]).run('Go')", provider) as process:
        process.stdout.readline()
        agent = Agent(provider.model())
        run_id = agent.runs()[0].id
        with pytest.raises(RunBusy):
            agent.resume(run_id)
        with pytest.raises(RunBusy):
            agent.delete(id=run_id)
        process.kill()
    assert agent.resume(run_id).pending[0].kind == "in_doubt"


def test_a_run_that_keeps_killing_its_process_escalates(provider):
    provider.say(call("boom"))
    agent = "agent = Agent(model, tools=[tool(name='boom', read_only=True)(lambda: os._exit(9))])\n"
    go_on = "print(agent.resume(agent.runs()[0].id).reason if agent.runs() else agent.run('Go'))"
    outputs = [start(agent + go_on, provider).communicate()[0] for _ in range(5)]
    assert outputs == ["", "", "", "", "crashing\n"]


def test_processes_that_approve_at_once_pay_once(provider):
    provider.say(call("pay"), "Done.")
    app = (
        "pay = tool(name='pay')(lambda: open('effects.txt', 'a').write('paid\\n'))\n"
        "agent = Agent(model, tools=[pay], approve_writes=True)\n"
    )
    start(app + "agent.run('Go')", provider).communicate()
    approve = "result = agent.result(agent.runs()[0].id); print(flush=True); input()\n"
    approve += "agent.resume(result.id, approve=result.pending)"
    race([start(app + approve, provider, stdin=subprocess.PIPE) for _ in range(4)])
    assert (effects(), Agent().runs()[0].outcome) == (["paid"], "done")


def race(processes):
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.communicate()[1] for process in processes]


def test_processes_that_open_a_new_store_at_once_all_succeed(provider):
    provider.say(lambda _: "Hi.")
    work = "Agent(model, store=':memory:').run('Warm up'); print(flush=True); input()\n"
    work += "for _ in range(10): Agent(model).run('Go', thread='shared')"
    assert race([start(work, provider, stdin=subprocess.PIPE) for _ in range(8)]) == [""] * 8
    assert sorted(run.turn for run in Agent().runs(outcome="done")) == list(range(80))


@posix
def test_ctrl_c_leaves_a_run_that_resumes(provider):
    provider.say(call("wait"), "Done.")
    wait = (
        "wait = tool(name='wait', read_only=True)(lambda: (print(flush=True), time.sleep(600)))\n"
    )
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with start(handler + wait + "Agent(model, tools=[wait]).run('Go')", provider) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
    [record] = Agent().runs(reason="cancelled")
    assert Agent(provider.model()).resume(record.id).answer == "Done."


@posix
def test_no_effect_starts_when_the_disk_is_full(provider):
    provider.say(call("fill"), call("pay"))
    script = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "def full(event):\n"
        "    if type(event).__name__ == 'Requested' and event.seq > 5:\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))\n"
        "tools = [tool(name='fill')(lambda: 0), tool(name='pay')(lambda: print('paid'))]\n"
        "try: Agent(model, tools=tools, on_event=full).run('Go')\n"
        "except StoreError as error: print(error)"
    )
    output = start(script, provider).communicate()[0]
    assert "disk has room" in output
    assert "paid" not in output


@posix
def test_a_forked_child_can_use_its_parents_agent(provider):
    provider.say(lambda _: "Hi.")
    script = (
        "agent = Agent(model); agent.run('Parent')\n"
        "if not (child := os.fork()): agent.run('Child'); sys.exit()\n"
        "os.waitpid(child, 0); agent.run('Parent')"
    )
    start(script, provider).communicate(timeout=60)
    assert [run.goal for run in Agent().runs(outcome="done")] == ["Parent", "Child", "Parent"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the run stops with a StoreError")
def test_a_tool_that_reads_the_stores_files_costs_no_commit_and_no_claim(provider):
    provider.say(call("grep"), call("pay"))
    script = (
        "import pathlib\n"
        "def grep():\n"
        "    for path in pathlib.Path().rglob('*'): path.is_file() and path.read_bytes()\n"
        "    print(flush=True); input()\n"
        "Agent(model, tools=[grep, tool(name='pay')(lambda: os._exit(9))]).run('Go')"
    )
    with start(script, provider, stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        with Agent(provider.model()) as visitor, pytest.raises(RunBusy):
            visitor.resume(run_id := visitor.runs()[0].id)
        process.communicate("\n")
    assert list(map(str, Agent(provider.model()).resume(run_id).pending)) == ["pay()"]


@posix
def test_no_write_starts_once_the_log_has_been_removed(shop, provider):
    tidy = tool(name="tidy", read_only=True)(lambda: os.remove(".plainloop/store.db-wal"))
    provider.say(call("tidy"), call("refund", order_id="A", amount=1))
    with pytest.raises(StoreError, match="removed while in use"):
        shop.agent(tidy).run("Go")
    assert shop.refunds == []
