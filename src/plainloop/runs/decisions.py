"""What a person says to `resume`, checked as a whole and recorded with the runs that asked."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from plainloop import mailbox
from plainloop._util.text import encodable, format_call
from plainloop.errors import SetupError, Stop, ToolError
from plainloop.events import Budget, Decided, Goal, Noted
from plainloop.guards import apply_guards
from plainloop.items import next_item_id, pending_items
from plainloop.messages import Json
from plainloop.protocols import Journal, Mail, Pending
from plainloop.run import Run
from plainloop.runs.config import AgentTool, idle_copy, joined_config, under
from plainloop.runs.drive import end_run, resumption, run_to_end, stopped_by
from plainloop.runs.handoff import after_handoffs_in
from plainloop.runs.load import claimed
from plainloop.runs.withdrawing import withdraw_calls
from plainloop.state import UNKNOWN, CallState, State
from plainloop.tools.render import render

GAVE_UP = "The sub-agent had given up."

Named = str | Pending
Approvals = Named | Iterable[Named] | Mapping[Any, Json | None]
Denials = Named | Iterable[Named] | Mapping[Any, str]


class Decision(NamedTuple):
    state: State  # of the run, or of the sub-agent, that holds the call
    call: CallState
    event: Decided

    @property
    def is_about_a_doubt(self) -> bool:
        return self.call.waiting.kind == "in_doubt" if self.call.waiting else self.call.in_doubt


def as_events(
    run_id: str, approve: Approvals, deny: Denials, results: Mapping[Any, Any] | None, by: object
) -> list[Decided]:
    """Turn the arguments of `resume` into one event for each item that they name."""
    who = None if by is None else encodable(str(by))
    events = []
    for item_id, arguments in _by_id(approve, run_id):
        corrected = None if arguments is None else _as_json(arguments)
        events.append(Decided(item_id, "approved", who, arguments=corrected))
    for item_id, reason in _by_id(deny, run_id):
        events.append(Decided(item_id, "denied", who, text=encodable(str(reason or ""))))
    for item_id, result in _by_id(results, run_id):
        text, is_json, _ = render(result)
        events.append(Decided(item_id, "settled", who, text=text, is_json=is_json))
    by_id: dict[str, Decided] = {}
    for event in events:
        if by_id.setdefault(event.id, event) != event:
            raise SetupError(f"The call {event.id} is decided in two ways: choose one.")
    return list(by_id.values())


def new_decisions(top: State, events: list[Decided]) -> list[Decision]:
    """Find each item. Leave out those decided already, and refuse any that is withdrawn."""
    return [decision for event in events if (decision := _locate(top, event))]


def _locate(top: State, event: Decided) -> Decision | None:
    """Follow an id such as "call_1/call_4" through a call to a sub-agent's item."""
    *path, item_id = event.id.split("/")
    state: State | None = top
    for call_id in path:
        state = state.calls[call_id].child if state and call_id in state.calls else None
    call = state.calls.get(item_id.partition("@")[0]) if state else None
    if state and call:
        # A doubt that a crash left has an id before any event has opened it.
        crash_id = next_item_id(state, call, doubt=True) if call.in_doubt else None
        if item_id == (call.waiting.id if call.waiting else crash_id):
            return Decision(state, call, event.replace(id=item_id))
    if not (state and call and item_id in state.items):
        waiting = ", ".join(item.id for item in pending_items(top)) or "none"
        raise SetupError(f"Run {top.id} has no call {event.id!r} to decide; waiting: {waiting}.")
    if why := _why_withdrawn(state, call, item_id):
        raise SetupError(f"The call {event.id} can no longer be decided. {why}")
    return None


def _why_withdrawn(state: State, call: CallState, item_id: str) -> str | None:
    for event in state.events:
        if isinstance(event, Decided) and event.id == item_id:
            return event.text if event.verdict == "withdrawn" else None
    if call.asked and call.asked.kind != "approval":  # its delivery or its time has come
        return None
    return "It was withdrawn, because the run was cancelled or a later message took its place."


