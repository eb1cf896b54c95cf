"""Whether the holder of a run is alive, with no heartbeat and no guessing.

Each holder keeps a lock on an empty file beside the store, and the operating system drops that
lock the moment the process dies. The lock is SQLite's, which works alike on every system.
"""

import contextlib
import os
import sqlite3
import weakref
from pathlib import Path


class Presence:
    def __init__(self, store: Path | None) -> None:
        self.name = os.urandom(8).hex()
        self.pid = os.getpid()
        self._folder = store and store.resolve().with_name(store.resolve().name + "-holders")
        self._release = None
        if self._folder:
            self._folder.mkdir(0o700, exist_ok=True)
            self._release = weakref.finalize(self, _leave, *self._enter(self._folder), self.pid)

    def close(self) -> None:
        if self._release:
            self._release()

    def is_alive(self, name: str) -> bool:
        file = self._folder and self._folder / name
        if not (file and name.isalnum()):
            return False
        try:
            _lock(file).close()
        except sqlite3.OperationalError as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        with contextlib.suppress(OSError):
            file.unlink()
        return False

    def _enter(self, folder: Path) -> tuple[Path, sqlite3.Connection]:
        file = folder / self.name
        file.touch(0o600)
        return file, _lock(file)


def _lock(file: Path) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, 0, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _leave(file: Path, lock: sqlite3.Connection, pid: int) -> None:
    lock.close()
    if os.getpid() == pid:  # a forked child must not sign its parent off
        with contextlib.suppress(OSError):
            file.unlink()
