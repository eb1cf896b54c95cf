"""What the pages need to know about many runs at once: totals, decisions, and text to search.

These tables are derived from the events when pages are served, never by a run. Each row belongs to
a run with no parent, covers its sub-agents, and is deleted with it.
"""

import abc
import contextlib
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from plainloop._util.text import plain
from plainloop.errors import StoreError
from plainloop.events import Event, ItemKind, Verdict
from plainloop.journal import codec
from plainloop.journal.sql import COLUMNS, TOP_LEVEL, SQLJournal, as_record, like_pattern
from plainloop.messages import Value
from plainloop.protocols import RunRecord

_CJK = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_CLOSED = "coalesce(run.reason, '') IN ('cancelled', 'superseded')"
_STATUS = f"CASE WHEN {_CLOSED} THEN 'closed' ELSE run.outcome END"
_HAS_ESCALATED = f"coalesce(summary.escalated, {_STATUS} = 'escalated')"
_CENTS = "CASE WHEN summary.run IS NULL THEN run.cost_cents ELSE summary.cents END"
_SUMMARY = "LEFT JOIN {p}summaries AS summary ON summary.run = run.number"
_RECORD = ", ".join(f"run.{column}" for column in COLUMNS.split(", "))


class Tally(msgspec.Struct):
    """The runs of an agent, the requests to a model, or the calls of a tool."""

    kind: Literal["agent", "model", "tool"]
    name: str
    uses: int = 0
    failures: int = 0
    cents: float = 0  # an agent's own, without its sub-agents'
    unpriced: int = 0
    seconds: float = 0


class Decision(Value, frozen=True):
    """What was decided about an item or an escalation, and what came of it."""

    run_id: str  # of the top run
    id: str
    kind: ItemKind | Literal["escalation"]
    call: str  # in words, as it was asked for; of an escalation, the goal
    verdict: Verdict | Literal["resumed", "closed"]
    at: float
    by: str | None
    user: str | None
    corrected: str  # the call in words, if the decision changed it
    note: str  # the reason for a denial, or what was found
    outcome: Literal[
        "working", "waiting", "ok", "failed", "unknown", "not_run", "recorded",
        "answered", "stopped",
    ]  # fmt: skip
    result: str  # of the call; or the answer; or the reason, if the run has stopped


class Summary(NamedTuple):
    number: int
    updated: float  # as in the RunRecord that it was made from
    is_final: bool
    events: int
    escalated: bool  # at any time
    steps: int
    cents: float | None
    seconds: float
    tallies: list[Tally]
    decisions: list[Decision]
    text: str  # as `searchable` gives it


class Stale(NamedTuple):
    """A run whose summary is missing, or may be out of date."""

    number: int
    record: RunRecord
    events: int | None  # in its summary, if that has the record's `updated`


class Selection(NamedTuple):
    """Which runs to list or to total. None is "any"."""

    agent: str | None = None
    user: str | None = None
    thread: str | None = None
    # An outcome, or "closed" for the cancelled and superseded, or "ever_escalated".
    status: str | None = None
    since: float | None = None
    until: float | None = None
    before: str | None = None  # the id of the last run on the page before


class Listed(NamedTuple):
    record: RunRecord
    escalated: bool


class Thread(NamedTuple):
    name: str
    goal: str  # the start of its first
    turns: int
    updated: float


class DayTotal(NamedTuple):
    day: int  # whole periods of 86,400 seconds after the selection's start
    status: str
    runs: int
    escalated: int
    cents: float
    unpriced: int


def searchable(text: str) -> str:
    """Normalize a text or a query. The index holds triples of characters, and a Chinese word often
    has only two, so Chinese characters are spaced out."""
    spaced = _CJK.sub(lambda match: f" {' '.join(match[0])} ", plain(text.replace("\0", " ")))
    return " ".join(spaced.split())


def trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(len(text) - 2)}


