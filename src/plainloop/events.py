"""Everything that can happen in a run. The journal is a list of these, in this order:

    Started  Configured  Goal  ModelChosen
    ( Requested  Replied  ( [Asked  Decided]  CallStarted  CallFinished )* )*
    Ended  [ Resumed ... Ended ]*

An intent (Requested, CallStarted) is stored before its effect, and the outcome after it. Calls
that only read may overlap. The words that the code uses:

    step       one answered request, other than an aside
    aside      a request for a summary, or for facts to remember
    gate       what runs, refuses or holds back each call
    guard      the user's function, which may rewrite an event or stop the run
    in doubt   said of a write that began and may or may not have taken effect
    signature  a hash of a write's name and validated arguments
    thread     runs that share one conversation
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from plainloop.errors import FailureKind, Reason
from plainloop.messages import (
    Call,
    Finish,
    Json,
    Media,
    Message,
    ModelInfo,
    Reasoning,
    ToolSpec,
    Usage,
    Value,
)

if TYPE_CHECKING:
    from plainloop.runs.result import Result

Outcome = Literal["done", "pending", "escalated"]
# At a flow's node, a model may fill in the arguments, the work is done, and a model may choose.
Stage = Literal["fill", "do", "choose"]
# A call that ran is ok or failed. One that the gate kept from running is refused.
Status = Literal["ok", "failed", "refused", "unknown", "already_done", "runtime"]
Question = Literal["approval", "in_doubt"]
# A repeatable tool changes something, but is safe to run twice. Sub-agents and the runtime's own
# tools are managed: they go on from the journal.
Effect = Literal["read", "repeatable", "write", "managed"]


# What events are made of.


class Budget(Value, frozen=True, omit_defaults=False):
    max_steps: int = 20
    max_cost_cents: float = 100
    max_tokens: int = 1_000_000
    max_seconds: float = 600
    needs_price: bool = False  # the money ceiling was asked for, so an unknown price is refused


class Setup(Value, frozen=True, dict=True):
    """The part of the prompt that is the same on every step."""

    instructions: dict[str, str]  # by source, such as "role"
    tools: tuple[ToolSpec, ...] = ()
    output_schema: Json | None = None
    parallel: bool = True  # whether one reply may hold several calls

    @cached_property
    def json(self) -> bytes:
        return msgspec.json.encode(self)


class Aside(Value, frozen=True):
    """A request that is not a turn: the model reads part of the conversation and reports on it."""

    purpose: str
    instructions: str
    start: int  # positions in the conversation
    stop: int
    max_tokens: int
    goals_only: bool = False
    examples: tuple[tuple[str, str], ...] = ()  # pairs of a question and its answer
    notes: str = ""  # data to read first
    output_schema: Json | None = None


class Note(Value, frozen=True):
    """A fact, as it went from or to a memory."""

    text: str
    key: str | None = None
    id: str = ""


class PlanStep(Value, frozen=True):
    text: str
    status: Literal["to do", "done", "failed"] = "to do"
    found: str = ""


class Event(Value, frozen=True, kw_only=True, tag=True):
    run_id: str = ""
    seq: int = 0  # its place in the run's journal
    at: float = 0  # seconds since 1970


# A run begins.


class Started(Event, frozen=True):
    agent: str
    budget: Budget
    user: str | None = None
    had_deps: bool = False
    history: tuple[Message, ...] = ()
    thread: str | None = None
    parent: str | None = None  # the run that this one works for
    # What a run inherits from its thread or its parent.
    turn: int = 0  # its number in its thread
    since: int = 0  # the number of the earliest run that its conversation still draws on
    position: int = 0  # how many messages the thread has had
    untrusted: bool = False  # outsiders' text is in the conversation
    unsettled: tuple[str, ...] = ()  # signatures of writes that it may not repeat unasked
    last_model: ModelInfo | None = None  # with what was learnt of its window and its counts
    window: int | None = None
    scale: float = 1.0  # the provider's count of tokens, over our estimate


class Configured(Event, frozen=True):
    """The instructions and tools in force. A resume records them again if they have changed."""

    setup: Setup


class Goal(Event, frozen=True):
    text: str
    media: tuple[Media, ...] = ()


class ModelChosen(Event, frozen=True):
    model: ModelInfo


# The model is asked.


class Requested(Event, frozen=True):
    """The most that the request can use is reserved until it is answered."""

    max_input: int
    max_output: int
    max_cents: float | None  # None if the price is unknown
    answer_only: bool = False
    aside: Aside | None = None


class Replied(Event, frozen=True):
    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = "stop"
    reasoning: Reasoning | None = None
    usage: Usage = Usage()
    cost_cents: float | None = None
    estimated: bool = False  # the provider reported no usage
    seconds: float = 0
    withheld: bool = False  # a guard stopped it, so only its cost is on record


class RequestFailed(Event, frozen=True):
    """Any text that was streamed for the request is void."""

    error: str
    kind: FailureKind
    billed: bool = False  # it may have been, so it keeps its reservation
    window: int | None = None  # if the provider has named it


# Its calls pass the gate, and run.


class Asked(Event, frozen=True):
    """A call waits for a person. Each question has a new id, so no answer can count twice."""

    id: str
    call_id: str
    kind: Question
    why: str
    definition: str  # a hash of the tool as it was when the question was put


class Decided(Event, frozen=True):
    id: str
    verdict: Literal["approved", "denied", "settled"]
    by: str | None = None
    arguments: Json | None = None  # as corrected
    text: str = ""  # the reason for a denial, or what a settled call did


class CallStarted(Event, frozen=True):
    call_id: str
    name: str
    effect: Effect
    signature: str = ""  # of a write
    child: str | None = None  # of a sub-agent: the id of its run


class CallRetrying(Event, frozen=True):
    call_id: str
    error: str
    unknown: bool = False  # the attempt may have taken effect


class CallFinished(Event, frozen=True):
    call_id: str
    name: str
    text: str  # whole, however long
    status: Status = "ok"
    is_json: bool = False
    media: tuple[Media, ...] = ()
    digest: str | None = None  # what the model sees in place of the text
    max_tokens: int | None = None  # the model sees no more than this at once
    untrusted: bool = False
    maybe_applied: bool = False  # a write that reports failure, but may have taken effect
    writes: tuple[str, ...] = ()  # of a sub-agent: the signatures of those that it made
    traceback: str = ""
    seconds: float = 0

    @property
    def ok(self) -> bool:
        return self.status in ("ok", "already_done", "runtime")

    @property
    def value(self) -> Any:
        """What the tool returned, as JSON holds it."""
        try:
            return msgspec.json.decode(self.text) if self.is_json else self.text
        except msgspec.DecodeError:  # a guard has rewritten it, or it holds NaN
            return self.text


# The runtime steers.


class Noted(Event, frozen=True):
    """The runtime tells the model something. "refused" is by the provider; "unfinished", a plan."""

    why: Literal["empty", "cut_off", "refused", "invalid", "unfinished", "repeating", "answer_only"]
    text: str


class Compacted(Event, frozen=True):
    """The conversation starts a new, shorter prefix. The numbers are positions in it."""

    drop_results_before: int
    max_result_tokens: int | None = None
    summarise_before: int = 0
    summary: str = ""


# Memory, plans and flows. A plain run has none of these.


class Recalled(Event, frozen=True):
    facts: tuple[Note, ...]


class Remembered(Event, frozen=True):
    facts: tuple[Note, ...]


class Planned(Event, frozen=True):
    """The whole plan, each time that it or its progress changes."""

    steps: tuple[PlanStep, ...]
    revisions: int = 0

    def __str__(self) -> str:
        lines = (
            f"{n}. [{s.status}] {s.text} {s.found}".strip() for n, s in enumerate(self.steps, 1)
        )
        return "\n".join(lines)


class Routed(Event, frozen=True):
    """A flow's turn: its graph, and not a model, has chosen the calls or given the answer."""

    calls: tuple[Call, ...] = ()
    stages: tuple[tuple[str, Stage], ...] = ()  # the node and the stage of each call
    waiting: tuple[tuple[str, Stage], ...] = ()  # reached, but yet to start
    answer: str | None = None


# A run waits, goes on and ends.


class Queued(Event, frozen=True):
    """The run waits for a worker. As a run's first event, it holds what to start with."""

    started: Started | None = None
    goal: Goal | None = None


class Resumed(Event, frozen=True):
    budget: Budget
    crashes: int = 0  # in a row, with no progress between them
    progress: int = 0  # the steps and calls finished so far


class Ended(Event, frozen=True, dict=True):
    outcome: Outcome
    reason: Reason | None = None
    detail: str = ""

    @property
    def result(self) -> "Result":
        """The run's result. Only the last event of a stream has it."""
        if "result" not in self.__dict__:
            raise AttributeError("Only the last event of a stream has a result.")
        result: Result = self.__dict__["result"]
        return result


class TextDelta(Event, frozen=True):
    """A piece of a reply. It is streamed, and never stored."""

    text: str


StoredEvent = (
    Started | Configured | Goal | ModelChosen | Requested | Replied | RequestFailed
    | Asked | Decided | CallStarted | CallRetrying | CallFinished
    | Noted | Compacted | Recalled | Remembered | Planned | Routed | Queued | Resumed | Ended
)  # fmt: skip
