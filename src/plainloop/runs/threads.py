"""Taking turns on a thread.

Turns go in the order of their numbers, which the store gives out once each. Whoever holds the
thread's last run that has begun holds the thread: a new turn does while it begins, and an earlier
run does while it is resumed.
"""

import asyncio
import random
import time
from contextlib import AsyncExitStack

import msgspec

from plainloop.errors import RunBusy, SetupError, Stop
from plainloop.events import (
    Decided,
    Detached,
    Ended,
    Goal,
    HandedOff,
    Queued,
    Received,
    Resumed,
    Started,
)
from plainloop.guards import apply_guards
from plainloop.protocols import Journal, RunRecord
from plainloop.run import Run, RunConfig
from plainloop.runs.catching_up import (
    catch_up,
    is_for_staff,
    load_awaited,
    news_of,
    with_waits,
    with_withdraw,
    withdraw_from_user,
)
from plainloop.runs.config import idle_copy
from plainloop.runs.decisions import Decision, record_decisions, reopen, team_of
from plainloop.runs.drive import SUPERSEDED, begin, end_run, record_setup, stopped_by
from plainloop.runs.handoff import after_handoffs, after_handoffs_in
from plainloop.runs.load import claimed, conversation_before, find_run, left_to_thread, load_state
from plainloop.runs.withdrawing import NEW_MESSAGE, take_last_messages, withdraw_calls
from plainloop.state import State


async def next_turn(journal: Journal, started: Started, *, scheduled: bool = False) -> int:
    """Choose the number of a new run. The journal refuses it if another run is quicker."""
    if started.thread is None:
        return -1 if scheduled else 0
    latest = await journal.end_of_thread(started.user, started.thread)
    if latest:
        await _check_owner(journal, latest[0], started.agent)
    if scheduled:  # it takes its place when its time has come
        return -random.randint(1, 2**30)
    return latest[-1].turn + 1 if latest else 0


async def _check_owner(journal: Journal, last: RunRecord, agent: str) -> None:
    if last.agent == agent:
        return
    if agent not in (await load_state(journal, last.id)).conversation.handoffs:
        raise SetupError(
            f"The thread {last.thread!r} belongs to the agent named {last.agent!r}: give "
            f"{agent!r} a thread of another name, or pass the conversation on with a Handoff."
        )


async def claim_turn(run: Run, held: AsyncExitStack, *, unasked: bool = False) -> State | None:
    """Hold the thread for a run that has not begun, and return the run before; or raise RunBusy."""
    journal, started = run.config.journal, run.state.started
    if started.thread is None:
        return None
    records = await journal.end_of_thread(started.user, started.thread)
    earlier = [record for record in records if record.turn < started.turn]
    busy = RunBusy(f"An earlier run of the thread {started.thread!r} has yet to end.")
    if queued := [each for each in earlier if each.unstarted and each.outcome == "running"]:
        await _pass_over_if_abandoned(run, queued[0], unasked=unasked)
        raise busy
    if not earlier or earlier[0].unstarted:
        return None

    before = await held.enter_async_context(claimed(journal, earlier[0].id, 0))
    # A run that a worker or a server will take over keeps its place.
    will_go_on = unasked and (before.submitted or (before.started.served and started.served))
    if before.queued or (will_go_on and not before.ended):
        raise busy
    return before


async def _is_abandoned(journal: Journal, run_id: str) -> bool:
    return not (await journal.is_held(run_id) or (await load_state(journal, run_id)).submitted)


async def _pass_over_if_abandoned(run: Run, record: RunRecord, *, unasked: bool) -> None:
    """Keep in the conversation, unanswered, a message whose process died while it waited."""
    journal = run.config.journal
    if not await _is_abandoned(journal, record.id):
        return
    if unasked and run.state.started.served:  # the server takes that one up as well, and first
        return
    async with AsyncExitStack() as held:
        state = await held.enter_async_context(claimed(journal, record.id, 0))
        goal = state.goal
        if state.ended or not (state.unstarted and goal):
            return
        abandoned = Run(state, idle_copy(run.config))
        before = await claim_turn(abandoned, held)
        started = await _follow(abandoned, before)
        abandoned.record(started)
        abandoned.record(goal)
        await take_last_messages(abandoned)
        await end_run(abandoned, SUPERSEDED)


