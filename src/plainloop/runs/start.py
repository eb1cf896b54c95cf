"""Starting a run, on its own or as the next turn of a thread."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

from plainloop.budget import Limits, with_limits
from plainloop.errors import RunBusy, SetupError, Stop, UnknownRun
from plainloop.events import Configured, Goal, Queued, Started
from plainloop.prompt import Conversation
from plainloop.run import Run, RunConfig, apply_guards
from plainloop.runs import wiring
from plainloop.runs.drive import SUPERSEDED, end_from_outside, end_run, run_to_end, stopped_by
from plainloop.runs.history import Content, read_content, read_history
from plainloop.runs.load import claimed, conversation_before, load_state
from plainloop.runs.stream import EventStream
from plainloop.state import State
from plainloop.tools.tool import Context
from plainloop.tools.toolset import holds_untrusted

if TYPE_CHECKING:
    from plainloop.agent import Agent


async def start_run(
    agent: "Agent", goal: Content, feed: EventStream | None, /, **options: Any
) -> State:
    started, screened, config = await _prepare(agent, goal, feed, **options)
    try:
        if started.thread is None:
            run = begin(started, screened, config, Conversation())
        else:
            run = await _wait_for_turn(started, screened, config)
        await work(agent, run, screened)
    finally:
        await config.journal.release(config.context.run_id)
    return run.state


async def submit_run(agent: "Agent", goal: Content, /, **options: Any) -> str:
    if options.get("deps") is not None:
        raise SetupError(
            "deps cannot travel to a worker: give Agent(deps=) a function of the user."
        )
    started, screened, config = await _prepare(agent, goal, None, runs_here=False, **options)
    started = started.replace(run_id=config.context.run_id, at=time.time())
    while True:
        if started.thread is not None:
            latest = await config.journal.end_of_thread(started.user, started.thread)
            started = started.replace(turn=latest[-1].turn + 1 if latest else 0)
        run = Run(State(started, Conversation()), config)
        run.record(Queued(started, screened if isinstance(screened, Goal) else None))
        try:
            with contextlib.suppress(RunBusy):  # another run has taken that turn
                if isinstance(screened, Stop):
                    await end_run(run, stopped_by(screened))
                await run.commit(durable=True)
                return started.run_id
        finally:
            await config.journal.release(started.run_id)


async def start_submitted(state: State, config: RunConfig) -> Run:
    """Begin a claimed run that was submitted, or raise RunBusy if it is not yet its turn."""
    assert state.goal
    started = state.started.replace(seq=state.seq, budget=state.budget)
    started = started.replace(untrusted=holds_untrusted(started.history, config.toolset))
    return await _take_turn(started, state.goal, config, submitted=True)


async def _prepare(
    agent: "Agent",
    goal: Content,
    feed: EventStream | None,
    /,
    runs_here: bool = True,
    thread: str | None = None,
    history: Iterable[Any] = (),
    user: str | None = None,
    deps: Any = None,
    **limits: Unpack[Limits],
) -> tuple[Started, Goal | Stop, RunConfig]:
    budget, messages = with_limits(agent.budget, limits), read_history(history or ())
    asked = Goal(*read_content(goal))
    if not (asked.text.strip() or asked.media):
        raise SetupError("The goal is empty: say what the agent should do.")
    if messages and thread is not None:
        raise SetupError("Pass thread= or history=, not both: a thread keeps its own history.")
    if not all(
        name is None or (isinstance(name, str) and name.isprintable()) for name in (user, thread)
    ):
        raise SetupError("user and thread must be printable strings: pass str(...) of your id.")

    context = Context(os.urandom(8).hex(), user, deps)
    if runs_here:
        config = await wiring.for_run(agent, context, budget, feed)
    else:  # the worker has the keys and the tools
        config = await wiring.for_submitting(agent, context)
    had_deps, untrusted = config.context.deps is not None, holds_untrusted(messages, config.toolset)
    started = Started(agent.name, budget, user, had_deps, messages, thread, untrusted=untrusted)
    return started, await screen_goal(config, asked), config


async def screen_goal(config: RunConfig, goal: Goal) -> Goal | Stop:
    try:
        return await apply_guards(config, goal)
    except Stop as stop:
        return stop


def begin(
    started: Started, goal: Goal | Stop, config: RunConfig, conversation: Conversation
) -> Run:
    """Record a run's first events. A goal that a guard stopped is not among them."""
    started = started.replace(run_id=config.context.run_id, at=time.time())
    run = Run(State(started, conversation), config)
    run.record(started)
    run.record(Configured(config.toolset.setup_with(started.history)))
    if isinstance(goal, Goal):
        run.record(goal)
    return run


async def work(agent: "Agent", run: Run, goal: Goal | Stop) -> Stop | None:
    if isinstance(goal, Stop):
        await end_run(run, stopped_by(goal))
        return goal
    return await run_to_end(run, agent.think)


async def _wait_for_turn(started: Started, goal: Goal | Stop, config: RunConfig) -> Run:
    give_up, pause = time.monotonic() + max(started.budget.max_seconds, 1), 0.002
    while time.monotonic() < give_up:
        with contextlib.suppress(RunBusy, UnknownRun):  # the run before is at work, or was deleted
            return await _take_turn(started, goal, config, submitted=False)
        await asyncio.sleep(pause := min(pause * 2, 0.05))
    raise RunBusy(f"The thread {started.thread!r} stayed busy for all of max_seconds: try later.")


async def _take_turn(
    started: Started, goal: Goal | Stop, config: RunConfig, *, submitted: bool
) -> Run:
    """Withdraw what the thread's last run left waiting, and follow it; or raise RunBusy."""
    journal, thread = config.journal, started.thread
    earlier = [] if thread is None else await journal.end_of_thread(started.user, thread)
    if submitted:
        earlier = [record for record in earlier if record.turn < started.turn]
    elif earlier:
        started = started.replace(turn=earlier[-1].turn + 1)
    # A run that a worker will do, or take over, keeps its place.
    if any(record.outcome == "running" and record.unstarted for record in earlier):
        raise RunBusy(f"An earlier run of the thread {thread!r} has yet to end.")

    conversation = Conversation()
    async with contextlib.AsyncExitStack() as holding:
        if earlier and not (last := earlier[0]).unstarted:
            if last.outcome == "done":
                before = await load_state(journal, last.id, to_go_on=True)
            else:
                before = await holding.enter_async_context(claimed(journal, last.id, 0))
            if before.queued or (submitted and before.submitted and not before.ended):
                raise RunBusy(f"An earlier run of the thread {thread!r} has yet to end.")
            if before.open_calls or not before.ended:
                quiet = config._replace(feed=None)
                await end_from_outside(before, quiet, SUPERSEDED)
            started, conversation = _following(before, started), before.conversation
            if started.since != before.started.since:  # what a summary has replaced can go
                conversation = await conversation_before(journal, started)
        else:
            started = started.replace(since=started.turn)
        run = begin(started, goal, config, conversation)
        await run.commit()
    return run


def _following(before: State, started: Started) -> Started:
    conversation = before.conversation
    # After a run that did not finish, the same write again is more likely a retry than a wish.
    finished = before.ended is not None and before.ended.outcome == "done"
    return started.replace(
        since=conversation.since,
        position=conversation.position,
        untrusted=conversation.untrusted,
        unsettled=before.writes.handed_on(with_successes=not finished),
        last_model=conversation.model,
        window=conversation.window,
        scale=conversation.scale,
    )
