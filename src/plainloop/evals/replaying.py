"""Replay: today's code runs the real loop, and a recording stands in for the world."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from plainloop._util.aio import blocking, resolved
from plainloop._util.redaction import describe
from plainloop._util.text import format_call
from plainloop.agent import Agent
from plainloop.errors import ModelError, SetupError, Stop, StoreError
from plainloop.evals.differences import between
from plainloop.evals.files import File
from plainloop.evals.isolation import as_returned, forgetful_memory, isolated, unlogged
from plainloop.evals.recordings import OWN_STOPS, Recording, Tape, recordings_of
from plainloop.events import CallFinished, Decided, Ended, Event, Goal, Replied, Resumed
from plainloop.extensions.subagents import NO_LIMIT
from plainloop.guards import GuardFunction
from plainloop.journal import open_journal
from plainloop.messages import ModelInfo, Reply, Request, Value
from plainloop.models.model import Model
from plainloop.prompt import Conversation, build_request
from plainloop.protocols import ChatModel, OnText
from plainloop.run import Effects, Run, ValidatedCall
from plainloop.runs.config import Definition, Host, config_for, with_fallbacks
from plainloop.runs.drive import begin, run_to_end
from plainloop.state import CallState, State, fold
from plainloop.testing import ScriptedModel
from plainloop.tools.context import Context
from plainloop.tools.render import render


class Replayed(Value, frozen=True, omit_defaults=False):
    id: str
    same: bool
    requests: int  # those found to be the same
    difference: str  # the first, as a diff from the recorded to today's


async def areplay(agent: Agent, *runs: File, deps: Any = None) -> list[Replayed]:
    """Replay runs, given as ids in the agent's store or as exported files."""
    if not runs:
        raise SetupError("Say which runs to replay, by their ids or in an exported file.")
    results = []
    with unlogged():
        for run in runs:
            found = await recordings_of(agent.journal, run)
            results += [await _Playback(recording).play(agent, deps) for recording in found]
    return results


replay = blocking(areplay)


