"""`RunService`. Its methods check the caller's rights, and show only what is theirs."""

import asyncio
import contextlib
import contextvars
import functools
import math
import time
import weakref
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Unpack

from plainloop.agent import Agent
from plainloop.budget import Limits
from plainloop.errors import PlainloopError, RunBusy, SetupError
from plainloop.events import Decided, Ended, Event
from plainloop.messages import Content, Json
from plainloop.protocols import Filters, PendingFilters, RunRecord
from plainloop.run import Run
from plainloop.runs import decisions
from plainloop.runs.config import Host, idle_config
from plainloop.runs.drive import CANCELLED
from plainloop.runs.linking import reply_records
from plainloop.runs.load import claimed, find_run, load_outcome, load_state, unknown_run
from plainloop.runs.result import Result, result_of, said_to_user
from plainloop.runs.resume import Occasion, continue_run, relay
from plainloop.runs.service import store_delivery
from plainloop.runs.start import SubmitOptions, hash_key, start_run, submit_run
from plainloop.runs.withdrawing import end_from_outside
from plainloop.service import retries, views
from plainloop.service.errors import Overloaded, VoidText
from plainloop.service.fitness import check_fit_to_serve
from plainloop.service.forms import Answers
from plainloop.service.rights import Caller, Rights, check_answers, check_decisions, require_staff
from plainloop.service.runner import START, Cursor, LiveRun, RunHandle, Runner
from plainloop.service.speech import Speech
from plainloop.service.sweeper import Sweeper
from plainloop.state import State

MAX_RUNS = 1000
BUSY_SECONDS = 10


