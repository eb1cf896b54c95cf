"""Calling blocking code from async code.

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
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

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


P = ParamSpec("P")

_loops: dict[str, asyncio.AbstractEventLoop] = {}  # by the name of the thread
_tasks: set[asyncio.Task[None]] = set()  # a loop does not keep them alive
_here = threading.local()
_lock = threading.Lock()
_exiting = threading.Event()


def loop_named(name: str) -> asyncio.AbstractEventLoop:
    def serve(loop: asyncio.AbstractEventLoop) -> None:
        _here.name = name
        while True:  # asyncio lets these two out of a task, but others still need the loop
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    with _lock:
        if name not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=serve, args=[loop], name=name, daemon=True).start()
            _loops[name] = loop
        return _loops[name]


class BackgroundTask(Generic[T]):
    """Work on one of these loops. It goes on to its end, whether or not anyone still waits."""

    def __init__(self, work: Awaitable[T], loop_name: str) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()
        self._loop = loop_named(loop_name)
        self._loop.call_soon_threadsafe(self._begin, work)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def _begin(self, work: Awaitable[T]) -> None:
        self._task = self._loop.create_task(self._carry(work))
        _tasks.add(self._task)

    async def _carry(self, work: Awaitable[T]) -> None:
        try:
            self.outcome.set_result(await work)
        except BaseException as error:
            self.outcome.set_exception(error)
        _tasks.discard(self._task)


def block_on(work: Awaitable[T]) -> T:
    """Wait for async work from blocking code, even inside a running event loop."""
    # Code on such a loop's own thread, such as a guard, would wait there for itself.
    errand = BackgroundTask(work, getattr(_here, "name", "plainloop") + "-loop")
    try:
        # In short waits, because on Windows a long one does not see Ctrl-C.
        while not errand.outcome.done():
            with contextlib.suppress(TimeoutError):
                errand.outcome.exception(0.2)
    except BaseException:
        errand.cancel()
        concurrent.futures.wait([errand.outcome], 2)  # let the run record that it was cancelled
        raise
    return errand.outcome.result()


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


@atexit.register
def _shut_down() -> None:
    """Close what async generators hold on the loops: HTTP connections and abandoned streams."""
    _exiting.set()
    for loop in list(_loops.values()):
        closing = asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop)
        concurrent.futures.wait([closing], 5)


def _forget_loops() -> None:
    global _lock
    _lock = threading.Lock()
    _loops.clear()


if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget_loops)
