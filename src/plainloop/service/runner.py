"""The runs at work in this process. They belong to the service: a client only ever follows one."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from plainloop._util.redaction import describe
from plainloop.errors import RunBusy
from plainloop.events import Decided, Ended, Event, Started, Streamed
from plainloop.run import Effects
from plainloop.runs.config import Definition, Host
from plainloop.runs.load import follow_events
from plainloop.runs.shutdown import stop_between_effects
from plainloop.service.errors import Stopping
from plainloop.state import State

log = logging.getLogger("plainloop.service")

HEARTBEAT_SECONDS = 15

T = TypeVar("T")
Cursor = tuple[int, int]  # the seq of a stored event, and the number of text deltas since
Batch = list[tuple[Cursor, Event]]
Work = Callable[[Host], Awaitable[State | None]]
START: Cursor = (-1, 0)

_NOTHING_DONE = "The server is stopping, so nothing was done: try again in a moment."


class LiveRun:
    """What this process has seen of a run, with the text deltas that the journal lacks.

    It is the run's `Stream`. A new run has no id until its first event. If its goal answers another
    run's question, that run's events follow its own, as they do in `follow_events`.
    """

    def __init__(self, run_id: str, listed: dict[str, "LiveRun"]) -> None:
        self.run_id = run_id
        self.working_id = run_id  # of the run that goes on in its place, or else its own
        self.events: Batch = []
        self.has_decision = False  # a person's decision is on record
        self.is_over = False
        self.was_cancelled = False  # by a shutdown
        self.error: Exception | None = None
        self.done: State | None = None  # if the work has left the run done, with nothing open
        self._listed = listed
        self._has_begun = bool(run_id)
        self._changed = asyncio.Event()

    def put(self, event: Event) -> None:
        if not self._has_begun:
            self.run_id = self.run_id or event.run_id
            self.working_id = event.run_id
            self._has_begun = isinstance(event, Started) or event.run_id != self.run_id
        if not self.events:  # only now, since another might have turned out to hold the run
            self._list(is_holder=event.seq > 0)
        if isinstance(event, Decided) and event.verdict in ("approved", "denied", "settled"):
            self.has_decision = True
        if event.run_id == self.working_id:  # a sub-agent is followed by its own id
            self.events.append((_cursor_of(event, self.cursor), event))
        self._wake()

    async def drained(self) -> None:
        """Let other requests have a turn. The run does not wait for its followers."""
        await asyncio.sleep(0)

    @property
    def cursor(self) -> Cursor:
        return self.events[-1][0] if self.events else START

    def finish(self, task: "asyncio.Task[None]") -> None:
        self.is_over = True
        self.was_cancelled = task.cancelled()
        if self._listed.get(self.run_id) is self:
            del self._listed[self.run_id]
        self._wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds or the work is over."""
        while not (condition() or self.is_over):
            await self._changed.wait()

    async def events_from(self, index: int) -> Batch:
        """Wait for the events from this index on. There are none once the work is over."""
        await self.until(lambda: len(self.events) > index)
        return self.events[index:]

    def _list(self, *, is_holder: bool) -> None:
        """Let followers find it. A request that has only joined a run leaves the first in place."""
        if is_holder or self.run_id not in self._listed:
            self._listed[self.run_id] = self

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


class RunHandle(NamedTuple):
    """A run that the service has started or found for a caller, who therefore may see it."""

    id: str
    live: LiveRun | None = None  # kept here, so that a run that ends at once still has its deltas


