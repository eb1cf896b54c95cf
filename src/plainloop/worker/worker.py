"""A worker does the runs that were submitted, and takes over those of workers that have died."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

from plainloop._util.redaction import describe
from plainloop.agent import Agent, altered
from plainloop.effects import Effects
from plainloop.errors import RunBusy, SetupError, StoreError, UnknownRun
from plainloop.events import Ended
from plainloop.journal import Journal, RunRecord
from plainloop.run import Run
from plainloop.runs import wiring
from plainloop.runs.drive import end_from_outside
from plainloop.runs.load import claimed, load_state
from plainloop.runs.resume import MAX_CRASHES, continue_run, resumption
from plainloop.state import State
from plainloop.tools.job import ValidatedCall
from plainloop.tools.tool import Context

GRACE_SECONDS = 5
POLL_SECONDS = 0.05
SETUP_ATTEMPTS = 3

log = logging.getLogger("plainloop.worker")


class _Effects(Effects):
    def __init__(self) -> None:
        self.writers: dict[str, State] = {}  # the runs that have made a write here

    def between(self) -> None:
        if self.leaving:
            raise asyncio.CancelledError

    def invoke(
        self, run: Run, job: ValidatedCall, context: Callable[[], Context]
    ) -> Awaitable[Any]:
        if not job.tool.read_only:
            self.writers[run.top.state.id] = run.top.state
        return super().invoke(run, job, context)

    def is_writing(self, run_id: str) -> bool:
        calls = self.writers[run_id].walk(open_only=True) if run_id in self.writers else ()
        return any(progress.in_flight and progress.in_doubt for *_, progress in calls)


class Worker:
    def __init__(self, agents: Sequence[Agent], concurrency: int) -> None:
        self._effects = _Effects()
        self.agents = {agent.name: altered(agent, effects=self._effects) for agent in agents}
        self.concurrency = concurrency
        self.running: dict[str, asyncio.Task[RunRecord | None]] = {}
        self.leaving = asyncio.Event()
        self._one_suspect = asyncio.Lock()

    async def work(self) -> None:
        """Until `leaving` is set, and every run has been handed over."""
        # A worker with no key must not start, since it would escalate the whole queue.
        for agent in self.agents.values():
            await wiring.check_models(agent)
        feeders = await self._feeders()
        log.info("Ready for runs of %s, %d at once.", ", ".join(self.agents), self.concurrency)
        left = asyncio.create_task(self._leave())
        try:
            await asyncio.gather(*feeders)
        finally:
            self.leaving.set()
            await left

    def begin(self, name: str, run_id: str) -> "asyncio.Task[RunRecord | None]":
        """The task gives the next run of the thread, if one is waiting."""
        if run_id not in self.running:
            self.running[run_id] = asyncio.create_task(self._do(self.agents[name], run_id))
        return self.running[run_id]

    async def room(self) -> int:
        """How many more runs it can take, after waiting a moment if that is none."""
        if len(self.running) >= self.concurrency:
            await asyncio.wait(self.running.values(), timeout=1, return_when="FIRST_COMPLETED")
        return 0 if self.leaving.is_set() else max(self.concurrency - len(self.running), 0)

    async def pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.leaving.wait(), seconds)

    async def _feeders(self) -> list[Coroutine[Any, Any, None]]:
        stores: dict[Any, list[str]] = {}
        for name, agent in self.agents.items():
            # The agents of one PostgreSQL database share its queue.
            stores.setdefault(getattr(agent.journal, "server", agent.journal), []).append(name)
        feeders = []
        for store, names in stores.items():
            if isinstance(store, Journal):
                await store.runs(limit=0)
                feeders.append(functools.partial(self._poll, store, names))
            else:
                from plainloop.journal.postgres import queue

                await queue.join(store)
                feeders.append(functools.partial(queue.feed, self, store, names))
        return [feeder() for feeder in feeders]

    async def _poll(self, journal: Journal, names: list[str]) -> None:
        """For a store with no queue, such as SQLite."""
        not_before: dict[str, float] = {}
        while not self.leaving.is_set():
            began, threads = time.monotonic(), set[object]()
            records = await journal.runs(outcome="running")
            took = time.monotonic() - began
            not_before = {record.id: not_before.get(record.id, 0) for record in records}
            for record in reversed(records):
                if not (not_before[record.id] or await _was_submitted(journal, record)):
                    not_before[record.id] = math.inf
                thread = record.id if record.thread is None else (record.user, record.thread)
                if not_before[record.id] == math.inf or thread in threads:
                    continue
                threads.add(thread)
                wanted = record.agent in names and record.id not in self.running
                if wanted and not_before[record.id] < began:
                    if not await self.room():
                        break
                    self.begin(record.agent, record.id).add_done_callback(self._begin_the_next)
                    not_before[record.id] = time.monotonic() + 0.5
            await self.pause(max(POLL_SECONDS, 10 * took))

    def _begin_the_next(self, done: "asyncio.Task[RunRecord | None]") -> None:
        """So that a thread does not wait for a poll between its turns."""
        following = None if done.cancelled() or done.exception() else done.result()
        has_room = len(self.running) < self.concurrency and not self.leaving.is_set()
        if following and following.agent in self.agents and has_room:
            self.begin(following.agent, following.id).add_done_callback(self._begin_the_next)

    async def _do(self, agent: Agent, run_id: str) -> RunRecord | None:
        journal = agent.journal
        try:
            started = (await self._take_up(agent, run_id)).started
            if started.thread is not None:
                latest = await journal.end_of_thread(started.user, started.thread)
                return next((r for r in latest if r.unstarted and r.outcome == "running"), None)
        except (RunBusy, UnknownRun, asyncio.CancelledError):
            pass  # if it still needs a worker later, it is found again
        except StoreError as error:
            log.error("Run %s is left for later. %s", run_id, error)
        finally:
            del self.running[run_id]
            self._effects.writers.pop(run_id, None)
        return None

    async def _take_up(self, agent: Agent, run_id: str) -> State:
        for attempt in range(SETUP_ATTEMPTS):
            try:
                async with self._apart_if_suspect(agent.journal, run_id):
                    return await continue_run(agent, run_id, only_if_running=True)
            except (RunBusy, UnknownRun, StoreError):
                raise
            except Exception as error:  # from the app's deps, instructions or tools
                problem = f"A worker could not set it up. {describe(error)}"
                if isinstance(error, SetupError):
                    break
                await asyncio.sleep(0.5 * attempt)
        async with claimed(agent.journal, run_id, 0) as state:
            if not state.ended:
                ended = Ended("escalated", "model_error", problem)
                await end_from_outside(state, wiring.idle(agent), ended)
        return state

    @contextlib.asynccontextmanager
    async def _apart_if_suspect(self, journal: Journal, run_id: str) -> AsyncIterator[None]:
        """Runs on their last try go one at a time, so that a killer takes no others with it."""
        if not await _is_suspect(journal, run_id):
            yield
            return

        async def until_cleared() -> None:
            with contextlib.suppress(StoreError, UnknownRun):
                while await _is_suspect(journal, run_id):
                    await asyncio.sleep(0.25)

        await self._one_suspect.acquire()
        trial = asyncio.create_task(until_cleared())
        trial.add_done_callback(lambda _: self._one_suspect.release())
        try:
            yield
        finally:
            trial.cancel()

    async def _leave(self) -> None:
        """Each run goes back to the queue after its current effect. Only a write is waited out."""
        await self.leaving.wait()
        self._effects.leaving = True
        give_up = time.monotonic() + GRACE_SECONDS
        while self.running:
            await asyncio.wait(self.running.values(), timeout=0.1)
            if time.monotonic() < give_up:
                continue
            for run_id, task in self.running.items():
                if not (task.cancelling() or self._effects.is_writing(run_id)):
                    task.cancel()


async def _was_submitted(journal: Journal, record: RunRecord) -> bool:
    with contextlib.suppress(UnknownRun):  # it has just been deleted
        return record.unstarted or (await load_state(journal, record.id)).submitted
    return False


async def _is_suspect(journal: Journal, run_id: str) -> bool:
    state = await load_state(journal, run_id)
    return resumption(state, state.budget).crashes >= MAX_CRASHES
