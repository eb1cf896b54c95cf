"""The journal seam: where events are kept. SQLite is the default."""

import os
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, Protocol, TypedDict, Unpack, runtime_checkable

from plainloop.errors import Reason, SetupError
from plainloop.events import Event, Outcome, Started
from plainloop.messages import Value


class RunRecord(Value, frozen=True, omit_defaults=False):
    """A run in a list. It is derived from the events, as of the run's last start or end."""

    id: str
    agent: str
    user: str | None
    thread: str | None
    turn: int
    goal: str  # its first 200 characters
    outcome: Outcome | Literal["running"]
    reason: Reason | None
    steps: int
    tokens: int
    cost_cents: float | None
    seconds: float
    started: float  # seconds since 1970
    updated: float
    parent: str | None = None  # the run that it works for
    unstarted: bool = False  # submitted, and not yet begun by a worker


class Day(Value, frozen=True, omit_defaults=False):
    """The runs with no parent that started on one day, and have one outcome."""

    day: int  # whole periods of 86,400 seconds after the `since` that was asked for
    outcome: Outcome | Literal["running"]
    runs: int
    cost_cents: float  # of those whose price is known
    unpriced: int  # how many have none


class Filters(TypedDict, total=False):
    id: str | None
    agent: str | None
    user: str | None
    thread: str | None
    outcome: str | None
    reason: str | None
    parent: str | None  # without this or an id, only runs that have no parent are listed
    older_than: timedelta | datetime | None  # by the run's last start or end
    search: str | None  # a part of the listed goal, in either letter case
    before: str | None  # for paging: the runs listed after the one with this id (none if unknown)
    limit: int | None


@runtime_checkable
class Journal(Protocol):
    """One holder at a time works on a run. A failure to read or write raises StoreError."""

    async def append(
        self, events: Sequence[Event], record: RunRecord | None, durable: bool
    ) -> None:
        """Store all of the events or none; if `durable`, so that a power cut cannot lose them.

        Raises RunBusy if an event's `seq`, or a new run's turn in its thread, is taken. That rule
        settles every race. A run's first events create and claim it. A back end with a queue
        adds a job, in the same transaction, if the last event is `Queued`.
        """

    async def claim(self, run_id: str) -> bool:
        """Become the run's holder, unless a live one has it."""

    async def release(self, run_id: str) -> None:
        """Stop being the holder. Never raises."""

    async def ask_to_cancel(self, run_id: str) -> None:
        """Leave word for the current holder. The next claim clears it."""

    async def asked_to_cancel(self, run_id: str) -> bool: ...

    async def read(self, run_id: str, start: int = 0) -> list[Event]:
        """The run's events, from the start or from where an earlier read ended."""

    async def read_earlier(self, started: Started) -> list[Event]:
        """The events of the turns of a thread from `started.since` to before `started.turn`."""

    async def count_earlier(self, started: Started) -> int:
        """How many runs `read_earlier` would read."""

    async def end_of_thread(self, user: str | None, thread: str) -> list[RunRecord]:
        """The last run of a thread that has begun, and the unstarted ones after it, in order."""

    async def runs(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        """Newest first."""

    async def days(self, since: float, agent: str | None, user: str | None) -> list[Day]:
        """Totals of the runs that started at or after `since`, in any order. None is "any"."""

    async def delete(self, run_ids: Sequence[str]) -> None:
        """Remove the runs and their sub-agents' for good, or raise RunBusy and remove none."""

    async def aclose(self) -> None:
        """Release connections. The journal opens again if it is used."""


Store = str | os.PathLike[str] | Journal | None


def default_store() -> str:
    return os.environ.get("PLAINLOOP_STORE") or os.path.join(".plainloop", "store.db")


def is_postgres(address: str) -> bool:
    return address.lower().startswith(("postgresql://", "postgres://"))


def is_in_memory(journal: Journal) -> bool:
    return hasattr(journal, "database") and not journal.database.file


def open_journal(store: Store) -> Journal:
    """Touches no disk: that waits for the first use."""
    from plainloop.journal.sqlite.journal import SQLiteJournal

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
