"""Keeping the store's overview up to date, on a thread of its own, when a page asks for it."""

import asyncio
import concurrent.futures
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator

from plainloop import events
from plainloop._util.aio import BackgroundTask
from plainloop.errors import StoreError, UnknownRun
from plainloop.journal.overview import Decision, Overview, Stale, Summary, searchable
from plainloop.journal.sql import SQLJournal
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.journal.sqlite.overview import SQLiteOverview
from plainloop.protocols import Journal
from plainloop.web.views.decisions import decisions_in
from plainloop.web.views.figures import Team, fold_team, has_escalated, load_team, tallies

log = logging.getLogger("plainloop.web")

MAX_TEXT = 100_000  # characters that are searched of one message, call or result
MAX_RUN_TEXT = 1_000_000  # and of a run, whose results are the first to be left out
WINDOW = 1000  # runs that one query looks at
BATCH_STEPS = 300  # about how many are summarized in one transaction
SEARCH_PATIENCE_SECONDS = 10  # how long a search waits for the latest runs to be covered


def overview_of(journal: Journal) -> Overview | None:
    """Return the overview of one of our own journals. Another kind has none."""
    if isinstance(journal, SQLiteJournal):
        return SQLiteOverview(journal)
    if not isinstance(journal, SQLJournal):
        return None
    from plainloop.journal.postgres.overview import PostgresOverview

    return PostgresOverview(journal)


class Indexer:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.overview = overview_of(journal)
        self._complete_up_to = 0  # the number of the newest run when the last pass began
        self._passing = asyncio.Lock()
        self._lock = threading.Lock()
        self._next_pass: concurrent.futures.Future[bool] | None = None  # it has not yet begun
        self._closings = 0

    async def catch_up(self, patience: float) -> bool:
        """Tell whether, within this many seconds, the overview covers all that has happened."""
        if not self.overview:
            return True
        with self._lock:  # pages that ask at the same time share one pass
            if not self._next_pass:
                work = self._pass(self.overview, self._closings)
                self._next_pass = BackgroundTask(work, "plainloop-indexer").outcome
            outcome = self._next_pass
        try:
            return await asyncio.wait_for(asyncio.wrap_future(outcome), patience)
        except TimeoutError:
            return False

    async def aclose(self) -> None:
        self._closings += 1
        await asyncio.wrap_future(BackgroundTask(self._close(), "plainloop-indexer").outcome)

    async def _close(self) -> None:
        async with self._passing:
            if self.overview:
                self.overview.close()

    async def _pass(self, overview: Overview, closings: int) -> bool:
        async with self._passing:
            with self._lock:
                self._next_pass = None
            try:
                last = await overview.last_number()
                stale = await overview.changed()
                # A little way back, since in PostgreSQL a run may commit after a later one.
                first = max(min(self._complete_up_to, last) - WINDOW, 0)
                for up_to in range(last, first, -WINDOW):
                    stale += await overview.unsummarized(max(up_to - WINDOW, first), up_to)
                    for batch in _batches(stale):
                        if closings != self._closings:
                            return False
                        await _update(self._journal, overview, batch)
                        await asyncio.sleep(0)
                    stale = []
            except StoreError as error:
                log.warning("Search and totals are out of date. %s", error)
                return False
            self._complete_up_to = last
            return True


def _batches(stale: list[Stale]) -> Iterator[list[Stale]]:
    batch, steps = [], 0
    for each in sorted(stale, key=lambda each: -each.number):
        batch.append(each)
        steps += each.record.steps + 1
        if steps >= BATCH_STEPS:
            yield batch
            batch, steps = [], 0
    if batch:
        yield batch


async def _update(journal: Journal, overview: Overview, batch: list[Stale]) -> None:
    by_run: dict[str, list[events.Event]] = defaultdict(list)
    for event in await overview.read_teams([each.number for each in batch]):
        by_run[event.run_id].append(event)
    for own in by_run.values():
        own.sort(key=lambda event: event.seq)

    summaries = []
    for stale in batch:
        try:
            team = fold_team(stale.record.id, by_run) if stale.record.id in by_run else None
            if team and team.top.spent.estimated and stale.record.thread is not None:
                team = await load_team(journal, team.top.id)  # it estimates from them all
        except (StoreError, UnknownRun) as error:
            log.warning("Only the goal of run %s can be searched. %s", stale.record.id, error)
            team = None
        if not (team and _count_events(team) == stale.events):
            summaries.append(_summary(stale, team) if team else _bare_summary(stale))
    if summaries:
        await overview.save(summaries)


def _count_events(team: Team) -> int:
    return sum(state.seq for state in team.states())


def _summary(stale: Stale, team: Team) -> Summary:
    top, spent = team.top, team.top.total()
    return Summary(
        number=stale.number,
        updated=stale.record.updated,
        is_final=stale.record.outcome == "done" and top.is_final and not top.has_items(),
        events=_count_events(team),
        escalated=has_escalated(top),
        steps=spent.steps,
        cents=None if spent.unpriced else spent.cents,
        seconds=top.seconds,
        tallies=tallies(team),
        decisions=[each for each in decisions_in(top) if not _is_users_answer(each)],
        text=_text(team),
    )


def _is_users_answer(decision: Decision) -> bool:
    return decision.kind == "question" and decision.by in (None, decision.user)


def _bare_summary(stale: Stale) -> Summary:
    record = stale.record
    return Summary(
        number=stale.number,
        updated=record.updated,
        is_final=False,
        events=0,
        escalated=record.reason not in (None, "cancelled", "superseded"),
        steps=record.steps,
        cents=record.cost_cents,
        seconds=record.seconds,
        tallies=[],
        decisions=[],
        text=f" {searchable(record.goal)} ",
    )


def _text(team: Team) -> str:
    """Gather what people and models said, the calls, and then the results, each only once."""
    top = team.top
    said = [top.started.user or "", top.answer, *_values(top.started.metadata)]
    results = []
    for state in team.states():
        said.append(state.goal.text if state.goal else "")
        for event in state.events:
            match event:
                case events.Replied() | events.Chosen():
                    said.append(event.text if isinstance(event, events.Replied) else "")
                    for call in event.calls:
                        said += [call.name, *_values(call.arguments)]
                case events.Received() | events.Opaque():
                    said.append(event.text)
                case events.Decided():
                    said += [event.text, *_values(event.arguments)]
                case events.CallFinished() if len(event.text) > MAX_TEXT:
                    results.append(event.text)
                case events.CallFinished():
                    results += _values(event.value)
    texts, room = [], MAX_RUN_TEXT
    for text in dict.fromkeys([*said, *results]):
        if text and room:
            texts.append(text[: min(MAX_TEXT, room)])
            room -= len(texts[-1])
    return f" {searchable(' | '.join(texts))} "


def _values(value: object) -> list[str]:
    """List the texts and numbers in a JSON value, as a person would type them."""
    found: list[str] = []
    unread = [value]
    while unread:
        value = unread.pop()
        if isinstance(value, dict):
            found += value
            unread += value.values()
        elif isinstance(value, list):
            unread += value
        elif value is not None:
            found.append(str(value))
    return found
