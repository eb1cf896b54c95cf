"""Taking a run's mail: messages from `send`, and what its waits were waiting for.

A piece of mail is marked as taken in the same commit as the events that it causes. So a crash can
neither lose it nor apply it twice.
"""

import itertools
import time

import msgspec

from plainloop.errors import Stop
from plainloop.events import Asked, CallFinished, CaughtUp, Event, Goal, Received
from plainloop.execute import finish, success
from plainloop.guards import apply_guards
from plainloop.messages import Value
from plainloop.protocols import Mail
from plainloop.run import Run
from plainloop.state import CallState

TIME_IS_UP = ""  # the body that a wait gives itself, so that a late delivery finds its key used
WITHHELD = "[A message from the user was withheld by a guard.]"


class Sent(Value, frozen=True):
    """The body of a message."""

    goal: Goal
    guarded: bool = False  # it has passed the guards of the run's first agent already


async def take_mail(run: Run) -> None:
    """Apply new messages, and the deliveries and timeouts for this run's own waits."""
    mail = await take_messages(run.top)
    for parent, child in itertools.pairwise([*reversed(run.above), run]):
        async with run.team.reading_mail:
            await _pass_down(parent, child)
    deliveries = {each.key: each for each in mail}
    for call in list(run.state.open_calls.values()):
        if (item := call.waiting) and is_ripe(item, deliveries.get(item.key)):
            await _end_wait(run, call, deliveries[item.key])


async def take_messages(run: Run, sent_to: str | None = None) -> list[Mail]:
    """Record the messages for a top run, or for one that it stands in for. Return all that mail."""
    async with run.team.reading_mail:  # sub-agents side by side must not take one twice
        mail = await run.config.journal.mail(sent_to or run.state.id)
        for each in mail:
            if each.kind == "message" and each.number not in run.taken:
                await _receive(run, each)
        if run.taken:
            await run.commit()
    return mail


async def _receive(run: Run, mail: Mail) -> None:
    sent = msgspec.json.decode(mail.body or "", type=Sent)
    guards = run.config.later_guards if sent.guarded else run.config.guards
    try:
        goal = await apply_guards(guards, sent.goal, run.context)
    except Stop:
        run.taken.append(mail.number)  # or it would stop the run again on each resume
        raise
    run.record(Received(goal.text, goal.media))
    run.taken.append(mail.number)


async def _pass_down(parent: Run, child: Run) -> None:
    """Copy the messages and the news that have reached a run since it started its sub-agent."""
    since: list[Event] | None = None
    for event in parent.state.events:
        if since is None and getattr(event, "child", None) == child.state.id:
            since = []
        elif since is not None and isinstance(event, Received):
            since.append(event)
        elif since is not None and isinstance(event, CaughtUp) and event.text:
            since.append(CaughtUp(event.text, untrusted=event.untrusted))
    heard = sum(isinstance(event, Received | CaughtUp) for event in child.state.events)
    for event in (since or [])[heard:]:
        if isinstance(event, Received):
            await _receive_from_above(parent, child, event)
        else:
            child.record(event)


async def _receive_from_above(parent: Run, child: Run, message: Received) -> None:
    guards = [each for each in child.config.guards if each not in parent.config.guards]
    try:
        goal = await apply_guards(guards, Goal(message.text, message.media), child.context)
    except Stop:
        child.record(Received(WITHHELD))  # or it would stop the run again on each resume
        raise
    child.record(Received(goal.text, goal.media))


def is_ripe(item: Asked, mail: Mail | None) -> bool:
    """Tell whether a wait has its delivery, or has reached its time."""
    if mail is None:
        return False
    return mail.body is not None or (item.due is not None and item.due <= time.time())


async def _end_wait(run: Run, call: CallState, mail: Mail) -> None:
    item = call.waiting
    assert item
    body = mail.body
    if body is None:  # a delivery may yet win the race for the key
        body = (await run.config.journal.deliver(item.key, TIME_IS_UP)).body
    tool = run.tool_of(call)
    if body:
        result = await success(call, tool, msgspec.json.decode(body))
        result = result.replace(untrusted=tool is None or tool.untrusted)
    elif item.kind == "timer":
        result = CallFinished(call.call.id, call.call.name, "The time has come.")
    else:
        text = "The wait timed out: nothing was delivered in time."
        result = CallFinished(call.call.id, call.call.name, text, "failed")
    try:
        await finish(run, result)
    finally:
        if call.finished:
            run.taken.append(mail.number)
    await run.commit()
