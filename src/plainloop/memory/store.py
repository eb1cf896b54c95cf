"""What a fact is, and what a store of facts does."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from plainloop.errors import SetupError, missing_extra
from plainloop.journal import default_store, is_postgres
from plainloop.messages import Value


class Fact(Value, frozen=True, omit_defaults=False):
    id: str
    text: str
    score: float = 0.0  # higher is better; it compares only the facts of one recall
    source: str | None = None  # the run that it was learnt in
    created: float = 0.0  # when it was last said, in seconds since 1970
    key: str | None = None


class Row(Value, frozen=True, gc=False):
    id: str
    digest: str  # the same for a repeat
    text: str
    key: str | None
    source: str | None
    created: float
    embedder: str = ""  # the one that made its vector
    vector: bytes | None = None  # float32; only from a store that cannot search vectors itself

    def fact(self, score: float = 0.0) -> Fact:
        return Fact(self.id, self.text, score, self.source, self.created, self.key)


class Changes(NamedTuple):
    cursor: object
    rows: Sequence[Row] = ()  # new or changed
    gone: Sequence[str] | None = ()  # ids; None means every fact that is not in `rows`


class FactStore(Protocol):
    """An owner is a user's name, or "" for no user. A failure raises StoreError."""

    async def put(self, owner: str, rows: Sequence[Row]) -> list[Row]:
        """Store the rows in place of any with their keys. A repeat keeps its id and vector."""

    async def attach(self, owner: str, embedder: str, vectors: dict[str, bytes]) -> None:
        """Give vectors to those of these facts that still exist."""

    async def changes(self, owner: str, cursor: object) -> Changes:
        """What any process has done since an earlier answer; from None, everything."""

    async def nearest(
        self, owner: str, embedder: str, vector: bytes, limit: int
    ) -> dict[str, float] | None:
        """Ids and their similarity; or None, if the rows carry their vectors instead."""

    async def remove(self, owner: str | None, fact_id: str | None) -> int:
        """Delete for good. None matches any."""

    async def users(self, limit: int) -> list[str]: ...

    async def aclose(self) -> None:
        """Release connections. The store opens again if it is used."""


def open_store(store: Any) -> FactStore:
    """Touches no disk or network: that waits for the first use."""
    store = default_store() if store is None else store
    address = os.fspath(store) if isinstance(store, str | os.PathLike) else ""
    scheme = address.partition(":")[0].lower() if ":" in address else ""
    if is_postgres(address):
        from plainloop.memory.postgres import PostgresStore

        return PostgresStore(address)
    if scheme in ("qdrant", "http", "https") or hasattr(store, "query_points"):
        try:
            from plainloop.memory.qdrant import QdrantStore
        except ImportError as error:
            raise missing_extra("qdrant", "Memory in Qdrant") from error
        return QdrantStore(address or store)
    if not address or "://" in address:
        raise SetupError(
            'store must be the path of a SQLite file, ":memory:", a postgresql:// URL, or the '
            "http(s):// address of a Qdrant server."
        )
    from plainloop.memory.sql import SQLiteStore

    return SQLiteStore(address)