async def lapsed_items(journal: Journal, top: State) -> list[Decision]:
    """Find the calls that only doubts were holding, which have all been settled since."""
    found = []
    for _, state, call in top.walk(open_only=True):
        if (item := call.waiting) and item.held_by_doubt:
            writes = await journal.similar_writes(top.conversation_id, item.name, item.signature)
            doubts = {write.attempt for write in writes if write.status in ("doubt", "running")}
            if doubts.isdisjoint(item.repeats or ()):
                found.append(Decision(state, call, Decided(item.id, "lapsed")))
    return found


def ripe_waits(top: State, mail: list[Mail]) -> list[State]:
    """List the runs of a team that have a wait whose delivery or time has come."""
    deliveries = {each.key: each for each in mail}
    return [
        state
        for _, state, call in top.walk()
        if call.waiting and mailbox.is_ripe(call.waiting, deliveries.get(call.waiting.key))
    ]


def _interrupted_reruns(top: State) -> list[Decision]:
    """Find the doubts that were approved in a closed run, whose process died before they ran."""
    found = []
    for _, state, call in top.walk():
        is_to_run = call.reopened and not (call.finished or call.in_doubt)
        if call.decided and is_to_run and state.closed and not state.ended:
            found.append(Decision(state, call, call.decided))
    return found


async def team_of(run: Run) -> dict[State, Run]:
    """Configure the run's sub-agents that are unfinished or hold an open item."""
    runs = {run.state: run}
    for _, state, call in run.state.walk():
        child = call.child
        if not (child and state in runs):
            continue
        if call.finished and not (child.has_items() or _interrupted_reruns(child)):
            continue
        parent = runs[state]
        tool = parent.tool_of(call)
        config = idle_copy(parent.config)
        if isinstance(tool, AgentTool):
            config = await joined_config(tool.agent, parent.config, child.id)
            config = await after_handoffs_in(config, child)
        runs[child] = Run(child, under(parent, call.call.id, config))
    return runs


async def check(decision: Decision, run: Run) -> None:
    """Raise SetupError, before anything is recorded, if a decision cannot be carried out."""
    event, call = decision.event, decision.call
    kind = call.waiting.kind if call.waiting else "in_doubt"
    if event.verdict == "settled" and kind == "approval":
        raise SetupError(f"The call {event.id} has not run, so approve or deny it instead.")
    if event.verdict != "approved":
        return
    if kind not in ("approval", "in_doubt"):
        raise SetupError(f"The call {event.id} needs no approval: give it a result, or deny it.")
    if run.above and not run.toolset.tools:
        raise SetupError(f"The sub-agent {decision.state.started.agent} is no longer a tool.")
    if kind == "in_doubt" and not run.tool_of(call):
        raise SetupError(
            f"The call {event.id} cannot run again, because the agent no longer has the tool "
            f"{call.call.name}: list it again, or give the call a result, or deny it."
        )
    if event.arguments is None:
        return
    corrected = call.call.replace(arguments=event.arguments)
    try:
        if tool := run.tool_of(call):
            tool.validate(corrected.arguments)
        passed = await apply_guards(run.config.guards, corrected, run.context)
        if passed.arguments != corrected.arguments:
            raise Stop("it would change them")
    except ValueError as error:
        raise SetupError(f"{error} Corrected arguments replace all of the old ones.") from None
    except (Stop, ToolError) as stop:
        raise SetupError(f"The guard does not pass the corrected arguments: {stop}") from None


async def with_guarded_answer(decision: Decision, top: Run) -> Decision:
    """Show the guards a user's answer as a `Goal`, as they see one that comes as a message."""
    event = decision.event
    if event.verdict != "settled" or event.is_json or not decision.call.result_is_an_answer:
        return decision
    try:
        passed = await apply_guards(top.config.guards, Goal(event.text), top.context)
    except Stop as stop:
        raise SetupError(f"The guard does not pass the answer: {stop}") from None
    return decision._replace(event=event.replace(text=passed.text))


