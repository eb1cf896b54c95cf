"""Facts in Qdrant, which also searches the vectors.

A collection's vectors have one size, so the facts are in one collection and each size in another.
Qdrant has no transactions: each write ends by giving its owner a new version, which readers watch.
"""

import functools
import os
import threading
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
from qdrant_client import QdrantClient, models

from plainloop._util.aio import in_thread
from plainloop._util.redaction import conceal, describe
from plainloop.errors import StoreError
from plainloop.memory.stores.base import Changes, Row

P = ParamSpec("P")
T = TypeVar("T")

FACTS, VERSIONS, VECTORS = "plainloop_facts", "plainloop_versions", "plainloop_vectors_"
INDEXED = ("owner", "id", "key", "embedder")


def _operation(
    method: Callable[Concatenate["QdrantStore", P], T],
) -> Callable[Concatenate["QdrantStore", P], Coroutine[Any, Any, T]]:
    """Make a method run off the event loop, and one at a time, as the embedded client needs."""

    def locked(self: "QdrantStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lock:
            try:
                return method(self, *args, **kwargs)
            except Exception as error:  # the client's errors share no base
                raise StoreError(
                    f"The memory in Qdrant cannot be used ({describe(error)[:300]}): check the "
                    "address, QDRANT_API_KEY, and that the server is up."
                ) from None

    return lambda self, /, *args, **kwargs: in_thread(locked, self, *args, **kwargs)


class QdrantStore:
    def __init__(self, place: str | QdrantClient) -> None:
        self.lock = threading.Lock()
        self._place = place
        self._created: set[str] = set()

    @functools.cached_property
    def _client(self) -> QdrantClient:
        if not isinstance(self._place, str):
            return self._place
        scheme, _, rest = self._place.partition(":")
        if not rest.startswith("//"):
            return QdrantClient(path=rest)
        conceal(key := os.environ.get("QDRANT_API_KEY", "").strip())
        url = f"http:{rest}" if scheme.lower() == "qdrant" else self._place
        return QdrantClient(url, api_key=key or None, timeout=60, check_compatibility=False)

    @_operation
    def put(self, owner: str, rows: Sequence[Row]) -> list[Row]:
        facts, ids = self._collection(FACTS), [_point_id(owner, row.digest) for row in rows]
        known = {row.digest: row for row in map(_row, self._client.retrieve(facts, ids))}
        rows = [
            _merge_repeat(known[row.digest], row) if row.digest in known else row for row in rows
        ]
        points = [
            models.PointStruct(id=i, vector={}, payload=msgspec.to_builtins(row) | {"owner": owner})
            for i, row in zip(ids, rows, strict=True)
        ]
        try:
            self._client.upsert(facts, points)
            # The newest keeps the key, so writers that race for it agree on the winner.
            for row in (row for row in rows if row.key):
                rivals = list(map(_row, self._scroll(facts, owner=owner, key=row.key)))
                for rival in sorted(rivals, key=lambda rival: (rival.created, rival.id))[:-1]:
                    self._delete(id=rival.id)
        finally:
            self._bump_version(owner)
        return list(rows)

    @_operation
    def attach(self, owner: str, embedder: str, vectors: dict[str, bytes]) -> None:
        size = len(next(iter(vectors.values()))) // 4
        points = [
            models.PointStruct(
                id=_point_id(fact_id),
                vector=list(memoryview(vector).cast("f")),
                payload={"owner": owner, "id": fact_id, "embedder": embedder},
            )
            for fact_id, vector in vectors.items()
        ]
        self._client.upsert(self._collection(f"{VECTORS}{size}", size), points)
        self._client.set_payload(FACTS, {"embedder": embedder}, _where(id=list(vectors)))
        left = {_row(point).id for point in self._scroll(FACTS, id=list(vectors))}
        if forgotten_meanwhile := list(vectors.keys() - left):
            self._delete(id=forgotten_meanwhile)
        self._bump_version(owner)

    @_operation
    def changes(self, owner: str, cursor: object) -> Changes:
        found = self._client.retrieve(self._collection(VERSIONS), [_point_id(owner)])
        version = found[0].payload if found else None
        if version and version == cursor:
            return Changes(cursor)
        return Changes(version, list(map(_row, self._scroll(FACTS, owner=owner))), None)

    @_operation
    def nearest(self, owner: str, embedder: str, vector: bytes, limit: int) -> dict[str, float]:
        query = list(memoryview(vector).cast("f"))
        collection = self._collection(f"{VECTORS}{len(query)}", len(query))
        mine = _where(owner=owner, embedder=embedder)
        found = self._client.query_points(collection, query, query_filter=mine, limit=limit)
        return {(point.payload or {})["id"]: point.score for point in found.points}

    @_operation
    def remove(self, owner: str | None, fact_id: str | None) -> int:
        found = self._scroll(FACTS, owner=owner, id=fact_id)
        self._delete(owner=owner, id=fact_id)
        if found and fact_id:
            self._bump_version(found[0].payload["owner"])
        return len(found)

    @_operation
    def users(self, limit: int) -> list[str]:
        seen = {""}
        while len(seen) <= limit:
            others = models.Filter(must_not=_where(owner=list(seen)).must)
            page, _ = self._client.scroll(self._collection(FACTS), others, limit=min(limit, 2000))
            if not page:
                break
            seen.update((point.payload or {})["owner"] for point in page)
        return sorted(seen)[1 : limit + 1]

    @_operation
    def aclose(self) -> None:
        ours = isinstance(self._place, str) and not self._place.endswith(":memory:")
        if ours and (client := vars(self).pop("_client", None)):
            client.close()

    def _collection(self, name: str, size: int = 0) -> str:
        if name not in self._created and not self._client.collection_exists(name):
            shape: Any = (
                models.VectorParams(size=size, distance=models.Distance.DOT) if size else {}
            )
            try:
                self._client.create_collection(name, shape)
            except Exception:
                if not self._client.collection_exists(name):  # else another process was first
                    raise
            options = self._client.init_options
            embedded = options.get("path") or options.get("location") == ":memory:"
            for field in () if embedded else INDEXED:
                self._client.create_payload_index(name, field, models.PayloadSchemaType.KEYWORD)
        self._created.add(name)
        return name

    def _scroll(self, collection: str, **match: Any) -> list[Any]:
        found, offset = [], None
        while True:
            page, offset = self._client.scroll(
                self._collection(collection), _where(**match), limit=2000, offset=offset
            )
            found += page
            if offset is None:
                return found

    def _delete(self, **match: Any) -> None:
        for collection in self._client.get_collections().collections:
            if collection.name in (FACTS, VERSIONS) or collection.name.startswith(VECTORS):
                self._client.delete(collection.name, _where(**match))

    def _bump_version(self, owner: str) -> None:
        version = {"owner": owner, "version": uuid.uuid4().hex}
        point = models.PointStruct(id=_point_id(owner), vector={}, payload=version)
        self._client.upsert(self._collection(VERSIONS), [point])


def _where(**match: Any) -> models.Filter:
    """Build a filter. A list matches any of its values, and None matches everything."""
    lists = {name: [v] if isinstance(v, str) else v for name, v in match.items() if v is not None}
    return models.Filter(
        must=[models.FieldCondition(key=k, match=models.MatchAny(any=v)) for k, v in lists.items()]
    )


def _point_id(*names: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, "\0".join(names)))


def _row(point: Any) -> Row:
    return msgspec.convert(point.payload, Row)


def _merge_repeat(old: Row, new: Row) -> Row:
    key, source = new.key or old.key, new.source or old.source
    return old.replace(text=new.text, created=new.created, key=key, source=source)
