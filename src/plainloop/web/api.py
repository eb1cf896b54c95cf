"""The JSON routes. Each docstring here is also the route's description in OpenAPI."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from plainloop.errors import Reason, SetupError
from plainloop.evals.cases import case_from
from plainloop.events import Event, Outcome, Replied, RequestFailed, TextDelta
from plainloop.messages import Json, Usage
from plainloop.protocols import Pending, RunRecord
from plainloop.runs.load import load_state
from plainloop.runs.result import Action
from plainloop.web.runner import START, Live, Place
from plainloop.web.visit import HEARTBEAT, Endpoint, RequestContext, as_json, event_stream, frame

_PUBLIC = ("outcome", "answer")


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
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class Following(Struct):
    after: str = ""


class Run(Struct):
    """Staff get every field. Anyone else gets the first four, which are safe for a customer."""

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


async def start(visit: RequestContext, body: Start) -> Response:
    """Start a run. You get 202 at once; with `wait`, its result; with `stream`, its events."""
    live = await visit.start(body.goal, body.history, body.user, body.thread, body.given())
    if body.stream:
        return event_stream(_frames(visit, live.run_id, START, live))
    return as_json(await _view(visit, live.run_id, wait=body.wait), 200 if body.wait else 202)


async def runs(visit: RequestContext, asked: Listing) -> list[RunRecord]:
    """List runs, newest first. For the next page, give the last id as `before`."""
    return await visit.agent.aruns(**msgspec.structs.asdict(asked))


async def run(visit: RequestContext) -> Json:
    """A run's result so far."""
    return await _view(visit, visit.run.id)


async def follow(visit: RequestContext, asked: Following) -> Response:
    """A run's events, after `Last-Event-ID` or `after`. The last has the type `Result`."""
    last = visit.request.headers.get("last-event-id") or asked.after
    if not (place := re.fullmatch(r"(?:(\d{1,12})(?:\.(\d{1,12}))?)?", last)):
        raise SetupError("Give the id of the last event as it was sent, such as 12 or 12.3.")
    after = int(place[1] or -1), int(place[2] or 0)
    return event_stream(_frames(visit, visit.run.id, after))


async def approve(visit: RequestContext, body: Approve) -> Json:
    """Let a waiting call run; with `arguments`, as corrected. A call in doubt runs again."""
    return await _decide(visit, body, approve={body.call: body.arguments})


async def deny(visit: RequestContext, body: Deny) -> Json:
    """Refuse a waiting call. The model is told the reason."""
    return await _decide(visit, body, deny={body.call: body.reason})


async def settle(visit: RequestContext, body: Settle) -> Json:
    """Record what a call in doubt really did. It does not run again."""
    return await _decide(visit, body, results={body.call: body.result})


async def resume(visit: RequestContext, body: Resume) -> Json:
    """Go on after an escalation, with new totals. With `seq`, only if it has that many events."""
    changed = await visit.runner.resume(visit.run.id, (), body.seq, **body.given())
    return await _view(visit, visit.run.id, wait=body.wait) | {"changed": changed}


async def cancel(visit: RequestContext, body: Cancel) -> Json:
    """Stop a run, withdraw its questions, or close its escalation. `seq` is as for resuming."""
    # Whether an escalation has been dealt with is for staff to say.
    allowed = visit.caller.staff or visit.run.outcome != "escalated"
    changed = allowed and await visit.runner.cancel(visit.run.id, body.seq)
    return await _view(visit, visit.run.id) | {"changed": changed}


async def case(visit: RequestContext) -> Response:
    """The run as a file of one case, for `plainloop eval`."""
    state = await load_state(visit.agent.journal, visit.run.id)
    headers = {"Content-Disposition": f'attachment; filename="case-{state.id}.jsonl"'}
    return Response(msgspec.json.encode(case_from(state)) + b"\n", 200, headers, "application/json")


async def forget(visit: RequestContext) -> Json:
    """Delete a remembered fact for good."""
    memory, fact_id = visit.agent.memory, visit.request.path_params["fact"]
    return {"changed": hasattr(memory, "aforget") and bool(await memory.aforget(fact_id))}


async def _decide(visit: RequestContext, body: Approve | Deny | Settle, **decision: Any) -> Json:
    run_id, by = visit.run.id, visit.caller.name or body.by or "web"
    changed = await visit.runner.resume(run_id, [body.call], None, by=by, **decision)
    return await _view(visit, run_id, wait=body.wait) | {"changed": changed}


async def _view(visit: RequestContext, run_id: str, *, wait: bool = False) -> Json:
    if wait:
        await visit.runner.wait(run_id)
    result = await visit.agent.aresult(run_id)
    fields = {n: v for n, v in result.to_dict().items() if visit.caller.staff or n in _PUBLIC}
    return fields | {"id": visit.app.access.id_for(visit.caller, run_id), "text": str(result)}


async def _frames(
    visit: RequestContext, run_id: str, after: Place, live: Live | None = None
) -> AsyncIterator[bytes]:
    shown_id, staff = visit.app.access.id_for(visit.caller, run_id), visit.caller.staff
    async for batch in visit.runner.follow(run_id, after, live):
        yield HEARTBEAT * (not batch) + b"".join(
            frame(shown, f"{seq}.{deltas}".removesuffix(".0"))
            for (seq, deltas), event in batch
            if (shown := event if staff else _for_a_customer(event, shown_id))
        )
    yield frame({"type": "Result"} | await _view(visit, run_id))


def _for_a_customer(event: Event, run_id: str) -> Json | None:
    """The text, and bare marks: where the run starts, and where a reply ends or is void."""
    mark = {"type": type(event).__name__, "run_id": run_id}
    if isinstance(event, TextDelta):
        return mark | {"text": event.text}
    return mark if not event.seq or isinstance(event, Replied | RequestFailed) else None


ENDPOINTS = [
    Endpoint("POST", "/api/runs", start, Start, Run, streams=True, staff_only=False),
    Endpoint("GET", "/api/runs", runs, Listing, list[RunRecord]),
    Endpoint("GET", "/api/runs/{run}", run, None, Run, staff_only=False),
    Endpoint("GET", "/api/runs/{run}/events", follow, Following, streams=True, staff_only=False),
    Endpoint("POST", "/api/runs/{run}/approve", approve, Approve, Run),
    Endpoint("POST", "/api/runs/{run}/deny", deny, Deny, Run),
    Endpoint("POST", "/api/runs/{run}/settle", settle, Settle, Run),
    Endpoint("POST", "/api/runs/{run}/resume", resume, Resume, Run),
    Endpoint("POST", "/api/runs/{run}/cancel", cancel, Cancel, Run, staff_only=False),
    Endpoint("GET", "/api/runs/{run}/case", case, None, Json),
    Endpoint("POST", "/api/facts/{fact}/forget", forget, None, dict[str, bool]),
]
