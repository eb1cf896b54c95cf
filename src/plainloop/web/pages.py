"""The pages. They are rendered here, with every text escaped; the script only keeps them fresh."""

import functools
import json
import secrets
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, get_args

import jinja2
import msgspec
from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from plainloop._util.text import format_call, one_line, printable
from plainloop.errors import Reason, UnknownRun
from plainloop.events import Planned, Replied, Requested, RequestFailed
from plainloop.extensions.flows.routing import Position
from plainloop.protocols import RunRecord
from plainloop.runs.load import load_state, read_with_thread
from plainloop.runs.result import Result
from plainloop.state import State
from plainloop.web import timeline
from plainloop.web.api import Listing
from plainloop.web.context import Endpoint, RequestContext

DAYS = 30
SHOWN = 25  # of each part of the inbox, and of a chat's turns
FACTS_SHOWN = 200

_NEED_A_PERSON = [
    reason for reason in get_args(Reason) if reason not in ("cancelled", "superseded")
]


class View(msgspec.Struct):
    agent: str | None = None
    user: str | None = None
    thread: str | None = None
    search: str = ""
    zone: Annotated[int, msgspec.Meta(ge=-1440, le=1440)] = 0  # minutes behind UTC


async def runs(visit: RequestContext, asked: Listing) -> Response:
    filters: Any = msgspec.structs.asdict(asked) | {"limit": asked.limit + 1}
    found = await visit.agent.aruns(**filters)
    if asked.search and not found:
        found = await visit.agent.aruns(id=asked.search.strip().partition(".")[0])
    return _page(visit, "runs", asked=asked, runs=found[: asked.limit], more=found[asked.limit :])


