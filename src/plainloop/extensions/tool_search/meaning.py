"""Ranking texts by their vectors. Each text is embedded once, on the first search."""

from typing import Any

from plainloop._util.aio import in_thread
from plainloop.memory import local
from plainloop.memory.embedders import Embedder
from plainloop.memory.index import Vectors, mean_and_spread

BATCH = 100  # texts in one call of an embedder
ENGLISH_WEIGHT = 1.5  # beside the multilingual model
MIN_ASCII_SHARE = 0.95  # of a query that the English model reads


class Meaning:
    """One embedder's view of a list of texts."""

    def __init__(self, embedder: Embedder, *, is_english: bool = False) -> None:
        self._embedder = embedder
        self._is_english = is_english
        self._embedded: dict[str, bytes] = {}  # by text
        self._vectors: Vectors | None = None

    def renewed(self) -> "Meaning":
        """Make one for another list, in which no unchanged text is embedded again."""
        other = Meaning(self._embedder, is_english=self._is_english)
        other._embedded = self._embedded.copy()
        return other

    def weight_for(self, query: str) -> float:
        if not self._is_english:
            return 1
        is_ascii = sum(map(str.isascii, query)) >= MIN_ASCII_SHARE * len(query)
        return ENGLISH_WEIGHT if is_ascii else 0

    async def scores(self, query: str, texts: list[str]) -> list[float]:
        """Score each text, in standard deviations."""
        vectors = self._vectors or await self._embed(texts)
        _, [vector] = await self._embedder.embed([query])
        similar = await in_thread(vectors.nearest, vector, len(texts))
        return standardise([similar[str(number)] for number in range(len(texts))])

    async def _embed(self, texts: list[str]) -> Vectors:
        new = [text for text in texts if text not in self._embedded]
        for start in range(0, len(new), BATCH):
            batch = new[start : start + BATCH]
            _, made = await self._embedder.embed(batch)
            self._embedded.update(zip(batch, made, strict=True))
        self._embedded = {text: self._embedded[text] for text in texts}
        vectors = Vectors()
        for number, text in enumerate(texts):
            vectors.add(str(number), self._embedded[text])
        self._vectors = vectors
        return vectors


def meanings_for(embed: Any) -> list[Meaning]:
    """Read `embed=`. Most tools are described in English, so "local" adds a model for that."""
    if embed is None:
        return []
    meanings = [Meaning(Embedder(embed))]
    if isinstance(embed, str) and embed.strip().lower() == "local":
        meanings.append(Meaning(Embedder(local.embed_english), is_english=True))
    return meanings


def standardise(scores: list[float]) -> list[float]:
    mean, spread = mean_and_spread(scores)
    return [(score - mean) / max(spread, 0.001) for score in scores]
