"""A SQLite file that is ours: created owner-only, checked before use, shared between processes."""

import asyncio
import contextlib
import functools
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from plainloop._util.aio import in_thread
from plainloop.errors import StoreError
from plainloop.journal import format1
from plainloop.journal.sqlite import locks, packing, slots
from plainloop.journal.sqlite.schema import COMMITS, MIGRATIONS

T = TypeVar("T")

APPLICATION_ID = 0x706C6F70  # "plop"
BUSY_SECONDS = 60

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_opening = threading.Lock()


class Database:
    def __init__(self, path: str) -> None:
        self.file = None if path == ":memory:" else Path(os.path.realpath(os.path.expanduser(path)))
        self._connection: sqlite3.Connection | None = None
        self._log = 0  # the identity of the write-ahead log
        self._lock = threading.Lock()
        _databases.add(self)

    @property
    def exists(self) -> bool:
        return self._connection is not None or (self.file is not None and self.file.exists())

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do the work right here, since a thread hop would cost more than a commit does.

        While another process writes, we wait without blocking the event loop. This also covers
        the first switch to WAL, which SQLite's own busy timeout does not.
        """
        give_up = None
        while True:
            try:
                return self.attempt(work)
            except BlockingIOError:
                give_up = give_up or time.monotonic() + BUSY_SECONDS
                if time.monotonic() > give_up:
                    problem = f"Another program has kept {self.file} locked for a minute."
                    raise StoreError(problem) from None
                await asyncio.sleep(random.uniform(0.0005, 0.005))

    def attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._lock:
                self._connection = self._connection or self._open()
                return work(self._connection)
        except (BlockingIOError, sqlite3.IntegrityError):
            raise
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise BlockingIOError from None
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_a_store() from None
            raise StoreError(
                f"The store {self.file} cannot be used ({error}): check that the disk has room "
                "and that the file and its folder are writable."
            ) from error

    async def in_background(self, work: Callable[["Database"], Coroutine[Any, Any, None]]) -> None:
        """Do slow work with a thread and a connection of its own, so that runs go on meanwhile."""

        async def with_own_connection() -> None:
            with contextlib.closing(Database(str(self.file))) as own:
                await work(own)

        if self.file:
            await in_thread(lambda: asyncio.run(with_own_connection()))
        else:
            await work(self)

    async def empty_log(self) -> None:
        """Cut off the write-ahead log, which holds earlier versions of pages."""

        def truncate(db: sqlite3.Connection) -> None:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # the bulk, with no lock
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise BlockingIOError

        await self.run(truncate)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._connection and self.file:  # an in-memory store would lose its runs
            locks.close_and_unmark(self.file, self._connection.close)
            self._connection = None

    def check_log(self) -> None:
        """Refuse a write's intent if it would go to a log that is no longer the store's."""
        log = Path(f"{self.file}-wal")
        if self._log and not (log.exists() and log.stat().st_ino == self._log):
            raise StoreError(
                f"{log} was removed while in use: let no tool touch the store's files."
            )

    def __del__(self) -> None:
        self._close()
        if self._connection:
            self._connection.close()

    def _open(self) -> sqlite3.Connection:
        if self.file:
            _create(self.file)
            size = self.file.stat().st_size
            if size == 1:  # SQLite would take it for empty
                raise self._not_a_store()
            if size == 0:  # it becomes ours, so nobody else may read it
                self.file.chmod(0o600)
        connection = sqlite3.connect(
            self.file or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
        )
        connection.create_function("unpacked", 1, packing.unpacked)
        try:
            # The format is checked before anything is set, so that a refused file is untouched.
            found = self._format(connection)
            connection.execute("PRAGMA page_size = 2048")  # a commit rewrites whole pages
            if not found:  # so that the file can shrink in small steps
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA secure_delete = ON")
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON")
            if found == 1:  # its free pages may hold copies of rows, and it cannot shrink in steps
                connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
            if found < len(MIGRATIONS):
                self._migrate(connection)
            if self.file and self._format(connection):  # reading has opened the log
                self._log = os.stat(f"{self.file}-wal").st_ino
                locks.mark_in_use(self.file)
        except BaseException:
            connection.close()
            raise
        return connection

    def _format(self, connection: sqlite3.Connection) -> int:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != APPLICATION_ID and (application or version or tables):
            raise self._not_a_store()
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.file} is from a newer plainloop (format {version}): upgrade plainloop."
            )
        return int(version)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with transaction(connection):
            migrate(connection, self._format(connection))
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _not_a_store(self) -> StoreError:
        return StoreError(f"{self.file} is not a plainloop store: give store= another path.")


def store_files() -> set[Path]:
    """List the files and folders of the stores that this process uses, so that tools avoid them."""
    files = [database.file for database in list(_databases) if database.file]
    return {Path(f"{file}{end}") for file in files for end in ("", "-wal", "-shm", "-holders")}


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection, *, durable: bool = False) -> Iterator[None]:
    """Commit the block. That outlives a killed process, and if `durable` a power cut too."""
    if durable:
        connection.execute("PRAGMA synchronous = FULL")
    try:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            yield
    finally:
        if durable:
            connection.execute("PRAGMA synchronous = NORMAL")


def texts_are_indexed(db: sqlite3.Connection) -> bool | None:
    """Tell whether the table that the pages search is FTS5's. Return None if there is none yet."""
    rows = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'texts'").fetchall()
    return not rows[0][0] if rows else None


def _create(file: Path) -> None:
    # Under a lock, because closing any handle on a file drops this process's locks on it.
    with _opening, contextlib.suppress(FileExistsError):
        if not file.parent.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if file.parent.name == ".plainloop" and not (file.parent / ".gitignore").exists():
            (file.parent / ".gitignore").write_text("*\n", encoding="utf-8")
        os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


_forking: list[Database] = []


def _before_fork() -> None:
    """Close each connection, since one that crosses a fork can corrupt the file."""
    for database in list(_databases):
        database._lock.acquire()
        _forking.append(database)
        database._close()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


@functools.lru_cache(256)
def spelled(sql: str) -> str:
    """Put SQLite's table names and placeholders into a shared statement."""
    return sql.replace("{p}", "").replace("$", "?")


def migrate(db: sqlite3.Connection, found: int) -> None:
    """Bring the tables from the format that was found up to date, inside a transaction."""
    for script in MIGRATIONS[found:]:
        for statement in script.split(";"):
            db.execute(statement)
    if found == 1:
        slots.move_facts_into_slots(db)
        _index_format_1(db)
    db.execute("DROP TABLE IF EXISTS plainloop_facts")


def _index_format_1(db: sqlite3.Connection) -> None:
    affected = spelled(format1.AFFECTED_RUNS.replace("{run_of_commit}", "key >> 32"))
    commits = spelled(COMMITS.format(condition=format1.IN_TEAM, start=0))
    for (run_id,) in db.execute(affected).fetchall():
        for sql, values in format1.index_team(run_id, db.execute(commits, [run_id]).fetchall()):
            db.execute(spelled(sql), values)
