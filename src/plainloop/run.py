"""A run in progress, and its two seams: extensions add to it, and effects stand for the world."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import msgspec

from plainloop import events, items
from plainloop._util.aio import FAILURES, pass_on_cancellation, resolved
from plainloop._util.redaction import describe
from plainloop._util.text import one_line
from plainloop.budget import Reservations
from plainloop.errors import SetupError, Stop
from plainloop.events import Event, Requested
from plainloop.guards import Guard, guard_calls
from plainloop.messages import Call, ModelInfo, Reply, Request, ToolSpec, with_distinct_ids
from plainloop.protocols import (
    Changes,
    ChatModel,
    Journal,
    Mail,
    OnText,
    ReplyRecord,
    RunRecord,
    Stream,
)
from plainloop.state import CallState, State
from plainloop.tools.context import Context
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

log = logging.getLogger("plainloop")

T = TypeVar("T")
Folded = TypeVar("Folded")
AnEvent = TypeVar("AnEvent", bound=Event)
OnEvent = Callable[[Event], Awaitable[object] | object]

_APPLIED_AS_GIVEN = set(get_args(events.StoredEvent)) - {events.Chosen}
_LISTED = {events.Started, events.Queued, events.Resumed, events.Ended}  # they change a RunRecord


class Extension(Generic[Folded]):
    """A feature that attaches to the loop: `Agent(extensions=[...])`. Override what you need.

    One instance serves many runs, so it keeps nothing about a run on itself. It records events of
    its own with `run.record`, and reads its fold of them with `run.folded(self)`. After a crash
    any hook may be called again, with all that was stored.
    """

    instructions: Mapping[str, str] = {}  # for the system prompt, by the name of their source
    tools: Sequence[Tool] = ()
    events: Sequence[type[Event]] = ()  # its own kinds of event
    inherited = False  # whether sub-agents, and agents that are handed the conversation, get it

    def initial(self) -> Folded:
        """Return the fold of no events."""
        return None  # type: ignore[return-value]

    def fold(self, folded: Folded, event: Event) -> Folded:
        """Take one more event of the run into account, with no I/O."""
        return folded

    async def check_start(self, user: str | None) -> None:
        """Raise SetupError to refuse a run before anything of it is recorded."""

    async def before(self, run: "Run") -> None:
        """Get ready: at the start, on each resume, and when its agent is handed the run."""

    async def take_turn(self, run: "Run") -> bool:
        """Act before the model's turn. To take that turn, use `run.choose` and return True."""
        return False

    async def reserve(self, run: "Run", request: Requested) -> Requested:
        """Hold a ceiling of your own: return the request, perhaps cut, or raise Stop."""
        return request

    def on_request(self, run: "Run") -> None:
        """Learn that a turn's request is leaving. Work can begin beside it: `run.start_task`."""

    async def settle(self, run: "Run", request: Requested, cents: float) -> None:
        """Learn the most that the request can have cost, once it is over in any way."""

    def check_call(self, run: "Run", call: Call, tool: Tool) -> str | None:
        """Return words for the model to refuse a call."""
        return None

    def check_answer(self, run: "Run") -> str | None:
        """Return words for the model to send its answer back."""
        return None

    async def after(self, run: "Run") -> None:
        """Act once there is an answer. A failure here never costs the user that answer."""


class ValidatedCall(NamedTuple):
    """A call whose arguments fit its tool."""

    state: CallState
    tool: Tool
    arguments: dict[str, Any]  # as the function takes them
    # Of a write.
    signature: str = ""
    idempotency_key: str = ""  # if it is not the one that the call's id gives
    resolves: tuple[str, ...] = ()  # this run's calls in doubt that its success settles

    @property
    def call(self) -> Call:
        return self.state.call

    def result(self, text: str, status: events.Status = "ok", **more: Any) -> events.CallFinished:
        return events.CallFinished(self.call.id, self.tool.name, text, status, **more)


