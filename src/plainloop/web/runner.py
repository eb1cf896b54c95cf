"""Runs belong to the server, not to a request: a client only ever follows one."""

import asyncio
import contextlib
import contextvars
import logging
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from typing import Any

from starlette.exceptions import HTTPException

from plainloop._util.redaction import describe
from plainloop.agent import Agent
from plainloop.errors import RunBusy, StoreError
from plainloop.events import Ended, Event, TextDelta
from plainloop.messages import Content
from plainloop.run import Effects, Run
from plainloop.runs.config import Host, idle_config
from plainloop.runs.drive import CANCELLED
from plainloop.runs.load import claimed, follow_events, load_state
from plainloop.runs.result import result_of
from plainloop.runs.resume import continue_run, occasion_of
from plainloop.runs.shutdown import stop_between_effects
from plainloop.runs.start import start_run, submit_run
from plainloop.runs.stream import EventStream, one_by_one
from plainloop.runs.withdrawing import end_from_outside

log = logging.getLogger("plainloop.web")

HEARTBEAT_SECONDS = 15
SWEEP_SECONDS = 3
BUSY_SECONDS = 10

Place = tuple[int, int]  # the seq of a stored event, and the number of text deltas since
Batch = list[tuple[Place, Event]]
START: Place = (-1, 0)
END: Place = (2**63, 0)


class Live:
    """What this process has seen of a run, with the text deltas that the journal lacks."""

    def __init__(self, run_id: str = "", *, over: bool = False) -> None:
        self.run_id, self.over = run_id, over
        self.events: Batch = []
        self.changed = asyncio.Event()

    def add(self, event: Event) -> None:
        seq, deltas = self.events[-1][0] if self.events else START
        place = (seq, deltas + 1) if isinstance(event, TextDelta) else (event.seq, 0)
        self.events.append((place, event))
        self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed.clear()


