"""A script takes its run's turns: each time that it can go no further, its calls are `Chosen`.

No interpreter is ever stored. After a pause or a crash the script runs again from its first line,
and the journal answers for the calls that it has made already. It takes the same path, because:

- it gets a turn's results only once all are there, and in the order of the calls;
- `random` is seeded with the run's id, and each reading of the clock is an event.

A call's id holds a hash of its arguments, so a script that strays all the same is stopped.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from plainloop._util.text import format_call, head, one_line, short_hash
from plainloop.events import CallFinished, CaughtUp, Chosen, Decided, Detached, Event, Received
from plainloop.extensions.code_mode.sandbox import Outcome, Sandbox, ScriptLimits
from plainloop.guards import guard_calls
from plainloop.messages import Call
from plainloop.run import Extension, Run, restore
from plainloop.state import State, settled_result
from plainloop.tools.tool import Tool

MAX_ERROR_TOKENS = 500

OVERTAKEN = "It was stopped before {}, because the user has sent a new message."
STRAYED = (
    "It was interrupted and cannot go on, because it no longer makes the calls that it made "
    "before. Its tools may have changed."
)


class ClockRead(Event, frozen=True):
    now: float


class ScriptEnded(Event, frozen=True):
    outcome: Outcome


@dataclass
class Progress:
    """What a script has done and been told so far."""

    turns: list[tuple[Call, ...]] = field(default_factory=list)
    latest: dict[str, Call] = field(default_factory=dict)  # the last turn's calls, by id
    results: dict[str, CallFinished] = field(default_factory=dict)  # by call id
    clock: list[float] = field(default_factory=list)
    has_ended: bool = False

    def apply(self, event: Event) -> None:
        # A doubt may be settled late. What the script has been given by then must stay as it was.
        match event:
            case Chosen(calls=calls) if calls:
                self.turns.append(calls)
                self.latest = {call.id: call for call in calls}
            case CallFinished() if event.call_id in self.latest:
                self.results[event.call_id] = event
            case Decided(verdict="settled"):
                if call := self.latest.get(event.id.partition("@")[0]):
                    self.results[call.id] = settled_result(call, event)
            case ClockRead():
                self.clock.append(event.now)
            case ScriptEnded():
                self.has_ended = True


class Script(Extension[Progress]):
    """One script's stay in this process. Unlike other extensions, it serves a single run."""

    events = (ClockRead, ScriptEnded)

    def __init__(self, functions: dict[str, Tool], limits: ScriptLimits) -> None:
        self._sandbox = Sandbox(functions, limits, self._now, self._sleep)
        self._run: Run
        self._turns_taken = 0  # by this interpreter; the journal may be further on
        self._calls_made = 0
        self._clock_readings = 0
        self._time: float | None = None  # it stands still until the next turn or sleep

    def initial(self) -> Progress:
        return Progress()

    def fold(self, folded: Progress, event: Event) -> Progress:
        folded.apply(event)
        return folded

    def check_call(self, run: Run, call: Call, tool: Tool) -> str | None:
        """Hold the script to the rules of the run whose model wrote it."""
        parent = run.above[0]
        for extension in parent.config.extensions:
            if not extension.inherited and (why := extension.check_call(parent, call, tool)):
                return why
        return None

    async def take_turn(self, run: Run) -> bool:
        self._run = run
        if not run.folded(self).has_ended:
            await run.commit()  # computing may take seconds
            step = await self._advance(run)
            if isinstance(step, list):
                calls, refusals = await guard_calls(run.config.guards, step, run.context)
                run.record(Chosen(calls=calls, scripted=True, refusals=refusals))
                return True
            run.record(ScriptEnded(step))
        run.record(Chosen(answer="The script has ended.", scripted=True))
        return True

    async def aclose(self) -> None:
        await self._sandbox.aclose()

    async def _advance(self, run: Run) -> list[Call] | Outcome:
        """Run the script up to the first calls that the journal lacks, or to its end."""
        assert run.state.goal
        progress = run.folded(self)
        while True:
            self._time = None
            if self._turns_taken:
                made = progress.turns[self._turns_taken - 1]
                step = await self._sandbox.resume([_answer(c, progress) for c in made])
            else:
                step = await self._sandbox.start(run.state.goal.text, seed=run.state.id)
            if isinstance(step, Outcome):
                has_strayed = self._is_catching_up and not step.error
                return self._sandbox.stopped(STRAYED) if has_strayed else step

            calls = [self._numbered(run.toolset.resolve(call)) for call in step]
            if not self._is_catching_up:
                self._turns_taken += 1
                write = next((call for call in calls if _may_write(run, call)), None)
                if write and _is_overtaken(run):
                    return self._sandbox.stopped(OVERTAKEN.format(_spell(write)))
                return calls
            if [c.id for c in calls] != [c.id for c in progress.turns[self._turns_taken]]:
                return self._sandbox.stopped(STRAYED)
            self._turns_taken += 1

    @property
    def _is_catching_up(self) -> bool:
        return self._turns_taken < len(self._run.folded(self).turns)

    def _numbered(self, call: Call) -> Call:
        self._calls_made += 1
        digest = short_hash(repr((call.name, call.arguments)))[:8]
        return call.replace(id=f"{self._calls_made}-{digest}")

    async def _now(self) -> float:
        if self._time is None:
            if self._clock_readings == len(self._run.folded(self).clock):
                await self._run.observe(ClockRead, _read_clock)
            self._time = self._run.folded(self).clock[self._clock_readings]
            self._clock_readings += 1
        return self._time

    async def _sleep(self, seconds: float) -> None:
        self._time = None
        if not (self._is_catching_up or self._run.config.effects.is_rehearsal):
            await asyncio.sleep(seconds)


async def _read_clock() -> ClockRead:
    return ClockRead(time.time())


def outcome_of(state: State) -> Outcome:
    """Read how a script has ended from its run."""
    for event in reversed(state.events):
        if isinstance(ended := restore(event, [ScriptEnded]), ScriptEnded):
            return ended.outcome
    return Outcome(error=f"It was stopped. {state.ended.detail if state.ended else ''}")


def _answer(call: Call, progress: Progress) -> Any:
    """Give the tool's own value. Anything that the runtime says in its place is an exception."""
    result = progress.results[call.id]
    if result.status not in ("ok", "runtime"):
        return RuntimeError(f"{_spell(call)}: {head(result.text, MAX_ERROR_TOKENS)}")
    if result.digest is None:
        return result.value
    # A digest may be there to hide things, and a script can print whatever it gets.
    try:
        return msgspec.json.decode(result.digest, type=dict[str, Any] | list[Any])
    except msgspec.DecodeError:
        return result.digest


def _may_write(run: Run, call: Call) -> bool:
    tool = run.toolset.tools.get(call.name)
    return tool is not None and not tool.read_only


def _is_overtaken(run: Run) -> bool:
    """Tell whether the user has said something since the model wrote the script."""
    for event in reversed(run.top.state.events):
        if event.at < run.state.started.at:
            break
        if isinstance(event, Received | Detached) or (isinstance(event, CaughtUp) and event.text):
            return True
    return False


def _spell(call: Call) -> str:
    return one_line(format_call(call.name, call.arguments), 200)
