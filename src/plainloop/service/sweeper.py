"""Taking up what no request asks for: interrupted runs, and mail whose time has come."""

import asyncio
import contextlib
import functools
import logging
import time

from plainloop._util.redaction import describe
from plainloop.errors import RunBusy, StoreError, UnknownRun
from plainloop.protocols import Mail
from plainloop.runs.config import Definition, Host
from plainloop.runs.resume import Occasion, continue_run
from plainloop.runs.service import SETUP_RETRY_SECONDS, act_on_due_mail
from plainloop.service.rights import belongs_to
from plainloop.service.runner import LiveRun, Runner
from plainloop.state import State

log = logging.getLogger("plainloop.service")

DUE_POLL_SECONDS = 0.25
BACKLOG_POLL_SECONDS = 0.02  # while each look finds more to do
SWEEP_SECONDS = 3
BATCH = 50  # pieces of mail begun at one look, so that a backlog does not hold up requests


class Sweeper:
    """Looks at two indexes, so that its cost does not grow with the runs that wait."""

    def __init__(self, agent: Definition, runner: Runner, max_runs: int) -> None:
        self._agent = agent
        self._runner = runner
        self._max_runs = max_runs
        self._under_way: dict[str, LiveRun] = {}  # by run id, or by a notification's number
        self._not_before: dict[str, float] = {}  # the runs that have failed to go on
        self._next_sweep = 0.0

    async def watch(self) -> None:
        """Keep looking, until cancelled."""
        self._next_sweep = 0
        while True:
            begun = 0
            self._under_way = {
                name: live for name, live in self._under_way.items() if not live.is_over
            }
            with contextlib.suppress(StoreError):  # requests report it, and the next look will do
                if time.monotonic() >= self._next_sweep:
                    self._next_sweep = time.monotonic() + SWEEP_SECONDS
                    await self._take_up_interrupted()
                begun = await self._fire_due_mail()
            await asyncio.sleep(BACKLOG_POLL_SECONDS if begun else DUE_POLL_SECONDS)

    async def _take_up_interrupted(self) -> None:
        agent, now = self._agent, time.monotonic()
        self._not_before = {run_id: at for run_id, at in self._not_before.items() if at > now}
        threads = set[object]()
        for record in await agent.journal.running():
            if not belongs_to(agent, record):
                continue
            thread = (record.user, record.thread)
            is_behind_another = record.unstarted and record.thread is not None and thread in threads
            threads.add(thread)
            if is_behind_another or record.id in self._not_before or self._has(record.id):
                continue
            if not await agent.journal.is_held(record.id) and self._room():
                work = functools.partial(self._take_up, record.id, record.thread is not None)
                self._under_way[record.id] = self._runner.launch(work, record.id)

    async def _take_up(self, run_id: str, is_on_thread: bool, host: Host) -> State | None:
        try:
            state = await continue_run(self._agent, run_id, host, Occasion(unasked=True))
        except (RunBusy, UnknownRun, StoreError):
            return None  # a live process has it, or the next sweep will do
        except Exception as error:
            self._not_before[run_id] = time.monotonic() + SETUP_RETRY_SECONDS
            log.error("Run %s cannot go on. %s", run_id, describe(error))
            return None
        if is_on_thread and state.ended:  # the next message may be waiting for its turn
            self._next_sweep = 0
        return state

    async def _fire_due_mail(self) -> int:
        """Begin on the timers, deliveries, starts and notifications that are due; count them."""
        agent, begun = self._agent, 0
        for mail in await agent.journal.due(agent.name, agent.origin, BATCH + self._runner.load):
            assert mail.run_id
            name = f"mail {mail.number}" if mail.kind == "notification" else mail.run_id
            if begun < BATCH and self._room() and not self._has(name):
                work = functools.partial(self._act_on, mail)
                self._under_way[name] = self._runner.launch(work, mail.run_id)
                begun += 1
        return begun

    async def _act_on(self, mail: Mail, host: Host) -> None:
        await act_on_due_mail(self._agent, mail, host)

    def _has(self, name: str) -> bool:
        return name in self._under_way or self._runner.is_working_on(name)

    def _room(self) -> bool:
        return self._runner.load < self._max_runs
