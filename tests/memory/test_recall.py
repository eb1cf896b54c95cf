"""Ranking, the relevance cut-off, embedders and the command line."""

import json
import math
import os
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_memory import Topics, texts

from plainloop import Memory, Model, SetupError
from plainloop._util.text import measure
from plainloop.cli import main


def crowded(batch):
    """Like the E5 models, to which even unrelated texts are much alike."""
    return [[*vector, 3] for vector in Topics()(batch)]


def meaningless(batch):
    return [[random.Random(f"{n}{text}").gauss(0, 1) for n in range(16)] for text in batch]


def constant(batch):
    return [[1, 1]] * len(batch)


@pytest.mark.parametrize("embed", [None, Topics(), crowded, meaningless, constant])
@pytest.mark.parametrize(
    ("fact", "related", "unrelated"),
    [
        ("The user is allergic to peanuts.", "Any allergic risk?", "What is the user's order?"),
        ("The user likes tea.", "What do I like?", "I would like to get a refund."),
        ("用户对花生过敏", "花生酱能吃吗", "用户的学生证过期了，对吗？"),
        ("用户养了一只猫", "我的猫叫什么？", "帮我写一首诗"),
    ],
)
def test_only_a_relevant_fact_enters_a_prompt(embed, fact, related, unrelated):
    memory = Memory(":memory:", embed=embed)
    memory.remember(fact)
    assert texts(memory.relevant(related)) == [fact]
    assert memory.relevant(unrelated) == []


@pytest.mark.parametrize("embed", [Topics(), crowded])
def test_meaning_outranks_filler_words(embed):
    memory = Memory(":memory:", embed=embed)
    memory.remember(["no peanuts", "jazz is the best"])
    assert texts(memory.relevant("Which is the snack?")) == ["no peanuts"]
    assert texts(memory.recall("Which is the snack?")) == ["no peanuts", "jazz is the best"]


def test_the_token_cap_binds_the_prompt_and_not_recall():
    memory = Memory(":memory:", max_tokens=40)
    memory.remember([f"会议室{number}在三楼东侧" for number in range(20)] + ["会议室" * 50])
    chosen = texts(memory.relevant("会议室"))
    assert 28 < measure("".join(chosen)).tokens <= 40
    assert len(memory.recall("会议室", 50)) == 21


def test_a_large_store_finds_what_a_full_scan_would():
    chance, words = random.Random(0), [f"w{number}" for number in range(14)]
    facts = [{*chance.sample(words, 4), f"n{number}", "always"} for number in range(5000)]
    weights = {word: math.log(5001 / (sum(word in f for f in facts) + 0.5)) for word in words}
    memory = Memory(":memory:")
    memory.remember(" ".join(sorted(fact)) for fact in facts)
    for _ in range(20):
        query = set(chance.sample(words, chance.randint(1, 7)))
        best = sorted((sum(map(weights.get, query & fact)) for fact in facts), reverse=True)[:5]
        found = texts(memory.recall(f"always {' '.join(query)}", 5))
        assert [sum(map(weights.get, query & {*t.split()})) for t in found] == pytest.approx(best)
    assert len(memory.recall("always", 2000)) == 2000
    assert "n0" in memory.recall("always n0")[0].text.split()


def test_vectors_need_no_numpy_and_the_embedder_may_be_async(monkeypatch):
    async def embed(batch):
        return Topics()(batch)

    monkeypatch.setitem(sys.modules, "numpy", None)
    memory = Memory(":memory:", embed=embed)
    memory.remember(["likes jazz", "no peanuts", "in Oslo"])
    assert texts(memory.recall("snack", 1)) == ["no peanuts"]


@pytest.mark.parametrize("answer", [[], [[math.nan]], [[]], None, [["a"]], [[1], [1, 2]]])
def test_bad_vectors_leave_the_words_working(answer, caplog):
    memory = Memory(":memory:", embed=lambda batch: answer)
    memory.remember("no peanuts")
    assert texts(memory.recall("peanuts")) == ["no peanuts"]
    assert "The embedder failed" in caplog.text


