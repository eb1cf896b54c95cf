"""A recorded run, with its sub-agents and its thread: read from a store, or from a file."""

import os
from typing import Literal

import msgspec

from plainloop._util.text import read_text
from plainloop.errors import SetupError, UnknownRun
from plainloop.evals.files import File
from plainloop.events import CallFinished, CallStarted, Ended, Event, Queued, Started, StoredEvent
from plainloop.messages import Value
from plainloop.protocols import Journal
from plainloop.runs.load import read_with_thread


class Recording(Value, frozen=True, omit_defaults=False):
    """One line of an exported file."""

    run: str
    events: list[StoredEvent]  # of the thread's earlier runs, then its own
    members: dict[str, list[StoredEvent]]  # of its sub-agents, by run
    format: Literal[1, 2] = 2

    @property
    def own_events(self) -> list[Event]:
        return [event for event in self.events if event.run_id == self.run]

    @property
    def earlier_events(self) -> list[Event]:
        return [event for event in self.events if event.run_id != self.run]


async def recording_of(journal: Journal, run_id: str) -> Recording:
    """Read a run; or, if its goal answered another's question, the run that went on with it."""
    events = await read_with_thread(journal, run_id)
    if isinstance(last := events[-1], Ended) and last.forwarded_to:
        return await recording_of(journal, last.forwarded_to[0])
    members: dict[str, list[Event]] = {}
    unread = [[event for event in events if event.run_id == run_id]]
    while unread:
        for event in unread.pop():
            if type(event) is CallStarted and event.child and event.child not in members:
                members[event.child] = await journal.read(event.child)
                unread.append(members[event.child])
    return Recording(run_id, events, members)  # type: ignore[arg-type]


def as_line(recording: Recording) -> str:
    """Write a recording for a file that may be committed."""
    events = list(map(_without_file_names, recording.events))
    members = {
        run_id: list(map(_without_file_names, each)) for run_id, each in recording.members.items()
    }
    return msgspec.json.encode(Recording(recording.run, events, members)).decode()


def _without_file_names(event: StoredEvent) -> StoredEvent:
    """Drop what names the user's files. None of it reaches a model."""
    match event:
        case CallFinished():
            return event.replace(traceback="")
        case Started():
            return event.replace(origin="")
        case Queued(started=Started() as started):
            return event.replace(started=started.replace(origin=""))
    return event


async def recordings_of(journal: Journal, run: File) -> list[Recording]:
    """Read the run that has this id, or all the runs of this exported file."""
    if not isinstance(run, str | os.PathLike):
        given = type(run).__name__
        raise SetupError(f"Give each run as an id or a file of its own, not as a {given}.")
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
