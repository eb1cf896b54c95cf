"""Around the loop: beginning a run, driving it within its time, and ending it well."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from plainloop import budget, gate
from plainloop._util.aio import blocked_loops
from plainloop._util.redaction import describe
from plainloop._util.text import encodable
from plainloop.charges import pay_for
from plainloop.errors import RunBusy, Stop, StoreError
from plainloop.events import (
    WAITS,
    Budget,
    CaughtUp,
    Configured,
    Decided,
    Ended,
    Goal,
    Queued,
    Requested,
    Resumed,
    Started,
)
from plainloop.loop import loop
from plainloop.messages import Usage
from plainloop.protocols import payer
from plainloop.run import Run
from plainloop.runs import cache
from plainloop.runs.linking import other_wordings, reply_records
from plainloop.runs.summary import summarize
from plainloop.state import UNKNOWN, State

log = logging.getLogger("plainloop")

T = TypeVar("T")

CANCEL_POLL_SECONDS = 1.5  # for word from another process; a write always looks first
WRITE_GRACE_SECONDS = 60  # past max_seconds, for a write whose tool has no timeout

CANCELLED = Ended("escalated", "cancelled", "It was cancelled.")
SUPERSEDED = Ended("escalated", "superseded", "A later message on its thread took its place.")

watchdogs: "dict[str, Watchdog]" = {}  # of the runs in this process
driving = contextvars.ContextVar(
    "plainloop_run", default=""
)  # the top run that this task works for


def begin(run: Run, started: Started, goal: Goal | None, news: CaughtUp | None = None) -> None:
    """Record a run's first events. A goal that a guard stopped is not among them."""
    run.record(started)
    run.record(Configured(run.toolset.setup_with(started.history)))
    if news:
        run.record(news)
    if goal:
        run.record(goal)


def resumption(state: State, new_budget: Budget | None = None) -> Resumed:
    """Make the event that opens a run again, with a count of its crashes at the same point."""
    progress = state.total().steps + sum(bool(call.finished) for *_, call in state.walk())
    last = state.resumed
    crashes = 0
    if not (state.ended or state.queued):
        crashes = 1 + (last.crashes if last and last.progress == progress else 0)
    return Resumed(new_budget or state.budget, crashes, progress)


def record_setup(run: Run) -> None:
    """Record the instructions and tools again, if they have changed."""
    setup = run.toolset.setup_with(run.state.started.history)
    if setup != run.state.conversation.setup and not run.state.closed:
        run.record(Configured(setup))


async def run_to_end(run: Run) -> Stop | None:
    """Run the loop within its time, and record how it ended, whatever that was."""
    state, outcome, stop = run.state, None, None
    deadline = asyncio.timeout(None)
    watchdog = Watchdog(run, deadline)
    outer = driving.set(run.top.state.id)
    try:
        async with deadline, _SideWork(run):
            for extension in () if state.closed else run.config.extensions:
                await extension.before(run)
            outcome = await loop(run)
            if outcome == "done" and not state.closed:
                await _after_answer(run)
    except Stop as stopped:
        stop = stopped
    except (asyncio.CancelledError, KeyboardInterrupt):
        with contextlib.suppress(StoreError, RunBusy):  # then it resumes as after a crash
            await _interrupted(run, Ended(outcome) if outcome else None)
        raise
    except (StoreError, RunBusy):
        raise
    except Exception as error:
        stop = watchdog.stop if deadline.expired() else _failure(error)
    finally:
        watchdog.close()
        driving.reset(outer)
    await end_run(run, Ended(outcome) if outcome else stopped_by(stop))
    if state.started.thread is not None or not state.is_final:
        cache.keep(state)
    return stop


class _SideWork:
    """While the loop runs, the run is the `payer` of other requests, and may have tasks."""

    def __init__(self, run: Run) -> None:
        self._run: Run | None = run
        self._loop = asyncio.get_running_loop()

    async def __aenter__(self) -> None:
        self._outer = payer.set(self)

    async def __aexit__(self, *_: object) -> None:
        run, self._run = self._run, None  # a task that outlives the run no longer works for it
        payer.reset(self._outer)
        if run and run.tasks:
            await run.cancel_tasks()

    async def __call__(
        self,
        purpose: str,
        wanted: Requested,
        send: Callable[[Requested], Awaitable[tuple[T, Usage | None]]],
    ) -> T:
        if self._run is None or self._loop in blocked_loops.get():
            value, _ = await send(wanted)
            return value
        paying = pay_for(self._run, purpose, wanted, send)
        if asyncio.get_running_loop() is self._loop:
            return await paying
        # A blocking tool has called from its thread, and only the run's loop may change the run.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(paying, self._loop))


