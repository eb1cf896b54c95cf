"""Reading a run back: its events in words, and its prompts, which are rebuilt by folding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from plainloop import events
from plainloop._util.text import format_call, measure, one_line
from plainloop.events import Event, Requested, Reserved
from plainloop.messages import Media, Message, Request, measure_message
from plainloop.models.formats import prompted
from plainloop.prompt import Conversation, build_request
from plainloop.protocols import Journal
from plainloop.run import as_opaque
from plainloop.runs.load import read_with_thread
from plainloop.state import folding


class Piece(NamedTuple):
    """A part of a prompt, for a person to read."""

    source: str
    role: str
    tokens: int  # estimated
    text: str
    media: tuple[Media, ...] = ()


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
    lines += map(describe_media, message.media)
    source = f"{message.source}: {message.call_id}" if message.call_id else message.source
    tokens = measure_message(message).tokens
    return Piece(source, message.role, tokens, "\n".join(lines), message.media)


def describe_media(media: Media) -> str:
    return f"[{media.name or media.mime}, {len(media.data):,} bytes]"


class Sent(NamedTuple):
    """One attempt at a request. `conversation` holds only until the next one is taken."""

    step: int
    intent: Requested
    conversation: Conversation

    def request(self) -> Request:
        return build_request(self.conversation, self.intent)

    def pieces(self) -> list[Piece]:
        """List the request as the model got it, piece by piece."""
        request = self.request()
        request = prompted.rewrite(request) if self.conversation.model.prompted else request
        return pieces(self.conversation, request)


def requests_in(thread: Iterable[Event], run_id: str) -> Iterator[Sent]:
    for event, state in folding(thread):
        if isinstance(event, Requested) and state.id == run_id:
            yield Sent(state.spent.steps + 1, event, state.conversation)
        elif isinstance(event, Reserved) and event.request.aside and state.id == run_id:
            yield Sent(
                state.spent.steps + 1, event.request.replace(seq=event.seq), state.conversation
            )


async def requests_of(journal: Journal, run_id: str) -> Iterator[Sent]:
    return requests_in(await read_with_thread(journal, run_id), run_id)


class Line(NamedTuple):
    """One thing to say about an event. The terminal and the pages each have words for its kind."""

    kind: str
    text: str = ""
    subject: str = ""  # the tool, the item or the extension's event that it is about


# Each kind of line, as the terminal writes it.
TERMINAL = {
    "call": "-> {text}",
    "result": "<- {subject}: {text}",
    "progress": "   {subject}: {text}",
    "retry": "   {text}; trying again",
    "request_failed": "   {text}",
    "approval": "   {subject} waits for approval: {text}",
    "in_doubt": "   {subject} is in doubt: {text}",
    "question": "   {subject} asks the user: {text}",
    "event": "   {subject} waits for an event: {text}",
    "timer": "   {subject} waits for a time: {text}",
    "approved": "   {subject} approved{text}",
    "denied": "   {subject} denied{text}",
    "settled": "   {subject} settled{text}",
    "withdrawn": "   {subject} withdrawn{text}",
    "lapsed": "   {subject} no longer needs approval{text}",
    "resumed": "   taken up by {text}",
    "received": "   the user said: {text}",
    "noted": "   told the model: {text}",
    "caught_up": "   told the model of other turns: {text}",
    "compacted": "   made room in the context",
    "summarized": "   made room in the context with a summary",
    "set_aside": "   set aside part of the context: {text}",
    "detached": "   the conversation went on without this run",
    "handed_off": "   handed the conversation to {text}",
    "charged": "   paid for {text}",
    "planned": "   {text}",
    "recalled": "   recalled: {text}",
    "remembered": "   remembered: {text}",
    "extension": "   {subject}: {text}",
}


def describe(event: Event) -> list[Line]:
    """Say what a person following a run would want to know about an event."""
    match event:
        case events.Replied() | events.Chosen():
            return [Line("call", format_call(call.name, call.arguments)) for call in event.calls]
        case events.CallFinished() if event.status != "runtime":
            return [Line("result", event.digest or event.text, event.name)]
        case events.Progress():
            return [Line("progress", str(event), event.name)]
        case events.CallRetrying():
            return [Line("retry", event.error)]
        case events.RequestFailed():
            return [Line("request_failed", event.error)]
        case events.Asked():
            return [Line(event.kind, event.why, event.id)]
        case events.Decided():
            return [Line(event.verdict, event.by or "", event.id)]
        case events.Resumed() if event.by:
            return [Line("resumed", event.by)]
        case events.Received():
            return [Line("received", event.text)]
        case events.Noted():
            return [Line("noted", event.text)]
        case events.CaughtUp() if event.text:
            return [Line("caught_up", event.text)]
        case events.Compacted():
            return [Line("summarized" if event.summary else "compacted", event.summary)]
        case events.SetAside():
            return [Line("set_aside", event.note)]
        case events.Detached():
            return [Line("detached")]
        case events.HandedOff():
            return [Line("handed_off", name) for name in event.handoffs[-1:]]
        case events.Charged():
            return [Line("charged", event.purpose)]
        case events.Planned():
            return [Line("planned", step) for step in str(event).splitlines()]
        case events.Recalled():
            return [Line("recalled", fact.text) for fact in event.facts]
        case events.Remembered():
            return [Line("remembered", fact.text) for fact in event.facts]
        case events.Reminded() | events.Pinned() if event.text:
            return [Line("noted", event.text)]
        case events.Opaque():
            return [Line("extension", event.text, event.name)]
    return []


def lines_for(event: Event) -> list[str]:
    """Write an event for the terminal. A stream holds an extension's event as its own class."""
    if not isinstance(event, events.StoredEvent | events.Streamed):
        event = as_opaque(event)
    lines = []
    for kind, text, subject in describe(event):
        short = one_line(text, 200 if kind == "result" else 300)
        if isinstance(event, events.Decided) and short:
            short = f" by {short}"
        lines.append(TERMINAL[kind].format(text=short, subject=subject))
    return lines
