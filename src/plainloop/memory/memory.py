"""`Memory`: facts that outlast a run, found again by their words and their meaning."""

import contextlib
import hashlib
import logging
import math
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from plainloop._util import caches
from plainloop._util.aio import blocking, in_thread
from plainloop._util.redaction import describe
from plainloop._util.text import encodable, measure, plain
from plainloop.errors import ModelError, RunBusy, SetupError, Stop, StoreError
from plainloop.memory.embedders import PROBE, Embedder
from plainloop.memory.index import Index, add_rerank_scores
from plainloop.memory.stores import open_store
from plainloop.memory.stores.base import Row
from plainloop.memory.words import Topic
from plainloop.models.model import Model
from plainloop.protocols import Fact

MAX_CHARACTERS = 100_000  # of a fact; and of a query, the part that is read
MAX_NAME = 500
BATCH = 250
CANDIDATES = 100  # by words, and as many by vectors
MAX_RELEVANT = 10
FACTS_HELD = 250_000  # in the indexes of all users together; an index counts for 100 more

log = logging.getLogger("plainloop.memory")

_in_use: "weakref.WeakSet[Memory]" = weakref.WeakSet()  # those that have built an index
_in_use_lock = threading.Lock()


class Memory:
    """Facts by user. Cheap to build, and safe to share between threads and processes.

    Args:
        store: A SQLite path, ":memory:", a postgresql:// URL, or a Qdrant address or client.
        embed: "local", an embedding model, or a function from texts to vectors. With none, recall
            is by words alone.
        max_tokens: The most that recalled facts may add to a prompt.
    """

    can_list = True

    def __init__(
        self,
        store: str | os.PathLike[str] | Any = None,
        *,
        embed: str | Model | Callable[[list[str]], Any] | None = None,
        max_tokens: int = 500,
    ) -> None:
        self.max_tokens = _check_count("max_tokens", max_tokens)
        self._store = open_store(store)
        self.embedder = None if embed is None else Embedder(embed)
        self._indexes: dict[str, Index] = {}  # the last used is last
        self._lock = threading.Lock()

    async def aremember(
        self,
        text_or_texts: str | Iterable[str],
        *,
        user: str | None = None,
        key: str | None = None,
        source: str | None = None,
    ) -> list[Fact]:
        """Store facts. A repeat is stored once, and a fact replaces the one that has its key."""
        owner, key, source = (
            _check_name("user", user),
            _check_name("key", key),
            _check_name("source", source),
        )
        rows = await in_thread(_make_rows, text_or_texts, key or None, source or None)
        stored: dict[str, Row] = {}
        for batch in _batches(rows):
            stored.update((row.digest, row) for row in await self._store.put(owner, batch))
        if embedder := self.embedder:  # only now, so that its failure loses nothing
            new = [row for row in stored.values() if row.embedder != (embedder.name or None)]
            with _fall_back_to_words():
                for batch in _batches(new):
                    await self._embed(embedder, owner, batch)
        return [stored.get(row.digest, row).fact() for row in rows]

    async def arecall(self, query: str, top_k: int = 3, *, user: str | None = None) -> list[Fact]:
        """Find the user's facts that best match the query, best first."""
        return await self._search(query, _check_count("top_k", top_k), user, only_relevant=False)

    async def arelevant(self, query: str, *, user: str | None = None) -> list[Fact]:
        """Choose what should enter a prompt: facts that bear on the query, within `max_tokens`."""
        chosen, room = [], self.max_tokens
        for fact in await self._search(query, MAX_RELEVANT, user, only_relevant=True):
            if (size := measure(f"- {fact.text}\n").tokens) <= room:
                chosen.append(fact)
                room -= size
        # Oldest first, so that of two facts at odds the current one has the last word.
        return sorted(chosen, key=lambda fact: fact.created)

    async def aforget(self, fact_id: str | None = None, *, user: str | None = None) -> int:
        """Delete one fact, or all of a user's, for good. Returns how many there were."""
        if fact_id is None and user is None:
            raise SetupError("Say what to forget, with a fact's id or user=.")
        owner, fact_id = _check_name("user", user) or None, _check_name("fact_id", fact_id) or None
        count = await self._store.remove(owner, fact_id)
        with _in_use_lock:
            memories = list(_in_use)
        for memory in memories:  # any of them may have read the same store
            await memory._drop_forgotten(owner, fact_id)
        caches.clear_all()
        return count

    async def aknown(self, texts: Sequence[str], *, user: str | None = None) -> list[str]:
        """List those of the texts that are facts of the user's."""
        index = await self._index(_check_name("user", user))
        return [text for text in texts if index.has(_digest(text))]

    async def afacts(self, *, user: str | None = None, limit: int | None = None) -> list[Fact]:
        """List the user's facts, newest first."""
        limit = None if limit is None else _check_count("limit", limit)
        rows = (await self._store.changes(_check_name("user", user), None)).rows
        newest = await in_thread(sorted, rows, key=lambda row: -row.created)
        return await in_thread(lambda: [row.fact() for row in newest[:limit]])

    async def akeys(self, *, user: str | None = None) -> list[str]:
        """List the keys of the user's 40 newest facts that have one."""
        return await in_thread((await self._index(_check_name("user", user))).newest_keys, 40)

    async def ausers(self) -> list[str]:
        """List the named users who have facts."""
        return await self._store.users(2**31 - 1)

    async def ahas_users(self) -> bool:
        """Tell whether any named user has a fact."""
        return bool(await self._store.users(1))

    async def aclose(self) -> None:
        """Release connections. The memory opens again if it is used."""
        with self._lock:
            self._indexes.clear()
        await self._store.aclose()

    remember = blocking(aremember)
    recall = blocking(arecall)
    relevant = blocking(arelevant)
    forget = blocking(aforget)
    known = blocking(aknown)
    facts = blocking(afacts)
    keys = blocking(akeys)
    users = blocking(ausers)
    has_users = blocking(ahas_users)
    close = blocking(aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _search(
        self, query: str, count: int, user: str | None, *, only_relevant: bool
    ) -> list[Fact]:
        if not isinstance(query, str):
            raise SetupError(f"A query must be a string, not {type(query).__name__}.")
        query, owner = encodable(query[:MAX_CHARACTERS]).strip(), _check_name("user", user)
        index, limit = await self._index(owner), max(count, CANDIDATES)
        if not (query and count and len(index)):
            return []
        similar: dict[str, float] = {}
        threshold, rerank = 1.0, None
        if embedder := self.embedder:
            with _fall_back_to_words():
                name, [vector] = await embedder.embed([query])
                similar = await self._nearest(embedder, owner, name, vector, limit)
                threshold = await embedder.threshold(name, vector) if only_relevant else threshold
                rerank = embedder.rerank

        def choose() -> list[Fact]:
            ranked = index.rank(query, similar, limit)
            if only_relevant:
                topic = Topic(query)
                ranked = [
                    (score, row)
                    for score, row in ranked[: 5 * count]
                    if similar.get(row.id, -1) > threshold or topic.is_shared_by(row.text)
                ]
            if rerank and len(ranked) > 1:
                ranked = add_rerank_scores(ranked, rerank(query, [row.text for _, row in ranked]))
            return [row.fact(score) for score, row in ranked[:count]]

        return await in_thread(choose)

    async def _drop_forgotten(self, owner: str | None, fact_id: str | None) -> None:
        """Take forgotten facts out of the indexes now, and not only at the next recall."""
        with self._lock:
            if fact_id is None:
                self._indexes.pop(owner or "", None)
                return
            holders = [name for name, index in self._indexes.items() if index.has_id(fact_id)]
        for holder in holders:
            with contextlib.suppress(StoreError):  # then it is not the store that has forgotten
                await self._index(holder)

    async def _index(self, owner: str) -> Index:
        """Return the owner's index, with all that any process has stored until now."""
        with _in_use_lock:
            _in_use.add(self)
        with self._lock:
            if (index := self._indexes.pop(owner, None)) is None:
                index, held = Index(), sum(len(each) + 100 for each in self._indexes.values())
                while held > FACTS_HELD:
                    held -= len(self._indexes.pop(next(iter(self._indexes)))) + 100
            self._indexes[owner] = index
        while True:
            since = index.cursor
            changes = await self._store.changes(owner, since)
            if (since and changes.cursor == since) or await in_thread(index.apply, since, changes):
                return index

    async def _nearest(
        self, embedder: Embedder, owner: str, name: str, vector: bytes, limit: int
    ) -> dict[str, float]:
        index = await self._index(owner)
        behind = await in_thread(index.not_embedded_by, name)
        if behind and index.catching_up.acquire(blocking=False):
            try:
                with _fall_back_to_words():
                    await self._catch_up(embedder, owner, behind)
            finally:
                index.catching_up.release()
            index = await self._index(owner)
        found = await self._store.nearest(owner, name, vector, limit)
        return await in_thread(index.nearest, name, vector, limit) if found is None else found

    async def _catch_up(self, embedder: Embedder, owner: str, rows: Sequence[Row]) -> None:
        """Embed facts anew. Each batch is stored when done, so an interruption loses no work."""
        batches, done, shown = _batches(rows), 0, -math.inf
        while batches:
            batch = batches.pop()
            try:
                await self._embed(embedder, owner, batch)
            except Exception as error:
                # If the embedder works, it refuses a fact, which must not hold up the others.
                transient = isinstance(error, ModelError) and error.kind == "transient"
                if transient or isinstance(error, StoreError | RunBusy | Stop):
                    raise
                await embedder.embed([PROBE])
                if half := len(batch) // 2:
                    batches += batch[:half], batch[half:]
                else:
                    log.warning("The embedder refuses fact %s. %s", batch[0].id, describe(error))
                continue
            done += len(batch)
            if not batches or time.monotonic() > shown + 2:
                print(f"Re-embedding facts: {done}/{len(rows)}", file=sys.stderr)
                shown = time.monotonic()

    async def _embed(self, embedder: Embedder, owner: str, rows: Sequence[Row]) -> None:
        name, vectors = await embedder.embed([row.text for row in rows])
        await self._store.attach(owner, name, {row.id: vectors[n] for n, row in enumerate(rows)})


@contextlib.contextmanager
def _fall_back_to_words() -> Iterator[None]:
    """Log an embedder's failure and go on, since words alone still find facts."""
    try:
        yield
    except (SetupError, StoreError, RunBusy):
        raise
    except Exception as error:
        log.warning("The embedder failed, so words stand in until it works. %s", describe(error))


def _batches(rows: Sequence[Row]) -> list[Sequence[Row]]:
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def _make_rows(given: str | Iterable[str], key: str | None, source: str | None) -> list[Row]:
    if isinstance(given, str) and not given.strip():
        raise SetupError("There is nothing to remember: give the text of a fact.")
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    rows: dict[str, Row] = {}
    for text in given if several else [given]:
        if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
            raise SetupError(f"A fact must be a string of at most {MAX_CHARACTERS:,} characters.")
        if text := encodable(text).replace("\0", " ").strip():
            digest = _digest(text)
            rows[digest] = Row(uuid.uuid4().hex[:16], digest, text, key, source, time.time())
    if key and len(rows) > 1:
        raise SetupError("A key names one fact: remember each text under its own key.")
    return list(rows.values())


def _digest(text: str) -> str:
    return hashlib.sha256(plain(text).rstrip(".。! ").encode()).hexdigest()[:32]


def _check_name(what: str, value: str | None) -> str:
    """Validate a name. An empty one is refused, since it would stand for no user, or any fact."""
    if value is None:
        return ""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME:
        raise SetupError(f"{what} must be a string of 1 to {MAX_NAME} characters, or None.")
    if "\0" in value or encodable(value) != value:
        raise SetupError(f"{what} holds a character that cannot be stored: remove it.")
    return value


def _check_count(what: str, value: int) -> int:
    if not isinstance(value, int) or value < 0:
        raise SetupError(f"{what} must be a whole number, 0 or more.")
    return value
