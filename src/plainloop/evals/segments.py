"""A recording, cut into the stretches in which the loop worked undisturbed.

Between two segments something came from outside: a decision, a delivery, a message, news of
another run, a crash or a provider's failure. A replay does not act these out again. It starts each
segment from the state that the recording has there, and runs today's loop to the segment's end.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from operator import itemgetter

import msgspec

from plainloop import events
from plainloop.errors import SetupError, StoreError
from plainloop.evals.recordings import Recording
from plainloop.events import Event
from plainloop.messages import ModelInfo, Request
from plainloop.prompt import Conversation, build_request
from plainloop.state import CallState, State, fold

OWN_STOPS = ("asked", "repeating", "context")  # the loop comes to these again by itself

_OPENINGS = (events.Started, events.Queued, events.Resumed)
# What is recorded for a run before its loop goes on.
_PRELUDE = (
    *_OPENINGS, events.Configured, events.Goal, events.Received, events.CaughtUp, events.Asked,
    events.Decided, events.CallFinished, events.Detached, events.Ended,
)  # fmt: skip


class Exchange(msgspec.Struct):
    """One attempt at a request."""

    request: Request
    intent: events.Requested
    model: ModelInfo
    reply: events.Replied | None = None  # None if it failed, or was cut off


class Tape:
    """What the world told one run in one segment."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.exchanges: deque[Exchange] = deque()
        # By the id of the call.
        self.active: set[str] = set()  # those that began or ended here
        self.started: set[str] = set()  # those of a tool's own code
        self.approvals: dict[str, events.Asked] = {}
        self.outcomes: dict[str, events.CallFinished | events.Asked] = {}

    def add(self, event: Event, state: State) -> None:
        self.events.append(event)
        if isinstance(event, events.CallStarted | events.CallFinished):
            self.active.add(event.call_id)
        match event:
            case events.Requested():
                request = build_request(state.conversation, event)
                self.exchanges.append(Exchange(request, event, state.conversation.model))
            case events.Replied():
                self.exchanges[-1].reply = event
            case events.CallStarted() if event.effect != "managed":
                self.started.add(event.call_id)
            case events.Asked(kind="approval"):
                self.approvals.setdefault(event.call_id, event)
            case events.CallFinished() | events.Asked():
                self.outcomes.setdefault(event.call_id, event)


class Segment:
    def __init__(self, start: State, recorded: dict[str, State], *, is_entry: bool) -> None:
        self.start = start  # the replay's own copy, with its sub-agents
        self.recorded = recorded  # each run as of the segment's end, until the next one is taken
        self.is_entry = is_entry  # whether the run started or was resumed here
        self.tapes: dict[str, Tape] = defaultdict(Tape)

    @property
    def is_cut_short(self) -> bool:
        """Tell whether something other than the loop's own rules ended it."""
        ended = self.recorded[self.start.id].ended
        return not ended or ended.reason not in (None, *OWN_STOPS)

    def ready(self) -> "Segment":
        """Let reads that had been allowed together go on, although an earlier one now waits."""
        if self.is_entry or not self.start.waits():
            return self
        for state in team_states(self.start):
            calls = sorted(state.open_calls.values(), key=lambda c: not self._is_active(state, c))
            state.open_calls = {each.call.id: each for each in calls}
        return self

    def _is_active(self, state: State, call: CallState) -> bool:
        members = team_states(call.child) if call.child else []
        has_events = any(self.tapes[member.id].events for member in members)
        return has_events or call.call.id in self.tapes[state.id].active


