"""`Agent`, the public face. Each method is written once, async, and has a blocking view."""

import copy
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from typing import Any, Generic, Self, Unpack, overload

from typing_extensions import TypeVar

from plainloop._util.aio import block_on, block_on_each, blocking
from plainloop.budget import Limits, with_limits
from plainloop.errors import SetupError
from plainloop.events import Budget, Ended, Event
from plainloop.extensions.memory import Remembering
from plainloop.extensions.memory.adapter import as_fact_memory
from plainloop.extensions.planning import Planning
from plainloop.extensions.quota import Quota
from plainloop.extensions.subagents import Delegate
from plainloop.guards import Guards
from plainloop.journal import Store, open_journal
from plainloop.messages import Content
from plainloop.models.model import Model
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel, FactMemory, Filters, Pending, PendingFilters, RunRecord
from plainloop.run import Extension, OnEvent, restore
from plainloop.runs import service
from plainloop.runs.config import Definition, Host, PerRun, Tools, as_tool, calling_file
from plainloop.runs.load import find_run, follow_events, load_outcome, read_events
from plainloop.runs.result import Result, result_of
from plainloop.runs.resume import ResumeOptions, occasion_of, resume_run
from plainloop.runs.start import RunOptions, SubmitOptions, start_run, submit_run
from plainloop.runs.stream import EventStream, one_by_one
from plainloop.tools import schema, signature
from plainloop.tools.context import Context, Deps
from plainloop.tools.tool import Tool

Output = TypeVar("Output", covariant=True, default=Any)
NewDeps = TypeVar("NewDeps")
Text = str | Instructions

_REPLACEABLE = (
    "model",
    "name",
    "store",
    "memory",
    "deps",
    "guard",
    "on_event",
    "notify",
    "approve_writes",
)


class AgentOptions(Limits, Generic[Deps], total=False):
    """The keywords of `Agent`, for type checkers. `deps` and `output` choose an overload."""

    name: str | None
    description: str
    instructions: Text | Callable[[Context[Deps]], Awaitable[Text] | Text]
    tools: Tools | Callable[[Context[Deps]], Awaitable[Tools] | Tools]
    memory: Any
    store: Store
    guard: Guards | None
    on_event: OnEvent | None
    notify: OnEvent | None
    plan: bool
    quota: Quota | None
    extensions: Iterable[Extension[Any]]
    parallel: bool
    approve_writes: bool