async def begin_turn(run: Run, goal: Goal, before: State | None, held: AsyncExitStack) -> Run:
    """Begin a run whose turn it is, and let go of the run before.

    If the goal answers an earlier run's question, return that run instead, ready to go on.
    """
    if before and (asking := await _answer_question(run, goal, before, held)):
        return asking
    started = await _follow(run, before)
    await begin_in_conversation(run, started, goal)
    await run.commit()
    await held.aclose()
    return run


async def begin_in_conversation(run: Run, started: Started, goal: Goal) -> None:
    """Begin a run with the agent that has the conversation, and with news of its earlier runs."""
    conversation = run.state.conversation
    await withdraw_from_user(run.config, started.awaited)
    awaited = await load_awaited(run.config.journal, started.awaited)
    started = _after_late_runs(started, awaited)
    config = await after_handoffs(run.config, started.agent, started.handoffs)
    run.configure(with_withdraw(config, conversation, awaited))

    messages = [*conversation.messages, *started.history] if awaited else []
    shown = {call.id for message in messages for call in message.calls}
    shown |= {message.text for message in messages if message.role == "user"}
    news = news_of(awaited, started.awaited, shown, started.window)
    news = with_waits(news, awaited, started)
    try:
        begin(run, started, await apply_guards(config.later_guards, goal, run.context), news)
    except Stop as stop:
        begin(run, started, None, news)
        await end_run(run, stopped_by(stop))


def _after_late_runs(started: Started, awaited: list[State]) -> Started:
    """Inherit the answers and hand-offs of the thread's runs that went on after its last turn."""
    if started.thread is None:  # a history does not hold them
        return started
    for state in sorted(awaited, key=lambda state: state.at):
        if state.closed and state.closed.outcome == "done":
            started = started.replace(answered_at=max(started.answered_at, state.closed.at))
        for event in state.events:
            is_late = isinstance(event, HandedOff) and event.at > started.awaited[state.id]
            if is_late and started.agent in state.conversation.handoffs:
                started = started.replace(handoffs=state.conversation.handoffs)
    return started


async def _follow(run: Run, before: State | None) -> Started:
    """Give a run the conversation that the run before leaves, and work out what it inherits."""
    started = run.state.started.replace(budget=run.state.budget)
    if not before:
        return started.replace(since=started.turn)
    await _make_way(Run(before, idle_copy(run.config)))

    conversation = left_to_thread(before)
    awaited = conversation.awaited
    left = before.detached or before.closed or before.ended
    if left and (before.has_items() or before.at > left.at or _has_decided_since(before, left.at)):
        awaited = awaited | {before.id: left.at}
    answered_at = before.started.answered_at
    if before.closed and before.closed.outcome == "done":
        answered_at = before.closed.at
    started = started.replace(
        since=conversation.since,
        position=conversation.position,
        untrusted=conversation.untrusted,
        answered_at=answered_at,
        awaited=awaited,
        handoffs=conversation.handoffs,
        last_model=conversation.model,
        window=conversation.window,
        scale=conversation.scale,
        learned=conversation.learned,
    )
    if started.since != before.started.since:  # what a summary has replaced can go
        conversation = await conversation_before(run.config.journal, started)
    run.state.conversation = conversation
    return started


def _has_decided_since(state: State, at: float) -> bool:
    return any(call.changed_at > at for *_, call in state.walk())


async def _make_way(run: Run) -> None:
    """Close a run's calls for a new message, except those that wait for staff or an event."""
    state, journal = run.state, run.config.journal
    if state.closed or state.detached:
        return
    has_mail = any(mail.kind == "message" for mail in await journal.close_mailbox(state.id))
    if state.ended and not (state.open_calls or has_mail):
        return

    was_pending = state.ended is not None and state.ended.outcome == "pending"
    run.record(Resumed(state.budget))
    await take_last_messages(run)
    # A run that was stopped does not go on just because its doubt is settled.
    ended = await withdraw_calls(
        run,
        lambda path, item: is_for_staff(path, item) and (was_pending or item.kind != "in_doubt"),
        NEW_MESSAGE,
    )
    if ended.outcome == "pending":
        run.record(Detached())
        await journal.close_mailbox(state.id, closed=False)
    await end_run(run, ended)


