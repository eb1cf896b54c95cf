"""`Agent` wires the parts together. Each method is written once, async, with a blocking view."""

import asyncio
import copy
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar, Unpack

from plainloop._util.aio import block_on_each, blocking, call_either, resolved
from plainloop.budget import Limits, with_limits
from plainloop.effects import Effects
from plainloop.errors import SetupError
from plainloop.events import Budget, Ended, Event
from plainloop.extension import Extension
from plainloop.extensions.memory import Remembering
from plainloop.extensions.planning import Planning
from plainloop.journal import Filters, RunRecord, Store, open_journal
from plainloop.loop import ask_model
from plainloop.models.model import Model
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel
from plainloop.run import Guard, OnEvent, Run
from plainloop.runs import wiring
from plainloop.runs.decisions import Approvals, Denials
from plainloop.runs.drive import cancel_run, delete_runs
from plainloop.runs.history import Content
from plainloop.runs.load import follow_events, load_state, read_events
from plainloop.runs.result import Result
from plainloop.runs.resume import resume_run
from plainloop.runs.start import start_run, submit_run
from plainloop.runs.stream import EventStream, one_by_one
from plainloop.state import State
from plainloop.tools import signature
from plainloop.tools.schema import Output
from plainloop.tools.tool import Context, Tool, ToolSource, tool
from plainloop.tools.toolset import Toolset

T = TypeVar("T")
AnAgent = TypeVar("AnAgent", bound="Agent")
Tools = Iterable[Callable[..., Any] | ToolSource]
PerRun = Callable[[Context], Awaitable[T] | T]

_REPLACEABLE = ("model", "name", "store", "memory", "deps", "guard", "on_event", "approve_writes")


class RunOptions(Limits, total=False):
    thread: str | None
    history: Iterable[Any]
    user: str | None
    deps: Any


class ResumeOptions(Limits, total=False):
    approve: Approvals
    deny: Denials
    results: Mapping[Any, Any] | None
    by: str | None
    user: str | None
    deps: Any


