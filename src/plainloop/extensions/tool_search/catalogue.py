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
from plainloop.extensions.tool_search.meaning import Meaning, standardise
from plainloop.memory.bm25 import BM25
from plainloop.tools.tool import Tool

log = logging.getLogger("plainloop")

MAX_QUERY = 2000  # characters that are read
MAX_TEXT = 4000  # and of each part of a tool
MAX_SCHEMA_DEPTH = 6
CANDIDATES = 100

_WORD_BREAK = re.compile(r"[_./-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD_START = re.compile(r"\b[a-z]{4}")


class _Parts(NamedTuple):
    """A tool's words. A match counts for more in the earlier parts."""

    name: str
    summary: str  # with its description, its parameters' names and their choices
    details: str  # with its parameters' descriptions too
    starts: str  # the first letters of words, by which "finance" meets "financial"


class _Parameter(NamedTuple):
    name: str
    choices: str
    description: str


_WEIGHTS = {"name": 0.6, "summary": 1.0, "details": 1.0, "starts": 0.5}
WORDS_WEIGHT = 0.7  # beside one standard deviation of similarity


class Catalogue:
    """A fixed list of tools. It is indexed on the first search, which any thread may make."""

    def __init__(self, tools: list[Tool], meanings: list[Meaning]) -> None:
        self._tools = tools
        self._numbers = {tool.name.casefold(): number for number, tool in enumerate(tools)}
        self._meanings = meanings
        self._indexing = threading.Lock()
        self._words: dict[str, BM25] = {}  # by part
        self._texts: list[str] = []  # for the embedders

    def with_tools(self, tools: list[Tool]) -> "Catalogue":
        """Make a catalogue of other tools, in which no unchanged tool is embedded again."""
        return Catalogue(tools, [each.renewed() for each in self._meanings])

    async def search(self, query: str, count: int) -> list[Tool]:
        query = encodable(query[:MAX_QUERY]).strip()
        if not (query and count and self._tools):
            return []
        if not self._words:
            await in_thread(self._index)
        scores = self._by_words(query, max(count, CANDIDATES))
        if similar := await self._by_meaning(query):
            scores = {n: score + WORDS_WEIGHT * scores.get(n, 0) for n, score in enumerate(similar)}
        if (named := self._numbers.get(query.casefold())) is not None:
            scores[named] = float("inf")
        best = heapq.nsmallest(count, scores, key=lambda number: (-scores[number], number))
        return [self._tools[number] for number in best]

    def _index(self) -> None:
        with self._indexing:
            if self._words:
                return
            words = {part: BM25() for part in _Parts._fields}
            for number, tool in enumerate(self._tools):
                for part, text in _parts(tool)._asdict().items():
                    words[part].add(number, text)
            self._texts = list(map(_text_to_embed, self._tools)) if self._meanings else []
            self._words = words

    def _by_words(self, query: str, limit: int) -> dict[int, float]:
        spelled = f"{query} {_split(query)}"  # it may hold a tool's name
        scores: defaultdict[int, float] = defaultdict(float)
        for part, index in self._words.items():
            asked = _starts(spelled) if part == "starts" else spelled
            for number, score in index.search(asked, limit).items():
                scores[number] += _WEIGHTS[part] * score
        return scores

    async def _by_meaning(self, query: str) -> list[float]:
        """Score every tool, in standard deviations. If an embedder fails, words alone serve."""
        if not self._meanings:
            return []
        sums = [0.0] * len(self._tools)
        try:
            for meaning in self._meanings:
                if weight := meaning.weight_for(query):
                    for number, score in enumerate(await meaning.scores(query, self._texts)):
                        sums[number] += weight * score
        except SetupError:
            raise
        except Exception as error:
            log.warning("Tools are searched by words alone, after %s", describe(error))
            return []
        return standardise(sums)


def _parts(tool: Tool) -> _Parts:
    name, description = _split(tool.name), tool.description[:MAX_TEXT]
    parameters = list(_parameters(tool.schema))
    labels = " ".join(f"{each.name} {each.choices}" for each in parameters)[:MAX_TEXT]
    notes = " ".join(each.description for each in parameters)[:MAX_TEXT]
    summary = f"{name} {description} {labels}"
    return _Parts(name, summary, f"{summary} {notes}", _starts(f"{name} {description}"))


def _text_to_embed(tool: Tool) -> str:
    parameters = " ".join(f"{each.name}: {each.description}" for each in _parameters(tool.schema))
    return encodable(f"{_split(tool.name)}: {tool.description} {parameters}".strip()[:500])


def _parameters(schema: object, name: str = "", depth: int = 0) -> Iterator[_Parameter]:
    """Yield the parameters in a schema, at any depth."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return
    choices = " ".join(map(str, schema.get("enum", ())))
    parameter = _Parameter(_split(name), _split(choices), str(schema.get("description", "")))
    if any(parameter):
        yield parameter
    for key, inner in schema.get("properties", {}).items():
        yield from _parameters(inner, key, depth + 1)
    others = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("$defs", {}).values()]
    for inner in (schema.get("items"), *others):
        yield from _parameters(inner, "", depth + 1)


def _split(name: str) -> str:
    return _WORD_BREAK.sub(" ", name)


def _starts(text: str) -> str:
    return " ".join(_WORD_START.findall(text.lower()))
