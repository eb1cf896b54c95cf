"""A recorded run: read from a store or a file, and laid out for a replay to play back."""

import os
from collections import Counter, deque
from collections.abc import Iterable
from typing import Literal

import msgspec

from plainloop._util.text import read_text
from plainloop.errors import SetupError, UnknownRun
from plainloop.evals.files import File
from plainloop.events import (
    CallFinished,
    CallStarted,
    Compacted,
    Ended,
    Event,
    Note,
    Recalled,
    Replied,
    Requested,
    RequestFailed,
    Resumed,
    StoredEvent,
)
from plainloop.messages import ModelInfo, Request, Value
from plainloop.prompt import build_request
from plainloop.protocols import Journal
from plainloop.runs.load import read_with_thread
from plainloop.state import State, folding

OWN_STOPS = ("asked", "repeating", "context")  # the loop comes to these again by itself


class Recording(Value, frozen=True, omit_defaults=False):
    """One line of an exported file."""

    run: str
    events: list[StoredEvent]  # of the thread's earlier runs, then its own
    members: dict[str, list[StoredEvent]]  # of its sub-agents, by run
    format: Literal[1, 2] = 2


async def recording_of(journal: Journal, run_id: str) -> Recording:
    events = await read_with_thread(journal, run_id)
    members: dict[str, list[Event]] = {}
    unread = [[event for event in events if event.run_id == run_id]]
    while unread:
        for event in unread.pop():
            if type(event) is CallStarted and event.child and event.child not in members:
                members[event.child] = await journal.read(event.child)
                unread.append(members[event.child])
    return Recording(run_id, events, members)  # type: ignore[arg-type]


def as_line(recording: Recording) -> str:
    """Without tracebacks, which name paths and never reach a model."""

    def bare(events: list[StoredEvent]) -> list[StoredEvent]:
        return [e.replace(traceback="") if isinstance(e, CallFinished) else e for e in events]

    members = {run_id: bare(events) for run_id, events in recording.members.items()}
    return msgspec.json.encode(Recording(recording.run, bare(recording.events), members)).decode()


async def recordings_of(journal: Journal, run: File) -> list[Recording]:
    """`run` is an id, or an exported file."""
    if not (isinstance(run, str) and run.isalnum()) or os.path.isfile(run):
        return _recordings_in(run)
    try:
        return [await recording_of(journal, run)]
    except UnknownRun as error:  # wrong usage, which CI must not take for a difference
        raise SetupError(str(error)) from None


def _recordings_in(file: File) -> list[Recording]:
    found = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line.strip():
                found.append(msgspec.json.decode(line, type=Recording))
        except (msgspec.DecodeError, RecursionError) as error:
            problem = f"not an exported run ({error}): make it with `plainloop export`."
            raise SetupError(f"{file}, line {number}: {problem}") from None
    if not found:
        raise SetupError(f"{file} holds no runs: add some with `plainloop export`.")
    return found


class Exchange(msgspec.Struct):
    """One attempt at a request, and what came of it."""

    request: Request
    intent: Requested
    model: ModelInfo
    before: deque[Compacted | Ended]  # since the last attempt; each end was resumed
    outcome: Replied | RequestFailed | None = None


class Tape:
    """What the world told one run, in order."""

    def __init__(self, events: Iterable[Event], run_id: str) -> None:
        self.exchanges: deque[Exchange] = deque()
        self.has_recalled = False
        self.facts: tuple[Note, ...] = ()
        self.resumptions: Counter[str | None] = Counter()  # by the reason of the escalation
        self.state: State
        ended, before = None, deque[Compacted | Ended]()
        for event, self.state in folding(events):
            if event.run_id != run_id:
                continue
            if isinstance(event, Requested):
                if self.exchanges and not self.exchanges[-1].outcome:  # a crash cut it off
                    before = self.exchanges.pop().before + before
                conversation = self.state.conversation
                request = build_request(conversation, event)
                self.exchanges.append(Exchange(request, event, conversation.model, before))
                before = deque()
            elif isinstance(event, Compacted):
                before.append(event)
            elif isinstance(event, Replied | RequestFailed):
                self.exchanges[-1].outcome = event
            elif isinstance(event, Recalled):
                self.facts = event.facts
                self.has_recalled = True
            elif isinstance(event, Ended):
                ended = event if event.outcome == "escalated" else None
            elif isinstance(event, Resumed) and ended:
                self.resumptions[ended.reason] += 1
                if ended.reason not in OWN_STOPS:
                    before.append(ended)
                ended = None
