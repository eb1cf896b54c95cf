"""Printing. Text from models and tools is escaped, so that it cannot drive the terminal."""

import json
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from plainloop._util.text import printable
from plainloop.events import Ended, Event, TextDelta
from plainloop.runs.result import Result
from plainloop.runs.trace import lines_for


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def out(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def out_json(value: Any) -> None:
    # ASCII where the console's encoding might not hold a character, so that it stays valid JSON.
    utf8 = (sys.stdout.encoding or "").lower().startswith("utf")
    out(json.dumps(msgspec.to_builtins(value), ensure_ascii=not utf8, indent=2))


def out_either(as_json: bool, value: Any, text: str) -> None:
    if as_json:
        out_json(value)
    else:
        out(text)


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
        result: Result = event.result
        return result