class Agent(Definition, Generic[Deps, Output]):
    """A model, its tools and its limits. Cheap to build, and safe to share between threads."""

    default_name = "agent"

    @overload  # an output type; deps from a function of the user, or as a value
    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        deps: Callable[[Any], Awaitable[Deps]],
        output: type[Output],
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        deps: Callable[[Any], Deps],
        output: type[Output],
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        deps: Deps | None = None,
        output: type[Output],
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    @overload  # text; with no deps, or with them in either way
    def __init__(
        self: "Agent[Any, str]",
        model: str | ChatModel | None = None,
        *,
        deps: None = None,
        output: None = None,
        **options: Unpack[AgentOptions[Any]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[NewDeps, str]",
        model: str | ChatModel | None = None,
        *,
        deps: Callable[[Any], Awaitable[NewDeps]],
        output: None = None,
        **options: Unpack[AgentOptions[NewDeps]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[NewDeps, str]",
        model: str | ChatModel | None = None,
        *,
        deps: Callable[[Any], NewDeps],
        output: None = None,
        **options: Unpack[AgentOptions[NewDeps]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[NewDeps, str]",
        model: str | ChatModel | None = None,
        *,
        deps: NewDeps,
        output: None = None,
        **options: Unpack[AgentOptions[NewDeps]],
    ) -> None: ...
    @overload  # an output that is not a class, such as a JSON Schema
    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        deps: Any = None,
        output: object,
        **options: Unpack[AgentOptions[Deps]],
    ) -> None: ...
    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        name: str | None = None,
        description: str = "",
        instructions: str | Instructions | PerRun[str | Instructions] = "",
        tools: Tools | PerRun[Tools] = (),
        output: Any = None,
        memory: Any = None,
        store: Store = None,
        deps: Any = None,
        guard: Guards | None = None,
        on_event: OnEvent | None = None,
        notify: OnEvent | None = None,
        plan: bool = False,
        quota: Quota | None = None,
        extensions: Iterable[Extension[Any]] = (),
        parallel: bool = True,
        approve_writes: bool = False,
        **budget: Unpack[Limits],
    ) -> None:
        if callable(tools) and not _takes_a_context(tools):
            raise SetupError("tools must be a list, as in [lookup], or a function of a Context.")
        self.memory = memory
        self.plan = plan
        self._other_extensions = [*([quota] if quota else []), *extensions]
        if not all(isinstance(each, Extension) for each in self._other_extensions):
            raise SetupError("extensions takes instances of Extension, and quota takes a Quota.")
        chosen = _as_model(model or os.environ.get("PLAINLOOP_MODEL"))
        super().__init__(
            name=self.default_name if name is None else name,
            origin=calling_file() if name is None else "",
            description=description,
            model=chosen,
            default_model=None if model else chosen,
            instructions=instructions,
            tools=tools if callable(tools) else list(map(as_tool, tools)),
            output=None if output in (None, str) else schema.Output(output),
            extensions=self._extensions(),
            journal=open_journal(store),
            deps=deps,
            guard=guard,
            on_event=on_event,
            notify=notify,
            parallel=parallel,
            approve_writes=approve_writes,
            limits=budget,
            budget=with_limits(Budget(), budget),
        )

    # Running.

    async def arun(self, goal: Content, **options: Unpack[RunOptions[Deps]]) -> Result[Output]:
        """Work on a goal until it is done, has to wait, or reaches a limit.

        Args:
            goal: Text, or a list of text, `Media` and file paths.
            thread: The name of a conversation, which later runs continue.
            history: OpenAI-style messages, if you keep conversations elsewhere.
            user: Whose run it is. Threads are scoped by user.
            deps: What tools get as `Context.deps`. It is never stored.
            key: Names the request. With the same key again, you get the same run.
            metadata: JSON that is stored, reaches `Context`, and filters `runs`.
            max_steps, max_cost_cents, max_tokens, max_seconds: In place of the agent's own.
        """
        return await self._start(goal, Host(), options)

    async def aresume(self, run_id: str, **options: Unpack[ResumeOptions[Deps]]) -> Result[Output]:
        """Decide a run's open items, or go on with one that has escalated or crashed.

        Args:
            approve: Pending calls, their ids, or a mapping from id to corrected arguments.
            deny: A mapping from id to a reason, which the model is told.
            results: A mapping from id to what a call in doubt really did, or to an answer.
            by: Who decided, for the record.
            user: If given, the run must be this user's.
            deps: As for `run`.
            max_steps, max_cost_cents, max_tokens, max_seconds: New totals for the run.
        """
        return await self._resume(run_id, Host(), options)

    def astream(
        self, goal: Content, **options: Unpack[RunOptions[Deps]]
    ) -> AsyncGenerator[Event, None]:
        """Do `run` as a stream of events and TextDeltas. The last event has the `result`."""
        return one_by_one(_batches(lambda host: self._start(goal, host, options)))

    def stream(
        self, goal: Content, **options: Unpack[RunOptions[Deps]]
    ) -> Generator[Event, None, None]:
        """Do `run` as a stream of events and TextDeltas. The last event has the `result`."""
        return block_on_each(_batches(lambda host: self._start(goal, host, options)))

    def astream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions[Deps]]
    ) -> AsyncGenerator[Event, None]:
        """Do `resume` as a stream."""
        return one_by_one(_batches(lambda host: self._resume(run_id, host, options)))

    def stream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions[Deps]]
    ) -> Generator[Event, None, None]:
        """Do `resume` as a stream."""
        return block_on_each(_batches(lambda host: self._resume(run_id, host, options)))

    async def asubmit(self, goal: Content, **options: Unpack[SubmitOptions]) -> str:
        """Record a run for `plainloop worker` to do, now or `at` a datetime, and return its id."""
        return await submit_run(self, goal, Host(), options)

    # Reaching a run in any process.

    async def asend(self, run_id: str, message: Content, *, user: str | None = None) -> bool:
        """Leave a message for a run, and tell whether it will see it before it ends."""
        return await service.send_message(self, run_id, message, user)

    async def adeliver(
        self, key: str, value: Any = None, *, deps: Deps | None = None
    ) -> Result[Output] | None:
        """Give a `Wait` its value, and go on with its run. Return None if nothing waits yet."""
        state = await service.deliver(self, key, value, Host(), deps)
        return result_of(self, state) if state else None

    async def acancel(self, run_id: str) -> Result[Output]:
        """Stop a run, and withdraw its open items other than doubts. It can be resumed."""
        return result_of(self, await service.cancel_run(self, run_id))

    # Reading the store.

    def afollow(self, run_id: str, *, start: int = 0) -> AsyncGenerator[Event, None]:
        """Yield a run's events as they come, from `seq == start`. The last has the `result`."""
        return one_by_one(self._follow(run_id, start))

    def follow(self, run_id: str, *, start: int = 0) -> Generator[Event, None, None]:
        """Yield a run's events as they come, from `seq == start`. The last has the `result`."""
        return block_on_each(self._follow(run_id, start))

    async def aresult(self, run_id: str, *, wait: float = 0) -> Result[Output]:
        """Read a run's result, after waiting up to `wait` seconds while it is running."""
        return await service.read_result(self, run_id, wait)

    async def aevents(self, run_id: str) -> list[Event]:
        """Read a run's journal."""
        return self._restored(await read_events(self.journal, run_id))

    async def aruns(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        """List the runs in the store, newest first."""
        return await self.journal.runs(**filters)

    async def apending(self, **filters: Unpack[PendingFilters]) -> list[Pending]:
        """List the open items in the store, oldest first."""
        return await self.journal.pending(**filters)

    async def adelete(self, **filters: Unpack[Filters]) -> int:
        """Remove the matching runs for good, and count them. `user=` alone drops facts too."""
        # A None that slipped in must not widen what is deleted.
        if None in filters.values() or {} in filters.values() or not filters.keys() - {"limit"}:
            raise SetupError("Say which runs to delete, with id=, user= or older_than=, not None.")
        records = await self.journal.runs(**filters)
        count = await service.delete_runs(self.journal, records, by_age="older_than" in filters)
        if filters.keys() == {"user"} and (memory := self.fact_memory) is not None:
            await memory.aforget(user=filters["user"])
        return count

    # The blocking forms. Those that give a result are written out, or they would lose its type.

    def run(self, goal: Content, **options: Unpack[RunOptions[Deps]]) -> Result[Output]:
        """Work on a goal until it is done, has to wait, or reaches a limit. See `arun`."""
        return block_on(self.arun(goal, **options))

    def resume(self, run_id: str, **options: Unpack[ResumeOptions[Deps]]) -> Result[Output]:
        """Decide a run's open items, or go on with it. See `aresume`."""
        return block_on(self.aresume(run_id, **options))

    def deliver(
        self, key: str, value: Any = None, *, deps: Deps | None = None
    ) -> Result[Output] | None:
        """Give a `Wait` its value, and go on with its run. Return None if nothing waits yet."""
        return block_on(self.adeliver(key, value, deps=deps))

    def cancel(self, run_id: str) -> Result[Output]:
        """Stop a run, and withdraw its open items other than doubts. It can be resumed."""
        return block_on(self.acancel(run_id))

    def result(self, run_id: str, *, wait: float = 0) -> Result[Output]:
        """Read a run's result, after waiting up to `wait` seconds while it is running."""
        return block_on(self.aresult(run_id, wait=wait))

    submit = blocking(asubmit)
    send = blocking(asend)
    events = blocking(aevents)
    runs = blocking(aruns)
    pending = blocking(apending)
    delete = blocking(adelete)
    close = blocking(Definition.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def replace(self, **parts: Any) -> Self:
        """Make a copy with another `model`, `store`, `memory` or `guard`, as a test may want."""
        if others := parts.keys() - _REPLACEABLE:
            known = ", ".join(_REPLACEABLE)
            raise SetupError(f"replace() takes {known}; for {others.pop()}, build a new Agent.")
        changed = copy.copy(self)
        for name, value in parts.items():
            if name == "store":
                changed.journal = open_journal(value)
            else:
                setattr(changed, name, _as_model(value) if name == "model" else value)
        if "name" in parts:
            changed.origin = ""
        changed.extensions = changed._extensions()
        return changed

    @property
    def fact_memory(self) -> FactMemory | None:
        """Return `memory` with the whole interface, also if it is an object of the user's own."""
        return next((e.memory for e in self.extensions if isinstance(e, Remembering)), None)

    def as_tool(self) -> Tool:
        """Make the agent a tool of another. Listing it in `tools` does this."""
        return Delegate(self)

    def _extensions(self) -> list[Extension[Any]]:
        planning = [Planning()] if self.plan else []
        remembering = [] if self.memory is None else [Remembering(as_fact_memory(self.memory))]
        return [*planning, *remembering, *self._other_extensions]

    async def _start(self, goal: Content, host: Host, options: RunOptions) -> Result[Output]:
        return result_of(self, await start_run(self, goal, host, options))

    async def _resume(self, run_id: str, host: Host, options: ResumeOptions) -> Result[Output]:
        await find_run(self.journal, run_id, options.get("user"))
        return result_of(self, await resume_run(self, run_id, host, occasion_of(run_id, options)))

    async def _follow(self, run_id: str, start: int) -> AsyncGenerator[list[Event], None]:
        async for events in follow_events(self.journal, run_id, start):
            if events and isinstance(last := events[-1], Ended):
                state = await load_outcome(self.journal, run_id)
                events[-1] = result_of(self, state).as_event(last)
            yield self._restored(events)

    def _restored(self, events: list[Event]) -> list[Event]:
        """Give the events of this agent's extensions their own types back."""
        kinds = [kind for extension in self.extensions for kind in extension.events]
        return [restore(event, kinds, strict=False) for event in events] if kinds else events


def _as_model(given: str | ChatModel | None) -> ChatModel | None:
    if not given:
        return None
    if isinstance(given, str):
        return Model(given)
    if not isinstance(given, ChatModel):
        raise SetupError(f"model must be a string, a Model or a ChatModel, not {given!r}.")
    return given


def _takes_a_context(fn: Callable[..., Any]) -> bool:
    parameters = [p for p in signature.open_parameters(fn) if p.default is p.empty]
    typed = [p for p in parameters if p.annotation is not p.empty]
    fits = len(parameters) <= 1 and all(signature.is_context(fn, p) for p in typed)
    return fits and not isinstance(fn, Tool)


def _batches(work: Callable[[Host], Awaitable[Result]]) -> AsyncGenerator[list[Event], None]:
    async def to_the_end(stream: EventStream) -> None:
        result = await work(Host(stream=stream))
        stream.put(result.as_event())

    return EventStream().read(to_the_end)
