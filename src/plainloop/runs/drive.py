"""Around the loop: driving a run within its time, cancelling it, and ending it well."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable

from plainloop import budget, gate
from plainloop._util.text import encodable
from plainloop.errors import RunBusy, SetupError, Stop, StoreError
from plainloop.events import Ended, Queued, Resumed
from plainloop.journal import Journal, RunRecord
from plainloop.loop import loop
from plainloop.run import Run, RunConfig
from plainloop.runs import cache, summary
from plainloop.runs.load import claimed, load_state, unknown_run
from plainloop.state import State

log = logging.getLogger("plainloop")

CANCEL_POLL_SECONDS = 1.5  # for word from another process; a write always looks first

_watchers: "dict[str, _CancelWatcher]" = {}  # of the runs in this process
_driving = contextvars.ContextVar("plainloop_run", default="")

CANCELLED = Ended("escalated", "cancelled", "It was cancelled.")
SUPERSEDED = Ended("escalated", "superseded", "A later message on its thread took its place.")


async def end_run(run: Run, ended: Ended) -> None:
    run.record(ended)
    await run.commit()
    if ended.outcome == "escalated" and not run.state.started.parent:
        log.warning("%s", summary.write(run.state))


async def end_from_outside(state: State, config: RunConfig, ended: Ended) -> None:
    """End a claimed run that nobody is working on, and its sub-agents."""
    run = Run(state, config)
    run.record(Resumed(state.budget))
    for progress in list(state.open_calls.values()):
        if progress.child and not progress.child.is_final:
            async with claimed(config.journal, progress.child.id) as child:
                await end_from_outside(child, config, ended)
            state.adopt(progress, child)
        if ended.reason == "superseded":
            why = "It was withdrawn, because the user sent a new message first."
            # The tool may be gone, so a result that a person recorded is taken for untrusted.
            run.record(gate.close(progress, why, untrusted=True))
    await end_run(run, ended)


async def cancel_run(config: RunConfig, run_id: str) -> State:
    if not (records := await config.journal.runs(id=run_id)):
        raise unknown_run(run_id)
    if records[0].parent:
        raise SetupError(f"Run {run_id} is a sub-agent's: cancel {records[0].parent} instead.")
    if _driving.get() == run_id:  # from its own tool or watcher, which it would wait for
        await config.journal.ask_to_cancel(run_id)
        return await load_state(config.journal, run_id)
    for _ in range(20):  # again and again, since a change of holder clears the word
        await config.journal.ask_to_cancel(run_id)
        if watcher := _watchers.get(run_id):
            watcher.alert()
        with contextlib.suppress(RunBusy):
            async with claimed(config.journal, run_id, 0.5) as state:
                if not state.ended or state.waits():
                    await end_from_outside(state, config, CANCELLED)
                return state
    raise RunBusy(f"The process that has run {run_id} does not respond: stop that process.")


async def delete_runs(journal: Journal, records: list[RunRecord]) -> None:
    if parent := next((record.parent for record in records if record.parent), None):
        raise SetupError(f"A sub-agent's run goes with its parent's: delete {parent} instead.")
    await journal.delete([record.id for record in records])


async def run_to_end(run: Run, think: Callable[[Run], Awaitable[None]]) -> Stop | None:
    """Run the loop within its time, and record how it ended, whatever that was."""
    state, outcome = run.state, None
    deadline = asyncio.timeout(state.budget.max_seconds - run.seconds)
    watcher, stop = _CancelWatcher(run, deadline), None
    outer = _driving.set(state.id)
    try:
        async with deadline:
            for extension in run.toolset.extensions:
                await extension.before(run)
            outcome = await loop(run, think)
            if outcome == "done":
                for extension in run.toolset.extensions:
                    await extension.after(run)
    except Stop as stopped:
        stop = stopped
    except TimeoutError:
        cancelled = Stop(CANCELLED.detail, "cancelled")
        stop = cancelled if watcher.cancelled else budget.out_of_time(state.budget)
    except (asyncio.CancelledError, KeyboardInterrupt):
        with contextlib.suppress(StoreError, RunBusy):  # then it resumes as after a crash
            if run.config.effects.leaving and not (outcome or state.started.parent):
                run.record(Queued())
                await run.commit()
            else:
                await end_run(run, Ended(outcome) if outcome else CANCELLED)
        raise
    finally:
        watcher.stop()
        _driving.reset(outer)
    gate.ask_about_interrupted_writes(run)
    await end_run(run, Ended(outcome) if outcome else stopped_by(stop))
    cache.keep(state)
    return stop


def stopped_by(stop: Stop | None) -> Ended:
    assert stop
    return Ended("escalated", stop.reason, encodable(str(stop)))


class _CancelWatcher:
    """Looks for word from `Agent.cancel`. It is a timer, so that a short run pays nothing."""

    def __init__(self, run: Run, deadline: asyncio.Timeout) -> None:
        self.cancelled = False
        self._run, self._deadline, self._loop = run, deadline, asyncio.get_running_loop()
        self._next: asyncio.TimerHandle | asyncio.Task[None]
        self._next = self._loop.call_later(CANCEL_POLL_SECONDS, self._look)
        _watchers[run.state.id] = self

    def stop(self) -> None:
        _watchers.pop(self._run.state.id, None)
        self._next.cancel()

    def alert(self) -> None:
        """From any thread: look now."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._look)

    def _look(self) -> None:
        if _watchers.get(self._run.state.id) is self:
            self._next.cancel()
            self._next = self._loop.create_task(self._watch())

    async def _watch(self) -> None:
        with contextlib.suppress(StoreError):  # the run's next commit reports it
            while not await self._run.config.journal.asked_to_cancel(self._run.state.id):
                await asyncio.sleep(CANCEL_POLL_SECONDS)
            if not self._deadline.expired():
                self.cancelled = True
                self._deadline.reschedule(0)
