"""One suite for the three stores."""

import asyncio
import random
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from postgres import PASSWORD, free_port, postgres_server, postgres_url  # noqa: F401

from plainloop import Memory, SetupError, StoreError

TOPICS = [("peanut", "snack"), ("oslo", "city"), ("jazz", "music")]


class Topics:
    """An embedder that knows a few synonyms. Each seed is another model."""

    def __init__(self, size=8, seed=0):
        self.size, self.seed, self.seen, self.down = size, seed, [], False

    def __call__(self, texts):
        if self.down or any("refused" in text for text in texts):
            raise RuntimeError("the embedder says no")
        self.seen += texts
        return [self.vector(text.lower()) for text in texts]

    def vector(self, text):
        about = [any(word in text for word in words) for words in TOPICS]
        noise = random.Random(zlib.crc32(text.encode()))
        vector = [*about, *(noise.uniform(0, 0.1) for _ in range(self.size - 3))]
        return vector[self.seed :] + vector[: self.seed]


def texts(facts):
    return [fact.text for fact in facts]


@pytest.fixture(params=["sqlite", "postgres", "qdrant"])
def store(request, tmp_path):
    if request.param == "qdrant":
        return pytest.importorskip("qdrant_client").QdrantClient(":memory:")
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "store.db")


@pytest.fixture
def memory(store):
    with Memory(store) as memory:
        yield memory


def test_a_fact_comes_back_whole(memory):
    before = time.time()
    [stored] = memory.remember("The user lives in Oslo. ✅", key="home", source="run1")
    [found] = memory.recall("Where am I living?")
    assert (found.text, found.key, found.source) == ("The user lives in Oslo. ✅", "home", "run1")
    assert before <= found.created <= time.time() and found.score > 0
    assert memory.facts() == [stored] == [found.replace(score=0)]


def test_words_match_in_chinese_and_english(memory):
    facts = ["用户对花生过敏", "用户养了一只猫", "用户用iPhone15开会", "José prefers window seats"]
    memory.remember(facts)
    for query, place in {"花生": 0, "猫": 1, "ＩＰＨＯＮＥ15": 2, "jose": 3, "SEAT?": 3}.items():
        assert texts(memory.recall(query)) == [facts[place]]
    for query in ("", "  ", "?!", "volcano", "\" OR * NEAR( %_'; --", "\0\ud800"):
        assert memory.recall(query) == []


def test_a_repeat_is_stored_once_and_a_key_replaces(memory):
    [first] = memory.remember("lives in Oslo", key="home")
    [again] = memory.remember(["Lives in  Oslo.\r\n", "", "lives in Oslo"])
    assert (again.id, again.key) == (first.id, "home")
    assert len(memory.recall("lives")) == 1
    assert memory.keys() == ["home"]
    memory.remember("lives in Lima now", key="home")
    assert texts(memory.recall("lives in Oslo")) == texts(memory.facts()) == ["lives in Lima now"]


def test_of_equal_facts_the_last_said_comes_first(memory):
    for city in ("Oslo", "Lima", "Oslo"):
        memory.remember(f"lives in {city}")
        assert memory.recall("lives")[0].text == f"lives in {city}"
    assert texts(memory.facts(limit=1)) == ["lives in Oslo"]


@pytest.mark.parametrize("embed", [None, Topics()])
def test_users_are_apart(store, embed):
    with Memory(store, embed=embed) as memory:
        memory.remember("my locker is 0", key="locker")
        assert not memory.has_users()
        names = ["%", "None", "U1", "u1", "u1' OR 1=1", "张三"]
        for name in names:
            memory.remember(f"my locker is {name}", user=name, key="locker")
        for name in names:
            assert texts(memory.recall("locker", 9, user=name)) == [f"my locker is {name}"]
        assert texts(memory.recall("locker", 9)) == ["my locker is 0"]
        assert memory.recall("locker", user="u2") == []
        assert memory.has_users() and memory.users() == names


