"""What people have decided in a run, and what came of each decision."""

import itertools
from collections.abc import Iterator
from typing import Any

from plainloop._util.text import format_call, one_line
from plainloop.events import Asked, CallFinished, Decided, Ended, Resumed
from plainloop.journal.overview import Decision
from plainloop.messages import Json
from plainloop.state import State
from plainloop.web.views.figures import needs_a_person


def decisions_in(top: State) -> Iterator[Decision]:
    yield from _about_escalations(top)
    yield from _decisions(top, top, "")
    for prefix, _, call in top.walk():
        if call.child:
            yield from _decisions(top, call.child, f"{prefix}{call.call.id}/")


def escalation_id(seq: int) -> str:
    """Name the decision about a run that had escalated when it had this many events."""
    return f"escalation {seq}"


def _about_escalations(top: State) -> Iterator[Decision]:
    marks = [each for each in top.events if isinstance(each, Ended | Resumed)]
    for place, (before, resumed) in enumerate(itertools.pairwise(marks)):
        is_after_a_stop = isinstance(before, Ended) and needs_a_person(before)
        if not (is_after_a_stop and isinstance(resumed, Resumed) and resumed.by):
            continue
        ended = next((each for each in marks[place + 2 :] if isinstance(each, Ended)), None)
        is_closed = ended and ended.reason == "cancelled" and ended.seq == resumed.seq + 1
        outcome, result = _after_an_escalation(top, ended)
        yield Decision(
            run_id=top.id,
            id=escalation_id(resumed.seq),
            kind="escalation",
            call=one_line(top.goal.text if top.goal else "", 500),
            verdict="closed" if is_closed else "resumed",
            at=resumed.at,
            by=resumed.by,
            user=top.started.user,
            corrected="",
            note="",
            outcome=outcome,
            result=one_line(result, 500),
        )


def _after_an_escalation(top: State, ended: Ended | None) -> tuple[Any, str]:
    if ended and ended.reason:
        return "stopped", ended.reason
    if not top.ended:
        return "working", ""
    if top.ended.reason:
        return "stopped", top.ended.reason
    return ("answered", top.answer) if top.ended.outcome == "done" else ("waiting", "")


def _decisions(top: State, state: State, prefix: str) -> list[Decision]:
    if not state.items:
        return []
    asked = {each.id: each for each in state.events if isinstance(each, Asked)}
    following: dict[str, Asked | CallFinished] = {}  # by call id: what came next for it
    closed = {each.id for each in state.events if isinstance(each, Decided)}
    found = []
    for event in reversed(state.events):
        if isinstance(event, Asked) and event.id in closed and event.kind != "in_doubt":
            continue  # the call no longer waits for this, so its outcome is what came after
        if isinstance(event, Asked | CallFinished):
            following[event.call_id] = event
        elif isinstance(event, Decided):
            item = asked[event.id]
            call = state.calls[item.call_id].call
            arguments = item.arguments if item.name else call.arguments  # format 1 has no copy
            outcome, result = _outcome(top, item, event, following.get(item.call_id))
            decision = Decision(
                run_id=top.id,
                id=prefix + event.id,
                kind=item.kind,
                call=_in_words(call.name, arguments),
                verdict=event.verdict,
                at=event.at,
                by=event.by,
                user=top.started.user,
                corrected=_in_words(call.name, event.arguments) if _corrects(event, item) else "",
                note=one_line(event.text, 500),
                outcome=outcome,
                result=one_line(result, 500),
            )
            found.append(decision)
    return found[::-1]


def _corrects(decided: Decided, item: Asked) -> bool:
    return decided.arguments not in (None, item.arguments)


def _in_words(name: str, arguments: Json | None) -> str:
    return one_line(format_call(name, arguments or {}), 500)


def _outcome(
    top: State, item: Asked, decided: Decided, following: Asked | CallFinished | None
) -> tuple[Any, str]:
    is_doubt = item.kind == "in_doubt"
    if decided.verdict == "settled" or (is_doubt and decided.verdict == "lapsed"):
        return "recorded", ""
    if decided.verdict in ("denied", "withdrawn"):
        return "unknown" if is_doubt else "not_run", ""
    if isinstance(following, Asked):
        return "unknown" if following.kind == "in_doubt" else "waiting", ""
    if following is None:
        if not top.ended:
            return "working", ""
        return "waiting" if top.ended.outcome == "pending" else "not_run", ""
    if following.maybe_applied:
        return "unknown", following.text
    if following.status in ("refused", "already_done"):
        return "not_run", following.text
    return "ok" if following.ok else "failed", following.text
