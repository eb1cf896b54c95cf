"""Measures memory: how often recall finds the right fact, and how long it takes.

    python benchmarks/recall.py quality FOLDER [--embed local] [--store STORE]
    python benchmarks/recall.py speed [--store STORE] [--sizes 10000 100000]

FOLDER holds pairs of files, with a JSON object on each line:
NAME-facts.jsonl {scope, id, text} and NAME-queries.jsonl {scope, query, relevant: [ids]}.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from plainloop import Memory


def read(file):
    return [json.loads(line) for line in file.read_text("utf-8-sig").splitlines() if line.strip()]


def timed(times, function, *args, **options):
    cpu, wall = time.process_time(), time.perf_counter()
    result = function(*args, **options)
    times.append((time.process_time() - cpu, time.perf_counter() - wall))
    return result


def spell(times):
    cpu, wall = (
        sorted(1000 * seconds for seconds in column) for column in zip(*times, strict=True)
    )
    return (
        f"CPU {statistics.median(cpu):.1f} ms (p95 {cpu[len(cpu) * 95 // 100]:.1f}), "
        f"wall {statistics.median(wall):.1f} ms"
    )


def quality(args, store):
    memory = Memory(store, embed=args.embed)
    for file in sorted(args.folder.glob("*-facts.jsonl")):
        name, facts = file.name.removesuffix("-facts.jsonl"), read(file)
        users = {fact["scope"]: uuid.uuid4().hex for fact in facts}
        for scope, user in users.items():
            memory.remember([fact["text"] for fact in facts if fact["scope"] == scope], user=user)
        texts = {fact["id"]: fact["text"].strip() for fact in facts}
        hits, times = [], []
        for case in read(file.with_name(f"{name}-queries.jsonl")):
            found = timed(times, memory.recall, case["query"], 5, user=users[case["scope"]])
            hits.append(any(fact.text == texts[i] for fact in found for i in case["relevant"]))
        print(f"{name}: recall@5 {statistics.mean(hits):.1%} of {len(hits)}; {spell(times)}")
        for user in users.values():
            memory.forget(user=user)


def speed(args, store):
    """Words follow Zipf's law, as in real text. The vectors are made beforehand."""
    chance = random.Random(0)
    vectors = [[chance.gauss(0, 1) for _ in range(384)] for _ in range(5000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 20_001)))
    letters = [chr(0x4E00 + number) for number in range(3000)]
    languages = {
        "English": [f"w{number} " for number in range(20_000)],
        "Chinese": [
            "".join(chance.choices(letters, cum_weights=weights[:3000], k=2)) for _ in weights
        ],
    }

    def embed(texts):
        return [vectors[random.Random(text).randrange(5000)] for text in texts]

    for (language, words), embedder in itertools.product(languages.items(), (None, embed)):

        def sentences(count, length, words=words):
            picks = (chance.choices(words, cum_weights=weights, k=length) for _ in range(count))
            return list(map("".join, picks))

        memory, user, stored = Memory(store, embed=embedder), uuid.uuid4().hex, 0
        for size in args.sizes:
            memory.remember(sentences(size - stored, 12), user=user)
            memory.close()
            stored, first, recalls, writes = size, [], [], []
            timed(first, memory.recall, "anything", user=user)
            for query, fact in zip(sentences(200, 8), sentences(200, 12), strict=True):
                timed(writes, memory.remember, fact, user=user)
                timed(recalls, memory.recall, query, 5, user=user)
            print(f"{language}, {'words and vectors' if embedder else 'words'}, {size:,} facts")
            print(f"  recall: {spell(recalls)}; the first: CPU {first[0][0]:.2f} s")
            print(f"  remember: {spell(writes)}", flush=True)
        memory.forget(user=user)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--embed")
    parser.add_argument("--store", help="default: a temporary SQLite file")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    if args.measure == "quality" and not (args.folder and args.folder.is_dir()):
        parser.error("quality needs the folder of the data sets")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        {"quality": quality, "speed": speed}[args.measure](args, args.store or Path(folder, "m.db"))