async def _answer_question(run: Run, goal: Goal, before: State, held: AsyncExitStack) -> Run | None:
    """Take the goal as the answer to the thread's oldest open question, if it has one."""
    journal, state = run.config.journal, run.state
    candidates = [*await load_awaited(journal, before.conversation.awaited), before]
    for each in candidates if state.events else ():
        if seq := _seq_of_answer(each, state.id):  # a crash came before the next commit
            await end_run(run, Ended("done", forwarded_to=(each.id, seq)))
            return run
    asking = next((each for each in candidates if _first_question(each)), None)
    if not asking or asking.started.agent != state.started.agent:
        return None
    if asking is not before:
        asking = await held.enter_async_context(claimed(journal, asking.id))
    if not (question := _first_question(asking)):
        return None

    context = msgspec.structs.replace(
        run.context, run_id=asking.id, metadata=asking.started.metadata
    )
    other = Run(asking, await resumed_config(run.config._replace(context=context), asking))
    try:
        goal = await apply_guards(other.config.later_guards, goal, context)
    except Stop as stop:  # the question stays open
        run.record(Queued(state.started, None, held=True))
        await end_run(run, stopped_by(stop))
        return run
    if not state.events:  # so that the message has an id and a place, like any other
        run.record(Queued(state.started, goal, held=True))
        await run.commit()

    seq = asking.seq
    reopen(other)
    await take_last_messages(other, sent_to=state.id)
    answer = question.event.replace(by=state.started.user, text=goal.text, source=state.id)
    await record_decisions(await team_of(other), [question._replace(event=answer)])
    if goal.media:
        other.record(Received("[These go with the answer.]", goal.media))
    await catch_up(other)
    record_setup(other)
    await other.commit()
    await end_run(run, Ended("done", forwarded_to=(asking.id, seq)))
    return other


def _first_question(top: State) -> Decision | None:
    for _, state, call in top.walk(open_only=True):
        if call.waiting and call.waiting.kind == "question":
            return Decision(state, call, Decided(call.waiting.id, "settled", is_json=False))
    return None


def _seq_of_answer(top: State, source: str) -> int | None:
    """Find where a run was reopened, if the goal of this other run has answered it already."""
    if not any(call.decided and call.decided.source == source for *_, call in top.walk()):
        return None
    return top.resumed.seq if top.resumed else None


async def resumed_config(config: RunConfig, state: State) -> RunConfig:
    """Fit an agent's config to a run that goes on: its hand-offs, and the tools it has gained."""
    config = await after_handoffs_in(config, state)
    return with_withdraw(config, state.conversation, [])


async def claim_to_resume(
    journal: Journal, record: RunRecord, held: AsyncExitStack, patience: float
) -> State:
    """Hold a run and its thread, once the messages sent before now have had their turn."""
    if record.thread is None or record.unstarted:
        return await held.enter_async_context(claimed(journal, record.id))
    asked_at, pause = time.time(), 0.002
    give_up = time.monotonic() + patience
    while True:
        try:
            async with AsyncExitStack() as attempt:
                state = await _claim_with_thread(journal, record, attempt, asked_at)
                held.push_async_exit(attempt.pop_all())
                return state
        except RunBusy:
            record = await find_run(journal, record.id)
            is_at_work = record.outcome == "running" and await journal.is_held(record.id)
            if is_at_work or time.monotonic() >= give_up:
                raise
        await asyncio.sleep(pause := min(pause * 2, 0.05))


async def _claim_with_thread(
    journal: Journal, record: RunRecord, held: AsyncExitStack, asked_at: float
) -> State:
    assert record.thread is not None
    busy = RunBusy(f"The thread {record.thread!r} is busy with a later message: try again soon.")
    last, *queued = await journal.end_of_thread(record.user, record.thread)
    # A run that is under way goes first, since the queued ones may be waiting for it.
    for each in queued if record.outcome != "running" else ():
        is_ahead = each.outcome == "running" and each.started <= asked_at
        if is_ahead and not await _is_abandoned(journal, each.id):
            raise busy
    if last.id != record.id:
        later = await held.enter_async_context(claimed(journal, last.id, 0))
        if later.queued and record.outcome != "running":
            raise busy
    state = await held.enter_async_context(claimed(journal, record.id))
    if (await journal.end_of_thread(record.user, record.thread))[0].id != last.id:
        raise busy
    return state


async def is_superseded(journal: Journal, state: State) -> bool:
    """Tell whether the thread has gone on without leaving this run anything to go on with."""
    started = state.started
    if started.thread is None or started.turn < 0 or state.detached or state.closed:
        return False
    last = (await journal.end_of_thread(started.user, started.thread))[0]
    return last.turn > started.turn and not last.unstarted
