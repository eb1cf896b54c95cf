"""What only a store on a server has to get right: restarts, its schema, its URL, and copying."""

import asyncio
import json
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from postgres import PASSWORD, free_port, postgres_server, postgres_url  # noqa: F401

from plainloop import Agent, Memory, StoreError, tool
from plainloop.cli import main
from plainloop.testing import ScriptedModel, call

# ruff: noqa: F811


def test_a_write_that_ends_while_the_server_is_down_is_recorded(postgres_server, postgres_url):
    refunds = []

    def refund() -> str:
        """Refund."""
        postgres_server.stop("immediate")
        threading.Timer(1, postgres_server.start).start()
        refunds.append(1)
        return "refunded"

    with Agent(ScriptedModel([call("refund"), "Done."]), tools=[refund], store=postgres_url) as a:
        result = a.result(a.run("Refund").id)
    assert (result.answer, result.actions[0].result, refunds) == ("Done.", "refunded", [1])


def test_commits_whose_replies_are_lost_are_neither_dropped_nor_doubled(
    postgres_server, postgres_url
):
    """A relay passes on each statement that holds events, and cuts the line at its first reply."""
    cut = set()

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", postgres_server.port)
        doomed = False

        async def replies():
            while (data := await from_server.read(2**16)) and not doomed:
                to_client.write(data)
            to_client.close()

        task = asyncio.create_task(replies())
        while data := await from_client.read(2**16):
            if (events := data.partition(b'[{"type":')[2].partition(b"}]")[0]) not in {b"", *cut}:
                doomed = True
                cut.add(events)
            to_server.write(data)
        to_server.close()
        await task

    async def run():
        async with await asyncio.start_server(relay, "127.0.0.1", port := free_port()):
            url = postgres_url.replace(f":{postgres_server.port}/", f":{port}/")
            model = ScriptedModel([call("refund"), "Done."])
            async with Agent(model, tools=[tool(refund)], store=url) as agent:
                return await agent.aevents((await agent.arun("Refund")).id)

    def refund() -> None:
        """Refund."""
        refunds.append(1)

    refunds = []
    events = asyncio.run(run())
    assert len(cut) >= 4
    assert [event.seq for event in events] == list(range(len(events)))
    assert (events[-1].outcome, refunds) == ("done", [1])


def test_processes_that_start_together_create_the_schema_once(postgres_server, postgres_url):
    script = (
        "import sys, pgqueuer; from plainloop import Agent\n"
        "agent = Agent(store=sys.argv[1]); print(flush=True); input(); agent.submit('Hi')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    many = [subprocess.Popen([sys.executable, "-c", script, postgres_url], **pipes) for _ in "1234"]
    for process in many:
        process.stdout.readline()
    for process in many:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [(process.communicate(), process.returncode)[1] for process in many] == [0] * 4
    assert postgres_server.sql("SELECT count(*) FROM pgqueuer", postgres_url) == "4"


def test_a_run_is_not_recorded_without_its_job(postgres_server, postgres_url):
    with Agent(store=postgres_url) as agent:
        first = agent.submit("One")
        postgres_server.sql("ALTER TABLE pgqueuer ADD CHECK (id < 2)", postgres_url)
        with pytest.raises(StoreError):
            agent.submit("Two")
        assert [record.id for record in agent.runs()] == [first]


def test_a_newer_format_is_refused(postgres_server, postgres_url, capsys):
    assert main(["runs", "--store", postgres_url]) == 0
    postgres_server.sql("UPDATE plainloop_format SET version = 99", postgres_url)
    assert main(["runs", "--store", postgres_url]) == 1
    assert "upgrade plainloop" in capsys.readouterr().err


@pytest.mark.parametrize(
    "password", ["hunter2", "hun@hunter2", "hun/hunter2", "hun#hunter2", "hun?hunter2", "[hunter2"]
)
def test_a_password_is_never_shown(postgres_url, capsys, password):
    assert main(["runs", "--store", postgres_url.replace(PASSWORD, password)]) in (1, 2)
    printed = capsys.readouterr()
    assert "hunter2" not in printed.out + printed.err
    assert len(printed.err.splitlines()) == 1


def test_a_server_that_was_never_there_is_reported(postgres_url):
    url = postgres_url.replace(f":{urlsplit(postgres_url).port}/", f":{free_port()}/")
    with pytest.raises(StoreError, match="server is up"):
        Agent(store=url).runs()


def embed(texts):
    return [[1 + text.count("a"), text.count("e"), len(text) % 3] for text in texts]


def test_a_store_is_copied_whole_and_only_once(postgres_server, postgres_url, capsys):
    @tool(requires_approval=True)
    def refund() -> str:
        """Refund."""
        return "refunded"

    def agent(store, *script):
        helper = Agent(name="helper")
        return Agent(ScriptedModel(script), tools=[refund, helper], store=store)

    with agent("old.db", call("helper", task="Help"), "Helped.", "你好\0", call("refund")) as old:
        done, pending = (old.run(goal, thread="t", user="u") for goal in ("Hi", "Refund"))
        old.submit("Later")
    with Memory("old.db", embed=embed) as memory:
        memory.remember(["Likes tea.", "对花生过敏。"], user="u")
        memory.remember("Lives in Leeds.", user="v", key="home")

    for expected in ({"runs": 4, "facts": 3}, {"runs": 0, "facts": 0}):
        assert main(["copy", "old.db", postgres_url, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == expected
    with agent(postgres_url, "Done.") as new:
        assert new.runs() == old.runs()
        for record in old.runs() + old.runs(parent=done.id):
            assert new.events(record.id) == old.events(record.id)
        assert new.resume(pending.id, approve=pending.pending).messages[0]["content"] == "Hi"
    with Memory(postgres_url) as copied:
        assert all(copied.facts(user=user) == memory.facts(user=user) for user in "uv")
    assert postgres_server.sql("SELECT count(vector) FROM plainloop_facts", postgres_url) == "3"
    assert postgres_server.sql("SELECT goal FROM plainloop_runs WHERE submitted", postgres_url) == (
        "Later"
    )


def test_a_copy_that_clashes_copies_nothing(postgres_url, capsys):
    with Agent(ScriptedModel(["Hi."] * 2), store="old.db") as old:
        old.run("Alone")
        old.run("Hi", thread="t")
    with Agent(ScriptedModel(["Hi."]), store=postgres_url) as new:
        new.run("Hi", thread="t")
        assert main(["copy", "old.db", "--store", postgres_url]) == 1
        assert "nothing was copied" in capsys.readouterr().err
        assert len(new.runs()) == 1
    assert main(["copy", "missing.db", postgres_url]) == 2
