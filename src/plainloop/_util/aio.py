"""Calling blocking code from async code, and async code from blocking code.

Every thread here is a daemon, so a tool that never returns cannot keep the process alive. That is
why the standard thread pool, which waits for its threads at exit, is not used.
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
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from plainloop.errors import ToolError

T = TypeVar("T")
P = ParamSpec("P")

# Python cannot stop a thread, so a call that timed out or was cancelled keeps one until it ends.
MAX_ABANDONED_PER_TOOL = 64
MAX_ABANDONED = 256

# What a user's function may fail with, as when it awaits a task that something else has cancelled.
FAILURES = (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup)

_IDLE_SECONDS = 30  # before a free thread ends
# Most calls return at once, and a short wait in place costs less than a trip round the event loop.
# Windows cannot wait this briefly.
_SHORT_WAIT = 0 if os.name == "nt" else 0.0003

_free_threads: list["queue.SimpleQueue[_ThreadCall]"] = []  # the inbox of each
_abandoned: dict["_ThreadCall", str] = {}  # with the name of the tool


async def resolved(value: Awaitable[T] | T) -> T:
    """Await what a user's function returned, if it is awaitable."""
    return await value if inspect.isawaitable(value) else value


def pass_on_cancellation(error: BaseException) -> None:
    """Raise one of `FAILURES` again if it is no failure, but the cancellation of this task."""
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
        raise error


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function, with the caller's context variables. Cancelling abandons it."""
    value: T = await _ThreadCall(functools.partial(fn, *args, **kwargs), _SHORT_WAIT).result()
    return value


async def call_either(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, which may block or be async."""
    return await resolved(await in_thread(fn, *args, **kwargs))


class _ThreadCall:
    """A call that starts at once on another thread. Its creator waits `wait` seconds in place."""

    value: Any = None
    error: BaseException | None = None
    _waiter: "asyncio.Future[None] | None" = None

    def __init__(self, call: Callable[[], Any], wait: float) -> None:
        self._call = call
        self._context = contextvars.copy_context()
        self._running = threading.Lock()  # held until the call ends
        self._running.acquire()
        inbox = _take_thread()
        inbox.put(self)
        self.done = self._running.acquire(timeout=wait)

    async def result(self) -> Any:
        """Wait for the call to end, then return its value or raise its error."""
        if not self.done:
            self._waiter = asyncio.get_running_loop().create_future()
            if self._running.locked():  # else it ended before there was a waiter to wake
                await self._waiter
        if self.error is not None:
            raise self.error
        return self.value

    def run(self) -> None:
        try:
            self.value = self._context.run(self._call)
        except BaseException as error:
            self.error = error

    def finish(self) -> None:
        self._running.release()
        _abandoned.pop(self, None)
        if waiter := self._waiter:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)


class BlockingCall(_ThreadCall):
    """A call of a blocking tool. It is refused while too many abandoned calls still run.

    Args:
        name: The tool's, so that one that hangs reaches its own limit before the shared one.
    """

    def __init__(self, call: Callable[[], Any], *, name: str = "") -> None:
        if _abandoned:
            _check_abandoned(name)
        self._name = name
        super().__init__(call, _SHORT_WAIT)

    async def result(self) -> Any:
        try:
            return await super().result()
        except asyncio.CancelledError:
            _abandoned[self] = self._name
            if self.done or not self._running.locked():  # it has ended after all
                _abandoned.pop(self, None)
            raise


def _check_abandoned(name: str) -> None:
    names = list(_abandoned.copy().values())
    count = len(names) if len(names) >= MAX_ABANDONED else names.count(name)
    if count >= MAX_ABANDONED_PER_TOOL:
        raise ToolError(
            f"The call did not start, because {count} earlier calls that timed out or were "
            "cancelled still hold their threads. Try again later, and have the developer set a "
            "timeout on whatever the tool waits for."
        )


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


def _take_thread() -> "queue.SimpleQueue[_ThreadCall]":
    """Return the inbox of a free thread, or of a new one."""
    try:
        return _free_threads.pop()
    except IndexError:
        inbox: queue.SimpleQueue[_ThreadCall] = queue.SimpleQueue()
        threading.Thread(target=_work, args=[inbox], name="plainloop-tool", daemon=True).start()
        return inbox


def _work(inbox: "queue.SimpleQueue[_ThreadCall]") -> None:
    """Run the calls that come to one thread, until none has come for a while."""
    while True:
        try:
            call = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # a caller has just taken this thread
                _free_threads.remove(inbox)
                return
        else:
            call.run()
            _free_threads.append(inbox)  # first, so that the caller's next call finds it free
            call.finish()
            del call  # or its result stays in memory while the thread is free


# From here on: event loops on background threads, on which blocking code runs async work.

_loops: dict[str, asyncio.AbstractEventLoop] = {}  # by the name of the thread
_loops_lock = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # a loop does not keep them alive
_this_thread = threading.local()
_exiting = threading.Event()
# The loops that stand still until the current work is over, so that it must not wait for them.
blocked_loops = contextvars.ContextVar[tuple[asyncio.AbstractEventLoop, ...]](
    "plainloop_blocked_loops", default=()
)


def loop_named(name: str) -> asyncio.AbstractEventLoop:
    """Return the background event loop of this name, starting it if need be."""

    def serve(loop: asyncio.AbstractEventLoop) -> None:
        _this_thread.name = name
        while True:  # asyncio lets these two out of a task, but others still need the loop
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    with _loops_lock:
        if name not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=serve, args=[loop], name=name, daemon=True).start()
            _loops[name] = loop
        return _loops[name]


class BackgroundTask(Generic[T]):
    """Work on a background loop. It goes on to its end, whether or not anyone still waits."""

    def __init__(self, work: Awaitable[T], loop_name: str) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()
        self._loop = loop_named(loop_name)
        self._loop.call_soon_threadsafe(self._start, work)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def _start(self, work: Awaitable[T]) -> None:
        self._task = self._loop.create_task(self._run(work))
        _tasks.add(self._task)

    async def _run(self, work: Awaitable[T]) -> None:
        try:
            self.outcome.set_result(await work)
        except BaseException as error:
            self.outcome.set_exception(error)
        _tasks.discard(self._task)


def block_on(work: Awaitable[T]) -> T:
    """Wait for async work from blocking code, even inside a running event loop."""
    # Code on such a loop's own thread, such as a guard, would wait there for itself.
    loop_name = getattr(_this_thread, "name", "plainloop") + "-loop"
    context = contextvars.copy_context()
    with contextlib.suppress(RuntimeError):  # this thread has no loop
        context.run(blocked_loops.set, (*blocked_loops.get(), asyncio.get_running_loop()))
    task = context.run(BackgroundTask, work, loop_name)
    try:
        # In short waits, because on Windows a long one does not see Ctrl-C.
        while not task.outcome.done():
            with contextlib.suppress(TimeoutError):
                task.outcome.exception(0.2)
    except BaseException:
        task.cancel()
        concurrent.futures.wait([task.outcome], 2)  # let the run record that it was cancelled
        raise
    return task.outcome.result()


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Make the blocking form of an async method."""

    @functools.wraps(method, assigned=["__doc__", "__module__"])
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self, *args, **kwargs))

    return call


def block_on_each(batches: AsyncGenerator[list[T], None]) -> Generator[T, None, None]:
    """Iterate over an async generator's batches from blocking code, one item at a time."""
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


def _forget_threads() -> None:
    global _loops_lock
    _loops_lock = threading.Lock()
    _loops.clear()
    _free_threads.clear()
    _abandoned.clear()


if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_forget_threads)
