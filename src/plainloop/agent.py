"""`Agent` wires the parts together. Each method is written once, async, with a blocking view."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
)
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from plainloop import decisions, lifecycle
from plainloop.budget import Limits, require_price, with_limits
from plainloop.context import Instructions
from plainloop.conversation import Conversation
from plainloop.decisions import Approvals, Decisions, Denials
from plainloop.errors import RunBusy, SetupError, Stop, UnknownRun
from plainloop.events import Budget, Configured, Ended, Event, Goal, Resumed, Started
from plainloop.feed import Feed
from plainloop.history import Content, holds_untrusted, read_content, read_history
from plainloop.journal import Filters, RunRecord, Store, open_journal
from plainloop.kit import Kit
from plainloop.models.model import Model
from plainloop.output import Output
from plainloop.protocol import ChatModel
from plainloop.result import Result
from plainloop.run import Guard, OnEvent, Run, screen
from plainloop.state import State
from plainloop.threads import block_on, block_on_each, resolved
from plainloop.tools.tool import Context, Tool, ToolSource, tool

P = ParamSpec("P")
T = TypeVar("T")
Tools = Iterable[Callable[..., Any] | ToolSource]
PerRun = Callable[[Context], Awaitable[T] | T]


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


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method, assigned=["__doc__", "__module__"])
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self, *args, **kwargs))

    return call


class Agent:
    """A model, its tools and its limits. Cheap to build, and safe to share between threads."""

    def __init__(
        self,
        model: str | ChatModel | None = None,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str | Instructions | PerRun[str | Instructions] = "",
        tools: Tools | PerRun[Tools] = (),
        output: Any = None,
        store: Store = None,
        deps: Any = None,
        guard: Guard | None = None,
        on_event: OnEvent | None = None,
        parallel: bool = True,
        approve_writes: bool = False,
        **budget: Unpack[Limits],
    ) -> None:
        model = model or os.environ.get("PLAINLOOP_MODEL") or None
        self.model = Model(model) if isinstance(model, str) else model
        if self.model and not (hasattr(self.model, "prepare") and hasattr(self.model, "complete")):
            raise SetupError(f"model must be a string, a Model or a ChatModel, not {model!r}.")
        if isinstance(tools, Tool):
            raise SetupError(f"tools must be a list: write tools=[{tools.name}].")
        self.name, self.description, self.instructions = name, description, instructions
        self.tools = tools if callable(tools) else list(map(_as_tool, tools))
        self.output = None if output in (None, str) else Output(output)
        self.journal = open_journal(store)
        self.deps, self.guard, self.on_event = deps, guard, on_event
        self.parallel, self.approve_writes = parallel, approve_writes
        self.budget = with_limits(Budget(), budget)

        # What does not vary by run is built now, so that a mistake in it shows at once.
        listed = [] if callable(self.tools) else self.tools
        fixed = [each for each in listed if isinstance(each, Tool)]
        kit = self._kit("" if callable(instructions) else instructions, fixed)
        varies = callable(instructions) or callable(tools) or len(fixed) < len(listed)
        self._fixed_kit = None if varies else kit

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
        return await self._start(goal, None, **options)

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
        return await self._resume(run_id, None, **options)

    def astream(self, goal: Content, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        """`run`, as its events and TextDeltas. The last event has the `result`."""
        return _each(_batches(lambda feed: self._start(goal, feed, **options)))

    def stream(self, goal: Content, **options: Unpack[RunOptions]) -> Generator[Event, None, None]:
        """`run`, as its events and TextDeltas. The last event has the `result`."""
        return block_on_each(_batches(lambda feed: self._start(goal, feed, **options)))

    def astream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions]
    ) -> AsyncGenerator[Event, None]:
        """`resume`, as a stream."""
        return _each(_batches(lambda feed: self._resume(run_id, feed, **options)))

    def stream_resume(
        self, run_id: str, **options: Unpack[ResumeOptions]
    ) -> Generator[Event, None, None]:
        """`resume`, as a stream."""
        return block_on_each(_batches(lambda feed: self._resume(run_id, feed, **options)))

    async def aresult(self, run_id: str, *, wait: float = 0) -> Result:
        """A run's result, after waiting up to `wait` seconds while it is running."""
        give_up = time.monotonic() + wait
        while time.monotonic() < give_up and await self.journal.runs(id=run_id, outcome="running"):
            await asyncio.sleep(0.02)
        return self._result(await lifecycle.load(self.journal, run_id))

    async def aevents(self, run_id: str) -> list[Event]:
        """A run's journal."""
        if not (events := await self.journal.read(run_id)):
            raise lifecycle.unknown_run(run_id)
        return events

    async def aruns(self, **filters: Unpack[Filters]) -> list[RunRecord]:
        """The runs in the store, newest first."""
        return await self.journal.runs(**filters)

    async def acancel(self, run_id: str) -> Result:
        """Stop a run, in whichever process it is, and withdraw its questions. It can be resumed."""
        await self.journal.ask_to_cancel(run_id)
        async with lifecycle.claimed(self.journal, run_id, wait=10) as state:
            if not state.ended or state.ended.outcome == "pending":
                await lifecycle.end_from_outside(self._idle_run(state), lifecycle.CANCELLED)
        return self._result(state)

    async def adelete(self, **filters: Unpack[Filters]) -> int:
        """Remove for good the runs that match, and say how many there were."""
        # A None that slipped in must not widen what is deleted.
        if None in filters.values() or not filters.keys() - {"limit"}:
            raise SetupError("Say which runs to delete, with id=, user= or older_than=, not None.")
        run_ids = [record.id for record in await self.journal.runs(**filters)]
        await self.journal.delete(run_ids)
        return len(run_ids)

    async def aclose(self) -> None:
        """Release connections. The agent opens them again if it is used."""
        for part in (self.model, *([] if callable(self.tools) else self.tools), self.journal):
            if close := getattr(part, "aclose", None):
                await close()

    run = blocking(arun)
    resume = blocking(aresume)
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

    async def _start(
        self,
        goal: Content,
        feed: Feed | None,
        /,
        thread: str | None = None,
        history: Iterable[Any] = (),
        user: str | None = None,
        deps: Any = None,
        **limits: Unpack[Limits],
    ) -> Result:
        budget, messages = with_limits(self.budget, limits), read_history(history or ())
        first: Goal | Stop = Goal(*read_content(goal))
        assert isinstance(first, Goal)
        if not (first.text.strip() or first.media):
            raise SetupError("The goal is empty: say what the agent should do.")
        if messages and thread is not None:
            raise SetupError("Pass thread= or history=, not both: a thread keeps its own history.")
        if not all(isinstance(name, str | None) for name in (user, thread)):
            raise SetupError("user and thread must be strings: pass str(...) of your id.")
        context = await self._context(os.urandom(8).hex(), user, deps)
        kit = await self._prepare(context, budget)
        try:
            first = await screen(self.guard, first, context)
        except Stop as stop:
            first = stop

        untrusted = holds_untrusted(messages, kit)
        started = Started(
            self.name, budget, user, context.deps is not None, messages, thread, untrusted=untrusted
        )
        try:
            run = await self._begin(started, first, context, kit, feed)
            if isinstance(first, Stop):
                await lifecycle.end(run, Ended("escalated", first.reason, str(first)))
            else:
                await lifecycle.drive(run)
        finally:
            await self.journal.release(context.run_id)
        return self._result(run.state)

    async def _begin(
        self, started: Started, goal: Goal | Stop, context: Context, kit: Kit, feed: Feed | None
    ) -> Run:
        """Record a run's first events. In a thread, wait for the run before it, and follow that."""

        def begin(started: Started, conversation: Conversation) -> Run:
            started = started.replace(run_id=context.run_id, at=time.time())
            run = self._run(State(started, conversation), context, kit, feed)
            run.record(started)
            run.record(Configured(kit.setup_with(started.history)))
            if isinstance(goal, Goal):
                run.record(goal)
            return run

        user, thread = started.user, started.thread
        if thread is None:
            return begin(started, Conversation())
        give_up = time.monotonic() + started.budget.max_seconds
        while time.monotonic() <= give_up:
            # Each of these errors means that another run got there first, so we look again.
            with contextlib.suppress(RunBusy, UnknownRun):
                if not (last := await self.journal.last_of_thread(user, thread)):
                    await (run := begin(started, Conversation())).commit()
                    return run
                wait = give_up - time.monotonic()
                async with lifecycle.claimed(self.journal, last.id, wait) as before:
                    if before.open_calls or not before.ended:
                        await lifecycle.end_from_outside(
                            self._idle_run(before), lifecycle.SUPERSEDED
                        )
                    run = begin(lifecycle.next_turn(started, before), before.conversation)
                    await run.commit()
                    return run
        raise RunBusy(f"The thread {thread!r} stayed busy for all of max_seconds: try again later.")

    async def _resume(
        self,
        run_id: str,
        feed: Feed | None,
        /,
        approve: Approvals = (),
        deny: Denials = (),
        results: Mapping[Any, Any] | None = None,
        by: str | None = None,
        user: str | None = None,
        deps: Any = None,
        **limits: Unpack[Limits],
    ) -> Result:
        if not (isinstance(run_id, str) and await self.journal.runs(id=run_id, user=user)):
            raise lifecycle.unknown_run(run_id)
        async with lifecycle.claimed(self.journal, run_id, lifecycle.CLAIM_GRACE_SECONDS) as state:
            started, budget = state.started, with_limits(state.budget, limits)
            if lifecycle.is_final(state):
                return self._result(state)
            named = Decisions(approve, deny, results, by).events(state)
            new = [decision for decision in named if decisions.is_open(state, decision)]
            waits = state.ended and (named or state.ended.outcome == "pending")
            if waits and not new and budget == state.budget:
                return self._result(state)
            if started.agent != self.name:
                raise SetupError(f"Resume run {run_id} with the agent named {started.agent!r}.")
            if started.thread is not None:
                last = await self.journal.last_of_thread(started.user, started.thread)
                if last and last.id != run_id:
                    await lifecycle.end_from_outside(self._idle_run(state), lifecycle.SUPERSEDED)
                    return self._result(state)

            context = await self._context(run_id, started.user, deps)
            if started.had_deps and context.deps is None:
                raise SetupError(
                    f"Run {run_id} had deps, which are never stored: pass deps= again."
                )
            run = self._run(state, context, await self._prepare(context, budget), feed)
            for decision in new:
                await decisions.check(run, decision)
            for event in (Resumed(budget), *new):
                run.record(event)
            if (setup := run.kit.setup_with(started.history)) != state.conversation.setup:
                run.record(Configured(setup))
            await run.commit()
            await lifecycle.drive(run)
        return self._result(state)

    async def _context(self, run_id: str, user: str | None, deps: Any) -> Context:
        if deps is None:
            deps = await resolved(self.deps(user)) if callable(self.deps) else self.deps
        return Context(run_id, user, deps)

    async def _prepare(self, context: Context, budget: Budget) -> Kit:
        """Everything that can be wrong with the set-up raises here, before the first request."""
        model = self.model
        if model is None:
            raise SetupError('No model is chosen: pass Agent("local"), or set PLAINLOOP_MODEL.')
        while model:
            require_price(budget, await model.prepare())
            model = getattr(model, "fallback", None)
        if self._fixed_kit:
            return self._fixed_kit
        given, tools = self.instructions, list[Tool]()
        instructions: Any = await resolved(given(context)) if callable(given) else given
        listed = await resolved(self.tools(context)) if callable(self.tools) else self.tools
        for each in map(_as_tool, listed):
            tools += [each] if isinstance(each, Tool) else await each.list_tools()
        return self._kit(instructions, tools)

    def _kit(self, instructions: str | Instructions, tools: list[Tool]) -> Kit:
        return Kit(
            instructions,
            tools,
            self.output,
            parallel=self.parallel,
            approve_writes=self.approve_writes,
        )

    def _run(self, state: State, context: Context, kit: Kit, feed: Feed | None) -> Run:
        return Run(state, self.journal, kit, self.model, context, self.guard, self.on_event, feed)

    def _idle_run(self, state: State) -> Run:
        return self._run(state, Context(state.id, state.started.user), Kit(), None)

    def _result(self, state: State) -> Result:
        return Result(state, self.output if state.started.agent == self.name else None)


def _as_tool(given: Any) -> Tool | ToolSource:
    return given if hasattr(given, "list_tools") else tool(given)


def _batches(work: Callable[[Feed], Awaitable[Result]]) -> AsyncGenerator[list[Event], None]:
    async def to_the_end(feed: Feed) -> None:
        feed.put((await work(feed)).as_event())

    return Feed().read(to_the_end)


async def _each(batches: AsyncGenerator[list[Event], None]) -> AsyncGenerator[Event, None]:
    async with contextlib.aclosing(batches):
        async for batch in batches:
            for event in batch:
                yield event
