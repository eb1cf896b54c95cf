"""Closing calls of a run that nobody is working on: on a cancellation, or for a new message."""

import contextlib
from collections.abc import Callable

from plainloop import mailbox
from plainloop.errors import Stop
from plainloop.events import Asked, Decided, Ended, Resumed
from plainloop.execute import record_result
from plainloop.gate import closing_result
from plainloop.run import Run
from plainloop.runs.config import under
from plainloop.runs.drive import SUPERSEDED, end_run
from plainloop.runs.load import claimed
from plainloop.state import CallState

NEW_MESSAGE = "It was withdrawn, because the user sent a new message first."

Stays = Callable[[str, Asked], bool]  # given the path of an item's call, and the item


async def end_from_outside(run: Run, ended: Ended, by: str | None = None) -> None:
    """End a claimed run and its sub-agents. Their calls stay open, so it can be resumed."""
    run.record(Resumed(run.state.budget, by=by))
    for call in run.state.open_calls.values():
        if call.child and not call.child.is_final:
            await run.commit()  # or a crash could leave it waiting for an item that is gone
            async with claimed(run.config.journal, call.child.id) as child:
                await end_from_outside(Run(child, under(run, call.call.id, run.config)), ended)
            run.state.adopt(call, child)
    await end_run(run, ended)


async def withdraw_calls(run: Run, stays: Stays, why: str) -> Ended:
    """Close a reopened run's calls, other than the items that stay. Return how it should end.

    A doubt is closed as a call, but stays open as an item.
    """
    any_stays = any(
        call.waiting and stays(run.config.prefix + prefix + call.call.id, call.waiting)
        for prefix, _, call in run.state.walk(open_only=True)
    )
    for call in list(run.state.open_calls.values()):
        if call.child and not call.child.is_final:
            keeps = await _withdraw_in_child(run, call, stays, why)
        elif item := call.waiting:
            keeps = stays(run.config.prefix + call.call.id, item)
            if not keeps and item.kind != "in_doubt":
                run.record(Decided(item.id, "withdrawn", text=why))
        else:  # a model can make a dropped call again; a graph cannot, nor should a person have to
            keeps = any_stays and bool(call.decided or not call.by_model)
        if not keeps:
            # The tool may be gone, so a result that a person recorded is taken for untrusted.
            record_result(run, closing_result(call, why, untrusted=True))
    return Ended("pending") if any_stays else SUPERSEDED


async def _withdraw_in_child(run: Run, call: CallState, stays: Stays, why: str) -> bool:
    assert call.child
    await run.commit()  # or a crash could leave it waiting for an item that is gone
    async with claimed(run.config.journal, call.child.id) as state:
        child = Run(state, under(run, call.call.id, run.config))
        child.record(Resumed(state.budget))
        ended = await withdraw_calls(child, stays, why)
        await end_run(child, ended)
    run.state.adopt(call, state)
    return ended.outcome == "pending"


async def withdraw_and_end(run: Run, stays: Stays, why: str) -> None:
    run.record(Resumed(run.state.budget))
    ended = await withdraw_calls(run, stays, why)
    if ended.outcome != "pending":  # the conversation's next turn is told of these
        await take_last_messages(run)
    await end_run(run, ended)


async def take_last_messages(run: Run, sent_to: str | None = None) -> None:
    """Close the run's mailbox, or another's, and record the messages that it has accepted."""
    await run.config.journal.close_mailbox(sent_to or run.state.id)
    while True:
        with contextlib.suppress(Stop):  # a guard has stopped one of them
            await mailbox.take_messages(run, sent_to)
            return
