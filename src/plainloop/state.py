"""A run's state: a pure fold of its events. Every transition starts in `apply`, with no I/O.

The state says what the loop must do next:

    `reply` is set          the model has answered; judge the answer
    `open_calls` has any    the model has called tools; each is run, refused or waits for a person
    neither                 ask the model

An intent with no outcome after it is what a crash leaves behind. For a request, `Resumed` then
charges its reservation. For a call, `in_flight` stays set, and if it writes a person is asked.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from plainloop._util.text import format_call, shorten
from plainloop.events import (
    Asked,
    CallFinished,
    CallRetrying,
    CallStarted,
    Compacted,
    Configured,
    Decided,
    Ended,
    Event,
    Goal,
    ModelChosen,
    Noted,
    Planned,
    Queued,
    Recalled,
    Remembered,
    Replied,
    Requested,
    RequestFailed,
    Resumed,
    Routed,
    Started,
)
from plainloop.messages import Call, Message, Usage, Value
from plainloop.prompt import Conversation
from plainloop.repeats import Repeats
from plainloop.writes import Writes

UNKNOWN = "The call was started, but its outcome is unknown: it may or may not have taken effect."
_AFTER_WAITING = {Started, Resumed}  # the time before these is not working time


class Spent(Value, frozen=True):
    steps: int = 0
    usage: Usage = Usage()
    cents: float = 0  # of the requests whose price is known
    unpriced: bool = False
    estimated: bool = False

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(
            self.steps + other.steps,
            self.usage + other.usage,
            self.cents + other.cents,
            self.unpriced or other.unpriced,
            self.estimated or other.estimated,
        )


_NOTHING = Spent()


class CallState(msgspec.Struct, eq=False):
    """How far one call has got."""

    call: Call
    asked: Asked | None = None  # the latest question about it
    decided: Decided | None = None  # and the answer to that question
    started: CallStarted | None = None
    in_flight: bool = False  # an attempt began, and its outcome is not on record
    maybe_applied: bool = False  # an earlier attempt may have taken effect
    corrected: bool = False  # a person has changed its arguments
    finished: CallFinished | None = None
    child: "State | None" = None  # a sub-agent's run, which has a journal of its own

    @property
    def waiting(self) -> Asked | None:
        return None if self.decided else self.asked

    @property
    def ran(self) -> bool:
        """A tool's own code ran to an end. For a sub-agent, its calls are what counts."""
        return not self.child and bool(self.finished and self.finished.status in ("ok", "failed"))

    @property
    def in_doubt(self) -> bool:
        if self.finished:
            return self.finished.maybe_applied
        reads = self.started is None or self.started.effect in ("read", "managed")
        return not reads and (self.in_flight or self.maybe_applied)

    @property
    def preface(self) -> str:
        """The model's own call stays in the conversation, so its result says what really ran."""
        if not self.corrected:
            return ""
        return (
            f"[A person changed the call to {format_call(self.call.name, self.call.arguments)}]\n"
        )

    def as_message(self) -> Message:
        call, result = self.call, self.finished
        if result is None:
            text = UNKNOWN if self.in_doubt else "The call has not run."
            return Message("tool", text, "result", (), call.id, ok=False)
        text = result.digest or result.text
        if result.max_tokens is not None:
            text = shorten(text, result.max_tokens, call.id)
        text = self.preface + text
        return Message("tool", text or "(empty)", "result", (), call.id, result.ok, result.media)


