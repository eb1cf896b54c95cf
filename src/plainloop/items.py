"""Open items and writes, as people see them and as the store indexes them.

An item belongs to its conversation, and outlives the turn that opened it. It is decided in the run
that holds its call, whatever has become of that run.
"""

from collections import defaultdict
from collections.abc import Iterable

from plainloop._util.text import format_call, one_line, short_hash
from plainloop.protocols import CallRecord, Pending
from plainloop.state import UNKNOWN, CallState, State

MAX_RELATED = 10


def next_item_id(state: State, call: CallState, *, doubt: bool) -> str:
    """Choose an id that no earlier item had. A doubt's is known as soon as its write starts."""
    if call.call.id not in state.items:
        return call.call.id
    return f"{call.call.id}@{call.started.seq if doubt and call.started else state.seq}"


def pending_item(top: State, prefix: str, state: State, call: CallState) -> Pending | None:
    """Describe a call's open item; or the doubt that it is, if its write never reports back."""
    if not (call.waiting or call.in_doubt):
        return None
    doubt = Pending(
        id=prefix + next_item_id(state, call, doubt=True),
        name=call.call.name,
        arguments=call.call.copy().arguments,
        kind="in_doubt",
        why=UNKNOWN,
        run_id=top.id,
        user=top.started.user,
        thread=top.started.thread,
        since=call.changed_at,
    )
    if not (asked := call.waiting):
        return doubt
    return doubt.replace(
        id=prefix + asked.id,
        kind=asked.kind,
        why=asked.why,
        approver=asked.approver,
        since=asked.at,
        due=asked.due,
    )


def pending_items(top: State) -> list[Pending]:
    """List the items of a run and its sub-agents. While it works, a write under way is none."""
    calls = [each for each in top.walk() if top.ended or each[2].waiting]
    found = [item for each in calls if (item := pending_item(top, *each))]
    return with_related([(top.id, item) for item in found], [(top.id, item) for item in found])


def with_related(
    items: Iterable[tuple[str, Pending]], all_open: Iterable[tuple[str, Pending]]
) -> list[Pending]:
    """Show on each item the others of its tool. Each comes paired with its conversation."""
    groups: dict[tuple[str, str], list[Pending]] = defaultdict(list)
    for conversation, item in all_open:
        groups[conversation, item.name].append(item)
    shown = []
    for conversation, item in items:
        others = [
            each for each in groups[conversation, item.name][: MAX_RELATED + 1] if each != item
        ]
        shown.append(item.replace(related=[one_line(str(each), 300) for each in others]))
    return shown


def call_record(top: State, prefix: str, state: State, call: CallState) -> CallRecord:
    """Derive the store's index row for a call."""
    started, waiting = call.started, call.waiting
    signature, status = started.signature if started else "", call.write
    if waiting and waiting.signature and not call.write:
        signature, status = waiting.signature, "waiting"
    return CallRecord(
        run_id=state.id,
        call_id=call.call.id,
        top_run_id=top.id,
        conversation=top.conversation_id,
        name=call.call.name,
        text=one_line(format_call(call.call.name, call.call.arguments), 200),
        signature=signature,
        status=status,
        attempt=f"{state.id}@{started.seq if started else call.call.id}",
        idempotency_key=idempotency_key(state, call),
        at=waiting.at if waiting else call.changed_at,
        item=pending_item(top, prefix, state, call),
    )


def idempotency_key(state: State, call: CallState) -> str:
    inherited = call.started.idempotency_key if call.started else ""
    return inherited or short_hash(f"{state.id}/{call.call.id}")