async def _after_answer(run: Run) -> None:
    for extension in run.config.extensions:
        try:
            await extension.after(run)
        except (StoreError, RunBusy):
            raise
        except Exception as error:
            log.warning("Run %s keeps its answer, despite %s", run.state.id, describe(error))


async def _interrupted(run: Run, ended: Ended | None) -> None:
    if run.config.effects.leaving and not (ended or run.above):
        run.record(Queued())  # for the next worker, or the server's next start
        await run.commit()
    else:
        await end_run(run, ended or CANCELLED)


def _failure(error: Exception) -> Stop:
    log.exception("An extension failed, so the run stops.")
    return Stop(f"It failed with {describe(error)}", "error")


def stopped_by(stop: Stop | None) -> Ended:
    assert stop
    return Ended("escalated", stop.reason, encodable(str(stop)))


async def end_run(run: Run, ended: Ended) -> None:
    """Record the end. Each write that was cut off becomes an open item first."""
    state = run.state
    is_handed_over = run.config.effects.leaving and run.above
    for call in state.open_calls.values():
        item = call.waiting
        tool = run.tool_of(call)
        if call.in_doubt and not (item or gate.is_safe_to_repeat(call, tool)):
            run.ask(call, "in_doubt", UNKNOWN)
        is_wait = item is not None and item.kind in WAITS
        if item and is_wait and ended.reason == "cancelled" and not is_handed_over:
            run.record(Decided(item.id, "withdrawn", text="The run was cancelled."))
    was_closed = state.closed
    run.record(was_closed or ended)
    if _may_come_back(state) and not (run.above or was_closed):
        run.replies += reply_records(state)
        for said in other_wordings(run):
            run.replies += reply_records(state, said)
    await run.commit()
    if ended.outcome == "escalated" and not (run.above or was_closed):
        log.warning("%s", summarize(state))


def _may_come_back(state: State) -> bool:
    """Tell whether a later `history` would have anything to learn by finding this run."""
    started = state.started
    has_calls = any(call.write or call.asked or call.child for call in state.calls.values())
    has_calls |= state.may_yet_make_calls
    inherits = started.conversation or state.conversation.handoffs or state.conversation.untrusted
    return bool(has_calls or inherits or started.served) and not state.unstarted


class Watchdog:
    """Cuts a run off when its time is up or it is cancelled. A short run only pays for a timer."""

    def __init__(self, run: Run, deadline: asyncio.Timeout) -> None:
        self.stop: Stop | None = None  # why it has cut the run off
        self.run = run
        self.task = asyncio.current_task()
        self._deadline = deadline
        self._loop = asyncio.get_running_loop()
        self._poll: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(self._next_check(), self._check)
        self._is_closed = False
        if not run.config.effects.is_rehearsal:  # it may have the id of a real run
            watchdogs[run.state.id] = self

    def close(self) -> None:
        self._is_closed = True
        if watchdogs.get(self.run.state.id) is self:
            del watchdogs[self.run.state.id]
        self._timer.cancel()
        if self._poll:
            self._poll.cancel()

    def alert(self) -> None:
        """Have it look now. Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._check)

    def _next_check(self) -> float:
        left = self.run.state.budget.max_seconds - self.run.seconds
        return min(CANCEL_POLL_SECONDS, left if left > 0 else 0.05)

    def _check(self) -> None:
        run = self.run
        if self._is_closed:
            return
        # A write that was cut off would be a doubt of our own making, so it may run to its timeout.
        writing = run.team.writing
        grace = (writing.timeout or WRITE_GRACE_SECONDS) + 1 if writing else 0
        if run.seconds >= run.state.budget.max_seconds + grace:
            self._cut_off(budget.out_of_time(run.state.budget))
            return
        self._timer.cancel()
        self._timer = self._loop.call_later(self._next_check(), self._check)
        if not run.above and (self._poll is None or self._poll.done()):
            self._poll = self._loop.create_task(self._look_for_cancel())

    async def _look_for_cancel(self) -> None:
        try:
            await self.run.check_mail()
        except Stop as cancelled:
            self._cut_off(cancelled)
        except StoreError:
            return  # the run's next commit reports it

    def _cut_off(self, stop: Stop) -> None:
        if not self.stop:
            self.stop = stop
            self._deadline.reschedule(0)