class State:
    """The loop reads `reply`, `open_calls` and `repeats`. Only `apply` changes them."""

    def __init__(self, started: Started, conversation: Conversation) -> None:
        self.id, self.started = started.run_id, started
        self.conversation = conversation
        self.budget = started.budget
        self.goal: Goal | None = None
        self.ended: Ended | None = None
        self.resumed: Resumed | None = None  # the latest
        self.seq = started.seq  # of the next event
        self.at = started.at
        self.seconds = 0.0  # of working time
        self.spent = Spent()

        # The model.
        self.request: Requested | None = None  # sent, and not yet answered
        self.reply: Replied | None = None  # the latest, if it made no calls and awaits judging
        self.answer = ""
        self.aside_reply: str | None = None  # the latest, until it is used
        self.failure: RequestFailed | None = None
        self.failures = 0  # failed requests in a row
        self.overflows = 0  # requests in a row that were refused as too long
        self.rejections = 0  # answers in a row that were sent back

        # Its calls.
        self.calls: dict[str, CallState] = {}  # every call of the run, in order
        self.turn_calls: list[CallState] = []  # those of the latest reply
        self.open_calls: dict[str, CallState] = {}  # those of them with no result yet
        self.questions: dict[str, CallState] = {}  # by the id of each Asked
        self.repeats = Repeats()
        self.writes = Writes(started.unsettled)
        self.delegated = _NOTHING  # by the sub-agents that have finished

        # Workers, memory, plans and flows.
        self.submitted = False  # workers do this run
        self.queued = False  # it waits for one
        self.unstarted = False  # none has begun it
        self.recalled = self.remembered = False
        self.plan: Planned | None = None
        self.routed: Routed | None = None
        self.node_results: dict[str, CallFinished] = {}  # the latest of each, oldest first
        self.visits: Counter[tuple[str, str]] = Counter()  # by node and stage

    def apply(self, event: Event) -> None:
        if event.at > self.at and type(event) not in _AFTER_WAITING:
            self.seconds += event.at - self.at
        self.seq, self.at = event.seq + 1, event.at
        match event:
            # The four events of a usual step.
            case Requested():
                self.request, self.failure = event, None
            case Replied():
                self._replied(event)
            case CallStarted():
                progress = self.calls[event.call_id]
                progress.maybe_applied |= progress.in_flight
                progress.started, progress.in_flight = event, True
            case CallFinished():
                self._call_finished(event)
            # Questions and setbacks.
            case CallRetrying():
                self.calls[event.call_id].in_flight = event.unknown
            case Asked():
                progress = self.questions[event.id] = self.calls[event.call_id]
                progress.asked, progress.decided = event, None
            case Decided():
                self._decided(event)
            case RequestFailed():
                self._request_failed(event)
            case Noted():
                self._noted(event)
            case Compacted():
                self.conversation.compact(event)
                self.aside_reply = self.failure = None
                if self.plan:
                    self.conversation.add(Message("user", f"Your plan:\n{self.plan}", "plan"))
            # Flows, plans and memory.
            case Routed():
                self._routed(event)
            case Planned():
                self.plan = event
            case Recalled():
                self.recalled = True
                self.conversation.remind([fact.text for fact in event.facts])
            case Remembered():
                self.remembered, self.aside_reply = True, None
            # Beginnings and ends.
            case Started():
                self._started(event)
            case Configured():
                self.conversation.configure(event.setup)
            case Goal():
                self.goal = event
                self.conversation.add(Message("user", event.text, "goal", media=event.media))
            case ModelChosen():
                self.conversation.choose(event.model)
            case Queued():
                self.submitted = self.queued = True
                self._close_request(billed=True)
                if event.started:
                    self.goal, self.unstarted = event.goal, True
            case Resumed():
                self._resumed(event)
            case Ended():
                self._ended(event)

    def _started(self, event: Started) -> None:
        self.started, conversation = event, self.conversation
        conversation.turn, conversation.position = event.turn, event.position
        conversation.untrusted |= event.untrusted
        if event.last_model:
            conversation.choose(event.last_model)
            conversation.window, conversation.scale = event.window, event.scale
        self.submitted = event.seq > 0  # a Queued came first
        for message in event.history:
            if message.role != "system":  # those are among the instructions
                conversation.add(message)
            if message.role == "tool":
                conversation.keep_result(message.call_id, message.text)

    def _replied(self, event: Replied) -> None:
        assert self.request
        request, self.request = self.request, None
        steps, cents = int(not request.aside), event.cost_cents
        self.spent += Spent(steps, event.usage, cents or 0, cents is None, event.estimated)
        self.failures = 0
        if event.withheld:
            return
        if request.aside:
            self.aside_reply = event.text
            return
        self.overflows = 0
        conversation = self.conversation
        if not event.estimated:
            conversation.calibrate(event.usage)
        if event.calls or event.text.strip():
            calls = tuple(map(conversation.as_sent, event.calls))
            message = Message("assistant", event.text, "model", calls, reasoning=event.reasoning)
            conversation.add(message)
        if event.calls:
            self._open(event.calls)
            self.rejections = 0
            return
        self.reply = event
        if event.text.strip():
            # Asked to go on with an answer that was cut off, a model may start it again instead.
            self.answer += event.text.removeprefix(self.answer)

    def _routed(self, event: Routed) -> None:
        self.routed = event
        self._open(event.calls)
        self.visits.update(event.stages)
        if not event.calls:  # the flow stops here, and whoever resumes it allows more visits
            self.visits.clear()
        if event.answer is not None:
            self.answer, self.reply = event.answer, Replied(event.answer)
            self.conversation.add(Message("assistant", event.answer, "model"))

    def _open(self, calls: Iterable[Call]) -> None:
        self.turn_calls = [CallState(call) for call in calls]
        self.open_calls = {progress.call.id: progress for progress in self.turn_calls}
        self.calls |= self.open_calls

    def _request_failed(self, event: RequestFailed) -> None:
        self._close_request(billed=event.billed)
        self.failure = event
        if event.kind == "overflow":
            self.overflows += 1
            windows = filter(None, (self.conversation.window, event.window))
            self.conversation.window = min(windows, default=None)
        else:
            self.failures += 1

    def _close_request(self, *, billed: bool) -> None:
        if self.request and billed:
            self.spent += reservation(self.request)
        self.request = None

    def _decided(self, event: Decided) -> None:
        progress = self.questions[event.id]
        progress.decided = event
        progress.maybe_applied |= progress.in_flight
        progress.in_flight = False
        if event.arguments is not None and event.arguments != progress.call.arguments:
            progress.call = progress.call.replace(arguments=event.arguments)
            progress.corrected = True

    def _call_finished(self, event: CallFinished) -> None:
        progress = self.open_calls.pop(event.call_id)
        progress.finished, progress.in_flight = event, False
        self.conversation.untrusted |= event.untrusted
        self.conversation.keep_result(event.call_id, event.digest or event.text, progress.preface)
        self.repeats.call_finished(progress.call, event)
        self.writes.call_finished(progress.started, event, self.spent.steps)
        if progress.child:
            self.adopt(progress, progress.child)
        if not self.open_calls:
            self._turn_finished()

    def _turn_finished(self) -> None:
        if not self.routed:
            for done in self.turn_calls:  # in the order of the calls, whichever finished first
                self.conversation.add(done.as_message())
            self.repeats.turn_finished()
            return
        # A flow has no model to show results to.
        for (node, stage), done in zip(self.routed.stages, self.turn_calls, strict=True):
            if done.finished and (stage == "do" or (stage == "fill" and not done.finished.ok)):
                self.node_results.pop(node, None)
                self.node_results[node] = done.finished

    def _noted(self, event: Noted) -> None:
        self.conversation.add(Message("user", event.text, "runtime"))
        self.reply = None
        if event.why in ("repeating", "answer_only"):
            self.repeats.warnings += 1
        else:
            self.rejections += 1
        if event.why in ("invalid", "refused", "unfinished"):
            self.answer = ""

    def _resumed(self, event: Resumed) -> None:
        self._close_request(billed=True)  # a crash cut it off
        if self.ended and self.ended.outcome == "escalated":
            self.failures = self.overflows = self.rejections = 0
            self.repeats.forgive()
        self.budget, self.ended, self.resumed, self.queued = event.budget, None, event, False

    def _ended(self, event: Ended) -> None:
        self._close_request(billed=True)
        self.ended = event
        if event.reason == "cancelled":  # so that a late approval cannot restart the run
            for progress in self.open_calls.values():
                if progress.waiting and progress.waiting.kind == "approval":
                    progress.asked = None

    # What others ask of a state.

    @property
    def is_final(self) -> bool:
        """Whether it can never go on. A run with no goal is one whose goal a guard stopped."""
        if not (ended := self.ended):
            return False
        return ended.outcome == "done" or ended.reason == "superseded" or not self.goal

    def total(self, *, reserved: bool = False) -> Spent:
        """What this run and its sub-agents have spent; if `reserved`, with requests under way."""
        total = self.spent if self.delegated is _NOTHING else self.spent + self.delegated
        if reserved and self.request:
            total += reservation(self.request).replace(steps=int(not self.request.aside))
        for progress in self.open_calls.values():
            if progress.child:
                total += progress.child.total(reserved=reserved)
        return total

    def walk(self, *, open_only: bool = False) -> Iterator[tuple[str, "State", CallState]]:
        """Each call here and in sub-agents, with the prefix of its questions' ids, and its run."""
        for progress in (self.open_calls if open_only else self.calls).values():
            yield "", self, progress
            if progress.child:
                for prefix, state, inner in progress.child.walk(open_only=open_only):
                    yield f"{progress.call.id}/{prefix}", state, inner

    def waits(self) -> bool:
        return any(progress.waiting for *_, progress in self.walk(open_only=True))

    def adopt(self, progress: CallState, child: "State") -> None:
        progress.child = child
        if progress.finished:
            self.delegated += child.total(reserved=True)


def reservation(request: Requested) -> Spent:
    usage, cents = Usage(request.max_input, request.max_output), request.max_cents
    return Spent(0, usage, cents or 0, unpriced=cents is None, estimated=True)


def folding(
    events: Iterable[Event], conversation: Conversation | None = None
) -> Iterator[tuple[Event, State]]:
    """Each event with the state after it. The runs of a thread follow one another."""
    conversation = conversation or Conversation()
    for event in events:
        if isinstance(event, Started):
            state = State(event, conversation)
        elif isinstance(event, Queued) and event.started:
            state = State(event.started, conversation)
        state.apply(event)
        yield event, state


def fold(events: Iterable[Event], conversation: Conversation | None = None) -> State:
    """The state of the last run among the events."""
    *_, (_, state) = folding(events, conversation)
    return state
