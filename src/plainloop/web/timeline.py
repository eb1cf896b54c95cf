"""A run as a person reads it: its rows in time, and the context of one of its requests."""

import bisect
import itertools
from collections import Counter
from typing import NamedTuple

import msgspec

from plainloop import events
from plainloop._util.text import format_call, one_line
from plainloop.events import Event
from plainloop.protocols import Journal
from plainloop.runs import trace
from plainloop.runs.trace import Piece
from plainloop.state import State


class Row(msgspec.Struct):
    event: Event
    kind: str
    depth: int
    text: str = ""
    step: int = 0
    status: str = ""
    seconds: float | None = None
    tokens: int = 0
    offset: float = 0  # the working time before it


async def rows(journal: Journal, state: State) -> list[Row]:
    """Sub-agents' rows come under their calls. Time spent waiting for a person is left out."""
    own = (await journal.read(state.id))[: state.seq]
    pairs = itertools.pairwise(own)
    waits = [(b.at, b.at - a.at) for a, b in pairs if isinstance(b, events.Resumed)]
    waited = [0, *itertools.accumulate(length for _, length in waits)]
    found = await _rows(journal, state, own, 0)
    for row in found:
        row.status = "pending" if state.ended and row.status == "open" else row.status
        over = bisect.bisect(waits, row.event.at, key=lambda wait: wait[0])
        row.offset = max(row.event.at - state.started.at - waited[over], 0)
    return found


async def _rows(journal: Journal, state: State, own: list[Event], depth: int) -> list[Row]:
    found: list[Row] = []
    calls: dict[str, Row] = {}
    step = 1
    for event in own:
        match event:
            case events.Requested(aside=aside):
                text, number = (aside.purpose, 0) if aside else ("", step)
                found.append(request := Row(event, "model", depth, text, number, "open"))
            case events.Replied():
                said = event.text or ", ".join(f"→ {call.name}" for call in event.calls)
                request.text, request.status = request.text or one_line(said, 160), ""
                request.seconds, request.tokens = event.seconds, event.usage.total_tokens
                step += bool(request.step)
            case events.RequestFailed():
                request.text, request.status = one_line(event.error, 160), "failed"
                request.seconds = event.at - request.event.at
            case events.CallStarted() | events.CallFinished():
                progress = state.calls[event.call_id]
                if not (row := calls.get(event.call_id)):
                    text = one_line(format_call(progress.call.name, progress.call.arguments), 160)
                    kind = "agent" if progress.child else "tool"
                    found.append(row := Row(event, kind, depth, text, status="open"))
                    calls[event.call_id] = row
                    if child := progress.child:
                        inner = (await journal.read(child.id))[: child.seq]
                        found += await _rows(journal, child, inner, depth + 1)
                if isinstance(event, events.CallFinished):
                    row.status = "" if event.ok else event.status
                    row.seconds = progress.child.seconds if progress.child else event.seconds
            case events.Asked():
                call, progress = state.calls[event.call_id].call, state.items[event.id]
                status = "pending" if progress.waiting == event and not progress.finished else ""
                found.append(Row(event, "asked", depth, call.name, status=status))
            case events.Decided():
                text = one_line(" · ".join(filter(None, [event.by, event.text])), 160)
                found.append(Row(event, event.verdict, depth, text))
            case events.Recalled(facts=facts) | events.Remembered(facts=facts) if facts:
                text = one_line(" · ".join(fact.text for fact in facts), 160)
                found.append(Row(event, type(event).__name__.lower(), depth, text))
            case events.Noted(text=text) | events.Compacted(summary=text):
                found.append(Row(event, type(event).__name__.lower(), depth, one_line(text, 160)))
            case events.Ended(outcome="escalated"):
                found.append(Row(event, "stopped", depth, one_line(event.detail, 160)))
    return found


class Part(NamedTuple):
    piece: Piece
    source: str  # instructions, tools, memory, history or results
    is_new: bool


def context(thread: list[Event], run_id: str, seq: int) -> list[Part]:
    """What one request sent, and which of it the step before did not."""
    seen = {sent.intent.seq: sent for sent in trace.requests_in(thread, run_id)}
    step = 0 if seen[seq].intent.aside else seen[seq].step
    earlier = [n for n, sent in seen.items() if sent.step == step - 1 and not sent.intent.aside]
    wanted = (*earlier[-1:], seq)
    *before, pieces = (
        sent.pieces() for sent in trace.requests_in(thread, run_id) if sent.intent.seq in wanted
    )
    old = Counter(before[0] if before else pieces)
    parts = []
    for piece in pieces:
        old[piece] -= 1
        parts.append(Part(piece, _source(piece), old[piece] < 0))
    return parts


def _source(piece: Piece) -> str:
    name = piece.source.partition(":")[0]
    known = {
        "instructions": "instructions",
        "tool": "tools",
        "memory": "memory",
        "result": "results",
    }
    return known.get(name, "results" if piece.role == "tool" else "history")
