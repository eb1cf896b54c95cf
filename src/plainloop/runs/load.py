"""From the journal to a run's state: loading it, holding it, and following it as it grows."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator

from plainloop.errors import RunBusy, UnknownRun
from plainloop.events import Ended, Event, Started, TextDelta
from plainloop.prompt import Conversation
from plainloop.protocols import Journal, RunRecord
from plainloop.runs import cache
from plainloop.runs.live_text import TextReader
from plainloop.state import State, fold

CLAIM_GRACE_SECONDS = 0.1  # for a stream that was just abandoned to let go
OVERLAP = 12  # events that are read again, to reach back to the start of the last commit

_followers = weakref.WeakSet[TextReader]()  # in this process


async def read_events(journal: Journal, run_id: str) -> list[Event]:
    if not (isinstance(run_id, str) and (events := await journal.read(run_id))):
        raise unknown_run(run_id)
    return events


async def read_with_thread(journal: Journal, run_id: str) -> list[Event]:
    """Read a run's events, after those of the earlier runs that its conversation still holds."""
    started = _start_among(events := await read_events(journal, run_id))
    return await journal.read_earlier(started) + events if started else events


async def load_state(journal: Journal, run_id: str, *, to_go_on: bool = False) -> State:
    """Load a run's state with its sub-agents'. Only one loaded `to_go_on` may be changed."""
    kept = cache.get(run_id) if isinstance(run_id, str) else None
    if not (state := await _brought_up_to_date(journal, kept, take_cache=to_go_on)):
        started = _start_among(events := await read_events(journal, run_id))
        state = fold(events, await conversation_before(journal, started) if started else None)
    for call in state.calls.values():
        if call.started and call.started.child and not call.child:
            with contextlib.suppress(UnknownRun):  # a crash came before its first event
                child = await load_state(journal, call.started.child, to_go_on=to_go_on)
                state.adopt(call, child)
    if not to_go_on:
        cache.keep(state)
    return state


async def conversation_before(journal: Journal, started: Started) -> Conversation:
    """Rebuild what the earlier runs of its thread leave to a run."""
    kept = cache.turn_before(started)
    same_start = kept and kept.started.since == started.since
    if state := await _brought_up_to_date(journal, kept if same_start else None):
        return left_to_thread(state)
    conversation = Conversation()
    if earlier := await journal.read_earlier(started):
        fold(earlier, conversation)
    return conversation


def left_to_thread(state: State) -> Conversation:
    """Return the conversation that the next turn goes on with. The state must be one's own."""
    shared = state.conversation.left_to_thread
    return shared.copy() if shared else state.conversation


def _start_among(events: list[Event]) -> Started | None:
    """Find the run's start, if it draws on earlier runs."""
    started = next((event for event in events if isinstance(event, Started)), None)
    return started if started and started.turn > started.since else None


async def _brought_up_to_date(
    journal: Journal, kept: State | None, *, take_cache: bool = False
) -> State | None:
    """Copy a cached state and update it, if this journal has all that went into it."""
    if not kept or kept.unstarted:
        return None
    events, started = await journal.read(kept.id, max(kept.seq - OVERLAP, 0)), kept.started
    if kept.ended not in events:
        return None
    earlier = started.turn - started.since
    if earlier and await journal.count_earlier(started) != earlier:
        return None
    state = kept.copy()
    if take_cache:
        state.conversation.cache, kept.conversation.cache = kept.conversation.cache, {}
    for event in events:
        if event.seq >= kept.seq:
            state.apply(event)
    return state


def unknown_run(run_id: object) -> UnknownRun:
    return UnknownRun(f"There is no run {run_id!r} in this store: `plainloop runs` lists them.")


@contextlib.asynccontextmanager
async def claimed(
    journal: Journal, run_id: str, wait: float = CLAIM_GRACE_SECONDS
) -> AsyncIterator[State]:
    """Hold a run, and give its state as of then."""
    give_up, pause = time.monotonic() + wait, 0.002
    while not await journal.claim(run_id):
        if not await journal.runs(id=run_id):
            raise unknown_run(run_id)
        if time.monotonic() >= give_up:
            raise RunBusy(f"Run {run_id} is in progress: wait for its result, or cancel it.")
        await asyncio.sleep(pause := min(pause * 2, 0.05))
    try:
        yield await load_state(journal, run_id, to_go_on=True)
    finally:
        await journal.release(run_id)


async def follow_events(
    journal: Journal, run_id: str, start: int = 0
) -> AsyncIterator[list[Event]]:
    """Yield a run's events from `seq == start`, as any process adds them, until it has ended.

    A reply that comes meanwhile is preceded by its text, as `TextDelta`s.
    """
    events = await journal.read(run_id, start) if start > 0 else []
    if not events or events[0].seq != start:  # it is inside a commit, or past the end
        events = await read_events(journal, run_id)
    last = events[-1]
    news = [event for event in events if event.seq >= start]
    text = TextReader(journal, news or [last])
    while not isinstance(last, Ended):
        yield news
        news = await _wait_for_news(journal, last, text)
        if not isinstance(news[-1], TextDelta):
            last = news[-1]
    if not last.forwarded_to:
        yield news
        return
    yield news[:-1]
    async for events in follow_events(journal, *last.forwarded_to):
        yield events


async def _wait_for_news(journal: Journal, last: Event, text: TextReader) -> list[Event]:
    """Poll for events or text. The more followers and the longer the silence, the less often."""
    began = checked = time.monotonic()
    _followers.add(text)
    while True:
        silence = time.monotonic() - began
        await asyncio.sleep(min(max(0.008, silence / 100, len(_followers) / 500), 0.2))
        if events := await journal.read(last.run_id, last.seq + 1):
            return text.completed(events)
        if deltas := await text.read():
            return deltas
        if time.monotonic() - checked > 0.5:
            await find_run(journal, last.run_id)  # it may have been deleted
            checked = time.monotonic()


async def load_outcome(journal: Journal, run_id: str) -> State:
    """Load a run; or, if its goal answered another's question, the run that went on with it."""
    state = await load_state(journal, run_id)
    if state.ended and state.ended.forwarded_to:
        return await load_state(journal, state.ended.forwarded_to[0])
    return state


async def find_run(journal: Journal, run_id: str, user: str | None = None) -> RunRecord:
    if not (isinstance(run_id, str) and (found := await journal.runs(id=run_id, user=user))):
        raise unknown_run(run_id)
    return found[0]