class _Playback(Effects):
    is_rehearsal = True

    def __init__(self, recording: Recording) -> None:
        self.recording, self.requests, self.difference = recording, 0, ""
        journals = {recording.run: recording.events} | recording.members
        try:
            self.tapes = {name: Tape(events, name) for name, events in journals.items() if events}
            self.recorded = self.tapes[recording.run].state
        except (LookupError, AttributeError, StoreError) as error:
            raise SetupError(f"Run {recording.run} lacks events: export it again.") from error
        self.unplayed = {
            (name, call_id): progress
            for name, tape in self.tapes.items()
            for call_id, progress in tape.state.calls.items()
            if progress.ran and not (progress.started and progress.started.child)
        }

    async def play(self, agent: Agent, deps: Any) -> Replayed:
        started, goal = self.recorded.started, self.recorded.goal
        if started.parent:
            raise SetupError(f"Run {started.run_id} is a sub-agent's: replay {started.parent}.")
        if goal and not self.recorded.unstarted:
            parts: Any = {
                "model": agent.model or ScriptedModel(()),
                "journal": open_journal(":memory:"),
            }
            staged = isolated(agent, lambda guard: _Guard(guard, self), **parts)
            with contextlib.suppress(Stop):
                self._compare_ends(await self._drive(staged, goal, deps))
        return Replayed(self.recording.run, not self.difference, self.requests, self.difference)

    async def _drive(self, agent: Definition, goal: Goal, deps: Any) -> State:
        # No ceiling applies. If one was reached then, the recording simply ends there.
        started = self.recorded.started.replace(seq=0, budget=NO_LIMIT)
        about = Context(started.run_id, started.user, deps)
        try:
            parts = await config_for(agent, about, NO_LIMIT, Host(self))
        except SetupError:
            raise
        except Exception as error:
            self._differ(self.recorded, f"today it cannot start: {describe(error)}")
        earlier = [event for event in self.recording.events if event.run_id != started.run_id]
        conversation = Conversation()
        if earlier:
            fold(earlier, conversation)
        run = Run(State(started, conversation), parts)
        begin(run, started, goal)
        while True:
            await run_to_end(run)
            await run.config.journal.release(run.state.id)
            await run.config.journal.claim(run.state.id)
            if self.difference or not await self._resume(run):
                return run.state

    async def _resume(self, run: Run) -> bool:
        """Do what a person did at this point, if they did anything."""
        state, news = run.state, dict[State, list[Event]]()
        assert state.ended
        resumptions, reason = self.tapes[state.id].resumptions, state.ended.reason
        if resumptions[reason]:
            resumptions[reason] -= 1
            news[state] = []
        for _, asker, progress in state.walk(open_only=True):
            if (asked := progress.waiting) and (decided := self._decision(asker, progress)):
                news.setdefault(state, [])
                news.setdefault(asker, []).append(decided.replace(id=asked.id))
        for asker, decisions in news.items():
            writer = run if asker is state else Run(asker, run.config)
            await run.config.journal.claim(asker.id)
            for event in (Resumed(asker.budget), *decisions):
                writer.record(event)
            await writer.commit()
            if writer is not run:
                await run.config.journal.release(asker.id)
        return bool(news)

    def _decision(self, state: State, progress: CallState) -> Decided | None:
        then = self.call_then(state.id, progress.call.id)
        if not (then and then.asked):
            if then and then.started:
                self._differ(state, f"today {_spell(progress)} waits for approval; it did not then")
            return None
        if then.started:  # whatever was asked later, its recorded result tells
            return Decided("", "approved", arguments=then.call.arguments)
        return then.decided

    def call_then(self, run_id: str, call_id: str) -> CallState | None:
        tape = self.tapes.get(run_id)
        return tape.state.calls.get(call_id) if tape else None

    async def prepare(self, model: ChatModel, run: Run | None) -> ModelInfo:
        tape = self.tapes.get(run.state.id) if run else None
        if not (run and tape and tape.exchanges):
            return (tape.state.conversation.model if tape else ModelInfo("")).replace(retries=99)
        self._pass_over_pauses(run)
        return tape.exchanges[0].model.replace(retries=99)  # the recording knows when it gave up

    def _pass_over_pauses(self, run: Run) -> None:
        """Resuming starts some counts afresh. A compaction takes a round, so it ends this one."""
        exchanges = self.tapes[run.state.id].exchanges
        before = exchanges[0].before if exchanges else None
        while before and isinstance(ended := before.popleft(), Ended):
            run.record(ended)
            run.record(Resumed(run.state.budget))
            if run.config.parent:
                self._pass_over_pauses(run.config.parent)

    async def complete(self, run: Run, request: Request, on_text: OnText | None) -> Reply:
        state, tape = run.state, self.tapes.get(run.state.id)
        if not (tape and tape.exchanges):
            if tape and tape.has_recalled and state.reply:
                raise Stop("It had a memory then too, but no budget left to update it.")
            self._run_out(state, "today it makes a request that the recorded run did not")
        then, intent = tape.exchanges.popleft(), state.request
        if intent and intent.aside and then.intent.aside:  # the notes came from the memory
            aside = intent.aside.replace(notes=then.intent.aside.notes)
            request = build_request(state.conversation, intent.replace(aside=aside))
        names = _names(run.model)
        name = then.model.name if not names or then.model.name in names else names[0]
        if diff := between(then.request, request, then.model.name, name):
            self._differ(state, f"the request differs\n{diff}")
        self.requests += 1
        reply = then.outcome
        if isinstance(reply, Replied) and not reply.withheld:
            usage = None if reply.estimated else reply.usage
            return Reply(reply.text, reply.calls, reply.finish, usage, reply.reasoning)
        if reply and not isinstance(reply, Replied) and reply.kind == "overflow":
            raise ModelError(reply.error, "overflow", window=reply.window)
        raise ModelError("It failed then too.", "transient", retry_after=0)

    async def invoke(self, run: Run, job: ValidatedCall, context: Callable[[], Context]) -> Any:
        state, then = run.state, self.call_then(run.state.id, job.call.id)
        if not (then and then.started and then.finished):
            self._run_out(state, f"today it would run {_spell(job.state)}, which did not run")
        if then.corrected and then.asked and then.asked.kind == "in_doubt":
            job.state.call, job.state.corrected = then.call, True
        if (then.call.name, then.call.arguments) != (job.call.name, job.state.call.arguments):
            self._differ(state, f"the call differs\n-{_spell(then)}\n+{_spell(job.state)}")
        self.unplayed.pop((state.id, job.call.id), None)
        result, digest = then.finished, job.tool.digest
        settled = then.decided and then.decided.verdict == "settled"
        if not (digest and result.status == "ok") or settled:
            return result.replace(digest=None, max_tokens=None)
        # Today's digest is tried, unless a guard has rewritten what it would read.
        if not ((run.config.guards or result.media) and result.digest):
            with contextlib.suppress(Exception):
                shown = await resolved(digest(as_returned(job.tool, result.value)))
                result = result.replace(digest=render(shown).text or "(empty)")
        return result.replace(max_tokens=None)

    def memory(self, run: Run, memory: Any) -> Any:
        tape = self.tapes.get(run.state.id)

        async def recall() -> Iterable[object]:
            return tape.facts if tape else ()

        return forgetful_memory(recall)

    def _compare_ends(self, state: State) -> None:
        ended = state.ended
        assert ended
        how = f"today it ends as {ended.outcome}{f' ({ended.detail})' if ended.detail else ''}"
        for tape in self.tapes.values():
            if tape.exchanges:
                purpose = getattr(tape.exchanges[0].intent.aside, "purpose", "model")
                self._differ(state, f"{how}, without a {purpose} request that was recorded")
        for progress in self.unplayed.values():
            self._differ(state, f"{how}, without running {_spell(progress)}")

    def _run_out(self, state: State, what: str) -> NoReturn:
        """Going on where the recording does not is a difference, unless it was cut short."""
        tape = self.tapes.get(state.id)
        ended = tape.state.ended if tape else None
        if tape and tape.exchanges:
            self._differ(state, what)
        if ended and ended.reason and ended.reason not in OWN_STOPS:
            raise Stop(ended.detail, ended.reason)
        ended = self.recorded.ended
        doubt = any(p.in_doubt for t in self.tapes.values() for p in t.state.open_calls.values())
        if not ended or ended.reason not in (None, *OWN_STOPS) or doubt:
            raise Stop("The recording ends here.", "cancelled")
        self._differ(state, what)

    def _differ(self, state: State, what: str) -> NoReturn:
        where = f" of {state.started.agent}" if state.started.parent else ""
        self.difference = self.difference or f"At step {state.spent.steps + 1}{where}, {what}"
        raise Stop("It differs from the recording.", "cancelled")


def _spell(progress: CallState) -> str:
    return format_call(progress.call.name, progress.call.arguments)


def _names(model: Any) -> list[str]:
    """Of a model and its fallbacks; none, if we cannot tell without preparing one."""
    models = list(with_fallbacks(model))
    names = [each.name for each in models if isinstance(each, Model)]
    return names if len(names) == len(models) else []


class _Guard(NamedTuple):
    """What was recorded has passed a guard once. Only text that has changed passes it again."""

    guard: GuardFunction
    playback: _Playback

    def __call__(self, event: Any, about: Context) -> Any:
        if isinstance(event, Goal):
            tape = self.playback.tapes.get(about.run_id)
            if not (tape and tape.state.goal and tape.state.goal.text == event.text):
                return self.guard(event, about)
        elif isinstance(event, CallFinished):
            then = self.playback.call_then(about.run_id, event.call_id)
            result = then.finished if then else None
            if not (result and event.text in (result.text, result.digest)):
                return self.guard(event, about)
            return event.replace(untrusted=result.untrusted)
        return event
