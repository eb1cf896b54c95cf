"""Reading a run back: its events in words, and its prompts, which are rebuilt by folding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from plainloop._util.text import format_call, measure, one_line
from plainloop.events import (
    CallFinished,
    CallRetrying,
    Chosen,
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
)
from plainloop.messages import Message, Request, measure_message
from plainloop.models.formats import prompted
from plainloop.prompt import Conversation, build_request
from plainloop.protocols import Journal
from plainloop.runs.load import read_with_thread
from plainloop.state import folding


class Piece(NamedTuple):
    """A part of a prompt, for a person to read."""

    source: str
    role: str
    tokens: int  # estimated
    text: str


def pieces(conversation: Conversation, request: Request) -> list[Piece]:
    parts = conversation.setup.instructions
    if request.instructions != "\n\n".join(parts.values()):
        parts = {"as rewritten for the model": request.instructions}
    texts = [(f"instructions: {source}", "system", text) for source, text in parts.items() if text]
    for spec in request.tools:
        tool = {"name": spec.name, "description": spec.description, "parameters": spec.schema}
        texts.append((f"tool: {spec.name}", "tools", msgspec.json.encode(tool).decode()))
    found = [Piece(source, role, measure(text).tokens, text) for source, role, text in texts]
    return found + [_piece(message) for message in request.messages]


def _piece(message: Message) -> Piece:
    lines = [message.text] if message.text else []
    if message.reasoning:
        lines.insert(0, f"(reasoning) {msgspec.json.encode(message.reasoning.data).decode()}")
    lines += [f"({call.id}) {format_call(call.name, call.arguments)}" for call in message.calls]
    lines += map(repr, message.media)
    source = f"{message.source}: {message.call_id}" if message.call_id else message.source
    return Piece(source, message.role, measure_message(message).tokens, "\n".join(lines))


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
        case Replied() | Chosen():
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
