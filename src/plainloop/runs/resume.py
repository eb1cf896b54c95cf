"""Going on with a run: after a decision or a delivery, with a larger budget, or after a crash."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, Generic, NamedTuple

from plainloop._util.text import encodable
from plainloop.budget import Limits, with_limits
from plainloop.errors import RunBusy, SetupError, Stop
from plainloop.events import Budget, Decided, Ended, Queued
from plainloop.protocols import Journal, Mail
from plainloop.run import Run, RunConfig
from plainloop.runs import decisions, threads
from plainloop.runs.catching_up import catch_up
from plainloop.runs.config import Definition, Host, config_for, idle_config, with_client_tools
from plainloop.runs.decisions import Approvals, Decision, Denials
from plainloop.runs.drive import (
    end_run,
    record_setup,
    resumption,
    run_to_end,
    stopped_by,
)
from plainloop.runs.linking import link_history
from plainloop.runs.load import find_run, follow_events, load_outcome, load_state
from plainloop.runs.notifying import send_notifications
from plainloop.runs.withdrawing import NEW_MESSAGE, end_from_outside, withdraw_and_end
from plainloop.state import State
from plainloop.tools.context import Context, Deps

MAX_CRASHES = 3
WORKER_PATIENCE_SECONDS = 3

CRASHING = Ended("escalated", "crashing", "Its process died again and again at the same point.")


class ResumeOptions(Limits, Generic[Deps], total=False):
    approve: Approvals
    deny: Denials
    results: Mapping[Any, Any] | None
    by: str | None
    user: str | None
    deps: Deps | None


class Occasion(NamedTuple):
    """Why a run is taken up."""

    decided: tuple[Decided, ...] = ()
    limits: Limits | None = None
    deps: Any = None
    # Nobody has asked for this run: it goes on only if it was interrupted, or if its mail is due.
    unasked: bool = False
    only_for_news: bool = False  # an escalated run is not simply tried again
    hand_over: bool = False  # a submitted run goes back to the workers
    stay_stopped: bool = False  # settling a doubt does not restart a run that has escalated
    by: str | None = None  # who asks for it, if they decide no item


def occasion_of(run_id: str, options: ResumeOptions) -> Occasion:
    given: dict[str, Any] = dict(options)
    given.pop("user", None)
    by = given.pop("by", None)
    decided = decisions.as_events(
        run_id,
        approve=given.pop("approve", ()),
        deny=given.pop("deny", ()),
        results=given.pop("results", None),
        by=by,
    )
    deps = given.pop("deps", None)
    who = None if decided or by is None else encodable(str(by))
    return Occasion(tuple(decided), Limits(**given), deps, by=who)  # type: ignore[typeddict-item]


async def resume_run(agent: Definition, run_id: str, host: Host, occasion: Occasion) -> State:
    """Work on the run here; or, if it was submitted, hand it to the workers and follow it."""
    state = await continue_run(agent, run_id, host, occasion._replace(hand_over=True))
    if not (state.queued and state.queued.is_for_workers):
        return state
    give_up = time.monotonic() + WORKER_PATIENCE_SECONDS
    while not await agent.journal.read(run_id, state.seq):
        if time.monotonic() > give_up:  # there is no worker with room
            with contextlib.suppress(RunBusy):
                return await continue_run(agent, run_id, host, Occasion(deps=occasion.deps))
        await asyncio.sleep(0.02)
    return await relay(agent.journal, run_id, host, start=state.seq)


async def relay(journal: Journal, run_id: str, host: Host, *, start: int) -> State:
    """Follow a run that works elsewhere to its end, and stream its events."""
    async for events in follow_events(journal, run_id, start):
        for event in events:
            if host.stream and not isinstance(event, Ended):
                host.stream.put(event)
    return await load_outcome(journal, run_id)


async def continue_run(agent: Definition, run_id: str, host: Host, occasion: Occasion) -> State:
    """Claim a run, record what is new for it, and drive it. With nothing new, change nothing."""
    journal = agent.journal
    record = await find_run(journal, run_id)
    state = await load_state(journal, run_id) if record.thread is not None else None
    # On a thread, look first, so that a repeated click does not wait for a turn.
    if state is None or await _has_work(agent, state, occasion):
        async with AsyncExitStack() as held:
            patience = 0 if occasion.unasked else max(agent.budget.max_seconds, 1)
            state = await threads.claim_to_resume(journal, record, held, patience)
            had_doubts = any(call.in_doubt for *_, call in state.walk())
            if await _has_work(agent, state, occasion):
                state = await _work(agent, Run(state, idle_config(agent, host)), host, occasion)
        if had_doubts:
            await _release_held_calls(agent, state, host, occasion)
    await _clear_stale_mail(journal, state)
    if agent.notify:
        await send_notifications(agent, run_id)
    forwarded = state.ended and state.ended.forwarded_to
    return await load_outcome(journal, state.id) if forwarded else state


async def _has_work(agent: Definition, state: State, occasion: Occasion) -> bool:
    started, journal = state.started, agent.journal
    budget = with_limits(state.budget, occasion.limits or {})
    if occasion.unasked and started.origin not in ("", agent.origin):
        return False  # it is another app's, which has kept the default name too
    if decisions.new_decisions(state, list(occasion.decided)):
        return True
    if state.is_final:  # but a doubt that was run again may have begun a wait
        return state.has_items() and bool(decisions.ripe_waits(state, await journal.mail(state.id)))
    if not state.ended:
        return not (state.queued and (state.queued.until or 0) > time.time())
    if budget != state.budget or await decisions.lapsed_items(journal, state):
        return True
    if decisions.ripe_waits(state, await journal.mail(state.id)):
        return True
    is_retry = not (occasion.decided or occasion.unasked or occasion.only_for_news)
    return is_retry and state.ended.outcome == "escalated"


async def _work(agent: Definition, run: Run, host: Host, occasion: Occasion) -> State:
    state, journal = run.state, agent.journal
    if state.started.parent:
        raise SetupError(f"Run {state.id} is a sub-agent's: resume {state.started.parent} instead.")
    if state.started.agent != agent.name:
        raise SetupError(f"Resume run {state.id} with the agent named {state.started.agent!r}.")
    if await threads.is_superseded(journal, state):
        await withdraw_and_end(run, lambda *_: False, NEW_MESSAGE)
        if not occasion.decided:
            return state
    elif resumption(state).crashes > MAX_CRASHES and not occasion.decided:
        await end_from_outside(run, CRASHING)
        return state

    budget = with_limits(state.budget, occasion.limits or {})
    if state.unstarted:
        return await _start_queued(agent, run, host, occasion, budget)
    await _go_on(agent, run, host, occasion, budget)
    return state


async def _go_on(
    agent: Definition, run: Run, host: Host, occasion: Occasion, budget: Budget
) -> None:
    state, journal, stopped = run.state, agent.journal, run.state.ended
    decided = decisions.new_decisions(state, list(occasion.decided))
    only_settles = bool(decided) and all(map(_only_settles, decided))
    is_stopped = occasion.stay_stopped and stopped is not None and stopped.outcome == "escalated"
    only_records = only_settles and (state.is_final or is_stopped)
    if state.closed:
        await journal.close_mailbox(state.id)

    if occasion.unasked:  # first, so that a death inside the app's own set-up counts as a crash
        decisions.reopen(run, budget)
        if host.is_worker and not state.submitted:  # so that another takes over if this one dies
            run.record(Queued())
            decisions.reopen(run, budget)
        await run.commit()
    if not only_records:
        config = await _config(agent, state, host, occasion, budget)
        run.configure(await threads.resumed_config(config, state))
    team = await decisions.team_of(run)
    for decision in decided:
        await decisions.check(decision, team[decision.state])
    decided = [await decisions.with_guarded_answer(decision, run) for decision in decided]
    if not occasion.unasked:
        decisions.reopen(run, budget, by=occasion.by)

    try:
        await decisions.record_decisions(team, decided)
        if not (only_records or state.closed):
            if lapsed := await decisions.lapsed_items(journal, state):
                await decisions.record_decisions(team, lapsed)
            await catch_up(run)
            record_setup(run)
    except Stop as stop:  # a guard has stopped a message or a delivery
        await end_run(run, stopped_by(stop))
        return

    if only_records and stopped and not state.closed:
        await end_run(run, stopped)
    elif occasion.hand_over and state.submitted and occasion.deps is None and not state.closed:
        run.record(Queued())
        await run.commit()
    else:
        await run.commit()
        await run_to_end(run)


def _only_settles(decision: Decision) -> bool:
    return decision.is_about_a_doubt and decision.event.verdict != "approved"


async def _start_queued(
    agent: Definition, run: Run, host: Host, occasion: Occasion, budget: Budget
) -> State:
    """Begin a run that was queued, or raise RunBusy if it is not yet its turn."""
    state, journal, goal = run.state, agent.journal, run.state.goal
    assert goal
    if state.started.turn < 0:  # its time has come, so it joins the queue
        turn = await threads.next_turn(journal, state.started)
        started = state.started.replace(turn=turn, at=time.time())
        if state.ended:
            decisions.reopen(run, budget)
        run.record(Queued(started, goal, held=True))
        await run.commit()

    async with AsyncExitStack() as held:
        try:
            before = await threads.claim_turn(
                run, held, unasked=occasion.unasked or state.submitted
            )
        except RunBusy:
            if state.submitted and not (state.queued and state.queued.is_for_workers):
                run.record(Queued())
                await run.commit()
            raise
        if occasion.unasked or state.ended or budget != state.budget:
            decisions.reopen(run, budget)
            await run.commit()
        run.configure(await _config(agent, state, host, occasion, budget))
        state.started = state.started.replace(origin=agent.origin)
        if state.started.history:
            state.started = await link_history(journal, state.started, run.toolset)
        run = await threads.begin_turn(run, goal, before, held)
        if not run.state.ended:
            await run_to_end(run)
    return run.state


async def _config(
    agent: Definition, state: State, host: Host, occasion: Occasion, budget: Budget
) -> RunConfig:
    started = state.started
    metadata = copy.deepcopy(started.metadata)
    context = Context(
        state.id, started.user, occasion.deps, metadata=metadata, served=started.served
    )
    config = await config_for(agent, context, budget, host)
    if started.had_deps and config.context.deps is None:
        raise SetupError(f"Run {state.id} had deps, which are never stored: pass deps= again.")
    return with_client_tools(config, started.client_tools)


async def _release_held_calls(
    agent: Definition, state: State, host: Host, occasion: Occasion
) -> None:
    """Go on with the conversation's other runs, whose calls only a settled doubt held."""
    items = await agent.journal.pending(conversation=state.conversation_id, kind="approval")
    news = Occasion(deps=occasion.deps, only_for_news=True, hand_over=occasion.hand_over)
    for run_id in dict.fromkeys(item.run_id for item in items if item.run_id != state.id):
        with contextlib.suppress(RunBusy, SetupError):  # then it goes on when it is resumed
            if await decisions.lapsed_items(agent.journal, await load_state(agent.journal, run_id)):
                await continue_run(agent, run_id, host._replace(stream=None), news)


async def _clear_stale_mail(journal: Journal, state: State) -> None:
    """Keep the workers from coming back for a start or a wait that is no longer there."""
    if not state.ended and state.started.turn < 0:
        return
    keys = {call.waiting.key for *_, call in state.walk() if call.waiting}
    for mail in await journal.mail(state.id):
        if mail.kind == "start":
            await journal.discard(mail)
        # Its call may yet be made again, after a crash. Then it waits on the key anew.
        elif mail.kind == "delivery" and mail.key not in keys and state.ended and _is_due(mail):
            await journal.postpone(mail, None)


def _is_due(mail: Mail) -> bool:
    return mail.due is not None and mail.due <= time.time()