class Effects:
    """The places where a run touches the world. Replay and evaluation put their own in."""

    leaving = False  # set by a process that shuts down: its runs stop between effects
    is_rehearsal = False  # set by replay and evaluation, whose runs must leave no trace

    def adapt(self, config: "RunConfig") -> "RunConfig":
        """Have the last word on the config of a run, a sub-agent or a hand-off."""
        return config

    def prepare(self, model: ChatModel, run: "Run | None") -> Awaitable[ModelInfo]:
        """Get a model ready. `run` is None for the check of the set-up, before a run begins."""
        return model.prepare()

    def complete(self, run: "Run", request: Request, on_text: OnText | None) -> Awaitable[Reply]:
        assert run.model
        return run.model.complete(request, on_text)

    def sleep(self, seconds: float) -> Awaitable[None]:
        """Wait before a request is tried again."""
        return asyncio.sleep(seconds)

    def review(
        self, run: "Run", call: ValidatedCall, look: Callable[["Run", ValidatedCall], Awaitable[T]]
    ) -> Awaitable[T]:
        """Look in the store for the earlier writes that bear on this one."""
        return look(run, call)

    def manage(
        self, run: "Run", call: ValidatedCall, do: Callable[[], Awaitable[None]]
    ) -> Awaitable[None]:
        """Make a call that acts on the run itself, such as one of a sub-agent."""
        return do()

    def invoke(
        self, run: "Run", call: ValidatedCall, context: Callable[[], Context]
    ) -> Awaitable[Any]:
        return call.tool.invoke(call.arguments, context)

    def observe(
        self, run: "Run", kind: type[AnEvent], look: Callable[[], Awaitable[AnEvent]]
    ) -> Awaitable[AnEvent]:
        return look()

    async def change(
        self, run: "Run", kind: type[AnEvent], act: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent | None:
        return None if self.is_rehearsal else await act()


class RunConfig(NamedTuple):
    """What a run works with. A sub-agent's is its own, joined with its parent's."""

    journal: Journal
    context: Context
    toolset: Toolset
    model: ChatModel | None = None
    extensions: tuple[Extension[Any], ...] = ()
    guards: tuple[Guard, ...] = ()
    first_guards: int = 0  # how many, at the end, are of the agent that the user writes to
    watchers: tuple[OnEvent, ...] = ()
    notifies: bool = False  # whether open items and escalations go to the outbox
    approve_writes: bool = False
    effects: Effects = Effects()
    stream: Stream | None = None
    parent: "Run | None" = None
    prefix: str = ""  # of the ids of its items, as the top run's callers know them
    former_tools: Mapping[str, Tool] = {}  # of the agents that may have had its conversation

    @property
    def later_guards(self) -> tuple[Guard, ...]:
        """List the guards of the agents that were handed the conversation or a task."""
        return self.guards[: len(self.guards) - self.first_guards]


class Team:
    """What a run shares with all of its sub-agents."""

    def __init__(self) -> None:
        self.reservations = Reservations()
        self.reading_mail = asyncio.Lock()
        self.writing: Tool | None = None  # neither a deadline nor a shutdown cuts its call off


class Run:
    """A state, and the way from a new event to the journal."""

    def __init__(self, state: State, config: RunConfig) -> None:
        self.state = state
        self.above: list[Run] = [config.parent, *config.parent.above] if config.parent else []
        self.team: Team = config.parent.team if config.parent else Team()
        self.configure(config)
        self.taken: list[int] = []  # the mail that the next commit marks as taken
        self.replies: list[ReplyRecord] = []  # and the replies that it indexes
        self.tasks: dict[str, asyncio.Task[None]] = {}  # see start_task
        self._saved = state.seq
        self._sync_until = 0  # the events before this one must outlast a power cut
        self._unannounced: list[Event] = []
        self._saving = asyncio.Lock()
        # By the extension's id: the next seq, the fold, and itself, so that its id is not reused.
        self._folds: dict[int, tuple[int, Any, object]] = {}
        # So that a change of clock costs no budget, and a team's events have one order.
        self._epoch: float = self.top._epoch if self.above else time.time() - time.monotonic()

    def configure(self, config: RunConfig) -> None:
        self.config = config
        self.context = config.context
        self.toolset = config.toolset
        self.model = config.model  # a fallback may take its place
        self.earlier_failures = 0  # those of the state's that do not count against its retries

    @property
    def top(self) -> "Run":
        """Return the run that the whole team works for."""
        return self.above[-1] if self.above else self

    @property
    def ticket_prefix(self) -> str:
        """Return how the tickets of requests begin, since the run last started or resumed."""
        return f"{self.state.resumed.seq if self.state.resumed else 0}-"

    @property
    def seconds(self) -> float:
        return self.state.seconds + max(self._epoch + time.monotonic() - self.state.at, 0)

    def record(self, event: Event) -> None:
        """Apply an event to the state. It reaches the journal with the next commit."""
        state = self.state
        event = event.replace(run_id=state.id, seq=state.seq, at=self._epoch + time.monotonic())
        if type(event) in _APPLIED_AS_GIVEN:
            state.apply(event)
        elif type(event) is events.Chosen:
            event = event.replace(calls=self._with_ids(event.calls))
            state.apply(event)
        else:
            state.apply(as_opaque(event))
        self._unannounced.append(event)

    async def commit(self, *, durable: bool = False) -> None:
        """Store what was recorded, and only then tell the watchers. No effect starts before."""
        if durable:  # also if a task beside the loop is the first to store these events
            self._sync_until = len(self.state.events)
        async with self._saving:
            unsaved = self.state.events[self._saved :]
            if not unsaved:
                return
            durable = self._saved < self._sync_until
            listed = not _LISTED.isdisjoint(map(type, unsaved))
            record = self._run_record() if listed else None
            only_reads = not (listed or self.state.has_written or self.state.items or self.taken)
            changes = None if only_reads else self._changes(unsaved)
            await self.config.journal.append(unsaved, record, durable, changes)
            if changes:
                del self.taken[: len(changes.taken)]
                del self.replies[: len(changes.replies)]
            self._saved += len(unsaved)
            announced = self._unannounced[: len(unsaved)]
            del self._unannounced[: len(unsaved)]
            if self.config.stream or self.config.watchers:
                for event in announced:
                    await self._announce(event)

    async def choose(self, *calls: Call) -> None:
        """Make calls in the model's place. They pass the guards and the gate."""
        numbered = self._with_ids(calls)
        passed, refusals = await guard_calls(self.config.guards, numbered, self.context)
        self.record(events.Chosen(calls=passed, refusals=refusals))

    def context_of(self, call: CallState) -> Context:
        """Return the context for a call's tool and rule, to which a script is no run of its own."""
        if not call.is_scripted:
            return self.context
        author = next(run for run in self.above if not _is_script(run.state))
        return msgspec.structs.replace(self.context, run_id=author.state.id)

    def tool_of(self, call: CallState) -> Tool | None:
        """Find a call's tool. A doubt may be run again after its agent has handed the run over."""
        tool = self.toolset.tools.get(call.call.name)
        return tool or (self.config.former_tools.get(call.call.name) if call.started else None)

    def ask(self, call: CallState, kind: events.ItemKind, why: str, **details: Any) -> None:
        """Open an item about a call."""
        item_id = items.next_item_id(self.state, call, doubt=kind == "in_doubt")
        tool = self.tool_of(call)
        top = self.top.state
        if tool and all((s.label or s.name) != tool.name for s in self.toolset.setup.tools):
            details["spec"] = ToolSpec(tool.name, tool.description, tool.schema)
        asked = events.Asked(
            id=item_id,
            call_id=call.call.id,
            kind=kind,
            why=why,
            definition=tool.definition if tool else "",
            name=call.call.name,
            arguments=call.call.arguments,
            user=top.started.user,
            thread=top.started.thread,
            top_run_id=top.id,
            pending_id=self.config.prefix + item_id,
            **details,
        )
        self.record(asked)

    async def check_mail(self) -> list[Mail]:
        """List the messages and deliveries for the team, or raise Stop if it is cancelled."""
        mail = await self.config.journal.mail(self.top.state.id)
        if any(each.kind == "cancel" for each in mail):
            raise Stop("It was cancelled.", "cancelled")
        return mail

    def folded(self, extension: Extension[Folded]) -> Folded:
        """Return an extension's fold of the run's events so far."""
        seq, folded, _ = self._folds.get(id(extension)) or (0, extension.initial(), None)
        for event in self.state.events[seq:]:
            folded = extension.fold(folded, restore(event, extension.events))
        self._folds[id(extension)] = self.state.seq, folded, extension
        return folded

    async def observe(self, kind: type[AnEvent], look: Callable[[], Awaitable[AnEvent]]) -> AnEvent:
        """Look at the world, and record what was seen. A replay gives the recorded event."""
        await self.commit()
        event = await self.config.effects.observe(self, kind, look)
        self.record(event)
        return event

    async def change(
        self, kind: type[AnEvent], act: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent | None:
        """Change the world, and record what was done. A replay or an evaluation skips it.

        A crash before the next commit loses the event, so `act` must be safe to do twice.
        """
        await self.commit()
        event = await self.config.effects.change(self, kind, act)
        if event is not None:
            self.record(event)
        return event

    def start_task(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Do work beside the loop, as `tasks[name]`. It is cancelled when the run ends or waits."""
        if name in self.tasks:
            work.close()
            raise SetupError(f"The run already has a task named {name!r}: choose another name.")
        self.tasks[name] = asyncio.create_task(work)

    async def cancel_tasks(self) -> None:
        async with self._saving:  # so that none is cut off in the middle of a commit
            for task in self.tasks.values():
                task.cancel()
        for outcome in await asyncio.gather(*self.tasks.values(), return_exceptions=True):
            if isinstance(outcome, Exception):
                log.warning("A task of run %s failed with %s", self.state.id, describe(outcome))
        self.tasks = {}

    def _with_ids(self, calls: tuple[Call, ...]) -> tuple[Call, ...]:
        """Number an extension's calls as a model's are, unless each has an id new to the run."""
        new_ids = {call.id for call in calls if call.id and call.id not in self.state.calls}
        if len(new_ids) == len(calls):
            return calls
        return with_distinct_ids(list(calls), self.state.conversation.results)

    def _changes(self, unsaved: list[Event]) -> Changes | None:
        """Derive what these events change in the store's indexes and in the mailbox."""
        state, top = self.state, self.top.state
        calls: dict[str, CallState] = {}
        outbox = []
        for event in unsaved:
            match event:
                case events.CallStarted() | events.CallFinished() | events.CallRetrying():
                    calls[event.call_id] = state.calls[event.call_id]
                case events.Asked() | events.Decided():
                    calls[state.items[event.id].call.id] = state.items[event.id]
                case events.Ended(reason="cancelled"):
                    calls |= state.open_calls
                case events.Queued(until=float(due)):
                    outbox.append(Mail(state.id, "start", "", due))
            if self.config.notifies and self._needs_a_person(event):
                outbox.append(Mail(top.id, "notification", f"{state.id} {event.seq}", event.at))
        indexed = [
            items.call_record(top, self.config.prefix, state, call)
            for call in calls.values()
            if call.write or call.call.id in state.items
        ]
        if not (indexed or outbox or self.taken or self.replies):
            return None
        return Changes(calls=indexed, replies=self.replies[:], posted=outbox, taken=self.taken[:])

    def _needs_a_person(self, event: Event) -> bool:
        if isinstance(event, events.Ended):
            return not self.above and event.reason not in (None, "cancelled", "superseded")
        return isinstance(event, events.Asked)

    def _run_record(self) -> RunRecord:
        state, started, ended = self.state, self.state.started, self.state.ended
        spent = state.total()
        is_linked = started.thread is not None or started.conversation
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
            origin=started.origin,
            key_hash=started.key_hash,
            conversation=state.conversation_id if is_linked else None,
            metadata=started.metadata,
        )

    async def _announce(self, event: Event) -> None:
        # Copies, so that whatever a watcher does to the arguments cannot change what runs.
        if isinstance(event, events.Replied | events.Chosen) and event.calls:
            event = event.replace(calls=tuple(map(Call.copy, event.calls)))
        elif isinstance(event, events.Asked | events.Decided | events.Started):
            event = copy.deepcopy(event)
        # A stream ends with an Ended that carries the result, and holds no other.
        if self.config.stream and not isinstance(event, events.Ended):
            self.config.stream.put(event)
        for on_event in self.config.watchers:
            try:
                await resolved(on_event(event))
            except FAILURES as error:
                pass_on_cancellation(error)
                log.exception("on_event failed. The run goes on.")


def _is_script(state: State) -> bool:
    return any(call.is_scripted for call in state.calls.values())


def as_opaque(event: Event) -> events.Opaque:
    """Wrap an extension's own event, so that a reader without the extension can still hold it."""
    if isinstance(event, events.StoredEvent):  # it would lose its effect on the run
        raise SetupError(f"{type(event).__name__} must derive from Event, and from no other event.")
    bare = event.replace(run_id="", seq=0, at=0)
    try:
        data = msgspec.json.decode(msgspec.json.encode(bare))
    except TypeError as error:
        raise SetupError(f"An event may hold only what JSON can ({error}).") from None
    name = data.pop("type")
    return events.Opaque(name, data, str(bare), run_id=event.run_id, seq=event.seq, at=event.at)


def restore(event: Event, kinds: Sequence[type[Event]], *, strict: bool = True) -> Event:
    """Unwrap an opaque event of one of these kinds. Unless `strict`, a misfit stays opaque."""
    if not isinstance(event, events.Opaque):
        return event
    for kind in kinds:
        if kind.__struct_config__.tag == event.name:
            place = {"run_id": event.run_id, "seq": event.seq, "at": event.at}
            try:
                return msgspec.json.decode(msgspec.json.encode(event.data | place), type=kind)
            except msgspec.ValidationError as error:
                if not strict:
                    break
                raise SetupError(
                    f"A stored {event.name} does not fit its class ({error}): record only values "
                    "of the types that it declares, and give a new field a default."
                ) from None
    return event
