"""Real `plainloop worker` processes, on SQLite and on PostgreSQL."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from postgres import pooled_url, postgres_server, postgres_url  # noqa: F401
from provider import Raw, call, delta, sse
from served import command

from plainloop import Agent
from plainloop._util.aio import block_on
from plainloop.cli import main
from plainloop.events import Queued, Replied, RequestFailed, Resumed, TextDelta
from plainloop.runs.service import store_delivery

# ruff: noqa: F811

APP = '''
import os, time
from pathlib import Path
from plainloop import Agent, Model, Wait, tool
from plainloop.events import Replied

def write(name: str) -> str:
    """Note the call, and wait while a file of that name exists."""
    with open("writes", "a", encoding="utf-8") as log:
        log.write(f"{name} {os.getpid()}\\n")
    while Path(name).exists():
        time.sleep(0.01)
    return "written"

@tool(read_only=True)
def die(name: str) -> None:
    """Kill the worker."""
    time.sleep(0.3)
    os._exit(1)

@tool(read_only=True)
def fork(name: str) -> None:
    """Leave a child process behind, for as long as a file of that name exists."""
    if not os.fork():
        write(name)
        os._exit(0)

@tool(read_only=True)
def wait(name: str) -> Wait:
    """Wait for a delivery."""
    return Wait(name)

def deps(user):
    assert user != "nobody", "no such user"
    if user == "killer":
        os._exit(1)

tools = [write, die, fork, wait, tool(write, name="ask", requires_approval=True)]
tools.append(tool(write, name="read", read_only=True))
model = Model("test", base_url=os.environ["MODEL_URL"], price=(1, 4))
agent = Agent(model, tools=tools, deps=deps)
second = Agent(model, name="second")
hide = {Replied: lambda reply, context: reply.replace(text="Hidden.")}
guarded = Agent(model, name="guarded", guard=hide)
'''

posix = pytest.mark.skipif(os.name != "posix", reason="it sends POSIX signals")
on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("store", ["postgres"], indirect=True)
on_pooler = pytest.mark.parametrize("store", ["pooler"], indirect=True)
on_every_store = pytest.mark.parametrize("store", ["sqlite", "postgres", "pooler"], indirect=True)


def obey(request):
    """A goal such as "write a read b" lists the calls to make."""
    messages = request["messages"]
    last = max(n for n, message in enumerate(messages) if message["role"] == "user")
    made = sum(message["role"] == "tool" for message in messages[last:])
    words = messages[last]["content"].split()[2 * made :]
    return call(words[0], name=words[1], id=f"c{len(messages)}") if words[1:] else "Done."


def until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def writes():
    return Path("writes").read_text("utf-8").split()[::2] if Path("writes").exists() else []


class Fleet:
    def __init__(self, store):
        self.store, self.agent, self.workers = store, Agent(store=store), []

    def start(self, *options, app="app.py"):
        command = [sys.executable, "-m", "plainloop", "worker", app, "--store", self.store]
        log = Path(f"worker{len(self.workers)}.log")
        with log.open("wb") as output:
            self.workers.append(subprocess.Popen([*command, *options], stderr=output))
        until(lambda: log.read_bytes())
        return self.workers[-1]

    def stuck(self, goal, **options):
        """A run that is in the middle of its first call."""
        Path(name := goal.split()[1]).touch()
        run_id = self.agent.submit(goal, **options)
        until(lambda: name in writes())
        return run_id

    def result(self, run_id):
        return self.agent.result(run_id, wait=60)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    if request.param == "sqlite":
        return "store.db"
    return request.getfixturevalue("pooled_url" if request.param == "pooler" else "postgres_url")


@pytest.fixture
def fleet(store, provider, monkeypatch):
    Path("app.py").write_text(APP, "utf-8")
    monkeypatch.setenv("MODEL_URL", provider.url)
    provider.say(obey)
    yield (fleet := Fleet(store))
    for worker in fleet.workers:
        worker.kill()
        worker.wait()
    fleet.agent.close()
    for log in Path().glob("worker*.log"):
        assert "Traceback" not in log.read_text("utf-8"), log.read_text("utf-8")


@on_every_store
def test_a_worker_does_the_runs_of_the_agents_that_it_knows(fleet):
    agent = fleet.agent
    stranger = agent.replace(name="stranger").submit("Hello")
    hopeless = agent.submit("Hello", user="nobody")
    thread = [agent.submit(f"write {n}", thread="t") for n in range(8)]
    fleet.start()
    assert fleet.result(agent.replace(name="second").submit("Hello")).answer == "Done."
    assert list(agent.follow(thread[-1]))[-1].result.answer == "Done."
    assert writes() == list("01234567")
    assert "no such user" in fleet.result(hopeless).summary
    assert len(agent.events(stranger)) == 1
    for _ in range(5):  # while the worker is reaching for it
        Path("slow").touch()
        assert agent.cancel(agent.submit("read slow")).reason == "cancelled"


def in_steps(gate, *pieces, drop=False):
    """Make a streamed reply that goes on after each piece only when the gate is released."""

    def chunks():
        for piece in pieces:
            yield from sse(delta(content=piece)).chunks
            assert gate.acquire(timeout=30)
        yield from () if drop else sse(delta("stop"), "[DONE]").chunks

    return Raw(chunks(), headers={"Content-Type": "text/event-stream"}, drop=drop)


@on_every_store
def test_a_follower_gets_each_piece_of_text_before_the_model_writes_the_next(fleet, provider):
    gate, seen = threading.Semaphore(0), []
    provider.script[:] = [in_steps(gate, "Void", drop=True), in_steps(gate, "你好", "\0,", " all.")]
    fleet.start()
    run_id = fleet.agent.submit("Hello")
    for event in fleet.agent.follow(run_id):
        if isinstance(event, TextDelta):
            seen.append(event.text)
            gate.release()
        elif isinstance(event, RequestFailed | Replied):
            seen.append(type(event))
    assert seen == ["Void", RequestFailed, "你好", "\0,", " all.", Replied]

    assert not any(isinstance(event, TextDelta) for event in fleet.agent.follow(run_id))
    failed = next(e for e in fleet.agent.events(run_id) if isinstance(e, RequestFailed))
    for seq in (failed.seq - 1, failed.seq + 1):
        until(lambda seq=seq: not block_on(fleet.agent.journal.read_pieces(run_id, seq, 0)))


@on_pooler
def test_the_web_door_streams_a_workers_text_and_goes_on_after_a_reconnect(fleet, provider):
    gate = threading.Semaphore(0)
    provider.script[:] = [in_steps(gate, "One, ", "two, ", "three.")]
    fleet.start()
    with command("serve", "app.py:agent", "--store", fleet.store) as (_, api):
        run = api.start("Hello", wait=False)
        with contextlib.closing(api.follow(run)) as events:
            first = next(event for event in events if event["type"] == "TextDelta")
        gate.release()
        said = [first["text"]]
        for event in api.follow(run, **{"Last-Event-ID": first["sse_id"]}):
            if event["type"] == "TextDelta":
                said.append(event["text"])
                gate.release()
    assert (said, event["answer"]) == (["One, ", "two, ", "three."], "One, two, three.")


@on_sqlite
def test_a_guard_on_replies_holds_a_workers_text_back(fleet, provider):
    secret = sse(delta(content="The secret."), delta("stop"), "[DONE]")
    provider.script[:] = [Raw([secret.chunks[0], 0.2, *secret.chunks[1:]], headers=secret.headers)]
    events = fleet.agent.follow(fleet.agent.replace(name="guarded").submit("Hello"))
    next(events)
    fleet.start()
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Hidden."]


def test_concurrency_is_a_bound_and_a_waiting_run_takes_none_of_it(fleet):
    fleet.start("--concurrency", "1")
    pending = fleet.result(fleet.agent.submit("ask a"))
    first, second = fleet.stuck("write b"), fleet.agent.submit("write c")
    assert fleet.agent.result(second, wait=0.5).outcome == "running"
    assert writes() == ["b"]
    Path("b").unlink()
    assert fleet.result(first).answer == fleet.result(second).answer == "Done."

    assert (
        main(["approve", "app.py", pending.id, pending.pending[0].id, "--store", fleet.store]) == 0
    )
    assert Path("writes").read_text("utf-8").endswith(f"a {fleet.workers[0].pid}\n")


def test_a_killed_workers_runs_are_taken_over_as_after_any_crash(fleet):
    doomed = fleet.start()
    writing, reading = fleet.stuck("write a", thread="t"), fleet.stuck("read b", thread="u")
    after = fleet.agent.submit("write c", thread="u")
    fleet.start()
    doomed.kill()
    doomed.wait()
    Path("b").unlink()
    assert [question.kind for question in fleet.result(writing).pending] == ["in_doubt"]
    assert fleet.result(reading).answer == fleet.result(after).answer == "Done."
    assert writes() == ["a", "b", "b", "c"]


def test_a_crashed_run_that_was_not_submitted_is_left_and_does_not_block_its_thread(fleet):
    script = "import sys, app; app.agent.replace(store=sys.argv[1]).run('die now', thread='t')"
    subprocess.run([sys.executable, "-c", script, fleet.store])
    [crashed] = fleet.agent.runs(outcome="running")
    fleet.start()
    assert fleet.result(fleet.agent.submit("Hello", thread="t")).answer == "Done."
    assert fleet.agent.result(crashed.id).reason == "superseded"


@posix
def test_sigterm_lets_a_write_finish_and_hands_the_run_over(fleet):
    leaving = fleet.start()
    writing, reading = fleet.stuck("write a write c"), fleet.stuck("read b")
    leaving.terminate()
    until(lambda: isinstance(fleet.agent.events(reading)[-1], Queued))
    Path("a").unlink()
    Path("b").unlink()
    assert (leaving.wait(), writes()) == (0, ["a", "b"])

    fleet.start()
    assert fleet.result(writing).answer == fleet.result(reading).answer == "Done."
    assert sorted(writes()) == ["a", "b", "b", "c"]
    assert [e.crashes for e in fleet.agent.events(writing) if isinstance(e, Resumed)] == [0, 0]


@posix
def test_a_thread_goes_on_when_its_worker_leaves_with_later_turns_queued(fleet):
    Path("a").touch()
    turns = [fleet.agent.submit(goal, thread="t") for goal in ("read a", "write b")]
    leaving = fleet.start()
    until(lambda: "a" in writes())
    leaving.terminate()
    leaving.wait()
    Path("a").unlink()

    fleet.start()
    assert [fleet.result(turn).answer for turn in turns] == ["Done.", "Done."]
    assert writes() == ["a", "a", "b"]


@posix
@on_pooler
def test_a_frozen_worker_records_nothing_and_starts_nothing_when_it_wakes(fleet):
    frozen = fleet.start()
    writing, reading = fleet.stuck("write a write c"), fleet.stuck("read b write d")
    frozen.send_signal(signal.SIGSTOP)
    successor = fleet.start()
    assert [question.kind for question in fleet.result(writing).pending] == ["in_doubt"]
    until(lambda: writes().count("b") == 2)
    before = fleet.agent.events(writing)

    Path("a").unlink()
    frozen.send_signal(signal.SIGCONT)
    Path("b").unlink()
    assert fleet.result(reading).answer == "Done."
    successor.kill()
    assert fleet.result(fleet.agent.submit("write e")).answer == "Done."
    assert (writes(), fleet.agent.events(writing)) == (["a", "b", "b", "d", "e"], before)


@on_postgres
def test_a_restart_of_the_server_loses_nothing(fleet, postgres_server):
    fleet.start()
    ending, lasting = fleet.stuck("write a write c"), fleet.stuck("write b")
    fleet.start()
    postgres_server.stop("immediate")
    Path("a").unlink()
    time.sleep(4.5)  # long enough for every job to look abandoned
    postgres_server.start()
    assert fleet.result(ending).answer == "Done."
    fleet.workers[1].terminate()
    fleet.workers[1].wait()
    assert fleet.result(fleet.agent.submit("Hello")).answer == "Done."
    Path("b").unlink()
    assert (fleet.result(lasting).answer, writes()) == ("Done.", ["a", "b", "c"])


@on_postgres
def test_a_run_that_has_lost_its_job_gets_another(fleet, postgres_server):
    run_id = fleet.agent.submit("Hello")
    postgres_server.sql("DELETE FROM pgqueuer", fleet.store)
    fleet.start()
    assert fleet.result(run_id).answer == "Done."


@posix
@pytest.mark.parametrize("store", ["sqlite", "pooler"], indirect=True)
def test_a_tools_child_process_does_not_keep_a_dead_workers_run_held(fleet):
    doomed = fleet.start()
    Path("b").touch()
    try:
        run_id = fleet.stuck("fork child read b")
        until(lambda: "b" in writes())
        doomed.kill()
        Path("b").unlink()
        fleet.start()
        assert fleet.result(run_id).answer == "Done."
    finally:
        Path("child").unlink()


def test_a_run_that_a_worker_woke_is_taken_over_though_it_was_never_submitted(fleet):
    script = "import sys, app; app.agent.replace(store=sys.argv[1]).run('wait job read b')"
    subprocess.run([sys.executable, "-c", script, fleet.store], check=True)
    [waiting] = fleet.agent.runs(outcome="pending")
    Path("b").touch()
    doomed = fleet.start()
    block_on(store_delivery(fleet.agent, "job", "ready"))
    until(lambda: "b" in writes())
    doomed.kill()
    Path("b").unlink()
    fleet.start()
    assert fleet.result(waiting.id).answer == "Done."


def test_a_worker_leaves_the_runs_of_another_app_that_kept_the_default_name(fleet):
    Path("other.py").write_text(APP, "utf-8")
    script = "import sys, {0}; print({0}.agent.replace(store=sys.argv[1]).submit('Hello'))"
    theirs, ours = (
        subprocess.check_output([sys.executable, "-c", script.format(app), fleet.store], text=True)
        for app in ("other", "app")
    )
    by_name = fleet.agent.submit("Hello")
    fleet.start()
    assert fleet.result(ours.strip()).answer == fleet.result(by_name).answer == "Done."
    assert [type(event) for event in fleet.agent.events(theirs.strip())] == [Queued]
    fleet.start(app="other.py")
    assert fleet.result(theirs.strip()).answer == "Done."


@on_sqlite
def test_a_run_that_kills_its_workers_inside_deps_escalates(fleet):
    run_id = fleet.agent.submit("Hello", user="killer")
    for _ in range(4):
        assert fleet.start().wait() == 1
    survivor = fleet.start()
    assert (fleet.result(run_id).reason, survivor.poll()) == ("crashing", None)


@on_sqlite
def test_a_run_that_keeps_killing_workers_escalates_and_takes_no_other_with_it(fleet):
    Path("a").touch()
    killer, bystander = fleet.agent.submit("die now"), fleet.agent.submit("read a")
    for _ in range(4):
        assert fleet.start().wait() == 1
    Path("a").unlink()
    fleet.start()
    assert (fleet.result(killer).reason, fleet.result(bystander).answer) == ("crashing", "Done.")


@pytest.mark.parametrize(
    ("app", "options", "words"),
    [
        ("agent = Agent('openai:gpt-4o')", [], "OPENAI_API_KEY"),
        ("agent = Agent()", [], "No model"),
        ("a, b = Agent('openai:gpt-4o'), Agent('openai:gpt-4o')", [], "same name"),
        ("agent = Agent('openai:gpt-4o')", ["--store", ":memory:"], ":memory:"),
        ("agent = Agent()", ["--concurrency", "0"], "1 or more"),
        ("", [], "has no agent"),
    ],
)
def test_a_worker_that_could_do_no_run_does_not_start(app, options, words):
    Path("app.py").write_text(f"from plainloop import Agent\n{app}", "utf-8")
    command = [sys.executable, "-m", "plainloop", "worker", "app.py", *options]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
