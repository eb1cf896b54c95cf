"""PostgreSQL as people rent it: behind PgBouncer in transaction mode, at a libpq URL."""

import asyncio
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from postgres import PostgresServer, pooled_url, postgres_server, postgres_url  # noqa: F401

from plainloop import Agent, Memory, RunBusy, SetupError, StoreError, tool
from plainloop.journal.postgres.lease import LEASE_SECONDS
from plainloop.testing import ScriptedModel, call

# ruff: noqa: F811


def test_runs_side_by_side_get_through_a_pooler(pooled_url):
    refunds = []

    @tool(requires_approval=True, once=["order"])
    def refund(order: int) -> str:
        """Refund an order."""
        refunds.append(order)
        return "refunded"

    async def converse(order):
        model = ScriptedModel([call("refund", order=order), "Done."])
        agent = Agent(model, tools=[refund], store=pooled_url)
        waiting = await agent.arun("Refund", thread=str(order), metadata={"order": order})
        assert await agent.asend(waiting.id, f"Order {order}, I mean.")
        return await agent.aresume(waiting.id, approve=waiting.pending)

    async def all_at_once():
        return await asyncio.gather(*map(converse, range(24)))

    for order, result in enumerate(asyncio.run(all_at_once())):
        said = [each["content"] for each in result.messages if each["role"] == "user"]
        assert (result.answer, said[-1].count(f"Order {order},")) == ("Done.", 1)
    assert sorted(refunds) == list(range(24))
    with Agent(store=pooled_url) as agent:
        assert agent.delete(metadata={"order": 3}) == 1


def test_memory_works_through_a_pooler(pooled_url):
    def embed(texts):
        return [[1 + text.count("a"), text.count("e"), len(text) % 3] for text in texts]

    async def use(memory, user):
        await memory.aremember([f"{user} likes tea.", "Lives in Leeds."], user=user)
        return [fact.text for fact in await memory.arecall("tea", user=user)]

    async def all_at_once():
        with Memory(pooled_url, embed=embed) as memory:
            return await asyncio.gather(*(use(memory, f"u{n}") for n in range(12)))

    for number, found in enumerate(asyncio.run(all_at_once())):
        assert found[0] == f"u{number} likes tea."


def test_a_run_stays_held_while_its_tool_blocks_the_event_loop(pooled_url):
    async def refund() -> None:
        """Refund."""
        time.sleep(LEASE_SECONDS + 0.5)
        seen.append(other.pending())
        with pytest.raises(RunBusy):
            other.delete(agent="agent")

    seen, other = [], Agent(store=pooled_url + "?application_name=other")
    agent = Agent(ScriptedModel([call("refund"), "Done."]), tools=[refund], store=pooled_url)
    with agent, other:
        assert (agent.run("Refund").answer, seen) == ("Done.", [[]])


def test_closing_a_mailbox_sees_a_message_that_it_had_to_wait_for(postgres_url):
    async def race():
        async with Agent(store=postgres_url) as agent:
            run_id = await agent.asubmit("Hello")
            sender = await asyncpg.connect(postgres_url)
            async with sender.transaction():
                await sender.execute("SELECT FROM plainloop_runs FOR SHARE")
                add = "INSERT INTO plainloop_mail (run_id, kind, created) VALUES ($1, 'message', 0)"
                await sender.execute(add, run_id)
                closing = asyncio.create_task(agent.journal.close_mailbox(run_id))
                while not await sender.fetchval("SELECT true FROM pg_locks WHERE NOT granted"):
                    await asyncio.sleep(0.01)
            await sender.close()
            return await closing

    asyncpg = pytest.importorskip("asyncpg")
    assert [mail.kind for mail in asyncio.run(race())] == ["message"]


def test_a_holder_that_was_replaced_changes_no_index(postgres_server, postgres_url):
    def refund() -> None:
        """Refund."""
        postgres_server.sql("UPDATE plainloop_runs SET holder = 'another'", postgres_url)

    agent = Agent(ScriptedModel([call("refund"), "Done."]), tools=[refund], store=postgres_url)
    with agent, pytest.raises(RunBusy):
        agent.run("Refund")
    assert postgres_server.sql("SELECT status FROM plainloop_calls", postgres_url) == "running"


@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=10&sslmode=prefer&channel_binding=prefer",
        "connect_timeout=0&keepalives=1&keepalives_idle=30&gssencmode=disable",
        "pgbouncer=true&supa=base-pooler.x",
    ],
)
def test_a_libpq_url_is_taken_as_it_is(pooled_url, query):
    with Agent(ScriptedModel(["Hi."]), store=f"{pooled_url}?{query}") as agent:
        assert agent.result(agent.run("Hello").id).answer == "Hi."


@pytest.mark.parametrize("name", ["connect_timeout", "channel_binding", "sslmode"])
def test_a_bad_parameter_is_named(postgres_url, name, caplog):
    with pytest.raises(SetupError, match=name):
        Agent(ScriptedModel(["Hi."]), store=f"{postgres_url}?{name}=soon").run("Hello")
    assert not caplog.records


def test_a_missing_root_certificate_is_named(postgres_url, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SetupError, match="add sslrootcert=system"):
        Agent(store=f"{postgres_url}?sslmode=verify-full").runs()


def test_channel_binding_is_never_dropped_for_a_server_that_is_not_verified(postgres_server):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    server = PostgresServer(postgres_server.programs)
    data = server.folder / "data"
    make = "openssl req -x509 -new -nodes -subj /CN=db -keyout server.key -out server.crt"
    subprocess.run(make.split(), cwd=data, user=server.owner, check=True, capture_output=True)
    with (data / "postgresql.conf").open("a", encoding="utf-8") as settings:
        settings.write("ssl = on\n")
    shutil.copy(data / "server.crt", "authority.crt")
    server.start()
    try:
        encrypted = server.url() + "?sslmode=require"
        bound = encrypted + "&channel_binding=require"
        for url in (encrypted, f"{bound}&sslrootcert={Path('authority.crt').resolve()}"):
            with Agent(store=url) as agent:
                assert agent.runs() == []
        with pytest.raises(StoreError, match="sslrootcert=FILE"):
            Agent(store=bound).runs()
    finally:
        server.stop("immediate")
        shutil.rmtree(server.folder)
