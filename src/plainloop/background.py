"""Event loops on threads of their own: for blocking callers, and for parts that all loops share."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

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


class Errand(Generic[T]):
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
    errand = Errand(work, getattr(_here, "name", "plainloop") + "-loop")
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
