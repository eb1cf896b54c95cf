import asyncio
import itertools
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from plainloop import Agent, Context, SetupError, StoreError, UnknownRun, tool
from plainloop.testing import ScriptedModel
from plainloop.testing import call as scripted_call


def chatty(**options):
    return Agent(ScriptedModel(iter(lambda: "OK.", None)), **options)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def sql(script):
    with closing(sqlite3.connect("store.db")) as db:
        db.executescript(script)


def test_the_default_store_is_private_and_ignored_by_git():
    subprocess.run(["git", "init", "-q"], check=True)
    chatty().run("Go")
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    assert os.name == "nt" or Path(".plainloop/store.db").stat().st_mode & 0o077 == 0


def test_where_the_store_is(monkeypatch):
    with chatty(store=":memory:") as agent:
        result = agent.run("Go")
    assert (agent.result(result.id), files()) == (result, {})
    monkeypatch.setenv("PLAINLOOP_STORE", "数据 #1/a?b.db")
    chatty().run("Go")
    assert len(Agent(store=Path("数据 #1", "a?b.db")).runs()) == 1


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda: Path("store.db").write_text("My notes. " * 99), "not a plainloop store"),
        (lambda: Path("store.db").write_text("x"), "not a plainloop store"),
        (lambda: sql("CREATE TABLE runs (mine)"), "not a plainloop store"),
        (lambda: (close_after_a_run(), sql("PRAGMA user_version = 99")), "newer plainloop"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_refused_untouched(prepare, cause):
    prepare()
    before = files()
    for use in (lambda agent: agent.run("Go"), Agent.runs):
        with pytest.raises(StoreError, match=cause), chatty(store="store.db") as agent:
            use(agent)
    assert files() == before


def close_after_a_run():
    with chatty(store="store.db") as agent:
        agent.run("Go")


def test_deleted_runs_leave_no_trace():
    agent = chatty(instructions=lambda context: f"Serve {context.user}.")
    for n in range(40):
        user = "zebra" if n % 2 else "kept"
        last = agent.run(f"{user} says " * (n * 20 + 1), user=user, thread=f"{user}-thread")

    assert agent.delete(user="zebra") == 20
    assert not any(b"zebra" in content for content in files().values())
    with pytest.raises(UnknownRun):
        agent.result(last.id)
    assert len(agent.run("Again", user="kept", thread="kept-thread").messages) == 42
    assert agent.delete(older_than=timedelta(days=1)) == 0
    assert agent.delete(older_than=timedelta(0)) == 21


@pytest.mark.parametrize("filters", [{}, {"user": None}, {"usr": "u1"}, {"older_than": 30}])
def test_a_slip_deletes_nothing(filters):
    agent = chatty()
    agent.run("Go")
    with pytest.raises(SetupError):
        agent.delete(**filters)
    assert len(agent.runs()) == 1


def test_the_setup_is_stored_once():
    with chatty(instructions="A very particular role.") as agent:
        for _ in range(5):
            agent.run("Go")
    assert sum(content.count(b"particular role") for content in files().values()) == 1


def test_runs_go_on_while_others_are_deleted(tmp_path):
    @tool(read_only=True)
    async def look(step: int, context: Context):
        await asyncio.sleep(0)
        return f"<{context.user}>" * (20 + hash((step, int(context.user))) % 150)

    def reply(request):
        step = len(request.messages) // 2
        return scripted_call("look", step=step) if step < 5 else "Done."

    async def work():
        model = ScriptedModel(itertools.repeat(reply))
        async with Agent(model, tools=[look], store="s.db") as agent:
            await asyncio.gather(*(agent.arun("Go", user=str(n), thread="a") for n in range(200)))
            later = [agent.arun("Go", user=str(n)) for n in range(200, 220)]
            deleted, *results = await asyncio.gather(agent.adelete(thread="a"), *later)
            assert (deleted, {result.answer for result in results}) == (200, {"Done."})

    asyncio.run(work())
    found = set(map(int, re.findall(rb"<(\d+)><\1>", (tmp_path / "s.db").read_bytes())))
    assert found == set(range(200, 220))


def test_a_filter_with_a_broken_character_matches_nothing():
    agent = Agent(ScriptedModel("Hi."))
    agent.run("Hello", user="u")
    assert agent.runs(user="\udcff") == agent.runs(search="\udcff") == []
