"""A run in progress: its state, its config, and the way from an event to the journal."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from plainloop import budget
from plainloop._util.aio import resolved
from plainloop._util.redaction import describe
from plainloop._util.text import one_line
from plainloop.budget import Reservations
from plainloop.effects import Effects
from plainloop.errors import ModelError, SetupError, Stop
from plainloop.events import (
    Asked,
    Decided,
    Ended,
    Event,
    ModelChosen,
    Question,
    Queued,
    Replied,
    Resumed,
    Routed,
    Started,
    TextDelta,
)
from plainloop.journal import Journal, RunRecord
from plainloop.messages import Call, Reply, Request
from plainloop.protocols import ChatModel
from plainloop.runs.stream import EventStream
from plainloop.state import CallState, State
from plainloop.tools.tool import Context
from plainloop.tools.toolset import Toolset

log = logging.getLogger("plainloop")

Guard = Callable[[Any, Context], Any]
OnEvent = Callable[[Event], Awaitable[object] | object]
Screened = TypeVar("Screened", bound=Event | Call)

_LISTED = {Started, Queued, Resumed, Ended}  # the events that change a run's line in the list


class RunConfig(NamedTuple):
    """What a run works with. A sub-agent's are its own, joined with its parent's."""

    journal: Journal
    context: Context
    toolset: Toolset
    model: ChatModel | None = None
    guards: tuple[Guard, ...] = ()
    watchers: tuple[OnEvent, ...] = ()
    approve_writes: bool = False
    effects: Effects = Effects()
    feed: EventStream | None = None
    parent: "Run | None" = None


class Run:
    def __init__(self, state: State, config: RunConfig) -> None:
        self.state, self.config = state, config
        self.context, self.toolset, self.model = config.context, config.toolset, config.model
        self.above: list[Run] = [config.parent, *config.parent.above] if config.parent else []
        self.reservations: Reservations = (
            config.parent.reservations if config.parent else Reservations()
        )
        self.asked_for = 0, set[str]()  # a step, and what the gate has worked out about it
        self._earlier_failures = 0  # those of `state.failures` that came before a fallback
        self._epoch = time.time() - time.monotonic()  # so that a change of clock costs no budget
        self._unsaved: list[Event] = []
        self._relist = False
        self._saving = asyncio.Lock()
        self._streamed = False

    @property
    def seconds(self) -> float:
        return self.state.seconds + max(self._epoch + time.monotonic() - self.state.at, 0)

    @property
    def top(self) -> "Run":
        """The run that the whole team works for."""
        return self.above[-1] if self.above else self

    @property
    def failures(self) -> int:
        """Failed requests in a row, on the model that is now in use."""
        return self.state.failures - self._earlier_failures

    def record(self, event: Event) -> None:
        """Apply an event to the state. It reaches the journal with the next commit."""
        state, now = self.state, self._epoch + time.monotonic()
        event = event.replace(run_id=state.id, seq=state.seq, at=now)
        state.apply(event)
        self._unsaved.append(event)
        self._relist |= type(event) in _LISTED

    async def commit(self, *, durable: bool = False) -> None:
        """Store what was recorded, and only then tell the watchers. No effect starts before."""
        await self._saving.acquire()  # `async with` would make two more coroutines a commit
        try:
            events = self._unsaved[:]
            if not events:
                return
            listing = self._listing() if self._relist else None
            await self.config.journal.append(events, listing, durable)
            del self._unsaved[: len(events)]
            self._relist = False
            if self.config.feed or self.config.watchers:
                for event in events:
                    await self._announce(event)
        finally:
            self._saving.release()

    def ask(self, progress: CallState, kind: Question, why: str) -> None:
        """Put a question about a call to a person, under an id that no earlier one had."""
        state, call_id, tool = (
            self.state,
            progress.call.id,
            self.toolset.tools.get(progress.call.name),
        )
        question_id = f"{call_id}@{state.seq}" if call_id in state.questions else call_id
        self.record(Asked(question_id, call_id, kind, why, tool.definition if tool else ""))

    async def raise_if_cancelled(self) -> None:
        """Before a write: a reader may yet walk away, or someone may have asked to cancel."""
        if self.config.feed or self.config.watchers:
            await self.commit()
        if self.config.feed:
            await self.config.feed.drained()
        if await self.config.journal.asked_to_cancel(self.top.state.id):
            raise Stop("It was cancelled.", "cancelled")

    async def choose_model(self) -> None:
        """Note the model and its prices, whenever they differ from those on record."""
        assert self.model
        try:
            info = await self.config.effects.prepare(self.model, self)
            budget.require_price(self.state.budget, info)
        except SetupError as error:
            raise Stop(str(error), "model_error") from error
        if info is not self.state.conversation.model and info != self.state.conversation.model:
            self.record(ModelChosen(info))

    def fall_back(self) -> bool:
        fallback: ChatModel | None = getattr(self.model, "fallback", None)
        if fallback:
            self.model, self._earlier_failures = fallback, self.state.failures
        return fallback is not None

    async def complete(self, request: Request, *, stream: bool) -> Reply:
        self._streamed = False
        # With a guard, text streams only once it has passed.
        live = stream and self.config.feed and not (self.config.guards or self.above)
        try:
            reply = await self.config.effects.complete(
                self, request, self._stream if live else None
            )
        except (ModelError, Stop):
            raise
        except Exception as error:
            raise ModelError(f"The model raised {describe(error)}", billed=True) from error
        self._earlier_failures = 0
        return reply

    def stream_whole(self, text: str) -> None:
        """Stream a reply's text, unless that was done as it came, or it is a sub-agent's."""
        if not (self._streamed or self.above):
            self._stream(text)

    def _stream(self, text: str) -> None:
        if text and self.config.feed:
            self._streamed = True
            self.config.feed.put(TextDelta(text, run_id=self.context.run_id))

    async def _announce(self, event: Event) -> None:
        if isinstance(event, (Replied, Routed)) and event.calls:
            event = event.replace(calls=tuple(map(Call.copy, event.calls)))
        elif isinstance(event, (Decided, Started)):
            event = copy.deepcopy(event)
        # A stream ends with an Ended that carries the result, and holds no other.
        if self.config.feed and not isinstance(event, Ended):
            self.config.feed.put(event)
        for on_event in self.config.watchers:
            try:
                await resolved(on_event(event))
            except (Exception, SystemExit):
                log.exception("on_event failed. The run goes on.")

    def _listing(self) -> RunRecord:
        state, started, ended = self.state, self.state.started, self.state.ended
        spent = state.total()
        return RunRecord(
            id=state.id,
            agent=started.agent,
            user=started.user,
            thread=started.thread,
            turn=started.turn,
            goal=one_line(state.goal.text, 200) if state.goal else "",
            outcome=ended.outcome if ended else "running",
            reason=ended.reason if ended else None,
            steps=spent.steps,
            tokens=spent.usage.total_tokens,
            cost_cents=None if spent.unpriced else spent.cents,
            seconds=state.seconds,
            started=started.at,
            updated=state.at,
            parent=started.parent,
            unstarted=state.unstarted,
        )


async def apply_guards(config: RunConfig, event: Screened) -> Screened:
    """What the guards make of an event. A guard that fails stops the run."""
    try:
        for guard in config.guards:
            if isinstance(event, Event):
                event = event.replace(run_id=config.context.run_id)
            passed = await resolved(guard(event, config.context))
            passed = event if passed is None else passed
            if type(passed) is not type(event):
                raise TypeError(f"it returned {type(passed).__name__} for a {type(event).__name__}")
            # Going through JSON proves that the journal can store it and read it back.
            event = msgspec.json.decode(msgspec.json.encode(passed), type=type(event))
    except Stop:
        raise
    except (Exception, SystemExit) as error:
        log.exception("The guard failed, so the run stops.")
        raise Stop(f"The guard failed with {describe(error)}") from error
    return event
