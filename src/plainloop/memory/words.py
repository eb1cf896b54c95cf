"""Matching by words: BM25 over stems, and over characters and their pairs in Chinese."""

import functools
import heapq
import math
import operator
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import snowballstemmer

from plainloop._util.text import plain

MAX_QUERY_TERMS = 64
CROWD = 1000  # facts that share a term
LENGTH_PENALTY = 0.25
FILLER_WEIGHT = 0.1

# Chinese, Japanese, Korean and Thai, where spaces do not set words apart.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")
_RUNS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")

# Sharing these does not make a fact relevant. Most facts begin with "the user" or "用户".
_FILLER_WORDS = frozenset(
    """
    a about after again all also am an and any anything are as at be because been before being but
    by can could d did didn do does doesn doing don for from get give had has have he hello her here
    hers hi him his how i if in into is isn it its just know let like likes ll m many me more most
    much my need no not now of ok on one or our out please re s she should so some something t tell
    than thank thanks that the their them then there these they this those to today too up us user
    users ve very want wants was we were what when where which who whom whose why will with would
    yes you your
    """.split()  # noqa: SIM905
)
_FILLER_CHARACTERS = re.compile(
    "用户|什么|怎么样?|如何|为何|多少|哪[里儿些个]?|可以|能否|知道|告诉|请问|谢谢|你好|今天|现在|喜欢"
    "|一[个下些只点]|没有|[我你您他她它们的了是在有和与吗呢吧啊呀这那请帮给把被对也都就很不叫谁几想要]"
)


def terms(text: str) -> set[str]:
    found: set[str] = set()
    for run, word in _runs(text):
        if run:
            found.update(run, _pairs(run))
        else:
            found.add(_stem(word))
    return found


def telling_terms(text: str) -> set[str]:
    """Those that say what a text is about. One character counts only where it stands alone."""
    found: set[str] = set()
    for run, word in _runs(text):
        if word and word not in _FILLER_WORDS:
            found.add(_stem(word))
        for part in filter(None, _FILLER_CHARACTERS.split(run)):
            found.update(_pairs(part) or part)
    return found or terms(text) & {"like", "喜欢", "叫"}  # as in "What do I like?"


def _runs(text: str) -> list[tuple[str, str]]:
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return _RUNS.findall(plain(text))


def _pairs(run: str) -> list[str]:
    return list(map(operator.add, run, run[1:]))


@functools.lru_cache(50_000)
def _stem(word: str) -> str:
    if not word.isalpha() or len(word) > 30:
        return word
    return str(snowballstemmer.stemmer("english").stemWord(word))  # threads cannot share one


_FILLER_STEMS = frozenset(map(_stem, _FILLER_WORDS))


class WordIndex:
    """Facts are short, so a term counts once however often a fact has it."""

    def __init__(self) -> None:
        self._having: defaultdict[str, set[int]] = defaultdict(set)
        self._lengths: dict[int, int] = {}
        self._total_length = 0

    def add(self, number: int, text: str) -> None:
        found = terms(text)
        for term in found:
            self._having[term].add(number)
        self._lengths[number] = len(found)
        self._total_length += len(found)

    def remove(self, number: int, text: str) -> None:
        for term in terms(text):
            self._having[term].remove(number)
            if not self._having[term]:
                del self._having[term]
        self._total_length -= self._lengths.pop(number)

    def search(self, query: str, limit: int) -> dict[int, float]:
        weighted = self._weigh(query)
        to_come = sum(weight for weight, _ in weighted)
        scores: dict[int, float] = {}
        for weight, having in weighted:
            matched: Iterable[int] = having
            if len(having) > CROWD:
                bar = heapq.nlargest(limit, scores.values())[-1] if len(scores) >= limit else 0
                if bar > to_come:  # the remaining terms cannot lift a new fact into the best
                    scores = {n: score for n, score in scores.items() if score + to_come >= bar}
                    matched = having.intersection(scores)
                elif len(having) > len(self._lengths) / 2:  # it says too little to visit them all
                    newest = [] if bar else sorted(having)[-max(limit, CROWD) :]
                    matched = having.intersection([*scores, *newest])
            for number in matched:
                scores[number] = scores.get(number, 0) + weight
            to_come -= weight
        # Backwards, since a heap is slowest when each entry beats the last.
        best = heapq.nlargest(limit, zip(reversed(scores.values()), reversed(scores), strict=True))
        per_term = LENGTH_PENALTY * len(self._lengths) / max(self._total_length, 1)
        return {n: s / (1 - LENGTH_PENALTY + per_term * self._lengths[n]) for s, n in best}

    def _weigh(self, query: str) -> list[tuple[float, set[int]]]:
        """Each term's weight and the facts that have it. A term of just one fact weighs 1."""
        count, weighted = len(self._lengths), []
        for term in sorted(terms(query) & self._having.keys()):
            having = self._having[term]
            rarity = math.log((count + 1) / (len(having) + 0.5)) / math.log((count + 1) / 1.5)
            filler = term in _FILLER_STEMS or _FILLER_CHARACTERS.fullmatch(term)
            weighted.append((rarity * FILLER_WEIGHT if filler else rarity, having))
        return sorted(weighted, key=lambda pair: -pair[0])[:MAX_QUERY_TERMS]
