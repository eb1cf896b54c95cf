"""Printing. Text from models and tools is escaped, so that it cannot drive the terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from plainloop.events import (
    CallFinished,
    CallRetrying,
    Compacted,
    Decided,
    Ended,
    Event,
    Noted,
    Planned,
    Recalled,
    Remembered,
    Replied,
    RequestFailed,
    Routed,
    TextDelta,
)
from plainloop.result import Result
from plainloop.text import one_line, printable, spell_call


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def out(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def out_json(value: Any) -> None:
    # ASCII where the console's encoding might not hold a character, so that it stays valid JSON.
    utf8 = (sys.stdout.encoding or "").lower().startswith("utf")
    out(json.dumps(msgspec.to_builtins(value), ensure_ascii=not utf8, indent=2))


def lines_for(event: Event) -> list[str]:
    """What a person following a run would want to read about an event."""
    match event:
        case Planned():
            return [f"   {one_line(step, 200)}" for step in str(event).splitlines()]
        case Recalled() | Remembered():
            verb = type(event).__name__.lower()
            return [f"   {verb}: {one_line(fact.text, 200)}" for fact in event.facts]
        case Replied() | Routed():
            return [f"-> {one_line(spell_call(c.name, c.arguments), 300)}" for c in event.calls]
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


class Follower:
    """Shows a stream as it happens. `run_id` is known from its first event on."""

    def __init__(self) -> None:
        self.run_id = ""
        self.shown = ""  # the text that is last on the screen

    def follow(self, events: Iterable[Event]) -> Result:
        # Text is not known to be the answer until its reply ends, so it streams as progress.
        pieces: list[str] = []
        for event in events:
            self.run_id = self.run_id or event.run_id
            if isinstance(event, TextDelta):
                pieces.append(event.text)
                say(event.text, end="")
                continue
            if pieces:
                say("")
                self.shown, pieces = "".join(pieces), []
            for line in lines_for(event):
                say(line)
                self.shown = ""
        assert isinstance(event, Ended)
        return event.result