class Agent:
    """A model, its tools and its limits. Cheap to build, and safe to share between threads."""

    needs_model = True

    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str | Instructions | PerRun[str | Instructions] = "",
        tools: Tools | PerRun[Tools] = (),
        output: Any = None,
        memory: Any = None,
        store: Store = None,
        deps: Any = None,
        guard: Guard | None = None,
        on_event: OnEvent | None = None,
        plan: bool = False,
        parallel: bool = True,
        approve_writes: bool = False,
        **budget: Unpack[Limits],
    ) -> None:
        named = model or os.environ.get("PLAINLOOP_MODEL") or None
        self.model = Model(named) if isinstance(named, str) else named
        self._default_model = None if model else self.model
        if self.model and not (hasattr(self.model, "prepare") and hasattr(self.model, "complete")):
            raise SetupError(f"model must be a string, a Model or a ChatModel, not {model!r}.")
        if callable(tools) and not _takes_a_context(tools):
            raise SetupError("tools must be a list, as in [lookup], or a function of a Context.")
        self.name, self.description, self.instructions = name, description, instructions
        self.tools = tools if callable(tools) else list(map(_as_tool, tools))
        self.output = None if output in (None, str) else Output(output)
        self.journal = open_journal(store)
        self.deps, self.guard, self.on_event = deps, guard, on_event
        self.parallel, self.approve_writes = parallel, approve_writes
        self.limits, self.budget = budget, with_limits(Budget(), budget)
        self.plan, self.memory, self.effects = plan, memory, Effects()
        self._equip()

    async def arun(self, goal: Content, **options: Unpack[RunOptions]) -> Result:
        """Work on a goal until it is done, needs a person, or reaches a limit.

        Args:
            goal: Text, or a list of text, `Media` and file paths.
            thread: The name of a conversation, which later runs continue.
            history: OpenAI-style messages, if you keep conversations elsewhere.
            user: Whose run it is. Threads are scoped by user.
            deps: What tools get as `Context.deps`. It is never stored.
            max_steps, max_cost_cents, max_tokens, max_seconds: In place of the agent's own.
        """
        return await self._start(goal, None, options)

    async def aresume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Result:
        """Go on with a run that is pending, escalated or crashed.

        Args:
            approve: Pending calls, their ids, or a mapping from id to corrected arguments.
            deny: A mapping from id to a reason, which the model is told.
            results: A mapping from the id of a call in doubt to what it really did.
            by: Who decided, for the record.
            user: If given, the run must be this user's.
            deps: As for `run`.
            max_steps, max_cost_cents, max_tokens, max_seconds: New totals for the run.
        """
        return await self._resume(run_id, None, options)

    def astream(self, goal: Content, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        """`run`, as its events and TextDeltas. The last event has the `result`."""
        return one_by_one(_batches(lambda feed: self._start(goal, feed, options)))

    def stream(self, goal: Content, **options: Unpack[RunOptions]) -> Generator[Event, None, None]:
        """`run`, as its events and TextDeltas. The last event has the `result`."""
        return block_on_each(_batches(lambda feed: self._start(goal, feed, options)))

    def astream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncGenerator[Event, None]:
        """`resume`, as a stream."""
        return one_by_one(_batches(lambda feed: self._resume(run_id, feed, options)))

    def stream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions]
    ) -> Generator[Event, None, None]:
        """`resume`, as a stream."""
        return block_on_each(_batches(lambda feed: self._resume(run_id, feed, options)))

    async def asubmit(self, goal: Content, **options: Unpack[RunOptions]) -> str:
        """Record a run for `plainloop worker` to do, and return its id."""
        return await submit_run(self, goal, **options)

    def afollow(self, run_id: str, *, start: int = 0) -> AsyncGenerator[Event, None]:
        """The events of a run in any process, from `seq == start`. The last has the `result`."""
        return one_by_one(self._follow(run_id, start))

    def follow(self, run_id: str, *, start: int = 0) -> Generator[Event, None, None]:
        """The events of a run in any process, from `seq == start`. The last has the `result`."""
        return block_on_each(self._follow(run_id, start))

    async def aresult(self, run_id: str, *, wait: float = 0) -> Result:
        """A run's result, after waiting up to `wait` seconds while it is running."""
        give_up = time.monotonic() + wait
        while time.monotonic() < give_up and await self.journal.runs(id=run_id, outcome="running"):
            await asyncio.sleep(0.02)
        return self._result(await load_state(self.journal, run_id))

    async def aevents(self, run_id: str) -> list[Event]:
        """A run's journal."""
        return await read_events(self.journal, run_id)

    async def aruns(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        """The runs in the store, newest first."""
        return await self.journal.runs(**filters)

    async def acancel(self, run_id: str) -> Result:
        """Stop a run, in whichever process it is, and withdraw its questions. It can be resumed."""
        return self._result(await cancel_run(wiring.idle(self), run_id))

    async def adelete(self, **filters: Unpack[Filters]) -> int:
        """Remove the matching runs for good, and count them. `user=` alone drops facts too."""
        # A None that slipped in must not widen what is deleted.
        if None in filters.values() or not filters.keys() - {"limit"}:
            raise SetupError("Say which runs to delete, with id=, user= or older_than=, not None.")
        records = await self.journal.runs(**filters)
        await delete_runs(self.journal, records)
        if filters.keys() == {"user"} and hasattr(self.memory, "forget"):
            await call_either(self.memory.forget, user=filters["user"])
        return len(records)

    async def aclose(self) -> None:
        """Release connections. The agent opens them again if it is used."""
        tools = [] if callable(self.tools) else self.tools
        for part in (self.model, *tools, self.memory, self.journal):
            if close := getattr(part, "aclose", None):
                await close()

    run = blocking(arun)
    resume = blocking(aresume)
    submit = blocking(asubmit)
    result = blocking(aresult)
    events = blocking(aevents)
    runs = blocking(aruns)
    cancel = blocking(acancel)
    delete = blocking(adelete)
    close = blocking(aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def own_model(self) -> ChatModel | None:
        """Not the one from the environment: for a sub-agent, its parent's comes before that."""
        return None if self.model is self._default_model else self.model

    def replace(self, **parts: Any) -> Self:
        """A copy with another `model`, `store`, `memory` or `guard`, as a test may want."""
        if others := parts.keys() - _REPLACEABLE:
            known = ", ".join(_REPLACEABLE)
            raise SetupError(f"replace() takes {known}; for {others.pop()}, build a new Agent.")
        if "store" in parts:
            parts["journal"] = open_journal(parts.pop("store"))
        if isinstance(parts.get("model"), str):
            parts["model"] = Model(parts["model"])
        changed = altered(self, **parts)
        if "memory" in parts:
            changed._equip()
        return changed

    def as_tool(self) -> Tool:
        """The agent as a tool of another. Listing it in `tools` does this."""
        from plainloop.extensions.subagents import Delegate

        return Delegate(self)

    def think(self, run: Run) -> Awaitable[None]:
        return ask_model(run)

    async def toolset(self, context: Context) -> Toolset:
        """The instructions and tools for one run."""
        if self.fixed_toolset:
            return self.fixed_toolset
        given, tools = self.instructions, list[Tool]()
        instructions: Any = await resolved(given(context)) if callable(given) else given
        listed = await resolved(self.tools(context)) if callable(self.tools) else self.tools
        for each in map(_as_tool, listed):
            tools += [each] if isinstance(each, Tool) else await each.list_tools()
        return self._kit(instructions, tools)

    def _equip(self) -> None:
        """What does not vary by run is built at once, so that a mistake in it shows at once."""
        self._extensions: list[Extension] = [Planning()] if self.plan else []
        if self.memory is not None:
            self._extensions.append(Remembering(self.memory))
        listed = [] if callable(self.tools) else self.tools
        fixed = [each for each in listed if isinstance(each, Tool)]
        toolset = self._kit("" if callable(self.instructions) else self.instructions, fixed)
        varies = callable(self.instructions) or callable(self.tools) or len(fixed) < len(listed)
        self.fixed_toolset = None if varies else toolset

    def _kit(self, instructions: str | Instructions, tools: list[Tool]) -> Toolset:
        return Toolset(
            instructions, tools, self.output, parallel=self.parallel, extensions=self._extensions
        )

    async def _start(self, goal: Content, feed: EventStream | None, options: RunOptions) -> Result:
        return self._result(await start_run(self, goal, feed, **options))

    async def _resume(
        self, run_id: str, feed: EventStream | None, options: ResumeOptions
    ) -> Result:
        return self._result(await resume_run(self, run_id, feed, **options))

    async def _follow(self, run_id: str, start: int) -> AsyncGenerator[list[Event], None]:
        async for events in follow_events(self.journal, run_id, start):
            if events and isinstance(last := events[-1], Ended):
                state = await load_state(self.journal, run_id)
                events[-1] = self._result(state).as_event(last)
            yield events

    def _result(self, state: State) -> Result:
        return Result(state, self.output if state.started.agent == self.name else None)


def altered(agent: AnAgent, **attributes: Any) -> AnAgent:
    """A copy with other attributes, such as `effects`. Nothing is checked or built again."""
    changed = copy.copy(agent)
    vars(changed).update(attributes)
    return changed


def _takes_a_context(fn: Callable[..., Any]) -> bool:
    parameters = [p for p in signature.open_parameters(fn) if p.default is p.empty]
    typed = [p for p in parameters if p.annotation is not p.empty]
    fits = len(parameters) <= 1 and all(signature.is_context(fn, p) for p in typed)
    return fits and not isinstance(fn, Tool)


def _as_tool(given: Any) -> Tool | ToolSource:
    return given if hasattr(given, "list_tools") else tool(given)


def _batches(work: Callable[[EventStream], Awaitable[Result]]) -> AsyncGenerator[list[Event], None]:
    async def to_the_end(feed: EventStream) -> None:
        feed.put((await work(feed)).as_event())

    return EventStream().read(to_the_end)
