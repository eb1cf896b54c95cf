"""Going on with a run: after a person's decision, with a larger budget, or after a crash."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from plainloop.budget import Limits, with_limits
from plainloop.errors import RunBusy, SetupError
from plainloop.events import Budget, Configured, Ended, Queued, Resumed
from plainloop.journal import Journal
from plainloop.run import Run
from plainloop.runs import decisions, wiring
from plainloop.runs.decisions import Approvals, Decision, Denials
from plainloop.runs.drive import SUPERSEDED, end_from_outside, run_to_end
from plainloop.runs.load import claimed, follow_events, load_state, unknown_run
from plainloop.runs.start import start_submitted
from plainloop.runs.stream import EventStream
from plainloop.state import State
from plainloop.tools.tool import Context

if TYPE_CHECKING:
    from plainloop.agent import Agent

MAX_CRASHES = 3
WORKER_PATIENCE_SECONDS = 3


async def resume_run(
    agent: "Agent", run_id: str, feed: EventStream | None, /, **options: Any
) -> State:
    """Work on the run here; or, if it was submitted, hand it to the workers and follow it."""
    state = await continue_run(agent, run_id, feed, hand_over=True, **options)
    if not state.queued:
        return state
    give_up = time.monotonic() + WORKER_PATIENCE_SECONDS
    while not await agent.journal.read(run_id, state.seq):
        if time.monotonic() > give_up:  # there is no worker with room
            with contextlib.suppress(RunBusy):
                return await continue_run(agent, run_id, feed, deps=options.get("deps"))
        await asyncio.sleep(0.02)
    async for events in follow_events(agent.journal, run_id, state.seq):
        for event in events:
            if feed and not isinstance(event, Ended):
                feed.put(event)
    return await load_state(agent.journal, run_id)


async def continue_run(
    agent: "Agent",
    run_id: str,
    feed: EventStream | None = None,
    /,
    *,
    hand_over: bool = False,
    only_if_running: bool = False,
    approve: Approvals = (),
    deny: Denials = (),
    results: Mapping[Any, Any] | None = None,
    by: str | None = None,
    user: str | None = None,
    deps: Any = None,
    **limits: Unpack[Limits],
) -> State:
    """Claim a run, record the decisions, and drive it. A worker passes `only_if_running`."""
    journal = agent.journal
    if not (isinstance(run_id, str) and await journal.runs(id=run_id, user=user)):
        raise unknown_run(run_id)
    async with claimed(journal, run_id) as state:
        started, budget = state.started, with_limits(state.budget, limits)
        if state.is_final or (only_if_running and state.ended):
            return state
        named = decisions.read(state, approve, deny, results, by)
        new = [decision for decision in named if decision.is_new]
        has_news = new or budget != state.budget
        if state.ended and not has_news and (named or state.ended.outcome == "pending"):
            return state
        if started.parent:
            raise SetupError(f"Run {run_id} is a sub-agent's: resume {started.parent} instead.")
        if started.agent != agent.name:
            raise SetupError(f"Resume run {run_id} with the agent named {started.agent!r}.")
        if ended := await _cannot_go_on(journal, state):
            await end_from_outside(state, wiring.idle(agent), ended)
            return state

        config = await wiring.for_run(agent, Context(run_id, started.user, deps), budget, feed)
        if started.had_deps and config.context.deps is None:
            raise SetupError(f"Run {run_id} had deps, which are never stored: pass deps= again.")
        if state.unstarted:
            state.budget = budget
            run = await start_submitted(state, config)
        else:
            await _decide(run := Run(state, config), budget, new)
            if hand_over and state.submitted and deps is None:
                run.record(Queued())
                await run.commit()
                return state
        await run_to_end(run, agent.think)
    return run.state


async def _cannot_go_on(journal: Journal, state: State) -> Ended | None:
    started = state.started
    if started.thread is not None:
        latest = (await journal.end_of_thread(started.user, started.thread))[0]
        if latest.turn > started.turn and not latest.unstarted:
            return SUPERSEDED
    if resumption(state, state.budget).crashes > MAX_CRASHES:
        return Ended("escalated", "crashing", "Its process died again and again at the same point.")
    return None


def resumption(state: State, budget: Budget) -> Resumed:
    progress = state.total().steps + sum(bool(p.finished) for *_, p in state.walk())
    if state.ended or state.queued:
        return Resumed(budget, 0, progress)
    last = state.resumed
    before = last.crashes if last and last.progress == progress else 0
    return Resumed(budget, before + 1, progress)


async def reopen(run: Run, budget: Budget, decided: list[Decision]) -> None:
    run.record(resumption(run.state, budget))
    for decision in decided:
        run.record(decision.event)
    setup = run.toolset.setup_with(run.state.started.history)
    if setup != run.state.conversation.setup:
        run.record(Configured(setup))
    await run.commit()


async def _decide(run: Run, budget: Budget, decided: list[Decision]) -> None:
    """Check all of the decisions, then record each with the run or sub-agent that asked."""
    runs = await _with_sub_agents(run) if decided else {}
    for decision in decided:
        if decision.state not in runs:
            raise SetupError(f"The sub-agent {decision.state.started.agent} is no longer a tool.")
        await decisions.check(decision, runs[decision.state].config)

    await reopen(run, budget, [decision for decision in decided if decision.state is run.state])
    for state in dict.fromkeys(d.state for d in decided if d.state is not run.state):
        async with claimed(run.config.journal, state.id):
            await reopen(runs[state], state.budget, [d for d in decided if d.state is state])


async def _with_sub_agents(run: Run) -> dict[State, Run]:
    runs = {run.state: run}
    for _, state, progress in run.state.walk(open_only=True):
        tool = runs[state].toolset.tools.get(progress.call.name) if state in runs else None
        if progress.child and tool and tool.agent:
            config = await wiring.for_child(tool.agent, progress.child.id, runs[state])
            runs[progress.child] = Run(progress.child, config)
    return runs
