"""Search in the list of runs, on SQLite and on PostgreSQL."""

# ruff: noqa: F811  (the imported fixtures)

import contextlib
import random
import re
import sqlite3
import threading
import types
from pathlib import Path

import pytest
from served import serve  # noqa: F401
from stores import either_store, postgres_server, postgres_url  # noqa: F401

from plainloop import Agent, tool
from plainloop.journal import open_journal
from plainloop.protocols import Journal
from plainloop.testing import ScriptedModel, call
from plainloop.web import Caller
from plainloop.web.views import indexer


def found(api, search, **filters):
    page = api.get("/", params={"search": search, **filters})
    assert page.is_success and 'id="incomplete"' not in page.text
    return re.findall(r'id="run-(\w+)"', page.text)


@pytest.mark.usefixtures("either_store")
def test_every_part_of_a_run_is_searched(serve):
    result = {"note": 'said "ok"\nto 张三', "tracking": 99887766}
    lookup = tool(lambda order: result, name="lookup", read_only=True)
    clerk = Agent(ScriptedModel(["Shelf Q9."]), name="clerk")
    script = [
        call("lookup", order="ORD-4821"),
        call("clerk", task="Go."),
        "已退款100%_元",
        "Other.",
    ]
    agent = Agent(ScriptedModel(script), tools=[lookup, clerk])
    run = agent.run("Please help. " * 40 + "Invoice ＩＮＶ-５５.", user="Ann.Lee")
    other = agent.run("Something else, about 退货 and 付款.")
    api = serve(agent)
    for search in [
        "ord-4821", "ORD-4821 ", "ＯＲＤ－４８２１", "4821", "7766", 'said "ok" to', "张三", "三",
        "inv-55", "退款", "款100%_", "q9", "ann.lee", run.id, run.id[:8],
        agent.runs(parent=run.id)[0].id,
    ]:  # fmt: skip
        assert found(api, search) == [run.id], search
    for search in ["ORD-4822", "100%%", "1_0", "款退", '" OR "', "a*", "\\", "'", "NEAR(a b)"]:
        assert found(api, search) == [], search
    assert found(api, "款") == found(api, " ") == [other.id, run.id]
    assert found(api, "款", user="Ann.Lee") == found(api, "款", before=other.id) == [run.id]


@pytest.mark.usefixtures("either_store")
def test_the_api_searches_as_the_pages_do_but_only_for_staff(serve):
    lookup = tool(lambda: "风险很高", name="lookup", read_only=True)
    agent = Agent(ScriptedModel([call("lookup"), "Done."] * 5), tools=[lookup])
    ids = [agent.run("Hello.", user="ann", metadata={"odd": n % 2}).id for n in range(5)]
    api = serve(agent, login=lambda _: Caller("ann"))

    def listed(client, **query):
        return [run["id"] for run in client.get("/api/runs", params=query).json()]

    assert listed(api, search="风险 ") == ids[::-1]
    assert listed(api, search=ids[2][:8]) == [ids[2]]
    assert listed(api, search="风险", metadata='{"odd": 1}', limit=2) == [ids[3], ids[1]]
    assert listed(api, search="风险", before=ids[2], limit=1) == [ids[1]]
    assert listed(api, search="风险", outcome="pending", limit=2) == []
    with api.using(None) as ann:
        assert (listed(ann, search="风险"), listed(ann, search="hello")) == ([], ids[::-1])


@pytest.mark.usefixtures("either_store")
def test_search_agrees_with_reading_every_run_as_runs_come_and_change(serve, monkeypatch):
    monkeypatch.setattr(indexer, "WINDOW", 4)
    monkeypatch.setattr(indexer, "BATCH_STEPS", 5)
    chance = random.Random(19)

    def text(length):
        return "".join(chance.choices("xyz退款单", k=length))

    pay = tool(lambda: "", name="pay", requires_approval=True)
    script = []
    agent = Agent(ScriptedModel([lambda _: script.pop()] * 60), tools=[pay])
    api, texts = serve(agent), {}
    for _ in range(2):
        for item in agent.pending():
            script.append(answer := text(8))
            texts[agent.resume(item.run_id, approve=item).id] += f" | {answer}"
        for _ in range(10):
            script.append(call("pay"))
            goal = text(8)
            texts[agent.run(goal).id] = goal
        for search in [text(chance.randint(2, 4)) for _ in range(12)]:
            expected = [run_id for run_id in reversed(texts) if search in texts[run_id]]
            assert found(api, search) == expected, search