class Runner:
    def __init__(self, agent: Agent, max_runs: int, *, workers: bool, sweeps: bool) -> None:
        self.agent = agent
        self._host = Host(Effects(), served=True)
        self.max_runs, self.workers, self.sweeps = max_runs, workers, sweeps
        self._live: dict[str, Live] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._awaited: set[asyncio.Future[Batch | None]] = set()  # by the clients that follow
        self._deciding = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._sweeper: asyncio.Task[None] | None = None

    def open(self) -> None:
        if not self._sweeper or self._sweeper.get_loop().is_closed():
            self._sweeper = asyncio.create_task(self._sweep(), context=contextvars.Context())

    async def close(self) -> None:
        """Put each run back after its current effect, for the next start."""
        self.max_runs, allowed = 0, self.max_runs
        self.sweeps, sweeps = False, self.sweeps
        await stop_between_effects(self._host.effects, lambda: self._tasks)
        tasks = [*self._tasks, *filter(None, [self._sweeper])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._awaited:
            await asyncio.sleep(0.1)  # the runs that have ended are heard out
        for awaited in self._awaited:
            awaited.cancel()
        self.max_runs, self._sweeper = allowed, None
        self.sweeps = sweeps
        self._host.effects.leaving = False

    async def start(self, goal: Content, **options: Any) -> Live:
        if len(self._tasks) >= self.max_runs:
            problem = "The server has all the runs that it can take: try again in a moment."
            raise HTTPException(429, problem, {"Retry-After": "1"})
        begin = self._submit if self.workers else self._start
        return await self._launch(begin(goal, options))

    async def resume(
        self, run_id: str, calls: Collection[str], seq: int | None, **options: Any
    ) -> bool:
        """Whether anything changed. A repeat changes nothing, even while the run is at work."""
        give_up = time.monotonic() + BUSY_SECONDS
        async with self._deciding.setdefault(run_id, asyncio.Lock()):
            while seq is None or seq == len(await self.agent.aevents(run_id)):
                try:
                    return bool((await self._launch(self._take_up(run_id, **options))).events)
                except RunBusy:
                    waiting = (await self.agent.aresult(run_id)).pending
                    if not any(pending.id in calls for pending in waiting):
                        break
                    if time.monotonic() > give_up:
                        raise
        return False

    async def cancel(self, run_id: str, seq: int | None) -> bool:
        """Unlike `Agent.cancel`, this also closes an escalation, so that it leaves the inbox."""
        before = await load_state(self.agent.journal, run_id)
        if seq not in (None, before.seq) or before.is_final:
            return False
        await self.agent.acancel(run_id)
        async with claimed(self.agent.journal, run_id, BUSY_SECONDS) as state:
            if state.ended and state.ended.reason not in (None, "cancelled", "superseded"):
                await end_from_outside(Run(state, idle_config(self.agent)), CANCELLED)
        return state.seq != before.seq

    async def follow(
        self, run_id: str, after: Place = START, live: Live | None = None
    ) -> AsyncGenerator[Batch, None]:
        """Events until the run ends. An empty batch is a heartbeat."""
        live = live or self._live.get(run_id) or Live(over=True)
        batches = self._batches(run_id, live, after)
        while True:
            self._awaited.add(coming := asyncio.ensure_future(anext(batches, None)))
            try:
                while not (await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS))[0]:
                    yield []
            finally:
                self._awaited.discard(coming)
                coming.cancel()
            if coming.cancelled():
                raise HTTPException(503, "The server is stopping. The run goes on when it is back.")
            if (batch := coming.result()) is None:
                return
            yield [(place, event) for place, event in batch if place > after]

    async def wait(self, run_id: str, live: Live | None = None) -> None:
        async for _ in self.follow(run_id, END, live):
            pass

    async def _batches(self, run_id: str, live: Live, after: Place) -> AsyncGenerator[Batch, None]:
        if live.events and (first := live.events[0][1].seq) > after[0] + 1:
            yield _placed((await self.agent.aevents(run_id))[:first])
        sent = 0
        while sent < len(live.events) or not live.over:
            if batch := live.events[sent:]:
                sent += len(batch)
                yield batch
            else:
                await live.changed.wait()
        (seq, _), last = live.events[-1] if live.events else (START, None)
        if not isinstance(last, Ended):
            async for events in follow_events(self.agent.journal, run_id, seq + 1):
                yield _placed(events)

    async def _launch(self, events: AsyncIterator[Event]) -> Live:
        """Work in the background. What goes wrong before the first event is raised here."""
        live = Live()
        task = asyncio.create_task(self._pump(events, live))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        while not (live.events or live.over):
            await live.changed.wait()
        if not live.events:
            await task
        return live

    async def _pump(self, events: AsyncIterator[Event], live: Live) -> None:
        try:
            async for event in events:
                if not live.events:
                    live.run_id, self._live[event.run_id] = event.run_id, live
                if event.run_id == live.run_id:  # a sub-agent is followed by its own id
                    live.add(event)
        except Exception as error:
            if not live.events:
                raise
            log.error("Run %s was interrupted by %s", live.run_id, describe(error))
        finally:
            live.over = True
            live.wake()
            if self._live.get(live.run_id) is live:
                del self._live[live.run_id]

    async def _submit(self, goal: Content, options: Any) -> AsyncIterator[Event]:
        async for event in self.agent.afollow(
            await submit_run(self.agent, goal, self._host, options)
        ):
            yield event

    def _start(self, goal: Content, options: Any) -> AsyncIterator[Event]:
        async def work(stream: EventStream) -> None:
            state = await start_run(self.agent, goal, self._host._replace(stream=stream), options)
            stream.put(result_of(self.agent, state).as_event())

        return one_by_one(EventStream().read(work))

    def _take_up(self, run_id: str, unasked: bool = False, **options: Any) -> AsyncIterator[Event]:
        occasion = occasion_of(run_id, options)._replace(unasked=unasked, hand_over=self.workers)  # type: ignore[arg-type]

        async def work(stream: EventStream) -> None:
            await continue_run(self.agent, run_id, self._host._replace(stream=stream), occasion)

        return one_by_one(EventStream().read(work))

    async def _sweep(self) -> None:
        """Go on with the runs that a restart interrupted."""
        stuck: set[str] = set()
        while self.sweeps:
            with contextlib.suppress(StoreError):
                running = await self.agent.aruns(agent=self.agent.name, outcome="running")
                for run_id in (record.id for record in reversed(running)):
                    has_room = len(self._tasks) < self.max_runs
                    if has_room and run_id not in self._live and run_id not in stuck:
                        await self._recover(run_id, stuck)
            await asyncio.sleep(SWEEP_SECONDS)

    async def _recover(self, run_id: str, stuck: set[str]) -> None:
        try:
            await self._launch(self._take_up(run_id, unasked=True))
        except (RunBusy, StoreError):
            pass  # a live process has it, or the next sweep will do
        except Exception as error:
            stuck.add(run_id)
            log.error("Run %s cannot go on. %s", run_id, describe(error))


def _placed(events: list[Event]) -> Batch:
    return [((event.seq, 0), event) for event in events]
