import asyncio
import contextlib
import sqlite3
from pathlib import Path

import pytest
from postgres import postgres_server, postgres_url

from plainloop import Agent, RunBusy, TextDelta, tool
from plainloop.cli import main
from plainloop.testing import ScriptedModel, call

__all__ = ["postgres_server", "postgres_url"]


@tool(read_only=True)
def lookup(number: int) -> str:
    """Look an order up."""
    return f"订单 {number} has shipped. " * (6000 if number == 30 else 30)


@pytest.fixture
def long_run():
    """A run of 80 steps with one large result, and its events as they were streamed."""
    script = [*(call("lookup", number=number) for number in range(79)), "Done."]
    limits = {"max_steps": 80, "max_tokens": 10**8}
    with Agent(ScriptedModel(script), tools=[lookup], store="long.db", **limits) as agent:
        streamed = [event for event in agent.stream("Go") if not isinstance(event, TextDelta)]
    return agent, streamed


def test_a_long_run_reads_back_whole_from_any_event_on(long_run):
    agent, streamed = long_run
    run_id = streamed[0].run_id
    assert agent.events(run_id) == streamed
    with contextlib.closing(sqlite3.connect("long.db")) as db:
        starts = [key % 2**32 for (key,) in db.execute("SELECT key FROM commits")]
    for start in starts:
        assert asyncio.run(agent.journal.read(run_id, start)) == streamed[start:]
    assert Path("long.db").read_bytes().count("订单 5 has".encode()) < 30


def test_a_packed_commit_cannot_be_written_again(long_run):
    agent, streamed = long_run
    with contextlib.closing(sqlite3.connect("long.db")) as db:
        [key] = db.execute("SELECT key FROM commits WHERE events = ''").fetchone()

    async def write_again():
        assert await agent.journal.claim(streamed[0].run_id)
        await agent.journal.append([streamed[key % 2**32]], None, False)

    with pytest.raises(RunBusy):
        asyncio.run(write_again())


def test_a_packed_run_is_copied_whole(long_run, postgres_url):
    _, streamed = long_run
    assert main(["copy", "long.db", postgres_url]) == 0
    with Agent(store=postgres_url) as copied:
        assert copied.events(streamed[0].run_id) == streamed