def finished_with_a_decision():
    pay = tool(lambda card: "", name="pay", requires_approval=True)
    agent = Agent(ScriptedModel(["Kept.", call("pay", card="ǂǁǃqzx"), "Paid."]), tools=[pay])
    kept, run = agent.run("Stay."), agent.run("Pay.")
    agent.resume(run.id, approve=run.pending, by="ǂǁǃ")
    return agent, kept, run


def test_a_deleted_run_leaves_no_trace_in_sqlite(serve):
    def traces():
        stored = b"".join(
            file.read_bytes() for file in Path(".plainloop").glob("store.db*") if file.is_file()
        )
        return [part for part in ("ǃq", "qzx", "ǂǁǃ") if part.encode() in stored]

    agent, kept, run = finished_with_a_decision()
    api = serve(agent)
    assert found(api, "qzx") == [run.id] and len(traces()) == 3
    agent.delete(id=run.id)
    assert traces() == found(api, "qzx") == [] and found(api, "kept") == [kept.id]


def test_a_deleted_run_leaves_no_row_in_postgres(serve, postgres_server, postgres_url, monkeypatch):
    monkeypatch.setenv("PLAINLOOP_STORE", postgres_url)
    agent, _, run = finished_with_a_decision()
    tables = ("summaries", "tallies", "decisions", "texts")
    counts = ", ".join(f"(SELECT count(*) FROM plainloop_{name} WHERE run = 2)" for name in tables)
    assert found(serve(agent), "qzx") == [run.id]
    assert postgres_server.sql(f"SELECT {counts}", postgres_url) == "1|3|1|1"
    agent.delete(id=run.id)
    assert postgres_server.sql(f"SELECT {counts}", postgres_url) == "0|0|0|0"


def test_search_stays_whole_while_a_delete_rebuilds_the_tables(serve):
    agent = Agent(ScriptedModel(["Fine."] * 500))
    runs = [agent.run(f"Order N{n}.") for n in range(20)]
    api = serve(agent)
    assert found(api, "N7.") == [runs[7].id]
    deleting = threading.Thread(target=agent.delete, kwargs={"id": runs[7].id})
    deleting.start()
    while deleting.is_alive() and len(runs) < 500:
        runs.append(agent.run(f"Order N{len(runs)}."))
        assert found(api, f"N{len(runs) - 1}.") == [runs[-1].id]
    deleting.join()
    assert found(api, "order", limit=1000) == [run.id for run in runs[:7] + runs[8:]][::-1]
    with contextlib.closing(sqlite3.connect(".plainloop/store.db")) as db:
        db.execute("INSERT INTO texts (texts) VALUES ('integrity-check')")


def test_a_journal_of_the_users_own_has_its_goals_searched(serve):
    inner = open_journal(":memory:")
    methods = {name: getattr(inner, name) for name in dir(Journal) if not name.startswith("_")}
    agent = Agent(ScriptedModel(["Fine."]), store=types.SimpleNamespace(**methods))
    run = agent.run("Order A-1.")
    api = serve(agent)
    assert found(api, "a-1 ") == [run.id]
    for path in ("/inbox", "/inbox/decided", "/chat/all", f"/runs/{run.id}"):
        assert api.get(path).is_success


def test_only_a_page_makes_the_index_and_a_damaged_run_hides_no_other(serve):
    agent, kept, run = finished_with_a_decision()
    api = serve(agent)
    assert len(api.get("/api/runs").json()) == 2
    with contextlib.closing(sqlite3.connect(".plainloop/store.db")) as db, db:
        assert db.execute("SELECT count(*) FROM summaries").fetchall() == [(0,)]
        db.execute("UPDATE commits SET events = '[{' WHERE key = 1 << 32")
    assert found(api, "qzx") == [run.id] and found(api, "stay") == [kept.id]


def test_a_sqlite_with_no_trigram_index_is_searched_too(serve, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 0))
    agent, _, run = finished_with_a_decision()
    assert found(serve(agent), "qzx") == [run.id] and agent.delete(id=run.id) == 1