def test_forgetting(store):
    with Memory(store, embed=Topics()) as memory:
        peanuts, _, _ = memory.remember(["no peanuts", "likes jazz", "in Oslo"], user="u1")
        memory.remember("no peanuts", user="u2")
        assert memory.forget(peanuts.id, user="u2") == 0
        assert memory.recall("snack", 1, user="u1")[0].id == peanuts.id
        assert [memory.forget(peanuts.id), memory.forget(peanuts.id)] == [1, 0]
        assert texts(memory.recall("city", 9, user="u1")) == ["in Oslo", "likes jazz"]
        assert memory.forget(user="u1") == 2
        assert memory.recall("city", user="u1") == [] and memory.users() == ["u2"]
        for nothing in ({}, {"fact_id": ""}, {"user": ""}, {"fact_id": "", "user": "u2"}):
            with pytest.raises(SetupError):
                memory.forget(**nothing)
        assert texts(memory.facts(user="u2")) == ["no peanuts"]


@pytest.mark.parametrize("seed", range(2))
def test_two_memories_on_one_store_agree_with_a_plain_dict(store, seed):
    chance, expected = random.Random(seed), {}  # text to key
    with Memory(store, embed=Topics()) as one, Memory(store, embed=Topics()) as other:
        for _ in range(80):
            writer, roll = chance.choice([one, other]), chance.random()
            if roll < 0.05:
                assert writer.forget(user="u") == len(expected)
                expected = {}
            elif roll < 0.2 and expected:
                fact = chance.choice(writer.facts(user="u"))
                writer.forget(fact.id)
                del expected[fact.text]
            else:
                text, key = f"item {chance.randrange(9)}", chance.choice([None, None, "a", "b"])
                writer.remember(text, user="u", key=key)
                expected = {t: k for t, k in expected.items() if not key or k != key}
                expected[text] = key or expected.get(text)
            if chance.random() < 0.5:
                found = chance.choice([one, other]).recall("unlike any", 99, user="u")
                assert {fact.text: fact.key for fact in found} == expected


