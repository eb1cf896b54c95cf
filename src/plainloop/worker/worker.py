"""A worker does the runs that were submitted or are due, and takes over those of dead workers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from typing import Any

from plainloop._util.redaction import describe
from plainloop.errors import RunBusy, SetupError, StoreError, UnknownRun
from plainloop.events import Ended
from plainloop.protocols import Journal, Mail, RunRecord
from plainloop.run import Effects, Run
from plainloop.runs.config import Definition, Host, idle_config
from plainloop.runs.drive import resumption
from plainloop.runs.live_text import TextStore, TextWriter, WorkerStream
from plainloop.runs.load import claimed, load_state
from plainloop.runs.notifying import send_notifications
from plainloop.runs.resume import MAX_CRASHES, Occasion, continue_run
from plainloop.runs.service import act_on_due_mail
from plainloop.runs.shutdown import stop_between_effects
from plainloop.runs.withdrawing import end_from_outside

SETUP_ATTEMPTS = 3
DUE_POLL_SECONDS = 0.5

log = logging.getLogger("plainloop.worker")


class Worker:
    """Holds the runs at work in this process. `feeding.py` finds them for it."""

    def __init__(self, agents: Sequence[Definition], concurrency: int) -> None:
        self.agents = agents
        self.concurrency = concurrency
        self.running: dict[str, asyncio.Task[Any]] = {}
        self.leaving = asyncio.Event()
        self._effects = Effects()
        journals = [agent.journal for agent in agents]
        self._writers: dict[Journal, TextWriter] = {
            journal: TextWriter(journal) for journal in journals if isinstance(journal, TextStore)
        }
        self._one_suspect = asyncio.Lock()

    def begin(self, agent: Definition, run_id: str) -> "asyncio.Task[RunRecord | None]":
        """Start on a run. The task gives the next run of its thread, if one is waiting."""
        if run_id not in self.running:
            self._add(run_id, self._do(agent, run_id))
        return self.running[run_id]

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.concurrency and not self.leaving.is_set()

    async def room(self) -> int:
        """Count how many more runs it can take, after waiting a moment if that is none."""
        if len(self.running) >= self.concurrency:
            await asyncio.wait(self.running.values(), timeout=1, return_when="FIRST_COMPLETED")
        return 0 if self.leaving.is_set() else max(self.concurrency - len(self.running), 0)

    async def pause(self, seconds: float) -> None:
        """Sleep, unless the worker is told to leave meanwhile."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.leaving.wait()

    async def watch_due_mail(self, agent: Definition) -> None:
        """Fire an agent's timers, deliveries, scheduled runs and notifications, until it leaves."""
        while not self.leaving.is_set():
            begun = 0
            with contextlib.suppress(StoreError):  # the feeder of runs reports it
                room = await self.room()
                due = await agent.journal.due(agent.name, agent.origin, room + len(self.running))
                for mail in due:
                    name = (
                        f"mail {mail.number}" if mail.kind == "notification" else str(mail.run_id)
                    )
                    if self.has_room and name not in self.running:
                        self._add(name, self._act_on(agent, mail))
                        begun += 1
            await self.pause(0.02 if begun else DUE_POLL_SECONDS)

    async def leave(self) -> None:
        """Wait for `leaving`, and then until every run has gone back to the queue."""
        await self.leaving.wait()
        await stop_between_effects(self._effects, self.running.values)
        for writer in self._writers.values():
            await writer.finish()

    def _add(self, name: str, work: Coroutine[Any, Any, RunRecord | None]) -> None:
        async def carry_out() -> RunRecord | None:
            try:
                return await work
            except (RunBusy, UnknownRun, asyncio.CancelledError):
                return None  # if it still needs a worker later, it is found again
            except StoreError as error:
                log.error("%s is left for later. %s", name, error)
                return None
            finally:
                del self.running[name]

        self.running[name] = asyncio.create_task(carry_out())

    @contextlib.contextmanager
    def _hosting(self, agent: Definition) -> Iterator[Host]:
        """Give a run its place in this worker, with a stream to those who follow it."""
        writer = self._writers.get(agent.journal)
        stream = WorkerStream(writer) if writer else None
        try:
            yield Host(self._effects, stream, is_worker=True)
        finally:
            if stream:
                stream.close()

    async def _act_on(self, agent: Definition, mail: Mail) -> None:
        with self._hosting(agent) as host:
            await act_on_due_mail(agent, mail, host)

    async def _do(self, agent: Definition, run_id: str) -> RunRecord | None:
        await self._continue(agent, run_id)
        for record in await agent.journal.runs(id=run_id):
            if record.thread is not None:
                latest = await agent.journal.end_of_thread(record.user, record.thread)
                return next((r for r in latest if r.unstarted and r.outcome == "running"), None)
        return None

    async def _continue(self, agent: Definition, run_id: str) -> None:
        for attempt in range(SETUP_ATTEMPTS):
            try:
                async with self._apart_if_suspect(agent.journal, run_id) as is_ours:
                    if is_ours:
                        with self._hosting(agent) as host:
                            await continue_run(agent, run_id, host, Occasion(unasked=True))
                return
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
                await end_from_outside(Run(state, idle_config(agent)), ended)
        if agent.notify:
            await send_notifications(agent)

    @contextlib.asynccontextmanager
    async def _apart_if_suspect(self, journal: Journal, run_id: str) -> AsyncIterator[bool]:
        """Run alone any run that has crashed its worker repeatedly. Yield if it is submitted."""
        state = await load_state(journal, run_id)
        if resumption(state).crashes < MAX_CRASHES:
            yield state.submitted
            return

        async def until_cleared() -> None:
            with contextlib.suppress(StoreError, UnknownRun):
                while resumption(await load_state(journal, run_id)).crashes >= MAX_CRASHES:
                    await asyncio.sleep(0.25)

        await self._one_suspect.acquire()
        trial = asyncio.create_task(until_cleared())
        trial.add_done_callback(lambda _: self._one_suspect.release())
        try:
            yield state.submitted
        finally:
            trial.cancel()
