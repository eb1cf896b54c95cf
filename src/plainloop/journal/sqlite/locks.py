"""File locks that hold whatever else this process does with the file.

SQLite's own are POSIX locks, which a process loses on closing any handle to the file. A tool that
greps the working directory does that. Another process would then take itself for the store's only
user and delete the write-ahead log, with our latest commits in it.
"""

import contextlib
import os
import struct
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path

# The bytes that SQLite locks to say "in use", in the store and in its shared-memory file.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}

_handles: dict[Path, list[int]] = {}
_users: Counter[Path] = Counter()
_lock = threading.RLock()

if sys.platform == "win32":
    import msvcrt

    def try_lock(handle: int) -> bool:
        try:
            msvcrt.locking(handle, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def unlock(handle: int) -> None:
        with contextlib.suppress(PermissionError):  # it was not locked
            msvcrt.locking(handle, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def try_lock(handle: int) -> bool:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(handle: int) -> None:
        fcntl.flock(handle, fcntl.LOCK_UN)


def mark_in_use(file: Path) -> None:
    """Repeat SQLite's locks on handles of our own. Windows needs none, and macOS has none."""
    with _lock:
        _users[file] += 1
        if sys.platform == "linux" and file not in _handles:
            _handles[file] = []
            for suffix, (start, length) in _IN_USE.items():
                _handles[file].append(handle := os.open(f"{file}{suffix}", os.O_RDONLY))
                _set(handle, fcntl.F_RDLCK, start, length)


def close_and_unmark(file: Path, close: Callable[[], None]) -> None:
    """Remove the marks and then close, or they would keep our last connection from tidying up."""
    with _lock:
        _users[file] -= 1
        handles = [] if _users[file] else _handles.pop(file, [])
        for handle in handles:
            _set(handle, fcntl.F_UNLCK, 0, 0)
        close()
        for handle in handles:
            os.close(handle)


def _set(handle: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some file systems lack these locks
            fcntl.fcntl(
                handle, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, length, 0)
            )


_present: "weakref.WeakSet[Presence]" = weakref.WeakSet()


class Presence:
    def __init__(self, store: Path | None) -> None:
        self.name, self.pid = os.urandom(8).hex(), os.getpid()
        self._folder = store and Path(f"{store}-holders")
        self._release = None
        if self._folder:
            self._folder.mkdir(0o700, exist_ok=True)
            file = self._folder / self.name
            handle = os.open(file, os.O_CREAT | os.O_RDWR, 0o600)
            self._release = weakref.finalize(self, _leave, file, handle, self.pid)
            try_lock(handle)
            _present.add(self)

    def close(self) -> None:
        if self._release:
            self._release()

    def is_alive(self, name: str) -> bool:
        if not (self._folder and name.isalnum()):
            return False
        try:
            handle = os.open(self._folder / name, os.O_RDWR)
        except FileNotFoundError:
            return False
        if try_lock(handle):
            _leave(self._folder / name, handle, os.getpid())
            return False
        os.close(handle)
        return True


def _leave(file: Path, handle: int, pid: int) -> None:
    os.close(handle)
    if os.getpid() == pid:  # a forked child must not sign its parent off
        with contextlib.suppress(OSError):
            file.unlink()


def _disown() -> None:
    """Drop the parent's locks in a forked child, which would keep them past the parent's death."""
    for presence in list(_present):
        presence.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