class Overview(abc.ABC):
    def __init__(self, journal: SQLJournal) -> None:
        self.journal = journal

    @abc.abstractmethod
    async def _read(self, sql: str, *values: object) -> list[Any]:
        """Run a query that may be slow, without keeping a run from the store."""

    @abc.abstractmethod
    async def save(self, summaries: list[Summary]) -> None:
        """Replace these runs' rows. Leave out any run that has been deleted meanwhile."""

    @abc.abstractmethod
    async def _mentioning(self, text: str, where: "Where", limit: int) -> list[Any]:
        """Select, newest first, the numbers of the runs whose searchable text holds this."""

    def close(self) -> None:  # noqa: B027
        """Release what is not the journal's own."""

    # Keeping it up to date.

    async def last_number(self) -> int:
        rows = await self._read("SELECT max(number) FROM {p}runs")
        return max((number or 0 for (number,) in rows), default=0)

    async def unsummarized(self, above: int, up_to: int) -> list[Stale]:
        sql = f"""
            SELECT run.number, NULL, {_RECORD} FROM {{p}}runs AS run
            WHERE number > $1 AND number <= $2 AND {TOP_LEVEL}
            AND NOT EXISTS (SELECT 1 FROM {{p}}summaries AS summary WHERE summary.run = run.number)
        """
        return await self._stale(sql, above, up_to)

    async def changed(self) -> list[Stale]:
        sql = f"""
            SELECT run.number, CASE WHEN summary.updated = run.updated THEN summary.events END,
            {_RECORD} FROM {{p}}summaries AS summary
            {self.journal.ordered_join} {{p}}runs AS run ON run.number = summary.run
            WHERE NOT is_final
            AND (summary.updated <> run.updated OR (outcome = 'running' AND NOT unstarted))
        """
        return await self._stale(sql)

    async def _stale(self, sql: str, *values: object) -> list[Stale]:
        rows = await self._read(sql, *values)
        return [Stale(number, as_record(record), events) for number, events, *record in rows]

    async def read_teams(self, numbers: Sequence[int]) -> list[Event]:
        """Read the events of these runs and of their sub-agents, in no order."""
        team = f"""number IN (
            WITH RECURSIVE team(number, id) AS (
                SELECT number, id FROM {{p}}runs WHERE number IN ({_listed(numbers)})
                UNION SELECT run.number, run.id FROM {{p}}runs AS run, team WHERE parent = team.id
            ) SELECT number FROM team
        )"""
        events = []
        for commit in await self._read(self.journal.commits.format(condition=team, start=0)):
            with contextlib.suppress(StoreError):  # one damaged run must not hide the others
                events += codec.decode([commit])
        return events

    # Reading it.

    async def runs(self, selection: Selection, search: str, limit: int) -> list[Listed]:
        """List runs, newest first, with their figures as of the last summary."""
        where = Where(selection)
        if search.strip():
            numbers = await self._found(search.strip(), selection, limit)
            where = Where(Selection())
            where.conditions.append(f"run.number IN ({_listed(numbers)})")
        sql = f"""
            SELECT {_HAS_ESCALATED}, summary.updated = run.updated, summary.steps, summary.cents,
            summary.seconds, {_RECORD} FROM {{p}}runs AS run {_SUMMARY}
            WHERE {where} ORDER BY run.number DESC LIMIT {limit:d}
        """
        listed = []
        for escalated, is_fresh, steps, cents, seconds, *row in await self._read(
            sql, *where.values
        ):
            record = as_record(row)
            if is_fresh:
                record = record.replace(steps=steps, cost_cents=cents, seconds=seconds)
            listed.append(Listed(record, bool(escalated)))
        return listed

    async def _found(self, search: str, selection: Selection, limit: int) -> list[int]:
        """Find runs by their text, or by the start of their id."""
        text = searchable(search)
        if _CJK.fullmatch(text):
            text = f" {text} "
        rows = await self._mentioning(text, Where(selection), limit)
        if re.fullmatch(r"[0-9a-f]{4,}", prefix := text.partition(".")[0]):
            where = Where(selection)
            # A range, which an index serves. An id is hexadecimal, so "z" is past all its digits.
            start, end = where.value(prefix), where.value(prefix + "z")
            where.conditions.append(
                f"run.id IN (SELECT coalesce(parent, id) FROM {{p}}runs "
                f"WHERE id >= {start} AND id < {end})"
            )
            rows += await self._numbers(where, limit)
        return [number for (number,) in rows]

    async def by_goal(self, selection: Selection, search: str, limit: int) -> list[Listed]:
        """Search the starts of the goals, for as long as the summaries are incomplete."""
        where = Where(selection)
        pattern = where.value(like_pattern(search.strip()))
        where.conditions.append(f"lower(goal) LIKE lower({pattern}) ESCAPE '\\'")
        sql = f"""
            SELECT {_HAS_ESCALATED}, {_RECORD} FROM {{p}}runs AS run {_SUMMARY}
            WHERE {where} ORDER BY run.number DESC LIMIT {limit:d}
        """
        rows = await self._read(sql, *where.values)
        return [Listed(as_record(row), bool(escalated)) for escalated, *row in rows]

    async def _numbers(self, where: "Where", limit: int) -> list[Any]:
        sql = f"SELECT run.number FROM {{p}}runs AS run WHERE {where}"
        return await self._read(
            f"{sql} ORDER BY run.number + 0 DESC LIMIT {limit:d}", *where.values
        )

    async def days(self, selection: Selection) -> list[DayTotal]:
        where = Where(selection)
        day = self.journal.whole.format(f"(started - {where.value(selection.since)}) / 86400")
        sql = f"""
            SELECT {day}, {_STATUS}, count(*), sum(CASE WHEN {_HAS_ESCALATED} THEN 1 ELSE 0 END),
                coalesce(sum({_CENTS}), 0.0), count(*) - count({_CENTS})
            FROM {{p}}runs AS run {_SUMMARY} WHERE {where} GROUP BY 1, 2
        """
        return [DayTotal(*row) for row in await self._read(sql, *where.values)]

    async def tallies(self, selection: Selection) -> list[Tally]:
        where = Where(selection)
        sql = f"""
            SELECT kind, name, sum(uses), sum(failures), sum(cents), sum(unpriced),
                sum(tally.seconds)
            FROM {{p}}runs AS run {self.journal.ordered_join} {{p}}tallies AS tally
            ON tally.run = run.number WHERE {where} GROUP BY 1, 2 ORDER BY 5 DESC, 3 DESC, 2
        """
        return [Tally(*row) for row in await self._read(sql, *where.values)]

    async def decisions(self, agent: str | None, skip: int, limit: int) -> list[Decision]:
        """List decisions, newest first."""
        where = Where(Selection(agent=agent))
        sql = f"""
            SELECT body FROM {{p}}decisions AS decision {self.journal.ordered_join} {{p}}runs AS run
            ON decision.run = run.number WHERE {where}
            ORDER BY at DESC LIMIT {limit:d} OFFSET {skip:d}
        """
        rows = await self._read(sql, *where.values)
        return [msgspec.json.decode(body, type=Decision) for (body,) in rows]

    async def threads(
        self, agent: str, origin: str, user: str | None, skip: int, limit: int
    ) -> list[Thread]:
        """List one user's threads, or those with no user, the latest first."""
        where = Where(Selection(agent=agent, user=user))
        where.conditions += ["thread IS NOT NULL", f"origin IN ('', {where.value(origin)})"]
        if user is None:
            where.conditions.append('run."user" IS NULL')
        sql = f"""
            SELECT listed.thread, goal, turns, latest FROM (
                SELECT thread, min(number) AS first, count(*) AS turns, max(updated) AS latest
                FROM {{p}}runs AS run WHERE {where} GROUP BY thread
                ORDER BY latest DESC LIMIT {limit:d} OFFSET {skip:d}
            ) AS listed JOIN {{p}}runs ON number = first ORDER BY latest DESC
        """
        return [Thread(*row) for row in await self._read(sql, *where.values)]

    async def count_for_staff(self, agent: str | None) -> int:
        """Count the doubts, approvals and escalations that wait for staff, without reading them."""
        where = Where(Selection(agent=agent))
        sql = f"""
            SELECT CASE WHEN status = 'running' THEN run_id END, count(*) FROM {{p}}calls AS item
            {self.journal.ordered_join} {{p}}runs AS run ON run.id = item.top_run_id
            WHERE item.item IS NOT NULL AND kind IN ('approval', 'in_doubt')
            AND approver = 'staff' AND {where} GROUP BY 1
        """
        total = 0
        for writer, count in await self._read(sql, *where.values):
            if not (writer and await self.journal.is_held(writer)):
                total += count
        where = Where(Selection(agent=agent, status="escalated"))
        sql = f"SELECT count(*) FROM {{p}}runs AS run WHERE {where}"
        return total + sum(int(count) for (count,) in await self._read(sql, *where.values))


