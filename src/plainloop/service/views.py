"""What a caller is shown. Staff get everything, and anyone else only the fields named here."""

from collections.abc import Callable

import msgspec

from plainloop.events import (
    Asked,
    Event,
    Noted,
    Progress,
    Replied,
    RequestFailed,
    Streamed,
    TextDelta,
)
from plainloop.items import pending_item
from plainloop.messages import Json
from plainloop.protocols import Pending, RunRecord
from plainloop.runs.result import Result
from plainloop.service.rights import Caller
from plainloop.state import State

MAX_NEXT_ITEMS = 20
SENT_BACK = ("refused", "invalid", "markup", "unfinished")  # the notes that make an answer void

_PROGRESS_FIELDS = ("agent", "reason", "steps", "cost_cents", "estimated", "seconds")
_RECORD_FIELDS = ("id", "thread", "goal", "outcome", "started", "updated")
_ITEM_FIELDS = ("id", "name", "arguments", "kind", "why", "approver", "thread")


def result_view(caller: Caller, result: Result, shown_id: str) -> Json:
    if caller.staff:
        return result.to_dict() | {"text": str(result)}
    view = {
        "id": shown_id,
        "outcome": result.outcome,
        "text": str(result),
        "answer": result.answer_as_json(),
    }
    own_items = [item for item in result.pending if item.approver == "user"]
    if own_items or result.outcome == "pending":
        view["pending"] = [item_view(caller, item, shown_id) for item in own_items]
    return view


def progress_view(caller: Caller, state: State, shown_id: str) -> Json:
    """Say how an open run stands, at a cost that does not grow with what it has done."""
    result = Result(state)
    waiting = [
        (prefix, holder, call)
        for prefix, holder, call in state.walk(open_only=True)
        if call.waiting and (caller.staff or call.waiting.approver == "user")
    ]
    items = [pending_item(state, *each) for each in waiting[:MAX_NEXT_ITEMS]]
    view: Json = {
        "id": shown_id,
        "outcome": result.outcome,
        "text": str(result),
        "answer": None,
        "pending": [item_view(caller, item, shown_id) for item in items if item],
        "more_pending": len(waiting) > MAX_NEXT_ITEMS,
    }
    if caller.staff:
        view |= _fields(result, _PROGRESS_FIELDS) | {"usage": msgspec.structs.asdict(result.usage)}
    return view


def record_view(caller: Caller, record: RunRecord) -> Json:
    names = record.__struct_fields__ if caller.staff else _RECORD_FIELDS
    return _fields(record, names)


def item_view(caller: Caller, item: Pending, shown_run_id: str) -> Json:
    if caller.staff:
        return _fields(item, item.__struct_fields__)
    return _fields(item, _ITEM_FIELDS) | {"run_id": shown_run_id, "since": item.since}


def customer_event(event: Event, shown_id: Callable[[str], str]) -> Json | None:
    """Keep the text and the user's own items, and mark where a run starts and how a reply ends."""
    mark = {"type": type(event).__name__, "run_id": shown_id(event.run_id)}
    if isinstance(event, TextDelta):
        return mark | {"text": event.text}
    if isinstance(event, Progress):  # its text is a tool's, like a result
        return mark | _fields(event, ("done", "total"))
    if isinstance(event, Streamed):  # such as reasoning
        return None
    if isinstance(event, Asked) and event.approver == "user":
        return mark | _fields(event, _ITEM_FIELDS) | {"id": event.pending_id}
    if isinstance(event, Noted) and event.why in (*SENT_BACK, "cut_off"):
        return mark | {"why": event.why}
    if event.seq == 0 or isinstance(event, Replied | RequestFailed):
        return mark
    return None


def _fields(value: object, names: tuple[str, ...]) -> Json:
    return {name: getattr(value, name) for name in names}
