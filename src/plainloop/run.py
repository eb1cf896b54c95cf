"""A run in progress: its state, its parts, and the way from an event to the journal."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from plainloop import budget
from plainloop.errors import ModelError, SetupError, Stop
from plainloop.events import Ended, Event, ModelChosen, Resumed, Started, TextDelta
from plainloop.feed import Feed
from plainloop.journal import Journal, RunRecord
from plainloop.kit import Kit
from plainloop.messages import Call
from plainloop.protocol import ChatModel, Reply, Request
from plainloop.redaction import describe
from plainloop.state import State
from plainloop.text import one_line
from plainloop.threads import resolved
from plainloop.tools.tool import Context

log = logging.getLogger("plainloop")

Guard = Callable[[Any, Context], Any]
OnEvent = Callable[[Event], Awaitable[object] | object]
Screened = TypeVar("Screened", bound=Event | Call)

_LISTED = {Started, Resumed, Ended}  # the events that change a run's line in the list


class Run:
    def __init__(
        self,
        state: State,
        journal: Journal,
        kit: Kit,
        model: ChatModel | None,
        context: Context,
        guard: Guard | None = None,
        on_event: OnEvent | None = None,
        feed: Feed | None = None,
    ) -> None:
        self.state = state
        self.journal = journal
        self.kit = kit
        self.model = model
        self.context = context
        self.guard = guard
        self.on_event = on_event
        self.feed = feed
        self.failures_before_fallback = 0
        self._epoch = time.time() - time.monotonic()  # so that a change of clock costs no budget
        self._unsaved: list[Event] = []
        self._relist = False
        self._saving = asyncio.Lock()
        self._streamed = False

    @property
    def seconds(self) -> float:
        return self.state.seconds + max(self._epoch + time.monotonic() - self.state.at, 0)

    def record(self, event: Event) -> None:
        """Apply an event to the state. It reaches the journal with the next commit."""
        state, now = self.state, self._epoch + time.monotonic()
        event = msgspec.structs.replace(event, run_id=state.id, seq=state.seq, at=now)
        state.apply(event)
        self._unsaved.append(event)
        self._relist |= type(event) in _LISTED

    async def commit(self, *, durable: bool = False) -> None:
        """Store what was recorded, and only then tell the watchers. No effect starts before."""
        async with self._saving:
            events = self._unsaved[:]
            if not events:
                return
            await self.journal.append(events, self._listing() if self._relist else None, durable)
            del self._unsaved[: len(events)]
            self._relist = False
            for event in events if self.feed or self.on_event else ():
                await self._announce(event)

    async def screen(self, event: Screened) -> Screened:
        """What the guard makes of an event. A guard that fails stops the run."""
        return await screen(self.guard, event, self.context)

    async def choose_model(self) -> None:
        """Note the model and its prices, whenever they differ from those on record."""
        assert self.model
        try:
            info = await self.model.prepare()
            budget.require_price(self.state.budget, info)
        except SetupError as error:
            raise Stop(str(error), "model_error") from error
        if info is not self.state.conversation.model and info != self.state.conversation.model:
            self.record(ModelChosen(info))

    def fall_back(self) -> bool:
        fallback: ChatModel | None = getattr(self.model, "fallback", None)
        if fallback:
            self.model, self.failures_before_fallback = fallback, self.state.failures
        return fallback is not None

    async def complete(self, request: Request, *, stream: bool) -> Reply:
        assert self.model
        self._streamed = False
        # With a guard, text streams only once it has passed.
        on_text = self._stream if stream and self.feed and not self.guard else None
        try:
            return await self.model.complete(request, on_text)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"The model raised {describe(error)}", billed=True) from error

    def stream_whole(self, text: str) -> None:
        """Stream a reply's text, unless that was done as it came."""
        if self.feed and not self._streamed:
            self._stream(text)

    def _stream(self, text: str) -> None:
        if text and self.feed:
            self._streamed = True
            self.feed.put(TextDelta(text, run_id=self.context.run_id))

    async def _announce(self, event: Event) -> None:
        if self.feed and not isinstance(event, Ended):  # a stream ends with one that has the result
            self.feed.put(event)
        if self.on_event:
            try:
                await resolved(self.on_event(event))
            except Exception:
                log.exception("on_event failed. The run goes on.")

    def _listing(self) -> RunRecord:
        state, started, ended = self.state, self.state.started, self.state.ended
        return RunRecord(
            id=state.id,
            agent=started.agent,
            user=started.user,
            thread=started.thread,
            turn=started.turn,
            goal=one_line(state.goal.text, 200) if state.goal else "",
            outcome=ended.outcome if ended else "running",
            reason=ended.reason if ended else None,
            steps=state.spent.steps,
            tokens=state.spent.usage.total_tokens,
            cost_cents=None if state.spent.unpriced else state.spent.cents,
            seconds=state.seconds,
            started=started.at,
            updated=state.at,
        )


async def screen(guard: Guard | None, event: Screened, context: Context) -> Screened:
    if guard is None:
        return event
    try:
        if isinstance(event, Event):
            event = msgspec.structs.replace(event, run_id=context.run_id)
        passed = await resolved(guard(event, context))
        # Going through JSON proves that the journal can store a replacement and read it back.
        checked = event if passed is None else passed
        if type(checked) is not type(event):
            raise TypeError(f"it returned {type(checked).__name__} for a {type(event).__name__}")
        return msgspec.json.decode(msgspec.json.encode(checked), type=type(event))
    except Stop:
        raise
    except Exception as error:
        log.exception("The guard failed, so the run stops.")
        raise Stop(f"The guard failed with {describe(error)}") from error