class Team:
    """A recording's runs, folded event by event in the order in which things happened."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.states: dict[str, State] = {}
        self._calls: dict[str, tuple[State, CallState]] = {}  # those of sub-agents, by their run

    @property
    def top(self) -> State:
        return self.states[self.recording.run]

    def timeline(self) -> list[Event]:
        own = self.recording.own_events
        if not own:
            raise self._damaged()
        if not self.recording.members:
            return list(map(_for_rehearsal, own))
        timed = map(_timed, [own, *self.recording.members.values()])  # type: ignore[arg-type]
        return [_for_rehearsal(event) for _, event in heapq.merge(*timed, key=itemgetter(0))]

    def apply(self, event: Event) -> State:
        """Fold the next event of the timeline, and return the state of its run."""
        try:
            state = self.states.get(event.run_id) or self._begin(event)
            assert state.seq == event.seq
            state.apply(event)
        except (AssertionError, LookupError, ValueError, StoreError) as error:
            raise self._damaged() from error
        if type(event) is events.CallStarted and event.child:
            self._calls[event.child] = state, state.calls[event.call_id]
        return state

    def snapshot(self, state: State | None = None) -> State:
        """Copy the top run as it stands, with its sub-agents."""
        state = state or self.top
        copied = state.copy()
        for call_id, call in state.calls.items():
            if call.child and not copied.calls[call_id].child:
                copied.adopt(copied.calls[call_id], self.snapshot(call.child))
        return copied

    def has_reported(self, run_id: str) -> bool:
        """Tell whether a sub-agent's part is over, so that only a person can still change it."""
        if run_id not in self._calls:
            return False
        parent, call = self._calls[run_id]
        return bool(call.finished) or self.has_reported(parent.id)

    def _begin(self, first: Event) -> State:
        state = self.states[first.run_id] = state_before(first, self.recording)
        if first.run_id != self.recording.run:
            parent, call = self._calls[first.run_id]
            parent.adopt(call, state)
        return state

    def _damaged(self) -> SetupError:
        return SetupError(f"Run {self.recording.run} lacks events: export it again.")


def state_before(first: Event, recording: Recording) -> State:
    """Make the state that a run's first event applies to, with the earlier turns of its thread."""
    started = first.started if isinstance(first, events.Queued) else first
    assert isinstance(started, events.Started)
    conversation = Conversation()
    if first.run_id == recording.run and (earlier := recording.earlier_events):
        fold(earlier, conversation)
    return State(started, conversation)


def team_states(top: State) -> list[State]:
    return [top, *(call.child for *_, call in top.walk() if call.child)]


def segments_of(recording: Recording) -> Iterator[Segment]:
    team = Team(recording)
    segment: Segment | None = None
    is_entry = has_news = False  # of the prelude so far
    for event in team.timeline():
        if segment and _comes_from_outside(team, event):
            yield segment.ready()
            segment = None
        if not segment:
            is_late = team.has_reported(event.run_id)
            is_news = has_news and isinstance(event, events.Noted) and event.why == "info"
            if is_late or is_news or isinstance(event, _PRELUDE) or not team.states:
                has_news |= is_late
                is_entry |= isinstance(event, _OPENINGS) and event.run_id == recording.run
                team.apply(event)
                continue
            segment = Segment(team.snapshot(), team.states, is_entry=is_entry)
            is_entry = has_news = False
        segment.tapes[event.run_id].add(event, team.apply(event))
        if isinstance(event, events.RequestFailed):
            yield segment.ready()
            segment = None
    if segment:
        yield segment.ready()


def _comes_from_outside(team: Team, event: Event) -> bool:
    if isinstance(event, events.CallFinished):  # a delivery, or the end of a sleep
        state = team.states.get(event.run_id)
        call = state.calls.get(event.call_id) if state else None
        return bool(call and call.waiting)
    is_outside = isinstance(event, events.Queued | events.Resumed | events.Received)
    return is_outside and event.run_id == team.recording.run


def _timed(run_events: list[Event]) -> Iterator[tuple[float, Event]]:
    """Give each event its place. A reply stays with its request, so that no segment parts them."""
    at = 0.0
    for event in run_events:
        if not isinstance(event, events.Replied | events.RequestFailed):
            at = max(at, event.at)
        yield at, event


def _for_rehearsal(event: Event) -> Event:
    if type(event) is events.Asked:  # an approval holds, however the tool has been edited since
        return event.replace(definition="")
    if type(event) is events.Ended:  # so that no cached state of the real run passes for this one
        return event.replace(at=event.at + 1e-6)
    return event
