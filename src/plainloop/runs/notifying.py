"""Calling `Agent(notify=)` at least once for each new open item and escalation.

The commit that opens an item also puts a notification into the run's mail. It stays there until a
call has returned, so any process with the agent can try again after a failure or a crash.
"""

import asyncio
import contextlib
import logging
import time

from plainloop._util.aio import FAILURES, call_either, pass_on_cancellation
from plainloop._util.redaction import describe
from plainloop.errors import UnknownRun
from plainloop.events import Ended, Event
from plainloop.protocols import Mail
from plainloop.runs.config import Definition
from plainloop.runs.load import load_state, read_events
from plainloop.runs.result import result_of

log = logging.getLogger("plainloop")

BATCH = 100
TIMEOUT_SECONDS = 10
PAUSES = (0, 0.2, 1)  # before each attempt in a row
LEASE_SECONDS = 3  # it is renewed during a call, so that a crash costs no more than this
MAX_RETRY_SECONDS = 3600


async def send_notifications(agent: Definition, run_id: str = "") -> None:
    """Send the agent's that are due, this run's first. Never raise for a failure to send."""
    due = await agent.journal.due(agent.name, agent.origin, BATCH, kind="notification")
    for mail in sorted(due, key=lambda mail: mail.run_id != run_id):
        if not await send_notification(agent, mail):
            return  # the others would fare no better just now


async def send_notification(agent: Definition, mail: Mail) -> bool:
    """Send one, unless another process is doing so. Return False if that has failed."""
    journal = agent.journal
    lease = mail.replace(due=time.time() + LEASE_SECONDS)
    if not await journal.postpone(mail, lease.due):
        return True
    with contextlib.suppress(UnknownRun):
        event = await _event_of(agent, mail)
        sending = asyncio.ensure_future(_call(agent, event))
        try:
            while not (await asyncio.wait([sending], timeout=LEASE_SECONDS / 3))[0]:
                due = time.time() + LEASE_SECONDS
                if await journal.postpone(lease, due):
                    lease = lease.replace(due=due)
        finally:
            sending.cancel()
        if not sending.result():
            age = time.time() - event.at
            await journal.postpone(lease, time.time() + min(age / 2, MAX_RETRY_SECONDS))
            return False
    await journal.discard(mail)
    return True


async def _event_of(agent: Definition, mail: Mail) -> Event:
    run_id, seq = (mail.body or "").split()
    event = (await read_events(agent.journal, run_id))[int(seq)]
    if isinstance(event, Ended):
        return result_of(agent, await load_state(agent.journal, run_id)).as_event(event)
    return event


async def _call(agent: Definition, event: Event) -> bool:
    if agent.notify is None:  # it has been taken out of the app since
        return True
    for pause in PAUSES:
        await asyncio.sleep(pause)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS) as deadline:
                await call_either(agent.notify, event)
            return True
        except FAILURES as error:
            pass_on_cancellation(error)
            log.warning(
                "notify failed for run %s, and is tried again. %s", event.run_id, describe(error)
            )
            if deadline.expired():
                break
    return False
