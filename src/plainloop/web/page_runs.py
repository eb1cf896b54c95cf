"""The list of runs and its charts; a run; and one of its events."""

import time
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from plainloop import events
from plainloop.evals.saving import can_be_a_case
from plainloop.journal.overview import Listed, Selection
from plainloop.messages import Media
from plainloop.runs import trace
from plainloop.runs.load import load_state, read_with_thread
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.page import fragment, off_the_loop, page
from plainloop.web.views import timeline
from plainloop.web.views.cards import cards_of_run
from plainloop.web.views.chart import chart_of
from plainloop.web.views.figures import has_escalated, load_team, tallies
from plainloop.web.views.flow_graph import draw_flow
from plainloop.web.views.indexer import SEARCH_PATIENCE_SECONDS

DAYS = 30
# How long a page waits for the overview to cover the latest runs. Then it says that it does not.
PATIENCE_SECONDS = 2

Status = Literal["done", "pending", "running", "escalated", "ever_escalated", "closed"]


class Filter(Struct):
    search: Annotated[str, Meta(max_length=200)] = ""
    outcome: Status | None = None
    agent: str | None = None
    user: str | None = None
    thread: str | None = None
    first: date | None = None
    last: date | None = None
    zone: Annotated[int, Meta(ge=-1440, le=1440)] = 0  # the reader's minutes behind UTC
    before: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50

    def __post_init__(self) -> None:
        if self.first and self.last and self.first > self.last:
            self.first, self.last = self.last, self.first

    def start_of(self, day: date) -> float:
        return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp() + self.zone * 60

    def selection(self, first: date | None, last: date | None) -> Selection:
        return Selection(
            agent=self.agent,
            user=self.user,
            thread=self.thread,
            since=self.start_of(first) if first else None,
            until=self.start_of(last) + 86400 if last else None,
        )


@off_the_loop
async def runs(context: RequestContext, asked: Filter) -> Response:
    indexer, search, limit = context.app.indexer, asked.search.strip(), asked.limit + 1
    is_complete = await indexer.catch_up(SEARCH_PATIENCE_SECONDS if search else PATIENCE_SECONDS)
    selection = asked.selection(asked.first, asked.last)
    selection = selection._replace(status=asked.outcome, before=asked.before)
    if overview := indexer.overview:
        found = await overview.runs(selection, search, limit)
        if search and not (found or is_complete):
            found = await overview.by_goal(selection, search, limit)
    else:  # a journal of the user's own
        names = "outcome", "agent", "user", "thread", "before"
        filters: Any = {name: getattr(asked, name) for name in names}
        records = await context.agent.aruns(search=search or None, limit=limit, **filters)
        found = [Listed(record, escalated=False) for record in records]
    return await page(
        context,
        "runs",
        asked=asked,
        runs=found[: asked.limit],
        more=len(found) > asked.limit,
        is_complete=is_complete,
        has_overview=overview is not None,
    )


@off_the_loop
async def chart(context: RequestContext, asked: Filter) -> Response:
    """Total a range of days. It loads on its own, so that the list need not wait for it."""
    if not (overview := context.app.indexer.overview):
        raise HTTPException(404, "Only a SQLite or a PostgreSQL store has totals.")
    is_complete = await context.app.indexer.catch_up(PATIENCE_SECONDS)
    today = datetime.fromtimestamp(time.time() - asked.zone * 60, UTC).date()
    last = asked.last or max(today, asked.first or today)
    first = asked.first or last - min(timedelta(DAYS - 1), last - date.min)
    selection = asked.selection(first, last)
    return fragment(
        context,
        "chart",
        chart=chart_of(await overview.days(selection), first, last),
        tallies=await overview.tallies(selection),
        is_complete=is_complete,
    )


@off_the_loop
async def run(context: RequestContext) -> Response:
    team = await load_team(context.agent.journal, context.run.id)
    state = team.top
    is_ours = state.started.agent == context.agent.name
    plans = (each for each in reversed(state.events) if isinstance(each, events.Planned))
    return await page(
        context,
        "run",
        state=state,
        rows=timeline.rows(team),
        cards=await cards_of_run(context.agent.journal, state),
        tallies=tallies(team),
        plan=next(plans, None),
        flow=draw_flow(state, getattr(context.agent, "graph", None) if is_ours else None),
        has_escalated=has_escalated(state),
        can_be_a_case=can_be_a_case(state),
        has_attachments=any(
            each.media for each in state.conversation.messages if each.role == "user"
        ),
    )


@off_the_loop
async def event(context: RequestContext) -> Response:
    """Show one row of the timeline. The run's page takes this one's body when the row is opened."""
    thread, since = await _events_from(context)
    shown, run_id = since[0], context.run.id
    if isinstance(shown, events.Requested):
        endings = events.Requested | events.Replied | events.RequestFailed
        reply = next((each for each in since[1:] if isinstance(each, endings)), None)
        parts = timeline.context(thread, run_id, shown.seq)
        return await page(context, "context", event=shown, pieces=parts, reply=reply)
    story = None
    if isinstance(shown, events.CallStarted | events.CallFinished | events.Asked):
        state = await load_state(context.agent.journal, run_id)
        story = timeline.call_story(thread, state, shown.call_id)
    asked = shown if isinstance(shown, events.Asked) else None
    lines = trace.describe(shown)
    return await page(context, "event", event=shown, story=story, asked=asked, lines=lines)


@off_the_loop
async def whole_result(context: RequestContext) -> Response:
    _, (shown, *_) = await _events_from(context)
    if not isinstance(shown, events.CallFinished):
        raise HTTPException(404, f"Event {shown.seq} is not a call's result.")
    return PlainTextResponse(shown.text)


@off_the_loop
async def attachment(context: RequestContext) -> Response:
    """Send an image or a PDF of an event, or of the request that it stands for."""
    thread, (shown, *_) = await _events_from(context)
    media: list[Media] = list(getattr(shown, "media", ()))
    if isinstance(shown, events.Requested):
        requests = trace.requests_in(thread, shown.run_id)
        sent = next(each for each in requests if each.intent.seq == shown.seq)
        media = [each for piece in sent.pieces() for each in piece.media]
    if (number := context.request.path_params["number"]) >= len(media):
        raise HTTPException(404, f"Event {shown.seq} has no attachment {number}.")
    chosen = media[number]
    headers = {} if chosen.mime.startswith("image/") else {"Content-Disposition": "attachment"}
    return Response(chosen.data, headers=headers, media_type=chosen.mime)


async def _events_from(context: RequestContext) -> tuple[list[events.Event], list[events.Event]]:
    """Read the run with its earlier turns; and apart, its events from the one in the path on."""
    run_id, seq = context.run.id, context.request.path_params["seq"]
    thread = await read_with_thread(context.agent.journal, run_id)
    if not (since := [each for each in thread if each.run_id == run_id][seq:]):
        raise HTTPException(404, f"Run {run_id} has no event {seq}.")
    return thread, since


ENDPOINTS = [
    Endpoint("GET", "/", runs, Filter),
    Endpoint("GET", "/chart", chart, Filter),
    Endpoint("GET", "/runs/{run}", run),
    Endpoint("GET", "/runs/{run}/{seq:int}", event),
    Endpoint("GET", "/runs/{run}/{seq:int}/text", whole_result),
    Endpoint("GET", "/runs/{run}/{seq:int}/media/{number:int}", attachment),
]
