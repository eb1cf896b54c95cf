"""What can be done to a run from outside, by any process: read, list, tell, cancel and delete."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import msgspec

from plainloop._util.redaction import describe
from plainloop.errors import RunBusy, SetupError, Stop, StoreError, UnknownRun
from plainloop.events import Goal
from plainloop.execute import delivery_key
from plainloop.guards import apply_guards, as_guards
from plainloop.mailbox import Sent
from plainloop.messages import Content, as_json, read_content
from plainloop.protocols import Journal, Mail, RunRecord
from plainloop.run import Run
from plainloop.runs import cache
from plainloop.runs.config import Definition, Host, idle_config, with_deps
from plainloop.runs.drive import CANCELLED, driving, watchdogs
from plainloop.runs.load import claimed, find_run, load_outcome, load_state
from plainloop.runs.notifying import send_notification, send_notifications
from plainloop.runs.result import Result, result_of
from plainloop.runs.resume import Occasion, continue_run, resume_run
from plainloop.runs.threads import is_superseded
from plainloop.runs.withdrawing import end_from_outside
from plainloop.state import State
from plainloop.tools.context import Context, check_key

log = logging.getLogger("plainloop")

MAX_MESSAGE_CHARACTERS = 100_000
MAX_UNREAD_MESSAGES = 1000
MAX_DELIVERY_BYTES = 10_000_000
SETUP_RETRY_SECONDS = 60


async def read_result(agent: Definition, run_id: str, wait: float = 0) -> Result:
    """Read a run's result, after waiting up to `wait` seconds while it is running."""
    journal = agent.journal
    give_up = time.monotonic() + wait
    while True:
        while time.monotonic() < give_up and await journal.runs(id=run_id, outcome="running"):
            await asyncio.sleep(0.02)
        state = await load_outcome(journal, run_id)
        if state.id == run_id:
            break
        run_id = state.id
    if state.started.parent or not state.has_items():
        return result_of(agent, state)
    # The index knows what has been said since, and whether a write under way still has a process.
    order = {prefix + call.call.id: n for n, (prefix, _, call) in enumerate(state.walk())}
    items = await journal.pending(run_id=state.id)
    items = [item for item in items if item.id.rsplit("@", 1)[0] in order]
    items.sort(key=lambda item: order[item.id.rsplit("@", 1)[0]])
    return result_of(agent, state, items)


async def send_message(agent: Definition, run_id: str, content: Content, user: str | None) -> bool:
    """Leave a message for a run, and tell whether the run will see it."""
    goal = Goal(*read_content(content))
    if not goal.text.strip():
        raise SetupError("The message is empty: say what the run should hear.")
    if len(goal.text) > MAX_MESSAGE_CHARACTERS:
        raise SetupError(f"A message holds at most {MAX_MESSAGE_CHARACTERS:,} characters.")
    record = await _own_run(agent, run_id, user)
    if record.unstarted and record.outcome == "done":  # its goal answered another run's question
        record = await find_run(agent.journal, (await load_outcome(agent.journal, run_id)).id)
    if record.outcome == "escalated":
        state = await load_state(agent.journal, record.id)
        if await is_superseded(agent.journal, state):
            return False
    if len(await agent.journal.mail(record.id)) >= MAX_UNREAD_MESSAGES:
        raise SetupError(f"Run {run_id} has {MAX_UNREAD_MESSAGES:,} unread messages: resume it.")

    if agent.guard is not None:  # here, so that what it takes out is never stored
        context = await with_deps(agent, Context(record.id, record.user, metadata=record.metadata))
        try:
            goal = await apply_guards(as_guards(agent.guard), goal, context)
        except Stop:
            return False
    body = msgspec.json.encode(Sent(goal, guarded=agent.guard is not None)).decode()
    return await agent.journal.post(Mail(record.id, "message", body))


async def _own_run(agent: Definition, run_id: str, user: str | None) -> RunRecord:
    record = await find_run(agent.journal, run_id, user)
    if record.parent:
        raise SetupError(f"Run {run_id} is a sub-agent's: send to {record.parent} instead.")
    if record.agent != agent.name:
        raise SetupError(f"Send to run {run_id} with the agent named {record.agent!r}.")
    return record


async def store_delivery(agent: Definition, key: str, value: Any) -> str | None:
    """Keep a value for the wait on this key, and return the id of the run that waits, if any."""
    body = as_json(value, "A delivered value", MAX_DELIVERY_BYTES)
    mail = await agent.journal.deliver(delivery_key(agent.name, check_key(key)), body)
    return mail.run_id


