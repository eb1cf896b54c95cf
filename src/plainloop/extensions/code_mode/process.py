"""A Monty process for one script.

Its blocking interface is used, on our own threads. The async one calls into Python from Rust's
threads, which can abort a program that exits just after a script.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from plainloop._util.aio import in_thread

if TYPE_CHECKING:
    import pydantic_monty as monty

T = TypeVar("T")


class Process:
    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()
        self._busy = threading.Lock()
        self._pid: int | None = None

    async def open(self, **options: Any) -> "monty.MontySession":
        return await self.call(self._open, options)

    async def call(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a method of the session or of a snapshot, which blocks while the script computes."""

        def locked() -> T:
            with self._busy:
                return method(*args, **kwargs)

        return await in_thread(locked)

    async def aclose(self) -> None:
        if self._busy.locked() and self._pid:  # the run was cut off while the script computed
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGTERM)
        await self.call(self._opened.close)

    def _open(self, options: dict[str, Any]) -> "monty.MontySession":
        import pydantic_monty as monty

        pool = self._opened.enter_context(monty.Monty(min_processes=0, max_processes=1))
        session = self._opened.enter_context(pool.checkout(**options))
        self._pid = session.worker_pid
        return session
