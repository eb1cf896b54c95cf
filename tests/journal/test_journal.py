"""One suite for the `Journal` protocol, run on SQLite and on PostgreSQL."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from postgres import postgres_server, postgres_url  # noqa: F401

from plainloop import Agent, RunBusy, RunRecord, SetupError, UnknownRun
from plainloop._util.aio import block_on
from plainloop.events import Budget, Configured, Ended, Goal, Queued, Setup, Started
from plainloop.journal import open_journal
from plainloop.protocols import Mail
from plainloop.testing import ScriptedModel


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres_url")


class Blocking:
    def __init__(self, store):
        self.journal = open_journal(store)

    def __getattr__(self, name):
        return lambda *args, **kwargs: block_on(getattr(self.journal, name)(*args, **kwargs))

    def create(self, run_id, *more, **fields):
        self.append(
            numbered(run_id, 0, Started("agent", Budget()), *more), record(run_id, **fields), False
        )

    def finished(self, run_id, *more, **fields):
        self.create(run_id, *more, Ended("done"), **{"outcome": "done"} | fields)
        self.release(run_id)

    def ids(self, **filters):
        return "".join(record.id for record in self.runs(**filters))


@pytest.fixture
def journal(store):
    yield (opened := Blocking(store))
    opened.aclose()


@pytest.fixture
def other(store):
    yield (opened := Blocking(store))
    opened.aclose()


def record(run_id, **fields):
    plain = RunRecord(run_id, "agent", None, None, 0, "", "running", None, 0, 0, 0, 0, 1e9, 1e9)
    return plain.replace(**fields)


def numbered(run_id, first, *events):
    return [event.replace(run_id=run_id, seq=seq) for seq, event in enumerate(events, first)]


def test_events_come_back_as_they_went_in(journal, other):
    setup = Configured(Setup({"role": "客服\0"}))
    journal.create("a", setup)
    later = numbered("a", 2, Goal("NUL \0, \\u0000, 😀 and '; --"), Goal("x" * 3_000_000))
    journal.append(later, None, True)
    journal.append(numbered("a", 4, setup), None, False)
    assert other.read("a")[1:] == [*numbered("a", 1, setup), *later, *numbered("a", 4, setup)]
    assert other.read("a", 2)[:2] == later
    assert other.read("a", 5) == other.read("unknown") == other.read("a\0") == []


def test_a_taken_seq_stores_nothing(journal, other):
    journal.create("a")
    journal.append(numbered("a", 1, Goal("first")), None, False)
    with pytest.raises(RunBusy):
        journal.append(numbered("a", 1, Goal("second"), Ended("done")), record("a", steps=9), False)
    with pytest.raises(RunBusy):
        other.create("a")
    assert [event.seq for event in other.read("a")] == [0, 1]
    assert other.runs() == [record("a")]


def test_only_the_holder_appends(journal, other):
    journal.create("a")
    assert not (other.claim("a") or journal.claim("a") or other.claim("unknown"))
    with pytest.raises(RunBusy):
        other.append(numbered("a", 1, Goal("x")), None, False)
    other.release("a")
    assert not other.claim("a")
    journal.release("a")
    assert other.claim("a")
    other.append(numbered("a", 1, Goal("x")), None, False)
    with pytest.raises(RunBusy):
        journal.append(numbered("a", 2, Goal("y")), None, False)


def test_a_run_is_free_once_its_holder_has_died(journal, store):
    journal.finished("a")
    script = (
        "import asyncio, sys; from plainloop.journal import open_journal\n"
        "journal = open_journal(sys.argv[1])\n"
        "print(asyncio.run(journal.claim('a')), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, store], **pipes) as holder:
        assert holder.stdout.readline().strip() == b"True"
        assert not journal.claim("a")
        with pytest.raises(RunBusy):
            journal.delete(["a"])
        holder.kill()
    while not journal.claim("a"):
        time.sleep(0.01)


def test_word_to_cancel_reaches_the_holder_and_not_the_next(journal, other):
    journal.create("a")
    journal.create("b")
    other.post(Mail("a", "cancel", ""))
    assert [mail.kind for mail in journal.mail("a")] == ["cancel"]
    assert not journal.mail("b")
    journal.release("a")
    assert other.claim("a")
    assert not other.mail("a")


@pytest.mark.parametrize("user", [None, "NULL", "王"])
def test_a_thread_has_each_turn_once_for_each_user(journal, user):
    for name in {None, "NULL", "王"} - {user}:
        journal.finished(f"of {name}", thread="t", user=name)
    for turn, run_id in enumerate("abc"):
        journal.finished(run_id, thread="t", user=user, turn=turn)
    waiting = record("d", thread="t", user=user, turn=3, unstarted=True)
    journal.append(numbered("d", 0, Queued()), waiting, True)
    with pytest.raises(RunBusy):
        journal.create("e", thread="t", user=user, turn=3)

    assert [record.id for record in journal.end_of_thread(user, "t")] == ["c", "d"]
    assert journal.end_of_thread(user, "another") == []
    started = Started("agent", Budget(), user, thread="t", since=1, turn=3)
    assert [event.run_id for event in journal.read_earlier(started)] == ["b", "b", "c", "c"]


def test_runs_are_filtered_searched_and_paged(journal):
    journal.finished("a", user="u", goal="Refund 100% 退款", cost_cents=None)
    journal.finished("b", agent="x", thread="t", goal="refund 1000", updated=time.time())
    journal.finished("c", outcome="escalated", reason="steps")
    journal.finished("d", parent="c")
    for expected, filters in [
        ("cba", {"user": None}),
        ("cb", {"limit": 2}),
        ("", {"limit": 0}),
        ("a", {"user": "u"}),
        ("b", {"agent": "x", "thread": "t"}),
        ("c", {"outcome": "escalated", "reason": "steps"}),
        ("d", {"parent": "c"}),
        ("d", {"id": "d"}),
        ("ca", {"older_than": timedelta(days=1)}),
        ("ba", {"search": "REFUND"}),
        ("a", {"search": "100%"}),
        ("a", {"search": "退款"}),
        ("b", {"before": "c", "limit": 1}),
        ("", {"before": "unknown"}),
        ("", {"user": "u\0"}),
        ("", {"user": "' OR ''='?"}),
        ("", {"user": 7}),
    ]:
        assert journal.ids(**filters) == expected, filters
    with pytest.raises(SetupError, match="no filter"):
        journal.runs(colour="red")


def test_delete_takes_sub_agents_and_spares_a_shared_setup(journal):
    setup = Configured(Setup({"role": "shared"}))
    for run_id, parent in [("a", None), ("b", "a"), ("c", "b"), ("d", None)]:
        journal.finished(run_id, setup, parent=parent)
    assert journal.claim("c")
    with pytest.raises(RunBusy):
        journal.delete(["d", "a"])
    assert journal.ids() == "da"
    journal.release("c")
    journal.delete(["a"])
    assert (journal.ids(), journal.ids(id="c"), journal.read("c")) == ("d", "", [])
    assert journal.read("d")[1].setup == setup.setup


def test_one_agent_serves_threads_and_event_loops_and_opens_again(store):
    agent = Agent(ScriptedModel(["Hi."] * 13), store=store)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: asyncio.run(agent.arun("Hi", thread="t")), range(12)))
    agent.close()
    results.append(agent.run("Hi", thread="t"))
    assert {result.answer for result in results} == {"Hi."}
    assert [record.turn for record in agent.runs()] == list(range(12, -1, -1))
    with pytest.raises(UnknownRun):
        agent.cancel("no\0such")
    agent.close()


def test_a_cancellation_at_any_point_leaves_a_whole_journal(store):
    async def cancel_after(agent, rounds):
        task = asyncio.create_task(agent.arun("Hi"))
        for _ in range(rounds):
            await asyncio.sleep(0.0002)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result().answer == "Hi."

    with Agent(ScriptedModel(["Hi."] * 80), store=store) as agent:
        agent.run("Hi")
        for rounds in range(30):
            asyncio.run(cancel_after(agent, rounds // 3))
        for listed in agent.runs():
            events = agent.events(listed.id)
            assert [event.seq for event in events] == list(range(len(events)))
            assert agent.resume(listed.id).answer == "Hi."


def test_a_script_that_never_closes_its_agent_exits_quietly(store):
    script = (
        "import asyncio, sys; from plainloop import Agent, testing\n"
        "agent = Agent(testing.ScriptedModel(['a', 'b']), store=sys.argv[1])\n"
        "print(agent.run('Hi'), asyncio.run(agent.arun('Hi')))"
    )
    # Not -X dev, in which asyncio also complains of a slow machine.
    command = [sys.executable, "-W", "default", "-c", script, store]
    done = subprocess.run(command, capture_output=True)
    assert (done.stdout.split(), done.stderr) == ([b"a", b"b"], b"")