async def deliver(agent: Definition, key: str, value: Any, host: Host, deps: Any) -> State | None:
    """Give a wait its value, and go on with its run."""
    run_id = await store_delivery(agent, key, value)
    if run_id is None or await _waits_for_caller(agent.journal, run_id):
        return None
    give_up = time.monotonic() + max(agent.budget.max_seconds, 1)
    while True:
        try:
            return await resume_run(agent, run_id, host, Occasion(deps=deps, only_for_news=True))
        except RunBusy:  # it may pause without having seen the value, so we stay to wake it
            if time.monotonic() > give_up:
                return await load_state(agent.journal, run_id)
            await asyncio.sleep(0.02)


async def _waits_for_caller(journal: Journal, run_id: str) -> bool:
    """Tell whether this is called from inside that run, or from a turn that holds its thread."""
    caller_id = driving.get()
    if not caller_id:
        return False
    if caller_id == run_id:
        return True
    record = await find_run(journal, run_id)
    if record.thread is None:
        return False
    on_its_thread = await journal.runs(id=caller_id, thread=record.thread)
    return any(caller.user == record.user for caller in on_its_thread)


async def act_on_due_mail(agent: Definition, mail: Mail, host: Host) -> None:
    """Send a notification, or go on with the run whose start, timer or delivery is due."""
    assert mail.run_id
    if mail.kind == "notification":
        await send_notification(agent, mail)
        return
    try:
        await continue_run(agent, mail.run_id, host, Occasion(unasked=True))
    except (RunBusy, UnknownRun):  # whoever has it may pause without it, so it comes up again
        await agent.journal.postpone(mail, time.time() + 0.5)
    except StoreError:
        raise
    except Exception as error:
        log.error("Run %s cannot go on. %s", mail.run_id, describe(error))
        await agent.journal.postpone(mail, time.time() + SETUP_RETRY_SECONDS)


async def cancel_run(agent: Definition, run_id: str) -> State:
    """Stop a run in whichever process it is, and withdraw its items. Its doubts stay."""
    journal = agent.journal
    record = await find_run(journal, run_id)
    if record.parent:
        raise SetupError(f"Run {run_id} is a sub-agent's: cancel {record.parent} instead.")
    if record.unstarted and record.outcome == "done":  # its goal answered another run's question
        run_id = (await load_outcome(journal, run_id)).id
    request = Mail(run_id, "cancel", "")
    if driving.get() == run_id:  # from its own tool or watcher, which it would wait for
        await journal.post(request)
        return await load_state(journal, run_id)
    for _ in range(20):  # again and again, since a change of holder drops the request
        await journal.post(request)
        if watchdog := watchdogs.get(run_id):
            watchdog.alert()
        with contextlib.suppress(RunBusy):
            async with claimed(journal, run_id, 0.5) as state:
                if _has_something_to_cancel(state):
                    await end_from_outside(Run(state, idle_config(agent)), CANCELLED)
            if agent.notify:
                await send_notifications(agent, run_id)
            return state
    raise RunBusy(f"The process that has run {run_id} does not respond: stop that process.")


def _has_something_to_cancel(state: State) -> bool:
    if not state.ended:
        return True
    items = [call.waiting for *_, call in state.walk(open_only=True) if call.waiting]
    is_cancelled = state.ended.reason == "cancelled"
    return any(item.kind != "in_doubt" or not is_cancelled for item in items) and not state.closed


async def delete_runs(journal: Journal, records: list[RunRecord], *, by_age: bool = False) -> int:
    """Remove runs for good, and count them. By age, those that are still open are left."""
    if parent := next((record.parent for record in records if record.parent), None):
        raise SetupError(f"A sub-agent's run goes with its parent's: delete {parent} instead.")
    ids = dict.fromkeys(record.id for record in records)
    if by_age:
        kept = {item.run_id for item in await journal.pending()}
        kept |= {record.id for record in records if record.outcome == "running"}
        ids = dict.fromkeys(run_id for run_id in ids if run_id not in kept)
    for doubt in await journal.pending(kind="in_doubt") if ids else ():
        if doubt.run_id in ids:
            raise SetupError(
                f"Run {doubt.run_id} has a write whose outcome is unknown, so nothing was deleted: "
                f"settle or deny its call {doubt.id} first."
            )
    try:
        await journal.delete(list(ids))
    finally:
        cache.clear()
    return len(ids)
