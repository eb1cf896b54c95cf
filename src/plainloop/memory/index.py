"""One user's facts, held in this process for searching, and kept in step with the store."""

import heapq
import itertools
import math
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeVar

from plainloop.memory.bm25 import BM25
from plainloop.memory.stores.base import Changes, Row

# In a store of a few facts, a faint match of words would otherwise stand out as a strong one.
LEAST_WORD_SPREAD = 0.4
RERANK_WEIGHT = 1.5  # beside the first ranking

T = TypeVar("T")


class Index:
    """One user's facts. Its methods block, and any thread may call them."""

    def __init__(self) -> None:
        self.cursor: object = None
        self.catching_up = threading.Lock()
        self._lock = threading.Lock()
        self._counter = itertools.count()
        self._numbers: dict[str, int] = {}
        self._rows: dict[int, Row] = {}
        self._digests: Counter[str] = Counter()
        self._words = BM25()
        self._vectors: defaultdict[str, Vectors] = defaultdict(Vectors)  # by embedder

    def __len__(self) -> int:
        return len(self._rows)

    def apply(self, since: object, changes: Changes) -> bool:
        """Apply a store's changes. Returns False if another thread has moved the index on."""
        with self._lock:
            if self.cursor != since:
                return self.cursor == changes.cursor
            gone = changes.gone
            if gone is None:
                gone = list(self._numbers.keys() - {row.id for row in changes.rows})
            for fact_id in gone:
                self._remove(fact_id)
            for row in sorted(changes.rows, key=lambda row: row.created):
                if self._rows.get(self._numbers.get(row.id, -1)) != row:
                    self._remove(row.id)
                    number = self._numbers[row.id] = next(self._counter)
                    self._rows[number] = row.replace(vector=None)
                    self._digests[row.digest] += 1
                    self._words.add(number, row.text)
                    self._vectors[row.embedder].add(row.id, row.vector or b"")
            self.cursor = changes.cursor
            return True

    def _remove(self, fact_id: str) -> None:
        if (number := self._numbers.pop(fact_id, None)) is not None:
            row = self._rows.pop(number)
            self._digests[row.digest] -= 1
            if not self._digests[row.digest]:
                del self._digests[row.digest]
            self._words.remove(number, row.text)
            self._vectors[row.embedder].remove(fact_id)

    def has(self, digest: str) -> bool:
        with self._lock:
            return digest in self._digests

    def has_id(self, fact_id: str) -> bool:
        return fact_id in self._numbers

    def newest_keys(self, count: int) -> list[str]:
        with self._lock:
            keys = (row.key for row in reversed(self._rows.values()) if row.key)
            return list(itertools.islice(keys, count))

    def not_embedded_by(self, embedder: str) -> list[Row]:
        with self._lock:
            others = [vectors for name, vectors in self._vectors.items() if name != embedder]
            return [self._rows[self._numbers[i]] for vectors in others for i in vectors.ids]

    def nearest(self, embedder: str, vector: bytes, limit: int) -> dict[str, float]:
        with self._lock:
            return self._vectors[embedder].nearest(vector, limit)

    def rank(self, query: str, similar: dict[str, float], limit: int) -> list[tuple[float, Row]]:
        """Rank facts by words and by vectors together. Of equals, the newest comes first."""
        with self._lock:
            by_words = self._words.search(query, limit)
            by_vectors = {self._numbers[i]: s for i, s in similar.items() if i in self._numbers}
            scores = combine_scores(by_words, by_vectors, candidates=min(limit, len(self)))
            ranked = [(score, self._rows[number]) for number, score in scores.items()]
        return sorted(ranked, key=lambda pair: (-pair[0], -pair[1].created))


def combine_scores(
    by_words: dict[int, float], by_vectors: dict[int, float], *, candidates: int
) -> dict[int, float]:
    """Add two rankings of any texts. `candidates` is how many each was asked for and could give."""
    if not by_vectors:
        return by_words
    unmatched = [0.0] * (candidates - len(by_words))
    scores = _standardise(by_words, unmatched, LEAST_WORD_SPREAD)
    trust = len(by_vectors) / (len(by_vectors) + 3)  # among a few, one stands out by chance
    for number, score in _standardise(by_vectors, [], 0.001).items():
        scores[number] = scores.get(number, 0) + trust * score
    return scores


def add_rerank_scores(ranked: list[tuple[float, T]], scores: list[float]) -> list[tuple[float, T]]:
    """Add a reranker's scores to the leading items, and sort again."""
    lowest = min(scores, default=0)
    leading = [
        (first + RERANK_WEIGHT * (second - lowest), item)
        for (first, item), second in zip(ranked, scores, strict=False)
    ]
    return sorted(leading + ranked[len(scores) :], key=lambda pair: -pair[0])


def _standardise(scores: dict[int, float], rest: list[float], least: float) -> dict[int, float]:
    """Express scores in standard deviations above the lowest, so that any two can be added."""
    values = [*scores.values(), *rest] or [0]
    lowest, (_, spread) = min(values), mean_and_spread(values)
    return {number: (score - lowest) / max(spread, least) for number, score in scores.items()}


def mean_and_spread(values: list[float]) -> tuple[float, float]:
    mean = sum(values) / len(values)
    return mean, math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))


def similarity(one: bytes, other: bytes | bytearray) -> float:
    return float(sum(map(operator.mul, memoryview(one).cast("f"), memoryview(other).cast("f"))))


class Vectors:
    """The vectors of one embedder, end to end in one buffer."""

    def __init__(self) -> None:
        self.ids: list[str] = []
        self._places: dict[str, int] = {}
        self._buffer = bytearray()

    def add(self, fact_id: str, vector: bytes) -> None:
        self._places[fact_id] = len(self.ids)
        self.ids.append(fact_id)
        self._buffer += vector

    def remove(self, fact_id: str) -> None:
        """Remove a vector, and move the last one into the gap."""
        size = len(self._buffer) // len(self.ids)
        place, last = self._places.pop(fact_id), self.ids.pop()
        end = len(self.ids) * size
        if last != fact_id:
            self.ids[place], self._places[last] = last, place
            self._buffer[place * size : (place + 1) * size] = self._buffer[end:]
        del self._buffer[end:]

    def nearest(self, vector: bytes, limit: int) -> dict[str, float]:
        best: Iterable[tuple[float, int]]
        size, count = len(vector), len(self.ids)
        try:
            import numpy as np
        except ImportError:
            stored = (self._buffer[place * size : (place + 1) * size] for place in range(count))
            best = heapq.nlargest(limit, ((similarity(vector, v), n) for n, v in enumerate(stored)))
        else:
            matrix = np.frombuffer(self._buffer, np.float32).reshape(count, size // 4)
            scores = np.einsum("ij,j", matrix, np.frombuffer(vector, np.float32))  # on one thread
            places = np.argpartition(scores, -limit)[-limit:] if count > limit else np.arange(count)
            best = zip(scores[places].tolist(), places.tolist(), strict=True)
        return {self.ids[place]: score for score, place in best}