class Runner:
    """Does work on runs in the background, and lets any number of clients follow it."""

    def __init__(self, agent: Definition) -> None:
        self._agent = agent
        self._effects = Effects()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._live: dict[str, LiveRun] = {}
        self._awaited: set[asyncio.Future[Batch | None]] = set()  # by the clients that follow

    @property
    def load(self) -> int:
        """Count the pieces of work under way."""
        return len(self._tasks)

    def is_working_on(self, run_id: str) -> bool:
        return run_id in self._live

    def launch(self, work: Work, run_id: str = "") -> LiveRun:
        """Begin work on a run; with no id, on a new one."""
        live = LiveRun(run_id, self._live)
        self.spawn(self._do(work, live)).add_done_callback(live.finish)
        return live

    async def begin(self, work: Work, run_id: str = "", *, decides: bool = False) -> LiveRun:
        """Launch work, and wait for its first event or its decision. Raise what fails before."""
        if self._effects.leaving:
            raise Stopping(_NOTHING_DONE)
        live = self.launch(work, run_id)

        def is_recorded() -> bool:
            return live.has_decision if decides else bool(live.events)

        await live.until(is_recorded)
        if live.error and not is_recorded():
            raise live.error
        if live.was_cancelled and not is_recorded():
            raise Stopping(_NOTHING_DONE)
        return live

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Make a task that a shutdown waits for."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Put each run back after its current effect, and let the followers go."""
        await stop_between_effects(self._effects, lambda: self._tasks)
        if self._awaited:  # the runs that have ended are heard out
            await asyncio.sleep(0.1)
        for awaited in self._awaited:
            awaited.cancel()

    def reopen(self) -> None:
        self._effects.leaving = False

    async def follow(self, run: RunHandle, after: Cursor = START) -> AsyncGenerator[Batch, None]:
        """Yield a run's events after the cursor, until it ends. An empty batch is a heartbeat."""
        batches = self._batches(run.id, self._live.get(run.id, run.live), after)
        while True:
            coming = asyncio.ensure_future(anext(batches, None))
            self._awaited.add(coming)
            try:
                while not (await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS))[0]:
                    yield []
            finally:
                self._awaited.discard(coming)
                coming.cancel()
            if coming.cancelled():
                raise Stopping("The server is stopping. The run goes on when it is back.")
            if (batch := coming.result()) is None:
                return
            if news := [(cursor, event) for cursor, event in batch if cursor > after]:
                after = news[-1][0]
                yield news

    async def wait(self, run: RunHandle) -> None:
        """Wait until the run has ended or paused."""
        live = self._live.get(run.id, run.live)
        if live and live.done:
            return
        async for _ in self.follow(run, live.cursor if live else START):
            pass

    async def _batches(
        self, run_id: str, live: LiveRun | None, after: Cursor
    ) -> AsyncGenerator[Batch, None]:
        """Yield what the journal has from before the live work, then that, and then the rest."""
        journal, start = self._agent.journal, after[0] + 1
        if live and live.events:
            first = live.events[0][1].seq
            if first > start:
                yield _with_cursors((await journal.read(run_id))[:first])
            sent = 0
            while batch := await live.events_from(sent):
                sent += len(batch)
                yield batch
            if isinstance(live.events[-1][1], Ended):
                return
            run_id, start = live.working_id, live.cursor[0] + 1
        cursor = (start - 1, 0)
        async for events in follow_events(journal, run_id, start):
            batch = _with_cursors(events, cursor)
            cursor = batch[-1][0] if batch else cursor
            yield batch

    async def _do(self, work: Work, live: LiveRun) -> None:
        try:
            state = await work(Host(self._effects, live, served=True))
            if state and state.ended and live.events and state.ended.seq == live.cursor[0] + 1:
                live.put(state.ended)
                if state.ended.outcome == "done" and not state.has_items():
                    live.done = state
        except Exception as error:
            live.error = error
            if live.events and not isinstance(error, RunBusy):
                log.error("Run %s was interrupted by %s", live.run_id, describe(error))


def _with_cursors(events: list[Event], cursor: Cursor = START) -> Batch:
    batch = []
    for event in events:
        cursor = _cursor_of(event, cursor)
        batch.append((cursor, event))
    return batch


def _cursor_of(event: Event, before: Cursor) -> Cursor:
    seq, deltas = before
    return (seq, deltas + 1) if isinstance(event, Streamed) else (event.seq, 0)
