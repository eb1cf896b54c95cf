"""Where facts are kept: SQLite, PostgreSQL or Qdrant."""

import os
from typing import Any

from plainloop.errors import SetupError, missing_extra
from plainloop.journal import default_store, is_postgres
from plainloop.memory.stores.base import FactStore

__all__ = ["FactStore", "open_store"]


def open_store(store: Any) -> FactStore:
    """Choose the store for an address. It touches no disk or network until it is used."""
    store = default_store() if store is None else store
    address = os.fspath(store) if isinstance(store, str | os.PathLike) else ""
    scheme = address.partition(":")[0].lower() if ":" in address else ""
    if is_postgres(address):
        from plainloop.memory.stores.postgres import PostgresStore

        return PostgresStore(address)
    if scheme in ("qdrant", "http", "https") or hasattr(store, "query_points"):
        try:
            from plainloop.memory.stores.qdrant import QdrantStore
        except ImportError as error:
            raise missing_extra("qdrant", "Memory in Qdrant") from error
        return QdrantStore(address or store)
    if not address or "://" in address:
        raise SetupError(
            'store must be the path of a SQLite file, ":memory:", a postgresql:// URL, or the '
            "http(s):// address of a Qdrant server."
        )
    from plainloop.memory.stores.sqlite import SQLiteStore

    return SQLiteStore(address)
