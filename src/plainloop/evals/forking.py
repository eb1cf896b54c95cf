"""Trying a run again from one step: the recording up to there, and a live model from there on."""

import contextlib
import textwrap
import unicodedata
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import msgspec

from plainloop._util.aio import blocking
from plainloop._util.text import printable
from plainloop.agent import Agent
from plainloop.errors import SetupError
from plainloop.evals.cases import Checks, ListedCall
from plainloop.evals.files import File
from plainloop.evals.isolation import unlogged
from plainloop.evals.recordings import Recording, recording_of, recordings_of
from plainloop.evals.saving import answers_in, listing_of
from plainloop.evals.script import Script
from plainloop.evals.segments import Team, state_before
from plainloop.evals.shared_budget import SharedBudget
from plainloop.evals.staging import Stage
from plainloop.events import Budget, CallStarted, Event, Requested, Started
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.messages import Value
from plainloop.run import Run
from plainloop.runs.config import idle_config, under
from plainloop.runs.result import Result
from plainloop.runs.resume import Occasion, continue_run
from plainloop.runs.trace import lines_for
from plainloop.state import Spent, State

COLUMN_WIDTH = 58


class Path(Value, frozen=True, omit_defaults=False):
    """What a run did from the step on."""

    lines: list[str]
    outcome: str
    reason: str | None
    answer: str  # or the summary, if it has none
    steps: int
    cost_cents: float | None

    @property
    def ending(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        cost = "price unknown" if self.cost_cents is None else f"{self.cost_cents:.3f} cents"
        return f"{self.outcome}{reason}, {self.steps} step{'s' * (self.steps != 1)}, {cost}"


class Fork(Value, frozen=True, omit_defaults=False):
    """Two paths from one step of a run. `str()` shows them side by side."""

    id: str
    step: int
    before: list[str]  # the lines that they share
    recorded: Path
    live: Path

    def __str__(self) -> str:
        rule = "-" * COLUMN_WIDTH
        rows = [
            (f"recorded, from step {self.step}", f"live, from step {self.step}"),
            (rule, rule),
            *zip_longest(self.recorded.lines, self.live.lines, fillvalue=""),
            (rule, rule),
            (self.recorded.answer, self.live.answer),
            (self.recorded.ending, self.live.ending),
        ]
        return "\n".join([*self.before, *(line for row in rows for line in _side_by_side(*row))])


async def areplay_from(
    agent: Agent, run: File, step: int, *, deps: Any = None, max_cost_cents: float | None = None
) -> Fork:
    """Take a run as recorded up to a step, and go on with today's agent, with no side effect.

    Args:
        run: An id in the agent's store, or an exported file that holds one run.
        step: The first step at which the model is asked, counted from 1.
        max_cost_cents: For the live steps. The default is 100.
    """
    shared_budget = SharedBudget(max_cost_cents)
    recording, run_id = await _whole_team(agent, run)
    team = Team(recording)
    timeline = team.timeline()
    cut, spent = _fold_and_find(team, timeline, run_id, step)
    past, later = timeline[:cut], timeline[cut:]
    stage = Stage(
        agent.replace(name=team.top.started.agent),
        shared_budget,
        _script(team, past, later),
        deps=deps,
        journal=_ForkJournal(recording.earlier_events),
    )
    async with contextlib.aclosing(stage):
        with unlogged():
            await _record(stage.agent, recording, past)
            occasion = Occasion(limits=_higher_limits(team.top.budget, agent.budget), deps=deps)
            state = await continue_run(stage.agent, recording.run, stage.host, occasion)
            state = await stage.settle(state) if state.waits() else state
    recorded, live = _path(team.top, later, spent), _path(state, stage.events, spent)
    return Fork(run_id, step, _lines(past), recorded, live)


replay_from = blocking(areplay_from)


async def _whole_team(agent: Agent, run: File) -> tuple[Recording, str]:
    """Read the top run that a run works for, and return it with that run's id."""
    recording, *others = await recordings_of(agent.journal, run)
    if others:
        raise SetupError(f"{run} holds several runs: export the one to try again by itself.")
    run_id = recording.run
    while isinstance(first := next(iter(recording.own_events), None), Started) and first.parent:
        if not await agent.journal.runs(id=first.parent):
            raise SetupError(f"Run {run_id} is a sub-agent's: export {first.parent} instead.")
        recording = await recording_of(agent.journal, first.parent)
    return recording, run_id


def _fold_and_find(team: Team, timeline: list[Event], run_id: str, step: int) -> tuple[int, Spent]:
    """Fold the whole recording. Return where the step begins, and what was spent before it."""
    turns = [each for each in timeline if isinstance(each, Requested) and not each.aside]
    has_own_steps = any(each.run_id == run_id for each in turns)  # a flow has only its nodes'
    starts: dict[int, tuple[int, Spent]] = {}
    for index, event in enumerate(timeline):
        if isinstance(event, Requested) and not event.aside and run_id in team.states:
            state = team.states[run_id]
            if event.run_id == run_id or not has_own_steps:
                done = state.spent.steps if has_own_steps else state.total().steps
                starts.setdefault(done + 1, (index, team.top.total()))
        team.apply(event)
    if step not in starts:
        known = f"choose one from 1 to {max(starts)}" if starts else "it made no request"
        raise SetupError(f"Run {run_id} has no step {step}: {known}.")
    return starts[step]


def _script(team: Team, past: list[Event], later: list[Event]) -> Script:
    """Answer a call that the recording has too as it was answered then, after the step first."""
    before = {(each.run_id, each.call_id) for each in past if isinstance(each, CallStarted)}
    calls = sorted(team.top.walk(), key=lambda each: (each[1].id, each[2].call.id) in before)
    listings = filter(None, (listing_of(state, call) for _, state, call in calls))
    listed = tuple(msgspec.convert(each, ListedCall) for each in listings)
    return Script(Checks(calls=listed, answers=tuple(answers_in(team, later))), {}, exact=True)


async def _record(agent: Agent, recording: Recording, past: list[Event]) -> None:
    """Store the recording's start in the throwaway journal, as a crash there would leave it."""
    runs: dict[str, Run] = {}
    configs = {recording.run: idle_config(agent)}
    for event in past:
        if isinstance(event, Started):
            event = event.replace(had_deps=False)  # the recording may answer every call
        if event.run_id not in runs:
            runs[event.run_id] = Run(state_before(event, recording), configs[event.run_id])
        run = runs[event.run_id]
        run.record(event)
        if isinstance(event, CallStarted) and event.child:
            configs[event.child] = under(run, event.call_id, run.config)
    for run in runs.values():
        await run.commit()
        await agent.journal.release(run.state.id)


def _higher_limits(recorded: Budget, today: Budget) -> Any:
    """Take today's ceilings where they are higher, since raising one may be the fix."""
    names = ("max_steps", "max_cost_cents", "max_tokens", "max_seconds")
    return {n: getattr(today, n) for n in names if getattr(today, n) > getattr(recorded, n)}


class _ForkJournal(SQLiteJournal):
    """A throwaway journal for one run, which takes the earlier turns from the recording."""

    def __init__(self, earlier: list[Event]) -> None:
        super().__init__(":memory:")
        self._earlier_events = earlier

    async def read_earlier(self, started: Started) -> list[Event]:
        return self._earlier_events


def _path(state: State, events: list[Event], before: Spent) -> Path:
    result = Result(state)
    cents = None if result.cost_cents is None else max(result.cost_cents - before.cents, 0)
    return Path(
        lines=_lines(events),
        outcome=result.outcome,
        reason=result.reason,
        answer=str(result) if result.outcome == "done" else result.summary,
        steps=result.steps - before.steps,
        cost_cents=cents,
    )


def _lines(events: list[Event]) -> list[str]:
    return [line for event in events for line in lines_for(event)]


def _side_by_side(left: str, right: str) -> Iterator[str]:
    for one, other in zip_longest(_wrapped(left), _wrapped(right), fillvalue=""):
        yield f"{one}{' ' * (COLUMN_WIDTH - _width(one))} | {other}".rstrip()


def _wrapped(text: str) -> Iterator[str]:
    for paragraph in printable(text).split("\n"):
        width = COLUMN_WIDTH if _width(paragraph) == len(paragraph) else COLUMN_WIDTH // 2
        yield from textwrap.wrap(paragraph, width)


def _width(text: str) -> int:
    """Count the columns of a terminal that a text takes. A Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)