async def record_decisions(runs: dict[State, Run], decisions: list[Decision]) -> None:
    """Record decisions and deliveries in a reopened run and in its sub-agents."""
    top = next(iter(runs.values()))
    journal = top.config.journal
    ripe = ripe_waits(top.state, await journal.mail(top.state.id))
    await _record_in(top, decisions)
    # No parent's loop goes back to a closed sub-agent. These are on record, and only carried out.
    decisions = [*decisions, *_interrupted_reruns(top.state)]
    for state in dict.fromkeys([*(decision.state for decision in decisions), *ripe]):
        if state is not top.state:
            await _record_in_sub_agent(runs[state], decisions)


async def _record_in(run: Run, decisions: list[Decision]) -> None:
    # Mail first: a person's approval covers the messages that came before it.
    await mailbox.take_mail(run)
    for state, call, event in decisions:
        if state is run.state and (call.waiting or call.in_doubt):
            if not call.waiting:
                run.ask(call, "in_doubt", UNKNOWN)
            run.record(event)
    await run.commit()


async def _record_in_sub_agent(run: Run, decisions: list[Decision]) -> None:
    state, parent = run.state, run.above[0].state
    is_over = any(call.child is state and call.finished for call in parent.calls.values())
    async with claimed(run.config.journal, state.id):
        reopen(run)
        if is_over and not state.closed:  # it gave up, and its parent has gone on without it
            run.record(await withdraw_calls(run, lambda *_: False, GAVE_UP))
            reopen(run)
        try:
            await _record_in(run, decisions)
        except Stop as stop:  # unless this is stored, the guard stops it again on each resume
            await end_run(run, stopped_by(stop))
            raise
        if not is_over:
            return  # its parent's loop goes on with it
        await run_to_end(run)  # only to carry out what was decided about its doubts
    for decision in decisions:
        if decision.state is state and not run.top.state.closed:
            call = decision.call
            spelled = format_call(call.call.name, call.call.arguments)
            run.top.record(
                Noted("info", f"[A person has looked into {spelled}: {outcome_of(call)}]")
            )


def reopen(run: Run, budget: Budget | None = None, by: str | None = None) -> None:
    state = run.state
    budget = budget or state.budget
    if state.closed:  # its own time may be used up, and it has only one call to make
        budget = budget.replace(max_seconds=state.seconds + state.started.budget.max_seconds)
    run.record(resumption(state, budget).replace(by=by))


def outcome_of(call: CallState) -> str:
    """Say in a few words what has become of a call."""
    if call.in_doubt:
        return "its outcome is unknown."
    if call.write == "returned" or (call.finished and call.finished.ok):
        return "it has taken effect."
    return "its outcome stays unknown." if call.write == "failed" else "it has not taken effect."


def _by_id(given: Any, run_id: str) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if isinstance(given, Named):
        given = [given]
    if not isinstance(given, Iterable):
        raise SetupError("Name the calls that you decide, as in approve=result.pending.")
    pairs = given.items() if isinstance(given, Mapping) else ((named, None) for named in given)
    return [(_id(named, run_id), value) for named, value in pairs]


def _id(named: object, run_id: str) -> str:
    if isinstance(named, Pending) and named.run_id == run_id:
        return named.id
    if not isinstance(named, str):
        raise SetupError(f"{named} is not a pending call of run {run_id}, nor the id of one.")
    return named


def _as_json(arguments: object) -> Json:
    text, is_json, _ = render(arguments)
    try:
        return msgspec.json.decode(text if is_json else "", type=Json)
    except msgspec.DecodeError:
        raise SetupError(f"Corrected arguments must be a dict, not {arguments!r}.") from None
