"""Whether the holder of a run is alive, with no heartbeat and no guessing.

Each holder keeps a lock on an empty file beside the store, and the operating system drops that
lock the moment the process dies.
"""

import contextlib
import os
import weakref
from pathlib import Path

from plainloop.journal.locks import try_lock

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
    """A forked child shares its parent's lock, and would keep it after the parent's death."""
    for presence in list(_present):
        presence.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
