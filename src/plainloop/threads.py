"""The two crossings between blocking and async code.

Every thread here is a daemon, so a tool that never returns cannot keep the process alive.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30
# Most calls return at once, and a moment's wait in place costs less than a trip round the loop.
# A wait that outlasts the kernel's tick sets no timer, and is cheaper still. Windows has neither.
_MOMENT, _TICK = (0, 0) if os.name == "nt" else (0.0003, 0.005)
_idle: list["queue.SimpleQueue[BlockingCall]"] = []
_inner = threading.local()
_lock = threading.Lock()
_portal: "_Portal | None" = None


async def resolved(value: Awaitable[T] | T) -> T:
    """The result of a user's function, whether it is async or not."""
    return await value if inspect.isawaitable(value) else value


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function, with the caller's context variables. Cancelling abandons it."""
    value: T = await BlockingCall(functools.partial(fn, *args, **kwargs)).result()
    return value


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


class _Portal:
    """An event loop on its own thread. It keeps connections alive between blocking calls."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.inner: _Portal | None = None
        threading.Thread(target=self._serve, name="plainloop", daemon=True).start()

    def _serve(self) -> None:
        _inner.of = self
        while True:  # asyncio lets these two out of a task, but others still need the loop
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


def _portal_loop() -> asyncio.AbstractEventLoop:
    global _portal
    with _lock:
        # Code on a portal's own thread, such as a guard, would wait there for itself.
        if outer := getattr(_inner, "of", None):
            portal = outer.inner = outer.inner or _Portal()
        else:
            portal = _portal = _portal or _Portal()
    return portal.loop


def block_on(work: Awaitable[T]) -> T:
    """Wait for async work from blocking code, even inside a running event loop."""
    loop = _portal_loop()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    tasks: list[asyncio.Task[None]] = []

    async def carry() -> None:
        try:
            outcome.set_result(await work)
        except BaseException as error:
            outcome.set_exception(error)

    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(carry())))
    try:
        # In short waits, because on Windows a long one does not see Ctrl-C.
        while not outcome.done():
            with contextlib.suppress(TimeoutError):
                outcome.exception(0.2)
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        concurrent.futures.wait([outcome], 2)  # let the run record that it was cancelled
        raise
    return outcome.result()


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method."""

    @functools.wraps(method, assigned=["__doc__", "__module__"])
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self, *args, **kwargs))

    return call


def block_on_each(batches: AsyncGenerator[list[T], None]) -> Generator[T, None, None]:
    try:
        while (batch := block_on(anext(batches, None))) is not None:
            yield from batch
    finally:
        if not _exiting.is_set():
            block_on(batches.aclose())


def _shut_down() -> None:
    """Close what async generators hold on the portals: HTTP sessions and abandoned streams."""
    _exiting.set()
    portal = _portal
    while portal:
        closing = asyncio.run_coroutine_threadsafe(portal.loop.shutdown_asyncgens(), portal.loop)
        concurrent.futures.wait([closing], 5)
        portal = portal.inner


def _forget_threads() -> None:
    global _portal, _lock
    _portal, _lock = None, threading.Lock()
    _idle.clear()


_exiting = threading.Event()
atexit.register(_shut_down)
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget_threads)
