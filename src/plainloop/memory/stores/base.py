"""How a fact is stored, and what a store of facts does."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from plainloop.messages import Value
from plainloop.protocols import Fact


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
        """Read what any process has done since an earlier cursor; from None, everything."""

    async def nearest(
        self, owner: str, embedder: str, vector: bytes, limit: int
    ) -> dict[str, float] | None:
        """Return ids and their similarity; or None, if the rows carry their vectors instead."""

    async def remove(self, owner: str | None, fact_id: str | None) -> int:
        """Delete for good. None matches any."""

    async def users(self, limit: int) -> list[str]: ...

    async def aclose(self) -> None:
        """Release connections. The store opens again if it is used."""
