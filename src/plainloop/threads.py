"""Calling blocking code from async code.

Every thread here is a daemon, so a tool that never returns cannot keep the process alive.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 30
# Most calls return at once, and a moment's wait in place costs less than a trip round the loop.
# A wait that outlasts the kernel's tick sets no timer, and is cheaper still. Windows has neither.
_MOMENT, _TICK = (0, 0) if os.name == "nt" else (0.0003, 0.005)
_idle: list["queue.SimpleQueue[BlockingCall]"] = []


async def resolved(value: Awaitable[T] | T) -> T:
    """The result of a user's function, whether it is async or not."""
    return await value if inspect.isawaitable(value) else value


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function, with the caller's context variables. Cancelling abandons it."""
    value: T = await BlockingCall(functools.partial(fn, *args, **kwargs)).result()
    return value


async def call_either(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, which may block or be async."""
    return await resolved(await in_thread(fn, *args, **kwargs))


class BlockingCall:
    """A call on another thread. If `trusted` to be quick, it may hold the loop up for a tick."""

    value: Any = None
    error: BaseException | None = None
    waiter: "asyncio.Future[None] | None" = None

    def __init__(self, call: Callable[[], Any], *, trusted: bool = False) -> None:
        self._call, self._context = call, contextvars.copy_context()
        self._running = threading.Lock()
        self._running.acquire()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_work, args=[inbox], name="plainloop-tool", daemon=True).start()
        start = time.perf_counter()
        inbox.put(self)
        self.done = self._running.acquire(True, _TICK if trusted else _MOMENT)
        self.was_quick = time.perf_counter() - start < _MOMENT

    async def result(self) -> Any:
        if not self.done:
            self.waiter = asyncio.get_running_loop().create_future()
            if self._running.locked():
                await self.waiter
        if self.error:
            raise self.error
        return self.value

    def run(self) -> None:
        try:
            self.value = self._context.run(self._call)
        except BaseException as error:
            self.error = error

    def report(self) -> None:
        self._running.release()
        if waiter := self.waiter:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


def _work(inbox: "queue.SimpleQueue[BlockingCall]") -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # a caller has just taken this thread
                _idle.remove(inbox)
                return
        else:
            job.run()
            _idle.append(inbox)  # before reporting, so that the next call finds this thread free
            job.report()
            del job


if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_idle.clear)