class Where:
    """A condition on the table `run`, and its values."""

    def __init__(self, selection: Selection) -> None:
        self.conditions = [TOP_LEVEL]
        self.values: list[object] = []
        for condition, value in (
            ("run.agent = {}", selection.agent),
            ('run."user" = {}', selection.user),
            ("run.thread = {}", selection.thread),
            ("run.started >= {}", selection.since),
            ("run.started < {}", selection.until),
            ("run.number < (SELECT number FROM {{p}}runs WHERE id = {})", selection.before),
        ):
            if value is not None:
                self.conditions.append(condition.format(self.value(value)))
        if selection.status:
            self.conditions.append(_STATUS_CONDITIONS[selection.status])

    def value(self, value: object) -> str:
        """Add a value, and return its placeholder."""
        self.values.append(value)
        return f"${len(self.values)}"

    def __str__(self) -> str:
        return " AND ".join(self.conditions)


_STATUS_CONDITIONS = {
    "done": "run.outcome = 'done'",
    "pending": "run.outcome = 'pending'",
    "running": "run.outcome = 'running'",
    "escalated": f"run.outcome = 'escalated' AND NOT {_CLOSED}",
    "closed": f"run.outcome = 'escalated' AND {_CLOSED}",
    "ever_escalated": "run.number IN (SELECT summary.run FROM {p}summaries AS summary "
    "WHERE escalated)",
}


def statements_to_save(summaries: list[Summary]) -> list[tuple[str, list[Any]]]:
    """List the statements that replace the runs' rows, each with all its sets of values."""
    numbers = [(summary.number,) for summary in summaries]
    tallies, decisions = [], []
    for summary in summaries:
        for tally in summary.tallies:
            tallies.append((summary.number, *msgspec.structs.astuple(tally)))
        for decision in summary.decisions:
            decisions.append((summary.number, decision.at, msgspec.json.encode(decision).decode()))
    eight = "$1, $2, $3, $4, $5, $6, $7, $8"
    return [
        ("DELETE FROM {p}summaries WHERE run = $1", numbers),
        ("DELETE FROM {p}tallies WHERE run = $1", numbers),
        ("DELETE FROM {p}decisions WHERE run = $1", numbers),
        (f"INSERT INTO {{p}}summaries VALUES ({eight})", [each[:8] for each in summaries]),
        (f"INSERT INTO {{p}}tallies VALUES ({eight})", tallies),
        ("INSERT INTO {p}decisions VALUES ($1, $2, $3)", decisions),
    ]


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(f"{number:d}" for number in numbers) or "NULL"
