"""Ranking short texts by the words that they share with a query. It knows nothing of facts."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable

from plainloop.memory.words import filler_among, terms

MAX_QUERY_TERMS = 64
COMMON_TERM_TEXTS = 1000  # a term that more texts have is searched with shortcuts
LENGTH_PENALTY = 0.25
FILLER_WEIGHT = 0.1


class BM25:
    """An index of numbered texts. They are short, so a term counts once however often it occurs."""

    def __init__(self) -> None:
        self._postings: defaultdict[str, set[int]] = defaultdict(set)
        self._lengths: dict[int, int] = {}
        self._total_length = 0

    def add(self, number: int, text: str) -> None:
        found = terms(text)
        for term in found:
            self._postings[term].add(number)
        self._lengths[number] = len(found)
        self._total_length += len(found)

    def remove(self, number: int, text: str) -> None:
        for term in terms(text):
            self._postings[term].remove(number)
            if not self._postings[term]:
                del self._postings[term]
        self._total_length -= self._lengths.pop(number)

    def search(self, query: str, limit: int) -> dict[int, float]:
        """Score the texts that best match the query, by their numbers."""
        weighted = self._weigh(query)
        remaining = sum(weight for weight, _ in weighted)
        scores: dict[int, float] = {}
        for weight, postings in weighted:
            matched: Iterable[int] = postings
            if len(postings) > COMMON_TERM_TEXTS:
                is_full = len(scores) >= limit
                cutoff = heapq.nlargest(limit, scores.values())[-1] if is_full else 0
                if cutoff > remaining:  # no text that has yet to match can reach the best
                    scores = {n: s for n, s in scores.items() if s + remaining >= cutoff}
                    matched = postings.intersection(scores)
                elif len(postings) > len(self._lengths) / 2:  # it says too little to visit all
                    newest = [] if cutoff else sorted(postings)[-max(limit, COMMON_TERM_TEXTS) :]
                    matched = postings.intersection([*scores, *newest])
            for number in matched:
                scores[number] = scores.get(number, 0) + weight
            remaining -= weight
        # Backwards, since a heap is slowest when each entry beats the last.
        best = heapq.nlargest(limit, zip(reversed(scores.values()), reversed(scores), strict=True))
        per_term = LENGTH_PENALTY * len(self._lengths) / max(self._total_length, 1)
        return {n: s / (1 - LENGTH_PENALTY + per_term * self._lengths[n]) for s, n in best}

    def _weigh(self, query: str) -> list[tuple[float, set[int]]]:
        """List each term's weight and the texts that have it. A term of just one text weighs 1."""
        count, weighted = len(self._lengths), []
        known = terms(query) & self._postings.keys()
        filler = filler_among(known, query)
        for term in sorted(known):
            postings = self._postings[term]
            rarity = math.log((count + 1) / (len(postings) + 0.5)) / math.log((count + 1) / 1.5)
            weighted.append((rarity * FILLER_WEIGHT if term in filler else rarity, postings))
        return sorted(weighted, key=lambda pair: -pair[0])[:MAX_QUERY_TERMS]
