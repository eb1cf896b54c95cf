"""The seams to the outside: a model, a memory, a journal, and the reader of a stream."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Literal, Protocol, TypedDict, TypeVar, Unpack, runtime_checkable

from plainloop._util.text import format_call
from plainloop.errors import Reason
from plainloop.events import Approver, Event, ItemKind, Outcome, Requested, Started
from plainloop.messages import Json, ModelInfo, Reply, Request, Usage, Value

T = TypeVar("T")
OnText = Callable[[str], None]


@runtime_checkable
class ChatModel(Protocol):
    """A model. It may also have `fallback` (another model), `pacer` and `async def aclose()`."""

    async def prepare(self) -> ModelInfo:
        """Get ready, or raise SetupError. Called before every request, so keep it cheap."""

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        """Make one attempt, or raise ModelError. If `on_text` is given, stream text to it."""


class Payer(Protocol):
    """Whoever pays for a request outside the loop. `charges.pay_for` has the contract."""

    async def __call__(
        self,
        purpose: str,
        wanted: Requested,
        send: Callable[[Requested], Awaitable[tuple[T, Usage | None]]],
    ) -> T: ...


payer = ContextVar[Payer | None]("plainloop_payer", default=None)  # the run being worked for


class Fact(Value, frozen=True, omit_defaults=False):
    id: str
    text: str
    score: float = 0.0  # higher is better; it compares only the facts of one recall
    source: str | None = None  # the run that it was learnt in
    created: float = 0.0  # when it was last said, in seconds since 1970
    key: str | None = None


@runtime_checkable
class FactMemory(Protocol):
    """What runs, pages and checks ask of a memory. `Memory` documents each method."""

    can_list: bool  # if not, the methods that list facts, keys and users find none
    max_tokens: int

    async def aremember(
        self,
        text: str,
        /,
        *,
        user: str | None = None,
        key: str | None = None,
        source: str | None = None,
    ) -> list[Fact]: ...

    async def arecall(
        self, query: str, top_k: int = 3, *, user: str | None = None
    ) -> list[Fact]: ...

    async def arelevant(self, query: str, *, user: str | None = None) -> list[Fact]: ...

    async def aknown(self, texts: Sequence[str], *, user: str | None = None) -> list[str]: ...

    async def aforget(self, fact_id: str | None = None, *, user: str | None = None) -> int: ...

    async def afacts(self, *, user: str | None = None, limit: int | None = None) -> list[Fact]: ...

    async def akeys(self, *, user: str | None = None) -> list[str]: ...

    async def ausers(self) -> list[str]: ...

    async def ahas_users(self) -> bool: ...

    async def aclose(self) -> None: ...


class Pacer(Protocol):
    """Spaces out the requests to a model that is rate-limited."""

    async def wait_for_turn(self) -> None: ...


class Stream(Protocol):
    """Whoever follows a run as it goes."""

    def put(self, event: Event) -> None: ...

    async def drained(self) -> None:
        """Wait until the reader has seen everything and has asked for more."""


# What a journal holds beside the events. The records are indexes, derived from the events.


class RunRecord(Value, frozen=True, omit_defaults=False):
    """A run in a list, as of its last start or end."""

    id: str
    agent: str
    user: str | None
    thread: str | None
    turn: int
    goal: str  # its first 200 characters
    outcome: Outcome | Literal["running"]
    reason: Reason | None
    steps: int
    tokens: int
    cost_cents: float | None
    seconds: float
    started: float  # seconds since 1970
    updated: float
    parent: str | None = None  # the run that it works for
    unstarted: bool = False  # queued, and not yet begun
    origin: str = ""  # as in Started
    key_hash: str | None = None
    conversation: str | None = None  # None if it is the first of its conversation, on no thread
    metadata: Json = {}


class Pending(Value, frozen=True, eq=False, omit_defaults=False):
    """An open item: a call that waits. `str()` of it is the exact call."""

    id: str
    name: str
    arguments: Json
    kind: ItemKind
    why: str
    run_id: str
    user: str | None = None
    thread: str | None = None
    approver: Approver = "staff"
    since: float = 0  # seconds since 1970
    due: float | None = None  # when a timer fires, or an event's timeout passes
    later_messages: list[str] = []  # what the user has said since
    related: list[str] = []  # other open calls of the same tool in its conversation

    def __str__(self) -> str:
        return format_call(self.name, self.arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pending) and (self.run_id, self.id) == (other.run_id, other.id)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.run_id, self.id))


# "declined" means that nothing happened, on the word of the tool or of a person.
WriteStatus = Literal["waiting", "running", "returned", "declined", "failed", "doubt"]


class CallRecord(Value, frozen=True):
    """A call that is a write, or an open item, or both."""

    run_id: str
    call_id: str
    top_run_id: str
    conversation: str
    name: str
    text: str  # the start of the call, in words
    signature: str
    status: WriteStatus | None  # None if there is no write to remember
    attempt: str  # names its latest start, among all calls
    idempotency_key: str
    at: float  # when its status last changed
    # While the status is "running", this is the doubt that a crash would leave.
    item: Pending | None = None


class ReplyRecord(Value, frozen=True):
    """What a run's caller was told, by which a later `history` finds the run. All are hashes."""

    reply: str
    goal: str
    transcript: str  # of the exchanges before
    run_id: str
    at: float
    conversation: str | None  # None if it has no write or open item to hand on
    answered_at: float
    trusted: bool


