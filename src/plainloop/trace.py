"""Reading back what a run sent. No prompt is stored: each is rebuilt by folding the journal."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plainloop import context, lifecycle
from plainloop.conversation import Conversation
from plainloop.events import Event, Requested
from plainloop.journal import Journal
from plainloop.models import prompted
from plainloop.protocol import Request
from plainloop.state import folding


class Sent(NamedTuple):
    """One attempt at a request. `conversation` holds only until the next one is taken."""

    step: int
    intent: Requested
    conversation: Conversation

    def request(self) -> Request:
        return context.build(self.conversation, self.intent)

    def pieces(self) -> list[context.Piece]:
        """The request as the model got it, piece by piece."""
        request = self.request()
        request = prompted.rewrite(request) if self.conversation.model.prompted else request
        return context.pieces(self.conversation, request)


def requests_in(events: Iterable[Event], run_id: str) -> Iterator[Sent]:
    for event, state in folding(events):
        if isinstance(event, Requested) and state.id == run_id:
            yield Sent(state.spent.steps + 1, event, state.conversation)


async def requests_of(journal: Journal, run_id: str) -> Iterator[Sent]:
    return requests_in(await lifecycle.read_with_thread(journal, run_id), run_id)
