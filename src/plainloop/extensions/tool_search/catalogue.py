"""Ranking tools for a query, with memory's words, BM25 and embedders."""

import heapq
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from plainloop._util.aio import in_thread
from plainloop._util.redaction import describe
from plainloop._util.text import encodable
from plainloop.errors import SetupError
from plainloop.memory.bm25 import BM25
from plainloop.memory.embedders import Embedder
from plainloop.memory.index import Vectors, mean_and_spread
from plainloop.tools.tool import Tool

log = logging.getLogger("plainloop")

MAX_QUERY = 2000  # characters that are read
MAX_TEXT = 4000  # and of each part of a tool
MAX_SCHEMA_DEPTH = 6
CANDIDATES = 100
BATCH = 100  # texts in one call of an embedder

_WORD_BREAK = re.compile(r"[_./-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD_START = re.compile(r"\b[a-z]{4}")


class _Parts(NamedTuple):
    """A tool's words. A match counts for more in the earlier parts."""

    name: str
    summary: str  # with its description, its parameters' names and their choices
    details: str  # with its parameters' descriptions too
    starts: str  # the first letters of words, by which "finance" meets "financial"


_WEIGHTS = {"name": 0.6, "summary": 1.0, "details": 1.0, "starts": 0.5}
WORDS_WEIGHT = 0.5  # beside one standard deviation of similarity


class Catalogue:
    """A fixed list of tools. It is indexed on the first search, which any thread may make."""

    def __init__(self, tools: list[Tool], embedder: Embedder | None) -> None:
        self._tools = tools
        self._numbers = {tool.name.casefold(): number for number, tool in enumerate(tools)}
        self._embedder = embedder
        self._indexing = threading.Lock()
        self._words: dict[str, BM25] = {}  # by part
        self._embedded: dict[str, bytes] = {}  # by text
        self._vectors: Vectors | None = None

    def with_tools(self, tools: list[Tool]) -> "Catalogue":
        """Make a catalogue of other tools, in which no unchanged tool is embedded again."""
        other = Catalogue(tools, self._embedder)
        if self._embedded:
            texts = self._embedded.keys() & set(map(_meaning, tools))
            other._embedded = {text: self._embedded[text] for text in texts}
        return other

    async def search(self, query: str, count: int) -> list[Tool]:
        query = encodable(query[:MAX_QUERY]).strip()
        if not (query and count and self._tools):
            return []
        if not self._words:
            await in_thread(self._index_words)
        scores = self._by_words(query, max(count, CANDIDATES))
        if similar := await self._by_meaning(query):
            scores = {n: score + WORDS_WEIGHT * scores.get(n, 0) for n, score in similar.items()}
        if (named := self._numbers.get(query.casefold())) is not None:
            scores[named] = float("inf")
        best = heapq.nsmallest(count, scores, key=lambda number: (-scores[number], number))
        return [self._tools[number] for number in best]

    def _index_words(self) -> None:
        with self._indexing:
            if self._words:
                return
            words = {part: BM25() for part in _Parts._fields}
            for number, tool in enumerate(self._tools):
                for part, text in _parts(tool)._asdict().items():
                    words[part].add(number, text)
            self._words = words

    def _by_words(self, query: str, limit: int) -> dict[int, float]:
        spelled = f"{query} {_split(query)}"  # it may hold a tool's name
        scores: defaultdict[int, float] = defaultdict(float)
        for part, index in self._words.items():
            asked = _starts(spelled) if part == "starts" else spelled
            for number, score in index.search(asked, limit).items():
                scores[number] += _WEIGHTS[part] * score
        return scores

    async def _by_meaning(self, query: str) -> dict[int, float]:
        """Score every tool, in standard deviations. If the embedder fails, words alone serve."""
        if not self._embedder:
            return {}
        try:
            vectors = self._vectors or await self._embed_tools(self._embedder)
            _, [vector] = await self._embedder.embed([query])
            similar = await in_thread(vectors.nearest, vector, len(self._tools))
        except SetupError:
            raise
        except Exception as error:
            log.warning("Tools are searched by words alone, after %s", describe(error))
            return {}
        mean, spread = mean_and_spread(list(similar.values()))
        return {int(n): (score - mean) / max(spread, 0.001) for n, score in similar.items()}

    async def _embed_tools(self, embedder: Embedder) -> Vectors:
        texts = list(map(_meaning, self._tools))
        for start in range(0, len(texts), BATCH):
            if new := [text for text in texts[start : start + BATCH] if text not in self._embedded]:
                _, made = await embedder.embed(new)
                self._embedded.update(zip(new, made, strict=True))
        vectors = Vectors()
        for number, text in enumerate(texts):
            vectors.add(str(number), self._embedded[text])
        self._vectors = vectors
        return vectors


def _parts(tool: Tool) -> _Parts:
    name, description = _split(tool.name), tool.description[:MAX_TEXT]
    parameters = list(_parameters(tool.schema))
    labels = " ".join(label for label, _ in parameters)[:MAX_TEXT]
    notes = " ".join(note for _, note in parameters)[:MAX_TEXT]
    summary = f"{name} {description} {labels}"
    return _Parts(name, summary, f"{summary} {notes}", _starts(f"{name} {description}"))


def _meaning(tool: Tool) -> str:
    """Write the text that stands for a tool before an embedder."""
    parameters = " ".join(f"{label}: {note}" for label, note in _parameters(tool.schema))
    return encodable(f"{_split(tool.name)}: {tool.description} {parameters}".strip()[:500])


def _parameters(schema: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield each parameter's name with its choices, and its description, at any depth."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return
    label = " ".join([name, *map(str, schema.get("enum", ()))]).strip()
    if note := schema.get("description", "") or label:
        yield _split(label), str(note)
    for key, inner in schema.get("properties", {}).items():
        yield from _parameters(inner, key, depth + 1)
    others = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("$defs", {}).values()]
    for inner in (schema.get("items"), *others):
        yield from _parameters(inner, "", depth + 1)


def _split(name: str) -> str:
    return _WORD_BREAK.sub(" ", name)


def _starts(text: str) -> str:
    return " ".join(_WORD_START.findall(text.lower()))
