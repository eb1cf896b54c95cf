"""What a person says to `resume`, checked as a whole and turned into events."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from plainloop.errors import SetupError, Stop
from plainloop.events import Decided
from plainloop.messages import Json
from plainloop.result import Pending
from plainloop.run import Run
from plainloop.state import Progress, State
from plainloop.text import encodable
from plainloop.tools.render import render

Named = str | Pending
Approvals = Named | Iterable[Named] | Mapping[Any, Json | None]
Denials = Named | Iterable[Named] | Mapping[Any, str]


class Decisions(NamedTuple):
    approve: Approvals = ()
    deny: Denials = ()
    results: Mapping[Any, Any] | None = None
    by: str | None = None

    def events(self, state: State) -> list[Decided]:
        """One for each call that is named, whether or not it is still waiting."""
        by = None if self.by is None else encodable(str(self.by))
        events = [
            Decided(named, "approved", by, None if arguments is None else _as_json(arguments))
            for named, arguments in _by_id(self.approve, state)
        ]
        events += [
            Decided(named, "denied", by, text=encodable(str(reason or "")))
            for named, reason in _by_id(self.deny, state)
        ]
        events += [
            Decided(named, "settled", by, text=render(result).text)
            for named, result in _by_id(self.results, state)
        ]
        decided: dict[str, Decided] = {}
        for event in events:
            if decided.setdefault(event.id, event) != event:
                raise SetupError(f"The call {event.id} is decided in two ways: choose one.")
        return list(decided.values())


def is_open(state: State, decision: Decided) -> bool:
    progress = state.questions[decision.id]
    return not progress.finished and bool(progress.waiting and progress.waiting.id == decision.id)


async def check(run: Run, decision: Decided) -> None:
    """Raise SetupError, before anything is recorded, if a decision cannot be carried out."""
    progress = run.state.questions[decision.id]
    assert progress.asked
    if decision.verdict == "settled" and progress.asked.kind != "in_doubt":
        raise SetupError(f"The call {decision.id} has not run, so approve or deny it instead.")
    if decision.arguments is not None:
        await _check_correction(run, progress, decision.arguments)


async def _check_correction(run: Run, progress: Progress, arguments: Json) -> None:
    call, tool = progress.call.replace(arguments=arguments), run.kit.tools.get(progress.call.name)
    try:
        if tool:
            tool.validate(arguments)
        if (await run.screen(call)).arguments != arguments:
            raise Stop("it would change them")
    except ValueError as error:
        raise SetupError(f"{error} Corrected arguments replace all of the old ones.") from None
    except Stop as stop:
        raise SetupError(f"The guard does not pass the corrected arguments: {stop}") from None


def _by_id(given: Any, state: State) -> list[tuple[str, Any]]:
    if given is None or isinstance(given, Named):
        given = [] if given is None else [given]
    if not isinstance(given, Iterable):
        raise SetupError("Name the calls that you decide, as in approve=result.pending.")
    pairs = given.items() if isinstance(given, Mapping) else ((named, None) for named in given)
    return [(_id(named, state), value) for named, value in pairs]


def _id(named: object, state: State) -> str:
    question = named.id if isinstance(named, Pending) and named.run_id == state.id else named
    if not isinstance(question, str) or question not in state.questions:
        waiting = ", ".join(p.waiting.id for p in state.open_calls.values() if p.waiting)
        raise SetupError(
            f"Run {state.id} has no call {named!r} to decide; waiting: {waiting or 'none'}."
        )
    return question


def _as_json(arguments: object) -> Json:
    text, is_json, _ = render(arguments)
    try:
        return msgspec.json.decode(text if is_json else "", type=Json)
    except msgspec.DecodeError:
        raise SetupError(f"Corrected arguments must be a dict, not {arguments!r}.") from None