def test_threads_and_event_loops_share_a_memory(store):
    async def work(number):
        await asyncio.gather(
            memory.aremember(["a shared fact", f"fact of thread{number}"]),
            memory.aremember(f"the winner is {number}", key="winner"),
        )
        return texts(await memory.arecall(f"thread{number}", 1))

    with Memory(store, embed=Topics()) as memory, ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: asyncio.run(work(number)), range(8)))
        assert len(memory.facts()) == 10
    assert all(len(facts) == 1 for facts in found)


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_what_another_process_does_shows_at_once(store, memory):
    [old] = memory.remember("lives in Oslo")
    assert texts(memory.recall("lives")) == ["lives in Oslo"]
    script = "import sys, plainloop; m = plainloop.Memory(sys.argv[1])\n"
    script += "m.forget(sys.argv[2]); m.remember('lives in Lima')"
    done = subprocess.run([sys.executable, "-c", script, store, old.id], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert texts(memory.recall("lives")) == ["lives in Lima"]


@pytest.mark.parametrize("changed", [{"size": 4}, {"seed": 1}])
def test_a_change_of_embedder_re_embeds_with_progress(store, changed, capsys):
    facts = ["no peanuts", "likes jazz", "in Oslo"]
    Memory(store, embed=Topics()).remember(facts)
    same = Topics()
    assert texts(Memory(store, embed=same).recall("snack", 1)) == ["no peanuts"]
    assert not set(same.seen) & set(facts) and not capsys.readouterr().err

    with Memory(store, embed=Topics(**changed)) as memory:
        for query, fact in zip(["snack", "music", "city"], facts, strict=True):
            assert texts(memory.recall(query, 1)) == [fact]
    assert capsys.readouterr().err == "Re-embedding facts: 3/3\n"


def test_a_failing_embedder_loses_nothing(store, caplog):
    embed = Topics()
    embed.down = True
    with Memory(store, embed=embed) as memory:
        memory.remember(["likes jazz", "a refused fact", "no peanuts"])
        assert texts(memory.recall("peanuts")) == ["no peanuts"]
        assert "the embedder says no" in caplog.text
        embed.down = False
        assert texts(memory.recall("snack", 1)) == ["no peanuts"]
        assert texts(memory.recall("music", 1)) == ["likes jazz"]
        assert len(memory.facts()) == 3


def test_a_fact_forgotten_while_it_is_embedded_stays_forgotten(store, memory):
    def embed(batch):
        memory.forget(user="u")
        return Topics()(batch)

    slow = Memory(store, embed=embed)
    slow.remember("no peanuts", user="u")
    assert slow.recall("peanuts", user="u") == [] == memory.users()


def test_forgetting_leaves_no_trace_in_the_file(tmp_path):
    memory = Memory(tmp_path / "store.db", embed=Topics())
    [fact] = memory.remember("the code is zebra417")
    memory.remember("the code is okapi9", user="someone-gone")
    memory.remember("stays", user="u2")
    memory.forget(fact.id)
    memory.forget(user="someone-gone")
    raw = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"stays" in raw and not any(word in raw for word in (b"zebra", b"okapi", b"someone"))


def test_postgres_may_restart(postgres_server, postgres_url):  # noqa: F811
    with Memory(postgres_url) as memory:
        memory.remember("lives in Oslo")
        postgres_server.restart()
        assert texts(memory.recall("Oslo")) == ["lives in Oslo"]


@pytest.mark.parametrize(
    ("module", "address"),
    [
        ("asyncpg", "postgresql://me:{password}@127.0.0.1:{port}/db"),
        ("asyncpg", "postgresql://127.0.0.1:{password}/db"),
        ("qdrant_client", "http://127.0.0.1:{port}"),
        ("qdrant_client", "qdrant://127.0.0.1:{port}"),
    ],
)
def test_a_store_that_cannot_be_reached_says_so(module, address):
    pytest.importorskip(module)
    memory = Memory(address.format(port=free_port(), password=PASSWORD))
    with pytest.raises((StoreError, SetupError), match=r"server is up|Write the store") as raised:
        memory.remember("a fact")
    assert PASSWORD not in str(raised.value)


def test_qdrant_in_a_folder(tmp_path):
    pytest.importorskip("qdrant_client")
    with Memory(f"qdrant:{tmp_path / 'q'}", embed=Topics()) as memory:
        memory.remember(["no peanuts", "likes jazz"])
    with Memory(f"qdrant:{tmp_path / 'q'}", embed=Topics()) as memory:
        assert texts(memory.recall("snack", 1)) == ["no peanuts"]


def test_building_and_looking_create_nothing(tmp_path, monkeypatch):
    memory = Memory(embed="local")
    assert memory.recall("x") == memory.facts() == memory.users() == []
    assert memory.forget(user="u") == 0 and not list(tmp_path.iterdir())
    Memory().remember("a fact")
    monkeypatch.setenv("PLAINLOOP_STORE", "other.db")
    Memory().remember("a fact")
    assert (tmp_path / ".plainloop" / "store.db").exists() and (tmp_path / "other.db").exists()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Memory("redis://127.0.0.1"),
        lambda: Memory(""),
        lambda: Memory(embed=3),
        lambda: Memory(embed="no-such-model"),
        lambda: Memory(max_tokens=-1),
        lambda: Memory().remember(" "),
        lambda: Memory().remember(None),
        lambda: Memory().remember(b"bytes"),
        lambda: Memory().remember({"home": "Oslo"}),
        lambda: Memory().remember(["fine", "x" * 100_001]),
        lambda: Memory().remember(["one", "two"], key="both"),
        lambda: Memory().remember("fine", user=7),
        lambda: Memory().recall(None),
        lambda: Memory().recall("fine", -1),
    ],
)
def test_a_mistake_is_refused_and_stores_nothing(mistake):
    with pytest.raises(SetupError):
        mistake()
    assert Memory().facts() == []


def test_a_memory_serves_an_async_block():
    async def remember():
        async with Memory("facts.db") as memory:
            await memory.aremember("Likes tea.")

    asyncio.run(remember())
    assert [fact.text for fact in Memory("facts.db").facts()] == ["Likes tea."]