class Mail(Value, frozen=True):
    """Something left for a run, by any process."""

    run_id: str | None  # None for a delivery that nothing waits for yet
    kind: Literal["message", "cancel", "delivery", "start", "notification"]
    body: str | None = None  # None for a delivery that is still awaited
    due: float | None = None  # when a worker or a server should act on it
    key: str | None = None  # of a delivery
    waiter: str | None = None  # the call that waits for the delivery
    taken: bool = False
    number: int = 0  # given by the journal, in rising order


class Changes(Value, frozen=True):
    """What one append changes beside the events."""

    calls: Sequence[CallRecord] = ()
    replies: Sequence[ReplyRecord] = ()
    posted: Sequence[Mail] = ()
    taken: Sequence[int] = ()  # the numbers of mail


class Filters(TypedDict, total=False):
    id: str | None
    agent: str | None
    origin: str | None  # as in Started; runs that have none match too
    user: str | None
    thread: str | None
    outcome: str | None
    reason: str | None
    parent: str | None  # without this or an id, only runs that have no parent are listed
    metadata: Json | None  # each of these keys has this value
    key_hash: str | None
    conversation: str | None
    older_than: timedelta | datetime | None  # by the run's last start or end
    search: str | None  # a part of the listed goal, in either letter case
    before: str | None  # for paging: the runs listed after the one with this id (none if unknown)
    limit: int | None


class PendingFilters(TypedDict, total=False):
    run_id: str | None
    agent: str | None
    origin: str | None
    user: str | None
    thread: str | None
    conversation: str | None
    name: str | None  # of the tool
    kind: ItemKind | None
    approver: Approver | None
    metadata: Json | None
    older_than: timedelta | datetime | None  # by when it opened
    after: float | None  # for paging: the items whose `since` is later than this
    limit: int | None


@runtime_checkable
class Journal(Protocol):
    """One holder at a time works on a run. A failure to read or write raises StoreError."""

    # Writing events.

    async def append(
        self,
        events: Sequence[Event],
        record: RunRecord | None,
        durable: bool,
        changes: Changes | None = None,
    ) -> None:
        """Store all of this or none of it; if `durable`, so that a power cut cannot lose it.

        Raises RunBusy if an event's `seq`, a run's turn in its thread or its key is taken. That
        rule settles every race. A run's first events create and claim it. A back end with a queue
        adds a job, in the same transaction, if the last event is a `Queued` for workers.
        """

    async def claim(self, run_id: str) -> bool:
        """Become the run's holder, unless a live one has it. This drops any request to cancel."""

    async def release(self, run_id: str) -> None:
        """Stop being the holder. Never raises."""

    async def is_held(self, run_id: str) -> bool:
        """Tell whether a live process holds the run."""

    # Reading events and indexes.

    async def read(self, run_id: str, start: int = 0) -> list[Event]:
        """Read the run's events, from the start or from where an earlier read ended."""

    async def read_earlier(self, started: Started) -> list[Event]:
        """Read the turns of a thread from `started.since` to before `started.turn`."""

    async def count_earlier(self, started: Started) -> int:
        """Count the runs that `read_earlier` would read."""

    async def end_of_thread(self, user: str | None, thread: str) -> list[RunRecord]:
        """List the last run of a thread that has begun, and the unstarted ones after it."""

    async def runs(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        """List runs, newest first."""

    async def running(self) -> list[RunRecord]:
        """List the runs that have not ended and are not scheduled for later, oldest first."""

    async def pending(self, **filters: Unpack[PendingFilters]) -> list[Pending]:
        """List open items, oldest first. A write under way is one only if its holder is gone."""

    async def similar_writes(
        self, conversation: str, name: str, signature: str
    ) -> list[CallRecord]:
        """List, newest first, this tool's doubts and this signature's since it last returned."""

    async def writes_since(self, conversation: str, at: float) -> list[CallRecord]:
        """List the writes that have returned after this time, oldest first."""

    async def find_reply(self, reply: str, goal: str, transcript: str) -> ReplyRecord | None:
        """Find the newest such exchange, preferring one with this transcript."""

    async def add_reply(self, record: ReplyRecord) -> None: ...

    async def is_trusted_reply(self, reply: str) -> bool: ...

    # The mailbox.

    async def post(self, mail: Mail) -> bool:
        """Leave mail for a run. A message is refused if the run is over or has closed its box."""

    async def mail(self, run_id: str) -> list[Mail]:
        """List the run's mail that is not taken, oldest first."""

    async def close_mailbox(self, run_id: str, closed: bool = True) -> list[Mail]:
        """Refuse messages until the next claim, or accept them again. Then list the run's mail."""

    async def deliver(self, key: str, body: str) -> Mail:
        """Give the key this body, unless it has had one. Return the key's mail."""

    async def expect(self, mail: Mail) -> Mail:
        """Give the mail's key this waiter, unless it has had another. Return the key's mail."""

    async def due(self, agent: str, origin: str, limit: int, kind: str = "") -> list[Mail]:
        """List the mail of this agent's runs whose time has come, oldest first; or one kind."""

    async def postpone(self, mail: Mail, due: float | None) -> bool:
        """Change when the mail is due, unless someone has done so since it was read."""

    async def discard(self, mail: Mail) -> None: ...

    # Values that all processes share, and that outlive runs.

    async def get(self, name: str) -> str | None: ...

    async def swap(self, name: str, old: str | None, new: str | None) -> bool:
        """Set a value if it still is `old`. None stands for no value."""

    async def delete(self, run_ids: Sequence[str]) -> None:
        """Remove the runs and their sub-agents' for good, or raise RunBusy and remove none."""

    async def aclose(self) -> None:
        """Release connections. The journal opens again if it is used."""
