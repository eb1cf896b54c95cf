"""Holding a run to its case: which calls are the listed ones, and what is amiss."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from plainloop._util.text import format_call, one_line, plain
from plainloop.evals.cases import Checks, ListedCall
from plainloop.events import Chosen, Replied
from plainloop.messages import Call, Json
from plainloop.state import CallState, State
from plainloop.tools.render import render
from plainloop.tools.tool import Tool

MadeCall = tuple[State, CallState]  # a call, after the run that holds it


def as_chosen(state: State, call: CallState) -> Call:
    """Return a call as the model made it, before any correction."""
    if not call.corrected:
        return call.call
    replies = (event for event in state.events if isinstance(event, Replied | Chosen))
    return next(each for reply in replies for each in reply.calls if each.id == call.call.id)


def matches(listed: ListedCall, call: Call, tool: Tool | None) -> bool:
    """Tell whether the call has the listed arguments, as spelt or as the tool takes them."""
    if listed.name != call.name:
        return False
    if _are_among(listed.arguments, call.arguments):
        return True
    with contextlib.suppress(ValueError):
        if tool:
            wanted = _taken(tool, call.arguments | listed.arguments)
            listed_only = {key: wanted.get(key, ...) for key in listed.arguments}
            return _are_among(listed_only, _taken(tool, call.arguments))
    return False


def _are_among(wanted: Json, given: Json) -> bool:
    return all(key in given and _same(value, given[key]) for key, value in wanted.items())


def _taken(tool: Tool, arguments: Json) -> Json:
    schemas = tool.schema.get("properties", {}).items()
    defaults = {k: s["default"] for k, s in schemas if isinstance(s, dict) and "default" in s}
    return defaults | msgspec.json.decode(render(tool.validate(arguments)).text, type=Json)


def _same(wanted: Any, given: Any) -> bool:
    if type(wanted) is int and isinstance(given, str):  # an id that YAML has read as a number
        return str(wanted) == given
    return bool(wanted == given) and isinstance(wanted, bool) == isinstance(given, bool)


def unmade(
    listed: Sequence[ListedCall], made: Sequence[tuple[Call, Tool | None]]
) -> list[ListedCall]:
    """Pair as many listings as can be, each with a call of its own, and return the rest."""
    owners: dict[int, int] = {}

    def pair(index: int, seen: set[int]) -> bool:
        """Try a free call first, so that calls that come in order are each compared once."""
        for number in sorted(range(len(made)), key=owners.__contains__):
            if number not in seen and matches(listed[index], *made[number]):
                seen.add(number)
                if number not in owners or pair(owners[number], seen):
                    owners[number] = index
                    return True
        return False

    return [wanted for index, wanted in enumerate(listed) if not pair(index, set())]


def wrong_ending(
    checks: Checks, state: State, listed: Iterable[ListedCall], *, may_ask: bool
) -> list[str]:
    """Check how a run ended. With `may_ask`, a question to the user passes for an answer."""
    ended = state.ended
    assert ended
    items = [call.waiting for *_, call in state.walk(open_only=True) if call.waiting]
    asks = any(item.kind == "question" for item in items)
    left_waiting = any(call.waits_for and call.name == i.name for call in listed for i in items)
    default = "escalated" if checks.reason else "done"
    outcome = checks.outcome or ("pending" if left_waiting or (asks and may_ask) else default)
    # An outage is not the agent choosing to hand over.
    outage = ended.reason == "model_error" and not checks.reason
    if ended.outcome == outcome and checks.reason in (None, ended.reason) and not outage:
        return []
    found = f"{ended.outcome} ({ended.reason})" if ended.reason else ended.outcome
    wanted = f"{outcome} ({checks.reason})" if checks.reason else outcome
    detail = ended.detail or " ".join(item.why for item in items)
    return [f"It ended as {found}, not {wanted}. {one_line(detail, 300)}".strip()]


def wrong_calls(
    checks: Checks, calls: Sequence[MadeCall], missing: Sequence[ListedCall]
) -> list[str]:
    tried = [as_chosen(*each) for each in calls]
    problems = []
    for listed in missing:
        near = [_spell(call) for call in tried if call.name == listed.name]
        instead = f", but called {'; '.join(near[:3])}" if near else ""
        problems.append(f"It did not call {_spell(listed)}{instead}.")
    waited = {(call.call.name, _waited_for(call)) for _, call in calls}
    for listed in checks.calls:
        has_waited = (listed.name, listed.waits_for) in waited
        if listed.waits_for and not has_waited and listed not in missing:
            problems.append(f"{_spell(listed)} did not wait for {listed.waits_for}.")
    forbidden = [call for call in tried if call.name in checks.never_calls]
    return problems + [f"It called {_spell(call)}, which it never should." for call in forbidden]


def _waited_for(call: CallState) -> str | None:
    if not call.asked:
        return None
    return "event" if call.asked.kind in ("event", "timer") else call.asked.approver


def wrong_answer(checks: Checks, answer: str) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):  # JSON may spell 退款 as \u9000\u6b3e
        answer += "\n" + msgspec.json.encode(msgspec.json.decode(answer)).decode()
    said = plain(answer)
    return [f"The answer lacks {t!r}." for t in checks.answer_contains if plain(t) not in said]


def _spell(call: Call | ListedCall) -> str:
    return one_line(format_call(call.name, call.arguments), 300)
