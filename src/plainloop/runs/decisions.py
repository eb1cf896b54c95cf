"""What a person says to `resume`, checked as a whole and turned into events."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from plainloop._util.text import encodable
from plainloop.errors import SetupError, Stop
from plainloop.events import Decided
from plainloop.messages import Json
from plainloop.run import RunConfig, apply_guards
from plainloop.runs.result import Pending, Result
from plainloop.state import CallState, State
from plainloop.tools.render import render

Named = str | Pending
Approvals = Named | Iterable[Named] | Mapping[Any, Json | None]
Denials = Named | Iterable[Named] | Mapping[Any, str]


class Decision(NamedTuple):
    state: State  # of the run, or of the sub-agent, that put the question
    event: Decided

    @property
    def progress(self) -> CallState:
        return self.state.questions[self.event.id]

    @property
    def is_new(self) -> bool:
        waiting = None if self.progress.finished else self.progress.waiting
        return waiting is not None and waiting.id == self.event.id


def read(
    state: State, approve: Approvals, deny: Denials, results: Mapping[Any, Any] | None, by: object
) -> list[Decision]:
    """One for each call that is named, whether or not it is still waiting."""
    who = None if by is None else encodable(str(by))
    events = [
        Decided(named, "approved", who, None if arguments is None else _as_json(arguments))
        for named, arguments in _by_id(approve, state)
    ]
    events += [
        Decided(named, "denied", who, text=encodable(str(reason or "")))
        for named, reason in _by_id(deny, state)
    ]
    events += [
        Decided(named, "settled", who, text=render(result).text)
        for named, result in _by_id(results, state)
    ]
    decided: dict[str, Decided] = {}
    for event in events:
        if decided.setdefault(event.id, event) != event:
            raise SetupError(f"The call {event.id} is decided in two ways: choose one.")
    return [_locate(state, event) for event in decided.values()]


async def check(decision: Decision, config: RunConfig) -> None:
    """Raise SetupError, before anything is recorded, if a decision cannot be carried out."""
    event, progress = decision.event, decision.progress
    assert progress.asked
    if event.verdict == "settled" and progress.asked.kind != "in_doubt":
        raise SetupError(f"The call {event.id} has not run, so approve or deny it instead.")
    if event.arguments is None:
        return
    call = progress.call.replace(arguments=event.arguments)
    try:
        if tool := config.toolset.tools.get(call.name):
            tool.validate(call.arguments)
        if (await apply_guards(config, call)).arguments != call.arguments:
            raise Stop("it would change them")
    except ValueError as error:
        raise SetupError(f"{error} Corrected arguments replace all of the old ones.") from None
    except Stop as stop:
        raise SetupError(f"The guard does not pass the corrected arguments: {stop}") from None


def _locate(top: State, event: Decided) -> Decision:
    """An id such as "call_1/call_4" leads through a call to a sub-agent's question."""
    *path, question = event.id.split("/")
    state: State | None = top
    for call_id in path:
        state = state.calls[call_id].child if state and call_id in state.calls else None
    if state is None or question not in state.questions:
        waiting = ", ".join(pending.id for pending in Result(top).pending) or "none"
        raise SetupError(f"Run {top.id} has no call {event.id!r} to decide; waiting: {waiting}.")
    return Decision(state, event.replace(id=question))


def _by_id(given: Any, state: State) -> list[tuple[str, Any]]:
    if given is None or isinstance(given, Named):
        given = [] if given is None else [given]
    if not isinstance(given, Iterable):
        raise SetupError("Name the calls that you decide, as in approve=result.pending.")
    pairs = given.items() if isinstance(given, Mapping) else ((named, None) for named in given)
    return [(_id(named, state), value) for named, value in pairs]


def _id(named: object, state: State) -> str:
    if isinstance(named, Pending) and named.run_id == state.id:
        return named.id
    if not isinstance(named, str):
        raise SetupError(f"{named} is not a pending call of run {state.id}, nor the id of one.")
    return named


def _as_json(arguments: object) -> Json:
    text, is_json, _ = render(arguments)
    try:
        return msgspec.json.decode(text if is_json else "", type=Json)
    except msgspec.DecodeError:
        raise SetupError(f"Corrected arguments must be a dict, not {arguments!r}.") from None