class RunService:
    """Starts, follows, decides and lists an agent's runs for callers of any door.

    A method that acts on a run takes the `RunHandle` that `start` or `find` gave the same caller.
    It returns once its change is on record, and the run goes on in the background.

    Args:
        secret: Signs the run ids of callers with no name. The default is kept in the store.
        workers: Hand runs to `plainloop worker`, and do none here.
        sweeps: Take up interrupted runs and due mail, unless workers do.
        max_runs: More runs at once are refused with `Overloaded`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        secret: str | None = None,
        workers: bool = False,
        sweeps: bool = True,
        max_runs: int = MAX_RUNS,
    ) -> None:
        check_fit_to_serve(agent)
        self.agent = agent
        self.workers = workers
        self.max_runs = max_runs
        self.rights = Rights(agent, secret)
        self._runner = Runner(agent)
        self._sweeper = Sweeper(agent, self._runner, max_runs) if sweeps and not workers else None
        self._sweeping: asyncio.Task[None] | None = None
        self._is_closed = False
        self._deciding = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def open(self) -> None:
        """Start the sweeper on the running event loop, also after `close`."""
        self._is_closed = False
        self._runner.reopen()
        self.keep_sweeping()

    def keep_sweeping(self) -> None:
        """Start the sweeper if it is not running, unless the service is closed."""
        task = self._sweeping
        is_alive = task and not (task.done() or task.get_loop().is_closed())
        if self._sweeper and not (is_alive or self._is_closed):
            watch = self._sweeper.watch()
            self._sweeping = asyncio.create_task(watch, context=contextvars.Context())

    async def close(self) -> None:
        """Stop as a worker does: put each run back after its current effect."""
        self._is_closed = True
        if self._sweeping:
            self._sweeping.cancel()
            self._sweeping = None
        await self._runner.close()

    # Starting and finding runs.

    async def start(
        self, caller: Caller, goal: Content, **asked: Unpack[SubmitOptions]
    ) -> RunHandle:
        """Record a run, or join the one that this caller's `key` has started before."""
        options = self.rights.start_options(caller, asked)
        await self.rights.prepare_for(caller)
        if self._runner.load >= self.max_runs:
            raise Overloaded("The server has all the runs that it can take: try again in a moment.")
        if options.get("at") is not None:
            return RunHandle(await submit_run(self.agent, goal, Host(served=True), options))
        options.pop("at", None)

        async def work(host: Host) -> State:
            if not self.workers:
                return await start_run(self.agent, goal, host, options)
            run_id = await submit_run(self.agent, goal, host._replace(stream=None), options)
            return await relay(self.agent.journal, run_id, host, start=0)

        live = await self._runner.begin(work)
        return RunHandle(live.run_id, live)

    async def has_started(self, caller: Caller, key: str, user: str | None = None) -> bool:
        """Tell whether this caller's `key` has started a run."""
        options = self.rights.start_options(caller, {"key": key, "user": user})
        key_hash = hash_key(self.agent, options["user"], options["key"] or "")
        return bool(await self.agent.journal.runs(key_hash=key_hash))

    async def key_for_attempt(self, caller: Caller, request: bytes, *, is_retry: bool) -> str:
        """Make a `key` for a client that sends none, but says which requests are retries."""
        journal = self.agent.journal
        return await retries.key_for_attempt(journal, caller, request, is_retry=is_retry)

    async def record(self, caller: Caller, given_id: str) -> RunRecord:
        """Look a run up. One that is not the caller's looks like one that does not exist."""
        for found in await self.agent.aruns(id=given_id.partition(".")[0]):
            await self.rights.prepare_for(caller)
            if self.rights.may_see(caller, given_id, found):
                return found
        raise unknown_run(given_id)

    async def find(self, caller: Caller, given_id: str) -> RunHandle:
        """Look a run up as `record` does, to follow it or to act on it."""
        return RunHandle((await self.record(caller, given_id)).id)

    async def gone_on_since(self, caller: Caller, run: RunHandle) -> list[RunHandle]:
        """Find the earlier turns of a run's thread that have gone on since that run last did."""
        own = await find_run(self.agent.journal, await self._working_id(run))
        if own.thread is None:
            return []
        found = [
            each
            for each in await self.agent.aruns(thread=own.thread, user=own.user, before=own.id)
            if each.user == own.user
            and each.updated > own.updated
            and each.reason != "superseded"
            and self.rights.may_see(caller, self.rights.id_for(caller, each.id), each)
        ]
        return [RunHandle(each.id) for each in sorted(found, key=lambda each: each.updated)]

    async def runs(self, caller: Caller, **filters: Unpack[Filters]) -> list[Json]:
        """List the caller's runs, newest first."""
        records = await self.agent.aruns(**self.rights.run_filters(caller, filters))
        return [views.record_view(caller, record) for record in records]

    async def pending(self, caller: Caller, **asked: Unpack[PendingFilters]) -> list[Json]:
        """List the caller's open items, oldest first.

        A page goes past `limit` sooner than part items with the same `since`, so that the last
        item's `since` is a good `after` for the next page.
        """
        filters = self.rights.item_filters(caller, asked)
        limit = filters.get("limit") or 0
        size = limit + 1 if limit else None
        items = await self.agent.apending(**filters | {"limit": size})
        while size and len(items) == size and items[-1].since == items[limit - 1].since:
            size *= 2
            items = await self.agent.apending(**filters | {"limit": size})
        if 0 < limit < len(items):
            items = [item for item in items if item.since <= items[limit - 1].since]
        return [views.item_view(caller, item, item.run_id) for item in items]

    # Reading and following one.

    async def result(self, run: RunHandle, *, wait: bool = False) -> Result:
        """Read the whole result, for a door that shows only `str(result)` and the like."""
        if wait:
            await self._runner.wait(run)
        if run.live and run.live.done:  # it cannot change, so it need not be read again
            return result_of(self.agent, run.live.done)
        return await self.agent.aresult(run.id)

    async def view(self, caller: Caller, run: RunHandle, *, wait: bool = False) -> Json:
        """Give the fields of the result that the caller may see."""
        result = await self.result(run, wait=wait)
        return views.result_view(caller, result, self.rights.id_for(caller, result.id))

    async def progress(self, caller: Caller, run: RunHandle, *, wait: bool = False) -> Json:
        """Give the `view`; but while the run is open, only its figures and its next items.

        Answer a decision with this, so that deciding all of a run's items takes linear time.
        """
        if wait:
            await self._runner.wait(run)
        state = await load_outcome(self.agent.journal, run.id)
        if state.ended and state.ended.outcome != "pending":
            return await self.view(caller, run)
        return views.progress_view(caller, state, self.rights.id_for(caller, state.id))

    async def follow(
        self, caller: Caller, run: RunHandle, after: Cursor = START
    ) -> AsyncGenerator[list[tuple[Cursor, Event | Json]], None]:
        """Yield the events that the caller may see, until the run ends. [] is a heartbeat."""
        id_for = functools.cache(functools.partial(self.rights.id_for, caller))
        async for batch in self._runner.follow(run, after):
            yield [
                (cursor, shown)
                for cursor, event in batch
                if (shown := event if caller.staff else views.customer_event(event, id_for))
            ]

    async def follow_text(self, run: RunHandle) -> AsyncGenerator[list[str], None]:
        """Yield what the run says to its user, in pieces. [] is a heartbeat.

        What was sent is indexed, so that a later `history` which holds it finds this run. If it
        turns out to be void, this raises VoidText once the run has ended.
        """
        speech = Speech()
        try:
            async for batch in self._runner.follow(run):
                # JSON goes out only once it is valid.
                pieces = [] if self.agent.output else [speech.hear(event) for _, event in batch]
                if any(pieces) or not batch:
                    yield list(filter(None, pieces))
        except (GeneratorExit, asyncio.CancelledError):  # the client has left, and keeps its part
            if speech.text:
                self._runner.spawn(self._index_when_ended(run, speech.text))
            raise
        state = await load_outcome(self.agent.journal, run.id)
        answer = said_to_user(state)
        rest = speech.finish(answer)
        await self._index_reply(state, speech.text)
        if speech.is_void:
            raise VoidText(
                "Discard the text so far: the model's reply broke off, and was not repeated. The "
                f"run has ended, so do not send the request again. Its last words are: {answer}"
            )
        if rest:
            yield [rest]

    async def _index_when_ended(self, run: RunHandle, said: str) -> None:
        with contextlib.suppress(PlainloopError):
            await self._runner.wait(run)
            await self._index_reply(await load_outcome(self.agent.journal, run.id), said)

    async def _index_reply(self, state: State, said: str) -> None:
        if said and said != said_to_user(state):  # the run has indexed that one itself
            for record in reply_records(state, said):
                await self.agent.journal.add_reply(record)

    # Acting on one.

    async def decide(
        self,
        caller: Caller,
        run: RunHandle,
        *,
        approve: decisions.Approvals = (),
        deny: decisions.Denials = (),
        results: Mapping[str, Any] | None = None,
        by: str | None = None,
    ) -> bool:
        """Decide open items as `Agent.resume` does, and tell whether that changed anything.

        A repeat changes nothing. An item that is withdrawn or unknown raises SetupError.
        """
        journal, run_id = self.agent.journal, await self._working_id(run)
        decided = decisions.as_events(run_id, approve, deny, results, by=caller.name or by)
        if not decided:
            raise SetupError("Name a call to approve, to deny or to give a result.")
        if not caller.staff:
            check_decisions(caller, await load_state(journal, run_id), decided)
        live = await self._record_decisions(run_id, decided)
        return bool(live and live.has_decision)

    async def answer(
        self, caller: Caller, run: RunHandle, answers: Answers
    ) -> tuple[RunHandle, Cursor]:
        """Decide the user's own items and no others, whoever the caller is.

        Return the run, and the cursor of the pause that this ends. A repeat gives the same.
        """
        journal, run_id = self.agent.journal, await self._working_id(run)
        decided = decisions.as_events(
            run_id, answers.approve, answers.deny, answers.results, by=caller.name
        )
        state = await load_state(journal, run_id)
        check_answers(state, decided)
        pause = _pause_ended_by(state, answers.ids)
        return RunHandle(run_id, await self._record_decisions(run_id, decided)), pause

    async def resume(
        self,
        caller: Caller,
        run: RunHandle,
        *,
        seq: int | None = None,
        by: str | None = None,
        **limits: Unpack[Limits],
    ) -> bool:
        """Go on after an escalation. With `seq`, do so only if the run has that many events."""
        require_staff(caller)
        run_id = await self._working_id(run)
        async with self._deciding.setdefault(run_id, asyncio.Lock()):
            state = await load_state(self.agent.journal, run_id)
            is_with_workers = self.workers and state.queued and state.queued.is_for_workers
            if seq not in (None, state.seq) or (is_with_workers and not limits):
                return False
            occasion = Occasion(limits=limits, by=caller.name or by)
            try:
                return bool((await self._take_up(run_id, occasion)).events)
            except RunBusy:  # it is going on already
                return False

    async def send(self, caller: Caller, run: RunHandle, message: Content) -> bool:
        """Leave a message for a run, and tell whether the run will see it."""
        user = caller.name if caller.is_customer else None
        return await self.agent.asend(run.id, message, user=user)

    async def deliver(self, caller: Caller, key: str, value: Any) -> RunHandle | None:
        """Give a `Wait` its value, and return the run that waits for it, if one does yet."""
        require_staff(caller)
        run_id = await store_delivery(self.agent, key, value)
        if run_id is None:
            return None
        # The value is stored, so a sweeper or a worker takes it up if this cannot.
        with contextlib.suppress(PlainloopError):
            await self._take_up(run_id, Occasion(unasked=True))
        return RunHandle(run_id)

    async def cancel(
        self, caller: Caller, run: RunHandle, *, seq: int | None = None, by: str | None = None
    ) -> bool:
        """Stop a run, and tell whether that changed anything. Its doubts stay open.

        For staff this also closes an escalation. `seq` is as for `resume`.
        """
        journal = self.agent.journal
        before = await load_outcome(journal, run.id)
        is_escalated = before.ended is not None and before.ended.outcome == "escalated"
        if seq not in (None, before.seq) or before.is_final or (is_escalated and not caller.staff):
            return False
        await self.agent.acancel(before.id)
        async with claimed(journal, before.id, BUSY_SECONDS) as state:
            reason = state.ended.reason if state.ended else None
            if caller.staff and reason not in (None, "cancelled", "superseded"):
                idle = Run(state, idle_config(self.agent))
                await end_from_outside(idle, CANCELLED, by=caller.name or by)
        return state.seq != before.seq

    async def _record_decisions(self, run_id: str, decided: list[Decided]) -> LiveRun | None:
        """Take the run up with these decisions, unless another has just recorded them."""
        journal = self.agent.journal
        occasion = Occasion(tuple(decided), stay_stopped=True, only_for_news=True)
        give_up = time.monotonic() + BUSY_SECONDS
        async with self._deciding.setdefault(run_id, asyncio.Lock()):
            while True:
                try:
                    return await self._take_up(run_id, occasion)
                except RunBusy:
                    if not decisions.new_decisions(await load_state(journal, run_id), decided):
                        return None
                    if time.monotonic() > give_up:
                        raise
                    await asyncio.sleep(0.02)

    async def _working_id(self, run: RunHandle) -> str:
        """Find the run that has gone on in this one's place, if its goal answered a question."""
        for record in await self.agent.aruns(id=run.id, outcome="done"):
            if record.unstarted:
                return (await load_outcome(self.agent.journal, run.id)).id
        return run.id

    async def _take_up(self, run_id: str, occasion: Occasion) -> LiveRun:
        async def work(host: Host) -> State:
            handed = occasion._replace(hand_over=self.workers)
            return await continue_run(self.agent, run_id, host, handed)

        return await self._runner.begin(work, run_id, decides=bool(occasion.decided))


def _pause_ended_by(top: State, item_ids: list[str]) -> Cursor:
    """Find the run's last pause before the latest of these items was decided, or until now."""
    decided_at = {
        prefix + event.id: event.at
        for prefix, state in {(prefix, state) for prefix, state, _ in top.walk()}
        for event in state.events
        if isinstance(event, Decided)
    }
    latest = max((decided_at.get(item_id, math.inf) for item_id in item_ids), default=math.inf)
    pauses = [event.seq for event in top.events if isinstance(event, Ended) and event.at <= latest]
    return (pauses[-1], 0) if pauses else START
