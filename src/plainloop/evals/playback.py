"""The world of a replay: one segment of a recording answers for models, tools and the store."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from plainloop import writes
from plainloop._util.aio import resolved
from plainloop._util.text import format_call
from plainloop.errors import Stop, ToolError
from plainloop.evals.dates import with_recorded_clock
from plainloop.evals.differences import between, between_results
from plainloop.evals.isolation import Rehearsal, as_returned
from plainloop.evals.segments import OWN_STOPS, Segment, team_states
from plainloop.events import Asked, CallFinished, Cause, Event, Goal, Recalled, Resumed
from plainloop.extensions.subagents import NO_LIMIT
from plainloop.guards import Guard, GuardFunction
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.messages import Call, ModelInfo, Reply, Request
from plainloop.models.model import Model
from plainloop.prompt import build_request
from plainloop.protocols import Changes, ChatModel, Mail, OnText, RunRecord
from plainloop.run import AnEvent, Run, RunConfig, ValidatedCall, restore
from plainloop.runs.catching_up import WITHDRAW
from plainloop.runs.config import with_fallbacks
from plainloop.state import CallState, State
from plainloop.tools.context import Context, Question
from plainloop.tools.render import render
from plainloop.tools.tool import Tool


class Playback(Rehearsal):
    """Plays one recording, a segment at a time, and keeps the first difference."""

    segment: Segment

    def __init__(self) -> None:
        super().__init__()
        self.requests = 0  # those found to be the same
        self.difference = ""
        self._journal = _ListJournal()
        self._first_seq: dict[str, int] = {}  # of each run, in this segment

    def begin(self, segment: Segment) -> None:
        self.segment = segment
        states = team_states(segment.start)
        self._journal.events = {state.id: state.events[:] for state in states}
        self._first_seq = {state.id: state.seq for state in states}

    def adapt(self, config: RunConfig) -> RunConfig:
        guards: list[Guard] = []
        for guard in config.guards:
            if not isinstance(guard.function, _PassedGuard):
                guard = guard._replace(function=_PassedGuard(guard.function, self))
            if guard not in guards:
                guards.append(guard)
        return super().adapt(config)._replace(journal=self._journal, guards=tuple(guards))

    # Requests.

    async def prepare(self, model: ChatModel, run: Run | None) -> ModelInfo:
        if run is None:
            return ModelInfo("")
        # Sub-agents side by side spent in an order that a replay does not keep.
        if run.above and run.top.state.budget != NO_LIMIT:
            run.top.record(Resumed(NO_LIMIT))
        exchanges = self.segment.tapes[run.state.id].exchanges
        return exchanges[0].model if exchanges else run.state.conversation.model

    async def complete(self, run: Run, request: Request, on_text: OnText | None) -> Reply:
        state, intent = run.state, run.state.request
        exchanges = self.segment.tapes[state.id].exchanges
        if not exchanges:
            recorded = self.segment.recorded.get(state.id)
            if state.reply and recorded and _of_kind(recorded.events, Recalled):
                raise Stop("It could not update its memory then either.")
            self._run_out(state, "today it makes a request that the recorded run did not")
        then = exchanges.popleft()
        if intent and intent.aside and then.intent.aside:  # the notes came from the memory
            aside = intent.aside.replace(notes=then.intent.aside.notes)
            request = build_request(state.conversation, intent.replace(aside=aside))
        if request.instructions != then.request.instructions:
            instructions = with_recorded_clock(then.request.instructions, request.instructions)
            request = request.replace(instructions=instructions)
        names = _model_names(run.model)
        name = then.model.name if not names or then.model.name in names else names[0]
        if diff := between(then.request, request, then.model.name, name):
            self.differ(state, f"the request differs\n{diff}")
        self.requests += 1
        reply = then.reply
        if not reply or reply.withheld:
            self._stop_as_recorded(state)
        usage = None if reply.estimated else reply.usage
        return Reply(reply.text, reply.calls, reply.finish, usage, reply.reasoning)

    # Calls.

    async def review(self, run: Run, call: ValidatedCall, look: Any) -> Any:
        """Hold a write back as the store did then, if today's marks still allow for that."""
        tape, tool = self.segment.tapes[run.state.id], call.tool
        outcome, asked = tape.outcomes.get(call.call.id), tape.approvals.get(call.call.id)
        if tool.once is False:
            return call, []
        if asked and _was_held(asked, call.state, run.top.state):
            return call, [writes.Hold("", Cause("stated", (asked.why,)))]
        if tool.repeatable:
            return call, []
        if isinstance(outcome, CallFinished) and outcome.status == "already_done":
            return call, outcome
        if isinstance(outcome, CallFinished) and outcome.repeats:
            return call, outcome
        if call.call.id in tape.started and _has_returned_before(call, run.top.state):
            self.differ(run.state, f"today it would not run {spell(call.state)} a second time")
        return call, []

    async def manage(
        self, run: Run, call: ValidatedCall, do: Callable[[], Awaitable[None]]
    ) -> None:
        if call.tool is not WITHDRAW:
            await do()
            return
        # It acts on other runs.
        if not (outcome := self.segment.tapes[run.state.id].outcomes.get(call.call.id)):
            self._run_out(run.state, f"today it would run {spell(call.state)}, which did not run")
        run.record(outcome)

    async def invoke(self, run: Run, call: ValidatedCall, context: Callable[[], Context]) -> Any:
        state, tape = run.state, self.segment.tapes[run.state.id]
        then, outcome = self.call_then(state.id, call.call.id), tape.outcomes.get(call.call.id)
        did_not_run = f"today it would run {spell(call.state)}, which did not run"
        if then and not then.started and (outcome or call.call.id in tape.approvals):
            self.differ(state, did_not_run)
        if not (then and outcome):
            self._run_out(state, did_not_run)
        if (then.call.name, then.call.arguments) != (call.call.name, call.call.arguments):
            self.differ(state, f"the call differs\n-{spell(then)}\n+{spell(call.state)}")
        tape.started.discard(call.call.id)
        if isinstance(outcome, Asked):  # it waited or timed out, and a later segment goes on
            return Question(outcome.why, outcome.continuation)
        return await _with_todays_digest(outcome, call.tool, is_guarded=bool(run.config.guards))

    async def observe(
        self, run: Run, kind: type[AnEvent], look: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent:
        if event := self._next_recorded(run.state, kind):
            return event
        if kind is Recalled:  # format 1 does not look again on a resume
            return cast(AnEvent, Recalled(()))
        # A sub-agent is entered again with each segment, where the recorded one just went on.
        if run.above and (earlier := _of_kind(run.state.events, kind)):
            return earlier[-1]
        # It is no difference yet, since the extension may have coped with a failure then.
        raise LookupError(f"the recorded run has no {kind.__name__} here")

    async def change(
        self, run: Run, kind: type[AnEvent], act: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent | None:
        return self._next_recorded(run.state, kind)

    def _next_recorded(self, state: State, kind: type[AnEvent]) -> AnEvent | None:
        recorded = _of_kind(self.segment.tapes[state.id].events, kind)
        played = _of_kind(state.events[self._first_seq.get(state.id, 0) :], kind)
        return recorded[len(played)] if len(played) < len(recorded) else None

    def call_then(self, run_id: str, call_id: str) -> CallState | None:
        state = self.segment.recorded.get(run_id)
        return state.calls.get(call_id) if state else None

    # Differences.

    def compare_ends(self, top: State, how: str) -> None:
        """Look for what the segment has and today's loop has left out. `how` tells its end."""
        today = {state.id: state for state in team_states(top)}
        for run_id, tape in self.segment.tapes.items():
            state = today.get(run_id, top)
            for call_id in filter(tape.started.__contains__, tape.outcomes):
                call, then = state.calls.get(call_id), self.call_then(run_id, call_id)
                assert then
                if call and call.waiting:
                    self.differ(state, f"today {spell(call)} waits for approval; it did not then")
                self.differ(state, f"{how}, without running {spell(then)}")
            for call_id, asked in tape.approvals.items():
                call = state.calls.get(call_id)
                if call and not (call.waiting and call.waiting.approver == asked.approver):
                    self.differ(state, f"today {spell(call)} does not wait for {asked.approver}")
            if tape.exchanges:
                purpose = getattr(tape.exchanges[0].intent.aside, "purpose", "model")
                self.differ(state, f"{how}, without a {purpose} request that was recorded")
            self._compare_digests(state, run_id)

    def differ(self, state: State, what: str) -> NoReturn:
        where = f" of {state.started.agent}" if state.started.parent else ""
        self.difference = self.difference or f"At step {state.spent.steps + 1}{where}, {what}"
        raise Stop("It differs from the recording.", "cancelled")

    def _compare_digests(self, state: State, run_id: str) -> None:
        """Compare the results that no request of this segment has shown."""
        for call in state.turn_calls:
            then, now = self.segment.tapes[run_id].outcomes.get(call.call.id), call.finished
            if isinstance(then, CallFinished) and now and now.digest != then.digest:
                diff = between_results(then.digest or then.text, now.digest or now.text)
                self.differ(state, f"the result of {spell(call)} differs\n{diff}")

    def _run_out(self, state: State, what: str) -> NoReturn:
        """Stop where the segment ends. That is a difference, unless it was cut short."""
        recorded, tape = self.segment.recorded.get(state.id), self.segment.tapes[state.id]
        ended = recorded.ended if recorded else None
        had_stopped = ended and ended.reason and (ended.reason not in OWN_STOPS or not tape.events)
        if tape.exchanges or not (had_stopped or self.segment.is_cut_short):
            self.differ(state, what)
        self._stop_as_recorded(state)

    def _stop_as_recorded(self, state: State) -> NoReturn:
        recorded = self.segment.recorded.get(state.id)
        if recorded and recorded.ended and recorded.ended.reason:
            raise Stop(recorded.ended.detail, recorded.ended.reason)
        raise Stop("The segment ends here.", "cancelled")


def spell(call: CallState) -> str:
    return format_call(call.call.name, call.call.arguments)


def _of_kind(run_events: list[Event], kind: type[AnEvent]) -> list[AnEvent]:
    restored = (restore(event, [kind]) for event in run_events)
    return [event for event in restored if isinstance(event, kind)]


def _was_held(asked: Asked, call: CallState, top: State) -> bool:
    """Tell whether an earlier write was among the reasons for an approval."""
    if asked.repeats is None:  # format 1 does not say
        return any(each.started and each.call.name == call.call.name for *_, each in top.walk())
    return not set(asked.repeats) <= set(call.allowed_repeats or ())


def _has_returned_before(call: ValidatedCall, top: State) -> bool:
    """Tell whether the gate would take a write for a repeat, which no person has allowed."""
    if call.state.asked or not call.state.by_model:
        return False
    same = (call.call.name, call.call.arguments)
    returned = (each.call for *_, each in top.walk() if each.write == "returned")
    return any((each.name, each.arguments) == same for each in returned)


async def _with_todays_digest(
    result: CallFinished, tool: Tool, *, is_guarded: bool
) -> CallFinished:
    if result.digest is None and result.max_tokens is None and not tool.digest:
        return result
    result = result.replace(max_tokens=None)
    if not (tool.digest and result.status == "ok"):
        return result.replace(digest=None)
    # A guard may have rewritten what the digest would read.
    if not ((is_guarded or result.media) and result.digest):
        with contextlib.suppress(Exception):
            shown = await resolved(tool.digest(as_returned(tool, result.value)))
            return result.replace(digest=render(shown).text or "(empty)")
    return result


def _model_names(model: ChatModel | None) -> list[str]:
    """Name a model and its fallbacks; or none, if one of them would have to be prepared first."""
    models = list(with_fallbacks(model))
    names = [each.name for each in models if isinstance(each, Model)]
    return names if len(names) == len(models) else []


@dataclass
class _PassedGuard:
    """What was recorded has passed a guard once. Only text that has changed passes it again."""

    guard: GuardFunction
    playback: Playback

    def __call__(self, event: Any, context: Context) -> Any:
        if isinstance(event, Goal):
            recorded = self.playback.segment.recorded.get(context.run_id)
            if not (recorded and recorded.goal and recorded.goal.text == event.text):
                return self.guard(event, context)
        elif isinstance(event, Call):
            then = self.playback.call_then(context.run_id, event.id)
            if then and then.refusal is not None:
                raise ToolError(then.refusal)
        elif isinstance(event, CallFinished):
            then = self.playback.call_then(context.run_id, event.call_id)
            result = then.finished if then else None
            if not (result and event.text in (result.text, result.digest)):
                return self.guard(event, context)
            return event.replace(untrusted=result.untrusted)
        return event


class _ListJournal(SQLiteJournal):
    """Keeps events in lists, and has no mail. Only an extension's own queries open the database."""

    def __init__(self) -> None:
        super().__init__(":memory:")
        self.events: dict[str, list[Event]] = {}

    async def append(
        self,
        events: Sequence[Event],
        record: RunRecord | None,
        durable: bool,
        changes: Changes | None = None,
    ) -> None:
        self.events.setdefault(events[0].run_id, []).extend(events)

    async def read(self, run_id: str, start: int = 0) -> list[Event]:
        return self.events.get(run_id, [])[start:]

    async def claim(self, run_id: str) -> bool:
        return True

    async def mail(self, run_id: str) -> list[Mail]:
        return []

    async def close_mailbox(self, run_id: str, closed: bool = True) -> list[Mail]:
        return []

    async def get(self, name: str) -> str | None:
        """Show no claim on any effect: the recording says which calls were held back."""
        return "none" if name == writes.SECRET else None

    async def swap(self, name: str, old: str | None, new: str | None) -> bool:
        return True
