"""The JSON routes. Each docstring here is also the route's description in OpenAPI."""

import re
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.errors import Reason, SetupError
from plainloop.evals.saving import case_of_thread
from plainloop.events import Approver, ItemKind, Outcome
from plainloop.journal.overview import Selection
from plainloop.messages import Json, Usage
from plainloop.protocols import Pending, RunRecord
from plainloop.runs.result import Action
from plainloop.runs.service import MAX_MESSAGE_CHARACTERS
from plainloop.service import START, Cursor, RunHandle
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.responses import HEARTBEAT, event_stream, frame, json_response
from plainloop.web.views.indexer import SEARCH_PATIENCE_SECONDS

PageSize = Annotated[int, Meta(ge=1, le=1000)]


class Limits(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    max_steps: int | None = None
    max_cost_cents: float | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None

    def given(self) -> Any:
        return {n: v for n in Limits.__struct_fields__ if (v := getattr(self, n)) is not None}


class Start(Limits):
    goal: str | list[Json]
    user: str | None = None
    thread: str | None = None
    history: list[Json] = []
    metadata: Json | None = None
    at: datetime | None = None
    wait: bool = False
    stream: bool = False


class Decision(Struct, kw_only=True, forbid_unknown_fields=True):
    by: str | None = None
    wait: bool = False


class Approve(Decision):
    call: str
    arguments: Json | None = None


class Deny(Decision):
    call: str
    reason: str = ""


class Settle(Decision):
    call: str
    result: Any


class Answer(Decision):
    call: str
    text: Annotated[str, Meta(pattern=r"\S", max_length=MAX_MESSAGE_CHARACTERS)]


class Send(Struct, forbid_unknown_fields=True):
    message: str | list[Json]


class Deliver(Struct, forbid_unknown_fields=True):
    key: str
    value: Any = None
    wait: bool = False


class Resume(Limits):
    seq: int | None = None
    wait: bool = False


class Cancel(Struct, forbid_unknown_fields=True):
    seq: int | None = None


class Listing(Struct):
    search: Annotated[str, Meta(max_length=200)] | None = None
    outcome: Outcome | Literal["running"] | None = None
    agent: str | None = None
    user: str | None = None
    thread: str | None = None
    parent: str | None = None
    before: str | None = None
    limit: PageSize = 50


class RunListing(Listing):
    metadata: str | None = None  # a JSON object


class ItemListing(Struct):
    kind: ItemKind | None = None
    approver: Approver | None = None
    name: str | None = None
    run_id: str | None = None
    agent: str | None = None
    user: str | None = None
    thread: str | None = None
    metadata: str | None = None
    after: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    limit: PageSize = 50


class Following(Struct):
    after: str = ""


class Run(Struct):
    """Staff get every field. Anyone else gets the first four, and their own pending items."""

    id: str
    outcome: Outcome | Literal["running"]
    text: str
    answer: Any
    agent: str = ""
    reason: Reason | None = None
    summary: str = ""
    actions: list[Action] = []
    pending: list[Pending] = []
    steps: int = 0
    cost_cents: float | None = None
    estimated: bool = False
    seconds: float = 0
    usage: Usage = Usage()
    changed: bool = False
    more_pending: bool = False  # in the answer to a decision, which lists only the next items


class Delivery(Struct):
    run: Run | None  # null if nothing waits for the key yet


async def start(context: RequestContext, body: Start) -> Response:
    """Start a run. You get 202 at once; with `wait`, its result; with `stream`, its events.

    With the header `Idempotency-Key`, the same request again gives the same run.
    """
    run = await context.service.start(
        context.caller,
        body.goal,
        history=body.history,
        user=body.user,
        thread=body.thread,
        metadata=body.metadata,
        at=body.at,
        key=context.idempotency_key,
        **body.given(),
    )
    if body.stream:
        return event_stream(_frames(context, run, START))
    wait = body.wait and body.at is None  # a request cannot stay open for days
    view = await context.service.view(context.caller, run, wait=wait)
    return json_response(view, 200 if wait else 202)


async def runs(context: RequestContext, asked: RunListing) -> list[Json]:
    """List runs, newest first. For the next page, give the last id as `before`."""
    # The index holds tools' results, which a customer could otherwise read by guessing.
    if asked.search and context.caller.staff and not asked.parent:
        return await _search(context, asked.search, asked)
    return await context.service.runs(context.caller, **_filters(asked))


async def pending(context: RequestContext, asked: ItemListing) -> list[Json]:
    """List open items, oldest first. For the next page, give the last `since` as `after`."""
    return await context.service.pending(context.caller, **_filters(asked))


async def run(context: RequestContext) -> Json:
    """Read a run's result so far."""
    return await context.service.view(context.caller, context.handle)


async def follow(context: RequestContext, asked: Following) -> Response:
    """Stream a run's events after `Last-Event-ID` or `after`. The last has the type `Result`."""
    last = context.request.headers.get("last-event-id") or asked.after
    if not (cursor := re.fullmatch(r"(?:(\d{1,12})(?:\.(\d{1,12}))?)?", last)):
        raise SetupError("Give the id of the last event as it was sent, such as 12 or 12.3.")
    after = int(cursor[1] or -1), int(cursor[2] or 0)
    return event_stream(_frames(context, context.handle, after))


async def approve(context: RequestContext, body: Approve) -> Json:
    """Let a waiting call run; with `arguments`, as corrected. A call in doubt runs again."""
    return await _decide(context, body, approve={body.call: body.arguments})


async def deny(context: RequestContext, body: Deny) -> Json:
    """Refuse a waiting call. The model is told the reason."""
    return await _decide(context, body, deny={body.call: body.reason})


async def settle(context: RequestContext, body: Settle) -> Json:
    """Record what a call in doubt really did. It does not run again."""
    return await _decide(context, body, results={body.call: body.result})


async def answer(context: RequestContext, body: Answer) -> Json:
    """Answer a question that the agent has asked. On a thread, the next message does so too."""
    return await _decide(context, body, results={body.call: body.text})


async def send(context: RequestContext, body: Send) -> Json:
    """Leave a message for a run. `accepted` is false if the run will not see it."""
    return {"accepted": await context.service.send(context.caller, context.handle, body.message)}


async def deliver(context: RequestContext, body: Deliver) -> Response:
    """Give the `Wait` on this key its value. You get 202 if nothing waits for it yet."""
    run = await context.service.deliver(context.caller, body.key, body.value)
    if run is None:
        return json_response({"run": None}, 202)
    return json_response({"run": await context.service.view(context.caller, run, wait=body.wait)})


async def resume(context: RequestContext, body: Resume) -> Json:
    """Go on after an escalation, with new totals. With `seq`, only if it has that many events."""
    service, caller = context.service, context.caller
    changed = await service.resume(caller, context.handle, seq=body.seq, by="web", **body.given())
    return await service.view(caller, context.handle, wait=body.wait) | {"changed": changed}


async def cancel(context: RequestContext, body: Cancel) -> Json:
    """Stop a run, withdraw its questions, or close its escalation. `seq` is as for resuming."""
    changed = await context.service.cancel(context.caller, context.handle, seq=body.seq, by="web")
    return await context.service.view(context.caller, context.handle) | {"changed": changed}


async def case(context: RequestContext) -> Response:
    """Give the run, with its whole thread, as a file of one case for `plainloop eval`."""
    saved = await case_of_thread(context.agent.journal, context.run.id)
    headers = {"Content-Disposition": f'attachment; filename="case-{context.run.id}.jsonl"'}
    return Response(msgspec.json.encode(saved) + b"\n", 200, headers, "application/json")


async def forget(context: RequestContext) -> Json:
    """Delete a remembered fact for good."""
    memory, fact_id = context.agent.fact_memory, context.request.path_params["fact"]
    return {"changed": memory is not None and bool(await memory.aforget(fact_id))}


async def _search(context: RequestContext, text: str, asked: RunListing) -> list[Json]:
    """Find runs as the pages do, and keep those that pass the other filters."""
    service, indexer, filters = context.service, context.app.indexer, _filters(asked)
    if not indexer.overview:
        return await service.runs(context.caller, **filters)
    if not await indexer.catch_up(SEARCH_PATIENCE_SECONDS):
        problem = "The runs are still being indexed for search: try again in a moment."
        raise HTTPException(503, problem, {"Retry-After": "1"})

    found: list[Json] = []
    selection = Selection(asked.agent, asked.user, asked.thread, before=asked.before)
    while len(found) < asked.limit:
        listed = await indexer.overview.runs(selection, text, asked.limit)
        for record, _ in listed:
            this_run = filters | {"id": record.id, "search": None}
            found += await service.runs(context.caller, **this_run)
        if len(listed) < asked.limit:
            break
        selection = selection._replace(before=listed[-1].record.id)
    return found[: asked.limit]


def _filters(asked: RunListing | ItemListing) -> Any:
    filters = msgspec.structs.asdict(asked)
    if asked.metadata:
        try:
            filters["metadata"] = msgspec.json.decode(asked.metadata, type=Json)
        except (msgspec.DecodeError, RecursionError):
            raise SetupError('Give metadata as a JSON object, such as {"ticket": "T-7"}.') from None
    return filters


async def _decide(context: RequestContext, body: Decision, **decision: Any) -> Json:
    service, caller = context.service, context.caller
    changed = await service.decide(caller, context.handle, by=body.by or "web", **decision)
    return await service.progress(caller, context.handle, wait=body.wait) | {"changed": changed}


async def _frames(
    context: RequestContext, run: RunHandle, after: Cursor
) -> AsyncGenerator[bytes, None]:
    async for batch in context.service.follow(context.caller, run, after):
        frames = [frame(event, _event_id(cursor)) for cursor, event in batch]
        yield b"".join(frames) or HEARTBEAT
    yield frame({"type": "Result"} | await context.service.view(context.caller, run))


def _event_id(cursor: Cursor) -> str:
    seq, deltas = cursor
    return f"{seq}.{deltas}" if deltas else str(seq)


ENDPOINTS = [
    Endpoint("POST", "/api/runs", start, Start, Run, streams=True, staff_only=False),
    Endpoint("GET", "/api/runs", runs, RunListing, list[RunRecord], staff_only=False),
    Endpoint("GET", "/api/pending", pending, ItemListing, list[Pending], staff_only=False),
    Endpoint("GET", "/api/runs/{run}", run, None, Run, staff_only=False),
    Endpoint("GET", "/api/runs/{run}/events", follow, Following, streams=True, staff_only=False),
    Endpoint("POST", "/api/runs/{run}/approve", approve, Approve, Run, staff_only=False),
    Endpoint("POST", "/api/runs/{run}/deny", deny, Deny, Run, staff_only=False),
    Endpoint("POST", "/api/runs/{run}/settle", settle, Settle, Run),
    Endpoint("POST", "/api/runs/{run}/answer", answer, Answer, Run, staff_only=False),
    Endpoint("POST", "/api/runs/{run}/send", send, Send, dict[str, bool], staff_only=False),
    Endpoint("POST", "/api/runs/{run}/resume", resume, Resume, Run),
    Endpoint("POST", "/api/runs/{run}/cancel", cancel, Cancel, Run, staff_only=False),
    Endpoint("GET", "/api/runs/{run}/case", case, None, Json),
    Endpoint("POST", "/api/deliveries", deliver, Deliver, Delivery),
    Endpoint("POST", "/api/facts/{fact}/forget", forget, None, dict[str, bool]),
]
