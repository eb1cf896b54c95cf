"""A conversation as its user reads it: what each side said, in the order of time."""

from typing import Literal, NamedTuple

import msgspec

from plainloop import events
from plainloop.mailbox import Sent
from plainloop.protocols import Journal, RunRecord
from plainloop.runs.load import load_state
from plainloop.state import CallState, State, fold
from plainloop.web.views.cards import Card, cards_of_run


class Entry(NamedTuple):
    kind: Literal["user", "agent", "call", "card", "ending"]
    key: str
    at: float
    state: State
    text: str = ""
    call: CallState | None = None
    card: Card | None = None


async def entries_of(journal: Journal, record: RunRecord, *, for_staff: bool) -> list[Entry]:
    """List a turn's entries. Only staff get its calls, and the cards that are not the user's."""
    if not (own := await journal.read(record.id)):  # it has just been deleted
        return []
    state = fold(own)  # without the turns before it, which only a card needs
    has_children = any(call.started and call.started.child for call in state.calls.values())
    if not state.is_final or state.has_items() or has_children:
        state = await load_state(journal, record.id)
    entries = _said(state) + _questions(state)

    if not state.is_final:
        for mail in await journal.mail(state.id):
            if mail.kind == "message" and mail.body:
                text = msgspec.json.decode(mail.body, type=Sent).goal.text
                entries.append(Entry("user", f"mail-{mail.number}", state.at, state, text))
    for prefix, _, call in state.walk() if for_staff else ():
        if begun := call.started or call.finished:
            key = f"call-{state.id}/{prefix}{call.call.id}"
            entries.append(Entry("call", key, begun.at, state, call=call))
    cards = await cards_of_run(journal, state)
    for card in cards:
        if card.item and card.item.kind == "question":  # it is among what was said
            continue
        if for_staff or (card.item and card.item.approver == "user"):
            at = card.item.since if card.item else state.at
            entries.append(Entry("card", card.key, at, state, card=card))
    if state.ended and state.ended.outcome != "done":
        # A run that waits is dated by its items, since each later turn adds to its events.
        waits = [card.item.since for card in cards if card.item and not state.ended.reason]
        at = max(waits, default=state.at)
        entries.append(Entry("ending", f"end-{state.id}", at, state))
    return entries


def _said(state: State) -> list[Entry]:
    found = []

    def add(kind: Literal["user", "agent"], event: events.Event, text: str) -> None:
        if text.strip():
            found.append(Entry(kind, f"said-{state.id}-{event.seq}", event.at, state, text))

    if state.goal:
        found.append(Entry("user", f"goal-{state.id}", state.events[0].at, state, state.goal.text))
    is_aside = False
    unaccepted = None  # an answer that may yet be sent back
    for event in state.events:
        match event:
            case events.Requested():
                is_aside = event.aside is not None
            case events.Replied(withheld=False) if not is_aside:
                unaccepted = None if event.calls else event
                add("agent", event, event.text if event.calls else "")
            case events.Noted() if event.why != "info":
                unaccepted = None
            case events.Received():
                if unaccepted:
                    add("agent", unaccepted, unaccepted.text)
                    unaccepted = None
                add("user", event, event.text)
    if state.closed and state.closed.outcome == "done":
        add("agent", unaccepted or state.closed, state.answer)
    elif unaccepted and not state.ended:
        add("agent", unaccepted, state.answer)
    return found


def _questions(top: State) -> list[Entry]:
    """List what the agent and its sub-agents asked, and the answers that are not turns."""
    found = []
    for state in (top, *(call.child for *_, call in top.walk() if call.child)):
        asked = set()
        for event in state.events:
            key = f"said-{state.id}-{event.seq}"
            match event:
                case events.Asked(kind="question"):
                    asked.add(event.id)
                    found.append(Entry("agent", key, event.at, top, event.why))
                case events.Decided(verdict="settled", source="") if event.id in asked:
                    found.append(Entry("user", key, event.at, top, event.text))
    return found
