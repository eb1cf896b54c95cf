"""A run and its sub-agents in figures: what each request cost, and who and what was used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from plainloop import events
from plainloop.events import Event
from plainloop.journal.overview import Tally
from plainloop.messages import Usage
from plainloop.prompt import Conversation
from plainloop.protocols import Journal
from plainloop.runs.load import read_with_thread
from plainloop.state import Spent, State, folding


class Cost(NamedTuple):
    """Of one request, or of one charge outside the requests."""

    agent: str
    model: str
    cents: float | None
    tokens: int
    is_estimate: bool


class Team(NamedTuple):
    top: State
    costs: dict[tuple[str, int], Cost]  # by the run and the seq of the event that stands for it

    def states(self) -> Iterator[State]:
        yield self.top
        yield from (call.child for *_, call in self.top.walk() if call.child)


async def load_team(journal: Journal, run_id: str) -> Team:
    by_run = {run_id: await read_with_thread(journal, run_id)}
    unread = _children(by_run[run_id], run_id)
    while unread:
        child_id = unread.pop()
        if child := await journal.read(child_id):
            by_run[child_id] = child
            unread += _children(child, child_id)
    return fold_team(run_id, by_run)


def _children(thread: list[Event], run_id: str) -> list[str]:
    starts = (each for each in thread if isinstance(each, events.CallStarted))
    return list({start.child for start in starts if start.child and start.run_id == run_id})


def fold_team(run_id: str, by_run: Mapping[str, list[Event]]) -> Team:
    """Fold a run and its sub-agents. A run's events may follow those of its earlier turns."""
    costs = {}
    spent, request_seq = Spent(), 0
    reserved: dict[str, events.Reserved] = {}  # by ticket
    for event, state in folding(by_run[run_id], Conversation()):
        if state.id != run_id or state.seq == 1:
            pass
        elif isinstance(event, events.Requested):
            request_seq = event.seq
            costs[run_id, event.seq] = _cost(state, state.spent)
        elif isinstance(event, events.Reserved):
            reserved[event.request.ticket] = event
        elif isinstance(event, events.Charged):
            costs[run_id, event.seq] = _charge(state, event, reserved.pop(event.ticket, None))
        elif state.spent is not spent:  # a reply, or the end of a request that got none
            costs[run_id, request_seq] = _cost(state, spent, event)
        spent = state.spent
    for ticket, begun in reserved.items():
        if ticket not in state.reserved:  # an end or a crash has cut it off
            costs[run_id, begun.seq] = _lost_charge(state, begun)
    for call in state.calls.values():
        if call.started and call.started.child and call.started.child in by_run:
            child = fold_team(call.started.child, by_run)
            state.adopt(call, child.top)
            costs |= child.costs
    return Team(state, costs)


def _cost(state: State, before: Spent, outcome: Event | None = None) -> Cost:
    """Take what the latest event added, so that the parts always sum to the run's own total."""
    model = state.conversation.model
    if isinstance(outcome, events.Replied):
        is_priced, is_estimate = outcome.cost_cents is not None, outcome.estimated
    else:
        is_priced = outcome is None or model.cost_cents(state.spent.usage) is not None
        is_estimate = outcome is not None
    return Cost(
        agent=_agent_of(state),
        model=model.name,
        cents=state.spent.cents - before.cents if is_priced else None,
        tokens=state.spent.usage.total_tokens - before.usage.total_tokens,
        is_estimate=is_estimate,
    )


def _charge(state: State, charge: events.Charged, begun: events.Reserved | None) -> Cost:
    model = (begun.request.model or state.conversation.model) if begun else None
    return Cost(
        agent=_agent_of(state),
        model=model.name if model else charge.purpose,
        cents=charge.cost_cents,
        tokens=charge.usage.total_tokens,
        is_estimate=charge.bound is not None,
    )


def _lost_charge(state: State, begun: events.Reserved) -> Cost:
    model = begun.request.model or state.conversation.model
    usage = Usage(begun.request.max_input // 3, 0)  # as the state estimates it
    charge = events.Charged(begun.purpose, usage, model.cost_cents(usage), bound=usage)
    return _charge(state, charge, begun)


def is_script(state: State) -> bool:
    """Tell whether a run's goal is a script, which has chosen its calls."""
    return any(isinstance(each, events.Chosen) and each.scripted for each in state.events)


def _agent_of(state: State) -> str:
    return (state.conversation.handoffs or [state.started.agent])[-1]


def has_escalated(state: State) -> bool:
    """Tell whether the run has ever stopped for a person, whatever became of it afterwards."""
    return any(needs_a_person(each) for each in state.events if type(each) is events.Ended)


def needs_a_person(ended: events.Ended | None) -> bool:
    return ended is not None and ended.reason not in (None, "cancelled", "superseded")


def tallies(team: Team) -> list[Tally]:
    """Total the team's work by agent, by model and by tool."""
    found: dict[tuple[str, str], Tally] = {}
    agents: dict[str, set[str]] = defaultdict(set)  # by run

    def tally(kind: Any, name: str) -> Tally:
        return found.setdefault((kind, name), Tally(kind, name))

    for (run_id, _), cost in team.costs.items():
        agents[run_id].add(cost.agent)
        tally("model", cost.model).uses += 1
        for each in tally("model", cost.model), tally("agent", cost.agent):
            each.cents += cost.cents or 0
            each.unpriced += cost.cents is None

    for state in team.states():
        if not (state.started.parent and is_script(state)):
            for name in agents[state.id] | {_agent_of(state)}:
                tally("agent", name).uses += 1
            tally("agent", _agent_of(state)).failures += has_escalated(state)
        model = None
        for event in state.events:
            if isinstance(event, events.Requested):
                model = tally("model", team.costs[state.id, event.seq].model)
            elif model and isinstance(event, events.RequestFailed):
                model.failures += 1
        for call in state.calls.values():
            if call.started and not (call.finished and call.finished.status == "runtime"):
                tool = tally("tool", call.call.name)
                tool.uses += 1
                tool.failures += (
                    bool(call.finished and not call.finished.ok) or call.write == "doubt"
                )
                if call.child:
                    tool.seconds += call.child.seconds
                elif call.finished:
                    tool.seconds += call.finished.seconds
    return list(found.values())
