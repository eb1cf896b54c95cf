"""The two crossings between blocking and async code.

Every thread here is a daemon, so a tool that never returns cannot keep the process alive.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 30
_idle: list["queue.SimpleQueue[Callable[[], Callable[[], None]]]"] = []
_inner = threading.local()
_lock = threading.Lock()
_portal: "_Portal | None" = None


async def resolved(value: Awaitable[T] | T) -> T:
    """The result of a user's function, whether it is async or not."""
    return await value if inspect.isawaitable(value) else value


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function, with the caller's context variables. Cancelling abandons it."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def settle(outcome: tuple[Any, BaseException | None]) -> None:
        if not future.done():
            future.set_result(outcome)

    def job() -> Callable[[], None]:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(fn, *args, **kwargs), None
        except BaseException as error:
            outcome = None, error

        def report() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settle, outcome)

        return report

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=[inbox], name="plainloop-tool", daemon=True).start()
    inbox.put(job)
    value: T
    value, error = await future
    if error:
        raise error
    return value


def _work(inbox: "queue.SimpleQueue[Callable[[], Callable[[], None]]]") -> None:
    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with contextlib.suppress(ValueError):  # a caller has just taken this thread
                _idle.remove(inbox)
                return
        else:
            _idle.append(inbox)  # before reporting, so that the next call finds this thread free
            report()
            del report


class _Portal:
    """An event loop on its own thread. It keeps connections alive between blocking calls."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.inner: _Portal | None = None
        threading.Thread(target=self._serve, name="plainloop", daemon=True).start()

    def _serve(self) -> None:
        _inner.of = self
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
