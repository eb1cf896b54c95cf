"""Around the loop: loading and claiming a run, taking a turn in a thread, and ending well."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from plainloop import budget, gate, summary
from plainloop.errors import RunBusy, Stop, StoreError, UnknownRun
from plainloop.events import Ended, Event, Resumed, Started
from plainloop.journal import Journal
from plainloop.loop import loop
from plainloop.run import Run
from plainloop.state import State, fold

log = logging.getLogger("plainloop")

CANCEL_POLL_SECONDS = 0.25
CLAIM_GRACE_SECONDS = 0.1  # for a stream that was just abandoned to let go

CANCELLED = Ended("escalated", "cancelled", "It was cancelled.")
SUPERSEDED = Ended("escalated", "superseded", "A later message on its thread took its place.")


async def read_with_thread(journal: Journal, run_id: str) -> list[Event]:
    """A run's events, after those of the earlier runs that its conversation still holds."""
    events = await journal.read(run_id) if isinstance(run_id, str) else []
    if not (events and isinstance(started := events[0], Started)):
        raise unknown_run(run_id)
    return (await journal.read_earlier(started) if started.turn > started.since else []) + events


async def load(journal: Journal, run_id: str) -> State:
    return fold(await read_with_thread(journal, run_id))


def unknown_run(run_id: object) -> UnknownRun:
    return UnknownRun(f"There is no run {run_id!r} in this store: `plainloop runs` lists them.")


def is_final(state: State) -> bool:
    ended = state.ended
    return bool(
        ended and (ended.outcome == "done" or ended.reason == "superseded" or not state.goal)
    )


@contextlib.asynccontextmanager
async def claimed(journal: Journal, run_id: str, wait: float) -> AsyncIterator[State]:
    """Hold a run, and give its state as of then."""
    give_up, pause = time.monotonic() + wait, 0.002
    while not await journal.claim(run_id):
        if not await journal.runs(id=run_id):
            raise unknown_run(run_id)
        if time.monotonic() >= give_up:
            raise RunBusy(f"Run {run_id} is in progress: wait for its result, or cancel it.")
        await asyncio.sleep(pause := min(pause * 2, 0.05))
    try:
        yield await load(journal, run_id)
    finally:
        await journal.release(run_id)


async def end(run: Run, ended: Ended) -> None:
    run.record(ended)
    await run.commit()
    if ended.outcome == "escalated":
        log.warning("%s", summary.write(run.state))


async def end_from_outside(run: Run, ended: Ended) -> None:
    """End a run that nobody is working on."""
    state = run.state
    run.record(Resumed(state.budget))
    if ended.reason == "superseded":
        why = "It was withdrawn, because the user sent a new message first."
        for progress in list(state.open_calls.values()):
            # The tool may be gone, so a result that a person recorded is taken for untrusted.
            run.record(gate.close(progress, why, untrusted=True))
    await end(run, ended)


def next_turn(started: Started, before: State) -> Started:
    """The start of a run that follows another in its thread."""
    conversation, repeats = before.conversation, before.repeats
    # After a run that did not finish, the same write again is more likely a retry than a wish.
    finished = before.ended is not None and before.ended.outcome == "done"
    unsettled = repeats.unsettled | ({repeats.last_write} if not finished else set()) - {""}
    turn = before.started.turn + 1
    return started.replace(
        turn=turn,
        since=min((entry.turn for entry in conversation.entries), default=turn),
        position=conversation.position,
        untrusted=conversation.untrusted,
        unsettled=tuple(sorted(unsettled)),
    )


async def drive(run: Run) -> None:
    """Run the loop within its time, and record how it ended, whatever that was."""
    deadline = asyncio.timeout(run.state.budget.max_seconds - run.seconds)
    watcher = _CancelWatcher(run, deadline)
    try:
        async with deadline:
            ended = Ended(await loop(run))
    except Stop as stop:
        ended = Ended("escalated", stop.reason, str(stop))
    except TimeoutError:
        late = Ended("escalated", "time", str(budget.out_of_time(run.state.budget)))
        ended = CANCELLED if watcher.cancelled else late
    except (asyncio.CancelledError, KeyboardInterrupt):
        with contextlib.suppress(StoreError, RunBusy):  # then it resumes as after a crash
            await end(run, CANCELLED)
        raise
    finally:
        watcher.stop()
    await end(run, ended)


class _CancelWatcher:
    """Looks for word from `Agent.cancel`. It is a timer, so that a short run pays nothing."""

    def __init__(self, run: Run, deadline: asyncio.Timeout) -> None:
        self.cancelled = False
        self._run, self._deadline, self._loop = run, deadline, asyncio.get_running_loop()
        self._next: asyncio.TimerHandle | asyncio.Task[None]
        self._next = self._loop.call_later(CANCEL_POLL_SECONDS, self._start)

    def stop(self) -> None:
        self._next.cancel()

    def _start(self) -> None:
        self._next = self._loop.create_task(self._watch())

    async def _watch(self) -> None:
        with contextlib.suppress(StoreError):  # the run's next commit reports it
            while not await self._run.journal.asked_to_cancel(self._run.state.id):
                await asyncio.sleep(CANCEL_POLL_SECONDS)
            if not self._deadline.expired():
                self.cancelled = True
                self._deadline.reschedule(0)
