"""A reply's text on its way from a worker to the processes that follow its run.

The pieces pass through a table beside the journal, and are deleted when their request is over. They
are only a preview: a follower makes up for any that it missed from the stored reply.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from plainloop.errors import StoreError
from plainloop.events import Event, Queued, Replied, Requested, RequestFailed, Resumed, TextDelta
from plainloop.protocols import Journal

WRITE_SECONDS = 0.02  # between a worker's writes, each of which serves all of its runs

# Other events, such as a charge for memory, may be stored while a request is under way.
_ENDS_A_REQUEST = (Replied, RequestFailed, Requested, Queued, Resumed)


class Piece(NamedTuple):
    run_id: str
    seq: int  # of the request
    position: int  # the characters before it
    text: str


@runtime_checkable
class TextStore(Protocol):
    """A journal that can pass text on. With any other, a reply reaches followers in one piece."""

    async def add_pieces(self, pieces: Sequence[tuple[str, int, int, str]]) -> None:
        """Store pieces. One that is there already stays as it is."""

    async def read_pieces(self, run_id: str, seq: int, position: int) -> list[tuple[int, str]]:
        """List the position and text of a request's pieces, from this position on."""

    async def drop_pieces(self, run_ids: Sequence[str]) -> None:
        """Delete all pieces of these runs."""


class TextWriter:
    """Writes the text of a worker's runs to one store. No run waits for it."""

    def __init__(self, store: TextStore) -> None:
        self._store = store
        self._unwritten: dict[str, Piece] = {}
        self._written: set[str] = set()  # the runs that have pieces in the store
        self._stale: set[str] = set()  # and those among them whose request is over
        self._writing: asyncio.Task[None] | None = None

    def add(self, piece: Piece) -> None:
        if earlier := self._unwritten.get(piece.run_id):
            piece = earlier._replace(text=earlier.text + piece.text)
        self._unwritten[piece.run_id] = piece
        self._write_soon()

    def drop(self, run_id: str) -> None:
        self._unwritten.pop(run_id, None)
        if run_id in self._written:
            self._written.remove(run_id)
            self._stale.add(run_id)
            self._write_soon()

    async def finish(self) -> None:
        if self._writing:
            await self._writing

    def _write_soon(self) -> None:
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._unwritten or self._stale:
            stale, pieces = list(self._stale), list(self._unwritten.values())
            self._written.update(self._unwritten)
            self._stale.clear()
            self._unwritten.clear()
            with contextlib.suppress(StoreError):  # the run's next commit reports it
                await self._store.drop_pieces(stale)
                await self._store.add_pieces(pieces)
            await asyncio.sleep(WRITE_SECONDS)


class WorkerStream:
    """The `Stream` of one piece of a worker's work. It hands the text to a writer."""

    def __init__(self, writer: TextWriter) -> None:
        self._writer = writer
        self._places: dict[str, tuple[int, int]] = {}  # by run: the request, and its text's length

    def put(self, event: Event) -> None:
        run_id = event.run_id
        if isinstance(event, TextDelta):
            if place := self._places.get(run_id):
                seq, length = place
                self._writer.add(Piece(run_id, seq, length, event.text))
                self._places[run_id] = seq, length + len(event.text)
            return
        if isinstance(event, _ENDS_A_REQUEST) and run_id in self._places:
            del self._places[run_id]
            self._writer.drop(run_id)
        if isinstance(event, Requested):
            self._places[run_id] = event.seq, 0

    async def drained(self) -> None:
        """Return at once, since a worker's run does not wait for its followers."""

    def close(self) -> None:
        for run_id in self._places:
            self._writer.drop(run_id)


class TextReader:
    """Gives a follower the text of each reply that comes while it follows."""

    def __init__(self, journal: Journal, so_far: list[Event]) -> None:
        self._store = journal if isinstance(journal, TextStore) else None
        self._request: Requested | None = None
        self._shown = ""
        for event in so_far:
            self._note(event)

    async def read(self) -> list[Event]:
        """Read what the request under way has added since the last look."""
        request, deltas = self._request, list[Event]()
        if not (request and self._store):
            return deltas
        pieces = await self._store.read_pieces(request.run_id, request.seq, len(self._shown))
        for position, text in pieces:
            if position == len(self._shown):  # nothing is shown after a gap
                self._shown += text
                deltas.append(TextDelta(text, run_id=request.run_id))
        return deltas

    def completed(self, events: list[Event]) -> list[Event]:
        """Put before each reply among new events the text of it that was not yet shown."""
        whole = list[Event]()
        for event in events:
            if self._request and isinstance(event, Replied) and (rest := self._rest_of(event.text)):
                whole.append(TextDelta(rest, run_id=event.run_id))
            whole.append(event)
            self._note(event)
        return whole

    def _note(self, event: Event) -> None:
        if isinstance(event, _ENDS_A_REQUEST):
            self._request = event if isinstance(event, Requested) and not event.aside else None
            self._shown = ""

    def _rest_of(self, text: str) -> str:
        for shown in (self._shown, self._shown.lstrip()):
            if text.startswith(shown):
                return text[len(shown) :]
        return ""
