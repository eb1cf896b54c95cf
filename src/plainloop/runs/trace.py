"""Reading a run back: its events in words, and its prompts, which are rebuilt by folding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plainloop._util.text import format_call, one_line
from plainloop.events import (
    CallFinished,
    CallRetrying,
    Compacted,
    Decided,
    Event,
    Noted,
    Planned,
    Recalled,
    Remembered,
    Replied,
    Requested,
    RequestFailed,
    Routed,
)
from plainloop.journal import Journal
from plainloop.messages import Request
from plainloop.models.formats import prompted
from plainloop.prompt import Conversation, Piece, build_request, pieces
from plainloop.runs.load import read_with_thread
from plainloop.state import folding


class Sent(NamedTuple):
    """One attempt at a request. `conversation` holds only until the next one is taken."""

    step: int
    intent: Requested
    conversation: Conversation

    def request(self) -> Request:
        return build_request(self.conversation, self.intent)

    def pieces(self) -> list[Piece]:
        """The request as the model got it, piece by piece."""
        request = self.request()
        request = prompted.rewrite(request) if self.conversation.model.prompted else request
        return pieces(self.conversation, request)


def requests_in(events: Iterable[Event], run_id: str) -> Iterator[Sent]:
    for event, state in folding(events):
        if isinstance(event, Requested) and state.id == run_id:
            yield Sent(state.spent.steps + 1, event, state.conversation)


async def requests_of(journal: Journal, run_id: str) -> Iterator[Sent]:
    return requests_in(await read_with_thread(journal, run_id), run_id)


def lines_for(event: Event) -> list[str]:
    """What a person following a run would want to read about an event."""
    match event:
        case Planned():
            return [f"   {one_line(step, 200)}" for step in str(event).splitlines()]
        case Recalled() | Remembered():
            verb = type(event).__name__.lower()
            return [f"   {verb}: {one_line(fact.text, 200)}" for fact in event.facts]
        case Replied() | Routed():
            return [f"-> {one_line(format_call(c.name, c.arguments), 300)}" for c in event.calls]
        case CallFinished(status="runtime"):
            return []
        case CallFinished():
            return [f"<- {event.name}: {one_line(event.digest or event.text, 200)}"]
        case CallRetrying():
            return [f"   {event.error}; trying again"]
        case RequestFailed():
            return [f"   {one_line(event.error, 300)}"]
        case Decided():
            return [f"   {event.id} {event.verdict}{f' by {event.by}' if event.by else ''}"]
        case Noted():
            return [f"   told the model: {one_line(event.text, 200)}"]
        case Compacted():
            return ["   made room in the context" + (" with a summary" if event.summary else "")]
    return []