async def chart(visit: RequestContext, asked: View) -> Response:
    """On its own, since it reads every run of the month and the list need not wait for that."""
    first = ((time.time() - asked.zone * 60) // 86400 - DAYS + 1) * 86400
    days = [Counter[str]() for _ in range(DAYS)]
    for total in await visit.agent.journal.days(first + asked.zone * 60, asked.agent, asked.user):
        figures: Any = {"runs": total.runs, "cents": total.cost_cents, "unpriced": total.unpriced}
        days[min(total.day, DAYS - 1)].update(figures | {total.outcome: total.runs})
    dates = [f"{datetime.fromtimestamp(first + n * 86400, UTC):%m-%d}" for n in range(DAYS)]
    return _page(visit, "chart", days=days, dates=dates, total=sum(days, Counter()))


async def run(visit: RequestContext) -> Response:
    state = await load_state(visit.agent.journal, visit.run.id)
    graph = getattr(visit.agent, "graph", None) if state.started.agent == visit.agent.name else None
    rows = await timeline.rows(visit.agent.journal, state)
    position = Position()
    for each in state.events:
        position.apply(each)
    plan = next((each for each in reversed(state.events) if isinstance(each, Planned)), None)
    nodes = graph.nodes if graph else {}
    return _page(visit, "run", state=state, rows=rows, nodes=nodes, plan=plan, position=position)


async def event(visit: RequestContext) -> Response:
    run_id, seq = visit.run.id, visit.request.path_params["seq"]
    thread = await read_with_thread(visit.agent.journal, run_id)
    if not (since := [each for each in thread if each.run_id == run_id][seq:]):
        raise HTTPException(404, f"Run {run_id} has no event {seq}.")
    if isinstance(since[0], Requested):
        ends = (each for each in since[1:] if isinstance(each, Requested | Replied | RequestFailed))
        parts = timeline.context(thread, run_id, seq)
        return _page(visit, "context", parts=parts, reply=next(ends, None))
    state = await load_state(visit.agent.journal, run_id)
    progress = state.calls.get(getattr(since[0], "call_id", ""))
    return _page(visit, "event", event=since[0], progress=progress)


async def inbox(visit: RequestContext) -> Response:
    mine = None if visit.app.read_only else visit.agent.name
    find = functools.partial(visit.agent.aruns, agent=mine, limit=SHOWN + 1)
    stopped = [r for why in _NEED_A_PERSON for r in await find(outcome="escalated", reason=why)]
    stopped.sort(key=lambda record: -record.started)
    items = await visit.agent.apending(agent=mine)
    items.sort(key=lambda item: item.kind != "in_doubt")
    journal = visit.agent.journal
    groups = {
        "pending": [(await load_state(journal, item.run_id), [item]) for item in items[:SHOWN]],
        "escalated": [(state, []) for state in await _states(visit, stopped)],
    }
    totals = {"pending": len(items), "escalated": len(stopped)}
    more = [outcome for outcome, total in totals.items() if total > SHOWN]
    return _page(visit, "inbox", groups=groups, more=more)


async def chat(visit: RequestContext, asked: View) -> Response:
    if visit.app.read_only:
        raise HTTPException(404, "To chat, start `plainloop serve APP`.")
    thread = asked.thread or secrets.token_hex(6)
    found = await visit.agent.aruns(thread=thread, user=asked.user, limit=SHOWN)
    turns = await _states(visit, [record for record in found if record.user == asked.user])
    return _page(visit, "chat", thread=thread, user=asked.user or "", turns=turns)


async def memory(visit: RequestContext, asked: View) -> Response:
    kept = visit.agent.fact_memory
    if kept is None or not kept.can_list:
        return _page(visit, "memory", asked=asked, facts=None)
    if asked.search:
        facts = await kept.arecall(asked.search, FACTS_SHOWN, user=asked.user)
    else:
        facts = await kept.afacts(user=asked.user, limit=FACTS_SHOWN)
    users, full = await kept.ausers(), len(facts) == FACTS_SHOWN
    return _page(visit, "memory", asked=asked, facts=facts, users=users[:1000], full=full)


def refusal(request: Request, error: HTTPException) -> Response:
    return _render(request, "refusal", error.status_code, error=error)


def warm_up() -> None:
    """Compiling the templates takes longer than any page, so no visitor should wait for it."""
    for templates in map(_templates, (False, True)):
        for name in ("base", "parts", "runs", "run"):
            templates.get_template(f"{name}.html")


async def _states(visit: RequestContext, newest_first: list[RunRecord]) -> list[State]:
    """Oldest first, so that a new one moves nothing that a person is about to click."""
    states = []
    for record in reversed(newest_first[:SHOWN]):
        try:
            states.append(await load_state(visit.agent.journal, record.id))
        except UnknownRun:  # it has just been deleted
            continue
    return states


def _page(visit: RequestContext, name: str, **values: Any) -> Response:
    shared = {"agent": visit.agent, "read_only": visit.app.read_only}
    return _render(visit.request, name, 200, **shared, **values)


def _render(request: Request, name: str, status: int, **values: Any) -> Response:
    wanted = request.cookies.get("plainloop_language") or request.headers.get("accept-language", "")
    template = _templates(wanted.lower().startswith("zh")).get_template(f"{name}.html")
    root, theme = request.scope.get("root_path", ""), request.cookies.get("plainloop_theme", "")
    return HTMLResponse(template.render(values, page=name, root=root, theme=theme), status)


@functools.cache
def _templates(chinese: bool) -> jinja2.Environment:
    here = Path(__file__).parent
    words = json.loads((here / "zh.json").read_text("utf-8")) if chinese else {}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(here / "templates"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        # Direction marks are spelt out, since they can make a call read as another.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.globals |= {"_": lambda text: words.get(text, text), "chinese": chinese}
    templates.globals |= {"Result": Result, "format_call": format_call}
    templates.filters |= {"one_line": one_line, "dumps": json.dumps, "plain": msgspec.to_builtins}
    templates.filters |= {"money": _money, "duration": _duration, "number": "{:,}".format}
    templates.filters |= {"moment": _moment, "spelt": _spelt}
    return templates


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _money(cents: float | None) -> str:
    if cents is None:
        return "?"
    return f"${cents / 100:,.4f}" if 0 < cents < 10 else f"${cents / 100:,.2f}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s".replace(".0 ", " ")


def _moment(at: float) -> Markup:
    """The script puts it into the reader's own time zone."""
    moment = datetime.fromtimestamp(at, UTC)
    return Markup('<time datetime="{0:%Y-%m-%dT%H:%M:%SZ}">{0:%m-%d %H:%M}</time>').format(moment)


ENDPOINTS = [
    Endpoint("GET", "/", runs, Listing),
    Endpoint("GET", "/chart", chart, View),
    Endpoint("GET", "/runs/{run}", run),
    Endpoint("GET", "/runs/{run}/{seq:int}", event),
    Endpoint("GET", "/inbox", inbox),
    Endpoint("GET", "/chat", chat, View),
    Endpoint("GET", "/memory", memory, View),
]
