"""What waits for a person, what waits for something else, and what has been decided."""

import math
from collections.abc import Sequence
from typing import Annotated, get_args

from msgspec import Meta, Struct
from starlette.responses import Response

from plainloop.errors import Reason, UnknownRun
from plainloop.protocols import Journal, Pending, RunRecord
from plainloop.runs.load import load_state
from plainloop.state import State
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.page import fragment, off_the_loop, own_agent, page
from plainloop.web.views.cards import Card, card_for, cards_of_run
from plainloop.web.views.decisions import decisions_in, escalation_id

PER_PAGE = 25
PATIENCE_SECONDS = 2

_NEED_A_PERSON = [each for each in get_args(Reason) if each not in ("cancelled", "superseded")]


class Paging(Struct):
    page: Annotated[int, Meta(ge=1, le=1_000_000)] = 1


class Which(Struct):
    item: str | None = None  # an item's id
    stop: int | None = None  # or the seq at which the run escalated
    brief: bool = False


@off_the_loop
async def inbox(context: RequestContext, asked: Paging) -> Response:
    """List doubts, then all else for staff, then what waits for others; each oldest first."""
    journal, agent = context.agent.journal, own_agent(context)
    doubts: list[Pending] = []
    for_staff: list[Pending | RunRecord] = []
    for_others: list[Pending] = []
    for item in await journal.pending(agent=agent):
        if item.kind == "in_doubt":
            doubts.append(item)
        elif item.kind == "approval" and item.approver == "staff":
            for_staff.append(item)
        else:
            for_others.append(item)
    approvals = len(for_staff)
    for reason in _NEED_A_PERSON:
        for_staff += await journal.runs(agent=agent, outcome="escalated", reason=reason)
    for_staff.sort(key=lambda each: each.since if isinstance(each, Pending) else each.updated)

    entries = [*doubts, *for_staff, *for_others]
    pages = max(math.ceil(len(entries) / PER_PAGE), 1)
    number = min(asked.page, pages)
    counts = {
        "doubts": len(doubts),
        "approvals": approvals,
        "stopped": len(for_staff) - approvals,
        "others": len(for_others),
    }
    return await page(
        context,
        "inbox",
        cards=await _cards(journal, entries[(number - 1) * PER_PAGE : number * PER_PAGE]),
        counts=counts,
        waiting=len(doubts) + len(for_staff),
        number=number,
        pages=pages,
    )


async def _cards(journal: Journal, entries: Sequence[Pending | RunRecord]) -> list[Card]:
    states: dict[str, State] = {}
    cards = []
    for entry in entries:
        run_id = entry.run_id if isinstance(entry, Pending) else entry.id
        try:
            state = states[run_id] = states.get(run_id) or await load_state(journal, run_id)
        except UnknownRun:  # it has just been deleted
            continue
        card = card_for(state, entry) if isinstance(entry, Pending) else Card(state)
        if card.item or card.is_stopped:
            cards.append(card)
    return cards


@off_the_loop
async def card(context: RequestContext, asked: Which) -> Response:
    """Show one card again: as it is if it is still open, and otherwise what came of it."""
    state = await load_state(context.agent.journal, context.run.id)
    cards = await cards_of_run(context.agent.journal, state)
    still_open = next((each for each in cards if each.is_about(asked.item, asked.stop)), None)
    wanted = asked.item or escalation_id(asked.stop or 0)
    decision = next((each for each in decisions_in(state) if each.id == wanted), None)
    return fragment(context, "card", card=still_open, decision=decision, state=state, asked=asked)


@off_the_loop
async def decided(context: RequestContext, asked: Paging) -> Response:
    indexer, found = context.app.indexer, []
    is_complete = await indexer.catch_up(PATIENCE_SECONDS)
    if indexer.overview:
        skip = (asked.page - 1) * PER_PAGE
        found = await indexer.overview.decisions(own_agent(context), skip, PER_PAGE + 1)
    return await page(
        context,
        "decided",
        decisions=found[:PER_PAGE],
        number=asked.page,
        more=len(found) > PER_PAGE,
        is_complete=is_complete,
    )


ENDPOINTS = [
    Endpoint("GET", "/inbox", inbox, Paging),
    Endpoint("GET", "/inbox/decided", decided, Paging),
    Endpoint("GET", "/runs/{run}/card", card, Which),
]
