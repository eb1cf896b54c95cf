"""Where events are kept. SQLite is the default, and `protocols.Journal` is the seam."""

import os

from plainloop.errors import SetupError
from plainloop.journal.sql import SQLJournal
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.protocols import Journal

Store = str | os.PathLike[str] | Journal | None


def default_store() -> str:
    return os.environ.get("PLAINLOOP_STORE") or os.path.join(".plainloop", "store.db")


def is_postgres(address: str) -> bool:
    return address.lower().startswith(("postgresql://", "postgres://"))


def is_in_memory(journal: Journal) -> bool:
    return isinstance(journal, SQLiteJournal) and not journal.database.file


def has_queue(journal: Journal) -> bool:
    """Tell whether the store has a queue for workers, as PostgreSQL does."""
    return isinstance(journal, SQLJournal) and journal.has_queue


def open_journal(store: Store) -> Journal:
    """Choose the journal for a store. It touches no disk until its first use."""
    store = default_store() if store is None else store
    if isinstance(store, str | os.PathLike):
        path = os.fspath(store)
        if is_postgres(path):
            from plainloop.journal.postgres.journal import PostgresJournal

            return PostgresJournal(path)
        if "://" in path or not path:
            raise SetupError('store must be a SQLite path, ":memory:" or a postgresql:// URL.')
        return SQLiteJournal(path)
    if not isinstance(store, Journal):
        raise SetupError(f"store must be a path or a Journal, not {type(store).__name__}.")
    return store