@pytest.fixture
def endpoint():
    """It takes ten texts at most, answers out of order, and first fails with each of `errors`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            key = self.headers["Authorization"]
            server.seen.append((self.path, key, body))
            status = server.errors.pop() if server.errors else 200
            status = status if len(body["input"]) <= 10 else 400
            data = [{"index": n, "embedding": v} for n, v in enumerate(self.vectors(body["input"]))]
            answer = {"data": data[::-1]} if status == 200 else {"error": f"no, {key}"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def vectors(self, batch):
            return [list(map(float, vector)) for vector in Topics()(batch)]

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.errors = [], []
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.model = Model("bge", base_url=url, api_key="sk-secret-key", dimensions=8)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_endpoint_gets_small_batches_and_a_second_try(endpoint, caplog):
    endpoint.errors = [429]
    memory = Memory(":memory:", embed=endpoint.model)
    memory.remember(["no peanuts", *(f"fact {number}" for number in range(24))])
    assert texts(memory.recall("snack", 1)) == ["no peanuts"]
    assert [len(body["input"]) for _, _, body in endpoint.seen] == [10, 10, 10, 5, 1]
    path, key, body = endpoint.seen[0]
    assert (path, key) == ("/v1/embeddings", "Bearer sk-secret-key")
    assert (body["model"], body["dimensions"]) == ("bge", 8) and not caplog.text


def test_an_endpoint_that_refuses_is_logged_without_the_key(endpoint, caplog):
    endpoint.errors = [401]
    memory = Memory(":memory:", embed=endpoint.model)
    memory.remember("no peanuts")
    assert "401" in caplog.text and "sk-secret-key" not in caplog.text
    assert texts(memory.recall("snack")) == ["no peanuts"]


def test_a_missing_key_is_named_and_the_fact_is_kept():
    memory = Memory(":memory:", embed="openai:text-embedding-3-small")
    with pytest.raises(SetupError, match="OPENAI_API_KEY"):
        memory.remember("no peanuts")
    assert texts(memory.facts()) == ["no peanuts"]


def test_the_local_models_understand_chinese_and_english():
    facts = ["用户对花生过敏", "The user likes jazz.", "用户养了一只猫", "The user lives in Oslo."]
    memory = Memory(":memory:", embed="local")
    try:
        memory.remember(facts)
    except SetupError as error:  # no extra, or no way to the models
        pytest.skip(str(error))
    assert os.environ["ORT_DISABLE_TELEMETRY"]
    for query, place in {"Any food allergies?": 0, "放点音乐": 1, "我的宠物": 2}.items():
        assert memory.recall(query)[0].text == memory.relevant(query)[0].text == facts[place]
    for query in ("What is 17 times 23?", "量子力学是什么", "Refund order ORD-9911", "你好"):
        assert memory.relevant(query) == []


def test_the_command_line(capsys):
    def run(*words, status=0):
        assert main(["memory", *words, "--store", "m.db"]) == status
        return capsys.readouterr()

    run("add", "lives in Oslo", "--user", "u1", "--key", "home")
    run("add", "--user", "u1", "lives", "in", "Lima", "--key", "home")
    run("add", "--user", "u1", "用户对花生过敏\x1b[2J")
    assert "花生过敏\\u001b[2J" in run("search", "花生", "--user", "u1").out
    listed = run("list")
    assert not listed.out and "--user: u1" in listed.err
    _, home = json.loads(run("list", "--user", "u1", "--json").out)
    assert (home["text"], home["key"], home["source"]) == ("lives in Lima", "home", None)

    for wrong in (["forget"], ["add"], ["search"], ["list", "u1"]):
        assert run(*wrong, status=2).err.count("\n") == 1
    assert run("forget", home["id"]).out == "Forgot 1 fact.\n"
    assert "no fact" in run("forget", home["id"], status=1).err
    assert json.loads(run("forget", "--user", "u1", "--json").out) == {"forgotten": 1}


def test_the_current_fact_comes_last_in_a_prompt():
    memory, said = Memory(":memory:"), ["Lives in the old town of Oslo", "Lives in Lima"]
    for text in said:
        memory.remember(text)
    assert texts(memory.relevant("Where do I live?")) == said


CHINESE = ["用户养了一只猫。", "用户住在上海。"]
TRADITIONAL = ["用戶養了一隻貓。", "用戶喜歡喝茶。", "使用者沒有駕照。"]
JAPANESE = [
    "ユーザーは犬を二匹飼っています。",
    "ユーザーは京都に住んでいます。",
    "ユーザーはそばアレルギーがあります。",
    "ユーザーはクレジットカードで払いたいと思っています。",
    "ユーザーはりんごが好きです。",
]
KOREAN = [
    "사용자는 고양이를 키우고 있습니다.",
    "사용자는 부산에 살고 있습니다.",
    "사용자는 땅콩 알레르기가 있어요.",
    "사용자는 사과를 좋아합니다.",
    "사용자는 차가 없는 학생입니다.",
    "사용자의 나이는 서른입니다.",
]


@pytest.mark.parametrize(
    ("facts", "query", "expected"),
    [
        (CHINESE, "我的猫生病了", [0]),
        (CHINESE, "推荐一款猫粮", [0]),
        (CHINESE, "记住这份营养表", []),
        (TRADITIONAL, "用戶手冊在哪裡？", []),
        (TRADITIONAL, "請問使用者的訂單為什麼沒有到？", []),
        (TRADITIONAL, "我的貓生病了", [0]),
        (TRADITIONAL, "我喜歡什麼？", [1]),
        (JAPANESE, "このコードは何をしているのですか？", []),
        (JAPANESE, "明日の天気について教えてください。", []),
        (JAPANESE, "会議がありますが、どうすればいいと思いますか", []),
        (JAPANESE, "ユーザーの注文をキャンセルしたいです", []),
        (JAPANESE, "ありがとうございました。よろしくお願いします。", []),
        (JAPANESE, "犬の散歩はいつがいいですか", [0]),
        (JAPANESE, "私はどこに住んでいますか", [1]),
        (JAPANESE, "京都でそばを食べたい", [1, 2]),
        (JAPANESE, "ｶｰﾄﾞは使えますか", [3]),
        (JAPANESE, "りんごの値段は？", [4]),
        (JAPANESE, "私は何が好きですか", [4]),
        (KOREAN, "이 함수는 무엇을 하고 있습니까?", []),
        (KOREAN, "내일 회의가 있어요. 감사합니다.", []),
        (KOREAN, "사용자의 주문을 취소하고 싶습니다", []),
        (KOREAN, "이것은 오류가 없는 보고서입니다", []),
        (KOREAN, "고양이가 아파요", [0]),
        (KOREAN, "부산에서 땅콩버터를 팔아요?", [1, 2]),
        (KOREAN, "사과 가격", [3]),
        (KOREAN, "제 나이가 몇이에요?", [5]),
        (KOREAN, "차를 빌리고 싶어요", [4]),
        (KOREAN, "제가 뭘 좋아해요?", [3]),
    ],
)
def test_grammar_is_not_a_topic(facts, query, expected):
    memory = Memory(":memory:")
    memory.remember(facts)
    assert set(texts(memory.relevant(query))) == {facts[number] for number in expected}
    if expected:
        assert facts.index(memory.recall(query)[0].text) in expected
