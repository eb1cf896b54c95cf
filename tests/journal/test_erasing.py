"""Deleted runs and forgotten facts leave nothing in a SQLite file, and lose nothing else."""

import contextlib
import random
import sqlite3
import threading

import pytest

from plainloop import Agent, Memory, StoreError
from plainloop.journal.sqlite import scrub
from plainloop.journal.sqlite.database import APPLICATION_ID
from plainloop.journal.sqlite.schema import MIGRATIONS
from plainloop.testing import ScriptedModel


def raw(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir() if file.is_file())


def sql(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as db:
        return db.execute(statement, values).fetchall()


def chatty(path):
    return Agent(ScriptedModel(iter(lambda: "ok", None)), store=path)


def test_facts_that_come_and_go_leave_no_trace(tmp_path):
    seeded, live, gone = random.Random(1), {}, []
    with Memory(tmp_path / "s.db", embed=lambda texts: [[1, len(t)] for t in texts]) as memory:
        for number in range(500):
            name, key = f"mark{number:04}", f"key{seeded.randrange(200):03}"
            text = f"{name} " * seeded.choice([1, 3, 20, 60, 400])
            gone += [live.pop(key)[0]] if key in live else []
            live[key] = name, memory.remember(text, user="u", key=key)[0]
            if number % 10 == 9:
                name, fact = live.pop(seeded.choice(sorted(live)))
                assert memory.forget(fact.id) == 1
                gone.append(name)
        assert {fact for _, fact in live.values()} == set(memory.facts(user="u"))
    content = raw(tmp_path)
    assert all(name.encode() in content for name, _ in live.values())
    assert [name for name in gone if name.encode() in content] == []
    assert sql(tmp_path / "s.db", "SELECT count(*) FROM slots")[0][0] < 600  # they are used again


def test_forgetting_a_fact_changes_only_a_few_pages(tmp_path):
    path = tmp_path / "s.db"
    with Memory(path) as memory:
        facts = memory.remember([f"fact number {n} " * 9 for n in range(3000)], user="u")
    before = path.read_bytes()
    with Memory(path) as memory:
        memory.forget(facts[1500].id)
    after = path.read_bytes()
    pages = range(0, len(after), 2048)
    changed = sum(before[at : at + 2048] != after[at : at + 2048] for at in pages)
    assert len(pages) > 500 and 0 < changed < 25


def test_runs_go_on_during_a_delete_and_all_of_theirs_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(scrub, "LOCK_SECONDS", 0.0005)
    path, seeded = tmp_path / "s.db", random.Random(2)
    with chatty(path) as agent, chatty(path) as other:
        for number in range(200):
            user = f"{seeded.randrange(99)}-{seeded.choice(['zebra', 'kept'])}"
            goal = f"{user} " * seeded.randrange(1, 90)
            agent.run(goal, user=user, thread=f"{number}{user}", metadata={"who": user[-4:]})
        kept = [record.id for record in agent.runs(metadata={"who": "kept"})]
        size = len(raw(tmp_path))
        deleting = threading.Thread(target=lambda: agent.delete(metadata={"who": "ebra"}))
        deleting.start()
        during_a_copy = 0
        while deleting.is_alive():
            kept.append(other.run("Hi", user="new", key=str(len(kept))).id)
            during_a_copy += bool(
                sql(path, "SELECT 1 FROM sqlite_master WHERE name = 'scrub_copy'")
            )
            deleting.join(0.005)
        assert during_a_copy
        assert {record.id for record in agent.runs()} == set(kept)
        assert {agent.result(run_id).answer for run_id in kept} == {"ok"}
    assert b"ebra" not in raw(tmp_path) and len(raw(tmp_path)) < size
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_delete_that_broke_off_is_finished_by_the_next(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    path = tmp_path / "s.db"
    with chatty(path) as agent:
        agent.run("stays", user="kept")
        agent.run("zebra", user="gone")
        schema = "SELECT type, rtrim(name, '_') FROM sqlite_master ORDER BY 2"
        before = sql(path, schema)
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(scrub, "_swap", fail)
            agent.delete(user="gone")
        assert agent.delete(user="gone") == 0
        assert sql(path, schema) == before
        agent.run("new")
        assert sql(path, "SELECT number FROM runs ORDER BY 1") == [(1,), (3,)]
    assert b"zebra" not in raw(tmp_path)


def test_a_full_text_index_loses_the_terms_of_deleted_rows(tmp_path):
    path = tmp_path / "s.db"
    with chatty(path) as agent:
        run_id = agent.run("Hi").id
        sql(path, "CREATE VIRTUAL TABLE notes USING fts5(text)")
        for text in ("okapi", "zebra", "yak"):
            sql(path, "INSERT INTO notes VALUES (?)", text)
        sql(path, "DELETE FROM notes WHERE text = 'zebra'")
        agent.delete(id=run_id)
    assert b"zebra" not in raw(tmp_path)
    sql(path, "INSERT INTO notes (notes) VALUES ('integrity-check')")
    assert sql(path, "SELECT text FROM notes('okapi')") == [("okapi",)]


def test_the_facts_of_format_1_are_kept_and_can_be_erased(tmp_path):
    path = tmp_path / "s.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(MIGRATIONS[0])
        db.executescript(f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 1")
        rows = [("a", "u", "1", "Has a zebra", "pet"), ("b", "u", "2", "Lives in Oslo", "home")]
        db.executemany("INSERT INTO plainloop_facts VALUES (?, ?, ?, ?, ?, 'r', 5, '', NULL)", rows)
        db.commit()
    with Memory(path) as memory:
        [oslo] = memory.recall("Oslo", user="u")
        assert (oslo.id, oslo.key, oslo.source, oslo.created) == ("b", "home", "r", 5)
        memory.remember("Lives in Lima", user="u", key="home")
        assert memory.forget("a") == 1
        assert [fact.text for fact in memory.facts(user="u")] == ["Lives in Lima"]
        assert b"zebra" not in raw(tmp_path) and b"Oslo" not in raw(tmp_path)
