"""A run as a person reads it: its rows in time, one call, and the context of one request."""

import bisect
import itertools
from collections import Counter
from typing import NamedTuple

import msgspec

from plainloop import events
from plainloop._util.text import format_call, one_line
from plainloop.events import Event
from plainloop.messages import Call, Message
from plainloop.runs import trace
from plainloop.runs.trace import Piece
from plainloop.state import CallState, State, folding
from plainloop.web.views.figures import Cost, Team, is_script

WIDTH = 160


class Row(msgspec.Struct):
    event: Event
    kind: str  # of a line in `trace`; or model, tool, agent, script or stopped
    depth: int
    text: str = ""
    step: int = 0
    status: str = ""
    seconds: float | None = None
    cost: Cost | None = None
    marks: tuple[str, ...] = ()  # corrected, shortened
    offset: float = 0  # the working time before it


def rows(team: Team) -> list[Row]:
    """List the rows, with sub-agents' under their calls. Time spent waiting is left out."""
    state = team.top
    pairs = itertools.pairwise(state.events)
    waits = [(b.at, b.at - a.at) for a, b in pairs if isinstance(b, events.Resumed)]
    waited = [0, *itertools.accumulate(length for _, length in waits)]
    found = _rows(team, state, 0)
    for row in found:
        if state.ended and row.status == "open":
            row.status = "pending" if state.ended.outcome == "pending" else "stopped"
        over = bisect.bisect(waits, row.event.at, key=lambda wait: wait[0])
        row.offset = max(row.event.at - state.started.at - waited[over], 0)
    return found


def _rows(team: Team, state: State, depth: int) -> list[Row]:
    found: list[Row] = []
    with_a_row = set()
    step = 1
    for event in state.events:
        cost = team.costs.get((state.id, event.seq))
        match event:
            case events.Requested(aside=aside):
                request = Row(event, "model", depth, step=0 if aside else step, status="open")
                request.text = aside.purpose if aside else ""
                request.cost = cost
                found.append(request)
            case events.Replied():
                said = event.text or ", ".join(f"→ {call.name}" for call in event.calls)
                request.text = request.text or one_line(said, WIDTH)
                request.status = ""
                request.seconds = event.seconds
                step += bool(request.step)
            case events.RequestFailed():
                request.text = one_line(event.error, WIDTH)
                request.status = "failed"
                request.seconds = event.at - request.event.at
            case events.CallStarted() | events.CallFinished():
                call = state.calls[event.call_id]
                if event.call_id not in with_a_row:
                    with_a_row.add(event.call_id)
                    found.append(_call_row(event, call, depth))
                    found += _rows(team, call.child, depth + 1) if call.child else []
            case events.Ended(outcome="escalated"):
                found.append(Row(event, "stopped", depth, event.reason or ""))
            case events.Chosen():
                pass  # each of its calls has a row
            case events.Reserved() if cost:
                found.append(Row(event, "charged", depth, event.purpose, cost=cost))
            case _ if lines := trace.describe(event):
                text = one_line(_text(state, event, lines), WIDTH)
                found.append(Row(event, lines[0].kind, depth, text, cost=cost))
    return found


def _call_row(event: Event, call: CallState, depth: int) -> Row:
    text = one_line(format_call(call.call.name, call.call.arguments), WIDTH)
    row = Row(event, "agent" if call.child else "tool", depth, text, status="open")
    if call.corrected:
        row.marks += ("corrected",)
    if finished := call.finished:
        row.status = "" if finished.ok else finished.status
        row.seconds = finished.seconds
        if finished.digest or finished.max_tokens is not None:
            row.marks += ("shortened",)
    if call.write == "doubt":
        row.status = "unknown"
    if child := call.child:
        if child.goal and is_script(child):
            row.kind = "script"
            row.text = one_line(child.goal.text, WIDTH)
        spent = child.total()
        row.seconds = child.seconds
        row.cost = Cost(
            agent=child.started.agent,
            model="",
            cents=None if spent.unpriced else spent.cents,
            tokens=spent.usage.total_tokens,
            is_estimate=spent.estimated,
        )
    return row


def _text(state: State, event: Event, lines: list[trace.Line]) -> str:
    """Join an event's lines. An item's row names its call, since its reason is in English."""
    if isinstance(event, events.Asked) and event.kind != "question":
        call = state.calls[event.call_id].call
        return format_call(call.name, event.arguments) if event.name else call.name
    if isinstance(event, events.Decided):
        return " · ".join(filter(None, [event.by, state.items[event.id].call.name, event.text]))
    if isinstance(event, events.Opaque) and not event.text.startswith(event.name):
        return f"{event.name}: {event.text}"
    return " · ".join(line.text for line in lines)


class CallStory(NamedTuple):
    """What was asked for, what ran, and what the model was shown."""

    call: CallState
    asked: Call
    corrected_by: str | None
    seen: Message | None  # None if no request has held the result, or no model reads it

    def result_text(self) -> str:
        """Give the result with each attachment's placeholder in plain words."""
        assert self.call.finished
        text = self.call.finished.text
        for media in self.call.finished.media:
            text = text.replace(repr(media), trace.describe_media(media))
        return text


def call_story(thread: list[Event], state: State, call_id: str) -> CallStory:
    call = state.calls[call_id]
    asked, corrected_by = call.call, None
    for event in state.events:
        if isinstance(event, events.Replied | events.Chosen):
            asked = next((each for each in event.calls if each.id == call_id), asked)
        elif isinstance(event, events.Decided) and event.arguments is not None:
            corrected_by = event.by if state.items[event.id] is call else corrected_by
    return CallStory(call, asked, corrected_by, _first_seen(thread, state.id, call))


def _first_seen(thread: list[Event], run_id: str, call: CallState) -> Message | None:
    """Find the result as the first answered request after it held it. A compaction may cut it."""
    if not (call.finished and call.in_prompt):
        return None
    for event, state in folding(thread):
        is_later = state.id == run_id and event.seq > call.finished.seq > 0
        if is_later and isinstance(event, events.Replied) and not state.aside_replies:
            messages = reversed(state.conversation.messages)
            return next((each for each in messages if each.call_id == call.call.id), None)
    return None


class Part(NamedTuple):
    piece: Piece
    source: str  # instructions, tools, memory, history or results
    is_new: bool


def context(thread: list[Event], run_id: str, seq: int) -> list[Part]:
    """List what one request sent, and which of it the step before did not."""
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
